"""What a topic and a channel have in common: messages that wait in the topic's logs."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.held import Held
from trio_nsqd.logs import logger
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.rows import ChannelRow, TopicRow
from trio_nsqd.storage.run import Gap, Run, lane_of

if TYPE_CHECKING:
    from trio_nsqd.broker.broker import Broker

SLICE = 2000  # messages handled one by one before other tasks get a turn


class Queue(ABC):
    def __init__(self, broker: "Broker", label: str, logs: Sequence[Log], row: TopicRow | ChannelRow) -> None:
        self.broker = broker
        self.label = label
        self.logs = logs
        self.lanes = [Backlog(lane.spans, lane.bytes) for lane in row.backlog]
        self.held = Held()  # a topic's stays empty
        self.paused = row.paused
        self.overrides = row.settings
        self.dropped: Counter[str] = Counter()
        self.message_count = 0
        self.deleted = False
        self.alarm = math.inf
        self.created_in = 0  # the checkpoint that first stores it
        self._waiting_since = row.waiting_since
        self._timed_head: int | None = None

    @abstractmethod
    def advance(self) -> None:
        """Do whatever the present state calls for. Safe to call at any time."""

    @abstractmethod
    def changed(self) -> None:
        """Note that a checkpoint is due."""

    @abstractmethod
    def tick(self, now: float) -> None:
        """The scanner's call, when a time given to `wake_at` has come. It forgets any later ones."""

    def wake_at(self, when: float) -> None:
        self.broker.scanner.schedule(self, when)

    async def stored(self) -> None:
        """Wait until its creation is on disk. Raises OSError."""
        await self.broker.checkpoints.reach(self.created_in)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self.changed()
        self.advance()

    @property
    def waiting_bytes(self) -> int:
        return self.lanes[0].bytes + self.lanes[1].bytes + self.held.bytes

    def drop(self, cause: str, count: int) -> None:
        if count:
            self.dropped[cause] += count
            self.broker.dropped[cause] += count
            self.changed()

    def head(self, lane: int, ahead: int) -> tuple[Run, int, int] | None:
        """The run at the head of a backlog, and the span of it that is waiting.

        None if there is nothing, or nothing until it has been read; `advance` is then called.
        """
        backlog = self.lanes[lane]
        while backlog.spans:
            start, end = backlog.spans[0]
            run = self.logs[lane].read(start, self.advance, ahead)
            if run is None:
                break
            if end > run.end:
                end = run.end
            if isinstance(run, Run):
                return run, start, end
            backlog.take(end - start)
            self.lose(run, end - start)
        return None

    def run_at(self, position: int) -> Run | Gap | None:
        return self.logs[lane_of(position)].read(position, self.advance)

    def lose(self, gap: Gap, count: int) -> None:
        logger.error("%s lost %d messages: %s", self.label, count, gap.cause)
        self.drop("damaged", count)

    def append(self, start: int, end: int, size: int) -> None:
        """Add messages that were published just now."""
        lane = lane_of(start)
        if not self.lanes[0].count and not self.lanes[lane].count:
            self._timed_head, self._waiting_since = start, self.broker.wall.ms()
        self.lanes[lane].add(start, end, size)

    def waiting_since(self) -> int | None:
        """When the head of the backlog was published, in wall-clock ms; while it is read, the last known."""
        backlog = self.lanes[0] if self.lanes[0].count else self.lanes[1]
        if not backlog.count:
            return None
        head = backlog.spans[0][0]
        if head != self._timed_head and isinstance(run := self.run_at(head), Run):
            self._timed_head, self._waiting_since = head, run.timestamp(head) // 1_000_000
        return self._waiting_since or None
