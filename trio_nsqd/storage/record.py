"""One batch of messages as it lies in a file. docs/storage.md draws the format."""

import struct
import sys
from array import array
from operator import itemgetter

from xxhash import xxh3_64

from trio_nsqd.protocol.frames import HEAD_SIZE, Bytes
from trio_nsqd.storage.run import LATER, LONG_RUN, Run

SEAL = struct.Struct("<4sQ")  # marker, checksum of all that follows
_FIELDS = struct.Struct("<IIQQQ")  # length, count, first position, first ID, bytes before
HEAD = struct.Struct("<4sQIIQQQ")  # the two together
LONG = 2 << 20  # a longer record is too long to read on the event loop, or to copy
_PAGE = 4096

# Where it starts and ends in the file, count, first position, first ID, bytes before, and all after its seal.
Record = tuple[int, int, int, int, int, int, Bytes]


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def head_for(run: Run, marker: bytes, seed: int) -> bytes:
    """All of its record that comes before the frames."""
    tables = _little_endian(array("I", run.sizes)).tobytes()
    if run.dues:
        tables += _little_endian(array("q", run.dues)).tobytes()
    length = HEAD.size + len(tables) + len(run.data)
    fields = _FIELDS.pack(length, len(run.sizes), run.first, run.first_id, run.bytes_before) + tables
    checksum = xxh3_64(fields, seed)
    checksum.update(run.data)
    return SEAL.pack(marker, checksum.intdigest()) + fields


def join(records: list[Record]) -> Run:
    """Their positions and IDs must be consecutive."""
    _, _, _, first, first_id, before, _ = records[0]
    head, width, end = _FIELDS.size, 12 if first >= LATER else 4, records[-1][3] + records[-1][2]
    if end - first == len(records):  # as publishers that wait for each OK leave them
        frames = [*map(itemgetter(slice(head + width, None)), map(itemgetter(6), records))]
        sizes = array("I", [len(frame) - HEAD_SIZE for frame in frames])
    else:
        frames = [r[6][head + width * r[2] :] for r in records]
        sizes = _little_endian(array("I", b"".join([r[6][head : head + 4 * r[2]] for r in records])))
    dues = b"".join([r[6][head + 4 * r[2] : head + 12 * r[2]] for r in records]) if first >= LATER else b""
    data = frames[0] if len(frames) == 1 and len(frames[0]) > LONG else b"".join(frames)
    run = Run(first, end, first_id, before, sizes, _little_endian(array("q", dues)), data)
    if len(sizes) > LONG_RUN:
        run.index()
    return run


def body_bytes(first: int, count: int, length: int) -> int:
    """Of a record with that length."""
    return length - HEAD.size - count * (HEAD_SIZE + (12 if first >= LATER else 4))


def stored_size(count: int, size: int) -> int:
    """The most that `count` bodies of `size` bytes in all take on disk."""
    return size + count * (HEAD_SIZE + 12) + HEAD.size


def blank_until(end: int) -> int:
    """A file whose last record ends there is blank up to this offset, or its own end. Old bytes may follow."""
    return (end + HEAD.size | _PAGE - 1) + 1
