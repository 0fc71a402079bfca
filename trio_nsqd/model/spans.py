"""Sets of positions, as sorted lists of spans."""

from collections.abc import Iterable, MutableSequence, Reversible
from itertools import starmap
from operator import sub

Span = tuple[int, int]  # a first position, and the one past the last


def extend(spans: MutableSequence[Span], start: int, end: int) -> None:
    """Add a span that begins no earlier than the last, merging the two if they touch."""
    if spans and start <= (last := spans[-1])[1]:
        if end > last[1]:
            spans[-1] = last[0], end
    else:
        spans.append((start, end))


def merge(spans: Iterable[Span]) -> list[Span]:
    """The union of spans given in any order."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if start < end:
            extend(merged, start, end)
    return merged


def of_positions(positions: Iterable[int]) -> list[Span]:
    return merge((position, position + 1) for position in positions)


def around(positions: Reversible[int]) -> Span:
    """The span from the first to the last of some positions, which are in order."""
    return next(iter(positions)), next(reversed(positions)) + 1


def subtract(spans: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """What is left of sorted `spans` without `holes`, which may come in any order."""
    pending, left = merge(holes)[::-1], []
    for start, end in spans:
        while start < end:
            while pending and pending[-1][1] <= start:
                pending.pop()
            hole_start, hole_end = pending[-1] if pending else (end, end)
            if start < hole_start:
                left.append((start, min(hole_start, end)))
            start = hole_end
    return left


def clip(spans: Iterable[Span], low: int, high: int) -> list[Span]:
    return [(max(start, low), min(end, high)) for start, end in spans if max(start, low) < min(end, high)]


def count(spans: Iterable[Span]) -> int:
    return -sum(starmap(sub, spans))
