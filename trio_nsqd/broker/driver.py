"""The one place that drives a channel: it makes the call, notes the change, sets the alarm and fills mailboxes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import attrs
from msgspec import UNSET

from trio_nsqd.broker.mailbox import Mailbox
from trio_nsqd.broker.scanner import Alarm
from trio_nsqd.broker.services import Services
from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.channel.channel import Channel, Rules
from trio_nsqd.channel.latency import LatencyWindow, summarise
from trio_nsqd.channel.lease import Consumer
from trio_nsqd.log.log import Log
from trio_nsqd.log.reader import Reader
from trio_nsqd.model import rows
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import Lanes, lane_of
from trio_nsqd.model.rows import Changes, SavedChannel
from trio_nsqd.model.run import Gap
from trio_nsqd.model.settings import ChannelSettings, Overrides, TopicSettings, resolve
from trio_nsqd.model.standing import Survey
from trio_nsqd.model.statistics import ChannelStatistics, ClientStatistics
from trio_nsqd.protocol import names


@attrs.frozen
class Subscriber:
    """What the broker needs of a consumer's connection."""

    mailbox: Mailbox
    disconnect: Callable[[], None]
    statistics: Callable[[], ClientStatistics]


class Parent(Protocol):
    """What a driver needs of its topic."""

    name: str
    number: int
    ephemeral: bool
    logs: Lanes[Log]
    settings: TopicSettings

    def channel_changed(self, channel: "ChannelDriver") -> None: ...

    def channel_deserted(self, channel: "ChannelDriver") -> None: ...

    def window_of(self, channel: "ChannelDriver") -> int:
        """How many ready messages an ephemeral channel may keep."""

    def allowance_of(self, channel: "ChannelDriver") -> int:
        """How many bytes it may keep under `drop-oldest`."""


