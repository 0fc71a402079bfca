"""Verifying a data folder that no daemon is using. All of it blocks."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property

import attrs

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log import format1
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.ids import SEQUENCE
from trio_nsqd.log.inventory import Inventory
from trio_nsqd.log.records import HEADER_SIZE, LONGEST_WINDOW
from trio_nsqd.log.recovery import LogKey, Recovered, Replay, read_journal, recover
from trio_nsqd.log.segment import Segment
from trio_nsqd.model import spans
from trio_nsqd.model.entries import position_of
from trio_nsqd.model.lanes import END, STARTS
from trio_nsqd.model.rows import NodeRow, Reserved, SavedTopic
from trio_nsqd.model.spans import Span
from trio_nsqd.protocol import names
from trio_nsqd.state import codec, database
from trio_nsqd.state.database import Database, UnusableState, refuse_newer


@attrs.define
class Contents:
    """What the files really hold of one log."""

    name: str = ""
    spans: list[Span] = attrs.Factory(list)
    holes: list[Reserved] = attrs.Factory(list)  # between those
    bytes: int = 0  # of the bodies that are there
    bytes_after: int = 0  # of all that the log ever held
    stored: int = 0  # where the part in segments ends

    @property
    def end(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    def add(self, first: int, count: int, bytes_before: int, size: int) -> None:
        if self.spans and self.end < first:
            self.holes.append(Reserved(self.end, first, bytes_before - self.bytes_after))
        spans.extend(self.spans, first, first + count)
        self.bytes += size
        self.bytes_after = bytes_before + size


class Check:
    def __init__(self, disk: Disk) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.messages = self.used_ids = 0
        self.needs_repair = False
        self.disk = disk
        self.inventory = Inventory(disk)
        self.contents: defaultdict[LogKey, Contents] = defaultdict(Contents)

    @property
    def total_bytes(self) -> int:
        return sum(segment.size for log in self.inventory.segments.values() for segment in log)

    @cached_property
    def salvaged(self) -> dict[str, bytes]:
        """The intact rows of the database, whatever state it is in."""
        if database.NAME in self.inventory.sizes:
            with suppress(sqlite3.Error), closing(Database(self.disk)) as damaged:
                return damaged.salvage()
        return {}

    @cached_property
    def latest_node(self) -> NodeRow | None:
        """The node's row, if it is intact and from the last checkpoint. It says which journal files count."""
        node = codec.decode(self.salvaged).node
        return node if node and node.generation >= self.inventory.stamp.generation else None

    def verify(self, progress: Callable[[int], None]) -> None:
        """Read every record, and compare what is there with what the state says is unfinished."""
        found = self._recover()
        topics = found.topics if found else {}
        replay = found.replay if found else read_journal(self.disk, self.inventory.journal, self.latest_node)
        for (number, lane), segments in self.inventory.segments.items():
            stored = topics[number].row.logs[lane].stored if number in topics else None
            if stored is None:
                stored = self._journal_takes_over(segments, replay.batches.get((number, lane), []))
            limits = [*(segment.first for segment in segments[1:]), END]
            for segment, limit in zip(segments, limits, strict=True):
                self._read(segment, min(limit, stored), (number, lane), progress)
        self._add_journal(replay)
        if found:
            known = {*topics, *found.node.deleted_topics}
            for number in sorted({number for number, _ in self.inventory.segments} - known):
                self.problems.append(f"the files of topic {self.name(number)} are not in the state database")
                self.needs_repair = True
            for topic in topics.values():
                self._compare(topic)

    def _recover(self) -> Recovered | None:
        try:
            found = recover(self.disk)
        except UnusableState as error:
            self.problems.append(error.problem)
            self.needs_repair = True
            return None
        found.database.close()
        return found

    def _journal_takes_over(self, segments: list[Segment], batches: Sequence[Batch]) -> int:
        """Where no row says. Of what both hold, trust the journal: the crash may have interrupted a spill."""
        last = next(filter(None, (format1.last_block(self.disk, segment) for segment in reversed(segments))), None)
        if not batches or (last and last.end > batches[-1].end):  # they are from a file that was kept for reuse
            return END
        start = batches[-1].end
        for batch in reversed(batches):
            if batch.end != start:
                break
            start = batch.first
        return start

    def _read(self, segment: Segment, limit: int, key: LogKey, progress: Callable[[int], None]) -> None:
        """Records from position `limit` on are those of a write that failed, or that no checkpoint stored."""
        contents, at, reported = self.contents[key], HEADER_SIZE, 0
        if segment.first < limit:
            contents.stored = segment.first
        if header := segment.read_header(self.disk):
            refuse_newer(header[0], segment.name)
            contents.name = header[1] if names.is_valid(header[1]) else contents.name
        for block in segment.blocks(self.disk, at, segment.size, LONGEST_WINDOW):
            if block.start > at and max(contents.end, segment.first) < limit:
                self.problems.append(f"{segment.name} is damaged from byte {at} to {block.start}")
            at = block.stop
            self.used_ids = max(self.used_ids, (block.first_id & SEQUENCE) + block.count)
            if block.first < limit:
                contents.add(block.first, block.count, block.bytes_before, block.body_bytes)
                contents.stored = block.end
                self.messages += block.count
            if at - reported > LONGEST_WINDOW:
                progress(at - reported)
                reported = at
        if format1.bytes_after(self.disk, segment, at):
            self.notes.append(f"{segment.name} ends in part of a record, from byte {at}, as it would after a crash")
        progress(segment.size - reported)

    def _add_journal(self, replay: Replay) -> None:
        self.used_ids = max(self.used_ids, replay.used_ids)
        for key, batches in replay.batches.items():
            contents = self.contents[key]
            for batch in batches:
                if batch.first >= contents.stored:
                    contents.name = batch.name
                    contents.add(batch.first, len(batch.sizes), batch.bytes_before, sum(batch.sizes))
                    self.messages += len(batch.sizes)
        self.problems += [f"the journal file {pattern} is missing" for pattern in replay.missing]
        for part in replay.unreadable:
            if not part.lost:
                self.problems.append(f"{part.file.name} is damaged from byte {part.start} to {part.end}")
            elif not isinstance(part.file, Segment):  # which has its note already
                self.notes.append(f"{part.file.name} has part of a record at byte {part.start}, as after a crash")

    def name(self, number: int) -> str:
        found = (self.contents[number, lane].name for lane in range(len(STARTS)))
        return next(filter(None, found), f"recovered-{number}")

    def _compare(self, topic: SavedTopic) -> None:
        needs = {f"topic {topic.row.name}": [span for lane in topic.row.backlog for span in lane.spans]}
        for name, channel in topic.channels.items():
            backlog = (span for lane in channel.row.backlog for span in lane.spans)
            needs[f"channel {topic.row.name}:{name}"] = [
                *spans.of_positions(map(position_of, channel.entries())),
                *backlog,
            ]
        present = [span for lane in range(len(STARTS)) for span in self.contents[topic.number, lane].spans]
        for label, needed in needs.items():
            if missing := spans.count(spans.subtract(spans.merge(needed), present)):
                self.problems.append(f"{label} has lost {missing} unfinished messages; the daemon will skip them")
