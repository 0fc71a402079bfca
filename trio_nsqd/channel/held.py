"""A channel's messages that are neither in its backlog nor in flight: the deferred, the ready again and the dead."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, islice

from trio_nsqd.channel.orders import DeferredHeap, ReadyQueue
from trio_nsqd.channel.pages import Pages
from trio_nsqd.model.entries import (
    DEAD,
    DEFERRED,
    READY,
    attempts_of,
    lowest_at,
    made_ready,
    position_of,
    state_of,
    time_of,
    total_size,
)
from trio_nsqd.model.lanes import END
from trio_nsqd.model.rows import PAGE_SIZE
from trio_nsqd.model.spans import Span

_SWEPT_PER_REMOVAL = 6

Entries = Pages[int, int]  # by place in the page, since keys that small are objects that Python shares


def _file(pages: Entries, entries: Iterable[int]) -> None:
    last = None
    for entry in entries:
        number, place = divmod(position_of(entry), PAGE_SIZE)
        if number != last:
            page, last = pages.edit(number), number
        page[place] = entry


def _unfile(pages: Entries, entries: Iterable[int]) -> None:
    last = None
    for entry in entries:
        number, place = divmod(position_of(entry), PAGE_SIZE)
        if number != last:
            page, last = pages.edit(number), number
        del page[place]


def _between(pages: Entries, start: int, end: int) -> Iterator[int]:
    for first, page in pages.between(start, end):
        yield from [page[place] for place in sorted(page) if start <= first + place < end]


class Held:
    """Entries are filed by position, for checkpoints and searches. The deferred and the ready also have an order."""

    def __init__(self) -> None:
        self.deferred_count = self.ready_count = self.dead_count = 0
        self._living_bytes = self._dead_bytes = 0
        self._living: Entries = Pages()
        self._dead: Entries = Pages()
        self._deferred, self._ready = DeferredHeap(), ReadyQueue()
        # Most ready entries are delivered again at once, so they wait here, behind those, until pages are needed.
        self._unfiled: deque[int] = deque()

    @property
    def bytes(self) -> int:
        return self._living_bytes + self._dead_bytes

    def add(self, entries: list[int], state: int) -> None:
        """Add entries that are all in that state."""
        if state == DEAD:
            _file(self._dead, entries)
        elif state == DEFERRED:
            _file(self._living, entries)
            self._deferred.extend(entries)
        else:
            self._unfiled += entries
        self._count(entries, state, 1)

    def restore(self, entries: list[int]) -> None:
        """Add entries that are stored already, in any order and state."""
        for state in (DEFERRED, READY, DEAD):
            some = [entry for entry in entries if state_of(entry) == state]
            self.add(sorted(some) if state == READY else some, state)
        self._take_changed_numbers()

    def _count(self, entries: list[int], state: int, sign: int) -> None:
        count, size = sign * len(entries), sign * total_size(entries)
        if state == DEAD:
            self.dead_count += count
            self._dead_bytes += size
            return
        self._living_bytes += size
        if state == READY:
            self.ready_count += count
        else:
            self.deferred_count += count

    def _file_all(self) -> None:
        if self._unfiled:
            _file(self._living, self._unfiled)
            self._ready.extend(self._unfiled)
            self._unfiled.clear()

    def remove(self, entries: list[int]) -> None:
        """Remove entries in any state, from anywhere in their orders."""
        self._file_all()
        for state in {*map(state_of, entries)}:
            some = [entry for entry in entries if state_of(entry) == state]
            _unfile(self._dead if state == DEAD else self._living, some)
            self._count(some, state, -1)
        effort = _SWEPT_PER_REMOVAL * len(entries) + 1
        self._deferred.sweep(self._is_living, self.deferred_count, effort)
        self._ready.drop_removed_head(self._is_living)
        self._ready.sweep(self._is_living, self.ready_count, effort)

    def clear_living(self) -> None:
        self._living.clear()
        self._deferred, self._ready, self._unfiled = DeferredHeap(), ReadyQueue(), deque()
        self.deferred_count = self.ready_count = self._living_bytes = 0

    def clear(self) -> None:
        self.clear_living()
        self._dead.clear()
        self.dead_count = self._dead_bytes = 0

    def _is_living(self, entry: int) -> bool:
        number, place = divmod(position_of(entry), PAGE_SIZE)
        page = self._living.get(number)
        return page is not None and page.get(place) is entry

    def next_due(self) -> float:
        """When the first deferred entry is due, in `Instant.seconds`."""
        return math.inf if (entry := self._deferred.first()) is None else time_of(entry) / 1000

    def promote(self, now_ms: int, most: int) -> None:
        """Make deferred entries that are due ready. No page counts as changed: a past due time says the same."""
        self._file_all()
        promoted = []
        for entry in self._deferred.pop_below(lowest_at(now_ms + 1), most):
            number, place = divmod(position_of(entry), PAGE_SIZE)
            if (page := self._living.get(number)) and page.get(place) is entry:
                page[place] = entry = made_ready(entry)
                promoted.append(entry)
        self._ready.extend(promoted)
        self.deferred_count -= len(promoted)
        self.ready_count += len(promoted)

    def ready(self) -> Iterator[int]:
        """The ready entries, in the order in which they will be delivered."""
        exact = len(self._ready) + len(self._unfiled) == self.ready_count
        return chain(self._ready if exact else filter(self._is_living, self._ready), self._unfiled)

    def ready_is_scattered(self) -> bool:
        """Whether the next two are retries from different pages, as they are after delays with jitter."""
        first_two = [*islice(self.ready(), 2)]
        return all(map(attempts_of, first_two)) and len({position_of(entry) // PAGE_SIZE for entry in first_two}) == 2

    def ready_by_page(self) -> Iterator[int]:
        """Like `ready`, but each retry brings on the others in its page, so that they share reads. `remove` them."""
        self._file_all()
        seen = set()
        for entry in self.ready():
            if not attempts_of(entry):
                yield entry
            elif (number := position_of(entry) // PAGE_SIZE) not in seen:
                seen.add(number)
                yield entry
                page = self._living.get(number, {})
                others = (page[place] for place in sorted(page))
                yield from (e for e in others if state_of(e) == READY and e is not entry and attempts_of(e))

    def take_ready(self, entries: list[int]) -> None:
        """Remove the first entries that `ready` gave."""
        filed_count = self.ready_count - len(self._unfiled)
        filed = entries[:filed_count]
        _unfile(self._living, filed)
        if len(self._ready) == filed_count:
            self._ready.drop_first(len(filed))
        else:
            self._ready.drop_removed_head(self._is_living)
        for _ in range(len(entries) - len(filed)):
            self._unfiled.popleft()
        self._count(entries, READY, -1)

    def between(self, start: int, end: int) -> Iterator[int]:
        """The entries at those positions, in order."""
        self._file_all()
        living = _between(self._living, start, end)
        return merge(living, _between(self._dead, start, end), key=position_of) if self.dead_count else living

    def scan(self, start: int, most: int, *, dead: bool) -> tuple[list[int], int]:
        """The first `most` of the dead or the living entries from `start` on, and where to carry on: END if nowhere."""
        self._file_all()
        found = list(islice(_between(self._dead if dead else self._living, start, END), most))
        return found, position_of(found[-1]) + 1 if len(found) == most else END

    def cover(self, start: int, end: int) -> tuple[list[Span], int]:
        """The positions held there, and their bytes. A full page is one span, so that a million are quick."""
        self._file_all()
        covered, size = [], 0
        for first, page in chain(self._living.between(start, end), self._dead.between(start, end)):
            inside = (
                page if start <= first <= end - PAGE_SIZE else {k: page[k] for k in page if start <= first + k < end}
            )
            size += total_size(inside.values())
            whole = len(inside) == PAGE_SIZE
            covered += [(first, first + PAGE_SIZE)] if whole else [(first + k, first + k + 1) for k in inside]
        return covered, size

    def _take_changed_numbers(self) -> set[int]:
        self._file_all()
        return self._living.take_changes() | self._dead.take_changes()

    def take_changes(self) -> dict[int, list[int]]:
        """The entries of each page that changed since the last call."""
        return {
            number: [*self._living.get(number, {}).values(), *self._dead.get(number, {}).values()]
            for number in self._take_changed_numbers()
        }

    def check_invariants(self) -> list[int]:
        """Returns every entry. Unlike the other methods, it leaves unfiled entries so."""
        living, dead = [*_between(self._living, 0, END), *self._unfiled], [*_between(self._dead, 0, END)]
        deferred, ready = [*filter(self._is_living, self._deferred)], [*self.ready()]
        assert sorted(living) == sorted(deferred + ready), "a living entry is in no order, or in both"
        for some, state, count in [
            (deferred, DEFERRED, self.deferred_count),
            (ready, READY, self.ready_count),
            (dead, DEAD, self.dead_count),
        ]:
            assert len(some) == count and all(state_of(entry) == state for entry in some)
        assert (total_size(living), total_size(dead)) == (self._living_bytes, self._dead_bytes)
        return living + dead
