"""Runs that were lately read from segments, under one bound for all logs."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict

from trio_nsqd.model.run import Gap, Run

CAPACITY = 16 << 20
_OVERHEAD = 600


def _weight(run: Run | Gap) -> int:
    return _OVERHEAD + (len(run.data) + 8 * len(run.sizes) if isinstance(run, Run) else 0)


class Cache:
    """Nothing depends on what it holds: a reader keeps what it is using."""

    def __init__(self) -> None:
        self._order: OrderedDict[Run | Gap, LogCache] = OrderedDict()  # least recently used first
        self._weight = 0

    def _admit(self, run: Run | Gap, owner: "LogCache") -> None:
        self._order[run] = owner
        self._weight += _weight(run)
        # Counted, so that it ends even if a bug has left the cache half changed, and the daemon is stopping for that.
        for _ in range(len(self._order)):
            if self._weight <= CAPACITY:
                break
            oldest, owner = next(iter(self._order.items()))
            owner.discard(oldest.first, oldest.first + 1)

    def _release(self, run: Run | Gap) -> None:
        del self._order[run]
        self._weight -= _weight(run)


class LogCache:
    """One log's share of the cache."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._firsts: list[int] = []
        self._runs: list[Run | Gap] = []

    def find(self, position: int) -> Run | Gap | None:
        index = bisect_right(self._firsts, position)
        if index and position < (run := self._runs[index - 1]).end:
            self._cache._order.move_to_end(run)
            return run
        return None

    def add(self, run: Run | Gap) -> None:
        index = self.discard(run.first, run.end)  # they would hide it
        self._firsts.insert(index, run.first)
        self._runs.insert(index, run)
        self._cache._admit(run, self)

    def discard(self, start: int, end: int) -> int:
        """Drop the runs that begin from `start` up to `end`. Returns where they were."""
        index = bisect_left(self._firsts, start)
        while index < len(self._firsts) and self._firsts[index] < end:
            del self._firsts[index]
            self._cache._release(self._runs.pop(index))
        return index
