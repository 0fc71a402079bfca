"""Message IDs: three hex digits of node ID, then thirteen of a sequence that never repeats."""

import errno
from collections.abc import Callable

SEQUENCE_BITS = 52
SEQUENCE = (1 << SEQUENCE_BITS) - 1

_BLOCK = 1 << 16
_AHEAD = 1 << 32
_YEAR_2025 = 1_735_689_600


def first_sequence(wall_ns: int) -> int:
    """Where a new data folder starts counting: past any folder that was made earlier and then wiped."""
    return max(1, wall_ns // 10**9 - _YEAR_2025) << 20


class Ids:
    """Hands out IDs below a reservation that is on disk. A restart begins above it."""

    def __init__(self, node_id: int, start: int) -> None:
        self._node = node_id << SEQUENCE_BITS
        self.next = self.reserved = start
        self.on_low: Callable[[], None] = lambda: None  # should bring on a checkpoint

    @property
    def wanted(self) -> int:
        """The reservation that the next checkpoint should store."""
        return self.next + _AHEAD

    def block(self, least: int) -> range:
        """IDs for one log alone, so that its messages' IDs are consecutive whatever other topics do."""
        start, size = self.next, max(least, _BLOCK)
        if start + size > self.reserved:
            raise OSError(errno.EIO, "no message IDs are reserved, because checkpoints are failing")
        self.next += size
        if self.reserved - self.next < _AHEAD // 2:
            self.on_low()
        return range(self._node | start, (self._node | start) + size)
