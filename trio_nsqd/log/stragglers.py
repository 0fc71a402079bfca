"""Stragglers are the few messages that channels still hold among many that are finished."""

from collections.abc import Callable, Iterable

from trio_nsqd.log.block import size_alone
from trio_nsqd.model.entries import position_of, size_of

MOST_STRAGGLERS = 20_000

Pins = Callable[[int, int], Iterable[int]]  # the entries of the messages still needed between two positions


def is_pinned(pins: Pins, start: int, end: int) -> bool:
    return next(iter(pins(start, end)), None) is not None


def find(pinned: Iterable[int], size: int) -> tuple[bool, list[int]]:
    """Whether they are few enough to copy out of `size` bytes, and their positions: all, or those it took to tell."""
    positions: set[int] = set()
    room = size // 4
    for entry in pinned:
        if (position := position_of(entry)) not in positions:
            positions.add(position)
            room -= size_alone(size_of(entry))
            if room < 0 or len(positions) > MOST_STRAGGLERS:
                return False, [*positions]
    return True, sorted(positions)
