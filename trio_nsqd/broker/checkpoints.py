"""Storing what changed, a few times a second, in one transaction."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from trio_nsqd.log.store import Store
from trio_nsqd.model.rows import Changes
from trio_nsqd.wakeup import Wakeup

_INTERVAL = 0.4
_LONGEST_SLICE = 0.005

Sequel = Callable[[bool], Awaitable[None]]  # what to do after a checkpoint, told whether it is on disk


class Changed(Protocol):
    def snapshot(self, changes: Changes) -> Sequel | None:
        """Add its rows that changed."""


class Checkpoints:
    """Checkpoints are numbered. A change made now is stored by number `next`, or by a later one."""

    def __init__(self, store: Store) -> None:
        self.next = 1
        self._store, self._nursery = store, store.nursery
        self._stored = 0
        self._error: OSError | None = None
        self._changed: dict[Changed, None] = {}
        self._changes: Changes = {}
        self._due, self._urgent = Wakeup(), Wakeup()
        self._ended = trio.Event()
        self._lock = trio.Lock()

    def include(self, changed: Changed) -> None:
        self._changed[changed] = None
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

    async def save(self) -> None:
        """Wait until every change so far is on disk. Raises OSError."""
        await self.reach(self.next)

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
            node, changed, self._changed = self._store.begin_checkpoint(last=last), self._changed, {}
            sequels, pause_at = [], trio.current_time() + _LONGEST_SLICE
            for topic in changed:
                sequels.append(topic.snapshot(self._changes))
                if trio.current_time() > pause_at:
                    await trio.lowlevel.checkpoint()
                    pause_at = trio.current_time() + _LONGEST_SLICE
            changes, self._changes = self._changes, {}
            try:
                await self._store.save(changes, node)
            except OSError as error:
                self._error = error
            else:
                self._stored, self._error = number, None
            self._ended.set()
            self._ended = trio.Event()
        for sequel in filter(None, () if last else sequels):
            self._nursery.start_soon(sequel, not self._error)
        return not self._error
