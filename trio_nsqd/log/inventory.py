"""The files of a data folder, sorted out by their names."""

from collections import defaultdict

from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import BALLAST
from trio_nsqd.log.journal_file import JournalFile
from trio_nsqd.log.segment import Segment
from trio_nsqd.log.segments import UNFINISHED
from trio_nsqd.model.lanes import lane_of
from trio_nsqd.model.rows import NodeRow
from trio_nsqd.state.stamp import Stamp


class Inventory:
    """Making one blocks."""

    def __init__(self, disk: Disk) -> None:
        self.sizes = sizes = disk.sizes()
        self.stamp = Stamp(disk, sizes)
        self.leftovers = self.stamp.leftovers + [name for name in sizes if name.endswith(f".log{UNFINISHED}")]
        self.segments: defaultdict[tuple[int, int], list[Segment]] = defaultdict(list)  # by topic and lane, in order
        found = filter(None, (Segment.from_file(name, size) for name, size in sizes.items()))
        for segment in sorted(found, key=lambda segment: (segment.first, segment.serial)):
            log = self.segments[segment.topic, lane_of(segment.first)]
            if log and log[-1].first == segment.first:  # a later file replaced it
                self.leftovers.append(log.pop().name)
            log.append(segment)
        files = filter(None, (JournalFile.from_file(name, size) for name, size in sizes.items()))
        self.journal = sorted(files, key=lambda file: file.serial)

    @property
    def is_new(self) -> bool:
        """Whether nothing shows that the folder has had a database."""
        return not (self.segments or self.journal or self.stamp.generation or BALLAST in self.sizes)

    def is_newer_than(self, node: NodeRow, used_ids: int) -> bool:
        """Whether the files are from after that row's time. The sequence of IDs in them is below `used_ids`."""
        strangers = (number for number, _ in self.segments if number not in node.deleted_topics)
        later_topic = any(number >= node.next_topic for number in strangers)
        return later_topic or self.stamp.generation > node.generation or used_ids > node.reserved_ids
