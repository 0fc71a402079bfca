"""A channel: the state of each of its messages, and every move between states.

A message is in exactly one state, until it is finished or dropped.

    State       Where it is                   Moves to
    ----------  ----------------------------  -----------------------------------------------------------
    ready       The immediate backlog, or     in flight   `advance` finds a consumer with room
                `Held` if it is ready again   dropped     a TTL, a bound, sampling, damage, `skip`, `empty`
    deferred    The deferred backlog, then    ready       its time comes
                `Held`'s heap                 dropped     a cap, damage, `empty`
    in flight   `Flight`, under a lease       finished    `finish`
                                              ready       `requeue`, a timeout, `detach`, a restart
                                              deferred    `requeue` with a delay
                                              dead        in place of those two, after its last attempt
                                              dropped     `empty`
    dead        `Held`                        ready       `revive`
                                              dropped     a cap, `discard`
    finished    Nowhere, but the log may      ready       `replay`
                retain it

`place` adds a message in any state but in flight, and `remove` drops one in any.

Calls only change states. Whoever drives the channel then calls `advance`, which delivers, and calls `expire` at
`next_deadline`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

import attrs
import msgspec

from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.channel.dealer import Dealer
from trio_nsqd.channel.flight import Flight
from trio_nsqd.channel.latency import LatencyWindow
from trio_nsqd.channel.lease import Consumer, Lease
from trio_nsqd.channel.waiting import SLICE, OnDrop, Source, Waiting
from trio_nsqd.model import entries, spans
from trio_nsqd.model.entries import DEAD, DEFERRED, IN_FLIGHT, READY, attempts_of, position_of, state_of, time_of
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import END, Lanes
from trio_nsqd.model.rows import ChannelRow, Page, SavedChannel
from trio_nsqd.model.standing import Standing, State, Survey, due_ns

# go-nsq and pynsq discard a message after five attempts, and a consumer in a crash loop would burn those
# in seconds. So from this attempt on, a lost consumer's message waits out its timeout, as all do in nsqd.
_PATIENT_ATTEMPT = 3


@attrs.frozen(kw_only=True)
class Rules:
    """What a channel's settings, its topic's and the daemon's options come to."""

    max_attempts: int = 0
    ttl_ms: int = 0
    longest_timeout: float = math.inf  # from a delivery, however often it is touched
    metered: bool = False  # whether `unfinished_bytes` is wanted


