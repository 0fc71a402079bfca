"""One file of one log."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Self

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log import block
from trio_nsqd.log.block import BLOCK_SIZE, Block
from trio_nsqd.log.records import HEADER_SIZE, RecordFile, new_salt
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.protocol.frames import Bytes

_NAME = re.compile(r"([0-9]+)-([0-9a-f]{16})-([0-9]+)-([0-9a-f]{16})\.log")

_WINDOW = BLOCK_SIZE + BLOCK_SIZE // 4  # holds a usual block with its tables
_MARKS_APART = 8 << 10  # bytes, at least
_MOST_MARKS = 8192
_OFFSET_BITS = 40
_OFFSET = (1 << _OFFSET_BITS) - 1


class Segment(RecordFile):
    """There is no index on disk. A position is found by bisecting the file, and marks remember what was seen."""

    def __init__(self, topic: int, first: int, serial: int, salt: int = 0, size: int = HEADER_SIZE) -> None:
        salt = salt or new_salt()
        super().__init__(f"{topic}-{first:016x}-{serial}-{salt:016x}.log", salt, size)
        self.topic, self.first = topic, first
        self.serial = serial  # rises with each file of a log; of two with one `first`, the later counts
        self.end = first  # any records from this position on do not count
        self.forget_marks()

    @classmethod
    def from_file(cls, name: str, size: int) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        return cls(int(match[1]), int(match[2], 16), int(match[3]), int(match[4], 16), size)

    def encode(self, runs: Sequence[Run]) -> tuple[list[Bytes], list[int]]:
        """The chunks that append `runs`, a block each, and the offset at which each block ends."""
        chunks: list[Bytes] = []
        offset, stops = self.size, []
        for run in runs:
            head = self.head(offset, block.fields_of(run), run.data)
            chunks += head, run.data
            stops.append(offset := offset + len(head) + len(run.data))
        return chunks, stops

    def grow(self, runs: Sequence[Run], stops: list[int]) -> None:
        """Let readers see what was appended."""
        for run, stop in zip(runs, stops, strict=True):
            self._mark(run.end, stop)
            self.size = stop

    def reach(self, end: int) -> None:
        """Answer for the positions up to `end`, whether or not any message among them was worth storing."""
        self.end = end

    def forget_marks(self) -> None:
        # Each is a position and the offset from which the blocks at or past it lie, packed, in order.
        self._marks = [self.first << _OFFSET_BITS | HEADER_SIZE]

    def _mark(self, position: int, offset: int) -> None:
        # Reading threads share the list: any mark they pick from it is true, so they need no lock.
        marks, mark = self._marks, position << _OFFSET_BITS | offset
        index = bisect_left(marks, mark + 1)
        if offset - (marks[index - 1] & _OFFSET) >= _MARKS_APART:
            marks.insert(index, mark)
            if len(marks) > _MOST_MARKS:
                self._marks = marks[::2]

    def blocks(self, disk: Disk, offset: int, stop: int, window: int, wait: bool = True) -> Iterator[Block]:
        return map(block.parse, self.records(disk, offset, stop, window, wait))

    def _approach(self, disk: Disk, position: int, wait: bool) -> tuple[int, int]:
        """Offsets, a block or two apart at most, between which the block that holds `position` starts."""
        marks = self._marks
        index = bisect_left(marks, position + 1 << _OFFSET_BITS)
        first, low = divmod(marks[index - 1], 1 << _OFFSET_BITS)
        high = marks[index] & _OFFSET if index < len(marks) else self.size
        while first < position and high - low > 2 * _WINDOW:
            middle = (low + high) // 2
            if found := next(self.blocks(disk, middle, high, _WINDOW, wait), None):
                self._mark(found.first, found.start)
                self._mark(found.end, found.stop)
            if not found or found.first > position:
                high = middle
            elif position < found.end:
                return found.start, found.stop
            else:
                first, low = found.end, found.stop
        return low, high

    def read(self, disk: Disk, position: int, ahead: int, wait: bool = True) -> Run | Gap:
        """The block that holds `position`, joined with those after it up to about `ahead` bytes."""
        try:
            low, high = self._approach(disk, position, wait)
            resume, resume_position = self.size, self.end
            window = max(ahead, high - low if _MARKS_APART <= high - low <= 2 * _WINDOW else _WINDOW)
            blocks = self.blocks(disk, low, self.size, window, wait)
            for found in blocks:
                if found.first > position:
                    resume, resume_position = found.start, min(found.first, resume_position)
                    break
                self._mark(found.end, found.stop)
                if position < found.end:
                    return block.join(self._with_sequels(found, blocks, low + window) if ahead else [found])
                low = found.stop
        except FileNotFoundError:
            return Gap(position, self.end, f"{self.name} is missing")
        if not wait:
            raise BlockingIOError
        if kept := self.keep_aside(disk, low, resume):
            cause = f"is damaged from byte {low} to {resume}; those bytes are kept in {kept}"
        else:
            cause = f"is cut short or blank from byte {low}, or the file after it is missing"
        return Gap(position, resume_position, f"{self.name} {cause}")

    def _with_sequels(self, last: Block, blocks: Iterator[Block], stop: int) -> list[Block]:
        """`last`, and the blocks that carry on its positions and IDs, while another of the same size ends by `stop`."""
        taken = [last]
        while 2 * last.stop - last.start <= stop and last.end < self.end and (found := next(blocks, None)):
            if found.first != last.end or found.first_id != last.first_id + last.count:
                break
            taken.append(last := found)
            self._mark(last.end, last.stop)
        # However near the mark before it, since the next read starts here.
        if (mark := last.end << _OFFSET_BITS | last.stop) > self._marks[-1]:
            self._marks.append(mark)
        return taken
