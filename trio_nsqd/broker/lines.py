"""The order of a channel's deferred messages, and of those that are ready again.

Taking an entry from the middle of either is slow, so a removed one stays and is skipped. Once those outnumber
the rest, each removal sweeps a few out: to do a million at once would stall the event loop.
"""

from collections import deque
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import chain

Holds = Callable[[int], bool]  # false of a removed entry


class DeferredHeap:
    def __init__(self) -> None:
        self.heap: list[int] = []
        self._unswept: list[int] = []  # a heap too, which stays one as its end is cut off

    def first(self) -> int | None:
        return min(self.heap[:1] + self._unswept[:1], default=None)

    def pop_below(self, limit: int, most: int) -> list[int]:
        for entry in _pop_below(self._unswept, limit, most):
            heappush(self.heap, entry)
        return _pop_below(self.heap, limit, most)

    def __iter__(self) -> Iterator[int]:
        return chain(self.heap, self._unswept)

    def sweep(self, holds: Holds, live: int, effort: int) -> None:
        if not self._unswept and len(self.heap) > 2 * live:
            self._unswept, self.heap = self.heap, []
        for entry in filter(holds, self._unswept[-effort:]):
            heappush(self.heap, entry)
        del self._unswept[-effort:]


def _pop_below(heap: list[int], limit: int, most: int) -> list[int]:
    popped = []
    for _ in range(most):
        if not heap or heap[0] >= limit:
            break
        popped.append(heappop(heap))
    return popped


class ReadyQueue:
    def __init__(self) -> None:
        self._swept: deque[int] = deque()
        self.rest: deque[int] = deque()  # after those

    def __len__(self) -> int:
        return len(self._swept) + len(self.rest)

    def __iter__(self) -> Iterator[int]:
        return chain(self._swept, self.rest)

    def drop_first(self, count: int) -> None:
        for _ in range(count):
            (self._swept or self.rest).popleft()

    def drop_removed_head(self, holds: Holds) -> None:
        while (part := self._swept or self.rest) and not holds(part[0]):
            part.popleft()

    def sweep(self, holds: Holds, live: int, effort: int) -> None:
        if self._swept or len(self.rest) > 2 * live:
            self._swept += filter(holds, [self.rest.popleft() for _ in range(min(effort, len(self.rest)))])
            if not self.rest:
                self._swept, self.rest = self.rest, self._swept
