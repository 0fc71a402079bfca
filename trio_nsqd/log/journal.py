"""The journal: every topic's publishes, in one write and one sync for each commit.

A file is open, then closed, then retired once segments hold all that is still needed of it. When a checkpoint has
stored that, the file is reused or deleted.
"""

import math
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import attrs
import trio

from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import Health
from trio_nsqd.log import records
from trio_nsqd.log.journal_file import END_MARK, JournalFile
from trio_nsqd.log.log import Log
from trio_nsqd.log.syncs import SyncTimes
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.wakeup import Wakeup

FILE_SIZE = 8 << 20
BATCH_WEIGHT = 256  # what a batch costs to replay, as so many bytes
WORTH_CLOSING = 64 << 10  # when idle, to have the space back
_MOST_SPARES = 2
_SMALL_WRITE = 128 << 10
_ZEROS = memoryview(bytes(1 << 20))


@attrs.define(eq=False)
class Part:
    """A file that counts, and what depends on it."""

    file: JournalFile
    opened_at: float
    weight: int = 0  # its size, and more for each batch
    cuts: dict[Log, int] = attrs.Factory(dict)  # the logs in it and, once it is closed, where its share of each ends
    closed_at: float = math.inf
    reusable: bool = True  # no write or sync of it has failed


class Journal:
    def __init__(self, disk: Disk, health: Health, largest: int, serial: int, *, synced: bool) -> None:
        self.open: Part | None = None
        self.closed: list[Part] = []
        self.weight = 0  # of all parts that are not yet released, which bounds memory and the time to restart
        self.writing = False
        self.written_at = -math.inf
        self.news = Wakeup()  # rung when a part is opened, worth closing, half filled or closed
        self.sync_times = SyncTimes()
        self._disk, self._health, self._largest, self._synced = disk, health, largest, synced
        self._serial = self._unopened = serial  # of the next file to be made, and of the first that holds nothing
        self._limit = 0
        self._next: JournalFile | None = None  # made ahead of need
        self._spares: list[JournalFile] = []
        self._making = trio.Lock()

    def listing(self) -> tuple[dict[int, int], int]:
        """For a checkpoint: the size of each file that counts, and the first serial that may hold more."""
        parts = [*self.closed, *filter(None, [self.open])]
        first = self.open.file.serial if self.open else self._unopened
        return {part.file.serial: part.file.size for part in parts}, first

    @property
    def bytes(self) -> int:
        parts = [*self.closed, *filter(None, [self.open])]
        return sum(file.length for file in [*(part.file for part in parts), *self._unused()])

    def _unused(self) -> list[JournalFile]:
        return [*self._spares, *filter(None, [self._next])]

    def adopt(self, file: JournalFile, cuts: dict[Log, int], batches: int) -> None:
        """Take a file that was replayed."""
        now, weight = trio.current_time(), file.size + BATCH_WEIGHT * batches
        self.closed.append(Part(file, now, weight, cuts, now, reusable=False))
        self.weight += weight

    # Opening and closing

    @property
    def wants_next(self) -> bool:
        """Whether it would pay to `make_next` now, so that no commit waits for it."""
        return bool(self.open and not self._next and 2 * self.open.weight >= self._limit)

    async def make_next(self) -> JournalFile:
        """Raises OSError."""
        async with self._making:
            if not self._next:
                self._serial += 1
                spare = self._spares.pop() if self._spares else None
                self._next = await self._disk.run(partial(self._make, JournalFile(self._serial - 1), spare))
            return self._next

    def _make(self, file: JournalFile, spare: JournalFile | None) -> JournalFile:
        """Overwriting is several times quicker than growing a file. Under a new salt, no old record passes."""
        disk, name = self._disk, (spare or file).name
        try:
            if not spare:
                disk.create(name)
            disk.write(name, 0, [records.header(), END_MARK])
            if spare:
                disk.sync(name)
                disk.rename(name, file.name)
            disk.sync_folder()
        except OSError:
            with suppress(OSError):
                disk.remove_all([name, file.name])
            raise
        file.resize(file.size, spare.length if spare else file.size + len(END_MARK))
        return file

    async def open_next(self) -> None:
        """Raises OSError."""
        file, self._next = self._next or await self.make_next(), None
        self.open, self._unopened = Part(file, trio.current_time()), file.serial + 1
        # Space comes back a file at a time, so on a small disk keep them small.
        self._limit = min(FILE_SIZE, self._largest, self._health.free // 8)
        self.news.ring()

    def close(self) -> None:
        """Write no more to the open file. Not while a write is under way."""
        if part := self.open:
            part.cuts, part.closed_at = {log: log.cut() for log in part.cuts}, trio.current_time()
            self.closed.append(part)
            self.open = None
            self.news.ring()

    def distrust(self, part: Part) -> None:
        """After a failed write or sync, the kernel may have dropped pages and forgotten why."""
        part.reusable = False
        if part is self.open and not self.writing:
            self.close()

    # A commit: `begin`, `write`, and `end` or `fail`

    def begin(self) -> Part:
        assert self.open and not self.writing
        self.writing = True
        return self.open

    def write(self, part: Part, chunks: list[Bytes]) -> tuple[int, int]:
        """Blocks, for a sync too if OKs wait for one. Returns the file's new size and length."""
        file, disk, started = part.file, self._disk, time.perf_counter()
        size = file.size + sum(map(len, chunks))
        # A sync is twice as quick if the file does not grow, so it grows in strides.
        strides = self._synced and size + len(END_MARK) > file.length and size - file.size < _SMALL_WRITE
        chunks.append(_ZEROS[: max(min(size, self._limit // 8), len(END_MARK))] if strides else END_MARK)
        try:
            disk.write(file.name, file.size, chunks)
            if self._synced:
                disk.sync(file.name)
                self.sync_times.count(time.perf_counter() - started)
        except OSError:
            # Else a restart would find this record in the page cache, and believe its own sync of it.
            with suppress(OSError):
                disk.write(file.name, file.size, [END_MARK])
            raise
        return size, max(file.length, size + len(chunks[-1]))

    def end(self, part: Part, extent: tuple[int, int], logs: Iterable[Log], batches: int, now: float) -> None:
        """The batches are in their logs."""
        weight = extent[0] - part.file.size + BATCH_WEIGHT * batches
        was_short = part.file.length < WORTH_CLOSING
        part.file.resize(*extent)
        part.cuts.update(dict.fromkeys(logs, 0))
        part.weight += weight
        self.weight += weight
        self.writing, self.written_at = False, now
        if part.weight >= self._limit or not part.reusable:
            self.close()
        elif part.weight - weight < self._limit // 2 <= part.weight or (was_short and extent[1] >= WORTH_CLOSING):
            self.news.ring()

    def fail(self, part: Part) -> None:
        self.writing = False
        self.distrust(part)

    # Giving space back

    def retire(self, part: Part) -> None:
        """No log needs it any more, which the next checkpoint will store."""
        self.closed.remove(part)

    async def release(self, parts: list[Part], *, keep_spares: bool) -> None:
        """Reuse or delete retired parts, once that checkpoint is on disk. Raises OSError."""
        self.weight -= sum(part.weight for part in parts)
        unwanted: list[JournalFile] = []
        for part in parts:
            wanted = keep_spares and len(self._spares) < _MOST_SPARES and self._health.roomy
            (self._spares if wanted and part.reusable else unwanted).append(part.file)
        if not keep_spares:
            unwanted, self._spares, self._next = unwanted + self._unused(), [], None
        if unwanted:
            await self._disk.run(partial(self._disk.remove_all, [file.name for file in unwanted]))
            self._health.space_was_freed()

    @property
    def has_unused_files(self) -> bool:
        return bool(self._unused())
