"""What reading a log yields: a run of messages, or a gap where some were lost."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from operator import add

import attrs

from trio_nsqd.protocol.frames import ATTEMPTS_AT, HEAD_SIZE, TIMESTAMP_AT, WORTH_A_VIEW, Bytes

# A topic has two logs, or lanes: one for messages due now and one for deferred publishes. Positions in
# a lane are consecutive, so a depth is a subtraction; the second lane's start here, so one number says both.
LATER = 1 << 60
LANES = (0, LATER)

LONG_RUN = 50_000  # messages; whoever makes a longer run should `index` it, off the event loop
_SUMS_BEFORE_A_TABLE = 8  # most runs go out in one or two slices, for which a table of offsets does not pay
_read_timestamp = struct.Struct(">q").unpack_from


def lane_of(position: int) -> int:
    return position >> 60


@attrs.define(eq=False)
class Run:
    """Messages with consecutive positions and IDs, as the frames of their first delivery."""

    first: int
    end: int
    first_id: int
    bytes_before: int  # of all bodies the log ever held ahead of this run
    sizes: Sequence[int]  # of each body
    dues: Sequence[int]  # wall-clock ms of each message, in the deferred lane only
    data: Bytes
    _offsets: Sequence[int] = attrs.field(init=False, default=())
    _sums: int = attrs.field(init=False, default=0)
    _timestamps: Sequence[int] = attrs.field(init=False, default=())

    def index(self) -> Sequence[int]:
        """Make the table of offsets. It goes in slices, so that a thread doing so shares the GIL."""
        offsets = array("I", [0])
        for at in range(0, len(self.sizes), LONG_RUN):
            lengths = map(add, self.sizes[at : at + LONG_RUN], repeat(HEAD_SIZE))
            offsets.fromlist(list(accumulate(lengths, initial=offsets.pop())))
        self._offsets = offsets
        return offsets

    def offset(self, position: int) -> int:
        index = position - self.first
        if self._offsets:
            return self._offsets[index]
        self._sums += 1
        if self._sums > _SUMS_BEFORE_A_TABLE:
            return self.index()[index]
        return sum(self.sizes[:index]) + HEAD_SIZE * index

    def bytes_to(self, position: int) -> int:
        """The size of this run's bodies ahead of `position`."""
        return self.offset(position) - HEAD_SIZE * (position - self.first)

    def frames(self, start: int, end: int) -> Bytes:
        if start == self.first and end == self.end:
            return self.data
        low, high = self.offset(start), self.offset(end)
        return self.data[low:high] if high - low < WORTH_A_VIEW else memoryview(self.data)[low:high]

    def gather(self, positions: Iterable[int], attempts: int) -> bytes:
        """The frames at any `positions`, with that attempt count in place of 1."""
        data, first, offsets = self.data, self.first, self._offsets or self.index()
        frames = [data[offsets[position - first] : offsets[position - first + 1]] for position in positions]
        joined, (high, low) = bytearray().join(frames), attempts.to_bytes(2)
        for at in accumulate(map(len, frames[:-1]), initial=ATTEMPTS_AT):
            joined[at], joined[at + 1] = high, low
        return bytes(joined)

    def reach(self, start: int, end: int, budget: int) -> int:
        """The furthest end, up to `end`, whose frames fit in `budget` bytes; but one message always fits."""
        limit = self.offset(start) + budget
        return start + 1 + bisect_right(range(start + 2, end + 1), limit, key=self.offset)

    def timestamp(self, position: int) -> int:
        stamp: int = _read_timestamp(self.data, self.offset(position) + TIMESTAMP_AT)[0]
        return stamp

    def timestamps(self) -> Sequence[int]:
        """Of each message; or just one, if they are one batch and so share it."""
        if not self._timestamps:
            first = _read_timestamp(self.data, TIMESTAMP_AT)
            last = _read_timestamp(self.data, len(self.data) - self.sizes[-1] - HEAD_SIZE + TIMESTAMP_AT)
            self._timestamps = first if first == last else array("q", map(self.timestamp, range(self.first, self.end)))
        return self._timestamps


@attrs.frozen(eq=False)
class Gap:
    """Positions that the log should hold and does not."""

    first: int
    end: int
    cause: str
