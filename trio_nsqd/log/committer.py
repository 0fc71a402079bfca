"""Group commit: all that was staged in a turn, or while the last write ran, goes out in one write and one sync."""

from collections.abc import Callable, Iterator

import msgspec
import trio

from trio_nsqd.budget import Budget
from trio_nsqd.clock import Clock
from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import Health
from trio_nsqd.log.batch import BATCHES_AT_ONCE, Batch
from trio_nsqd.log.loaded import LoadedBatch, Parcel
from trio_nsqd.log.log import Log
from trio_nsqd.log.rendezvous import Rendezvous
from trio_nsqd.log.sink import Sink
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.keys import RECORD
from trio_nsqd.model.standing import due_ms
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.wakeup import Wakeup

MESSAGE_WEIGHT = 100  # what a message costs beyond its body, in memory or on disk, as so many bytes
_HEAVY = 4 << 20  # to frame and write more than this at once would stall the event loop

Committed = Callable[[int, int, int], None]  # hears of positions and their bytes, once their OK is due and no sooner


class Refused(Exception):
    """A publish was turned away, and nothing of it was kept. `code` is HTTP's name for the reason."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Commit:
    """The fate of all that is staged together."""

    __slots__ = ("_watchers", "done", "error", "watch")

    def __init__(self) -> None:
        self.done = False
        self.error: str | None = None
        self._watchers: dict[Callable[[], None], None] = {}
        self.watch = self._watchers.setdefault  # each publisher gives it a function, to be called once when it is done

    @classmethod
    def succeeded(cls) -> "Commit":
        commit = cls()
        commit._settle(None)
        return commit

    async def wait(self) -> None:
        """Until it is done, which it must not be yet."""
        done = trio.Event()
        self.watch(done.set)
        await done.wait()

    def _settle(self, error: str | None) -> None:
        self.done, self.error = True, error
        for watcher in self._watchers:
            watcher()
        self._watchers.clear()


class _Load(msgspec.Struct, gc=False):
    """A parcel, and who hears of its batches once they are committed."""

    committed: Callable[[list[LoadedBatch]], None]
    parcel: Parcel
    size: int
    batches: list[LoadedBatch] = []


class _Keyed(msgspec.Struct, gc=False):
    """The keys among a log's staged publishes, and who hears of their records once those are committed."""

    committed: Callable[[bytes], None]
    keys: list[tuple[bytes, int, int, int]] = []  # each digest, its first body's index, its count of bodies, their size

    def records(self, first: int, dues: list[int], now_ms: int) -> bytes:
        pack = RECORD.pack
        return b"".join(
            [
                pack(digest, dues[at] if dues else now_ms, first + at, count, size)
                for digest, at, count, size in self.keys
            ]
        )


class _Staged(msgspec.Struct, gc=False):
    """One log's share of a commit."""

    committed: Committed
    bodies: list[Bytes]
    size: int
    delays: list[int]  # in ms, for each body of the deferred lane
    batches: list[Batch] = []
    loads: tuple[_Load, ...] = ()  # they follow the bodies
    keyed: _Keyed | None = None


