"""The node's unit of work.

In a turn, every ready connection is read. Then what they published is committed together, and each channel that
changed is advanced once.
"""

from collections.abc import Callable
from typing import Protocol

import trio

from trio_nsqd.broker.fuse import Fuse
from trio_nsqd.clock import Clock
from trio_nsqd.model.instant import Instant
from trio_nsqd.wakeup import Wakeup

LONGEST_GATHERING = 0.005
_LONGEST_ALONE = 0.001  # of turns that give no other task any work
_LONGEST_TURN = 0.005  # of reading, and again of advancing, before other tasks run


class Advanced(Protocol):
    def advance(self, now: Instant) -> bool:
        """True if it gave a pump work."""

    def would_gain_by_waiting(self) -> bool: ...


class Committing(Protocol):
    task_has_work: bool

    def end_turn(self) -> bool:
        """True if its task should run before the next turn."""


class Turn:
    """The poller brackets its reads with `begin` and `end`. For work that arises elsewhere, `run` does."""

    def __init__(self, clock: Clock, fuse: Fuse) -> None:
        self._clock, self._seconds, self._fuse = clock, clock.seconds, fuse
        self._committers: list[Committing] = []
        self._due: dict[Advanced, None] = {}
        self._gathering: dict[Advanced, None] = {}
        self._began = self._gathered_by = self._shared_at = 0.0
        self._open = self._saturated = False
        self._is_busy: Callable[[], bool] = lambda: False
        self._wanted, self._waiting_for_sync = Wakeup(), Wakeup()

    def judge_load_by(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy

    def commit_with(self, committer: Committing) -> None:
        self._committers.append(committer)

    def want(self) -> None:
        """See that a turn ends soon."""
        if not self._open:
            self._wanted.ring()

    def schedule(self, channel: Advanced) -> None:
        self._due[channel] = None
        if not self._open:
            self._wanted.ring()

    def begin(self) -> None:
        self._open, self._began = True, self._clock.read().seconds

    def note_input(self) -> None:
        self._clock.read()

    def is_long(self) -> bool:
        """Whether it is time that other tasks ran."""
        return self._clock.read().seconds > self._began + _LONGEST_TURN

    def end(self, saturated: bool) -> bool:
        """True if other tasks should run before the next turn.

        While the poller is `saturated`, deliveries may gather: it promises to end another turn soon.
        """
        self._open, self._saturated, shares = True, saturated, self._fuse.blown
        try:
            if not shares:
                committing = False
                for committer in self._committers:
                    shares |= committer.end_turn()
                    committing |= committer.task_has_work
                if self._due or self._gathering:
                    shares |= self._advance(committing=committing)
        except Exception as error:
            self._fuse.blow(error)
            shares = True
        self._open = False
        if shares or (saturated and self._began > self._shared_at + _LONGEST_ALONE):
            self._shared_at = self._began
            return True
        return False

    def _advance(self, *, committing: bool) -> bool:
        """True if it gave another task work."""
        now, gathering = self._clock.read(), self._gathering
        due, self._due = self._due, {}
        if not gathering:
            self._gathered_by = now.seconds + LONGEST_GATHERING
        # Input pauses while publishers wait for a sync, and that does not make a busy node idle.
        busy = self._saturated or (committing and self._is_busy())
        if not (may_wait := busy and now.seconds < self._gathered_by):
            due |= gathering
            gathering.clear()
        channels, delivered, stop_at = iter(due), False, now.seconds + _LONGEST_TURN
        for channel in channels:
            if may_wait and channel.would_gain_by_waiting():
                gathering[channel] = None
                continue
            gathering.pop(channel, None)
            delivered |= channel.advance(now)
            if self._seconds() > stop_at:
                self._due = dict.fromkeys(channels) | self._due
        if self._due:
            self._wanted.ring()
        elif gathering and not self._saturated:
            self._waiting_for_sync.ring()
        return delivered or bool(self._due)

    async def limit_gathering(self) -> None:
        """However long a sync takes."""
        while True:
            await self._waiting_for_sync.wait()
            await trio.sleep_until(self._gathered_by)
            if self._gathering:
                self.want()

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            if self._is_busy():  # a commit may have just ended, so let the poller see if its publishers are back
                await trio.lowlevel.checkpoint()
            self.begin()
            self.end(self._saturated)
