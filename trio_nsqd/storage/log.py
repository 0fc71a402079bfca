"""One lane of a topic: its segments, read by position."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import attrgetter

import trio

from trio_nsqd.storage.cache import Shelf
from trio_nsqd.storage.rows import LogRow
from trio_nsqd.storage.run import Gap, Run
from trio_nsqd.storage.segment import NEAR, Segment
from trio_nsqd.storage.volume import Volume

_RETRY = 0.25
_first = attrgetter("first")


class Log:
    def __init__(self, volume: Volume, topic: int, name: str, row: LogRow, segments: list[Segment]) -> None:
        self.volume = volume
        self.topic, self.name = topic, name
        self.start, self.end, self.bytes = row.start, row.end, row.bytes
        self.latest, self.eras = row.latest, row.eras
        self.segments = segments
        self.active: Segment | None = None  # the last segment, while it takes appends
        self.fresh: Sequence[Run] = ()  # what was just committed, while channels are being told of it
        self.synced = True
        self.shelf = Shelf(volume.cache)
        self._serial = max([row.serial, *(segment.serial + 1 for segment in segments)])
        self._sealed = self._serial  # files below this serial will never grow
        self._loading: dict[int, dict[Callable[[], None], None]] = {}

    def row(self) -> LogRow:
        serial = self.active.serial if self.active else self._sealed
        self.eras = [era for era in self.eras if era.end > self.start]
        return LogRow(self.start, self.end, self.bytes, serial, self.synced, self.latest, [*self.eras])

    def new_segment(self, first: int) -> Segment:
        self._serial += 1
        return Segment(self.topic, first, self._serial - 1)

    def seal(self) -> None:
        """Append no more to the active segment."""
        if self.active:
            self.active.forget_marks()
            self._sealed, self.active = self.active.serial + 1, None

    def read(self, position: int, retry: Callable[[], None], ahead: int = NEAR) -> Run | Gap | None:
        """The run that holds `position`. None means it has to come from disk: `retry` is called when it has."""
        found = self._read_nowait(position, ahead)
        if found is None:
            if position not in self._loading:
                self._loading[position] = {}
                self.volume.nursery.start_soon(self._load_for_waiters, position, ahead)
            self._loading[position][retry] = None
        return found

    async def fetch(self, position: int, ahead: int = NEAR) -> Run | Gap:
        """The same, for those who can wait. Raises OSError."""
        await trio.lowlevel.checkpoint()
        return self._read_nowait(position, ahead) or await self._load(position, ahead)

    def _locate(self, position: int) -> Segment | Gap:
        index = bisect_right(self.segments, position, key=_first)
        if index and position < self.segments[index - 1].end:
            return self.segments[index - 1]
        end = self.segments[index].first if index < len(self.segments) else self.end
        return Gap(position, max(end, position + 1), "their segment is missing or cut short")

    def _read_nowait(self, position: int, ahead: int) -> Run | Gap | None:
        for run in self.fresh:
            if run.first <= position < run.end:
                return run
        if found := self.shelf.find(position):
            return found
        segment = self._locate(position)
        if isinstance(segment, Gap):
            return segment
        if position in self._loading:
            return None
        try:
            found = segment.read(self.volume.disk, position, ahead, wait=False)
        except OSError:
            return None
        self.shelf.add(found)
        return found

    async def _load(self, position: int, ahead: int) -> Run | Gap:
        disk = self.volume.disk
        while isinstance(segment := self._locate(position), Segment):
            found = await disk.run(lambda: segment.read(disk, position, ahead))
            if self._locate(position) is segment:  # else it was replaced meanwhile, and a gap means nothing
                self.shelf.add(found)
                return found
        return segment

    async def _load_for_waiters(self, position: int, ahead: int) -> None:
        try:
            await self._load(position, ahead)
        except OSError as error:
            # Not a gap: the messages may well be there once the disk recovers.
            self.volume.health.report(f"read topic {self.name}", error)
            await trio.sleep(_RETRY)
        for retry in self._loading.pop(position):
            retry()
