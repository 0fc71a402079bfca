"""Giving disk space back: deleting finished segments, and shrinking those that a few stragglers keep."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from trio_nsqd.storage import entries
from trio_nsqd.storage.committer import Committer
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.record import stored_size
from trio_nsqd.storage.run import Run
from trio_nsqd.storage.segment import Segment

UNFINISHED = ".unfinished"  # the ending of a file that counts for nothing until it is renamed

_MOST_STRAGGLERS = 20_000
_IDLE = 2.0
_WORTH_ROLLING_IDLE, _WORTH_ROLLING = 64 << 10, 16 << 20

Pins = Callable[[int, int], Iterable[int]]  # the entries that channels hold between two positions
Plan = dict[Segment, list[int]]  # each with the positions to keep


class Reclaimer:
    """`plan` belongs with a checkpoint's snapshot, and `carry_out` after that checkpoint is on disk."""

    def __init__(self, log: Log, committer: Committer) -> None:
        self._log, self._committer = log, committer
        self._judged_to = 0  # where a round of looking for stragglers had to pause
        self.busy = False

    def plan(self, pins: Pins, *, rewrite: bool) -> tuple[Plan, bool]:
        """What can go from below the log's start, and whether that leaves a segment unjudged."""
        if self.busy:
            return {}, True
        log, unjudged, effort = self._log, False, _MOST_STRAGGLERS
        plan: Plan = {}
        for segment in log.segments:
            if segment is log.active or segment.end > log.start:
                break
            if next(iter(pins(segment.first, segment.end)), None) is None:
                plan[segment] = []
            elif not rewrite or effort <= 0:
                unjudged = True
            elif segment.first >= self._judged_to:
                few, positions = _stragglers(pins(segment.first, segment.end), segment.size // 4)
                if few:
                    plan[segment] = sorted(positions)
                if (effort := effort - len(positions)) <= 0:  # to judge them all at once could stall the event loop
                    self._judged_to = segment.end
        if rewrite and not unjudged:
            self._judged_to = 0
        self.busy = bool(plan)
        return plan, unjudged

    def roll_if_consumed(self, now: float) -> float:
        """So that an idle topic gives its space back. Returns when to call again."""
        log, idle_at = self._log, self._committer.last_commit + _IDLE
        if not log.active or log.start < log.end or self._committer.pending_bytes:
            return math.inf
        if log.active.size < _WORTH_ROLLING and not log.volume.health.full:
            if log.active.length < _WORTH_ROLLING_IDLE:
                return math.inf
            if now < idle_at:
                return idle_at
        log.seal()
        return math.inf

    async def carry_out(self, plan: Plan) -> bool:
        """False if some of it failed or was put off, and should be planned again."""
        log, disk, complete = self._log, self._log.volume.disk, True
        for segment, keep in plan.items():
            if segment.spare and segment not in log.segments:  # reused meanwhile
                continue
            segment.spare = not keep and self._committer.appender.keeps(segment)
            if segment.spare:
                log.shelf.discard(segment.first, segment.end)
                complete = False
                continue
            try:
                if keep:
                    smaller = await self._rewrite(segment, keep)
                    log.segments[log.segments.index(segment)] = smaller
                await disk.run(partial(disk.remove, segment.name))
                if not keep:
                    log.segments.remove(segment)
                log.shelf.discard(segment.first, segment.end)
            except OSError as error:
                log.volume.health.report(f"free space in topic {log.name}", error)
                complete = False
        log.volume.health.space_was_freed()
        self.busy = False
        return complete

    async def _rewrite(self, segment: Segment, positions: list[int]) -> Segment:
        """A segment with only those positions, in the same format, which takes the other's place."""
        log, disk = self._log, self._log.volume.disk
        kept = []
        for position in positions:
            if isinstance(run := await log.fetch(position), Run):
                index, after = position - run.first, position + 1
                sizes, dues = run.sizes[index : index + 1], run.dues[index : index + 1]
                before, data = run.bytes_before + run.bytes_to(position), bytes(run.frames(position, after))
                kept.append(Run(position, after, run.first_id + index, before, sizes, dues, data))
        smaller = log.new_segment(segment.first)

        def store() -> int:
            chunks, size = smaller.encode(kept)
            try:
                disk.put(smaller.name + UNFINISHED, [smaller.header(log.name), *chunks])
                disk.rename(smaller.name + UNFINISHED, smaller.name)
            except OSError:
                disk.remove(smaller.name + UNFINISHED)
                raise
            disk.sync_folder()
            return size

        smaller.size, smaller.end = await disk.run(store), segment.end
        return smaller


def _stragglers(pinned: Iterable[int], budget: int) -> tuple[bool, set[int]]:
    """Whether they are few enough to be worth copying, and their positions: all, or those it took to tell."""
    positions: set[int] = set()
    for entry in pinned:
        if (position := entries.position_of(entry)) not in positions:
            positions.add(position)
            budget -= stored_size(1, entries.size_of(entry))
            if budget < 0 or len(positions) > _MOST_STRAGGLERS:
                return False, positions
    return True, positions
