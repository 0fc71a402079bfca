"""Giving a topic's segments back, after the checkpoint that says they are no longer needed."""

import math
from collections.abc import Callable
from functools import partial

import trio

from trio_nsqd.broker.checkpoints import Sequel
from trio_nsqd.broker.scanner import Alarm, Scanner
from trio_nsqd.log.log import Log
from trio_nsqd.log.segments import Plan
from trio_nsqd.log.stragglers import Pins
from trio_nsqd.model.lanes import Lanes

_PATIENCE = 4.0  # most stragglers finish by themselves, and need no copying


class Reclaimer:
    """`changed` asks for the topic to be in the next checkpoint, which calls `plan` again."""

    def __init__(self, scanner: Scanner, logs: Lanes[Log], pins: Pins, changed: Callable[[], None]) -> None:
        self._logs, self._pins, self._changed = logs, pins, changed
        self._alarm = Alarm(scanner, lambda _: changed())
        self._rewrite_at = math.inf  # when segments that only stragglers hold are to be cut down

    def plan(self, now: float) -> Sequel | None:
        """Call it as the topic's rows are made. Returns what to do once those are stored, if anything."""
        if rewrite := now >= self._rewrite_at:
            self._rewrite_at = math.inf
        plans, unjudged = zip(*(log.plan(self._pins, rewrite=rewrite) for log in self._logs), strict=True)
        if any(unjudged):
            self._rewrite_at = min(self._rewrite_at, now + _PATIENCE)
        self._alarm.set(self._rewrite_at)
        return partial(self._carry_out, plans) if any(plans) else None

    async def _carry_out(self, plans: tuple[Plan, ...], stored: bool) -> None:
        for log, plan in zip(self._logs, plans, strict=True):
            if not stored:
                log.give_up(plan)
                self._changed()
            elif not await log.carry_out(plan):
                self._alarm.set(trio.current_time() + _PATIENCE)
