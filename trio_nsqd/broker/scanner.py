"""The one task that runs every topic's and channel's timers."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol

import trio

from trio_nsqd.logs import logger
from trio_nsqd.wakeup import Wakeup

_MOST_CRASHES, _CRASH_WINDOW = 5, 60.0
_AFTER_CRASH = 0.1


class Timed(Protocol):
    alarm: float  # when the scanner will next call `tick`; the scanner alone sets it

    def tick(self, now: float) -> None: ...


class Scanner:
    """Sleeps until the earliest alarm, so idle channels cost nothing."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timed]] = []
        self._order = count()
        self._superseded = 0
        self._earlier = Wakeup()

    def schedule(self, timed: Timed, when: float) -> None:
        """See that `timed.tick` is called no later than `when`."""
        if when < timed.alarm:
            self.cancel(timed)
            timed.alarm = when
            if not self._heap or when < self._heap[0][0]:
                self._earlier.ring()
            heappush(self._heap, (when, next(self._order), timed))

    def cancel(self, timed: Timed) -> None:
        self._superseded += timed.alarm < math.inf
        timed.alarm = math.inf
        if self._superseded > 64 + len(self._heap) // 2:
            self._heap[:] = [item for item in self._heap if item[0] == item[2].alarm]
            heapify(self._heap)
            self._superseded = 0

    async def run(self) -> None:
        heap = self._heap
        while True:
            with trio.move_on_at(heap[0][0] if heap else math.inf):
                await self._earlier.wait()
            now, newest = trio.current_time(), next(self._order)
            # What a tick schedules waits for the next round, so long jobs go in slices between others' I/O.
            while heap and heap[0][0] <= now and heap[0][1] < newest and trio.current_time() < now + 0.01:
                when, _, timed = heappop(heap)
                if when == timed.alarm:
                    timed.alarm = math.inf
                    try:
                        timed.tick(now)
                    except Exception:
                        self.schedule(timed, now + _AFTER_CRASH)
                        raise


async def supervise(name: str, task: Callable[[], Awaitable[None]]) -> None:
    """Run `task` again when it crashes, until it has crashed too often to be believed."""
    crashes: deque[float] = deque(maxlen=_MOST_CRASHES)
    while True:
        try:
            return await task()
        except Exception as error:
            crashes.append(trio.current_time())
            if len(crashes) == _MOST_CRASHES and crashes[-1] - crashes[0] < _CRASH_WINDOW:
                raise RuntimeError(f"the {name} keeps crashing") from error
            logger.exception("the %s crashed; restarting it", name)
        await trio.sleep(_AFTER_CRASH)
