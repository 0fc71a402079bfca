"""Group commit: all that was staged in a turn, or while the last write ran, goes out in one write and one sync."""

from collections.abc import Callable
from functools import partial

import msgspec
import trio

from trio_nsqd.budget import Budget
from trio_nsqd.clock import Clock
from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import Health
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.gathering import Gathering
from trio_nsqd.log.log import Log
from trio_nsqd.log.sink import Sink
from trio_nsqd.model.instant import Instant
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.wakeup import Wakeup

MESSAGE_WEIGHT = 100  # what a message costs beyond its body, in memory or on disk, as so many bytes
_HEAVY = 4 << 20  # to frame and write more than this would stall the event loop

Committed = Callable[[int, int, int], None]  # hears of positions and their bytes, once their OK is due and no sooner


class Commit:
    """The fate of all that is staged together."""

    __slots__ = ("done", "error", "watchers")

    def __init__(self) -> None:
        self.done = False
        self.error: str | None = None
        self.watchers: dict[Callable[[], None], None] = {}  # each publisher adds one, to be called once it is done

    def _settle(self, error: str | None) -> None:
        self.done, self.error = True, error
        for watcher in self.watchers:
            watcher()
        self.watchers.clear()


class _Staged(msgspec.Struct, gc=False):
    """One log's share of a commit."""

    committed: Committed
    bodies: list[Bytes]
    size: int
    delays: list[int]  # in ms, for each body of the deferred lane


class Committer:
    """A node has two, so that no disk holds up its ephemeral topics."""

    def __init__(
        self, sink: Sink, disk: Disk, health: Health, clock: Clock, budget: Budget, on_staged: Callable[[], None]
    ) -> None:
        self._sink = sink
        self._disk, self._health, self._clock, self._budget, self._on_staged = disk, health, clock, budget, on_staged
        self._staged: dict[Log, _Staged] = {}
        self._writing: dict[Log, _Staged] = {}
        self._commit = Commit()
        self._weight = self._charged = 0  # of what is staged, and how much of that the budget knows of
        self._count = 0
        self._task_has_work = False
        self._work, self._idle = Wakeup(), Wakeup()
        self._gathering = Gathering()

    def stage(self, log: Log, committed: Committed, bodies: list[Bytes], size: int, delay: float) -> Commit:
        """Whoever is told by `on_staged` must call `end_turn` soon."""
        if staged := self._staged.get(log):
            staged.bodies += bodies
            staged.size += size
        else:
            self._staged[log] = staged = _Staged(committed, [*bodies], size, [])
        if delay:
            staged.delays += [round(delay * 1000)] * len(bodies)
        if self._weight == self._charged:
            self._on_staged()
        self._count += len(bodies)
        self._weight += size + MESSAGE_WEIGHT * len(bodies)
        return self._commit

    def pending_bytes(self, log: Log) -> int:
        """The size of its bodies that are staged or being written."""
        return sum(group[log].size for group in (self._staged, self._writing) if log in group)

    def end_turn(self) -> None:
        """Commit what is staged: here and now if that takes no waiting, and else in the task."""
        if self._weight == self._charged:
            return
        if not (self._task_has_work or self._sink.syncs) and self._weight <= _HEAVY and self._sink.is_ready():
            return self._commit_now()
        self._budget.stage(self._weight - self._charged)
        self._charged, self._task_has_work = self._weight, True
        self._work.ring()

    def _take(self) -> tuple[Commit, int, Instant]:
        commit, self._commit = self._commit, Commit()
        count, self._writing, self._staged = self._count, self._staged, {}
        self._weight = self._charged = self._count = 0
        return commit, count, self._clock.read()

    def _commit_now(self) -> None:
        commit, count, now = self._take()
        self._sink.begin()
        try:
            by_log = self._write(count, now)
        except OSError as error:
            return self._fail(commit, error)
        self._succeed(commit, by_log, count, now)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            while self._staged:
                await self._gathering.wait(self._commit.watchers, self._work)
                await self._commit_slowly()
            self._task_has_work = False
            self._idle.ring()

    async def _commit_slowly(self) -> None:
        try:
            if not self._sink.is_ready():
                await self._sink.get_ready()
        except OSError as error:
            return self._fail_staged(self._health.report("write the journal", error))
        charged = self._charged
        commit, count, now = self._take()
        self._sink.begin()
        try:
            by_log = await self._disk.run(partial(self._write, count, now))
        except OSError as error:
            self._fail(commit, error)
        else:
            if self._sink.syncs:
                publishers = len(commit.watchers | self._commit.watchers)
                self._gathering.expect(publishers, trio.current_time() - now.seconds)
            self._succeed(commit, by_log, count, now)
        self._budget.stage(-charged)

    def _write(self, count: int, now: Instant) -> list[list[Batch]]:
        """Returns each log's batches."""
        timestamp, by_log, batches = now.wall_ns, [], []
        for log, staged in self._writing.items():
            dues = staged.delays and [*map((-(-timestamp // 1_000_000)).__add__, staged.delays)]
            by_log.append(some := log.prepare(staged.bodies, staged.size, dues, timestamp))
            batches += some
        self._sink.write(batches, count)
        return by_log

    def _succeed(self, commit: Commit, by_log: list[list[Batch]], count: int, now: Instant) -> None:
        written, self._writing = self._writing, {}
        commit._settle(None)  # first, so that publishers make their next batch while we deliver this one
        for (log, staged), batches in zip(written.items(), by_log, strict=True):
            start = log.end
            for batch in batches:
                log.append(batch)
            staged.committed(start, log.end, staged.size)
        self._sink.end(written, count, now.seconds)

    def _fail(self, commit: Commit, error: OSError) -> None:
        self._sink.fail()
        commit._settle(reason := self._health.report("write the journal", error))
        self._fail_staged(reason)  # or a publisher's later messages would overtake those

    def _fail_staged(self, reason: str) -> None:
        self._budget.stage(-self._charged)
        commit, _, _ = self._take()
        self._writing = {}
        commit._settle(reason)

    async def close(self) -> None:
        """Finish what is staged."""
        self.end_turn()
        while self._task_has_work:
            await self._idle.wait()
