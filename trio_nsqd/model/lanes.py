"""A topic has two logs, called lanes: one for messages that are due at once, and one for deferred publishes.

Positions in a lane are consecutive, so a depth is a subtraction. The lanes start far apart, so a position also
says which lane it is in.
"""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

LANE_LENGTH = 1 << 60


class Lanes(NamedTuple, Generic[T]):
    """One of something for each lane."""

    immediate: T
    deferred: T

    def at(self, position: int) -> T:
        return self.immediate if position < LANE_LENGTH else self.deferred


STARTS = Lanes(0, LANE_LENGTH)
END = 2 * LANE_LENGTH  # past every position


def lane_of(position: int) -> int:
    """The index of its lane, in `Lanes` or a stored list."""
    return position // LANE_LENGTH
