"""Timers run on Trio's clock, which never steps. What is stored is wall-clock time, which survives a restart."""

from collections.abc import Callable

import attrs
import trio

_ON_TIME, _LONGEST_GRACE = 0.005, 1.0


def grace(due: float, now: float) -> float:
    """How long to wait before holding a missed deadline against a client.

    A timer that fires late means that we were frozen or busy, so the client's answer may be waiting to be read.
    """
    return min(now - due, _LONGEST_GRACE) if now - due > _ON_TIME else 0.0


def now_ms() -> int:
    return int(trio.current_time() * 1000)


def due_ms(seconds: float) -> int:
    """The first whole ms on Trio's clock that is at least this far off."""
    return -int((trio.current_time() + seconds) * -1000 // 1)


@attrs.frozen
class WallClock:
    ns: Callable[[], int]

    def ms(self) -> int:
        return self.ns() // 1_000_000

    def epoch(self) -> int:
        """The wall-clock ms at which Trio's clock read 0, as the two stand now."""
        return round(self.ns() / 1e6 - trio.current_time() * 1000)
