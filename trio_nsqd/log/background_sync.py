"""With `--ack=write`, the syncs that follow the OKs."""

import time
from functools import partial

import trio

from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.health import Health
from trio_nsqd.log.journal import Journal, Part
from trio_nsqd.wakeup import Wakeup


class BackgroundSync:
    """Syncs the journal after `every` messages or `timeout` seconds, whichever comes first."""

    def __init__(self, journal: Journal, disk: Disk, health: Health, every: int, timeout: float) -> None:
        self._journal, self._disk, self._health = journal, disk, health
        self._times = journal.sync_times
        self._every, self._timeout = every, timeout
        self._unsynced: dict[Part, None] = {}
        self._count = 0
        self._news = Wakeup()
        self._syncing = trio.Lock()

    def written(self, part: Part, count: int) -> None:
        before, self._count = self._count, self._count + count
        self._unsynced[part] = None
        if not before or before < self._every <= self._count:
            self._news.ring()

    async def run(self) -> None:
        while True:
            while not self._count:
                await self._news.wait()
            with trio.move_on_after(self._timeout):
                while not 0 < self._every <= self._count:
                    await self._news.wait()
            await self.sync()

    async def sync(self) -> None:
        """Sync all that was written so far."""
        async with self._syncing:
            parts, self._unsynced, self._count = self._unsynced, {}, 0
            for part in parts:
                started = time.perf_counter()
                try:
                    await self._disk.run(partial(self._disk.sync, part.file.name))
                except FileNotFoundError:
                    pass  # it is no longer needed
                except OSError as error:
                    self._health.report("sync the journal", error)
                    self._journal.distrust(part)
                else:
                    self._times.count(time.perf_counter() - started)
