"""Group commit: all that was staged while the last write ran goes out in the next, with one sync."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import attrs
import trio

from trio_nsqd.protocol import frames
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage.appender import Appender
from trio_nsqd.storage.background_sync import BackgroundSync
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.rows import Era
from trio_nsqd.storage.run import Run
from trio_nsqd.storage.segment import Segment
from trio_nsqd.wakeup import Wakeup

# A record is read and lost whole, so only one command makes a larger one. Deferred messages are read in any order.
_RECORD_SIZE, _DEFERRED_RECORD_SIZE = 128 << 10, 4 << 10
_MANY = 50_000  # framing more messages than this would stall the event loop


@attrs.define(eq=False)
class Commit:
    """The fate of all that is staged together. Each of `watchers` is called once it is known."""

    done: bool = False
    error: str | None = None
    watchers: dict[Callable[[], None], None] = attrs.Factory(dict)

    def settle(self, error: str | None) -> None:
        self.done, self.error = True, error
        for watcher in self.watchers:
            watcher()
        self.watchers.clear()


@attrs.define
class _Staged:
    """A record to be."""

    bodies: list[Bytes] = attrs.Factory(list)
    delays: list[int] = attrs.Factory(list)
    size: int = 0


class Owner(Protocol):
    """The topic whose log it is. Waiting raises OSError if a checkpoint fails."""

    def committed(self, start: int, end: int, size: int) -> None:
        """Hear of messages once their OK is due, and no sooner."""

    def filled_segment(self) -> None:
        """A checkpoint may now free one for reuse."""

    async def stored(self) -> None:
        """Wait until the topic's existence is on disk."""

    async def save(self) -> None:
        """Wait until its present state is."""


class Committer:
    """Appends to one log."""

    def __init__(self, log: Log, owner: Owner) -> None:
        self.pending_bytes = 0  # staged or being written
        self.last_commit = trio.current_time()
        self.appender = Appender(log)
        self._log, self._volume = log, log.volume
        self._owner = owner
        self._staged: list[_Staged] = []
        self._commit = Commit()
        self._ids = range(0)
        self._work = Wakeup()
        self._closing = False
        self._stopped: trio.Event | None = None

    def stage(self, bodies: list[Bytes], size: int, delay: float) -> Commit:
        staged = self._staged
        if not staged:
            if self._stopped is None:
                self._stopped = trio.Event()
                self._volume.nursery.start_soon(self._run, self._stopped)
            self._work.ring()
        if not staged or staged[-1].size + size > (_DEFERRED_RECORD_SIZE if delay else _RECORD_SIZE):
            staged.append(_Staged())
        record = staged[-1]
        record.bodies += bodies
        record.size += size
        if delay:
            record.delays += [round(delay * 1000)] * len(bodies)
        self.pending_bytes += size
        self._volume.staged_bytes += size
        return self._commit

    async def close(self) -> None:
        """Finish what is staged, and sync it."""
        self._closing = True
        self._work.ring()
        if self._stopped is not None:
            await self._stopped.wait()
        self._log.seal()

    async def _run(self, stopped: trio.Event) -> None:
        try:
            async with trio.open_nursery() as nursery:
                background = BackgroundSync(self._log, nursery)
                while self._staged or not self._closing:
                    await self._work.wait()
                    if self._staged:
                        await self._write_staged(background)
                background.finish()
        finally:
            stopped.set()

    async def _write_staged(self, background: BackgroundSync) -> None:
        staged, commit, self._staged, self._commit = self._staged, self._commit, [], Commit()
        log, volume, now = self._log, self._volume, self._volume.wall_clock()
        size = count = 0
        for record in staged:
            size += record.size
            count += len(record.bodies)
        try:
            latest, log.latest = log.latest, now
            if now < latest:  # the clock stepped back, which a seek by time must know even after a crash
                log.eras.append(Era(log.end, latest))
                await self._owner.save()
            if len(self._ids) < count:
                self._ids = volume.ids.block(count)
            first_id, self._ids = self._ids[0], self._ids[count:]
            if count > _MANY:
                runs = await volume.disk.run(partial(self._frame, staged, first_id, now))
            else:
                runs = self._frame(staged, first_id, now)
            segment = self.appender.segment() or await self._roll()
            chunks, end = segment.encode(runs)
            self.appender.pad(segment, chunks, end)
            if volume.sync_before_ack:
                volume.count_sync(await volume.disk.run(partial(self.appender.write_and_sync, segment, chunks, end)))
            else:
                volume.disk.write(segment.name, segment.size, chunks)
        except OSError as error:
            # The kernel may have dropped these pages and forgotten why: no retry on this file can be trusted.
            log.seal()
            return self._fail(commit, volume.health.report(f"write topic {log.name}", error))
        self.pending_bytes -= size
        volume.staged_bytes -= size
        start = log.end
        log.end += count
        log.bytes += size
        segment.grow(log.end, end)
        self.last_commit = trio.current_time()
        if volume.durable and not volume.sync_before_ack:
            background.written(segment, count)
        commit.settle(None)  # first, so that publishers make their next batch while we deliver this one
        log.fresh = runs
        self._owner.committed(start, log.end, size)
        log.fresh = ()

    def _fail(self, commit: Commit, reason: str) -> None:
        """What was staged meanwhile fails too, or a publisher's later messages would overtake these."""
        self._volume.staged_bytes -= self.pending_bytes
        following, self._staged, self._commit, self.pending_bytes = self._commit, [], Commit(), 0
        commit.settle(reason)
        following.settle(reason)

    def _frame(self, staged: Sequence[_Staged], first_id: int, now: int) -> list[Run]:
        position, before = self._log.end, self._log.bytes
        runs = []
        for record in staged:
            sizes = list(map(len, record.bodies))
            dues = record.delays and list(map((-(-now // 1_000_000)).__add__, record.delays))
            data = frames.messages(record.bodies, sizes, first_id, now)
            runs.append(Run(position, position + len(sizes), first_id, before, sizes, dues, data))
            position += len(sizes)
            first_id += len(sizes)
            before += record.size
        return runs

    async def _roll(self) -> Segment:
        if self._log.active:
            self._owner.filled_segment()
        self._log.seal()
        await self._owner.stored()  # or recovery would not know whose file this is
        return await self.appender.roll()
