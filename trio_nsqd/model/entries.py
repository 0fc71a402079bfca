"""An entry stands for one message that a channel keeps apart from its backlog. It is packed in one integer.

From the top, it holds a time in ms, the position, the body's size, the attempts so far and the state. An integer is
a fifth of the size of an object, sorts by time in a heap, and is invisible to the garbage collector, whose pauses a
million objects would stretch past any heartbeat.

The time is when a deferred message is due, or since when any other has been in its state.
"""

from collections.abc import Iterable, Sequence

DEFERRED, READY, DEAD, IN_FLIGHT = range(4)

_STATE = 0b11
_ATTEMPTS_SHIFT, _ATTEMPTS = 2, 0xFFFF
_SIZE_SHIFT, _SIZE = 18, 0x3FFF_FFFF
_POSITION_SHIFT, _POSITION = 48, (1 << 62) - 1
_TIME_SHIFT = 110
_BELOW_POSITION, _BELOW_TIME = (1 << _POSITION_SHIFT) - 1, (1 << _TIME_SHIFT) - 1
_WIDTH = 20  # bytes, when stored


def pack(time: int, position: int, size: int, attempts: int, state: int) -> int:
    return time << _TIME_SHIFT | position << _POSITION_SHIFT | size << _SIZE_SHIFT | attempts << _ATTEMPTS_SHIFT | state


def pack_many(
    time: int, first: int, sizes: Sequence[int], indexes: Iterable[int], attempts: int, state: int
) -> list[int]:
    """Entries for some of the messages that begin at position `first` and have those `sizes`."""
    common = pack(time, first, 0, attempts, state)
    return [common + (index << _POSITION_SHIFT | sizes[index] << _SIZE_SHIFT) for index in indexes]


def time_of(entry: int) -> int:
    return entry >> _TIME_SHIFT


def position_of(entry: int) -> int:
    return entry >> _POSITION_SHIFT & _POSITION


def size_of(entry: int) -> int:
    return entry >> _SIZE_SHIFT & _SIZE


def attempts_of(entry: int) -> int:
    return (entry & _BELOW_POSITION) >> _ATTEMPTS_SHIFT & _ATTEMPTS


def state_of(entry: int) -> int:
    return entry & _STATE


def total_size(entries: Iterable[int]) -> int:
    return sum(map((_SIZE << _SIZE_SHIFT).__and__, entries)) >> _SIZE_SHIFT


def lowest_at(time: int) -> int:
    """A number that is above every earlier entry, and above no other."""
    return time << _TIME_SHIFT


def made_ready(entry: int) -> int:
    return entry & ~_STATE | READY


def moved(entry: int, time: int, state: int) -> int:
    return time << _TIME_SHIFT | entry & _BELOW_TIME & ~_STATE | state


def with_attempts(entry: int, attempts: int) -> int:
    return entry + (attempts - attempts_of(entry) << _ATTEMPTS_SHIFT)


def to_bytes(entries: Iterable[int]) -> bytes:
    return b"".join([entry.to_bytes(_WIDTH, signed=True) for entry in entries])


def from_bytes(data: bytes, later_by: int) -> list[int]:
    """The entries that `to_bytes` stored, with `later_by` ms added to each time."""
    shift = later_by << _TIME_SHIFT
    return [int.from_bytes(data[at : at + _WIDTH], signed=True) + shift for at in range(0, len(data), _WIDTH)]
