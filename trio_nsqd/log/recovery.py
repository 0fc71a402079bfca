"""From the files in a data folder to the state they describe. Everything here blocks."""

import sqlite3
from collections import defaultdict

import attrs

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log import format1
from trio_nsqd.log.ids import SEQUENCE, first_sequence
from trio_nsqd.log.inventory import Inventory
from trio_nsqd.log.journal_file import JournalFile, Unreadable
from trio_nsqd.log.loaded import LoadedBatch
from trio_nsqd.log.records import HEADER_SIZE
from trio_nsqd.logger import logger
from trio_nsqd.model.lanes import lane_of
from trio_nsqd.model.rows import NodeRow, SavedTopic, TopicRow
from trio_nsqd.options import StartupError
from trio_nsqd.state import codec, database
from trio_nsqd.state.database import DamagedState, Database, UnusableState

# These say nothing against the file, so a repair must not replace it.
_NOT_DAMAGE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
)

LogKey = tuple[int, int]  # topic and lane


@attrs.define
class Replay:
    """What the journal holds."""

    batches: defaultdict[LogKey, list[LoadedBatch]] = attrs.Factory(lambda: defaultdict(list))  # in order
    files: list[tuple[JournalFile, set[LogKey], int]] = attrs.Factory(list)  # with its logs and its count of batches
    unreadable: list[Unreadable] = attrs.Factory(list)
    unused: list[str] = attrs.Factory(list)  # files that the state says do not count
    missing: list[str] = attrs.Factory(list)  # files that it says do, as patterns

    @property
    def used_ids(self) -> int:
        lasts = (batches[-1] for batches in self.batches.values() if batches)
        return max(((batch.first_id & SEQUENCE) + len(batch.sizes) for batch in lasts), default=0)


@attrs.define
class Recovered:
    database: Database
    inventory: Inventory
    node: NodeRow
    topics: dict[int, SavedTopic]
    replay: Replay
    replaced: list[SavedTopic]  # topics that were deleted, though no checkpoint said so
    leftovers: list[str]  # files that are of no more use


def read_journal(disk: Disk, files: list[JournalFile], node: NodeRow | None) -> Replay:
    """Without the `node` row, every file counts to its end."""
    absent = {*(node.journal if node else ())} - {file.serial for file in files}
    replay = Replay(missing=[f"{serial}-*.journal" for serial in sorted(absent)])
    for file in files:
        closed = node is not None and file.serial < node.open_journal
        known = node.journal.get(file.serial) if node else None
        if closed and known is None:
            replay.unused.append(file.name)
            continue
        if header := file.read_header(disk):
            database.refuse_newer(header[0], file.name)
        logs, count = set(), 0
        for found in file.replay(disk, known or HEADER_SIZE, closed=closed):
            if isinstance(found, Unreadable):
                replay.unreadable.append(found)
                continue
            count += len(found)
            for batch in found:
                earlier = replay.batches[key := (batch.topic, lane_of(batch.first))]
                while earlier and earlier[-1].end > batch.first:  # their commit failed, and these took their place
                    earlier.pop()
                earlier.append(batch)
                logs.add(key)
        replay.files.append((file, logs, count))
    return replay


def _load(disk: Disk, inventory: Inventory) -> tuple[Database, codec.State]:
    if not inventory.is_new and database.NAME not in inventory.sizes:
        raise UnusableState("is missing")
    opened = None
    try:
        opened = Database(disk)
        state = codec.decode(opened.read() if opened.version or not inventory.is_new else {})
        if state.orphans or (opened.version and not state.node):
            raise DamagedState("rows are missing")
    except (sqlite3.Error, DamagedState, UnicodeError) as error:
        if opened:
            opened.close()
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
            raise StartupError(f"cannot open the state database {database.NAME}: {error}") from None
        raise UnusableState(f"is damaged ({error})") from None
    return opened, state


def recover(disk: Disk) -> Recovered:
    """Changes no file. Raises StartupError rather than guess."""
    inventory = Inventory(disk)
    opened, state = _load(disk, inventory)
    try:
        node = state.node or NodeRow(first_sequence())
        replay = read_journal(disk, inventory.journal, node)
        used_ids = max(replay.used_ids, _upgrade(disk, state.topics, inventory, replay))
        if inventory.is_newer_than(node, used_ids):
            raise UnusableState("is damaged (it is older than the logs)")
        for file, _, _ in replay.files:
            disk.sync(file.name)  # what we serve must not vanish in a later power cut
    except BaseException:
        opened.close()
        raise
    replaced = _add_new_topics(state.topics, node, replay)
    deleted = [*node.deleted_topics, *(topic.number for topic in replaced)]
    next_topic = max([node.next_topic - 1, *state.topics, *deleted]) + 1
    node = attrs.evolve(node, next_topic=next_topic, deleted_topics=deleted)
    leftovers = inventory.leftovers + replay.unused + _take_unwanted_segments(inventory, state.topics, deleted)
    return Recovered(opened, inventory, node, state.topics, replay, replaced, leftovers)


def _upgrade(disk: Disk, topics: dict[int, SavedTopic], inventory: Inventory, replay: Replay) -> int:
    """Bring the rows of format 1 up to date. Returns how far their logs had used the sequence of IDs."""
    used_ids = 0
    for topic in topics.values():
        for lane, (row, backlog) in enumerate(zip(topic.row.logs, topic.row.backlog, strict=True)):
            if row.stored is None:
                torn, used = format1.upgrade(disk, row, inventory.segments.get((topic.number, lane), []), backlog)
                replay.unreadable += filter(None, [torn])
                used_ids = max(used_ids, used)
    return used_ids


def _add_new_topics(topics: dict[int, SavedTopic], node: NodeRow, replay: Replay) -> list[SavedTopic]:
    """Add those that only the journal knows of. Returns those whose names they took, which must have been deleted."""
    by_name, replaced = {topic.row.name: topic for topic in topics.values()}, []
    for (number, _), batches in sorted(replay.batches.items()):
        if number >= node.next_topic and number not in topics and number not in node.deleted_topics:
            if old := by_name.get(name := batches[0].name):
                replaced.append(topics.pop(old.number))
            by_name[name] = topics[number] = SavedTopic(number, TopicRow(name, awaiting_channels=True))
    return replaced


def _take_unwanted_segments(inventory: Inventory, topics: dict[int, SavedTopic], deleted: list[int]) -> list[str]:
    unwanted = []
    for (number, lane), segments in inventory.segments.items():
        if topic := topics.get(number):
            # A spill that no checkpoint stored: the journal still has it all.
            while segments and segments[-1].first >= (topic.row.logs[lane].stored or 0):
                unwanted.append(segments.pop().name)
        elif number in deleted:
            unwanted += [segment.name for segment in segments]
        else:
            logger.warning("%s belongs to no known topic; `trio-nsqd check --repair` adopts it", segments[0].name)
    return unwanted
