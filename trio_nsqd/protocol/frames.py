"""Frames from server to client: a size, a type and data."""

import struct
from collections.abc import Sequence
from itertools import pairwise, repeat

Bytes = bytes | memoryview
WORTH_A_VIEW = 4096  # from this size on, a view of some bytes is cheaper than a copy

MAGIC = b"  V2"
RESPONSE, ERROR, MESSAGE = range(3)

FRAME = struct.Struct(">II")
MESSAGE_HEAD = struct.Struct(">IIqH16s")  # size, type, timestamp in ns, attempts, ID
HEAD_SIZE = MESSAGE_HEAD.size
TIMESTAMP_AT, ATTEMPTS_AT = 8, 16
MAX_ATTEMPTS = 32767  # Python's and JavaScript's clients read the field as signed

_ID_PAGE = 4096
_ID_ENDINGS = [b"%03x" % number for number in range(_ID_PAGE)]
_SHARED_HEAD = struct.Struct(">IqH13s")  # what messages of one batch and one page of IDs have in common


def response(data: bytes) -> bytes:
    return FRAME.pack(len(data) + 4, RESPONSE) + data


def error(text: object) -> bytes:
    data = str(text).encode()
    return FRAME.pack(len(data) + 4, ERROR) + data


OK = response(b"OK")
HEARTBEAT = response(b"_heartbeat_")
CLOSE_WAIT = response(b"CLOSE_WAIT")


def format_id(number: int) -> str:
    return f"{number:016x}"


class _SizeFields(dict[int, bytes]):
    """A frame's size field by its body's size. A dict lookup is the cheapest call that `map` can make."""

    def __missing__(self, body_size: int) -> bytes:
        field = (body_size + HEAD_SIZE - 4).to_bytes(4)
        if body_size < 4096:
            self[body_size] = field
        return field


_size_field = _SizeFields().__getitem__


def messages(bodies: Sequence[Bytes], sizes: Sequence[int], first_id: int, stamps: int | Sequence[int]) -> bytes:
    """The frames for a first delivery of `bodies`: with those sizes, consecutive IDs, and one timestamp or one each.

    No bytecode runs per message: each is four ready-made pieces, laid out by slice and joined.
    """
    page, start = divmod(first_id, _ID_PAGE)
    if start + len(bodies) > _ID_PAGE:
        pages = (
            messages(bodies[a:b], sizes[a:b], first_id + a, stamps if isinstance(stamps, int) else stamps[a:b])
            for a, b in pairwise([0, *range(_ID_PAGE - start, len(bodies), _ID_PAGE), len(bodies)])
        )
        return b"".join(pages)
    pieces: list[Bytes]
    if isinstance(stamps, int):
        pieces = [_SHARED_HEAD.pack(MESSAGE, stamps, 1, b"%013x" % page)] * (4 * len(sizes))
    else:
        pieces = [b""] * (4 * len(sizes))
        pieces[1::4] = map(_SHARED_HEAD.pack, repeat(MESSAGE), stamps, repeat(1), repeat(b"%013x" % page))
    pieces[0::4] = map(_size_field, sizes)
    pieces[2::4] = _ID_ENDINGS[start : start + len(sizes)]
    pieces[3::4] = bodies
    return b"".join(pieces)


def message(body: Bytes, id: int, timestamp: int) -> bytes:
    """The same frame, for one message."""
    return MESSAGE_HEAD.pack(len(body) + HEAD_SIZE - 4, MESSAGE, timestamp, 1, b"%016x" % id) + body
