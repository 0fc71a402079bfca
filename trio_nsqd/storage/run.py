"""What reading a log yields: a run of messages, or a gap where some were lost."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, repeat

import attrs

from trio_nsqd.protocol.frames import HEAD_SIZE, TIMESTAMP_AT, Bytes

# A topic has two logs, or lanes: one for messages due now and one for deferred publishes. Positions in
# a lane are consecutive, so a depth is a subtraction; the second lane's start here, so one number says both.
LATER = 1 << 60
LANES = (0, LATER)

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
    _totals: Sequence[int] = attrs.field(init=False, default=())
    _timestamps: Sequence[int] = attrs.field(init=False, default=())

    def bytes_to(self, position: int) -> int:
        """The size of this run's bodies ahead of `position`."""
        index = position - self.first
        if not index:
            return 0
        if position == self.end:
            return len(self.data) - HEAD_SIZE * index
        if not self._totals:
            self._totals = array("I", list(accumulate(self.sizes)))
        return self._totals[index - 1]

    def offset(self, position: int) -> int:
        return self.bytes_to(position) + HEAD_SIZE * (position - self.first)

    def frames(self, start: int, end: int) -> Bytes:
        if start == self.first and end == self.end:
            return self.data
        return memoryview(self.data)[self.offset(start) : self.offset(end)]

    def reach(self, start: int, end: int, budget: int) -> int:
        """The furthest end, up to `end`, whose frames fit in `budget` bytes; but one message always fits."""
        limit = self.offset(start) + budget
        return start + 1 + bisect_right(range(start + 2, end + 1), limit, key=self.offset)

    def timestamp(self, position: int) -> int:
        stamp: int = _read_timestamp(self.data, self.offset(position) + TIMESTAMP_AT)[0]
        return stamp

    def timestamps(self) -> Sequence[int]:
        if not self._timestamps:
            first, last = self.timestamp(self.first), self.timestamp(self.end - 1)
            # Equal ends mean one batch, and so one timestamp.
            each = map(self.timestamp, range(self.first, self.end))
            self._timestamps = array("q", repeat(first, len(self.sizes)) if first == last else each)
        return self._timestamps


@attrs.frozen(eq=False)
class Gap:
    """Positions that the log should hold and does not."""

    first: int
    end: int
    cause: str
