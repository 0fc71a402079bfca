"""Getting the journal's space back. To spill is to move what is still needed of logs' tails to their segments."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Protocol

import trio

from trio_nsqd.log.journal import WORTH_CLOSING, Journal, Part
from trio_nsqd.log.log import Log
from trio_nsqd.log.segments import Appended, Files

MOST_WEIGHT = 32 << 20  # of the journal; beyond it, commits wait
# A part is stuck if some log in it cannot be spilled. That log soon takes no more, and so that the other topics carry
# on meanwhile, stuck parts have an allowance of their own. It is more than one log can fill.
_MOST_STUCK = 3 * MOST_WEIGHT
_SETTLING = 1.0  # a closed file waits this long, or until the next one closes, for its messages to be finished
_IDLE, _OLD = 2.0, 60.0  # an open file is closed after this long without a write, or in all
_RETRY = 0.25
_WRITERS = 4
_MANY_LOGS = 256  # a round syncs a file for each, so with this many it pays to spill two parts at once


class Keeper(Protocol):
    """Whoever knows which messages are still needed, and takes the checkpoints. Waiting raises OSError."""

    async def prepare(self, log: Log) -> None:
        """Have the log release all it can, and wait until its topic's existence is on disk."""

    def spilled(self, log: Log) -> None:
        """The log's row has changed."""

    async def save(self) -> None:
        """Wait until every change so far is on disk."""


async def spill(files: Files, cuts: dict[Log, int], keeper: Keeper | None = None) -> dict[Log, str]:
    """Spill each log up to its cut. Returns those that failed, and why."""
    written: dict[Log, Appended | None] = {}
    failed: dict[Log, str] = {}

    async def write(logs: Iterator[Log]) -> None:
        for log in logs:
            try:
                if keeper:
                    await keeper.prepare(log)
                written[log] = await log.write_tail(cuts[log])
            except OSError as error:
                failed[log] = files.health.report(f"write topic {log.name}", error)
            except Exception:
                files.nursery.cancel_scope.cancel()  # or a checkpoint could begin while the other writers finish
                raise

    async with trio.open_nursery() as nursery:
        logs = iter(cuts)
        for _ in range(_WRITERS):
            nursery.start_soon(write, logs)
    try:
        if any(written.values()):
            await files.disk.run(files.disk.sync_folder)
    except OSError as error:
        reason = files.health.report("sync the data folder", error)
        failed |= {log: reason for log, appended in written.items() if appended}
    for log, cut in cuts.items():
        if log in failed:
            log.not_stored(failed[log])
        else:
            log.stored(written[log], cut)
            if keeper:
                keeper.spilled(log)
    return failed


class Spiller:
    def __init__(self, journal: Journal, files: Files, keeper: Keeper) -> None:
        self._journal, self._files, self._keeper = journal, files, keeper
        self._health = files.health
        self._retired: list[Part] = []  # waiting for a checkpoint
        self._failure: str | None = None  # of the last round
        self._stuck: dict[Part, dict[Log, int]] = {}  # with the cuts that are left to reach
        self._stuck_weight = 0
        self._retry_at = -math.inf
        self._progress = trio.Event()
        self._round = trio.Lock()

    def has_room(self) -> bool:
        return self._journal.weight < MOST_WEIGHT + min(self._stuck_weight, _MOST_STUCK)

    async def wait_for_room(self) -> None:
        """Raises OSError if none can be made."""
        while not self.has_room():
            self._journal.close()
            self._journal.news.ring()
            await self._progress.wait()
            hopeless = self._retired or self._stuck_weight >= MOST_WEIGHT + _MOST_STUCK
            if self._failure and hopeless and not self.has_room():
                raise OSError(0, f"it is full, because we {self._failure}")

    async def run(self) -> None:
        journal = self._journal
        spilling = trio.Event()
        spilling.set()
        while True:
            now = trio.current_time()
            if now >= self._close_at() and not journal.writing:
                journal.close()
            if spilling.is_set() and now >= self._spill_at():
                spilling = trio.Event()
                self._files.nursery.start_soon(self._take_round, spilling)
            if journal.wants_next:
                with suppress(OSError):  # the commit that needs it will say why
                    await journal.make_next()
            again = min(self._close_at(), self._spill_at() if spilling.is_set() else math.inf)
            with trio.move_on_at(again if again > now else now + _RETRY):
                await journal.news.wait()

    def _close_at(self) -> float:
        """So that an idle node, or a full disk, has the space back."""
        if not (part := self._journal.open):
            return math.inf
        idle_at = max(self._journal.written_at, part.opened_at) + (_RETRY if self._health.full else _IDLE)
        return min(idle_at if part.file.length >= WORTH_CLOSING else math.inf, part.opened_at + _OLD)

    def _spill_at(self) -> float:
        journal = self._journal
        if self._retired or len(journal.closed) > 1 or not self.has_room():
            return self._retry_at
        if journal.closed:
            return max(self._retry_at, journal.closed[0].closed_at + (0 if self._health.full else _SETTLING))
        return journal.written_at + _IDLE if journal.has_unused_files and not journal.open else math.inf

    async def _take_round(self, ended: trio.Event) -> None:
        closed = self._journal.closed
        settling = len(closed) > 1 and self.has_room() and trio.current_time() < closed[-1].closed_at + _SETTLING
        settling = settling and len(closed[-1].cuts) < _MANY_LOGS
        async with self._round:
            await self._retire(closed[: len(closed) - settling])
            await self._release(keep_spares=trio.current_time() < self._journal.written_at + _IDLE)
        self._retry_at = trio.current_time() + _RETRY if self._failure else -math.inf
        self._progress.set()
        self._progress = trio.Event()
        ended.set()
        self._journal.news.ring()

    async def _retire(self, parts: list[Part]) -> None:
        failed: dict[Log, str] = {}
        parts = [part for part in parts if part in self._journal.closed]
        while parts:
            # As many together as one segment may hold.
            count = max(sum(size <= self._files.largest for size in accumulate(part.file.size for part in parts)), 1)
            together, parts = parts[:count], parts[count:]
            left = {part: self._stuck.pop(part, part.cuts) for part in together}
            cuts = {log: cut for some in left.values() for log, cut in some.items() if log not in failed}
            failed |= await spill(self._files, cuts, self._keeper)
            for part, some in left.items():
                if unreached := {log: cut for log, cut in some.items() if log in failed}:
                    self._stuck[part] = unreached
                else:
                    self._journal.retire(part)
                    self._retired.append(part)
        self._stuck_weight = sum(part.weight for part in self._stuck)
        self._failure = next(iter(failed.values()), None)

    async def _release(self, *, keep_spares: bool) -> None:
        try:
            if self._retired:
                await self._keeper.save()
        except OSError as error:
            self._failure = error.strerror
            return
        parts, self._retired = self._retired, []
        try:
            await self._journal.release(parts, keep_spares=keep_spares)
        except OSError as error:  # the next start deletes them
            self._health.report("delete a journal file", error)

    async def finish(self) -> None:
        """At a stop, leave no journal, so that the next start has nothing to replay."""
        async with self._round:
            self._journal.close()
            await self._retire([*self._journal.closed])
            await self._release(keep_spares=False)
