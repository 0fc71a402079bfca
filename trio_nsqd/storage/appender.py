"""The file at the end of a log: when to begin another, and how to make writing to it cheap.

Overwriting blocks that exist is several times quicker than growing a file, and syncing them twice as quick.
So a busy log reuses its finished segments, and a new file grows in strides of zeros.
"""

import math
import time
from contextlib import suppress

import trio

from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.record import blank_until
from trio_nsqd.storage.segment import Segment

_SMALL_SEGMENT = 16 << 20  # while consumers keep up, so that a few files go round
_MOST_SPARES = 3
_BUSY = 3.0  # a log is busy if it has filled a segment within this long
_SMALL_WRITE = 128 << 10
_ZEROS = memoryview(bytes(1 << 20))


class Appender:
    def __init__(self, log: Log) -> None:
        self._log, self._volume = log, log.volume
        self._limit = self._zeroed_to = 0
        self._filled_at = -math.inf

    def segment(self) -> Segment | None:
        """The active one, unless it is time to `roll`."""
        segment = self._log.active
        # Space comes back a segment at a time, so on a small disk keep them small.
        if segment and (segment.size >= self._limit or segment.size >= self._volume.health.free >> 2):
            self._filled_at, segment.reusable = trio.current_time(), segment.length <= 2 * _SMALL_SEGMENT
            return None
        return segment

    def keeps(self, finished: Segment) -> bool:
        """Whether a segment that could be deleted is better kept for reuse."""
        volume, others = self._volume, sum(s.spare for s in self._log.segments if s is not finished)
        wanted = others < _MOST_SPARES and trio.current_time() < self._filled_at + _BUSY
        return wanted and finished.reusable and volume.durable and volume.health.roomy

    async def roll(self) -> Segment:
        log, disk = self._log, self._volume.disk
        segment = log.new_segment(log.end)
        chunks: list[Bytes] = [segment.header(log.name)]
        self._zeroed_to = 0
        if spare := next((old for old in log.segments if old.spare), None):
            log.segments.remove(spare)
            segment.allocated = spare.length
            self.pad(segment, chunks, segment.size)

        def create() -> None:
            name = spare.name if spare else segment.name
            try:
                if not spare:
                    disk.create(name)
                disk.write(name, 0, chunks)
                if spare:
                    disk.rename(name, segment.name)  # the new name has a new salt, so no old record passes
                disk.sync_folder()
            except OSError:
                disk.remove(segment.name)
                disk.remove(name)
                raise

        await disk.run(create)
        backlog = sum(old.size for old in log.segments)
        self._limit = min(self._volume.segment_size, max(_SMALL_SEGMENT, backlog // 8))
        log.segments.append(segment)
        log.active = segment
        return segment

    def pad(self, segment: Segment, chunks: list[Bytes], end: int) -> None:
        """Add the zeros, if any, that should follow chunks that reach to `end`."""
        if (blank := blank_until(end)) <= self._zeroed_to:
            return
        if end < segment.allocated:
            # Whole pages need not be read first, and recovery can tell old bytes from a torn record.
            zeros = min(blank, segment.allocated) - end
        elif self._volume.sync_before_ack and end - segment.size < _SMALL_WRITE:
            zeros = min(end, self._limit // 8, len(_ZEROS))
            segment.allocated = end + zeros
        else:
            return
        chunks.append(_ZEROS[:zeros])
        self._zeroed_to = end + zeros

    def write_and_sync(self, segment: Segment, chunks: list[Bytes], end: int) -> float:
        """Blocks. Returns the seconds that it took."""
        started, disk = time.perf_counter(), self._volume.disk
        try:
            disk.write(segment.name, segment.size, chunks)
            disk.sync(segment.name)
        except OSError:
            # Else a restart would find these records in the page cache, and believe its own sync of them.
            with suppress(OSError):
                disk.write(segment.name, segment.size, [bytes(end - segment.size)])
            raise
        return time.perf_counter() - started
