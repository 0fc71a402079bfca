"""With `--ack=write`, the syncs that follow the OKs."""

import time
from functools import partial

import trio

from trio_nsqd.storage.log import Log
from trio_nsqd.storage.segment import Segment
from trio_nsqd.wakeup import Wakeup


class BackgroundSync:
    """Syncs one log after `sync_every` messages or `sync_timeout`, whichever comes first."""

    def __init__(self, log: Log, nursery: trio.Nursery) -> None:
        self._log, self._volume, self._nursery = log, log.volume, nursery
        self._segments: dict[Segment, None] = {}
        self._count = 0
        self._now = Wakeup()
        self._finishing = False

    def written(self, segment: Segment, count: int) -> None:
        self._segments[segment] = None
        self._count += count
        if self._log.synced:
            self._log.synced = False
            self._nursery.start_soon(self._run)
        if 0 < self._volume.sync_every <= self._count:
            self._now.ring()

    def finish(self) -> None:
        """Sync what is left without waiting. The nursery ends when that is done."""
        self._finishing = True
        self._now.ring()

    async def _run(self) -> None:
        while self._segments:
            if not self._finishing:
                with trio.move_on_after(self._volume.sync_timeout):
                    await self._now.wait()
            segments, self._segments, self._count = self._segments, {}, 0
            for segment in segments:
                await self._sync(segment)
        self._log.synced = True

    async def _sync(self, segment: Segment) -> None:
        volume, started = self._volume, time.perf_counter()
        try:
            await volume.disk.run(partial(volume.disk.sync, segment.name))
        except FileNotFoundError:
            pass  # consumed and deleted already
        except OSError as error:
            volume.health.report(f"sync topic {self._log.name}", error)
            segment.reusable = False
            if segment is self._log.active:
                self._log.seal()
        else:
            volume.count_sync(time.perf_counter() - started)
