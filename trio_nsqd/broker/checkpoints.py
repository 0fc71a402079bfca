"""Storing what changed, a few times a second, in one transaction."""

from typing import TYPE_CHECKING

import trio

from trio_nsqd.storage.rows import Changes
from trio_nsqd.storage.store import Store
from trio_nsqd.wakeup import Wakeup

if TYPE_CHECKING:
    from trio_nsqd.broker.topic import Topic

_INTERVAL = 0.25
_TOPICS_AT_ONCE = 200


class Checkpoints:
    """Checkpoints are numbered. A change made now is stored by number `next`, or by a later one."""

    def __init__(self, store: Store, nursery: trio.Nursery) -> None:
        self.next = 1
        self._store, self._nursery = store, nursery
        self._stored = 0
        self._error: OSError | None = None
        self._topics: dict[Topic, None] = {}
        self._changes: Changes = {}
        self._due, self._urgent = Wakeup(), Wakeup()
        self._ended = trio.Event()
        self._lock = trio.Lock()
        store.volume.ids.on_low = self._due.ring

    def include(self, topic: "Topic") -> None:
        self._topics[topic] = None
        self._due.ring()

    def delete(self, keys: list[str]) -> None:
        if keys:
            self._changes |= dict.fromkeys(keys)
            self._due.ring()

    def hurry(self) -> None:
        self._due.ring()
        self._urgent.ring()

    async def reach(self, number: int) -> None:
        """Wait until that checkpoint is on disk, and hurry it along. Raises OSError if it fails."""
        while self._stored < number:
            if self.next <= number or not self._lock.locked():
                self.hurry()
            await self._ended.wait()
            if self._error and self.next > number:
                raise OSError(*self._error.args)

    async def run(self) -> None:
        while True:
            await self._due.wait()
            with trio.move_on_after(_INTERVAL):
                await self._urgent.wait()
            if not await self.take():
                self._due.ring()

    async def take(self, *, last: bool = False) -> bool:
        async with self._lock:
            number, self.next = self.next, self.next + 1
            topics, self._topics = self._topics, {}
            plans = {}
            for index, topic in enumerate(topics, 1):
                if not topic.deleted:
                    plans[topic] = topic.snapshot(self._changes)
                if index % _TOPICS_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
            changes, self._changes = self._changes, {}
            try:
                await self._store.save(changes, last=last)
            except OSError as error:
                self._error = error
            else:
                self._stored, self._error = number, None
            self._ended.set()
            self._ended = trio.Event()
        for topic, plan in plans.items():
            if any(plan) and self._error:
                topic.retention.abandon(plan)
                topic.changed()
            elif any(plan) and not last:
                self._nursery.start_soon(topic.retention.carry_out, plan)
        return not self._error
