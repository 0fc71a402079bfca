"""A log's files: reading them, appending to them, and giving their space back."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter

import attrs
import trio

from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import Health
from trio_nsqd.log import records, stragglers
from trio_nsqd.log.cache import Cache, LogCache
from trio_nsqd.log.segment import Segment
from trio_nsqd.log.stragglers import Pins
from trio_nsqd.model.run import Gap, Run

UNFINISHED = ".unfinished"  # the ending of a file that counts for nothing until it is renamed

_SMALL_SEGMENT = 16 << 20  # while the backlog is short, so that space comes back soon
_WORTH_SEALING = 64 << 10
_RETRY = 0.25
_first = attrgetter("first")

Waiter = Callable[[Run | Gap | None], None]  # None says that the read failed, and may be tried again
Plan = dict[Segment, list[int]]  # segments to give up, each with the positions to keep


@attrs.frozen(kw_only=True)
class Files:
    """What the segments of all logs share."""

    disk: Disk
    nursery: trio.Nursery
    health: Health
    cache: Cache
    largest: int  # segment


@attrs.frozen
class Appended:
    """Blocks that are synced, and that nobody can read yet."""

    segment: Segment
    runs: Sequence[Run]
    stops: list[int]


class Segments:
    """They answer for the positions below `end`. Each ends where the next begins."""

    def __init__(self, files: Files, topic: int, name: str, end: int, serial: int, found: list[Segment]) -> None:
        self.end = end
        self.serial = max([serial, *(segment.serial + 1 for segment in found)])  # of the next
        self._disk, self._nursery, self._health, self._largest = files.disk, files.nursery, files.health, files.largest
        self._topic, self._name = topic, name
        self._all = found
        for segment, following in zip(found, [*found[1:], None], strict=False):
            segment.reach(following.first if following else end)
        self._active: Segment | None = None  # the last, while it takes appends
        self._cache = LogCache(files.cache)
        self._loading: dict[int, dict[Waiter, None]] = {}
        self._appending = self._reclaiming = False
        self._judged_to = 0  # where a round of looking for stragglers had to pause

    @property
    def bytes(self) -> int:
        return sum(segment.size for segment in self._all)

    def _new(self, first: int) -> Segment:
        self.serial += 1
        return Segment(self._topic, first, self.serial - 1)

    # Reading

    def cover_any(self, start: int, end: int) -> bool:
        found = self._locate(start)
        return isinstance(found, Segment) or found.end < end

    def _locate(self, position: int) -> Segment | Gap:
        index = bisect_right(self._all, position, key=_first)
        if index and position < self._all[index - 1].end:
            return self._all[index - 1]
        end = self._all[index].first if index < len(self._all) else self.end
        return Gap(position, max(end, position + 1), "their segment is missing or cut short")

    def read_nowait(self, position: int, ahead: int) -> Run | Gap | None:
        if found := self._cache.find(position):
            return found
        if isinstance(segment := self._locate(position), Gap):
            return segment
        if position in self._loading:
            return None
        try:
            found = segment.read(self._disk, position, ahead, wait=False)
        except OSError:
            return None
        self._cache.add(found)
        return found

    async def load(self, position: int, ahead: int) -> Run | Gap:
        """Read on another thread. Raises OSError."""
        while isinstance(segment := self._locate(position), Segment):
            found = await self._disk.run(partial(segment.read, self._disk, position, ahead))
            if self._locate(position) is segment:  # else it was replaced meanwhile, and a gap means nothing
                self._cache.add(found)
                return found
        return segment

    def load_soon(self, position: int, ahead: int, waiter: Waiter) -> None:
        if position not in self._loading:
            self._loading[position] = {}
            self._nursery.start_soon(self._load_for_waiters, position, ahead)
        self._loading[position][waiter] = None

    async def _load_for_waiters(self, position: int, ahead: int) -> None:
        found = None
        try:
            found = await self.load(position, ahead)
        except OSError as error:
            # Not a gap: the messages may well be there once the disk recovers.
            self._health.report(f"read topic {self._name}", error)
            await trio.sleep(_RETRY)
        for waiter in self._loading.pop(position):
            waiter(found)

    # Appending: `write`, then a sync of the folder, then `adopt`, or `abandon` if either failed

    async def write(self, runs: Sequence[Run]) -> Appended:
        # Space comes back a segment at a time, so on a small disk keep them small.
        limit = min(self._largest, max(_SMALL_SEGMENT, self.bytes // 8), self._health.free // 4)
        if self._active and self._active.size + sum(len(run.data) for run in runs) > limit:
            self._seal()
        # A new one begins at `end` exactly, so that it takes the place of any that a failed try left behind.
        segment, is_new, disk = self._active or self._new(self.end), not self._active, self._disk

        def write() -> list[int]:
            chunks, stops = segment.encode(runs)
            try:
                if is_new:
                    disk.create(segment.name)
                    disk.write(segment.name, 0, [records.header(self._name)])
                disk.write(segment.name, segment.size, chunks)
                disk.sync(segment.name)
            except OSError:
                if is_new:
                    with suppress(OSError):
                        disk.remove(segment.name)
                raise
            return stops

        self._appending = True
        return Appended(segment, runs, await disk.run(write))

    def adopt(self, appended: Appended | None, end: int) -> None:
        self.end, self._appending = end, False
        if appended:
            if appended.segment is not self._active:
                self._all.append(appended.segment)
            self._active = appended.segment
            self._active.grow(appended.runs, appended.stops)
            self._active.reach(end)

    def abandon(self) -> None:
        """The kernel may have dropped those pages and forgotten why, so no retry on that file can be trusted."""
        self._appending = False
        self._seal()

    def _seal(self) -> None:
        if self._active:
            self._active.forget_marks()
            self._active = None

    # Reclaiming: `plan` belongs with a checkpoint's snapshot, and `carry_out` after that checkpoint is on disk

    def plan(self, below: int, pins: Pins, *, rewrite: bool) -> tuple[Plan, bool]:
        """What can go from before `below`, and whether that leaves a segment to be looked at for stragglers."""
        if self._reclaiming:
            return {}, True
        unjudged, effort = False, stragglers.MOST_STRAGGLERS
        plan: Plan = {}
        for segment in self._all:
            if segment.end > below:
                break
            if segment is self._active and self._appending:
                unjudged = True
            elif not stragglers.is_pinned(pins, segment.first, segment.end):
                plan[segment] = []
            elif segment is self._active and segment.size < _WORTH_SEALING:
                pass
            elif not rewrite or effort <= 0:
                unjudged = True
            elif segment.first >= self._judged_to:
                few, positions = stragglers.find(pins(segment.first, segment.end), segment.size)
                if few:
                    plan[segment] = positions
                if (effort := effort - len(positions)) <= 0:  # to judge them all at once could stall the event loop
                    self._judged_to = segment.end
        if rewrite and not unjudged:
            self._judged_to = 0
        if self._active in plan:
            self._seal()
        self._reclaiming = bool(plan)
        return plan, unjudged

    def give_up(self, plan: Plan) -> None:
        """The checkpoint that would have allowed it failed."""
        self._reclaiming = self._reclaiming and not plan

    async def carry_out(self, plan: Plan) -> bool:
        """False if some of it failed, and should be planned again."""
        complete = True
        for segment, keep in plan.items():
            try:
                if keep:
                    smaller = await self._rewrite(segment, keep)
                    self._all[self._all.index(segment)] = smaller
                await self._disk.run(partial(self._disk.remove, segment.name))
                if not keep:
                    self._all.remove(segment)
                self._cache.discard(segment.first, segment.end)
            except OSError as error:
                self._health.report(f"free space in topic {self._name}", error)
                complete = False
        if plan:
            self._health.space_was_freed()
            self._reclaiming = False
        return complete

    async def _rewrite(self, segment: Segment, positions: list[int]) -> Segment:
        """A segment with only those positions, which takes the other's place."""
        kept, disk = [], self._disk
        for position in positions:
            await trio.lowlevel.checkpoint()
            if isinstance(run := self.read_nowait(position, 0) or await self.load(position, 0), Run):
                kept.append(run.only(position))
        smaller = self._new(segment.first)

        def store() -> list[int]:
            chunks, stops = smaller.encode(kept)
            try:
                disk.put(smaller.name + UNFINISHED, [records.header(self._name), *chunks])
                disk.rename(smaller.name + UNFINISHED, smaller.name)
            except OSError:
                disk.remove(smaller.name + UNFINISHED)
                raise
            disk.sync_folder()
            return stops

        smaller.grow(kept, await disk.run(store))
        smaller.reach(segment.end)
        return smaller

    async def erase(self) -> None:
        """Delete every file. Raises OSError."""
        while self._appending or self._reclaiming:  # noqa: ASYNC110 - too rare to be worth an event
            await trio.sleep(_RETRY / 10)
        names, self._all, self._active = [segment.name for segment in self._all], [], None
        self._cache.discard(0, self.end)
        if names:
            await self._disk.run(partial(self._disk.remove_all, names))
            self._health.space_was_freed()
