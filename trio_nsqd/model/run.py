"""What reading a log yields: a run of messages, or a gap where some were lost."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress, count, repeat
from operator import add

import attrs

from trio_nsqd.protocol.frames import ATTEMPTS_AT, HEAD_SIZE, TIMESTAMP_AT, WORTH_A_VIEW, Bytes

_SUMS_BEFORE_A_TABLE = 4  # most runs go out in one or two slices, for which a table of offsets does not pay
_read_timestamp = struct.Struct(">q").unpack_from


class Run:
    """Messages with consecutive positions and IDs, as the frames of their first delivery."""

    __slots__ = (
        "_offsets",
        "_sums",
        "_timestamps",
        "bytes_before",
        "data",
        "dues",
        "end",
        "first",
        "first_id",
        "sizes",
    )

    def __init__(
        self, first: int, first_id: int, bytes_before: int, sizes: Sequence[int], dues: Sequence[int], data: Bytes
    ) -> None:
        self.first, self.end, self.first_id = first, first + len(sizes), first_id
        self.bytes_before = bytes_before  # of all bodies that the log ever held ahead of this run
        self.sizes = sizes  # of each body
        self.dues = dues  # the wall-clock ms at which each is due, in the deferred lane only
        self.data = data
        self._offsets: Sequence[int] = ()
        self._sums = 0
        self._timestamps: Sequence[int] = ()

    def _index(self) -> Sequence[int]:
        self._offsets = array("I", [*accumulate(map(add, self.sizes, repeat(HEAD_SIZE)), initial=0)])
        return self._offsets

    def _offset(self, position: int) -> int:
        index = position - self.first
        if self._offsets:
            return self._offsets[index]
        self._sums += 1
        if self._sums > _SUMS_BEFORE_A_TABLE:
            return self._index()[index]
        return sum(self.sizes[:index]) + HEAD_SIZE * index

    def bytes_to(self, position: int) -> int:
        """The size of all bodies that the log ever held ahead of `position`."""
        return self.bytes_before + self._offset(position) - HEAD_SIZE * (position - self.first)

    def frames(self, start: int, end: int) -> Bytes:
        if start == self.first and end == self.end:
            return self.data
        if offsets := self._offsets:
            low, high = offsets[start - self.first], offsets[end - self.first]
        else:
            low, high = self._offset(start), self._offset(end)
        return self.data[low:high] if high - low < WORTH_A_VIEW else memoryview(self.data)[low:high]

    def body(self, position: int) -> bytes:
        return bytes(self.frames(position, position + 1)[HEAD_SIZE:])

    def only(self, position: int) -> "Run":
        """A run of that one message, which shares no memory with this one."""
        index, data = position - self.first, bytes(self.frames(position, position + 1))
        sizes, dues = self.sizes[index : index + 1], self.dues[index : index + 1]
        return Run(position, self.first_id + index, self.bytes_to(position), sizes, dues, data)

    def gather(self, positions: Sequence[int], attempts: int) -> bytes:
        """The frames at any `positions`, with that attempt count in place of 1."""
        data, first, sizes = self.data, self.first, self.sizes
        if len(positions) > _SUMS_BEFORE_A_TABLE and not self._offsets:
            self._index()
        starts: Iterable[int] = map(self._offset, positions)
        frames = [data[at : at + HEAD_SIZE + sizes[p - first]] for at, p in zip(starts, positions, strict=True)]
        joined, (high, low) = bytearray().join(frames), attempts.to_bytes(2)
        for at in accumulate(map(len, frames[:-1]), initial=ATTEMPTS_AT):
            joined[at], joined[at + 1] = high, low
        return bytes(joined)

    def reach(self, start: int, end: int, budget: int) -> int:
        """The furthest end, up to `end`, whose frames fit in `budget` bytes; but one message always fits."""
        limit = self._offset(start) + budget
        return start + 1 + bisect_right(range(start + 2, end + 1), limit, key=self._offset)

    def timestamp(self, position: int) -> int:
        stamp: int = _read_timestamp(self.data, self._offset(position) + TIMESTAMP_AT)[0]
        return stamp

    def first_since(self, timestamp: int, start: int, end: int) -> int:
        """The first position from `start` that was published at or after `timestamp`, or else `end`.

        It looks at each, since a load or a step of the clock leaves them out of order, and runs no bytecode for any.
        """
        offsets = (self._offsets or self._index())[start - self.first : end - self.first]
        stamps = map(_read_timestamp, repeat(self.data), map(add, offsets, repeat(TIMESTAMP_AT)))
        return next(compress(count(start), map((timestamp,).__le__, stamps)), end)

    def timestamps(self) -> Sequence[int]:
        """The timestamp of each message; or just one, if they are one batch and so share it."""
        if not self._timestamps:
            first = _read_timestamp(self.data, TIMESTAMP_AT)
            last = _read_timestamp(self.data, len(self.data) - self.sizes[-1] - HEAD_SIZE + TIMESTAMP_AT)
            self._timestamps = first if first == last else array("q", map(self.timestamp, range(self.first, self.end)))
        return self._timestamps


class GrowingRun(Run):
    """The run at the end of a log, which small publishes join so that they are delivered and stored together."""

    __slots__ = ()
    sizes: "array[int]"
    dues: "array[int]"
    data: bytearray  # type: ignore[assignment]  # it is never handed out, only slices of it
    _offsets: "array[int]"
    _timestamps: "array[int]"

    def __init__(self, first: int, first_id: int, bytes_before: int) -> None:
        super().__init__(first, first_id, bytes_before, array("I"), array("q"), b"")
        self.data, self._offsets, self._timestamps = bytearray(), array("I", [0]), array("q")

    def extend(self, sizes: list[int], dues: list[int], frames: bytes) -> None:
        self.data += frames
        self.end += len(sizes)
        self.sizes.fromlist(sizes)
        if dues:
            self.dues.fromlist(dues)
        if len(sizes) == 1:
            self._offsets.append(len(self.data))
        else:
            self._offsets.fromlist([*accumulate(map(add, sizes, repeat(HEAD_SIZE)), initial=self._offsets.pop())])

    def frames(self, start: int, end: int) -> Bytes:
        # A copy: a view would keep the buffer from growing.
        return bytes(self.data[self._offsets[start - self.first] : self._offsets[end - self.first]])

    def timestamps(self) -> Sequence[int]:
        self._timestamps.extend(map(self.timestamp, range(self.first + len(self._timestamps), self.end)))
        return self._timestamps


@attrs.frozen(eq=False)
class Gap:
    """Positions that the log should hold and does not."""

    first: int
    end: int
    cause: str
