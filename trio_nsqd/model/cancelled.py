"""The publishes of one topic that were cancelled, which no seek and no repair may bring back."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable

from trio_nsqd.model import spans
from trio_nsqd.model.rows import Reserved, SpansRow
from trio_nsqd.model.spans import Span

_PAGE = 4096  # positions
_WIDTH = 16  # bytes: from the top, a first position in 8, a count of messages in 4, and their size in 4
_START_SHIFT, _COUNT_SHIFT, _FIELD = 64, 32, (1 << 32) - 1


def _part(entry: int) -> Reserved:
    start = entry >> _START_SHIFT
    return Reserved(start, start + (entry >> _COUNT_SHIFT & _FIELD), entry & _FIELD)


class Cancelled:
    """Each is one integer, in order of position. Page `n` has those that start from `n * 4096` on."""

    def __init__(self, pages: dict[int, bytes]) -> None:
        packed = b"".join([pages[number] for number in sorted(pages)])
        self._entries = [int.from_bytes(packed[at : at + _WIDTH]) for at in range(0, len(packed), _WIDTH)]
        self._changed: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def _index(self, position: int) -> int:
        return bisect_left(self._entries, position << _START_SHIFT)

    def add(self, start: int, end: int, size: int) -> None:
        if not self.between(start, end):
            insort(self._entries, start << _START_SHIFT | end - start << _COUNT_SHIFT | size)
            self._changed.add(start // _PAGE)

    def between(self, start: int, end: int) -> list[Reserved]:
        """Those that have any of these positions."""
        parts = map(_part, self._entries[max(self._index(start) - 1, 0) : self._index(end)])
        return [part for part in parts if part.end > start]

    def spans_between(self, start: int, end: int) -> list[Span]:
        return [(part.start, part.end) for part in self.between(start, end)]

    def bridged(self, backlog: SpansRow) -> SpansRow:
        """A topic's backlog as its row has it: without the holes that cancels made, or the row would grow with each."""
        if len(backlog.spans) < 2 or not self._entries:
            return backlog
        first, last = backlog.spans[0][0], backlog.spans[-1][1]
        inside = self._entries[self._index(first) : self._index(last)]
        starts = [entry >> _START_SHIFT for entry in inside]
        holes = [(start, start + (entry >> _COUNT_SHIFT & _FIELD)) for start, entry in zip(starts, inside, strict=True)]
        return SpansRow(spans.merge([*backlog.spans, *holes]), backlog.bytes)

    def subtracted(self, backlog: list[Span]) -> list[Span]:
        """The reverse."""
        return spans.subtract(backlog, self.spans_between(backlog[0][0], backlog[-1][1])) if backlog else []

    def _slice(self, number: int) -> slice:
        return slice(self._index(number * _PAGE), self._index((number + 1) * _PAGE))

    def prune(self, may_return: Callable[[int, int], bool]) -> None:
        """Forget each page between whose positions no message can come back."""
        index = 0
        while index < len(self._entries):
            page = self._slice(number := (start := self._entries[index] >> _START_SHIFT) // _PAGE)
            if may_return(start, _part(self._entries[page.stop - 1]).end):
                index = page.stop
            else:
                del self._entries[page]
                self._changed.add(number)

    def keep_only(self, wanted: Iterable[Span]) -> None:
        """Forget those that start outside these spans."""
        before = self._entries
        self._entries = [entry for start, end in wanted for entry in before[self._index(start) : self._index(end)]]
        self._changed.update((entry >> _START_SHIFT) // _PAGE for entry in before)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def take_changes(self) -> dict[int, bytes | None]:
        """Each page that changed since the last call. None stands for one that is now empty."""
        changed, self._changed = self._changed, set()
        pages = {number: self._entries[self._slice(number)] for number in changed}
        return {number: b"".join([e.to_bytes(_WIDTH) for e in page]) or None for number, page in pages.items()}
