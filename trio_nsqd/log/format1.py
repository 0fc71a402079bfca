"""Opening format 1, which had no journal: commits went straight to the segments. All of it blocks.

Its segments and rows are valid in format 2 as they stand, so no file is rewritten. What is left to do is to find how
far each log had got since its last checkpoint.
"""

from collections import Counter

from trio_nsqd.disk.disk import Disk
from trio_nsqd.log import block
from trio_nsqd.log.block import FIELDS, Block
from trio_nsqd.log.ids import SEQUENCE
from trio_nsqd.log.journal_file import Unreadable
from trio_nsqd.log.records import HEADER_SIZE, LONGEST_WINDOW, PREFIX
from trio_nsqd.log.segment import Segment
from trio_nsqd.model import spans
from trio_nsqd.model.rows import LogRow, SpansRow

_HEAD_SIZE = PREFIX.size + FIELDS.size
_PAGE = 4096


def upgrade(disk: Disk, row: LogRow, segments: list[Segment], backlog: SpansRow) -> tuple[Unreadable | None, int]:
    """Add to `row` and `backlog` what was appended after the last checkpoint.

    Returns what follows that and cannot be read, and where the sequence of IDs stood after the last record.
    """
    end, size, used = row.end, row.bytes, 0
    limit = torn = None
    for segment in reversed(segments):
        disk.sync(segment.name)  # what we serve must not vanish in a later power cut
        if segment.serial >= row.serial and size == row.bytes:
            last = last_block(disk, segment)
            if limit is None:
                end, torn = max(end, segment.first), _torn(disk, segment, last, row.end)
            if last:
                used = max(used, (last.first_id & SEQUENCE) + last.count)
            if last and last.end > row.end:
                # Records past the next segment's start come from a write that failed.
                end, run = max(end, min(last.end, last.end if limit is None else limit)), block.join([last])
                row.latest, size = run.timestamp(run.end - 1), run.bytes_to(max(run.first, min(run.end, end)))
        limit = segment.first
    if end > row.end:
        spans.extend(backlog.spans, row.end, end)
        backlog.bytes += max(size - row.bytes, 0)
        row.end, row.bytes = end, max(size, row.bytes)
    row.stored = row.end
    return torn, used


def last_block(disk: Disk, segment: Segment) -> Block | None:
    """Found by reading back from the end of the file."""
    stop, window = segment.size, 2 * _PAGE
    while stop > HEADER_SIZE:
        start = max(HEADER_SIZE, stop - window)
        if found := [*segment.blocks(disk, start, stop, window)]:
            return found[-1]
        stop, window = start, min(2 * window, LONGEST_WINDOW)
    return None


def bytes_after(disk: Disk, segment: Segment, end: int) -> bytes:
    """What follows a record that ends there, as far as format 1 kept blank after its last. Empty if that is so."""
    return bytes(disk.read(segment.name, end, (end + _HEAD_SIZE | _PAGE - 1) + 1 - end)).rstrip(b"\0")


def _torn(disk: Disk, segment: Segment, last: Block | None, known: int) -> Unreadable | None:
    """Follow the heads of broken records for as long as they make sense. A checkpoint knew of positions to `known`."""
    start, position = (last.stop, last.end) if last else (HEADER_SIZE, segment.first)
    at, end = start, position
    while data := bytes_after(disk, segment, at):
        data = data.ljust(_HEAD_SIZE, b"\0")
        length, (count, first, _, _) = PREFIX.unpack_from(data)[2], FIELDS.unpack_from(data, PREFIX.size)
        if first != end or not 0 < count <= block.body_bytes(first, count, length):
            at, end = segment.size, max(end, position + 1)
            break
        at, end = at + length, end + count
    lost = Counter[int | None]({segment.topic: end - max(position, known)})
    return Unreadable(segment, start, min(at, segment.size), lost) if at > start and end > known else None
