"""Where a committer's batches go before they join their logs."""

from collections.abc import Iterable

from trio_nsqd.log.background_sync import BackgroundSync
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.log import Log
from trio_nsqd.log.spiller import Spiller


class Sink:
    """Nowhere, which is where those of ephemeral topics go. A commit is `begin`, `write`, and `end` or `fail`."""

    syncs = False  # whether `write` waits for the disk

    def is_ready(self) -> bool:
        return True

    async def get_ready(self) -> None:
        """Raises OSError."""

    def begin(self) -> None:
        pass

    def write(self, batches: list[Batch], count: int) -> None:
        """It may run on a thread. Raises OSError."""

    def end(self, logs: Iterable[Log], count: int, now: float) -> None:
        """The batches are in their logs."""

    def fail(self) -> None:
        pass


class JournalSink(Sink):
    """`background` syncs after the OKs, if the journal does not before them."""

    def __init__(self, journal: Journal, spiller: Spiller, background: BackgroundSync | None) -> None:
        self.syncs = not background
        self._journal, self._spiller, self._background = journal, spiller, background

    def is_ready(self) -> bool:
        return self._journal.open is not None and self._spiller.has_room()

    async def get_ready(self) -> None:
        await self._spiller.wait_for_room()
        if not self._journal.open:
            await self._journal.open_next()

    def begin(self) -> None:
        self._part = self._journal.begin()

    def write(self, batches: list[Batch], count: int) -> None:
        self._extent, self._batches = self._journal.write(self._part, batches, count), len(batches)

    def end(self, logs: Iterable[Log], count: int, now: float) -> None:
        self._journal.end(self._part, self._extent, logs, self._batches, now)
        if self._background:
            self._background.written(self._part, count)

    def fail(self) -> None:
        self._journal.fail(self._part)
