"""The messages that wait in a topic or a channel, and the limits that drop them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice, takewhile
from typing import NamedTuple, Protocol

from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.channel.held import Held
from trio_nsqd.model import spans
from trio_nsqd.model.entries import (
    DEAD,
    DEFERRED,
    READY,
    attempts_of,
    lowest_at,
    pack,
    position_of,
    size_of,
    state_of,
    time_of,
)
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import END, LANE_LENGTH, STARTS, Lanes
from trio_nsqd.model.rows import SpansRow
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.model.standing import FRESH, Standing, State, Survey, due_ns

SLICE = 2000  # messages that are handled one by one before other work gets a turn
READ_AHEAD = 128 << 10
_READS_AT_ONCE = 16
_STATE_NAMES: dict[int, State] = {READY: "ready", DEFERRED: "deferred", DEAD: "dead"}

OnDrop = Callable[[str, int, Gap | None], None]  # the cause, how many, and for damage what was found


class Source(Protocol):
    """Where the messages themselves are."""

    def read(self, position: int, ahead: int = 0) -> Run | Gap | None:
        """What is at `position`, and perhaps `ahead` bytes more. None means that it has been sent for."""


class _Oldest(NamedTuple):
    """The oldest waiting message of a lane."""

    timestamp: int
    position: int
    held: bool
    found: Run | Gap
    backlog: Backlog


class Waiting:
    """A backlog for each lane and, in a channel, the held entries.

    A method that needs a message from disk does what it can without, and is called again once that has been read.
    One that stops to let other work in says so in its result.
    """

    def __init__(self, source: Source, on_drop: OnDrop, backlogs: Iterable[SpansRow], replayed_at: int = 0) -> None:
        self.backlogs = Lanes(*(Backlog(row.spans, row.bytes) for row in backlogs))
        self.held = Held()
        self.dropped: Counter[str] = Counter()
        self.replayed_at = replayed_at  # wall-clock ms, from which all that is in a backlog counts as waiting anew
        self._read, self._on_drop = source.read, on_drop
        # A stamp in the future says nothing of a message's age, but all below that position were waiting at that ms.
        self._misdated_below = self._misdated_seen = 0
        self._timed_head = -1, 0  # a position, and when it was published

    def rows(self) -> list[SpansRow]:
        return [SpansRow([*backlog.spans], backlog.bytes) for backlog in self.backlogs]

    @property
    def unread_count(self) -> int:
        return self.backlogs.immediate.count + self.backlogs.deferred.count

    @property
    def bytes(self) -> int:
        return self.backlogs.immediate.bytes + self.backlogs.deferred.bytes + self.held.bytes

    def drop(self, cause: str, count: int, gap: Gap | None = None) -> None:
        """Count messages that the caller has taken out, and that will not be delivered."""
        if count:
            self.dropped[cause] += count
            self._on_drop(cause, count, gap)

    def first_from(self, position: int, states: Collection[State]) -> int:
        """A position from that one on, before which nothing waits in those states. END if nothing more does."""
        held, ready, deferred = self.held, "ready" in states, "deferred" in states
        backlogs = (backlog for backlog, wanted in zip(self.backlogs, (ready, deferred), strict=True) if wanted)
        firsts = [next(backlog.between(position, END), (END,))[0] for backlog in backlogs]
        if "dead" in states:
            firsts += map(position_of, held.scan(position, 1, dead=True)[0])
        if (ready and held.ready_count) or (deferred and held.deferred_count):
            living, resume = held.scan(position, 1 if ready and deferred else SLICE, dead=False)
            firsts.append(next((position_of(e) for e in living if _STATE_NAMES[state_of(e)] in states), resume))
        return min(firsts, default=END)

    def survey(self, start: int, end: int, dues: Sequence[int], now: Instant) -> Survey:
        """How the messages at those positions stand. `dues` are the log's for them."""
        survey: Survey = [None] * (end - start)
        for low, high in self.backlogs.at(start).between(start, end):
            part = slice(low - start, high - start)
            survey[part] = [Standing("deferred", 0, due_ns(due)) for due in dues[part]] or [FRESH] * (high - low)
        epoch = now.epoch
        for entry in self.held.between(start, end):
            due = due_ns(time_of(entry) + epoch) if (state := state_of(entry)) == DEFERRED else None
            survey[position_of(entry) - start] = Standing(_STATE_NAMES[state], attempts_of(entry), due)
        return survey

    def remove(self, sizes: dict[int, int], cause: str) -> int:
        """Drop those that wait of some nearby positions, given in order with their sizes. Returns how many."""
        low, high = spans.around(sizes)
        held = [entry for entry in self.held.between(low, high) if position_of(entry) in sizes]
        self.held.remove(held)
        self.drop(cause, count := len(held) + self.backlogs.at(low).remove(sizes))
        return count

    def note_replay(self, now: Instant) -> None:
        self.replayed_at, self._misdated_below = now.wall_ms, 0

    def head(self, backlog: Backlog, ahead: int = READ_AHEAD) -> tuple[Run, int, int] | None:
        """The run at the head of a backlog, and the span of it that is waiting. Lost messages are dropped."""
        while backlog.count:
            start, end = backlog.spans[0]
            if (run := self._read(start, ahead)) is None:
                break
            if end > run.end:
                end = run.end
            if isinstance(run, Run):
                return run, start, end
            backlog.take(end - start)
            self.drop("damaged", end - start, run)
        return None

    def head_published_at(self, backlog: Backlog) -> int | None:
        """The wall-clock ms at which a backlog's first message was published, unless that has yet to be read."""
        if backlog.count and (head := backlog.start(0)) != self._timed_head[0]:
            if not isinstance(run := self._read(head), Run):
                return None
            self._timed_head = head, run.timestamp(head) // 1_000_000
        return self._timed_head[1] if backlog.count else None

    def hold_deferred(self, now: Instant) -> int:
        """Move a slice of deferred publishes from their backlog to the heap. Returns how many."""
        backlog, epoch, floor, moved = self.backlogs.deferred, now.epoch, self.replayed_at, 0
        while moved < SLICE and (head := self.head(backlog)):
            run, start, end = head
            end = min(end, start + SLICE - moved)
            part = slice(start - run.first, end - run.first)
            messages = zip(run.dues[part], range(start, end), run.sizes[part], strict=True)
            self.held.add(
                [pack(max(due, floor) - epoch, at, size, 0, DEFERRED) for due, at, size in messages], DEFERRED
            )
            backlog.take(end - start, run.bytes_to(end) - run.bytes_to(start))
            moved += end - start
        return moved

    def _drop_head(self, backlog: Backlog, run: Run, start: int, end: int, cause: str) -> None:
        backlog.take(end - start, run.bytes_to(end) - run.bytes_to(start))
        self.drop(cause, end - start)

    def expire(self, ttl_ms: int, now: Instant) -> tuple[bool, float]:
        """Drop what has been ready for too long. Returns whether what is next is fresh, and when to call again."""
        held, backlog, cutoff = self.held, self.backlogs.immediate, now.ms - ttl_ms
        again = math.inf
        if held.ready_count:
            stale = [*islice(takewhile(lowest_at(cutoff).__gt__, held.ready()), SLICE)]
            held.take_ready(stale)
            self.drop("ttl", len(stale))
            if (oldest := next(held.ready(), None)) is not None:
                again = now.seconds + max(time_of(oldest) - cutoff + 1, 0) / 1000
        cutoff = now.wall_ms - ttl_ms
        for _ in range(_READS_AT_ONCE):
            if not (head := self.head(backlog)):
                return again > now.seconds and not backlog.count, again
            run, start, end = head
            since = max(run.timestamp(start) // 1_000_000, self.replayed_at)
            if since > now.wall_ms and start >= self._misdated_below:
                self._misdated_below, self._misdated_seen = backlog.spans[-1][1], now.ms
            if start < self._misdated_below:
                if (left := self._misdated_seen + ttl_ms - now.ms) < 0:
                    self._drop_head(backlog, run, start, min(end, self._misdated_below), "ttl")
                    continue
                again = min(again, now.seconds + (left + 1) / 1000)
            if since >= cutoff:
                return again > now.seconds, min(again, now.seconds + (since - cutoff + 1) / 1000)
            self._drop_head(backlog, run, start, run.first_since(cutoff * 1_000_000, start + 1, end), "ttl")
        return False, now.seconds

    def keep_count(self, most: int, backlogs: Iterable[Backlog]) -> None:
        """Keep the newest `most` of the ready entries and those backlogs, which bounds an ephemeral queue."""
        excess = self.held.ready_count + sum(backlog.count for backlog in backlogs) - most
        if excess > 0:
            self.drop("ephemeral_overflow", excess)
            self.held.take_ready(again := [*islice(self.held.ready(), excess)])
            excess -= len(again)
            for backlog in backlogs:
                backlog.take(count := min(excess, backlog.count))
                excess -= count

    def keep_bytes(self, allowance: int) -> bool:
        """Drop the oldest, in whatever state, down to `allowance` bytes. True if there is more to do at once."""
        for _ in range(_READS_AT_ONCE):
            if (excess := self.bytes - allowance) <= 0 or not (candidates := self._oldest_of_each_lane()):
                return False
            oldest, *other = sorted(candidates, key=lambda candidate: candidate[:2])
            horizon = other[0].timestamp if other else math.inf  # from then on, the other lane's message is older
            if oldest.held:
                self._drop_held(oldest, excess, horizon)
            elif head := self.head(oldest.backlog):
                run, start, end = head
                enough = bisect_left(range(start, end), run.bytes_to(start) + excess, key=run.bytes_to)
                older = bisect_left(range(start, end), horizon + 1, lo=1, key=run.timestamp)
                self._drop_head(oldest.backlog, run, start, start + min(enough, older), "max_bytes")
        return True

    def _oldest_of_each_lane(self) -> list[_Oldest]:
        """Empty if one has yet to be read."""
        candidates = []
        for backlog, lane_start in zip(self.backlogs, STARTS, strict=True):
            position = backlog.start(lane_start + LANE_LENGTH)
            if (entry := next(self.held.between(lane_start, position), None)) is not None:
                position = position_of(entry)
            elif not backlog.count:
                continue
            if (found := self._read(position)) is None:
                return []
            timestamp = found.timestamp(position) if isinstance(found, Run) else 0
            candidates.append(_Oldest(timestamp, position, entry is not None, found, backlog))
        return candidates

    def _drop_held(self, oldest: _Oldest, excess: int, horizon: float) -> None:
        found, victims = oldest.found, []
        end = min(oldest.backlog.start(found.end), found.end)
        for victim in islice(self.held.between(oldest.position, end), SLICE // 4):
            if excess <= 0 or (isinstance(found, Run) and found.timestamp(position_of(victim)) > horizon):
                break
            victims.append(victim)
            excess -= size_of(victim)
        self.held.remove(victims)
        self.drop("max_bytes", len(victims))
