"""One file of the journal. Each record is one commit: its count of messages, then its batches."""

import re
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Self

import attrs
import msgspec

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log.batch import BATCHES_AT_ONCE, Batch
from trio_nsqd.log.loaded import LoadedBatch
from trio_nsqd.log.records import HEADER_SIZE, LONGEST_WINDOW, PREFIX, RecordFile, new_salt
from trio_nsqd.protocol.frames import Bytes

_NAME = re.compile(r"([0-9]+)-([0-9a-f]{16})\.journal")
_COUNT_SIZE = 4
# This follows each write, and the next overwrites it. So old bytes in a reused file never look like a torn record.
END_MARK = bytes(PREFIX.size)

_ARRAY = b"\xdd"  # MessagePack's tag for an array whose length follows in four bytes
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[LoadedBatch]).decode


class _Outline(msgspec.Struct, array_like=True):
    """A batch as far as its frames. A byte of padding may stand in for the nil that follows them."""

    topic: int
    name: str
    first: int
    first_id: int
    bytes_before: int
    timestamp: int
    sizes: list[int]
    dues: list[int]
    frames: bytes


_decode_outlines = msgspec.msgpack.Decoder(list[_Outline]).decode


@attrs.frozen
class Unreadable:
    """Bytes that are no intact record: a write that a crash interrupted, or damage. Nothing tells which."""

    file: RecordFile
    start: int
    end: int
    lost: Counter[int | None]  # messages that no checkpoint knew of, by topic, as far as can be made out


class JournalFile(RecordFile):
    def __init__(self, serial: int, salt: int = 0, length: int = 0) -> None:
        salt = salt or new_salt()
        super().__init__(f"{serial}-{salt:016x}.journal", salt, max(length, HEADER_SIZE))
        self.serial = serial
        self.length = length  # of the file, which in a reused one is more than `size`

    @classmethod
    def from_file(cls, name: str, length: int) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(int(match[1]), int(match[2], 16), length) if match else None

    def encode(self, batches: list[Batch], count: int) -> Generator[None, None, list[Bytes]]:
        """Returns the chunks of the next record. It yields wherever other tasks may have a turn."""
        items = []
        for at in range(0, len(batches), BATCHES_AT_ONCE):
            if at:
                yield
            some = batches[at : at + BATCHES_AT_ONCE]
            items.append(memoryview(_encode(some))[1 if len(some) < 16 else 3 :])  # without that array's own head
        fields = count.to_bytes(_COUNT_SIZE, "little") + _ARRAY + len(batches).to_bytes(4)
        return [self.head(self.size, fields, *items), *items]

    def resize(self, size: int, length: int) -> None:
        self.size, self.length = size, length

    def replay(self, disk: Disk, known: int, *, closed: bool) -> Iterator[list[LoadedBatch] | Unreadable]:
        """All that it holds, of which a checkpoint knew `known` bytes. Afterwards `size` is where that ends."""
        self.size = min(self.size, known) if closed else self.size
        at = HEADER_SIZE
        for start, end, payload in self.records(disk, at, self.size, LONGEST_WINDOW):
            if start > at:
                yield self._unreadable(disk, at, start, known)
            yield _decode(payload[_COUNT_SIZE:])
            at = end
        if at < known or (not closed and self._has_more(disk, at)):
            yield self._unreadable(disk, at, self.size, known)
        self.size = at

    def _has_more(self, disk: Disk, at: int) -> bool:
        return any(disk.read(self.name, at, len(END_MARK)))

    def _unreadable(self, disk: Disk, start: int, limit: int, known: int) -> Unreadable:
        """Follow the heads of broken records for as long as they make sense."""
        at, lost = max(start, known), Counter[int | None]()
        while at < limit and self._has_more(disk, at):
            head = bytes(disk.read(self.name, at, PREFIX.size + _COUNT_SIZE)).ljust(PREFIX.size + _COUNT_SIZE, b"\0")
            (marker, _, length), count = PREFIX.unpack_from(head), int.from_bytes(head[PREFIX.size :], "little")
            try:
                # The padding lets a record that was cut within its last frames still say whose they were.
                body = bytes(disk.read(self.name, at, min(length, limit - at)))[len(head) :]
                batches = _decode_outlines(body.ljust(min(length, limit - at + LONGEST_WINDOW) - len(head), b"\0"))
            except (msgspec.MsgspecError, UnicodeError):
                if marker != self.marker or not 0 < count < length:
                    return Unreadable(self, start, limit, lost + Counter([None]))
                lost[None] += count
            else:
                for batch in batches:
                    lost[batch.topic] += len(batch.sizes)
            at += length
        return Unreadable(self, start, min(at, limit), lost)
