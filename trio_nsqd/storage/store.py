"""An open data folder."""

import errno
import sqlite3
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

import attrs
import trio

from trio_nsqd.logs import logger
from trio_nsqd.options import Options, StartupError
from trio_nsqd.storage import database, rows
from trio_nsqd.storage.cache import Cache
from trio_nsqd.storage.disk import Disk, MemoryDisk
from trio_nsqd.storage.health import Health
from trio_nsqd.storage.ids import Ids, after_restart, first_sequence
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.recovery import Recovered, recover
from trio_nsqd.storage.rows import Changes, LogRow, NodeRow, SavedTopic, TopicRow
from trio_nsqd.storage.run import LANES
from trio_nsqd.storage.volume import Volume

_MEMORY_SEGMENT = 1 << 20


class Store:
    def __init__(
        self,
        disk: Disk,
        found: Recovered,
        options: Options,
        nursery: trio.Nursery,
        wall_clock: Callable[[], int],
    ) -> None:
        node = found.node or NodeRow(first_sequence())
        self.saved = found.topics  # for the broker to take
        self.torn: Counter[int] = Counter()  # unreadable messages at the ends of logs, by topic
        self.imported = node.imported
        self.deleted_topics: set[int] = set()  # whose files are not yet gone
        self.volume = Volume(
            disk=disk,
            nursery=nursery,
            cache=Cache(),
            ids=Ids(options.node_id, after_restart(node.reserved_ids)),
            health=Health(disk, options.min_free_disk, found.ballast_size),
            wall_clock=wall_clock,
            segment_size=options.max_bytes_per_file,
            sync_before_ack=options.ack == "sync",
            sync_every=options.sync_every,
            sync_timeout=options.sync_timeout,
        )
        memory = MemoryDisk()
        self._memory = attrs.evolve(
            self.volume,
            disk=memory,
            health=Health(memory, 0, 0),
            segment_size=_MEMORY_SEGMENT,
            durable=False,
            sync_before_ack=False,
        )
        self._database = found.database
        self.segments = found.segments  # of the saved topics, until their logs are opened
        self._next_topic = node.next_topic
        self._unwritten: dict[str, bytes | None] = {}

    def new_topic(self, name: str) -> SavedTopic:
        self._next_topic += 1
        return SavedTopic(self._next_topic - 1, TopicRow(name, [LogRow(lane, lane) for lane in LANES]))

    def open_logs(self, topic: SavedTopic, *, in_memory: bool = False) -> list[Log]:
        volume = self._memory if in_memory else self.volume
        return [
            Log(volume, topic.number, topic.row.name, row, self.segments.pop((topic.number, lane), []))
            for lane, row in enumerate(topic.row.logs)
        ]

    async def erase(self, logs: Sequence[Log]) -> None:
        """Delete a topic's files, once a checkpoint has stored that the topic is gone."""
        volume = logs[0].volume
        names = [segment.name for log in logs for segment in log.segments]
        for log in logs:
            log.segments = []
            log.shelf.discard(0, log.end)
        try:
            await volume.disk.run(partial(_remove, volume.disk, names))
        except OSError as error:
            volume.health.report(f"delete topic {logs[0].name}", error)
        else:
            self.deleted_topics.discard(logs[0].topic)
            volume.health.space_was_freed()

    async def save(self, changes: Changes, *, last: bool = False) -> None:
        """One checkpoint. If it raises OSError, its changes go out with the next."""
        ids = self.volume.ids
        reserved = ids.next if last else ids.wanted
        node = NodeRow(reserved, self._next_topic, sorted(self.deleted_topics), self.imported)
        ids.reserved = min(ids.reserved, reserved)
        try:
            await self.volume.disk.run(partial(self._write, changes | {rows.NODE_KEY: node}))
        except (OSError, sqlite3.Error) as error:
            raise OSError(errno.EIO, self.volume.health.report("write a checkpoint", error)) from None
        ids.reserved = reserved

    def _write(self, changes: Changes) -> None:
        self._unwritten |= database.encode(changes)
        self._with_room(lambda: self._database.write(self._unwritten))
        self._unwritten = {}

    def _with_room(self, write: Callable[[], None]) -> None:
        try:
            write()
        except sqlite3.OperationalError:
            self.volume.health.release_ballast()
            write()

    async def _start(self, found: Recovered) -> None:
        disk = self.volume.disk
        for torn in found.torn:
            self.torn[torn.segment.topic] += len(torn.positions)
            logger.error(
                "topic %s: its last %d messages cannot be read. If the crash interrupted their write, they never "
                "had an OK; if not, they were damaged since. The bytes are kept in %s",
                self.saved[torn.segment.topic].row.name,
                len(torn.positions),
                await disk.run(partial(torn.segment.keep_aside, disk, torn.start, torn.end)) or torn.segment.name,
            )
        # A file that survived a crash may not be in the folder on disk yet, while the one it replaces is.
        await disk.run(disk.sync_folder)
        await disk.run(partial(_remove, disk, found.leftovers))
        await disk.run(partial(self._with_room, self._database.prepare))
        await self.save({})
        await disk.run(disk.sync_folder)


def _remove(disk: Disk, names: list[str]) -> None:
    for name in names:
        disk.remove(name)
    disk.sync_folder()


@asynccontextmanager
async def open_store(
    disk: Disk, options: Options, wall_clock: Callable[[], int] = time.time_ns
) -> AsyncIterator[Store]:
    """Recover the folder. Its background tasks outlive a cancellation, so that the caller can still save."""
    try:
        found = await disk.run(partial(recover, disk))
    except OSError as error:
        raise StartupError(f"cannot read the data folder: {error}") from None
    try:
        async with trio.open_nursery() as outer:
            with trio.CancelScope(shield=True):  # a cancelled `start` would wait for that task, which nothing ends
                nursery = await outer.start(_shielded_nursery)
            try:
                store = Store(disk, found, options, nursery, wall_clock)
                try:
                    await store._start(found)
                except (OSError, sqlite3.Error) as error:
                    raise StartupError(f"cannot write to the data folder: {error}") from None
                nursery.start_soon(store.volume.health.watch)
                yield store
            finally:
                nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await disk.run(found.database.close)


async def _shielded_nursery(task_status: trio.TaskStatus[trio.Nursery]) -> None:
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        task_status.started(nursery)
        await trio.sleep_forever()
