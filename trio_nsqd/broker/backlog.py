"""The positions in one lane of a log that a topic or channel has yet to pass on."""

from collections import deque
from collections.abc import Iterable, Iterator

from trio_nsqd.storage.rows import SpansRow

Span = tuple[int, int]  # start and end


class Backlog:
    """Nearly always one span. An emptied topic, an import or a seek leaves holes between several."""

    __slots__ = ("bytes", "count", "spans")

    def __init__(self, spans: Iterable[Span] = (), size: int = 0) -> None:
        self.spans: deque[Span] = deque()
        self.count = self.bytes = 0
        for start, end in spans:
            self.add(start, end, 0)
        self.bytes = size if self.count else 0

    def row(self) -> SpansRow:
        return SpansRow(list(self.spans), self.bytes)

    def start(self, default: int) -> int:
        return self.spans[0][0] if self.spans else default

    def add(self, start: int, end: int, size: int) -> None:
        spans = self.spans
        self.count += end - start
        self.bytes += size
        if spans and spans[-1][1] == start:
            start = spans.pop()[0]
        spans.append((start, end))

    def extend(self, other: "Backlog") -> None:
        for start, end in other.spans:
            self.add(start, end, 0)
        self.bytes += other.bytes

    def take(self, count: int, size: int | None = None) -> None:
        """Remove the first `count` positions. Unread ones are taken to be of average size."""
        if size is None:
            size = self.bytes * count // (self.count or 1)
        self.count -= count
        self.bytes = self.bytes - size if self.count and size < self.bytes else 0
        spans = self.spans
        while count:
            start, end = spans[0]
            if start + count < end:
                spans[0] = start + count, end
                return
            spans.popleft()
            count -= end - start

    def count_below(self, position: int) -> int:
        return sum(min(end, position) - start for start, end in self.spans if start < position)

    def below(self, position: int) -> "Backlog":
        """A copy of the part ahead of `position`, whose messages are taken to be of average size."""
        spans = [(start, min(end, position)) for start, end in self.spans if start < position]
        return Backlog(spans, self.bytes * self.count_below(position) // (self.count or 1))

    def positions(self, first: int) -> Iterator[int]:
        return (position for start, end in self.spans for position in range(max(start, first), end))
