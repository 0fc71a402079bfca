"""The positions in one lane that a topic or channel has yet to pass on."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, starmap
from operator import itemgetter

from trio_nsqd.model import spans
from trio_nsqd.model.spans import Span


class Backlog:
    """It is nearly always one span. An emptied topic, an import or a seek leaves holes between several."""

    __slots__ = ("bytes", "count", "spans")

    def __init__(self, initial: Iterable[Span] = (), size: int = 0) -> None:
        self.spans = deque(spans.merge(initial))
        self.count = spans.count(self.spans)
        self.bytes = max(size, 0) if self.count else 0

    def start(self, default: int) -> int:
        return self.spans[0][0] if self.spans else default

    def add(self, start: int, end: int, size: int) -> None:
        """Add positions that come after all the others."""
        self.count += end - start
        self.bytes += size
        spans.extend(self.spans, start, end)

    def add_all(self, other: "Backlog") -> None:
        if self.spans and other.spans and other.spans[0] < self.spans[-1]:  # a load went past a paused topic
            return self.replace(Backlog([*self.spans, *other.spans], self.bytes + other.bytes))
        for start, end in other.spans:
            self.add(start, end, 0)
        self.bytes += other.bytes

    def take(self, count: int, size: int | None = None) -> None:
        """Remove the first `count` positions. Without a `size`, they are taken to be of average size."""
        if size is None:
            size = self.bytes * count // (self.count or 1)
        self.count -= count
        self.bytes = self.bytes - size if self.count and size < self.bytes else 0
        remaining = self.spans
        while count:
            start, end = remaining[0]
            if start + count < end:
                remaining[0] = start + count, end
                return
            remaining.popleft()
            count -= end - start

    def replace(self, other: "Backlog") -> None:
        self.spans, self.count, self.bytes = deque(other.spans), other.count, other.bytes

    def clear(self) -> None:
        self.take(self.count)

    def count_below(self, position: int) -> int:
        return spans.count(spans.clip(self.spans, 0, position))

    def _index_from(self, position: int) -> int:
        return bisect_right(self.spans, position, key=itemgetter(1))

    def between(self, low: int, high: int) -> Iterator[Span]:
        for index in range(self._index_from(low), len(self.spans)):
            start, end = self.spans[index]
            if start >= high:
                return
            yield max(start, low), min(end, high)

    def remove(self, sizes: Mapping[int, int]) -> int:
        """Remove those it has of some nearby positions, given with their sizes. Returns how many."""
        low, high = min(sizes), max(sizes) + 1
        present = [*self.between(low, high)]
        if not (gone := [*filter(sizes.__contains__, chain.from_iterable(starmap(range, present)))]):
            return 0
        self.spans.rotate(-(index := self._index_from(low)))
        touched = [self.spans.popleft() for _ in present]
        holes = present if len(gone) == spans.count(present) else spans.of_positions(gone)
        self.spans.extendleft(reversed(spans.subtract(touched, holes)))
        self.spans.rotate(index)
        self.count -= len(gone)
        self.bytes = max(self.bytes - sum(map(sizes.__getitem__, gone)), 0) if self.count else 0
        return len(gone)

    def check_invariants(self) -> None:
        assert list(self.spans) == spans.merge(self.spans), "spans overlap, touch or are out of order"
        assert self.count == spans.count(self.spans) and (self.bytes > 0) <= (self.count > 0)
