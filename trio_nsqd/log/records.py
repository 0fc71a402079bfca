"""What segments and journal files have in common: a header, then checksummed records. docs/format.md draws it."""

import secrets
import struct
from collections.abc import Iterator
from contextlib import suppress

from xxhash import xxh3_64, xxh3_64_intdigest

from trio_nsqd.disk.disk import Disk
from trio_nsqd.model.rows import FORMAT
from trio_nsqd.protocol.frames import Bytes

_MAGIC = b"trio-nsqd log\n"
_HEADER = struct.Struct("<14sH64s")  # magic, format, topic's name
HEADER_SIZE = _HEADER.size

PREFIX = struct.Struct("<4sQI")  # of a record: marker, checksum of all that follows, length of the whole
_UNSUMMED = 12
LONGEST_WINDOW = 1 << 20
LONG = 2 << 20  # a longer record is too long to read on the event loop, or to copy

Record = tuple[int, int, memoryview]  # where it starts and ends in the file, and all that follows its prefix


def header(topic_name: str = "") -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT, topic_name.encode())


def new_salt() -> int:
    return secrets.randbits(64) | 1 << 63


class RecordFile:
    """The salt is secret and seeds each checksum, so no message body can pose as a record, and records can be
    recognised from any offset. It is in the file's name, where damage to the file cannot reach it.
    """

    def __init__(self, name: str, salt: int, size: int) -> None:
        self.name = name
        self.size = size  # of the part that may be read
        self._salt, self.marker = salt, salt.to_bytes(8)[:4]

    def read_header(self, disk: Disk) -> tuple[int, str] | None:
        """The format and the topic's name, unless the header is damaged."""
        if len(data := disk.read(self.name, 0, HEADER_SIZE)) < HEADER_SIZE:
            return None
        magic, version, name = _HEADER.unpack(data)
        return (version, name.rstrip(b"\0").decode("latin-1")) if magic == _MAGIC else None

    def head(self, offset: int, fields: bytes, *body: Bytes) -> bytes:
        """What must precede `body` to make a record of `fields` and `body` at that offset."""
        summed = (PREFIX.size + len(fields) + sum(map(len, body))).to_bytes(4, "little") + fields
        checksum = xxh3_64(summed, self._salt ^ offset)
        for chunk in body:
            checksum.update(chunk)
        return self.marker + checksum.intdigest().to_bytes(8, "little") + summed

    def records(self, disk: Disk, offset: int, stop: int, window: int, wait: bool = True) -> Iterator[Record]:
        """Each intact record that starts from `offset` up to `stop`, passing over all else."""
        name, marker, size, prefix, unpack = self.name, self.marker, self.size, PREFIX.size, PREFIX.unpack_from
        while offset < stop:
            data = disk.read(name, offset, min(window + prefix, size - offset), wait=wait)
            view, at = memoryview(data), 0
            if (last := min(len(data) - prefix + 1, stop - offset)) <= 0:
                return
            while at < last:
                found, checksum, length = unpack(data, at)
                start = offset + at
                if found == marker and prefix < length <= size - start:
                    if at + length <= len(data):
                        summed = view[at + _UNSUMMED : at + length]
                    elif length > LONG and not wait:
                        raise BlockingIOError
                    else:
                        summed = memoryview(disk.read(name, start + _UNSUMMED, length - _UNSUMMED, wait=wait))
                    if xxh3_64_intdigest(summed, self._salt ^ start) == checksum:
                        yield start, start + length, summed[prefix - _UNSUMMED :]
                        at += length
                        continue
                at = data.find(marker, at + 1)
                if at < 0:
                    at = last
                    if window >= LONGEST_WINDOW and not wait:
                        raise BlockingIOError
                    window = min(2 * window, LONGEST_WINDOW)
            offset += at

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
            if kept:
                disk.sync(name)  # the original may soon be deleted
        return name if kept else None