class Channel:
    def __init__(
        self,
        source: Source,
        on_drop: OnDrop,
        saved: SavedChannel,
        rules: Rules,
        now: Instant,
        latency: LatencyWindow | None = None,
    ) -> None:
        self.paused = saved.row.paused
        self.consumers: dict[Consumer, None] = {}
        self.next_deadline = math.inf
        self.changed = False  # whether `advance` or `expire` has done something that `take_changes` has yet to report
        self.message_count = self.finish_count = self.requeue_count = self.timeout_count = self.replayed_count = 0
        self.latency = latency
        self._waiting = Waiting(source, on_drop, saved.row.backlog, saved.row.replayed_at)
        self._backlogs, self._held = self._waiting.backlogs, self._waiting.held
        self._flight = Flight()
        self._held_back_until = -math.inf
        self._dealer = Dealer(source, self._waiting, self._flight, timestamps=latency is not None)
        self._stale_pages = [number for number in saved.pages if number < 0]
        self.would_gain_by_waiting = self._dealer.would_gain_by_waiting
        self.review = self._dealer.review  # call it when the pump has made room for a consumer
        self.set_rules(rules)
        self._restore([*saved.entries(now.epoch)])

    def _restore(self, saved: list[int]) -> None:
        self._held.restore(saved)
        interrupted = sorted(map(entries.made_ready, (entry for entry in saved if state_of(entry) == IN_FLIGHT)))
        if self._rules.max_attempts:  # the daemon's own stop is no failure of theirs
            interrupted = [entries.with_attempts(entry, max(attempts_of(entry) - 1, 0)) for entry in interrupted]
        self._held.add(interrupted, READY)
        if not all(map(attempts_of, self._held.ready())):
            self._dealer.put_held_first()

    def set_rules(self, rules: Rules) -> None:
        self._rules = rules
        self._flight.meter(rules.metered)

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def hold_back(self, until: float) -> None:
        """Deliver nothing before then. Unlike a pause, it is not stored."""
        self._held_back_until = until

    # What it holds

    @property
    def depth(self) -> int:
        return self._backlogs.immediate.count + self._held.ready_count

    @property
    def deferred_count(self) -> int:
        return self._backlogs.deferred.count + self._held.deferred_count

    @property
    def in_flight_count(self) -> int:
        return self._flight.count

    @property
    def dead_count(self) -> int:
        return self._held.dead_count

    @property
    def unfinished_bytes(self) -> int:
        return self._waiting.bytes + self._flight.bytes

    @property
    def dropped(self) -> dict[str, int]:
        return dict(self._waiting.dropped)

    @property
    def deliveries_by_nearness(self) -> Sequence[int]:
        return self._dealer.by_nearness

    def backlog_start(self, lane: int, default: int) -> int:
        return self._backlogs[lane].start(default)

    def count_from(self, position: int) -> int:
        """How much of the immediate backlog is at or past `position`."""
        return self._backlogs.immediate.count - self._backlogs.immediate.count_below(position)

    def oldest_age(self, now: Instant) -> float:
        """How many seconds the longest-waiting ready message has waited."""
        ages = [0]
        if since := self._waiting.head_published_at(self._backlogs.immediate):
            ages.append(now.wall_ms - max(since, self._waiting.replayed_at))
        if (entry := next(self._held.ready(), None)) is not None:
            ages.append(now.ms - time_of(entry))
        return max(ages) / 1000

    def held_between(self, start: int, end: int) -> Iterator[int]:
        """The entries of its deferred, dead and ready-again messages at those positions, in order."""
        return self._held.between(start, end)

    def pins(self, start: int, end: int) -> Iterator[int]:
        """The entries of all messages there that it still needs, apart from its backlogs."""
        return chain(self._held.between(start, end), self._flight.pins(start, end))

    def first_from(self, position: int, states: Collection[State]) -> int:
        """A position from that one on, before which it has nothing in those states. END if it has no more."""
        flying = self._flight.pins(position, END) if "in_flight" in states else ()
        return min(self._waiting.first_from(position, states), next(map(position_of, flying), END))

    def survey(self, start: int, end: int, dues: Sequence[int], now: Instant) -> Survey:
        """How the messages at those positions stand. `dues` are the log's for them."""
        survey, epoch = self._waiting.survey(start, end, dues, now), now.epoch
        for id, lease in self._flight.between(start, end):
            due = due_ns(int(lease.deadline * 1000) + epoch)
            survey[lease.position_of(id) - start] = Standing("in_flight", lease.attempts, due)
        return survey

    # Messages arrive

    def add(self, lane: int, start: int, end: int, size: int) -> bool:
        """Take messages that were published just now. False if `advance` would have nothing to do about them."""
        self._backlogs[lane].add(start, end, size)
        self.message_count += end - start
        return bool(self._dealer.line or lane or self._rules.ttl_ms)

    def add_backlogs(self, backlogs: Lanes[Backlog]) -> None:
        """Take messages that waited in the topic."""
        for own, given in zip(self._backlogs, backlogs, strict=True):
            own.add_all(given)
            self.message_count += given.count

    def place(self, ready: Backlog, apart: list[int], now: Instant) -> None:
        """Take loaded messages: plain ready ones, and the entries of the rest."""
        self._backlogs.immediate.add_all(ready)
        if ready.count and self._rules.ttl_ms:  # their timestamps may be old, but their wait here begins now
            self._waiting.note_replay(now)
        for state in (READY, DEFERRED, DEAD):
            self._held.add([entry for entry in apart if state_of(entry) == state], state)
        self.message_count += ready.count + len(apart)

    # Consumers come and go

    def attach(self, consumer: Consumer) -> None:
        self.consumers[consumer] = None

    def set_ready(self, consumer: Consumer, count: int, *, closing: bool = False) -> None:
        consumer.ready_count, consumer.closing = count, closing
        self._dealer.review(consumer)

    def detach(self, consumer: Consumer, now: Instant, *, interrupted: bool = False) -> None:
        """Take back its messages. `interrupted` says that the daemon ended the connection, for reasons of its own."""
        del self.consumers[consumer]
        self.set_ready(consumer, 0, closing=consumer.closing or interrupted)
        limit = self._rules.max_attempts
        for lease in dict.fromkeys(consumer.in_flight.values()):
            excused = not lease.sent or (limit > 0 and consumer.closing)
            if excused or lease.attempts < _PATIENT_ATTEMPT or 0 < limit <= lease.attempts:
                self._recall(lease, now, excused)

    # Consumers answer. Each call returns the IDs that the consumer does not hold.

    def finish(self, consumer: Consumer, ids: Sequence[int], now: Instant) -> Sequence[int]:
        ids, leases, missing = self._flight.end(consumer, ids)
        consumer.finish_count += len(ids)
        self.finish_count += len(ids)
        self._dealer.review(consumer)
        if self.latency:
            self.latency.add(_timestamps(ids, leases), now)
        return missing

    def requeue(self, consumer: Consumer, ids: Sequence[int], delay: float, now: Instant) -> Sequence[int]:
        by_lease, missing = self._end_by_lease(consumer, ids)
        consumer.requeue_count += len(ids) - len(missing)
        self.requeue_count += len(ids) - len(missing)
        for lease, some in by_lease.items():
            self._hold(lease, some, delay, now, excused=consumer.closing and self._rules.max_attempts > 0)
        self._dealer.review(consumer)
        return missing

    def touch(self, consumer: Consumer, ids: Sequence[int], now: Instant) -> Sequence[int]:
        by_lease, _ = self._end_by_lease(consumer, ids)
        for lease, some in by_lease.items():
            deadline = min(now.seconds + consumer.timeout, lease.delivered + self._rules.longest_timeout)
            self._flight.begin(msgspec.structs.replace(lease, ids=some, deadline=deadline, frames=b"", sent=True))
        return [id for id in ids if id not in consumer.in_flight]

    def held_by_anyone(self, ids: Sequence[int]) -> set[int]:
        return self._flight.held_by_anyone(ids)

    def _end_by_lease(self, consumer: Consumer, ids: Sequence[int]) -> tuple[dict[Lease, list[int]], Sequence[int]]:
        ids, leases, missing = self._flight.end(consumer, ids)
        by_lease = defaultdict(list)
        for id, lease in zip(ids, leases, strict=True):
            by_lease[lease].append(id)
        return by_lease, missing

    def _recall(self, lease: Lease, now: Instant, excused: bool) -> int:
        ids, _, _ = self._flight.end(lease.consumer, lease.unanswered())
        lease.withdraw()
        self._dealer.review(lease.consumer)
        if ids:
            self._hold(lease, ids, 0, now, excused)
            if not lease.sent:
                self._dealer.put_held_first()
        return len(ids)

    def _hold(self, lease: Lease, ids: Sequence[int], delay: float, now: Instant, excused: bool) -> None:
        """Keep messages that were not finished. An `excused` delivery does not count as an attempt."""
        if not excused and 0 < self._rules.max_attempts <= lease.attempts:
            time, state = now.ms, DEAD
        else:
            time, state = (now.ms_after(delay), DEFERRED) if delay else (now.ms, READY)
        self._held.add(lease.entries(ids, time, state, lease.attempts - excused), state)

    # Time passes

    def expire(self, overdue_at: float, now: Instant) -> None:
        """Time out a slice of the leases whose deadline had come by `overdue_at`. Call `advance` next."""
        flight, effort = self._flight, SLICE
        self.next_deadline = math.inf
        while effort > 0 and flight.next_deadline <= overdue_at:
            lease = flight.pop_earliest()
            effort -= len(lease.ids)
            if count := self._recall(lease, now, excused=not lease.sent):
                self.timeout_count += count
                self.changed = True

    def advance(self, now: Instant) -> list[Lease]:
        """Do a slice of whatever the state calls for, and return the new leases. It is safe to call at any time."""
        held, fresh, deadline = self._held, True, self.next_deadline
        leases: list[Lease] = []
        if self._backlogs.deferred.count and (moved := self._waiting.hold_deferred(now)):
            self.changed = True
            if moved >= SLICE:
                deadline = now.seconds
        if held.deferred_count:
            if (due := held.next_due()) <= now.seconds:
                held.promote(max(round(due * 1000), now.ms), SLICE)
            deadline = min(deadline, held.next_due())
        if ttl_ms := self._rules.ttl_ms:
            fresh, again = self._waiting.expire(ttl_ms, now)
            deadline = min(deadline, again)
        if now.seconds < self._held_back_until:
            deadline = min(deadline, self._held_back_until)
        elif fresh and not self.paused and self._dealer.deal(leases, ttl_ms, now):
            deadline = now.seconds
        if leases:
            self.changed = True
        timeout = self._flight.next_deadline
        self.next_deadline = timeout if timeout < deadline else deadline
        return leases

    def is_behind(self, moment: float) -> bool:
        """Whether `advance` has yet to make ready some deferred message that may have been due by `moment`."""
        return bool(self._backlogs.deferred.count or (self._held.deferred_count and self._held.next_due() <= moment))

    # Bounds and operators drop messages, or bring them back

    def keep_count(self, window: int) -> None:
        """Drop the oldest ready messages past `window`, not counting those that a consumer has room for."""
        if self.depth > window:
            rooms = (max(consumer.ready_count - len(consumer.in_flight), 0) for consumer in self.consumers)
            self._waiting.keep_count(window + (0 if self.paused else sum(rooms)), [self._backlogs.immediate])

    def keep_bytes(self, allowance: int, now: Instant) -> None:
        """Drop a slice of the oldest messages that are not in flight, down to `allowance` bytes."""
        if self._waiting.keep_bytes(allowance):
            self.next_deadline = now.seconds

    def empty(self) -> None:
        """Drop all but the dead letters, which have a call of their own."""
        self._waiting.drop("emptied", self.depth + self.deferred_count + self.in_flight_count)
        self._clear_living()

    def remove(self, sizes: dict[int, int], cause: str, now: Instant) -> int:
        """Drop those it has of some nearby positions, given in order with their sizes. Returns how many."""
        leased = defaultdict(list)
        for id, lease in self._flight.between(*spans.around(sizes)):
            if lease.position_of(id) in sizes:
                leased[lease].append(id)
        sent = 0
        for lease, ids in leased.items():
            if lease.sent:
                sent += len(self._flight.end(lease.consumer, ids)[0])
                self._dealer.review(lease.consumer)
            else:  # its frames must not go out, so all of its messages wait again
                self._recall(lease, now, excused=True)
        self._waiting.drop(cause, sent)
        return sent + self._waiting.remove(sizes, cause)

    def close(self) -> None:
        """Forget everything."""
        self._clear_living()
        self._held.clear()
        self.consumers = {}

    def _clear_living(self) -> None:
        for backlog in self._backlogs:
            backlog.clear()
        self._held.clear_living()
        self._flight.clear()
        for consumer in self.consumers:
            self._dealer.review(consumer)

    def _take_dead(self, start: int, end: int) -> tuple[list[int], int]:
        dead, resume = self._held.scan(start, min(SLICE, end - start), dead=True)
        self._held.remove(dead := [entry for entry in dead if position_of(entry) < end])
        return dead, resume

    def revive(self, start: int, end: int, now: Instant) -> tuple[int, int]:
        """Make a slice of the dead at those positions ready, afresh. Returns how many, and where it got to."""
        dead, resume = self._take_dead(start, end)
        self._held.add([entries.with_attempts(entries.moved(entry, now.ms, READY), 0) for entry in dead], READY)
        return len(dead), resume

    def discard(self, start: int, end: int) -> tuple[int, int]:
        """The same, but drop them."""
        dead, resume = self._take_dead(start, end)
        self._waiting.drop("dead_emptied", len(dead))
        return len(dead), resume

    def replay_reach(self, start: int, end: int) -> int:
        """How far one `replay` from `start` may go. Its work is for each message and span that the channel has."""
        apart = self._held.between(start, end), self._flight.pins(start, end)
        firsts_left = [position_of(entry) for some in apart for entry in islice(some, SLICE, SLICE + 1)]
        return min([self._backlogs.at(start).start_after(start, SLICE, end), *firsts_left])

    def replay(self, lane: int, start: int, end: int, offered: Backlog, now: Instant, *, dry_run: bool) -> int:
        """Add those `offered` messages that it does not have. They are all that it may have from `start` to `end`."""
        backlog, flying = self._backlogs[lane], [*self._flight.pins(start, end)]
        held, held_bytes = self._held.cover(start, end)
        elsewhere = [*held, *spans.of_positions(map(position_of, flying))]
        later = Backlog(
            spans.subtract(offered.spans, elsewhere), offered.bytes - held_bytes - entries.total_size(flying)
        )
        count = spans.count(spans.subtract(later.spans, backlog.between(start, end)))
        if count and not dry_run:
            backlog.fill(start, end, later)
            self.replayed_count += count
            self._waiting.note_replay(now)
        return count

    def replay_entries(self, offered: list[int], now: Instant, *, dry_run: bool) -> int:
        """The same for deferred publishes that lie below every backlog. An entry's time is when it was due."""
        new = [entry for entry in offered if not any(self.pins(at := position_of(entry), at + 1))]
        if not dry_run:
            self._held.add([entries.moved(entry, max(time_of(entry), now.ms), DEFERRED) for entry in new], DEFERRED)
            self.replayed_count += len(new)
        return len(new)

    def skip_backlog(self, position: int, bytes_after: int, *, dry_run: bool) -> int:
        """Drop the immediate backlog below `position`. What is left of it has at most `bytes_after` bytes."""
        backlog = self._backlogs.immediate
        count = backlog.count_below(position)
        if not dry_run:
            backlog.drop_below(position, max(backlog.bytes - bytes_after, 0))
            self._waiting.drop("seek", count)
        return count

    def skip_held(self, start: int, is_old: Callable[[int], bool], *, dry_run: bool) -> tuple[int, int]:
        """Drop a slice of the ready entries from `start` on that are old. Returns how many, and where it got to."""
        living, resume = self._held.scan(start, SLICE, dead=False) if self._held.ready_count else ([], END)
        old = [entry for entry in living if state_of(entry) == READY and is_old(entry)]
        if not dry_run:
            self._held.remove(old)
            self._waiting.drop("seek", len(old))
        return len(old), resume

    # Checkpoints and tests

    def take_changes(self, now: Instant) -> tuple[ChannelRow, dict[int, Page | None]]:
        """Its row, and each page that changed since the last call. None stands for one that is now empty."""
        changed: dict[int, Iterable[int] | None] = dict.fromkeys(self._stale_pages)
        changed |= self._held.take_changes()
        changed |= {-1 - number: flying for number, flying in self._flight.take_changes(now.ms).items()}
        self._stale_pages, self.changed, epoch = [], False, now.epoch
        row = ChannelRow(self._waiting.rows(), self.paused, replayed_at=self._waiting.replayed_at)
        return row, {number: Page(some, epoch) if some else None for number, some in changed.items()}

    def check_invariants(self) -> None:
        """Raises AssertionError unless each message is in one state, and each count and index agrees."""
        apart = [*map(position_of, self._held.check_invariants()), *self._flight.check_invariants()]
        assert len(set(apart)) == len(apart), "a message is in two states"
        for backlog in self._backlogs:
            backlog.check_invariants()
            assert spans.subtract(backlog.spans, spans.of_positions(apart)) == [*backlog.spans], "also in a backlog"
        self._dealer.check_invariants(self.consumers)


def _timestamps(ids: Sequence[int], leases: list[Lease]) -> Iterable[tuple[int, int]]:
    """Each timestamp among those messages, and how many have it."""
    counts = Counter(leases)
    if all(len(lease.timestamps) == 1 for lease in counts):
        return [(lease.timestamps[0], count) for lease, count in counts.items()]
    messages = zip(ids, leases, strict=True)
    return Counter([lease.timestamps[(id - lease.first_id) % len(lease.timestamps)] for id, lease in messages]).items()
