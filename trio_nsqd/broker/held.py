"""A channel's messages that are neither in its backlog nor in flight: deferred, ready again, or dead."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import chain

from trio_nsqd.storage.entries import (
    DEAD,
    DEFERRED,
    PAGE_BITS,
    POSITION,
    POSITION_SHIFT,
    READY,
    SIZE,
    SIZE_SHIFT,
    STATE,
    TIME_SHIFT,
    position_of,
    size_of,
)

_PAGE_SHIFT, _PAGE = POSITION_SHIFT + PAGE_BITS, POSITION >> PAGE_BITS
_BELOW_PAGE = (1 << _PAGE_SHIFT) - 1
_SLOT = (1 << PAGE_BITS) - 1  # keys this small are objects that Python shares


def _bytes(entries: Iterable[int]) -> int:
    return sum(map((SIZE << SIZE_SHIFT).__and__, entries)) >> SIZE_SHIFT


class Held:
    """Entries by page and slot, which is how checkpoints and the reclaimer ask for them, and beside that
    an index for each state. The deferred heap and the ready queue drop a removed entry lazily.
    """

    def __init__(self) -> None:
        self.counts = [0, 0, 0]  # by state
        self.bytes = 0
        self.dead: dict[int, int] = {}  # by position, in order of death
        self.page_numbers: list[int] = []  # sorted
        self._pages: dict[int, dict[int, int]] = {}
        self._changed: set[int] = set()
        self._deferred: list[int] = []
        self._ready: deque[int] = deque()
        self._unfiled: deque[int] = deque()  # ready, after those, but in no page yet

    def add_ready(self, entries: Iterable[int]) -> None:
        """Most are delivered again at once, so filing them waits until someone needs the pages."""
        added = list(entries)
        self._unfiled += added
        self.counts[READY] += len(added)
        self.bytes += _bytes(added)

    def _file(self) -> None:
        if self._unfiled:
            entries = list(self._unfiled)
            self._forget_unfiled(entries)
            self.add(entries)

    def _forget_unfiled(self, first: list[int]) -> None:
        for _ in first:
            self._unfiled.popleft()
        self.counts[READY] -= len(first)
        self.bytes -= _bytes(first)

    def add(self, entries: Iterable[int]) -> None:
        self._file()
        pages, counts, size, last = self._pages, self.counts, 0, None
        for entry in entries:
            if (number := entry >> _PAGE_SHIFT & _PAGE) != last:
                if number not in pages:
                    pages[number] = {}
                    insort(self.page_numbers, number)
                self._changed.add(number)
                page, last = pages[number], number
            low = entry & _BELOW_PAGE  # arithmetic on a short integer is quicker
            page[low >> POSITION_SHIFT] = entry
            size += low >> SIZE_SHIFT & SIZE
            counts[state := low & STATE] += 1
            if state == READY:
                self._ready.append(entry)
            elif state == DEFERRED:
                heappush(self._deferred, entry)
            else:
                self.dead[position_of(entry)] = entry
        self.bytes += size

    def restore(self, entries: Iterable[int]) -> None:
        """Add entries that are stored already, in any order."""
        self.add(entries)
        self._changed.clear()
        self._ready = deque(sorted(self._ready))
        self.dead = {position_of(entry): entry for entry in sorted(self.dead.values())}

    def remove(self, entries: Iterable[int]) -> None:
        self._file()
        self._remove(entries)

    def _remove(self, entries: Iterable[int]) -> None:
        counts, size, last = self.counts, 0, None
        for entry in entries:
            if (number := entry >> _PAGE_SHIFT & _PAGE) != last:
                self._changed.add(number)
                page, last = self._pages[number], number
            low = entry & _BELOW_PAGE
            del page[low >> POSITION_SHIFT]
            size += low >> SIZE_SHIFT & SIZE
            counts[state := low & STATE] -= 1
            if state == DEAD:
                del self.dead[position_of(entry)]
        self.bytes -= size

    def clear(self) -> None:
        self._changed.update(self._pages)
        self._pages = {number: {} for number in self._pages}
        self._deferred, self._ready, self._unfiled, self.dead = [], deque(), deque(), {}
        self.counts, self.bytes = [0, 0, 0], 0

    def holds(self, entry: int) -> bool:
        page = self._pages.get(entry >> _PAGE_SHIFT & _PAGE)
        return page is not None and page.get(entry >> POSITION_SHIFT & _SLOT) is entry

    def next_due(self) -> float:
        """On Trio's clock."""
        return (self._deferred[0] >> TIME_SHIFT) / 1000 if self._deferred else math.inf

    def promote(self, now: int, most: int) -> None:
        """Make deferred entries that are due ready. No page changes: a past due time says the same."""
        self._file()
        heap, pages, limit, promoted = self._deferred, self._pages, now + 1 << TIME_SHIFT, 0
        while most and heap and heap[0] < limit:
            most -= 1
            entry = heappop(heap)
            page, slot = pages.get(entry >> _PAGE_SHIFT & _PAGE), entry >> POSITION_SHIFT & _SLOT
            if page and page.get(slot) is entry:
                page[slot] = entry = entry | READY
                self._ready.append(entry)
                promoted += 1
        self.counts[DEFERRED] -= promoted
        self.counts[READY] += promoted

    def oldest_ready(self) -> int | None:
        while self._ready and not self.holds(self._ready[0]):
            self._ready.popleft()
        return next(chain(self._ready, self._unfiled), None)

    @property
    def _filed_ready(self) -> int:
        return self.counts[READY] - len(self._unfiled)

    def ready(self) -> Iterator[int]:
        """In the order in which they will be delivered."""
        exact = len(self._ready) == self._filed_ready
        return chain(self._ready if exact else filter(self.holds, self._ready), self._unfiled)

    def take_ready(self, entries: list[int]) -> None:
        """Remove the first that `ready` gave."""
        filed, exact = entries[: self._filed_ready], len(self._ready) == self._filed_ready
        self._forget_unfiled(entries[len(filed) :])
        self._remove(filed)
        if exact:
            for _ in filed:
                self._ready.popleft()
        else:
            self.oldest_ready()

    def deferred(self) -> Iterator[int]:
        """Soonest first, by walking the heap from its root."""
        heap = self._deferred
        frontier = [(entry, 0) for entry in heap[:1]]
        while frontier:
            entry, index = heappop(frontier)
            for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
                heappush(frontier, (heap[child], child))
            if self.holds(entry):
                yield entry

    def between(self, start: int, end: int) -> Iterator[int]:
        """By position."""
        self._file()
        numbers = self.page_numbers
        for index in range(bisect_left(numbers, start >> PAGE_BITS), len(numbers)):
            page, first = self._pages[numbers[index]], numbers[index] << PAGE_BITS
            if first >= end:
                return
            yield from [page[slot] for slot in sorted(page) if start <= first + slot < end]

    def spans(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """The start, end and bytes of what is held there. A full page is one span, so a million are quick."""
        self._file()
        numbers = self.page_numbers
        for number in numbers[bisect_left(numbers, start >> PAGE_BITS) : bisect_left(numbers, (end >> PAGE_BITS) + 1)]:
            page, first = self._pages[number], number << PAGE_BITS
            if len(page) > _SLOT and start <= first:
                yield first, first + len(page), _bytes(page.values())
            else:
                yield from ((first + slot, first + slot + 1, size_of(entry)) for slot, entry in page.items())

    def take_changes(self) -> dict[int, list[int]]:
        """Each page that changed since the last call. Also the moment to shed what is no longer needed."""
        self._file()
        changes = {number: list(self._pages[number].values()) for number in self._changed}
        self._changed.clear()
        if emptied := [number for number, entries in changes.items() if not entries]:
            for number in emptied:
                del self._pages[number]
            self.page_numbers = sorted(self._pages)
        if len(self._deferred) > 2 * self.counts[DEFERRED]:
            self._deferred = list(filter(self.holds, self._deferred))
            heapify(self._deferred)
        if len(self._ready) > 2 * self.counts[READY]:
            self._ready = deque(self.ready())
        return changes
