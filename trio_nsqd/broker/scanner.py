"""The one task that runs every topic's and channel's timers, and so expires the in-flight and deferred heaps."""

import math
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count

import trio

from trio_nsqd.broker.fuse import Fuse
from trio_nsqd.clock import let_input_in
from trio_nsqd.logger import logger
from trio_nsqd.wakeup import Wakeup

_MOST_CRASHES, _CRASH_WINDOW = 5, 60.0
_AFTER_CRASH = 0.1
_LONGEST_ROUND = 0.01


class Alarm:
    """Calls `ring` once its time has come. It is given a moment by which all input has since been read."""

    def __init__(self, scanner: "Scanner", ring: Callable[[float], None]) -> None:
        self.when = math.inf
        self._scanner, self._ring = scanner, ring

    def set(self, when: float) -> None:
        """See that it rings no later than `when`. Ringing forgets any later times."""
        if when < self.when:
            self.when = max(when, trio.current_time())  # a time long past would look like a freeze
            self._scanner._arm(self)

    def cancel(self) -> None:
        self.when = math.inf
        self._scanner._armed.pop(self, None)


class Scanner:
    """Sleeps until the earliest alarm, so idle channels cost nothing."""

    def __init__(self, fuse: Fuse) -> None:
        self._fuse = fuse
        self._armed: dict[Alarm, None] = {}
        self._heap: list[tuple[float, int, Alarm]] = []  # an item is stale if its alarm has another time now
        self._order = count()
        self._earlier = Wakeup()

    def _arm(self, alarm: Alarm) -> None:
        self._armed[alarm] = None
        if not self._heap or alarm.when < self._heap[0][0]:
            self._earlier.ring()
        heappush(self._heap, (alarm.when, next(self._order), alarm))
        if len(self._heap) > 2 * len(self._armed) + 64:
            self._rebuild()

    def _rebuild(self) -> None:
        self._heap[:] = [(alarm.when, next(self._order), alarm) for alarm in self._armed]
        heapify(self._heap)

    async def supervise(self) -> None:
        """Scan again after a crash of the scanner's own, from a new heap, until it has crashed too often."""
        crashes: deque[float] = deque(maxlen=_MOST_CRASHES)
        while True:
            try:
                self._rebuild()
                await self._scan()
            except Exception as error:
                crashes.append(trio.current_time())
                if len(crashes) == _MOST_CRASHES and crashes[-1] - crashes[0] < _CRASH_WINDOW:
                    raise RuntimeError("the scanner keeps crashing") from error
                logger.exception("the scanner crashed; restarting it")
            await trio.sleep(_AFTER_CRASH)

    async def _scan(self) -> None:
        heap = self._heap
        while True:
            with trio.move_on_at(heap[0][0] if heap else math.inf):
                await self._earlier.wait()
            if heap and heap[0][0] <= (moment := trio.current_time()):
                await let_input_in(heap[0][0])
                self._ring_until(moment)

    def _ring_until(self, moment: float) -> None:
        # What an alarm sets waits for the next round, so long jobs go in slices between others' I/O.
        heap, newest, stop_at = self._heap, next(self._order), trio.current_time() + _LONGEST_ROUND
        while heap and heap[0][0] <= moment and heap[0][1] < newest and trio.current_time() < stop_at:
            when, _, alarm = heappop(heap)
            if when == alarm.when:
                try:
                    alarm.cancel()
                    alarm._ring(moment)
                except Exception as error:  # a channel may be half changed, and nothing may resume on that
                    return self._fuse.blow(error)
