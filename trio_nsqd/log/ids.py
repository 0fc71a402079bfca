"""Message IDs: three hex digits of node ID, then thirteen of a sequence that never repeats."""

import errno
import secrets

SEQUENCE_BITS = 52
SEQUENCE = (1 << SEQUENCE_BITS) - 1

_BLOCK = 1 << 16
_AHEAD = 1 << 32


def first_sequence() -> int:
    """Where a new data folder starts counting: at random, since two may be made at once with one node ID."""
    return 1 + secrets.randbelow(SEQUENCE // 2)


def after_restart(reserved: int) -> int:
    """Past all that was reserved, by a random distance, so that a restored backup parts from its original."""
    return reserved + secrets.randbelow((SEQUENCE - reserved >> 16) + 1)


def after_repair(highest_known: int) -> int:
    """Finished messages leave no trace of their IDs, so go as far as 256 restarts could have."""
    return highest_known + _AHEAD + (SEQUENCE - highest_known >> 8)


class Ids:
    """Hands out IDs below a reservation that is on disk. A restart begins above it."""

    def __init__(self, node_id: int, start: int) -> None:
        self._node = node_id << SEQUENCE_BITS
        self._next = self._reserved = start

    @property
    def low(self) -> bool:
        """Whether it needs a checkpoint soon."""
        return self._reserved - self._next < _AHEAD // 2

    def propose(self, *, last: bool) -> int:
        """The reservation for a checkpoint to store. The `last` one gives back what was not used."""
        wanted = self._next if last else min(self._next + _AHEAD, SEQUENCE)
        self._reserved = min(self._reserved, wanted)
        return wanted

    def confirm(self, reserved: int) -> None:
        self._reserved = reserved

    def block(self, least: int) -> range:
        """IDs for one log alone, so that its messages' IDs are consecutive whatever other topics do."""
        start, size = self._next, max(least, _BLOCK)
        if start + size > self._reserved:
            raise OSError(errno.EIO, "no message IDs are reserved, because checkpoints are failing")
        self._next += size
        return range(self._node | start, (self._node | start) + size)
