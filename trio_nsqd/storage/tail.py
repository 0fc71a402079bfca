"""How a segment ends that was being written when the daemon crashed. All of it blocks."""

import attrs

from trio_nsqd.storage import record
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.run import Run
from trio_nsqd.storage.segment import HEADER_SIZE, LONGEST_WINDOW, NEAR, Segment


@attrs.frozen
class Torn:
    """Bytes past the last intact record: a write that the crash interrupted, or damage. Nothing tells which."""

    segment: Segment
    start: int
    end: int
    positions: range  # as far as can be made out


def read_tail(segment: Segment, disk: Disk) -> tuple[Run | None, Torn | None]:
    """The last intact record, found by reading back from the end of the file, and anything broken after it."""
    stop, window = segment.size, NEAR
    while stop > HEADER_SIZE:
        start = max(HEADER_SIZE, stop - window)
        if found := list(segment.records(disk, start, stop, window)):
            last = record.join(found[-1:])
            return last, _torn(segment, disk, found[-1][1], last.end)
        stop, window = start, min(2 * window, LONGEST_WINDOW)
    return None, _torn(segment, disk, HEADER_SIZE, segment.first)


def _torn(segment: Segment, disk: Disk, start: int, position: int) -> Torn | None:
    """Follow the heads of broken records for as long as they make sense."""
    at, end = start, position
    while data := segment.bytes_after(disk, at):
        _, _, length, count, first, _, _ = record.HEAD.unpack_from(data.ljust(record.HEAD.size, b"\0"))
        if first != end or not 0 < count <= record.body_bytes(first, count, length):
            return Torn(segment, start, segment.size, range(position, max(end, position + 1)))
        at, end = at + length, end + count
    return Torn(segment, start, min(at, segment.size), range(position, end)) if at > start else None
