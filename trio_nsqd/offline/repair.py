"""A new state database, from the rows that can be saved and from the logs. All of it blocks."""

import sqlite3
import time
from contextlib import closing

import attrs

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log.ids import after_repair, first_sequence
from trio_nsqd.model import keys, rows
from trio_nsqd.model.cancelled import Cancelled
from trio_nsqd.model.lanes import LANE_LENGTH, STARTS
from trio_nsqd.model.rows import ChannelRow, NodeRow, Reserved, SavedChannel, SavedTopic, SpansRow, TopicRow
from trio_nsqd.offline.check import Check
from trio_nsqd.options import StartupError
from trio_nsqd.state import codec, database
from trio_nsqd.state.database import Database

_NEW_DATABASE = database.NAME + ".new"


@attrs.frozen
class Repaired:
    """Topics by name. All are paused."""

    whole: list[str]  # no row of theirs was lost, so their channels carry on where they were
    restarted: list[str]  # all that their logs hold is their backlog, for the channels that exist when unpaused


def repair(check: Check) -> Repaired:
    """`check` must have verified the folder."""
    node, topics = _salvage(check)
    deleted = node.deleted_topics if node else []
    outdated = node is not None and check.inventory.is_newer_than(node, check.used_ids)
    new_node = NodeRow(
        reserved_ids=after_repair(max(node.reserved_ids if node else 0, check.used_ids) or first_sequence()),
        next_topic=max([0, *topics, *deleted, node.next_topic if node else 0]) + 1,
        deleted_topics=deleted,
        imported=node.imported if node else None,
        generation=check.inventory.stamp.generation,
    )
    if latest := check.latest_node:  # else every journal file counts
        new_node = attrs.evolve(new_node, journal=latest.journal, open_journal=latest.open_journal)
    changes: rows.Changes = {rows.NODE_KEY: new_node}
    repaired = Repaired([], [])
    for topic in sorted(topics.values(), key=lambda topic: topic.row.name):
        found = len(topic.kept) + sum(1 + len(channel.pages) for channel in topic.channels.values())
        found += len(topic.keys) + len(topic.cancelled)
        whole = topic.row.children == found and not outdated
        (repaired.whole if whole else repaired.restarted).append(topic.row.name)
        topic.row.paused = True
        changes |= codec.rows_of(topic if whole else _restarted(topic, check), pages=True)
    _replace_database(check.disk, changes)
    return repaired


def _salvage(check: Check) -> tuple[NodeRow | None, dict[int, SavedTopic]]:
    state = codec.decode(salvaged := dict(check.salvaged))
    known = {*state.topics, *(state.node.deleted_topics if state.node else ())}
    # Files still say that a topic existed, and with a new row it has its channels back.
    for number in sorted({number for number, _ in check.contents} - known):
        salvaged[rows.key(number)] = codec.encode_row(TopicRow(check.name(number)))
    state = codec.decode(salvaged)
    names = set()
    for number, topic in sorted(state.topics.items(), reverse=True):  # of two with one name, the earlier was deleted
        if topic.row.name in names:
            topic.row.name = f"recovered-{number}"
        names.add(topic.row.name)
    # A page that has lost its channel's row still says that the channel existed.
    for parts in (key.split("/") for key in state.orphans):
        if parent := state.topics.get(int(parts[0])):
            parent.channels.setdefault(parts[1], SavedChannel())
            parent.row.children = None
    return state.node, state.topics


def _restarted(topic: SavedTopic, check: Check) -> SavedTopic:
    """What the lost rows held cannot be known, so no position is trusted."""
    row = TopicRow(topic.row.name, [], [], paused=True, settings=topic.row.settings)
    cancelled, pages = Cancelled(topic.cancelled), dict(topic.keys)
    for lane, old in enumerate(topic.row.logs):
        contents = check.contents[topic.number, lane]
        stored = max(STARTS[lane], contents.stored)
        end, size = max(old.end, stored, contents.end), max(old.bytes, contents.bytes_after)
        start = contents.spans[0][0] if contents.spans else end
        row.logs.append(attrs.evolve(old, start=start, end=end, bytes=size, stored=stored))
        gone = sum(part.bytes for span in contents.spans for part in cancelled.between(*span))
        row.backlog.append(SpansRow(cancelled.subtracted(contents.spans), contents.bytes - gone))
        pages |= keys.without(pages, end, STARTS[lane] + LANE_LENGTH)
        # So that a seek does not take what was deleted long ago for damage.
        row.reserved += contents.holes
        if contents.spans and contents.end < end:
            row.reserved.append(Reserved(contents.end, end, size - contents.bytes_after))
    old_rows = {name: channel.row for name, channel in topic.channels.items()}
    channels = {
        name: SavedChannel(ChannelRow(paused=was.paused, settings=was.settings)) for name, was in old_rows.items()
    }
    # Positions past a log's end will be used again, by messages that no old key or cancel may touch.
    cancelled.keep_only((first, log.end) for first, log in zip(STARTS, row.logs, strict=True))
    kept = [{n: page for n, page in some.items() if page} for some in (pages, cancelled.take_changes())]
    return SavedTopic(topic.number, row, channels, keys=kept[0], cancelled=kept[1])


def _replace_database(disk: Disk, changes: rows.Changes) -> None:
    stamp = time.strftime("%Y%m%dT%H%M%S")
    for name in disk.sizes():
        if name.startswith(_NEW_DATABASE):
            disk.remove(name)
    try:
        with closing(Database(disk, _NEW_DATABASE)) as new:
            new.prepare()
            new.write(dict(codec.encode(changes)))
    except sqlite3.Error as error:
        raise StartupError(f"cannot write a new state database: {error}") from None
    for name in (database.NAME, f"{database.NAME}-journal"):
        if name in disk.sizes():
            disk.rename(name, f"{name}.{stamp}.damaged")
    disk.sync_folder()
    disk.rename(_NEW_DATABASE, database.NAME)
    disk.sync_folder()
