"""Sized bodies and their limits. An MPUB's inside is the same over TCP and HTTP."""

import io
import struct
from itertools import repeat

import attrs

from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.frames import Bytes

read_size = struct.Struct(">i").unpack_from


@attrs.frozen
class Limits:
    message_size: int
    body_size: int
    defer_ms: int


def check_size(verb: str, part: str, size: int, limit: int) -> None:
    """Refuse a "message" or a "body" from its size alone."""
    if not 0 < size <= limit:
        what = "body" if part == "body" else "message body"
        problem = f"{part} too big {size} > {limit}" if size > 0 else f"invalid {what} size {size}"
        raise ClientError(f"E_BAD_{part.upper()}", f"{verb} {problem}")


def _sized_bodies(data: bytes, start: int, most: int) -> tuple[list[bytes], int]:
    """Up to `most` bodies, each behind its size, and where they end. Stops at one that is empty or cut short.

    Reading a size and then that much repeats inside C. Checks can wait, since the worst that a wrong
    size does is to reach the end of the data, where every read is empty.
    """
    stream = io.BytesIO(data)
    stream.seek(start)
    size_fields = map(stream.read, repeat(4, min(most, (len(data) - start) // 5)))
    bodies = list(map(stream.read, map(int.from_bytes, size_fields)))
    end = stream.tell()
    if not all(bodies):
        del bodies[bodies.index(b"") :]
        end = start + 4 * len(bodies) + sum(map(len, bodies))
    if bodies and read_size(data, end - len(bodies[-1]) - 4)[0] != len(bodies[-1]):
        end -= 4 + len(bodies.pop())
    return bodies, end


class MultiBody:
    """The inside of an MPUB, read as it arrives.

    As in nsqd, the sizes inside decide where it ends, whatever size was declared for the whole.
    """

    def __init__(self, count: int, limits: Limits) -> None:
        if not 0 < count <= (limits.body_size - 4) // 5:
            raise ClientError("E_BAD_BODY", f"MPUB invalid message count {count}")
        self.bodies: list[Bytes] = []
        self.missing = count
        self.need = 0  # bytes without which reading cannot go on
        self._limits = limits
        self._length = 4

    @property
    def size(self) -> int:
        return self._length - 4 - 4 * len(self.bodies)

    @property
    def weight(self) -> int:
        """About how much memory its bodies take."""
        return self._length + 40 * len(self.bodies)

    def read(self, data: bytes, start: int) -> int:
        """Take every whole message from `start` on, and return where they end."""
        bodies, at = _sized_bodies(data, start, self.missing)
        largest = self._limits.message_size
        if at - start > largest:
            check_size("MPUB", "message", max(map(len, bodies)), largest)
        self.bodies += bodies
        self.missing -= len(bodies)
        self._length += at - start
        self.need = 4 if self.missing else 0
        if self.missing and at + 4 <= len(data):
            (size,) = read_size(data, at)
            check_size("MPUB", "message", size, largest)
            self.need += size
        check_size("MPUB", "body", self._length + self.need, self._limits.body_size)
        return at
