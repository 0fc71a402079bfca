"""Moving one channel through its topic's logs."""

import math
from typing import Literal

import attrs
import trio

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.clock import Clock
from trio_nsqd.log.search import Mark, first_since, mark_from
from trio_nsqd.model import entries, spans
from trio_nsqd.model.entries import DEFERRED, position_of, time_of
from trio_nsqd.model.lanes import END, STARTS, Lanes
from trio_nsqd.model.rows import Reserved
from trio_nsqd.model.run import Run
from trio_nsqd.model.spans import Span

Target = int | Literal["earliest", "latest"]  # a time is wall-clock ns


def _bytes_within(part: Reserved, some: list[Span]) -> int:
    """As if its messages were all of one size."""
    return part.bytes * spans.count(spans.clip(some, part.start, part.end)) // (part.end - part.start)


@attrs.frozen
class Moved:
    replayed: int
    skipped: int


@attrs.frozen
class Seek:
    """After `run`, the channel gets every retained message that was published at or after `target`.

    Those it has yet to finish stay as they are, unless `skip` drops the ready ones from before `target`.
    """

    topic: Topic
    channel: ChannelDriver
    clock: Clock
    target: Target
    skip: bool
    dry_run: bool

    async def run(self) -> Moved:
        if self.skip:
            await self._catch_up()
        marks = await self._marks()
        if self.channel.deleted:
            return Moved(0, 0)
        logs, skipped, replayed = self.topic.logs, 0, 0
        passed = Lanes(*(range(log.start, mark[0]) for log, mark in zip(logs, marks, strict=True)))
        if self.skip:
            left = self._offer(0, marks[0], (logs.immediate.end, logs.immediate.bytes))
            skipped = self.channel.skip_backlog(marks[0][0], left.bytes, dry_run=self.dry_run)
        for lane, mark in enumerate(marks):
            replayed += await self._replay(lane, mark)
        if self.skip:
            skipped += await self._skip_held(passed)
        if self.target != "latest":
            replayed += await self._replay_kept(passed.deferred.start)
        return Moved(replayed, skipped)

    async def _catch_up(self) -> None:
        """Wait until every deferred message that is due has been made ready, which goes in slices."""
        began, log = trio.current_time(), self.topic.logs.deferred
        while self.channel.is_behind(began):
            if (position := self.channel.backlog_start(1, log.end)) < log.end:
                await log.read(position)  # so that a disk that fails ends the wait
            self.channel.changed()
            await trio.lowlevel.checkpoint()

    async def _marks(self) -> list[Mark]:
        logs = self.topic.logs
        if self.target == "latest":
            return [(log.end, log.bytes) for log in logs]
        foreign = self.topic.foreign_to(self.channel.name)
        while True:
            marks = [await first_since(log, 0 if self.target == "earliest" else self.target, foreign) for log in logs]
            if all(position >= log.start for (position, _), log in zip(marks, logs, strict=True)):
                return marks

    async def _replay(self, lane: int, mark: Mark) -> int:
        """From `mark` on. That is one step with no wait, unless the channel holds many scattered messages."""
        log, total = self.topic.logs[lane], 0
        while mark[0] < log.end:
            reach = self.channel.replay_reach(mark[0], log.end)
            stop = await mark_from(log, reach)
            if self.channel.deleted:
                break
            if mark[0] < log.start:  # their retention has ended meanwhile
                mark = await mark_from(log, log.start)
                continue
            total += self.channel.replay(lane, mark[0], stop[0], self._offer(lane, mark, stop), dry_run=self.dry_run)
            mark = stop
        return total

    def _offer(self, lane: int, mark: Mark, stop: Mark) -> Backlog:
        """All between two marks that has left the topic, and that may be this channel's."""
        log, (start, bytes_before) = self.topic.logs[lane], mark
        withheld = Backlog() if self.channel.watching else self.topic.withheld(lane)
        end, bytes_to_end = min(stop, (withheld.start(log.end), log.bytes - withheld.bytes))
        given, size = ([(start, end)], bytes_to_end - bytes_before) if start < end else ([], 0)
        foreign = [*self.topic.cancelled_between(start, stop[0])]
        for part in self.topic.reserved:
            if not part.is_for(self.channel.name):
                foreign.append(part)
            elif past := spans.clip([(part.start, part.end)], max(start, end), stop[0]):
                given += past  # a load goes straight to its channels, past what a paused topic withholds
                size += _bytes_within(part, past)
        size -= sum(_bytes_within(part, given) for part in foreign)
        return Backlog(spans.subtract(spans.merge(given), [(part.start, part.end) for part in foreign]), size)

    async def _skip_held(self, passed: Lanes[range]) -> int:
        """Skip ready messages that are surely older than the target: by position, or by when they became ready."""
        cutoff = self.target // 1_000_000 - self.clock.read().epoch if isinstance(self.target, int) else math.inf

        def is_old(entry: int) -> bool:
            return time_of(entry) < cutoff or (position := position_of(entry)) in passed.at(position)

        total = position = 0
        while position < END:
            count, position = self.channel.skip_held(position, is_old, dry_run=self.dry_run)
            total += count
            await trio.lowlevel.checkpoint()
        return total

    async def _replay_kept(self, end: int) -> int:
        """Replay the long-deferred messages that the topic keeps below its log's start."""
        log, since = self.topic.logs.deferred, self.target if isinstance(self.target, int) else 0
        total, position = 0, STARTS.deferred
        while (first := next(map(position_of, self.topic.kept_between(position, end)), None)) is not None:
            run, position = await log.read(first), first + 1
            if self.channel.deleted:
                break
            if isinstance(run, Run):  # asked for again, since they may have expired meanwhile
                offered, epoch, position = [], self.clock.read().epoch, run.end
                for entry in self.topic.kept_between(first, min(run.end, end)):
                    at = position_of(entry)
                    if run.timestamp(at) >= since and not self.topic.cancelled_between(at, at + 1):
                        offered.append(
                            entries.pack(run.dues[at - run.first] - epoch, at, entries.size_of(entry), 0, DEFERRED)
                        )
                total += self.channel.replay_entries(offered, dry_run=self.dry_run)
        return total
