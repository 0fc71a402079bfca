"""The positions in one lane that a topic or channel has yet to pass on."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, starmap
from operator import itemgetter

from trio_nsqd.model import spans
from trio_nsqd.model.lanes import END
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
            self._rewrite(other.spans[0][0] - 1, END, lambda touched: spans.merge([*touched, *other.spans]))
        else:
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

    def clear(self) -> None:
        self.spans.clear()
        self.count = self.bytes = 0

    def count_below(self, position: int) -> int:
        index = self._index_from(position)
        part = max(position - self.spans[index][0], 0) if index < len(self.spans) else 0
        return spans.count(islice(self.spans, index)) + part

    def drop_below(self, position: int, size: int) -> None:
        """Like `take`, but no bytecode runs for each span."""
        count = self.count - self.count_below(position)
        self.spans = deque(islice(self.spans, self._index_from(position), None))
        if self.spans and self.spans[0][0] < position:
            self.spans[0] = position, self.spans[0][1]
        self.count, self.bytes = count, max(self.bytes - size, 0) if count else 0

    def _index_from(self, position: int) -> int:
        return bisect_right(self.spans, position, key=itemgetter(1))

    def between(self, low: int, high: int) -> Iterator[Span]:
        for start, end in islice(self.spans, self._index_from(low), None):  # to index a deque's middle is slow
            if start >= high:
                return
            yield max(start, low), min(end, high)

    def remove(self, sizes: dict[int, int]) -> int:
        """Remove those it has of some nearby positions, given in order with their sizes. Returns how many."""
        low, high = spans.around(sizes)
        holes = [*self.between(low, high)]
        if not len(sizes) == high - low == spans.count(holes):  # else it has them all, and no others among them
            sizes = {at: sizes[at] for at in chain.from_iterable(starmap(range, holes)) if at in sizes}
            holes = holes if len(sizes) == spans.count(holes) else spans.of_positions(sizes)
        if sizes:
            self._rewrite(low, high, lambda touched: spans.subtract(touched, holes))
            self.bytes = max(self.bytes - sum(sizes.values()), 0) if self.count else 0
        return len(sizes)

    def fill(self, low: int, high: int, other: "Backlog") -> None:
        """Add positions between those two. `other` counts the bytes of all that it will then have there."""
        outside = self.count - spans.count(self.between(low, high))
        self.bytes = self.bytes * outside // (self.count or 1) + other.bytes
        self._rewrite(low - 1, high + 1, lambda touched: spans.merge([*touched, *other.spans]))

    def _rewrite(self, low: int, high: int, change: Callable[[list[Span]], list[Span]]) -> None:
        """Pass the spans that have any of those positions through `change`. The others cost next to nothing."""
        index = self._index_from(low)
        length = bisect_left(self.spans, (high,)) - index
        self.spans.rotate(-index)
        touched = [self.spans.popleft() for _ in range(length)]
        self.spans.extendleft(reversed(changed := change(touched)))
        self.spans.rotate(index)
        self.count += spans.count(changed) - spans.count(touched)

    def start_after(self, position: int, skipped: int, default: int) -> int:
        """Where the next span begins, after that many from `position` on."""
        index = self._index_from(position) + skipped
        return self.spans[index][0] if index < len(self.spans) else default

    def check_invariants(self) -> None:
        assert list(self.spans) == spans.merge(self.spans), "spans overlap, touch or are out of order"
        assert self.count == spans.count(self.spans) and (self.bytes > 0) <= (self.count > 0)