def _dues(delays: list[int], timestamp: int) -> list[int]:
    """In wall-clock ms. Equal delays share one number, since making a million would stall the event loop."""
    start = due_ms(timestamp)
    due_after = {delay: start + delay for delay in set(delays)}
    return [*map(due_after.__getitem__, delays)]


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
        self.task_has_work = False
        self._work, self._idle = Wakeup(), Wakeup()
        self._rendezvous = Rendezvous()

    def stage(self, log: Log, committed: Committed, bodies: list[Bytes], size: int, delay: float) -> Commit:
        """Whoever is told by `on_staged` must call `end_turn` soon. Raises Refused."""
        weight = self._weight + size + MESSAGE_WEIGHT * len(bodies)
        if weight > self._health.room and self._sink.uses_disk:
            self._health.refuse(weight - self._weight)
            raise Refused("DISK_FULL", "the disk is full")
        if staged := self._staged.get(log):
            staged.bodies += bodies
            staged.size += size
        elif log.fault:
            raise Refused("DISK_FAILED", log.fault)
        else:
            self._staged[log] = staged = _Staged(committed, [*bodies], size, [])
        if delay:
            staged.delays += [round(delay * 1000)] * len(bodies)
        if self._weight == self._charged:
            self._on_staged()
        self._weight = weight
        return self._commit

    def add_key(self, log: Log, committed: Callable[[bytes], None], digest: bytes, count: int, size: int) -> None:
        """Give a key to the `count` bodies that were staged just now, to be stored in the same write."""
        staged = self._staged[log]
        staged.keyed = staged.keyed or _Keyed(committed)
        staged.keyed.keys.append((digest, len(staged.bodies) - count, count, size))

    def stage_load(
        self, log: Log, committed: Committed, parcel: Parcel, size: int, loaded: Callable[[list[LoadedBatch]], None]
    ) -> Commit:
        """The same for loaded messages, of which `loaded` hears. `committed` is for publishes that join this commit."""
        weight = size + MESSAGE_WEIGHT * len(parcel.bodies)
        commit = self.stage(log, committed, [], weight, 0)
        self._staged[log].size -= weight
        self._staged[log].loads += (_Load(loaded, parcel, size),)
        return commit

    def pending_bytes(self, log: Log) -> int:
        """The size of its bodies that are staged or being written."""
        shares = [group[log] for group in (self._staged, self._writing) if log in group]
        return sum(staged.size + sum(load.size for load in staged.loads) for staged in shares)

    def end_turn(self) -> bool:
        """Commit what is staged: now if that takes no waiting, and else in the task. True if the task should run."""
        if self._weight != self._charged:
            if not (self.task_has_work or self._takes_waiting()):
                self._commit_now()
            else:
                self._budget.stage(self._weight - self._charged)
                self._charged, self.task_has_work = self._weight, True
                self._work.ring()
        return self.task_has_work and (bool(self._writing) or not self._rendezvous.lacks(self._commit._watchers))

    def _takes_waiting(self) -> bool:
        return self._sink.syncs or self._weight > _HEAVY or not self._sink.is_ready()

    def _take(self) -> tuple[Commit, Instant]:
        """Begin to write all that is staged."""
        commit, self._commit = self._commit, Commit()
        self._writing, self._staged = self._staged, {}
        self._sink.begin(self._weight)
        self._weight = self._charged = 0
        return commit, self._clock.read()

    def _commit_now(self) -> None:
        if self._charged:
            self._budget.stage(-self._charged)
        commit, now = self._take()
        try:
            for _ in self._encode(now):
                pass
            self._sink.write()
        except OSError as error:
            return self._fail(commit, error)
        self._succeed(commit, now)

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self.task_has_work = True  # that ring may be an old one, from while the last commit ran
            while self._staged:
                await trio.lowlevel.checkpoint_if_cancelled()  # a bug may have left a publish half staged
                if self._takes_waiting():
                    await self._rendezvous.wait(self._commit._watchers, self._work)
                    await self._commit_slowly()
                else:  # or steady publishers, who always stage more during a wait, would keep it on the slow way
                    self._commit_now()
            self.task_has_work = False
            self._idle.ring()

    async def _commit_slowly(self) -> None:
        try:
            if not self._sink.is_ready():
                await self._sink.get_ready()
        except OSError as error:
            return self._fail_staged(self._health.report("write the journal", error))
        charged = self._charged
        commit, now = self._take()
        try:
            for _ in self._encode(now):
                await trio.lowlevel.checkpoint()
            await self._disk.run(self._sink.write)
        except OSError as error:
            self._fail(commit, error)
        else:
            if self._sink.syncs:
                publishers = len(commit._watchers | self._commit._watchers)
                self._rendezvous.expect(publishers, trio.current_time() - now.seconds)
            self._succeed(commit, now)
        self._budget.stage(-charged)

    def _encode(self, now: Instant) -> Iterator[None]:
        """It yields wherever other tasks may have a turn."""
        timestamp, count = now.wall_ns, 0
        batches: list[Batch] = []
        for log, staged in self._writing.items():
            dues = staged.delays and _dues(staged.delays, timestamp)
            for batch in log.prepare(staged.bodies, staged.size, dues, timestamp) if staged.bodies else ():
                staged.batches.append(batch)
                batches.append(batch)
                if not len(batches) % BATCHES_AT_ONCE:
                    yield
            count += len(staged.bodies)
            if staged.keyed:
                staged.batches[0].keys = staged.keyed.records(log.end, dues, now.wall_ms)
            for load in staged.loads:
                after = batches[-1] if staged.batches or load is not staged.loads[0] else None
                load.batches += log.prepare_loaded(load.parcel, after, now.wall_ms)
                batches += load.batches
                count += len(load.parcel.bodies)
                yield
            staged.bodies.clear()  # the frames have them now
        yield from self._sink.encode(batches, count)

    def _succeed(self, commit: Commit, now: Instant) -> None:
        written, self._writing = self._writing, {}
        commit._settle(None)  # first, so that publishers make their next batch while we deliver this one
        for log, staged in written.items():
            start = log.end
            for batch in staged.batches:
                log.append(batch)
            if staged.batches:
                staged.committed(start, log.end, staged.size)
                if staged.keyed and (keys := staged.batches[0].keys):
                    staged.keyed.committed(keys)
            for load in staged.loads:
                for loaded in load.batches:
                    log.append_loaded(loaded)
                load.committed(load.batches)
        self._sink.end(written, now.seconds)

    def _fail(self, commit: Commit, error: OSError) -> None:
        self._sink.fail()
        commit._settle(reason := self._health.report("write the journal", error))
        self._fail_staged(reason)  # or a publisher's later messages would overtake those

    def _fail_staged(self, reason: str) -> None:
        self._budget.stage(-self._charged)
        commit, self._commit = self._commit, Commit()
        self._staged, self._writing, self._weight, self._charged = {}, {}, 0, 0
        commit._settle(reason)

    async def close(self) -> None:
        """Finish what is staged."""
        self.end_turn()
        while self.task_has_work:
            await self._idle.wait()
