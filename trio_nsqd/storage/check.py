"""Verifying a data folder that no daemon is using. All of it blocks."""

from collections import defaultdict
from collections.abc import Callable

import attrs

from trio_nsqd.protocol import names
from trio_nsqd.storage import database, entries
from trio_nsqd.storage.database import refuse_newer
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.ids import SEQUENCE
from trio_nsqd.storage.record import body_bytes
from trio_nsqd.storage.recovery import Segments, list_segments, recover
from trio_nsqd.storage.rows import Reserved, SavedTopic
from trio_nsqd.storage.run import LANES
from trio_nsqd.storage.segment import HEADER_SIZE, Segment

_WINDOW = 1 << 20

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
        self.disk = disk
        self.segments: Segments = list_segments(disk.sizes())[0]
        self.contents: defaultdict[tuple[int, int], Contents] = defaultdict(Contents)

    @property
    def total_bytes(self) -> int:
        return sum(segment.size for log in self.segments.values() for segment in log)

    def verify(self, progress: Callable[[int], None]) -> None:
        """Read every record, and compare what is there with what the state says is unfinished."""
        for key, segments in self.segments.items():
            for segment, following in zip(segments, [*segments[1:], None], strict=True):
                self._read(segment, following.first if following else None, self.contents[key], progress)
        try:
            found = recover(self.disk)
        except database.UnusableState as error:
            self.problems.append(error.problem)
            self.needs_repair = True
            return
        found.database.close()
        known = {*found.topics, *(found.node.deleted_topics if found.node else ())}
        for number in sorted({number for number, _ in self.contents} - known):
            self.problems.append(f"the files of topic {self.name(number)} are not in the state database")
            self.needs_repair = True
        for topic in found.topics.values():
            self._compare(topic)

    def _read(self, segment: Segment, limit: int | None, contents: Contents, progress: Callable[[int], None]) -> None:
        if header := segment.read_header(self.disk):
            refuse_newer(header[0], segment.name)
            contents.name = header[1] if names.is_valid(header[1]) else contents.name
        at, reported = HEADER_SIZE, 0
        for start, end, count, first, first_id, before, _ in segment.records(self.disk, at, segment.size, _WINDOW):
            if start > at:
                self.problems.append(f"{segment.name} is damaged from byte {at} to {start}")
            at = end
            contents.last_sequence = max(contents.last_sequence, (first_id & SEQUENCE) + count)
            if limit is None or first < limit:
                contents.add(first, count, before, body_bytes(first, count, end - start))
                self.messages += count
            if end - reported > _WINDOW:
                progress(end - reported)
                reported = end
        if segment.bytes_after(self.disk, at):
            self.notes.append(f"{segment.name} ends in part of a record, from byte {at}, as it would after a crash")
        progress(segment.size - reported)

    def name(self, number: int) -> str:
        found = (self.contents[number, lane].name for lane in range(len(LANES)))
        return next(filter(None, found), f"recovered-{number}")

    def _compare(self, topic: SavedTopic) -> None:
        needs = {f"topic {topic.row.name}": [span for lane in topic.row.backlog for span in lane.spans]}
        for name, channel in topic.channels.items():
            held = ((position, position + 1) for position in map(entries.position_of, channel.entries()))
            backlog = (span for lane in channel.row.backlog for span in lane.spans)
            needs[f"channel {topic.row.name}:{name}"] = [*held, *backlog]
        present = [s for lane in range(len(LANES)) for s in self.contents[topic.number, lane].spans]
        for label, spans in needs.items():
            if missing := _uncovered(sorted(spans), present):
                self.problems.append(f"{label} has lost {missing} unfinished messages; the daemon will skip them")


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
