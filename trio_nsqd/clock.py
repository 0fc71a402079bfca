"""The daemon's time."""

from collections.abc import Callable

import trio

from trio_nsqd.model.instant import Instant

_STALL, _LONGEST_GRACE = 0.1, 1.0
_PASSES = 3  # of the scheduler, for input that is waiting to reach its handler


class Clock:
    """`now` is the last reading, which is taken once a turn."""

    def __init__(self, wall_ns: Callable[[], int]) -> None:
        self._wall_ns, self.seconds = wall_ns, trio.lowlevel.current_clock().current_time
        self.now = self.read()

    def read(self) -> Instant:
        self.now = now = Instant(self.seconds(), self._wall_ns())
        return now


async def let_input_in(deadline: float) -> None:
    """Call this before acting on a deadline that has passed, since the answer may be waiting to be read.

    If the daemon was frozen, clients also get a moment to send what they could not.
    """
    if (late := trio.current_time() - deadline) > _STALL:
        await trio.sleep(min(late, _LONGEST_GRACE))
    for _ in range(_PASSES):
        await trio.lowlevel.checkpoint()
