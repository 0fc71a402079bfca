"""Group commit: all that was staged while the last write ran goes out in the next, with one sync."""

import errno
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import attrs
import trio

from trio_nsqd.protocol import frames
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage.appender import Appender
from trio_nsqd.storage.background_sync import BackgroundSync
from trio_nsqd.storage.gathering import Gathering
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.rows import Era
from trio_nsqd.storage.run import LONG_RUN, Run
from trio_nsqd.storage.segment import Segment
from trio_nsqd.wakeup import Wakeup

# A record is read and lost whole, so only one command makes a larger one. Deferred messages are read in any order.
_RECORD_SIZE, _DEFERRED_RECORD_SIZE = 128 << 10, 4 << 10
MESSAGE_WEIGHT = 100  # what a staged message costs beyond its body, as so many bytes
_HEAVY = 4 << 20  # to frame and write more than this would stall the event loop


@attrs.define(eq=False)
class Commit:
    """The fate of all that is staged together. Each of `watchers` is called once it is known."""

    done: bool = False
    error: str | None = None
    watchers: dict[Callable[[], None], None] = attrs.Factory(dict)  # one for each publisher

    def settle(self, error: str | None) -> None:
        self.done, self.error = True, error
        for watcher in self.watchers:
            watcher()
        self.watchers.clear()


@attrs.define
class _Staged:
    """A record to be."""

    bodies: list[Bytes]
    delays: list[tuple[int, int]]  # in ms, each with how many bodies in a row have it
    size: int


def _dues(delays: list[tuple[int, int]], now: int) -> Sequence[int]:
    dues, now_ms = array("q"), -(-now // 1_000_000)
    for delay, count in delays:
        dues += array("q", [now_ms + delay]) * count
    return dues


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
        self._next_id = self._ids_end = 0
        self._work = Wakeup()
        self._closing = False
        self._gathering = Gathering()
        self._stopped: trio.Event | None = None

    def stage(self, bodies: list[Bytes], size: int, delay: float) -> Commit:
        staged = self._staged
        if not staged:
            if self._stopped is None:
                self._stopped = trio.Event()
                self._volume.nursery.start_soon(self._run, self._stopped)
            self._work.ring()
        elif self._gathering.arrival:
            self._gathering.arrival.ring()
        if staged and (record := staged[-1]).size + size <= (_DEFERRED_RECORD_SIZE if delay else _RECORD_SIZE):
            record.bodies += bodies
            record.size += size
        else:
            staged.append(record := _Staged([*bodies], [], size))
        if delay:
            record.delays.append((round(delay * 1000), len(bodies)))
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
                    if self._staged and self._gathering.incomplete(self._commit.watchers):
                        await self._gathering.wait(self._commit.watchers)
                    if self._staged:
                        await self._write_staged(background)
                background.finish()
        finally:
            stopped.set()

    async def _write_staged(self, background: BackgroundSync) -> None:
        staged, commit, self._staged, self._commit = self._staged, self._commit, [], Commit()
        log, volume, appender, now = self._log, self._volume, self.appender, self._volume.wall_clock()
        size, count = self.pending_bytes, 0
        for record in staged:
            count += len(record.bodies)
        try:
            latest, log.latest = log.latest, now
            if now < latest:  # the clock stepped back, which a seek by time must know even after a crash
                log.eras.append(Era(log.end, latest))
                await self._owner.save()
            if self._ids_end - self._next_id < count:
                block = volume.ids.block(count)
                self._next_id, self._ids_end = block.start, block.stop
            segment = appender.segment() or await self._roll()
            if heavy := size + MESSAGE_WEIGHT * count > _HEAVY:
                runs, chunks, end = await volume.disk.run(partial(self._encode, staged, segment, now))
            else:
                runs, chunks, end = self._encode(staged, segment, now)
            if volume.sync_before_ack:
                started = trio.current_time()
                volume.count_sync(await volume.disk.run(partial(appender.write_and_sync, segment, chunks, end)))
                self._gathering.expect(len(commit.watchers | self._commit.watchers), trio.current_time() - started)
            elif heavy:
                await volume.disk.run(partial(volume.disk.write, segment.name, segment.size, chunks))
                if segment is not log.active:
                    raise OSError(errno.EIO, "an earlier sync of its file failed")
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
        commit.settle(None)  # first, so that publishers make their next batch while we deliver this one
        self.last_commit = trio.current_time()
        if volume.durable and not volume.sync_before_ack:
            background.written(segment, count)
        log.fresh = runs
        self._owner.committed(start, log.end, size)
        log.fresh = ()

    def _fail(self, commit: Commit, reason: str) -> None:
        """What was staged meanwhile fails too, or a publisher's later messages would overtake these."""
        self._volume.staged_bytes -= self.pending_bytes
        following, self._staged, self._commit, self.pending_bytes = self._commit, [], Commit(), 0
        commit.settle(reason)
        following.settle(reason)

    def _encode(self, staged: Sequence[_Staged], segment: Segment, now: int) -> tuple[list[Run], list[Bytes], int]:
        """The runs, the chunks that append them, and the segment's size after that."""
        position, before = self._log.end, self._log.bytes
        runs = []
        for record in staged:
            data, sizes = frames.messages(record.bodies, self._next_id, now)
            dues = _dues(record.delays, now) if record.delays else ()
            runs.append(Run(position, position + len(sizes), self._next_id, before, sizes, dues, data))
            if len(sizes) > LONG_RUN:
                runs[-1].index()
            position += len(sizes)
            self._next_id += len(sizes)
            before += record.size
        chunks, end = segment.encode(runs)
        self.appender.pad(segment, chunks, end)
        return runs, chunks, end

    async def _roll(self) -> Segment:
        if self._log.active:
            self._owner.filled_segment()
        self._log.seal()
        await self._owner.stored()  # or recovery would not know whose file this is
        return await self.appender.roll()
