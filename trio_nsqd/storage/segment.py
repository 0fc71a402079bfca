"""One file of a log: a header, then checksummed records. docs/storage.md draws the format."""

import re
import secrets
import struct
import sys
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Self

import attrs
from xxhash import xxh3_64, xxh3_64_intdigest

from trio_nsqd.protocol.frames import HEAD_SIZE, WORTH_A_VIEW, Bytes
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.run import LATER, LONG_RUN, Gap, Run, lane_of

FORMAT = 1
MAGIC = b"trio-nsqd log\n"

_HEADER = struct.Struct("<14sH64s")  # magic, format, topic's name
_SEAL = struct.Struct("<4sQ")  # marker, checksum of all that follows
_FIELDS = struct.Struct("<IIQQQ")  # length, count, first position, first ID, bytes before
_RECORD = struct.Struct("<4sQIIQQQ")  # the two together
_NAME = re.compile(r"([0-9]+)-([0-9a-f]{16})-([0-9]+)-([0-9a-f]{16})\.log")

NEAR = 8 << 10  # stop bisecting a file this close to the goal
_LONGEST_WINDOW = 1 << 20
_LONG_RECORD = 2 << 20  # too long to read on the event loop, or to copy
_MOST_MARKS = 2048, 32768  # by lane: deferred messages are read in any order, and each costs memory anyway
_OFFSET_BITS = 40
_PAGE = 4096

# Where it starts and ends in the file, count, first position, first ID, bytes before, and all after its seal.
Record = tuple[int, int, int, int, int, int, Bytes]


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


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
    size: int = _HEADER.size  # of the part that may be read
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
        magic, version, name = _HEADER.unpack(bytes(disk.read(self.name, 0, _HEADER.size)).ljust(_HEADER.size))
        return (version, name.rstrip(b"\0").decode("latin-1")) if magic == MAGIC else None

    def encode(self, runs: Sequence[Run]) -> tuple[list[Bytes], int]:
        """The chunks that append `runs`, a record each, and the segment's size after them."""
        chunks: list[Bytes] = []
        offset = self.size
        for run in runs:
            tables = _little_endian(array("I", run.sizes)).tobytes()
            if run.dues:
                tables += _little_endian(array("q", run.dues)).tobytes()
            length = _RECORD.size + len(tables) + len(run.data)
            fields = _FIELDS.pack(length, len(run.sizes), run.first, run.first_id, run.bytes_before) + tables
            checksum = xxh3_64(fields, self.salt ^ offset)
            checksum.update(run.data)
            chunks += _SEAL.pack(self._marker, checksum.intdigest()) + fields, run.data
            offset += length
        return chunks, offset

    @staticmethod
    def body_bytes(first: int, count: int, length: int) -> int:
        """Of a record with that length."""
        return length - _RECORD.size - count * (HEAD_SIZE + (12 if first >= LATER else 4))

    def grow(self, end: int, size: int) -> None:
        """Let readers see what was appended."""
        if size - self._marks[-1] % (1 << _OFFSET_BITS) > 8 * NEAR:
            self._mark(end, size)
        self.end, self.size = end, size

    def forget_marks(self) -> None:
        self._marks = [self.first << _OFFSET_BITS | _HEADER.size]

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
        head, seal, unpack = _RECORD.size, _SEAL.size, _RECORD.unpack_from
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
                    elif length > _LONG_RECORD and not wait:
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
                    if window >= _LONGEST_WINDOW and not wait:
                        raise BlockingIOError
                    window = min(2 * window, _LONGEST_WINDOW)
            offset += at

    def tail(self, disk: Disk) -> tuple[Run | None, "Torn | None"]:
        """The last intact record, found by reading back from the end of the file, and anything broken after it."""
        stop, window = self.size, NEAR
        while stop > _HEADER.size:
            start = max(_HEADER.size, stop - window)
            if found := list(self.records(disk, start, stop, window)):
                return (last := self._join(found[-1:])), self._torn(disk, found[-1][1], last.end)
            stop, window = start, min(2 * window, _LONGEST_WINDOW)
        return None, self._torn(disk, _HEADER.size, self.first)

    def _torn(self, disk: Disk, start: int, position: int) -> "Torn | None":
        """Follow the heads of broken records for as long as they make sense."""
        at, end = start, position
        while data := bytes(disk.read(self.name, at, blank_until(at) - at)).rstrip(b"\0"):
            _, _, length, count, first, _, _ = _RECORD.unpack_from(data.ljust(_RECORD.size, b"\0"))
            if first != end or self.body_bytes(first, count, length) < count or not count:
                return Torn(self, start, self.size, range(position, max(end, position + 1)))
            at, end = at + length, end + count
        return Torn(self, start, min(at, self.size), range(position, end)) if at > start else None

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
                    return self._join(self._with_sequels(record, records, start + ahead))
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

    @staticmethod
    def _join(records: list[Record]) -> Run:
        _, _, _, first, first_id, before, _ = records[0]
        head, width, end = _FIELDS.size, 12 if first >= LATER else 4, records[-1][3] + records[-1][2]
        if end - first == len(records):  # as publishers that wait for each OK leave them
            frames = [*map(itemgetter(slice(head + width, None)), map(itemgetter(6), records))]
            sizes = array("I", [len(frame) - HEAD_SIZE for frame in frames])
        else:
            frames = [r[6][head + width * r[2] :] for r in records]
            sizes = _little_endian(array("I", b"".join([r[6][head : head + 4 * r[2]] for r in records])))
        dues = b"".join([r[6][head + 4 * r[2] : head + 12 * r[2]] for r in records]) if first >= LATER else b""
        data = frames[0] if len(frames) == 1 and len(frames[0]) > _LONG_RECORD else b"".join(frames)
        run = Run(first, end, first_id, before, sizes, _little_endian(array("q", dues)), data)
        if len(sizes) > LONG_RUN:
            run.index()
        return run

    def keep_aside(self, disk: Disk, start: int, end: int) -> str | None:
        """Copy unreadable bytes to a file of their own, which nothing deletes. Returns its name, if there were any."""
        name, kept = f"{self.name}.{start}.damaged", 0
        with suppress(OSError):
            for offset in range(start, end, _LONGEST_WINDOW):
                data = bytes(disk.read(self.name, offset, min(_LONGEST_WINDOW, end - offset)))
                if kept or data.strip(b"\0"):
                    if not kept:
                        disk.create(name)
                    disk.write(name, kept, [data])
                    kept += len(data)
        return name if kept else None


@attrs.frozen
class Torn:
    """Bytes past a segment's last intact record: a write that a crash interrupted, or damage. Nothing tells which."""

    segment: Segment
    start: int
    end: int
    positions: range  # as far as can be made out


def blank_until(end: int) -> int:
    """A file whose last record ends there is blank up to this offset, or its own end. Old bytes may follow."""
    return (end + _RECORD.size | _PAGE - 1) + 1


def stored_size(count: int, size: int) -> int:
    """The most that `count` bodies of `size` bytes in all take on disk."""
    return size + count * (HEAD_SIZE + 12) + _RECORD.size
