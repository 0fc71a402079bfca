"""How much of a topic's logs must stay for replay."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

from trio_nsqd.channel.held import Held
from trio_nsqd.channel.waiting import SLICE
from trio_nsqd.model import entries
from trio_nsqd.model.entries import DEAD, DEFERRED, attempts_of, position_of, state_of, time_of
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import Lanes
from trio_nsqd.model.rows import Page, SavedTopic

_SAMPLES = 64  # to a retention period, which is therefore exceeded by a 64th at most
_EFFORT = 10 * SLICE
_RECHECK_MS = 60_000  # at least, for a kept message that is due and that some channel has yet to be given

HeldBetween = Callable[[int, int], Iterator[int]]  # the entries that all channels hold at those positions, in order


class Retention:
    """It samples where each lane has been consumed to, and lets the log go up to where that was `retain` ago.

    A deferred publish counts as consumed once it has been delivered. So that one long delay does not hold the lane
    back, a message due after more than `retain` is passed over, and **kept** by an entry of its own. That entry's
    attempts say whether every channel has had the message, and its time says when to look again.
    """

    def __init__(self, saved: SavedTopic, now: Instant) -> None:
        self.history = saved.row.history
        self._passed = self.history[-1][2] if self.history else saved.row.logs[1].start  # in the deferred lane
        self._kept = Held()
        self._kept.restore([entry for page in saved.kept.values() for entry in page.entries(now.epoch)])
        self.kept_between = self._kept.between

    def clear(self) -> None:
        self.history.clear()
        self._kept.clear()

    def advance(
        self, retain: int, starts: Lanes[int], consumed: Lanes[int], held: HeldBetween, now: Instant
    ) -> tuple[Lanes[int], float]:
        """Where the logs may start, if they keep messages for `retain` ms, and when to ask again."""
        self._passed = min(max(self._passed, starts.deferred), consumed.deferred)
        unfinished = self._pass_delivered(consumed.deferred, retain, held, now)
        self._expire_kept(retain, held, now)
        again = now.seconds if unfinished else self._kept.next_due()
        consumed, history = Lanes(consumed.immediate, self._passed), self.history
        while history and history[0][0] + retain <= now.wall_ms:
            starts = Lanes(*history.pop(0)[1:])
        step = retain // _SAMPLES + 1
        sampled = (now.wall_ms // step + 1) * step
        while history and history[-1][0] >= sampled:
            history.pop()
        # After a seek back, the replayed messages' time starts again.
        history[:] = [(time, min(first, consumed[0]), min(second, consumed[1])) for time, first, second in history]
        if consumed != (history[-1][1:] if history else starts):
            history.append((sampled, *consumed))
        wait = (history[0][0] + retain - now.wall_ms) / 1000 if history else math.inf
        return Lanes(*map(min, starts, consumed)), min(again, now.seconds + wait)

    def _pass_delivered(self, end: int, retain: int, held: HeldBetween, now: Instant) -> bool:
        """Move on to the first message that is to be delivered soon. True if it stopped short, to let other work in."""
        far: dict[int, int] = {}
        looked = 0
        for looked, entry in enumerate(held(self._passed, end), 1):
            undelivered = _is_undelivered(entry)
            if looked > _EFFORT or (undelivered and time_of(entry) <= now.ms + retain):
                end = position_of(entry)
                break
            if undelivered:
                far[position_of(entry)] = entries.moved(entry, time_of(entry) + retain // _SAMPLES + 1000, DEFERRED)
        known = {*map(position_of, self._kept.between(self._passed, end))}
        self._kept.add([entry for position, entry in far.items() if position < end and position not in known], DEFERRED)
        self._passed = end
        return looked > _EFFORT

    def _expire_kept(self, retain: int, held: HeldBetween, now: Instant) -> None:
        self._kept.promote(now.ms, SLICE)
        self._kept.take_ready(due := [*islice(self._kept.ready(), SLICE)])
        renewed = []
        for entry in due:
            if not attempts_of(entry):
                waiting = any(map(_is_undelivered, held(at := position_of(entry), at + 1)))
                entry = entries.moved(entry, now.ms + (max(retain, _RECHECK_MS) if waiting else retain), DEFERRED)
                renewed.append(entries.with_attempts(entry, not waiting))
        self._kept.add(renewed, DEFERRED)

    def take_changes(self, now: Instant) -> dict[int, Page | None]:
        return {number: Page(some, now.epoch) if some else None for number, some in self._kept.take_changes().items()}


def _is_undelivered(entry: int) -> bool:
    return not attempts_of(entry) and state_of(entry) != DEAD
