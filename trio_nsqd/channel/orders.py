"""The order in which deferred entries fall due, and the order in which ready ones are delivered.

Taking an entry from the middle of either is slow, so a removed one stays and is skipped. Once those outnumber
the rest, each removal sweeps a few out: to do a million at once would stall the event loop.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from itertools import chain

IsHeld = Callable[[int], bool]  # false of a removed entry


class DeferredHeap:
    """The heap that the scanner's calls expire."""

    def __init__(self) -> None:
        self._heap: list[int] = []
        self._unswept: list[int] = []  # a heap too, which stays one as its end is cut off

    def __iter__(self) -> Iterator[int]:
        return chain(self._heap, self._unswept)

    def extend(self, entries: Iterable[int]) -> None:
        for entry in entries:
            heappush(self._heap, entry)

    def first(self) -> int | None:
        return min(self._heap[:1] + self._unswept[:1], default=None)

    def pop_below(self, limit: int, most: int) -> list[int]:
        self.extend(_pop_below(self._unswept, limit, most))
        return _pop_below(self._heap, limit, most)

    def sweep(self, is_held: IsHeld, live: int, effort: int) -> None:
        if not self._unswept and len(self._heap) > 2 * live:
            self._unswept, self._heap = self._heap, []
        self.extend(filter(is_held, self._unswept[-effort:]))
        del self._unswept[-effort:]


def _pop_below(heap: list[int], limit: int, most: int) -> list[int]:
    popped = []
    for _ in range(most):
        if not heap or heap[0] >= limit:
            break
        popped.append(heappop(heap))
    return popped


class ReadyQueue:
    """First in, first out."""

    def __init__(self) -> None:
        self._swept: deque[int] = deque()
        self._rest: deque[int] = deque()  # after those

    def __len__(self) -> int:
        return len(self._swept) + len(self._rest)

    def __iter__(self) -> Iterator[int]:
        return chain(self._swept, self._rest)

    def extend(self, entries: Iterable[int]) -> None:
        self._rest += entries

    def drop_first(self, count: int) -> None:
        for _ in range(count):
            (self._swept or self._rest).popleft()

    def drop_removed_head(self, is_held: IsHeld) -> None:
        while (part := self._swept or self._rest) and not is_held(part[0]):
            part.popleft()

    def sweep(self, is_held: IsHeld, live: int, effort: int) -> None:
        if self._swept or len(self._rest) > 2 * live:
            self._swept += filter(is_held, [self._rest.popleft() for _ in range(min(effort, len(self._rest)))])
            if not self._rest:
                self._swept, self._rest = self._rest, self._swept
