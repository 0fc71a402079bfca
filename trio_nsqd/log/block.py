"""A block is a segment's record: a run of messages, small so that any one of them is cheap to read."""

import struct
import sys
from array import array

import msgspec

from trio_nsqd.log.records import LONG, PREFIX, Record
from trio_nsqd.model.lanes import LANE_LENGTH
from trio_nsqd.model.run import Run
from trio_nsqd.protocol.frames import HEAD_SIZE

BLOCK_SIZE = 32 << 10  # what is aimed at. Only a single message, or format 1, makes a block over twice that
FIELDS = struct.Struct("<IQQQ")  # count, first position, first ID, bytes before


class Block(msgspec.Struct, gc=False):
    start: int  # in the file, as is `stop`
    stop: int
    count: int
    first: int
    first_id: int
    bytes_before: int
    payload: memoryview

    @property
    def end(self) -> int:
        return self.first + self.count

    @property
    def body_bytes(self) -> int:
        return body_bytes(self.first, self.count, self.stop - self.start)


def parse(record: Record) -> Block:
    start, stop, payload = record
    count, first, first_id, bytes_before = FIELDS.unpack_from(payload)
    return Block(start, stop, count, first, first_id, bytes_before, payload)


def _table_width(first: int) -> int:
    """Each message has a size, and in the deferred lane a due time too."""
    return 4 if first < LANE_LENGTH else 12


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


def fields_of(run: Run) -> bytes:
    """All of its block between the record's prefix and the frames."""
    tables = _little_endian(array("I", run.sizes)).tobytes() + _little_endian(array("q", run.dues)).tobytes()
    return FIELDS.pack(len(run.sizes), run.first, run.first_id, run.bytes_before) + tables


def join(blocks: list[Block]) -> Run:
    """One run of blocks whose positions and IDs are consecutive."""
    first, width = blocks[0], _table_width(blocks[0].first)
    sizes, dues, frames = array("I"), array("q"), []
    for block in blocks:
        dues_at, frames_at = FIELDS.size + 4 * block.count, FIELDS.size + width * block.count
        sizes.frombytes(block.payload[FIELDS.size : dues_at])
        dues.frombytes(block.payload[dues_at:frames_at])
        frames.append(block.payload[frames_at:])
    data = frames[0] if len(frames) == 1 and len(frames[0]) > LONG else b"".join(frames)
    return Run(first.first, first.first_id, first.bytes_before, _little_endian(sizes), _little_endian(dues), data)


def body_bytes(first: int, count: int, length: int) -> int:
    """The size of the bodies in a record of that length."""
    return length - PREFIX.size - FIELDS.size - count * (HEAD_SIZE + _table_width(first))


def size_alone(body_size: int) -> int:
    """The most that a message takes in a block of its own."""
    return PREFIX.size + FIELDS.size + 12 + HEAD_SIZE + body_size
