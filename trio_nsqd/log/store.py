"""An open data folder: its logs, its journal and its state database."""

import errno
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import attrs
import trio

from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import BALLAST, Health
from trio_nsqd.log import loaded, recovered_keys
from trio_nsqd.log.cache import Cache
from trio_nsqd.log.ids import Ids, after_restart
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.log import Log
from trio_nsqd.log.recovery import Recovered, recover
from trio_nsqd.log.segment import Segment
from trio_nsqd.log.segments import Files
from trio_nsqd.logger import logger
from trio_nsqd.model import rows, spans
from trio_nsqd.model.lanes import Lanes
from trio_nsqd.model.rows import Changes, NodeRow, SavedTopic, TopicRow
from trio_nsqd.options import Options, StartupError
from trio_nsqd.state import codec
from trio_nsqd.state.saver import Saver


@attrs.frozen
class StoredTopic:
    saved: SavedTopic
    logs: Lanes[Log]

    def rows(self, *, pages: bool) -> Changes:
        self.saved.row.logs = [log.row() for log in self.logs]
        return codec.rows_of(self.saved, pages=pages)


class Store:
    def __init__(self, disk: Disk, found: Recovered, options: Options, nursery: trio.Nursery) -> None:
        node, inventory = found.node, found.inventory
        self.disk, self.nursery = disk, nursery
        self.health = Health(disk, options.min_free_disk, inventory.sizes.get(BALLAST, 0))
        self.files = Files(
            disk=disk, nursery=nursery, health=self.health, cache=Cache(), largest=options.max_bytes_per_file
        )
        serial = max([node.open_journal, *(file.serial + 1 for file in inventory.journal)])
        self.journal = Journal(disk, self.health, options.max_bytes_per_file, serial, synced=options.ack == "sync")
        self.torn: Counter[int | None] = Counter()  # unreadable messages that no checkpoint knew of, by topic
        self.imported = node.imported
        self._ids = Ids(options.node_id, after_restart(node.reserved_ids))
        self._saver = Saver(found.database, inventory.stamp, self.health)
        self._generation, self._next_topic = node.generation, node.next_topic
        # Of deleted topics, the last journal file that may mention each; None until its segments are gone.
        self._deleted: dict[int, int | None] = dict.fromkeys(node.deleted_topics, serial - 1)
        self._topics = {number: self._open(saved, inventory.segments) for number, saved in found.topics.items()}

    def _open(self, saved: SavedTopic, segments: dict[tuple[int, int], list[Segment]]) -> StoredTopic:
        number, name = saved.number, saved.row.name
        logs = (
            Log(self.files, self._ids, number, name, row, segments.get((number, lane), []))
            for lane, row in enumerate(saved.row.logs)
        )
        return StoredTopic(saved, Lanes(*logs))

    @property
    def has_topics(self) -> bool:
        return bool(self._topics)

    @property
    def ids_are_low(self) -> bool:
        return self._ids.low

    def take_topics(self) -> list[StoredTopic]:
        """Those that the folder held, for whoever is going to look after them."""
        topics, self._topics = self._topics, {}
        return [*topics.values()]

    def new_topic(self, name: str) -> StoredTopic:
        self._next_topic += 1
        return self._open(SavedTopic(self._next_topic - 1, TopicRow(name)), {})

    def mark_deleted(self, number: int) -> None:
        """From the next checkpoint on, a start deletes whatever files it has."""
        self._deleted[number] = None

    def mark_erased(self, number: int) -> None:
        self._deleted[number] = self.journal.listing()[1]

    async def add_imported(self, topics: list[StoredTopic], files: dict[str, int]) -> None:
        """Store topics that counted as deleted while they were built, together with the files they came from."""
        changes: Changes = {}
        for topic in topics:
            del self._deleted[topic.saved.number]
            changes |= topic.rows(pages=True)
            self._topics[topic.saved.number] = topic
        await self.note_import(files, changes)

    async def note_import(self, files: dict[str, int], changes: Changes) -> None:
        self.imported = files
        await self.save(changes, self.begin_checkpoint())

    def begin_checkpoint(self, *, last: bool = False) -> NodeRow:
        """Call it before the topics' rows are made. Every topic made and every file retired so far must be in those."""
        listed, first_open = self.journal.listing()
        oldest = min(listed, default=first_open)
        self._deleted = {number: last for number, last in self._deleted.items() if last is None or last >= oldest}
        self._generation += 1
        reserved = self._ids.propose(last=last)
        return NodeRow(reserved, self._next_topic, [], self.imported, self._generation, listed, first_open)

    async def save(self, changes: Changes, node: NodeRow) -> None:
        """One checkpoint. If it raises OSError, its changes go out with the next."""
        changes = changes | {rows.NODE_KEY: attrs.evolve(node, deleted_topics=sorted(self._deleted))}
        try:
            await self.disk.run(partial(self._saver.save, changes, node.generation))
        except (OSError, sqlite3.Error) as error:
            raise OSError(errno.EIO, self.health.report("write a checkpoint", error)) from None
        self._ids.confirm(node.reserved_ids)

    async def _start_writing(self, found: Recovered, changes: Changes) -> None:
        """Its checkpoint is what turns a folder of format 1 into one of format 2."""
        disk = self.disk
        # A file that survived a crash may not be in the folder on disk yet, while the one it replaces is.
        await disk.run(disk.sync_folder)
        await disk.run(self._saver.prepare)
        for topic in found.replaced:
            changes |= dict.fromkeys(codec.rows_of(topic, pages=True))
        for stored in self._topics.values():
            changes |= stored.rows(pages=False)
        await disk.run(partial(disk.remove_all, found.leftovers))
        await self.save(changes, self.begin_checkpoint())
        await disk.run(disk.sync_folder)
        self.nursery.start_soon(self.health.watch)

    def _replay(self, found: Recovered) -> Changes:
        """Fill the logs' tails. Returns the pages that this changes.

        What no checkpoint knew of joins its topic's backlog, unless it was loaded into certain channels.
        """
        changes: Changes = {}
        for number, each in self._topics.items():
            for lane, row in enumerate(each.saved.row.logs):
                changes |= recovered_keys.recover(each.saved, row, found.replay.batches.get((number, lane), []))
        holes = Counter[int | None]()
        for (number, lane), batches in found.replay.batches.items():
            if topic := self._topics.get(number):
                log, row, backlog = topic.logs[lane], topic.saved.row.logs[lane], topic.saved.row.backlog[lane]
                for batch in batches:
                    if batch.first >= (row.stored or 0):
                        holes[number] += max(batch.first - log.end, 0)
                        log.append_loaded(batch)
                if log.end > row.end:
                    placed = [batch for batch in batches if batch.placements and batch.first >= row.end]
                    for span in spans.subtract([(row.end, log.end)], [(batch.first, batch.end) for batch in placed]):
                        spans.extend(backlog.spans, *span)
                    backlog.bytes += log.bytes - row.bytes - sum(sum(batch.sizes) for batch in placed)
                    changes |= loaded.recover(topic.saved, placed)
        for file, keys, count in found.replay.files:
            logs = (self._topics[number].logs[lane] for number, lane in keys if number in self._topics)
            self.journal.adopt(file, {log: log.cut() for log in logs}, count)
        found.replay.batches.clear()
        # A loss that later messages follow has its place in the backlog, and is counted as damage when it is reached.
        self.torn -= holes + Counter({None: (holes - self.torn).total()})
        return changes

    async def _report_unreadable(self, found: Recovered) -> None:
        for pattern in found.replay.missing:
            logger.error("the journal file %s is missing, and with it any unfinished messages that it held", pattern)
        for part in found.replay.unreadable:
            kept = await self.disk.run(partial(part.file.keep_aside, self.disk, part.start, part.end))
            where = f"The bytes are kept in {kept}" if kept else f"{part.file.name} is cut short or blank"
            self.torn += part.lost
            for number, count in part.lost.items():
                topic = found.topics.get(number or 0)
                logger.error(
                    "%s: %d of its last messages cannot be read. If the crash interrupted their write, they never "
                    "had an OK; if not, they were damaged since. %s",
                    f"topic {topic.row.name}" if topic else "the journal",
                    count,
                    where,
                )
            if not part.lost:
                logger.error("%s is damaged from byte %d to %d. %s", part.file.name, part.start, part.end, where)


@asynccontextmanager
async def open_store(disk: Disk, options: Options, *, writing: bool = True) -> AsyncIterator[Store]:
    """Recover the folder. Its background tasks outlive a cancellation, so that the caller can still save."""
    try:
        found = await disk.run(partial(recover, disk))
    except OSError as error:
        raise StartupError(f"cannot read the data folder: {error}") from None
    database = found.database
    try:
        async with trio.open_nursery() as outer:
            with trio.CancelScope(shield=True):  # a cancelled `start` would wait for that task, which nothing ends
                nursery = await outer.start(_shielded_nursery)
            try:
                store = Store(disk, found, options, nursery)
                await store._report_unreadable(found)
                pages = store._replay(found)
                try:
                    if writing:
                        await store._start_writing(found, pages)
                except (OSError, sqlite3.Error) as error:
                    raise StartupError(f"cannot write to the data folder: {error}") from None
                del found, pages  # with every row that was loaded
                yield store
            finally:
                nursery.cancel_scope.cancel()
    finally:
        with trio.CancelScope(shield=True):
            await disk.run(database.close)


async def _shielded_nursery(task_status: trio.TaskStatus[trio.Nursery]) -> None:
    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.shield = True
        task_status.started(nursery)
        await trio.sleep_forever()
