"""The end of a log, in memory: what the journal holds and no segment does yet."""

from bisect import bisect_left, bisect_right
from operator import attrgetter

from trio_nsqd.log import stragglers
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.stragglers import Pins
from trio_nsqd.model.run import GrowingRun, Run

_first, _end = attrgetter("first"), attrgetter("end")
_SLACK = 1 << 20


class Tail:
    """Each run becomes one block. Those that every channel has finished are dropped, and so are never written again."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._runs: list[Run] = []
        self._growing: GrowingRun | None = None
        self._shift = 0  # from a position in the growing run to its ID
        self._closed_bytes = self._bytes_when_thinned = 0

    @property
    def bytes(self) -> int:
        return self._closed_bytes + (len(self._growing.data) if self._growing else 0)

    def append(self, batch: Batch) -> None:
        run, frames = self._growing, batch.frames
        if not (run and batch.first_id - batch.first == self._shift and batch.first == run.end) or (
            len(run.data) + len(frames) > self._block_size
        ):
            self.close_run()
            if 4 * len(frames) > self._block_size:
                self._runs.append(Run(batch.first, batch.first_id, batch.bytes_before, batch.sizes, batch.dues, frames))
                self._closed_bytes += len(frames)
                return
            self._growing = run = GrowingRun(batch.first, batch.first_id, batch.bytes_before)
            self._runs.append(run)
            self._shift = batch.first_id - batch.first
        run.extend(batch.sizes, batch.dues, frames)

    def close_run(self) -> None:
        """See that the next message begins a new run."""
        self._closed_bytes, self._growing = self.bytes, None

    def find(self, position: int) -> Run | int | None:
        """The run that holds `position`; or else the next position that it has, if any."""
        runs = self._runs
        index = bisect_right(runs, position, key=_first)
        if index and position < runs[index - 1].end:
            return runs[index - 1]
        return runs[index].first if index < len(runs) else None

    def below(self, position: int) -> list[Run]:
        return self._runs[: bisect_left(self._runs, position, key=_first)]

    def drop_below(self, position: int) -> None:
        self._replace(bisect_left(self._runs, position, key=_first), [])

    def _replace(self, count: int, runs: list[Run]) -> None:
        """Put `runs` in place of the first `count`."""
        if count == len(self._runs):
            self.close_run()
        self._closed_bytes += sum(len(run.data) for run in runs) - sum(len(run.data) for run in self._runs[:count])
        self._runs[:count] = runs

    def release(self, below: int, pins: Pins, *, thorough: bool) -> None:
        """Drop the runs before `below` that nothing pins.

        It stops at the first that is pinned. To look past that, and keep stragglers alone, costs work for each run, so
        it is done only when asked, or when the tail has doubled.
        """
        if not (passed := self._runs[: bisect_right(self._runs, below, key=_end)]):
            return
        unpinned = bisect_left(passed, True, key=lambda run: stragglers.is_pinned(pins, passed[0].first, run.end))
        self._replace(unpinned, [])
        self._bytes_when_thinned = min(self._bytes_when_thinned, self.bytes)
        if thorough or self.bytes > 2 * self._bytes_when_thinned + _SLACK:
            self._replace(len(passed) - unpinned, [kept for run in passed[unpinned:] for kept in _thinned(run, pins)])
            self._bytes_when_thinned = self.bytes


def _thinned(run: Run, pins: Pins) -> list[Run]:
    few, positions = stragglers.find(pins(run.first, run.end), len(run.data))
    return [*map(run.only, positions)] if few else [run]
