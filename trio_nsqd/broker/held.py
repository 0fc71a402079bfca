"""A channel's messages that are neither in its backlog nor in flight: deferred, ready again, or dead."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import heappush
from itertools import chain

from trio_nsqd.broker.lines import DeferredHeap, ReadyQueue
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
_SWEPT_PER_REMOVAL = 6
_SLOT = (1 << PAGE_BITS) - 1  # keys this small are objects that Python shares


def _bytes(entries: Iterable[int]) -> int:
    return sum(map((SIZE << SIZE_SHIFT).__and__, entries)) >> SIZE_SHIFT


class Held:
    """Entries by page and slot, which is how checkpoints and the reclaimer ask for them, and beside that
    an index for each state.
    """

    def __init__(self) -> None:
        self.counts = [0, 0, 0]  # by state
        self.bytes = 0
        self.dead: dict[int, int] = {}  # by position, in order of death
        self.page_numbers: list[int] = []  # sorted
        self._pages: dict[int, dict[int, int]] = {}
        self._changed: set[int] = set()
        self._deferred, self._ready = DeferredHeap(), ReadyQueue()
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
                self._ready.rest.append(entry)
            elif state == DEFERRED:
                heappush(self._deferred.heap, entry)
            else:
                self.dead[position_of(entry)] = entry
        self.bytes += size

    def restore(self, entries: Iterable[int]) -> None:
        """Add entries that are stored already, in any order."""
        self.add(entries)
        self._changed.clear()
        self._ready.rest = deque(sorted(self._ready))
        self.dead = {position_of(entry): entry for entry in sorted(self.dead.values())}

    def remove(self, entries: list[int]) -> None:
        self._file()
        self._remove(entries)
        effort = _SWEPT_PER_REMOVAL * len(entries) + 1
        self._deferred.sweep(self.holds, self.counts[DEFERRED], effort)
        self._ready.drop_removed_head(self.holds)
        self._ready.sweep(self.holds, self.counts[READY], effort)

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
        self._deferred, self._ready, self._unfiled, self.dead = DeferredHeap(), ReadyQueue(), deque(), {}
        self.counts, self.bytes = [0, 0, 0], 0

    def clear_living(self) -> None:
        """Remove all but the dead. The work for each entry falls on whichever kind there are fewer of."""
        if (dead := self.counts[DEAD]) > sum(self.counts) - dead:
            self.remove([*filter(self.holds, self._deferred), *self.ready()])
        else:
            kept = list(self.dead.values())
            self.clear()
            self.add(kept)

    def holds(self, entry: int) -> bool:
        page = self._pages.get(entry >> _PAGE_SHIFT & _PAGE)
        return page is not None and page.get(entry >> POSITION_SHIFT & _SLOT) is entry

    def next_due(self) -> float:
        """On Trio's clock."""
        return math.inf if (entry := self._deferred.first()) is None else (entry >> TIME_SHIFT) / 1000

    def promote(self, now: int, most: int) -> None:
        """Make deferred entries that are due ready. No page changes: a past due time says the same."""
        self._file()
        pages, promoted = self._pages, 0
        for entry in self._deferred.pop_below(now + 1 << TIME_SHIFT, most):
            page, slot = pages.get(entry >> _PAGE_SHIFT & _PAGE), entry >> POSITION_SHIFT & _SLOT
            if page and page.get(slot) is entry:
                page[slot] = entry = entry | READY
                self._ready.rest.append(entry)
                promoted += 1
        self.counts[DEFERRED] -= promoted
        self.counts[READY] += promoted

    def oldest_ready(self) -> int | None:
        self._ready.drop_removed_head(self.holds)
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
            self._ready.drop_first(len(filed))
        else:
            self._ready.drop_removed_head(self.holds)

    def copy_of_ready(self) -> list[int]:
        """Quick to make, but only those that it `holds` count."""
        self._file()
        return list(self._ready)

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
        """Each page that changed since the last call. Those that are empty are then forgotten."""
        self._file()
        changes = {number: list(self._pages[number].values()) for number in self._changed}
        self._changed.clear()
        if emptied := [number for number, entries in changes.items() if not entries]:
            for number in emptied:
                del self._pages[number]
            self.page_numbers = sorted(self._pages)
        return changes
