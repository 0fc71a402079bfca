"""Recently read runs, under one bound for all logs."""

from bisect import bisect_left, bisect_right
from collections import OrderedDict

from trio_nsqd.storage.run import Gap, Run

_CAPACITY = 24 << 20
_LEAST_RUNS = 2  # whoever compares the heads of both lanes needs them at once
_OVERHEAD = 600


class Shelf:
    """One log's share of the cache."""

    def __init__(self, cache: "Cache") -> None:
        self._cache = cache
        self._firsts: list[int] = []
        self._runs: list[Run | Gap] = []

    def find(self, position: int) -> Run | Gap | None:
        index = bisect_right(self._firsts, position)
        if index and position < (run := self._runs[index - 1]).end:
            self._cache.order.move_to_end(run)
            return run
        return None

    def add(self, run: Run | Gap) -> None:
        self.discard(run.first, run.end)  # they would hide it
        index = bisect_left(self._firsts, run.first)
        self._firsts.insert(index, run.first)
        self._runs.insert(index, run)
        self._cache.admit(run, self)

    def discard(self, start: int, end: int) -> None:
        """Drop the runs that begin from `start` up to `end`."""
        where = slice(bisect_left(self._firsts, start), bisect_left(self._firsts, end))
        for run in self._runs[where]:
            self._cache.release(run)
        del self._firsts[where], self._runs[where]


def _weight(run: Run | Gap) -> int:
    return _OVERHEAD + (len(run.data) + 8 * len(run.sizes) if isinstance(run, Run) else 0)


class Cache:
    def __init__(self) -> None:
        self.order: OrderedDict[Run | Gap, Shelf] = OrderedDict()  # least recently used first
        self._weight = 0

    def admit(self, run: Run | Gap, shelf: Shelf) -> None:
        self.order[run] = shelf
        self._weight += _weight(run)
        while self._weight > _CAPACITY and len(self.order) > _LEAST_RUNS:
            oldest, owner = next(iter(self.order.items()))
            owner.discard(oldest.first, oldest.first + 1)

    def release(self, run: Run | Gap) -> None:
        del self.order[run]
        self._weight -= _weight(run)
