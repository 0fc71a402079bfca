"""Moving one channel through its topic's logs."""

from typing import Literal

import attrs

from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.channel import Channel
from trio_nsqd.storage import search
from trio_nsqd.storage.entries import READY, STATE, position_of, size_of
from trio_nsqd.storage.run import LANES

Target = int | Literal["earliest", "latest"]  # a time is wall-clock ns


@attrs.frozen
class Moved:
    replayed: int
    skipped: int


async def seek(channel: Channel, target: Target) -> Moved:
    """From here on the channel gets every retained message published at or after `target`.

    Those it has yet to finish stay as they are, but for ready ones that a move forward passes.
    """
    logs = channel.logs
    while True:
        marks = []
        for log in logs:
            if target == "latest":
                marks.append((log.end, log.bytes))
            else:
                marks.append(await search.first_since(log, 0 if target == "earliest" else target))
        if all(position >= log.start for (position, _), log in zip(marks, logs, strict=True)):
            return _move(channel, marks, forward=target == "latest")


def _move(channel: Channel, marks: list[tuple[int, int]], forward: bool) -> Moved:
    topic, held = channel.topic, channel.held
    forward = forward or marks[0][0] > channel.lanes[0].start(topic.lanes[0].start(channel.logs[0].end))
    flying = channel.flight.entries()
    replayed = skipped = 0
    for lane, (start, bytes_before) in enumerate(marks):
        log, old = channel.logs[lane], channel.lanes[lane]
        end = log.end if channel.watching else topic.lanes[lane].start(log.end)
        size = log.bytes - bytes_before - (0 if channel.watching else topic.lanes[lane].bytes)

        holes = [(part.start, part.end, part.bytes) for part in topic.reserved if part.owner != channel.name]
        holes += [(position_of(e), position_of(e) + 1, size_of(e)) for e in (*held.between(start, end), *flying)]
        spans, at = [], start
        for hole_start, hole_end, hole_size in sorted(holes):
            if hole_end > at and hole_start < end:
                if hole_start > at:
                    spans.append((at, hole_start))
                size -= hole_size * (hole_end - max(at, hole_start)) // (hole_end - hole_start)
                at = hole_end
        if at < end:
            spans.append((at, end))
        channel.lanes[lane] = new = Backlog(spans, max(size, 0))

        passed = old.count_below(start)
        replayed += new.count - (old.count - passed)
        skipped += passed
        if forward:
            ready = [entry for entry in held.between(LANES[lane], start) if entry & STATE == READY]
            held.remove(ready)
            skipped += len(ready)
    channel.drop("seek", skipped)
    if replayed:
        channel.replayed_count += replayed
        channel.replayed_at = channel.broker.wall.ms()
    channel.changed()
    channel.advance()
    return Moved(replayed, skipped)
