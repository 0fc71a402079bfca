"""Timeouts for peers. Unlike Trio's they let input in first, so that a peer is not blamed for the daemon's freeze."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from trio_nsqd.clock import let_input_in

_LEAST_PAUSE = 0.1  # between looks at all the deadlines, however many are about to pass


class Timeouts:
    """One task watches them all: a task for each would slow a short HTTP connection by a third."""

    def __init__(self) -> None:
        self._deadlines: dict[trio.CancelScope, float] = {}
        self._alarm = trio.CancelScope()

    @contextmanager
    def move_on_after(self, seconds: float) -> Iterator[trio.CancelScope]:
        with trio.CancelScope() as scope:
            self.move(scope, trio.current_time() + seconds)
            try:
                yield scope
            finally:
                del self._deadlines[scope]

    def move(self, scope: trio.CancelScope, deadline: float) -> None:
        """Give a block that is under way another deadline."""
        self._deadlines[scope] = deadline
        if deadline < self._alarm.deadline:
            self._alarm.deadline = deadline

    def left(self, scope: trio.CancelScope) -> float:
        return self._deadlines[scope] - trio.current_time()

    async def run(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            now = trio.current_time()
            await let_input_in(self._alarm.deadline)
            earliest = math.inf
            for scope, deadline in self._deadlines.items():
                if deadline <= now:
                    scope.cancel()
                elif deadline < earliest:
                    earliest = deadline
            self._alarm = trio.CancelScope(deadline=max(earliest, trio.current_time() + _LEAST_PAUSE))
