"""A new state database, from the rows that can be saved and from the logs. All of it blocks."""

import sqlite3
import time
from contextlib import closing, suppress

import attrs

from trio_nsqd.options import StartupError
from trio_nsqd.storage import database, rows
from trio_nsqd.storage.check import Check
from trio_nsqd.storage.database import Database
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.ids import after_repair, first_sequence
from trio_nsqd.storage.recovery import is_outdated
from trio_nsqd.storage.rows import ChannelRow, LogRow, NodeRow, Page, Reserved, SavedTopic, SpansRow, TopicRow
from trio_nsqd.storage.run import LANES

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
    used = max((contents.last_sequence for contents in check.contents.values()), default=0)
    outdated = is_outdated(node, check.segments, used)
    reserved = after_repair(max(node.reserved_ids if node else 0, used) or first_sequence())
    next_topic = max([0, *topics, *deleted, node.next_topic if node else 0]) + 1
    changes: rows.Changes = {rows.NODE_KEY: NodeRow(reserved, next_topic, deleted, node.imported if node else None)}
    repaired = Repaired([], [])
    for topic in sorted(topics.values(), key=lambda topic: topic.row.name):
        found = sum(1 + len(channel.pages) for channel in topic.channels.values())
        whole = topic.row.children == found and not outdated
        (repaired.whole if whole else repaired.restarted).append(topic.row.name)
        changes |= _as_it_was(topic) if whole else _restarted(topic, check)
    _replace_database(check.disk, changes)
    return repaired


def _salvage(check: Check) -> tuple[NodeRow | None, dict[int, SavedTopic]]:
    salvaged = {}
    if database.NAME in check.disk.sizes():
        with suppress(sqlite3.Error), closing(Database(check.disk)) as damaged:
            salvaged = damaged.salvage()
    node, topics, _ = rows.decode_all(salvaged)
    names = {topic.row.name for topic in topics.values()}
    # Files still say that a topic existed, and with a new row it has its channels back.
    for number in sorted({number for number, _ in check.contents} - {*topics, *(node.deleted_topics if node else ())}):
        name = f"recovered-{number}" if check.name(number) in names else check.name(number)
        names.add(name)
        salvaged[rows.key(number)] = rows.encode(TopicRow(name, [LogRow(lane, lane) for lane in LANES]))
    node, topics, orphans = rows.decode_all(salvaged)
    # A page that has lost its channel's row still says that the channel existed.
    for parts in (key.split("/") for key in orphans):
        if parent := topics.get(int(parts[0])):
            parent.channels.setdefault(parts[1], rows.SavedChannel())
            parent.row.children = None
    return node, topics


def _as_it_was(topic: SavedTopic) -> rows.Changes:
    changes: rows.Changes = {rows.key(topic.number): attrs.evolve(topic.row, paused=True)}
    for name, channel in topic.channels.items():
        changes[rows.key(topic.number, name)] = channel.row
        for number, page in channel.pages.items():
            changes[rows.key(topic.number, name, number)] = Page(rows.decode_page(page))
    return changes


def _restarted(topic: SavedTopic, check: Check) -> rows.Changes:
    """What the lost rows held cannot be known, so no position is trusted."""
    row = TopicRow(topic.row.name, [], [], paused=True, settings=topic.row.settings)
    for lane, old in enumerate(topic.row.logs):
        contents, segments = check.contents[topic.number, lane], check.segments[topic.number, lane]
        end = max([old.end, *(end for _, end in contents.spans), *(segment.first for segment in segments)])
        serial = max([old.serial, *(segment.serial + 1 for segment in segments)])
        start = contents.spans[0][0] if contents.spans else end
        size = max(old.bytes, contents.bytes_after)
        row.logs.append(attrs.evolve(old, start=start, end=end, bytes=size, serial=serial))
        row.backlog.append(SpansRow(contents.spans, contents.bytes))
        # So that a seek does not take what was deleted long ago for damage.
        row.reserved += contents.holes
        if contents.spans and contents.spans[-1][1] < end:
            row.reserved.append(Reserved(contents.spans[-1][1], end, size - contents.bytes_after))
    changes: rows.Changes = {rows.key(topic.number): row}
    for name, channel in topic.channels.items():
        changes[rows.key(topic.number, name)] = ChannelRow(paused=channel.row.paused, settings=channel.row.settings)
    return changes


def _replace_database(disk: Disk, changes: rows.Changes) -> None:
    stamp = time.strftime("%Y%m%dT%H%M%S")
    for name in disk.sizes():
        if name.startswith(_NEW_DATABASE):
            disk.remove(name)
    try:
        with closing(Database(disk, _NEW_DATABASE)) as new:
            new.prepare()
            new.write(database.encode(changes))
    except sqlite3.Error as error:
        raise StartupError(f"cannot write a new state database: {error}") from None
    for name in (database.NAME, f"{database.NAME}-journal"):
        if name in disk.sizes():
            disk.rename(name, f"{name}.{stamp}.damaged")
    disk.sync_folder()
    disk.rename(_NEW_DATABASE, database.NAME)
    disk.sync_folder()
