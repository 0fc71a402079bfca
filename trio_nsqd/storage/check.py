"""Verifying a data folder that no daemon is using, and rebuilding its state database. All of it blocks."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress

import attrs

from trio_nsqd.options import StartupError
from trio_nsqd.protocol import names
from trio_nsqd.storage import database, entries, rows
from trio_nsqd.storage.database import Database, refuse_newer
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.ids import SEQUENCE, first_sequence
from trio_nsqd.storage.recovery import Segments, list_segments, recover
from trio_nsqd.storage.rows import LogRow, NodeRow, Reserved, SavedTopic, SpansRow, TopicRow
from trio_nsqd.storage.run import LANES
from trio_nsqd.storage.segment import Segment, blank_until

_WINDOW = 1 << 20
_NEW_DATABASE = database.NAME + ".new"

Span = tuple[int, int]


@attrs.define
class Contents:
    """What a log's files really hold."""

    name: str = ""
    spans: list[Span] = attrs.Factory(list)
    holes: list[Reserved] = attrs.Factory(list)  # between those
    bytes: int = 0  # of the bodies that are there
    bytes_after: int = 0  # of all that the log ever held
    last_sequence: int = 0

    def add(self, first: int, count: int, bytes_before: int, size: int) -> None:
        start = first
        if self.spans and self.spans[-1][1] == first:
            start = self.spans.pop()[0]
        elif self.spans:
            self.holes.append(Reserved(self.spans[-1][1], first, bytes_before - self.bytes_after))
        self.spans.append((start, first + count))
        self.bytes += size
        self.bytes_after = bytes_before + size


class Check:
    def __init__(self, disk: Disk) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.messages = 0
        self.needs_repair = False
        self._disk = disk
        self._segments: Segments = list_segments(disk.sizes())[0]
        self._contents: defaultdict[tuple[int, int], Contents] = defaultdict(Contents)

    @property
    def total_bytes(self) -> int:
        return sum(segment.size for log in self._segments.values() for segment in log)

    def verify(self, progress: Callable[[int], None]) -> None:
        """Read every record, and compare what is there with what the state says is unfinished."""
        for key, segments in self._segments.items():
            for segment, following in zip(segments, [*segments[1:], None], strict=True):
                self._read(segment, following.first if following else None, self._contents[key], progress)
        try:
            found = recover(self._disk)
        except database.UnusableState as error:
            self.problems.append(error.problem)
            self.needs_repair = True
            return
        found.database.close()
        known = {*found.topics, *(found.node.deleted_topics if found.node else ())}
        for number in sorted({number for number, _ in self._contents} - known):
            self.problems.append(f"the files of topic {self._name(number)} are not in the state database")
            self.needs_repair = True
        for topic in found.topics.values():
            self._compare(topic)

    def _read(self, segment: Segment, limit: int | None, contents: Contents, progress: Callable[[int], None]) -> None:
        if header := segment.read_header(self._disk):
            refuse_newer(header[0], segment.name)
            contents.name = header[1] if names.is_valid(header[1]) else contents.name
        at, reported = len(Segment.header("")), 0
        for start, end, count, first, first_id, before, _ in segment.records(self._disk, at, segment.size, _WINDOW):
            if start > at:
                self.problems.append(f"{segment.name} is damaged from byte {at} to {start}")
            at = end
            contents.last_sequence = max(contents.last_sequence, (first_id & SEQUENCE) + count)
            if limit is None or first < limit:
                contents.add(first, count, before, segment.body_bytes(first, count, end - start))
                self.messages += count
            if end - reported > _WINDOW:
                progress(end - reported)
                reported = end
        if self._disk.read(segment.name, at, blank_until(at) - at).strip(b"\0"):
            self.notes.append(f"{segment.name} ends in part of a record, from byte {at}, as it would after a crash")
        progress(segment.size - reported)

    def _name(self, number: int) -> str:
        found = (self._contents[number, lane].name for lane in range(len(LANES)))
        return next(filter(None, found), f"recovered-{number}")

    def _compare(self, topic: SavedTopic) -> None:
        needs = {f"topic {topic.row.name}": [span for lane in topic.row.backlog for span in lane.spans]}
        for name, channel in topic.channels.items():
            held = ((position, position + 1) for position in map(entries.position_of, channel.entries()))
            backlog = (span for lane in channel.row.backlog for span in lane.spans)
            needs[f"channel {topic.row.name}:{name}"] = [*held, *backlog]
        present = [s for lane in range(len(LANES)) for s in self._contents[topic.number, lane].spans]
        for label, spans in needs.items():
            if missing := _uncovered(sorted(spans), present):
                self.problems.append(f"{label} has lost {missing} unfinished messages; the daemon will skip them")

    def repair(self) -> list[str]:
        """Write a new state database from the rows that can be saved and from the logs. Returns the topics.

        Which rows were lost cannot be known, so every channel starts over: each topic is paused, with all
        that its logs hold as its own backlog, for whichever channels exist when it is unpaused.
        """
        disk, salvaged = self._disk, {}
        if database.NAME in disk.sizes():
            with suppress(sqlite3.Error), closing(Database(disk)) as damaged:
                salvaged = damaged.salvage()
        node, topics, orphans = rows.decode_all(salvaged)
        deleted = node.deleted_topics if node else []
        for number in sorted({number for number, _ in self._contents} - {*topics, *deleted}):
            name = self._name(number)
            if any(topic.row.name == name for topic in topics.values()):
                name = f"recovered-{number}"
            topics[number] = SavedTopic(number, TopicRow(name, [LogRow(lane, lane) for lane in LANES]))
        # A row that has lost its parent still says that the channel existed.
        for parts in (key.split("/") for key in orphans):
            if parent := topics.get(int(parts[0])):
                parent.channels.setdefault(parts[1], rows.SavedChannel())

        sequences = [contents.last_sequence for contents in self._contents.values()]
        reserved = max(first_sequence(time.time_ns()), node.reserved_ids if node else 0, *sequences) + (1 << 32)
        next_topic = max([0, *topics, *deleted, node.next_topic if node else 0]) + 1
        changes: rows.Changes = {rows.NODE_KEY: NodeRow(reserved, next_topic, deleted, node.imported if node else None)}
        for topic in topics.values():
            changes[rows.key(topic.number)] = self._restarted(topic)
            for name, channel in topic.channels.items():
                changes[rows.key(topic.number, name)] = rows.ChannelRow(
                    paused=channel.row.paused, settings=channel.row.settings
                )
        self._replace_database(changes)
        return sorted(topic.row.name for topic in topics.values())

    def _restarted(self, topic: SavedTopic) -> TopicRow:
        row = TopicRow(topic.row.name, [], [], paused=True, settings=topic.row.settings)
        for lane, old in enumerate(topic.row.logs):
            contents, segments = self._contents[topic.number, lane], self._segments[topic.number, lane]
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
        return row

    def _replace_database(self, changes: rows.Changes) -> None:
        disk, stamp = self._disk, time.strftime("%Y%m%dT%H%M%S")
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


def _uncovered(wanted: list[Span], present: list[Span]) -> int:
    """How many wanted positions are not present. Both lists are in order."""
    missing = index = 0
    for start, end in wanted:
        while start < end:
            while index < len(present) and present[index][1] <= start:
                index += 1
            have_from, have_to = present[index] if index < len(present) else (end, end)
            missing += max(min(have_from, end) - start, 0)
            start = max(have_to, start + 1) if have_from < end else end
    return missing
