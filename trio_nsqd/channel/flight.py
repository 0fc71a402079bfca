"""A channel's messages in flight: who holds each, and until when."""

import itertools
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import chain, repeat
from typing import Any

from trio_nsqd.channel.lease import Consumer, Lease
from trio_nsqd.channel.pages import Pages
from trio_nsqd.model.entries import IN_FLIGHT, position_of
from trio_nsqd.model.lanes import END
from trio_nsqd.model.rows import PAGE_SIZE

_NONES = repeat(None)


class Flight:
    """Leases sit in a heap by deadline. Spent ones are swept out when they may outnumber the rest."""

    def __init__(self) -> None:
        self.count = 0
        self.bytes = 0  # kept up only while metered, since it costs work for each message
        self._metered = False
        self._holders: dict[Consumer, None] = {}  # all that hold messages, and perhaps some that did
        self._heap: list[tuple[float, int, Lease]] = []
        self._order = itertools.count()
        self._credit = 0  # how much may be added before the next sweep
        self._record = _Record()

    def meter(self, on: bool) -> None:
        self._metered = on
        self.bytes = sum(lease.size_of(id) for id, lease in self.messages()) if on else 0

    def messages(self) -> Iterator[tuple[int, Lease]]:
        return chain.from_iterable(consumer.in_flight.items() for consumer in self._holders)

    def begin(self, lease: Lease) -> None:
        consumer, ids = lease.consumer, lease.ids
        if (count := len(ids)) == 1:
            consumer.in_flight[ids[0]] = lease
        else:
            consumer.in_flight.update(zip(ids, repeat(lease)))
        self.count += count
        self._holders[consumer] = self._record.outdated[consumer] = None
        if self._metered:
            self.bytes += sum(map(lease.size_of, ids))
        heappush(self._heap, (lease.deadline, next(self._order), lease))
        self._credit -= count if count < 16 else 16
        if self._credit < 0:
            self._sweep()

    def end(self, consumer: Consumer, ids: Sequence[int]) -> tuple[Sequence[int], list[Lease], Sequence[int]]:
        """Take `ids` out of flight. Returns those that the consumer held, the lease of each, and those it did not."""
        leases: list[Any] = [*map(consumer.in_flight.pop, ids, _NONES)]
        missing: Sequence[int] = ()
        if not all(leases):
            missing = [id for id, lease in zip(ids, leases, strict=True) if not lease]
            ids = [id for id, lease in zip(ids, leases, strict=True) if lease]
            leases = [*filter(None, leases)]
        self.count -= len(leases)
        self._record.outdated[consumer] = None
        if self._metered:
            self.bytes -= sum(map(Lease.size_of, leases, ids))
        return ids, leases, missing

    def _sweep(self) -> None:
        self._holders = {consumer: None for consumer in self._holders if consumer.in_flight}
        live: set[Lease] = set()
        for consumer in self._holders:
            live.update(consumer.in_flight.values())
        self._credit = 256 + self.count
        self._heap = [item for item in self._heap if item[2] in live]
        heapify(self._heap)

    @property
    def next_deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def pop_earliest(self) -> Lease:
        return heappop(self._heap)[2]

    def held_by_anyone(self, ids: Sequence[int]) -> set[int]:
        wanted = set(ids)
        return set().union(*(consumer.in_flight.keys() & wanted for consumer in self._holders))

    def clear(self) -> None:
        for consumer in self._holders:
            for lease in set(consumer.in_flight.values()):
                lease.withdraw()
            consumer.in_flight.clear()
            self._record.outdated[consumer] = None
        self.count = self.bytes = 0
        self._sweep()

    def between(self, start: int, end: int) -> Iterator[tuple[int, Lease]]:
        """The ID and lease of each message in flight at those positions, in order."""
        return self._record.between(start, end)

    def pins(self, start: int, end: int) -> Iterator[int]:
        """The entries of the same."""
        return (lease.entries((id,), 0, IN_FLIGHT, 0)[0] for id, lease in self.between(start, end))

    def take_changes(self, now_ms: int) -> dict[int, Iterable[int] | None]:
        """The entries of each page that changed since the last call, made only as they are read. None is empty."""
        return self._record.take_changes(now_ms)

    def check_invariants(self) -> list[int]:
        """Returns every position."""
        messages, waiting = [*self.messages()], {item[2] for item in self._heap}
        assert len(messages) == self.count
        assert all(lease in waiting and id in lease.ids for id, lease in messages), "a message would never time out"
        assert self.bytes == self._metered * sum(lease.size_of(id) for id, lease in messages)
        positions = sorted(lease.position_of(id) for id, lease in messages)
        assert self._record.outdated or positions == [*map(position_of, self.pins(0, END))]
        return positions


class _Record:
    """The same messages by position. Most come and go unrecorded: it is brought up to date only when it is read."""

    def __init__(self) -> None:
        self.outdated: dict[Consumer, None] = {}
        self._states: dict[Consumer, dict[Lease, tuple[int, bool]]] = {}  # how many each covered, and if it was sent
        self._numbers: dict[Lease, list[int]] = {}  # of each lease's pages
        self._pages: Pages[Lease, tuple[list[int], int]] = Pages()  # IDs, and attempts

    def _update(self) -> None:
        outdated, self.outdated = self.outdated, {}
        for consumer in outdated:
            before = self._states.pop(consumer, {})
            now = {lease: (count, lease.sent) for lease, count in Counter(consumer.in_flight.values()).items()}
            for lease, _ in before.items() - now.items():
                for number in self._numbers.pop(lease):
                    del self._pages.edit(number)[lease]
            for lease, (covered, _) in now.items() - before.items():
                self._file(lease, sorted(lease.ids if covered == len(lease.ids) else lease.unanswered()))
            if now:
                self._states[consumer] = now

    def _file(self, lease: Lease, ids: list[int]) -> None:
        numbers, at = self._numbers.setdefault(lease, []), 0
        while at < len(ids):
            number, place = divmod(lease.position_of(ids[at]), PAGE_SIZE)
            start, at = at, bisect_left(ids, ids[at] + PAGE_SIZE - place, at)
            self._pages.edit(number)[lease] = ids[start:at], lease.attempts - (not lease.sent)
            numbers.append(number)

    def between(self, start: int, end: int) -> Iterator[tuple[int, Lease]]:
        self._update()
        for _, page in self._pages.between(start, end):
            found = {lease.position_of(id): (id, lease) for lease, (ids, _) in page.items() for id in ids}
            yield from (found[position] for position in sorted(found) if start <= position < end)

    def take_changes(self, now_ms: int) -> dict[int, Iterable[int] | None]:
        def entries(page: dict[Lease, tuple[list[int], int]]) -> Iterator[int]:
            for lease, (ids, attempts) in page.items():
                yield from lease.entries(ids, now_ms, IN_FLIGHT, attempts)

        self._update()
        changed = ((number, self._pages.get(number)) for number in self._pages.take_changes())
        return {number: entries(page.copy()) if page else None for number, page in changed}
