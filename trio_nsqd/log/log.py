"""One lane of one topic: an append-only sequence of messages, read by position."""

from collections.abc import Iterable, Iterator

import trio

from trio_nsqd.log.batch import Batch
from trio_nsqd.log.block import BLOCK_SIZE
from trio_nsqd.log.ids import Ids
from trio_nsqd.log.loaded import LoadedBatch, Parcel, counted, key_records
from trio_nsqd.log.segment import Segment
from trio_nsqd.log.segments import Appended, Files, Plan, Segments, Waiter
from trio_nsqd.log.stragglers import Pins
from trio_nsqd.log.tail import Tail
from trio_nsqd.model.rows import Era, LogRow
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.frames import HEAD_SIZE, Bytes


class Log:
    """Its older messages are in segments. Its newer ones are in its tail, and in the journal unless it is ephemeral."""

    def __init__(self, files: Files, ids: Ids, topic: int, name: str, row: LogRow, found: list[Segment]) -> None:
        assert row.stored is not None
        self.topic, self.name = topic, name
        self.start = row.start  # below this, only pinned messages are kept
        self.end, self.bytes = row.end, row.bytes
        self.eras = row.eras
        self.fault: str | None = None  # why its segments cannot be written
        self._erased = False
        self._latest = row.latest
        self._ids, self._next_id, self._ids_end = ids, 0, 0
        self._block_size = min(BLOCK_SIZE, files.largest // 8)
        self._tail = Tail(self._block_size)
        self._segments = Segments(files, topic, name, row.stored, row.serial, found)
        self._failures = 0
        self.give_up, self.carry_out = self._segments.give_up, self._segments.carry_out

    def row(self) -> LogRow:
        self.eras = [era for era in self.eras if era.end > self.start]
        segments = self._segments
        return LogRow(self.start, self.end, self.bytes, segments.serial, self._latest, [*self.eras], segments.end)

    @property
    def segment_bytes(self) -> int:
        return self._segments.bytes

    @property
    def tail_bytes(self) -> int:
        return self._tail.bytes

    # Appending: `prepare` batches, write them to the journal, then `append` each

    def take_ids(self, count: int) -> int:
        """The first of that many consecutive IDs. Raises OSError."""
        if self._ids_end - self._next_id < count:
            block = self._ids.block(count)
            self._next_id, self._ids_end = block.start, block.stop
        self._next_id += count
        return self._next_id - count

    def prepare(self, bodies: list[Bytes], size: int, dues: list[int], timestamp: int) -> Iterable[Batch]:
        """Those messages as the batches that would come next. Raises OSError."""
        first_id = self.take_ids(count := len(bodies))
        if count == 1:
            sizes, data = [len(bodies[0])], frames.message(bodies[0], first_id, timestamp)
        elif size + HEAD_SIZE * count <= 2 * self._block_size:
            data = frames.messages(bodies, sizes := [*map(len, bodies)], first_id, timestamp)
        else:
            return self._split(bodies, size, dues, first_id, timestamp)
        return (Batch(self.topic, self.name, self.end, first_id, self.bytes, timestamp, sizes, dues, data),)

    def _split(self, bodies: list[Bytes], size: int, dues: list[int], first_id: int, stamp: int) -> Iterator[Batch]:
        at, before = 0, self.bytes
        for part, sizes in _blocks(bodies, size, self._block_size):
            data, due = frames.messages(part, sizes, first_id + at, stamp), dues[at : at + len(part)]
            yield Batch(self.topic, self.name, self.end + at, first_id + at, before, stamp, sizes, due, data)
            at, before = at + len(part), before + len(data) - HEAD_SIZE * len(part)

    def prepare_loaded(self, parcel: Parcel, after: Batch | None, now_ms: int) -> Iterator[LoadedBatch]:
        """The same for loaded messages, which follow a batch that is prepared and not yet appended, if there is one."""
        first, before = (after.end, after.bytes_before + sum(after.sizes)) if after else (self.end, self.bytes)
        first_id, at = self.take_ids(len(parcel.bodies)), 0
        for bodies, sizes in _blocks(parcel.bodies, sum(map(len, parcel.bodies)), self._block_size):
            stamps = parcel.timestamps[part := slice(at, at + len(bodies))]
            data, rising = frames.messages(bodies, sizes, first_id + at, stamps), sorted(stamps)
            common = self.topic, self.name, first + at, first_id + at, before, rising[0], sizes, parcel.dues[part], data
            keys = key_records(parcel.keys[part], first + at, sizes)
            yield LoadedBatch(*common, keys, rising[-1], rising == stamps, now_ms, counted(parcel.placements[part]))
            at, before = part.stop, before + sum(sizes)

    def append_loaded(self, batch: LoadedBatch) -> None:
        """Like `append`, for a batch whose timestamps may be anything."""
        if batch.first < self.end:
            return self.append(batch)
        if batch.ordered:
            self.append(batch)
            self._latest = max(batch.latest, batch.timestamp)
            return
        latest = batch.latest
        if self.eras and self.eras[-1].end == self.end and not self.eras[-1].ordered:
            latest = max(latest, self.eras.pop().latest)
        else:
            self.end_era(self._latest, ordered=True)
        self._latest = 0
        self.append(batch)
        self.end_era(latest, ordered=False)
        self._latest = 0

    def append(self, batch: Batch) -> None:
        self._tail.append(batch)
        if batch.first >= self.end:  # else it is being replayed, and a checkpoint knew of it
            if batch.timestamp < self._latest:  # the clock stepped back, which a seek by time must know
                self.eras.append(Era(batch.first, self._latest))
            self._latest, count = batch.timestamp, len(batch.sizes)
            self.end, self.bytes = batch.first + count, batch.bytes_before + len(batch.frames) - HEAD_SIZE * count

    def end_era(self, latest: int, ordered: bool) -> None:
        """Say that the timestamps of what follows bear no relation to those so far, as between imported queues."""
        self.eras.append(Era(self.end, latest, ordered))

    # Reading

    def read_nowait(self, position: int, ahead: int = 0) -> Run | Gap | None:
        """What is at `position`, with about `ahead` bytes after it if that is cheap. None if it takes a wait."""
        if position < self._segments.end:
            return self._segments.read_nowait(position, ahead)
        if isinstance(found := self._tail.find(position), Run):
            return found
        return Gap(position, found or max(self.end, position + 1), "their part of the journal is damaged or missing")

    def read_soon(self, position: int, ahead: int, waiter: Waiter) -> None:
        """After `read_nowait` has given None: hand the result to `waiter`."""
        self._segments.load_soon(position, ahead, waiter)

    async def read(self, position: int, ahead: int = 0) -> Run | Gap:
        """Raises OSError."""
        await trio.lowlevel.checkpoint()
        return self.read_nowait(position, ahead) or await self._segments.load(position, ahead)

    def is_on_disk(self, start: int, end: int) -> bool:
        """Whether a file may still hold any of those messages, needed or not."""
        return end > self._segments.end or self._segments.cover_any(start, end)

    # Moving the tail to segments, so that the journal can have its space back

    def cut(self) -> int:
        """Its end, at which a new run will begin."""
        self._tail.close_run()
        return self.end

    async def write_tail(self, cut: int) -> Appended | None:
        """Write and sync what is needed before `cut`. Sync the folder, then call `stored`. Raises OSError."""
        runs = self._tail.below(cut)
        return await self._segments.write(runs) if runs and not self._erased else None

    def stored(self, appended: Appended | None, cut: int) -> None:
        self._segments.adopt(appended, max(cut, self._segments.end))
        self._tail.drop_below(cut)
        self._failures, self.fault = 0, None

    def not_stored(self, reason: str) -> None:
        """The next try has a new file. If that fails too, the log takes no more until one succeeds."""
        self._segments.abandon()
        self._failures += 1
        self.fault = reason if self._failures > 1 else None

    # Giving space back

    def release(self, below: int, pins: Pins, *, thorough: bool = False) -> None:
        """From now on, nothing before `below` is needed but what is pinned."""
        self.start = max(self.start, below)
        self._tail.release(self.start, pins, thorough=thorough)

    def plan(self, pins: Pins, *, rewrite: bool) -> tuple[Plan, bool]:
        """What to `carry_out` once a checkpoint has stored this state, and whether to ask again with `rewrite`."""
        return self._segments.plan(self.start, pins, rewrite=rewrite)

    async def erase(self) -> None:
        """Forget every message, once a checkpoint has stored that the topic is gone. Raises OSError."""
        self._erased = True
        self._tail.drop_below(self.end)
        await self._segments.erase()


def _blocks(bodies: list[Bytes], size: int, block_size: int) -> Iterator[tuple[list[Bytes], list[int]]]:
    """Each block's bodies and their sizes. Split by count, as if all were alike, and again where that was far off."""
    step = -(-len(bodies) // max((size + HEAD_SIZE * len(bodies)) // block_size, 1))
    for at in range(0, len(bodies), step):
        part = bodies[at : at + step]
        part_size = sum(sizes := [*map(len, part)])
        too_large = len(part) > 1 and part_size + HEAD_SIZE * len(part) > 2 * block_size
        yield from _blocks(part, part_size, block_size) if too_large else [(part, sizes)]