class ChannelDriver:
    def __init__(self, services: Services, topic: Parent, name: str, saved: SavedChannel, *, watching: bool) -> None:
        self.name, self.label = name, f"channel {topic.name}:{name}"
        self.ephemeral = names.is_ephemeral(name)
        self.durable = not (self.ephemeral or topic.ephemeral)
        self.watching = watching  # it sees the topic's messages without taking them
        self.deleted = False
        self.overrides = saved.row.settings
        self._services, self._topic, self._options, self._clock = services, topic, services.options, services.clock
        self._checkpoints, self._schedule = services.checkpoints, services.turn.schedule
        self._alarm = Alarm(services.scanner, self._expire)
        self._reader = Reader(topic.logs, self._on_arrival)
        self._subscribers: dict[Consumer, Subscriber] = {}
        self._stored_pages = {*saved.pages}
        self._since = saved.row.since
        self._dirty = self._reading = False
        self.latency = None
        if self._options.e2e_processing_latency_percentiles:
            self.latency = LatencyWindow(self._options.e2e_processing_latency_window_time)
        self._channel = channel = Channel(
            self._reader, self._on_drop, saved, self._rules(), self._clock.read(), self.latency
        )
        # These change nothing.
        self.would_gain_by_waiting, self.is_behind = channel.would_gain_by_waiting, channel.is_behind
        self.backlog_start, self.count_from = channel.backlog_start, channel.count_from
        self.first_from, self.replay_reach = channel.first_from, channel.replay_reach
        self.pins, self.held_between, self.held_by_anyone = channel.pins, channel.held_between, channel.held_by_anyone
        self.check_invariants = channel.check_invariants
        channel.oldest_age(self._clock.now)  # so that the first statistics need not wait for the disk

    def _rules(self) -> Rules:
        self.settings = settings = resolve(ChannelSettings, self._options, self.overrides)
        self._capped = self._topic.settings.drops_oldest
        self._bounded = self._capped or not self.durable
        return Rules(
            max_attempts=settings.max_attempts,
            ttl_ms=math.ceil(round(settings.ttl * 1000, 6)),
            longest_timeout=self._options.max_msg_timeout,
            metered=self._topic.settings.rejects,
        )

    # After every call

    def changed(self) -> None:
        """A checkpoint must store it, and the turn must advance it."""
        self._schedule(self)
        if not self._dirty:
            self._mark_dirty()

    def _mark_dirty(self) -> None:
        if not self.deleted:
            self._dirty = True
            self._topic.channel_changed(self)

    def advance(self, now: Instant) -> bool:
        """The turn's call. True if it delivered anything."""
        channel = self._channel
        for lease in (leases := channel.advance(now)):
            self._subscribers[lease.consumer].mailbox.put(lease)
        if self._bounded:
            self._trim(now)
        if channel.changed and not self._dirty:
            self._mark_dirty()
        if channel.next_deadline < self._alarm.when and not self.deleted:
            self._alarm.set(channel.next_deadline)
        if self._reading:
            self._reading = not self._reader.rest(done=False)
        return bool(leases)

    def _trim(self, now: Instant) -> None:
        if not self.durable and self._channel.depth > self._options.mem_queue_size:
            self._channel.keep_count(self._topic.window_of(self))
        if self._capped:
            self._channel.keep_bytes(self._topic.allowance_of(self), now)

    def _expire(self, overdue_at: float) -> None:
        self._channel.expire(overdue_at, now := self._clock.read())
        self.advance(now)

    def _on_arrival(self) -> None:
        self._channel.oldest_age(self._clock.read())  # which remembers the answer, if this is what it was waiting for
        self._reading = True
        self._schedule(self)

    def _on_drop(self, cause: str, count: int, gap: Gap | None) -> None:
        self._services.count_drop(self.label, cause, count, gap)
        if not self._dirty:
            self._mark_dirty()

    # For its topic

    def add(self, lane: int, start: int, end: int, size: int) -> None:
        """Its row follows the log, so this alone does not change it."""
        if self._channel.add(lane, start, end, size) or self._bounded:
            self._schedule(self)

    def was_there_for(self, position: int) -> bool:
        """Whether it was made in time to be given that message."""
        return position >= self._since[lane_of(position)]

    def add_backlogs(self, backlogs: Lanes[Backlog]) -> None:
        self._channel.add_backlogs(backlogs)
        self.changed()

    def place(self, ready: Backlog, apart: list[int], now: Instant) -> None:
        self._channel.place(ready, apart, now)
        self.changed()

    def snapshot(self, changes: Changes, follows: list[tuple[int, int]] | None) -> None:
        """Add its rows that changed."""
        self._dirty = False
        self._reader.rest(done=not (self._subscribers and self._channel.depth))
        row, pages = self._channel.take_changes(self._clock.read())
        if self.durable:
            key = partial(rows.key, self._topic.number, self.name)
            changes[key()] = attrs.evolve(row, settings=self.overrides, follows=follows, since=self._since)
            changes |= {key(number): page for number, page in pages.items() if page or number in self._stored_pages}
            self._stored_pages -= pages.keys()
            self._stored_pages.update(number for number, page in pages.items() if page)

    @property
    def row_count(self) -> int:
        return self.durable + len(self._stored_pages)

    def close(self) -> None:
        """Its topic has deleted it."""
        self.deleted = True
        self._alarm.cancel()
        self._channel.close()
        if self.durable:
            self._checkpoints.delete(
                [rows.key(self._topic.number, self.name, page) for page in (None, *self._stored_pages)]
            )
        subscribers, self._subscribers = self._subscribers, {}
        for subscriber in subscribers.values():
            subscriber.disconnect()

    # For consumers. Those that answer return the IDs that the consumer does not hold.

    def subscribe(self, consumer: Consumer, subscriber: Subscriber) -> None:
        def on_room() -> None:
            if consumer in self._subscribers:
                self._channel.review(consumer)
                self._schedule(self)

        self._subscribers[consumer] = subscriber
        self._channel.attach(consumer)
        subscriber.mailbox.on_room(on_room)

    def unsubscribe(self, consumer: Consumer, *, interrupted: bool) -> None:
        """It is synchronous, so that it can run in a `finally` under cancellation."""
        if self._subscribers.pop(consumer, None):
            self._channel.detach(consumer, self._clock.read(), interrupted=interrupted)
            self.changed()
            if not self._subscribers:
                self._topic.channel_deserted(self)

    def set_ready(self, consumer: Consumer, count: int, *, closing: bool = False) -> None:
        if consumer in self._subscribers:
            self._channel.set_ready(consumer, count, closing=closing)
            self._schedule(self)

    def finish(self, consumer: Consumer, ids: Sequence[int]) -> Sequence[int]:
        self.changed()
        return self._channel.finish(consumer, ids, self._clock.now)

    def requeue(self, consumer: Consumer, ids: Sequence[int], delay: float) -> Sequence[int]:
        self.changed()
        return self._channel.requeue(consumer, ids, delay, self._clock.read())

    def touch(self, consumer: Consumer, ids: Sequence[int]) -> Sequence[int]:
        return self._channel.touch(consumer, ids, self._clock.read())

    # For operators

    @property
    def paused(self) -> bool:
        return self._channel.paused

    def hold_back(self, until: float) -> None:
        self._channel.hold_back(until)
        self._schedule(self)

    def set_paused(self, paused: bool) -> None:
        self._channel.set_paused(paused)
        self.changed()

    def configure(self, overrides: Overrides) -> None:
        self.overrides = overrides
        self._channel.set_rules(self._rules())
        self.changed()

    def empty(self) -> None:
        self._channel.empty()
        self.changed()

    def survey(self, start: int, end: int, dues: Sequence[int]) -> Survey:
        return self._channel.survey(start, end, dues, self._clock.read())

    def remove(self, sizes: dict[int, int], cause: str) -> int:
        self.changed()
        return self._channel.remove(sizes, cause, self._clock.read())

    def revive(self, start: int, end: int) -> tuple[int, int]:
        self.changed()
        return self._channel.revive(start, end, self._clock.read())

    def discard(self, start: int, end: int) -> tuple[int, int]:
        self.changed()
        return self._channel.discard(start, end)

    def replay(self, lane: int, start: int, end: int, offered: Backlog, *, dry_run: bool) -> int:
        self.changed()
        return self._channel.replay(lane, start, end, offered, self._clock.read(), dry_run=dry_run)

    def replay_entries(self, offered: list[int], *, dry_run: bool) -> int:
        self.changed()
        return self._channel.replay_entries(offered, self._clock.read(), dry_run=dry_run)

    def skip_backlog(self, position: int, bytes_after: int, *, dry_run: bool) -> int:
        self.changed()
        return self._channel.skip_backlog(position, bytes_after, dry_run=dry_run)

    def skip_held(self, start: int, is_old: Callable[[int], bool], *, dry_run: bool) -> tuple[int, int]:
        self.changed()
        return self._channel.skip_held(start, is_old, dry_run=dry_run)

    # Figures

    @property
    def consumer_count(self) -> int:
        return len(self._subscribers)

    @property
    def unfinished_count(self) -> int:
        """How many a consumer could still be given, or has yet to answer."""
        return self._channel.depth + self._channel.deferred_count + self._channel.in_flight_count

    @property
    def unfinished_bytes(self) -> int:
        return self._channel.unfinished_bytes

    @property
    def dead_count(self) -> int:
        return self._channel.dead_count

    def statistics(self, include_clients: bool, now: Instant) -> ChannelStatistics:
        channel, quantiles = self._channel, self._options.e2e_processing_latency_percentiles
        zone, region, anywhere = channel.deliveries_by_nearness
        return ChannelStatistics(
            channel_name=self.name,
            depth=channel.depth,
            backend_depth=0 if self._topic.ephemeral else channel.depth,
            in_flight_count=channel.in_flight_count,
            deferred_count=channel.deferred_count,
            message_count=channel.message_count,
            zone_local_msg_count=zone or UNSET,
            region_local_msg_count=region or UNSET,
            global_msg_count=anywhere or UNSET,
            requeue_count=channel.requeue_count,
            timeout_count=channel.timeout_count,
            client_count=len(self._subscribers),
            clients=[each.statistics() for each in self._subscribers.values()] if include_clients else None,
            paused=channel.paused,
            e2e_processing_latency=summarise([self.latency], quantiles, now),
            finish_count=channel.finish_count,
            dead_count=channel.dead_count,
            replayed_count=channel.replayed_count,
            dropped=channel.dropped,
            oldest_age_seconds=channel.oldest_age(now),
            max_attempts=self.settings.max_attempts,
            ttl_seconds=self.settings.ttl,
        )
