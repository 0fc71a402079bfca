"""Finding a position in a log by time or by ID. Both rise with position, so both are a bisection."""

from bisect import bisect_left
from collections.abc import Sequence

from trio_nsqd.storage.ids import SEQUENCE
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.run import Run


async def first_since(log: Log, timestamp: int) -> tuple[int, int]:
    """The first retained position published at or after `timestamp`, and the bytes the log held before it."""
    low, high = log.start, log.end
    found = high, log.bytes
    while (low := max(low, log.start)) < high:
        middle = (low + high) // 2
        run = await log.fetch(middle)
        if not isinstance(run, Run) and run.end < high:
            run = await log.fetch(run.end)  # judge lost messages by their successor
        if not isinstance(run, Run):
            high = middle
            continue
        span = range(max(run.first, low), min(run.end, high))
        position = span.start + bisect_left(span, timestamp, key=run.timestamp)
        if position < span.stop:
            found = position, run.bytes_before + run.bytes_to(position)
        if position == span.start:
            high = min(position, middle)
        else:
            low, high = position, high if position == span.stop else position
    return found


async def position_of_id(log: Log, id: int, candidates: Sequence[int]) -> int | None:
    """Which of some sorted positions has that ID, if any."""
    remaining = list(candidates)
    while remaining:
        middle = len(remaining) // 2
        run = await log.fetch(remaining[middle])
        if not isinstance(run, Run):
            del remaining[middle]
        elif 0 <= id - run.first_id < run.end - run.first:
            return run.first + id - run.first_id
        elif id & SEQUENCE < run.first_id & SEQUENCE:
            del remaining[middle:]
        else:
            del remaining[: middle + 1]
    return None
