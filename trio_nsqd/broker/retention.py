"""How much of a topic's logs must stay, and giving back the rest."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

import trio

from trio_nsqd.storage.entries import attempts_of, position_of
from trio_nsqd.storage.reclaim import Plan, Reclaimer
from trio_nsqd.storage.rows import TopicRow

if TYPE_CHECKING:
    from trio_nsqd.broker.topic import Topic

_PATIENCE, _EPHEMERAL_PATIENCE = 4.0, 0.1  # most stragglers finish by themselves, and need no copying
_SAMPLES = 64  # to a retention period, which is therefore exceeded by a 64th at most


class Retention:
    def __init__(self, topic: "Topic", row: TopicRow) -> None:
        self._topic = topic
        self._reclaimers = [Reclaimer(*lane) for lane in zip(topic.logs, topic.committers, strict=True)]
        self.history = row.history
        self._rewrite_at = math.inf
        self.lock = trio.Lock()  # held while files are being removed

    def _consumed(self) -> list[int]:
        """For each lane, the position below which every channel has had every message."""
        topic = self._topic
        queues = [topic, *topic.channels.values()]
        return [min(queue.lanes[lane].start(log.end) for queue in queues) for lane, log in enumerate(topic.logs)]

    def _retained(self, consumed: list[int], retain: int) -> tuple[list[int], float]:
        """Where those positions were `retain` ms ago, and how many seconds until that answer changes."""
        topic, history = self._topic, self.history
        for channel in topic.channels.values():  # a deferred publish is had when it is delivered, not sooner
            held = channel.held.between(topic.logs[1].start, consumed[1])
            consumed[1] = next((position_of(entry) for entry in held if not attempts_of(entry)), consumed[1])
        now, step = topic.broker.wall.ms(), retain // _SAMPLES + 1
        starts = [log.start for log in topic.logs]
        while history and history[0][0] + retain <= now:
            starts = list(history.pop(0)[1:])
        sampled = (now // step + 1) * step
        while history and history[-1][0] >= sampled:
            history.pop()
        # After a seek back, the replayed messages' time starts again.
        history[:] = [(time, min(first, consumed[0]), min(second, consumed[1])) for time, first, second in history]
        if consumed != (list(history[-1][1:]) if history else starts):
            history.append((sampled, consumed[0], consumed[1]))
        wait = (history[0][0] + retain - now) / 1000 if history else math.inf
        return list(map(min, starts, consumed)), wait

    def plan(self, now: float) -> tuple[list[Plan], float]:
        """Raise each log's start as far as it may go. Returns what that frees, and when to ask again."""
        topic = self._topic
        starts, again = self._consumed(), math.inf
        if topic.settings.retain and not topic.ephemeral:
            starts, wait = self._retained(starts, round(topic.settings.retain * 1000))
            again = now + wait
        else:
            self.history.clear()
        flying: list[int] | None = None

        def pins(start: int, end: int) -> Iterator[int]:
            nonlocal flying
            channels = topic.channels.values()
            yield from chain.from_iterable(channel.held.between(start, end) for channel in channels)
            if flying is None:
                flying = [entry for channel in channels for entry in channel.flight.entries()]
            yield from (entry for entry in flying if start <= position_of(entry) < end)

        plans, rewrite = [], now >= self._rewrite_at
        if rewrite:
            self._rewrite_at = math.inf
        for log, reclaimer, start in zip(topic.logs, self._reclaimers, starts, strict=True):
            log.start = max(log.start, start)
            again = min(again, reclaimer.roll_if_consumed(now))
            plan, unjudged = reclaimer.plan(pins, rewrite=rewrite)
            plans.append(plan)
            if unjudged:
                self._rewrite_at = min(self._rewrite_at, now + (_EPHEMERAL_PATIENCE if topic.ephemeral else _PATIENCE))
        if topic.reserved:
            topic.reserved = [part for part in topic.reserved if part.end > topic.log_at(part.start).start]
        return plans, min(again, self._rewrite_at)

    async def carry_out(self, plans: list[Plan]) -> None:
        async with self.lock:
            for reclaimer, plan in zip(self._reclaimers, plans, strict=True):
                if plan and not self._topic.deleted and not await reclaimer.carry_out(plan):
                    self._topic.wake_at(trio.current_time() + _PATIENCE)

    def abandon(self, plans: list[Plan]) -> None:
        """The checkpoint that would have allowed these failed."""
        for reclaimer, plan in zip(self._reclaimers, plans, strict=True):
            if plan:
                reclaimer.busy = False
