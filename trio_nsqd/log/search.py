"""Finding a position in a log by time or by ID."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from trio_nsqd.log.ids import SEQUENCE
from trio_nsqd.log.log import Log
from trio_nsqd.model import spans
from trio_nsqd.model.run import Run
from trio_nsqd.model.spans import Span

Mark = tuple[int, int]  # a position, and the size of all bodies ahead of it


async def first_since(log: Log, timestamp: int, foreign: Sequence[Span] = ()) -> Mark:
    """A retained position ahead of which nothing was published at or after `timestamp`: the last such, but
    in an era that is not in order. Eras that lie wholly within `foreign` do not count.
    """
    low = log.start
    for era in log.eras:
        wanted = era.latest >= timestamp and spans.subtract([(low, era.end)], foreign)
        if wanted and (mark := await _bisect(log, low, era.end, timestamp if era.ordered else 0)):
            return mark
        low = max(low, era.end)
    end = log.end, log.bytes
    return await _bisect(log, low, log.end, timestamp) or end


async def mark_from(log: Log, position: int) -> Mark:
    """The first position from that one on that can be read, or else the log's end."""
    while position < log.end:
        if isinstance(found := await log.read(position), Run):
            return position, found.bytes_to(position)
        position = found.end
    return log.end, log.bytes


async def _bisect(log: Log, low: int, high: int, timestamp: int) -> Mark | None:
    found = None
    while (low := max(low, log.start)) < high:
        middle = (low + high) // 2
        run = await log.read(middle)
        while not isinstance(run, Run) and run.end < high:
            run = await log.read(run.end)  # judge lost messages by their successor
        if not isinstance(run, Run):
            high = middle
            continue
        span = range(max(run.first, low), min(run.end, high))
        position = span.start + bisect_left(span, timestamp, key=run.timestamp)
        if position < span.stop:
            found = position, run.bytes_to(position)
        if position == span.start:
            high = min(position, middle)
        else:
            low, high = position, high if position == span.stop else position
    return found


async def position_of_id(log: Log, id: int, low: int, first_from: Callable[[int], int]) -> int | None:
    """The position with that ID, if it is a candidate. `first_from` gives the first candidate from a position on."""
    high, guess = log.end, -1
    while low < high:
        # IDs are consecutive over long stretches, so one run mostly tells where it is. Every other step still halves.
        guessing = low <= guess < high
        middle, guess = guess if guessing else (low + high) // 2, -1
        if (candidate := first_from(middle)) >= high:
            high = middle
            continue
        run = await log.read(candidate)
        while not isinstance(run, Run) and (candidate := first_from(run.end)) < high:
            run = await log.read(candidate)  # judge lost messages by their successor
        if isinstance(run, Run) and not guessing:
            guess = run.first + id - run.first_id
        if not isinstance(run, Run) or id & SEQUENCE < run.first_id & SEQUENCE:
            high = middle
        elif 0 <= id - run.first_id < run.end - run.first:
            return run.first + id - run.first_id
        else:
            low = run.end
    return None
