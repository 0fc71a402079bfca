"""One topic's or channel's way into the logs."""

from collections import deque
from collections.abc import Callable

from trio_nsqd.log.log import Log
from trio_nsqd.model.lanes import Lanes
from trio_nsqd.model.run import Gap, Run

_NOTHING = Gap(0, 0, "")
_MOST_HANDED = 4  # more than any one step needs at once


class Reader:
    """It keeps the run that it is working through and those that it waited for, so progress never rests on a cache."""

    def __init__(self, logs: Lanes[Log], on_arrival: Callable[[], None]) -> None:
        self._logs, self._on_arrival = logs, on_arrival
        self._current: Run | Gap = _NOTHING
        self._handed: deque[Run | Gap] = deque(maxlen=_MOST_HANDED)
        self._awaited: set[int] = set()

    def read(self, position: int, ahead: int = 0) -> Run | Gap | None:
        """What is at `position`, or None if it has been sent for. Any `ahead` says that the rest is wanted next."""
        found: Run | Gap | None = self._current
        if self._current.first <= position < self._current.end:
            return found
        for found in self._handed:
            if found.first <= position < found.end:
                break
        else:
            log = self._logs.at(position)
            if not (found := log.read_nowait(position, ahead)):
                self._send_for(log, position, ahead)
                return None
        if ahead:
            self._current = found
        return found

    def _send_for(self, log: Log, position: int, ahead: int) -> None:
        def arrive(found: Run | Gap | None) -> None:
            self._awaited.remove(position)
            if found:
                self._handed.append(found)
            self._on_arrival()

        if position not in self._awaited:
            self._awaited.add(position)
            log.read_soon(position, ahead, arrive)

    def rest(self, *, done: bool) -> bool:
        """Let go of what was waited for, and if `done` of the current run too. False if it is still waiting."""
        if not self._awaited:
            self._handed.clear()
        if done:
            self._current = _NOTHING
        return not self._awaited
