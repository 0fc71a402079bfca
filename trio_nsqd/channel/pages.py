"""Things filed by position, in pages. A checkpoint rewrites only the pages that changed."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

from trio_nsqd.model.rows import PAGE_SIZE

K = TypeVar("K")
V = TypeVar("V")


class Pages(Generic[K, V]):
    """Page `n` is a dict of whatever concerns the positions from `n * PAGE_SIZE` on."""

    def __init__(self) -> None:
        self._pages: dict[int, dict[K, V]] = {}
        self._numbers: list[int] = []  # sorted
        self._changed: set[int] = set()
        self.get = self._pages.get

    def edit(self, number: int) -> dict[K, V]:
        """The page, made if need be, for the caller to change."""
        self._changed.add(number)
        if (page := self._pages.get(number)) is None:
            page = self._pages[number] = {}
            insort(self._numbers, number)
        return page

    def between(self, start: int, end: int) -> Iterator[tuple[int, dict[K, V]]]:
        """Each page that may concern those positions, in order, after its first position."""
        numbers = self._numbers
        for index in range(bisect_left(numbers, start // PAGE_SIZE), len(numbers)):
            if (first := numbers[index] * PAGE_SIZE) >= end:
                return
            yield first, self._pages[numbers[index]]

    def clear(self) -> None:
        self._changed.update(self._pages)
        self._pages.clear()
        self._numbers.clear()

    def take_changes(self) -> set[int]:
        """The numbers of the pages that were edited since the last call. Empty ones are then forgotten."""
        changed, self._changed = self._changed, set()
        for number in changed:
            if self._pages.get(number) == {}:
                del self._pages[number], self._numbers[bisect_left(self._numbers, number)]
        return changed
