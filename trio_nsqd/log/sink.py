"""Where a committer's batches go before they join their logs."""

from collections.abc import Iterable

from trio_nsqd.disk.health import Health
from trio_nsqd.log.background_sync import BackgroundSync
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.log import Log
from trio_nsqd.log.spiller import Spiller


class Sink:
    """Nowhere, where those of ephemeral topics go. A commit is `begin`, `encode`, `write`, and `end` or `fail`."""

    uses_disk = False
    syncs = False  # whether `write` waits for the disk

    def is_ready(self) -> bool:
        return True

    async def get_ready(self) -> None:
        """Raises OSError."""

    def begin(self, weight: int) -> None:
        pass

    def encode(self, batches: list[Batch], count: int) -> Iterable[None]:
        """It yields wherever other tasks may have a turn."""
        return ()

    def write(self) -> None:
        """It may run on a thread. Raises OSError."""

    def end(self, logs: Iterable[Log], now: float) -> None:
        """The batches are in their logs."""

    def fail(self) -> None:
        pass


class JournalSink(Sink):
    """`background` syncs after the OKs, if the journal does not before them."""

    uses_disk = True

    def __init__(self, journal: Journal, spiller: Spiller, health: Health, background: BackgroundSync | None) -> None:
        self.syncs = not background
        self._journal, self._spiller, self._health, self._background = journal, spiller, health, background

    def is_ready(self) -> bool:
        return self._journal.open is not None and self._spiller.has_room()

    async def get_ready(self) -> None:
        await self._spiller.wait_for_room()
        if not self._journal.open:
            await self._journal.open_next()

    def begin(self, weight: int) -> None:
        self._health.spend(weight)
        self._part = self._journal.begin()

    def encode(self, batches: list[Batch], count: int) -> Iterable[None]:
        self._batches, self._count = len(batches), count
        self._record = yield from self._part.file.encode(batches, count)

    def write(self) -> None:
        record, self._record = self._record, []
        self._extent = self._journal.write(self._part, record)

    def end(self, logs: Iterable[Log], now: float) -> None:
        self._journal.end(self._part, self._extent, logs, self._batches, now)
        if self._background:
            self._background.written(self._part, self._count)

    def fail(self) -> None:
        self._journal.fail(self._part)
