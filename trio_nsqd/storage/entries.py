"""A message that a channel holds apart from its backlog, packed in one integer.

From the top: a time in ms, position, body size, attempts, state. An integer is a fifth of the size of an
object, sorts by time in a heap, and is invisible to the garbage collector, whose pauses a million
objects would stretch past any heartbeat.

The time is when a deferred message is due, or since when any other has been in its state.
"""

DEFERRED, READY, DEAD, IN_FLIGHT = range(4)

STATE = 0b11
ATTEMPTS_SHIFT, ATTEMPTS = 2, 0xFFFF
SIZE_SHIFT, SIZE = 18, 0x3FFF_FFFF
POSITION_SHIFT, POSITION = 48, (1 << 62) - 1
TIME_SHIFT = 110
TIMELESS = (1 << TIME_SHIFT) - 1  # what is left sorts by position

WIDTH = 20  # bytes


def pack(time: int, position: int, size: int, attempts: int, state: int) -> int:
    return time << TIME_SHIFT | position << POSITION_SHIFT | size << SIZE_SHIFT | attempts << 2 | state


def time_of(entry: int) -> int:
    return entry >> TIME_SHIFT


def position_of(entry: int) -> int:
    return entry >> POSITION_SHIFT & POSITION


def size_of(entry: int) -> int:
    return entry >> SIZE_SHIFT & SIZE


def attempts_of(entry: int) -> int:
    return entry >> ATTEMPTS_SHIFT & ATTEMPTS


# Entries are stored by page, so a checkpoint rewrites only the pages that changed.
PAGE_BITS = 7
IN_FLIGHT_PAGE = -1
