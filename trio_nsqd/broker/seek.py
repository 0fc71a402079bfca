"""Moving one channel through its topic's logs."""

import math
from typing import Literal

import attrs
import trio

from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.queue import SLICE
from trio_nsqd.storage.entries import DEFERRED, position_of, size_of, time_of
from trio_nsqd.storage.run import lane_of
from trio_nsqd.storage.search import Mark, first_since

Target = int | Literal["earliest", "latest"]  # a time is wall-clock ns


@attrs.frozen
class Moved:
    replayed: int
    skipped: int


async def seek(channel: Channel, target: Target, *, skip: bool, dry_run: bool) -> Moved:
    """From here on the channel gets every retained message published at or after `target`.

    Those it has yet to finish stay as they are, unless `skip` drops the ready ones from before `target`.
    """
    if skip:
        await _catch_up(channel)
    foreign = {part.end for part in channel.topic.reserved if part.owner != channel.name}
    while True:
        if target == "latest":
            marks = [(log.end, log.bytes) for log in channel.logs]
        else:
            marks = [await first_since(log, 0 if target == "earliest" else target, foreign) for log in channel.logs]
        if all(position >= log.start for (position, _), log in zip(marks, channel.logs, strict=True)):
            break

    replayed = skipped = 0
    lanes = []
    for lane, (old, mark) in enumerate(zip(channel.lanes, marks, strict=True)):
        earlier, later = old.below(mark[0]), _backlog_from(channel, lane, mark)
        added = later.count - (old.count - earlier.count)
        replayed += added
        if skip and lane == 0:  # the other lane's messages are deferred
            skipped += earlier.count
            lanes.append(later)
        else:
            earlier.extend(later)
            lanes.append(earlier if added else old)
    if not dry_run:
        channel.move(lanes, replayed, skipped)
    if skip and target != "earliest":
        skipped += await _skip_held(channel, target, marks, dry_run)
    channel.advance()
    return Moved(replayed, skipped)


async def _catch_up(channel: Channel) -> None:
    """Wait until every deferred message that is due has been made ready, which goes in slices."""
    began, held = trio.current_time(), channel.held
    while not channel.deleted and (channel.lanes[1].count or (held.counts[DEFERRED] and held.next_due() <= began)):
        if channel.lanes[1].count:
            await channel.logs[1].fetch(channel.lanes[1].start(0))
        else:
            await trio.lowlevel.checkpoint()
        channel.advance()


def _backlog_from(channel: Channel, lane: int, mark: Mark) -> Backlog:
    """All from `mark` to the hand-off, less what is not this channel's and what it has elsewhere."""
    topic, log, (start, bytes_before) = channel.topic, channel.logs[lane], mark
    withheld = Backlog() if channel.watching else topic.lanes[lane]
    end, size = withheld.start(log.end), log.bytes - bytes_before - withheld.bytes
    holes = [(part.start, part.end, part.bytes) for part in topic.reserved if part.owner != channel.name]
    holes += [(position_of(entry), position_of(entry) + 1, size_of(entry)) for entry in channel.flight.entries()]
    holes += channel.held.spans(start, end)
    spans, at = [], start
    for hole_start, hole_end, hole_size in sorted(holes):
        if hole_end > at and hole_start < end:
            if hole_start > at:
                spans.append((at, hole_start))
            size -= hole_size * (hole_end - max(at, hole_start)) // (hole_end - hole_start)
            at = hole_end
    if at < end:
        spans.append((at, end))
    return Backlog(spans, max(size, 0))


async def _skip_held(channel: Channel, target: int | Literal["latest"], marks: list[Mark], dry_run: bool) -> int:
    """Ready messages that are surely older than `target`: by their position, or by when they became ready."""
    cutoff = math.inf if target == "latest" else target // 1_000_000 - channel.broker.wall.epoch()
    searched = [range(log.start, position) for log, (position, _) in zip(channel.logs, marks, strict=True)]

    def older(entry: int) -> bool:
        return time_of(entry) < cutoff or position_of(entry) in searched[lane_of(position_of(entry))]

    ready, count = channel.held.copy_of_ready(), 0
    if not dry_run:
        return await channel.release(ready, lambda some: channel.drop("seek", len(some)), older)
    for start in range(0, len(ready), SLICE):
        count += sum(map(older, filter(channel.held.holds, ready[start : start + SLICE])))
        await trio.lowlevel.checkpoint()
    return count
