"""Verifying a data folder that no daemon is using. All of it blocks."""

from collections import defaultdict
from collections.abc import Callable

import attrs

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log import format1
from trio_nsqd.log.ids import SEQUENCE
from trio_nsqd.log.inventory import Inventory
from trio_nsqd.log.records import HEADER_SIZE, LONGEST_WINDOW
from trio_nsqd.log.recovery import LogKey, Recovered, Replay, read_journal, recover
from trio_nsqd.log.segment import Segment
from trio_nsqd.model import spans
from trio_nsqd.model.entries import position_of
from trio_nsqd.model.lanes import END, STARTS
from trio_nsqd.model.rows import Reserved, SavedTopic
from trio_nsqd.model.spans import Span
from trio_nsqd.protocol import names
from trio_nsqd.state.database import UnusableState, refuse_newer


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

    def verify(self, progress: Callable[[int], None]) -> None:
        """Read every record, and compare what is there with what the state says is unfinished."""
        found = self._recover()
        topics = found.topics if found else {}
        for (number, lane), segments in self.inventory.segments.items():
            stored = topics[number].row.logs[lane].stored if number in topics else None
            limits = [*(segment.first for segment in segments[1:]), END]
            for segment, limit in zip(segments, limits, strict=True):
                self._read(segment, limit if stored is None else min(limit, stored), (number, lane), progress)
        self._add_journal(found.replay if found else read_journal(self.disk, self.inventory.journal, None))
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

    def _read(self, segment: Segment, limit: int, key: LogKey, progress: Callable[[int], None]) -> None:
        """Records from position `limit` on are those of a write that failed, or that no checkpoint stored."""
        contents, at, reported = self.contents[key], HEADER_SIZE, 0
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
                if batch.first >= contents.end:
                    contents.name = batch.name
                    contents.add(batch.first, len(batch.sizes), batch.bytes_before, sum(batch.sizes))
                    self.messages += len(batch.sizes)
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
