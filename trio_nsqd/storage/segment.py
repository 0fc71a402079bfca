"""One file of a log: a header, then checksummed records. docs/storage.md draws the format."""

import re
import secrets
import struct
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

import attrs
from xxhash import xxh3_64_intdigest

from trio_nsqd.protocol.frames import WORTH_A_VIEW, Bytes
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.record import HEAD, LONG, SEAL, Record, blank_until, head_for, join
from trio_nsqd.storage.run import Gap, Run, lane_of

FORMAT = 1
MAGIC = b"trio-nsqd log\n"

_HEADER = struct.Struct("<14sH64s")  # magic, format, topic's name
HEADER_SIZE = _HEADER.size
_NAME = re.compile(r"([0-9]+)-([0-9a-f]{16})-([0-9]+)-([0-9a-f]{16})\.log")

NEAR = 8 << 10  # stop bisecting a file this close to the goal
LONGEST_WINDOW = 1 << 20
_MOST_MARKS = 2048, 32768  # by lane: deferred messages are read in any order, and each costs memory anyway
_OFFSET_BITS = 40


@attrs.define(eq=False)
class Segment:
    """The salt is secret and seeds each checksum, so no message body can pose as a record. It is in the
    file's name, where damage to the file cannot reach it.

    There is no index on disk. Records can be recognised from any offset, so a position is found by
    bisecting the file, and `_marks` remembers what was seen on the way.
    """

    topic: int
    first: int
    serial: int  # rises with each file of a log; of two with one `first`, the later counts
    salt: int = attrs.Factory(lambda: secrets.randbits(64) | 1 << 63)
    size: int = HEADER_SIZE  # of the part that may be read
    allocated: int = attrs.field(init=False, default=0)  # where the file ends, if that is past `size`
    reusable: bool = attrs.field(init=False, default=False)  # we filled it, and no write or sync of it failed
    spare: bool = attrs.field(init=False, default=False)  # finished, and kept only for its file to be reused
    name: str = attrs.field(init=False)
    end: int = attrs.field(init=False)  # records from this position on, if any, were never acknowledged
    _marker: bytes = attrs.field(init=False)
    _marks: list[int] = attrs.field(init=False)  # position and offset of some records, packed, sorted

    def __attrs_post_init__(self) -> None:
        self.name = f"{self.topic}-{self.first:016x}-{self.serial}-{self.salt:016x}.log"
        self.end = self.first
        self._marker = self.salt.to_bytes(8)[:4]
        self.forget_marks()

    @property
    def length(self) -> int:
        return max(self.size, self.allocated)

    @classmethod
    def from_file(cls, name: str, size: int) -> Self | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        return cls(int(match[1]), int(match[2], 16), int(match[3]), int(match[4], 16), size)

    @staticmethod
    def header(topic_name: str) -> bytes:
        return _HEADER.pack(MAGIC, FORMAT, topic_name.encode())

    def read_header(self, disk: Disk) -> tuple[int, str] | None:
        """The format and the topic's name, unless the header is damaged."""
        magic, version, name = _HEADER.unpack(bytes(disk.read(self.name, 0, HEADER_SIZE)).ljust(HEADER_SIZE))
        return (version, name.rstrip(b"\0").decode("latin-1")) if magic == MAGIC else None

    def encode(self, runs: Sequence[Run]) -> tuple[list[Bytes], int]:
        """The chunks that append `runs`, a record each, and the segment's size after them."""
        chunks: list[Bytes] = []
        offset = self.size
        for run in runs:
            head = head_for(run, self._marker, self.salt ^ offset)
            chunks += head, run.data
            offset += len(head) + len(run.data)
        return chunks, offset

    def grow(self, end: int, size: int) -> None:
        """Let readers see what was appended."""
        if size - self._marks[-1] % (1 << _OFFSET_BITS) > 8 * NEAR:
            self._mark(end, size)
        self.end, self.size = end, size

    def forget_marks(self) -> None:
        self._marks = [self.first << _OFFSET_BITS | HEADER_SIZE]

    def _mark(self, position: int, offset: int) -> None:
        # Reading threads share the list: any mark they pick from it is true, so they need no lock.
        marks, mark = self._marks, position << _OFFSET_BITS | offset
        index = bisect_left(marks, mark)
        if marks[index : index + 1] != [mark]:
            insort(marks, mark)
            if len(marks) > _MOST_MARKS[lane_of(position)]:
                self._marks = marks[::2]

    def records(self, disk: Disk, offset: int, stop: int, window: int, wait: bool = True) -> Iterator[Record]:
        """Each intact record that starts from `offset` up to `stop`, passing over all else."""
        name, marker, salt, size = self.name, self._marker, self.salt, self.size
        head, seal, unpack = HEAD.size, SEAL.size, HEAD.unpack_from
        while offset < stop:
            data = bytes(disk.read(name, offset, min(window + head, size - offset), wait=wait))
            view, available = memoryview(data), len(data)
            last = min(available - head + 1, stop - offset)
            if last <= 0:
                return
            at = 0
            while at < last:
                found, checksum, length, count, first, first_id, before = unpack(view, at)
                start = offset + at
                if found == marker and head < length <= size - start:
                    if (end := at + length) <= available:
                        sealed = data[at + seal : end] if length < WORTH_A_VIEW else view[at + seal : end]
                    elif length > LONG and not wait:
                        raise BlockingIOError
                    else:
                        sealed = memoryview(disk.read(name, start + seal, length - seal, wait=wait))
                    if xxh3_64_intdigest(sealed, salt ^ start) == checksum:
                        yield start, offset + end, count, first, first_id, before, sealed
                        at = end
                        continue
                at = data.find(marker, at + 1)
                if at < 0:
                    at = last
                    if window >= LONGEST_WINDOW and not wait:
                        raise BlockingIOError
                    window = min(2 * window, LONGEST_WINDOW)
            offset += at

    def bytes_after(self, disk: Disk, end: int) -> bytes:
        """What follows a record that ends there, as far as must be blank if it is the last. Empty if that is so."""
        return bytes(disk.read(self.name, end, blank_until(end) - end)).rstrip(b"\0")

    def _approach(self, disk: Disk, position: int, wait: bool) -> tuple[int, int]:
        """Offsets between which the record holding `position` starts."""
        marks = self._marks
        index = bisect_left(marks, position + 1 << _OFFSET_BITS)
        first, low = divmod(marks[index - 1], 1 << _OFFSET_BITS)
        high = marks[index] % (1 << _OFFSET_BITS) if index < len(marks) else self.size
        # The first probe is of the nearest known record, which a reader of large ones usually wants.
        middle = low
        while first < position and high - low > NEAR:
            record = next(self.records(disk, middle, high, NEAR, wait), None)
            if record:
                start, end, count, at = record[:4]
                self._mark(at, start)
                if at <= position < at + count:
                    return start, start
            if not record or at > position:
                high = middle
            else:
                first, low = at + count, end
            middle = (low + high) // 2
        return low, low if first == position else high

    def read(self, disk: Disk, position: int, ahead: int, wait: bool = True) -> Run | Gap:
        """The record that holds `position`, joined with those after it up to about `ahead` bytes."""
        try:
            low, high = self._approach(disk, position, wait)
            resume, resume_position = self.size, self.end
            records = self.records(disk, low, self.size, max(high - low, 0) + ahead, wait)
            for record in records:
                start, end, count, first = record[:4]
                if first > position:
                    resume, resume_position = start, min(first, resume_position)
                    break
                if position < first + count:
                    return join(self._with_sequels(record, records, start + ahead))
                low = end
        except FileNotFoundError:
            return Gap(position, self.end, f"{self.name} is missing")
        if not wait:
            raise BlockingIOError
        if kept := self.keep_aside(disk, low, resume):
            cause = f"is damaged from byte {low} to {resume}; those bytes are kept in {kept}"
        else:
            cause = f"is cut short or blank from byte {low}, or the file after it is missing"
        return Gap(position, resume_position, f"{self.name} {cause}")

    def _with_sequels(self, record: Record, records: Iterator[Record], stop: int) -> list[Record]:
        """`record`, and those that carry on its positions and IDs, up to about offset `stop`."""
        start, end, count, first, first_id, _, _ = record
        taken, expected, shift, limit = [record], first + count, first_id - first, self.end
        if 2 * end - start <= stop and expected < limit:  # else another of this size would not fit, or count
            for record in records:
                start, end, count, first, first_id, _, _ = record
                if first != expected or first_id != first + shift:
                    break
                taken.append(record)
                expected += count
                if 2 * end - start > stop or expected >= limit:
                    break
        self._mark(expected, taken[-1][1])
        return taken

    def keep_aside(self, disk: Disk, start: int, end: int) -> str | None:
        """Copy unreadable bytes to a file of their own, which nothing deletes. Returns its name, if there were any."""
        name, kept = f"{self.name}.{start}.damaged", 0
        with suppress(OSError):
            for offset in range(start, end, LONGEST_WINDOW):
                data = bytes(disk.read(self.name, offset, min(LONGEST_WINDOW, end - offset)))
                if kept or data.strip(b"\0"):
                    if not kept:
                        disk.create(name)
                    disk.write(name, kept, [data])
                    kept += len(data)
        return name if kept else None
