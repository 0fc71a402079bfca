"""A channel: a position in its topic's logs, and the consumers who share what lies past it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import trio
from msgspec import UNSET

from trio_nsqd.broker import delivery, limits
from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.clock import now_ms
from trio_nsqd.broker.consumer import Consumer
from trio_nsqd.broker.flight import Flight
from trio_nsqd.broker.latency import LatencyWindow, summarise
from trio_nsqd.broker.limits import Misdated
from trio_nsqd.broker.mailbox import CAPACITY
from trio_nsqd.broker.queue import SLICE, Queue
from trio_nsqd.broker.settings import ChannelSettings, resolve
from trio_nsqd.broker.statistics import ChannelStatistics
from trio_nsqd.protocol import names
from trio_nsqd.storage import entries, rows
from trio_nsqd.storage.entries import DEAD, DEFERRED, READY, STATE
from trio_nsqd.storage.rows import Changes, ChannelRow, Page, SavedChannel, Settings

if TYPE_CHECKING:
    from trio_nsqd.broker.topic import Topic

_DEFERRED_READ = 64 << 10


class Channel(Queue):
    """Each message is in exactly one place: in a lane's backlog, in flight, or held."""

    def __init__(self, topic: "Topic", name: str, saved: SavedChannel, *, watching: bool = False) -> None:
        super().__init__(topic.broker, f"channel {topic.name}:{name}", topic.logs, saved.row)
        self.topic, self.name = topic, name
        options = self.broker.options
        self.ephemeral = names.is_ephemeral(name)
        self.durable = not (self.ephemeral or topic.ephemeral)
        self.watching = watching  # sees the topic's messages without taking them
        self.settings = resolve(ChannelSettings, options, self.overrides)
        self.consumers: dict[Consumer, None] = {}
        self.flight = Flight(self)
        self.replayed_at = saved.row.replayed_at
        self.replayed_count = 0
        self.misdated = Misdated()
        self.latency = None
        if options.e2e_processing_latency_percentiles:
            self.latency = LatencyWindow(options.e2e_processing_latency_window_time)
        # Consumers with room, nearest first, each group in the order of their turns.
        self._ready: list[OrderedDict[Consumer, None]] = [OrderedDict(), OrderedDict(), OrderedDict()]
        self.held_first = 0  # how many held messages go before the backlog's next turn
        self._stored_flight = entries.IN_FLIGHT_PAGE in saved.pages
        self._restore(saved)

    def _restore(self, saved: SavedChannel) -> None:
        shift = self.broker.wall.epoch() << entries.TIME_SHIFT
        pages = (page for number, page in saved.pages.items() if number != entries.IN_FLIGHT_PAGE)
        self.held.restore(entry - shift for page in pages for entry in rows.decode_page(page))
        if self._stored_flight:
            orphans = rows.decode_page(saved.pages[entries.IN_FLIGHT_PAGE])
            self.held.add_ready((entry - shift) & ~STATE | READY for entry in sorted(orphans))
            self.changed()
        if not all(map(entries.attempts_of, self.held.ready())):  # some were never sent
            self.held_first = self.held.counts[READY]

    def snapshot(self, changes: Changes) -> int:
        """Add its rows that changed. Returns how many it has in all."""
        pages = self.held.take_changes()
        if not self.durable:
            return 0
        topic, epoch = self.topic.number, self.broker.wall.epoch()
        backlog = [lane.row() for lane in self.lanes]
        row = ChannelRow(backlog, self.paused, self.overrides, self._waiting_since, self.replayed_at)
        changes[rows.key(topic, self.name)] = row
        for number, page in pages.items():
            changes[rows.key(topic, self.name, number)] = Page(page, epoch) if page else None
        flying = self.flight.snapshot()
        if flying or self._stored_flight:
            changes[rows.key(topic, self.name, entries.IN_FLIGHT_PAGE)] = Page(flying, epoch) if flying else None
        self._stored_flight = flying is not None
        return 1 + len(self.held.page_numbers) + self._stored_flight

    def keys(self) -> list[str]:
        """Of every row that it may have stored."""
        pages = [None, entries.IN_FLIGHT_PAGE, *self.held.page_numbers]
        return [rows.key(self.topic.number, self.name, page) for page in pages] if self.durable else []

    def changed(self) -> None:
        self.topic.changed()

    @property
    def depth(self) -> int:
        return self.lanes[0].count + self.held.counts[READY]

    @property
    def deferred_count(self) -> int:
        return self.lanes[1].count + self.held.counts[DEFERRED]

    def receive(self, lanes: Sequence[Backlog]) -> None:
        for own, given in zip(self.lanes, lanes, strict=True):
            if given.count:
                own.extend(given)
                self.message_count += given.count
        self.advance()

    def subscribe(self, consumer: Consumer) -> None:
        self.consumers[consumer] = None

    def unsubscribe(self, consumer: Consumer) -> None:
        """Synchronous, so that it can run in a `finally` under cancellation."""
        if consumer not in self.consumers:
            return
        del self.consumers[consumer]
        consumer.ready_count = 0
        self.review(consumer)
        self.flight.orphan(consumer)
        if self.ephemeral and not self.consumers:
            self.topic.delete_channel(self)
        self.advance()

    def review(self, consumer: Consumer) -> None:
        """Put a consumer in line or take it out, after any change to its room."""
        if consumer.ready_count > len(consumer.in_flight) and consumer.mailbox.size < CAPACITY:
            self._ready[consumer.nearness][consumer] = None
        else:
            self._ready[consumer.nearness].pop(consumer, None)

    def tick(self, now: float) -> None:
        self.flight.expire(now)
        self.advance()

    def advance(self) -> None:
        if self.deleted:
            return
        now = trio.current_time()
        if self.lanes[1].count:
            self._admit_deferred(now)
        if self.held.counts[DEFERRED]:
            if (due := self.held.next_due()) <= now:
                self.held.promote(max(round(due * 1000), now_ms()), SLICE)
            self.wake_at(max(self.held.next_due(), now))
        if (not self.settings.ttl or limits.expire(self, now)) and not self.paused:
            self._dispatch(now)
        if self.topic.bounded or self.ephemeral:
            limits.trim(self)

    def _admit_deferred(self, now: float) -> None:
        """Move a slice of deferred publishes into the deferred heap."""
        epoch, budget = self.broker.wall.epoch(), SLICE
        while budget > 0 and (head := self.head(1, _DEFERRED_READ)):
            run, start, end = head
            end = min(end, start + budget)
            part = slice(start - run.first, end - run.first)
            floor = self.replayed_at  # a replayed message starts waiting anew
            messages = zip(run.dues[part], range(start, end), run.sizes[part], strict=True)
            self.held.add(entries.pack(max(due, floor) - epoch, at, size, 0, DEFERRED) for due, at, size in messages)
            self.lanes[1].take(end - start, run.bytes_to(end) - run.bytes_to(start))
            self.changed()
            budget -= end - start
        if budget <= 0:
            self.wake_at(now)

    def _dispatch(self, now: float) -> None:
        """Share what is ready among consumers with room."""
        busy = False
        backlog, counts = self.lanes[0], self.held.counts
        for line in self._ready:
            turns = share = 0
            while line:
                if not (depth := backlog.count + (ready_again := counts[READY])):
                    return
                if busy and trio.current_time() > now + delivery.TURN:
                    return self.wake_at(now)
                if not turns:
                    turns = len(line)
                    share = -(-depth // turns)
                consumer = next(iter(line))
                most = consumer.ready_count - len(consumer.in_flight)
                if most > share and most > consumer.appetite:
                    most = max(share, consumer.appetite)
                # The two take turns, so that neither a poison message nor a deep backlog starves the other.
                held = ready_again > 0 and (self.held_first > 0 or not backlog.count)
                arrived = (delivery.from_held if held else delivery.from_backlog)(self, consumer, most, now)
                line.move_to_end(consumer)
                self.review(consumer)
                self.topic.changed()
                if not arrived:
                    return
                # One that comes back later, as from a timeout, follows a turn of the backlog that was waiting.
                self.held_first = self.held_first - (ready_again - counts[READY]) if held else min(ready_again, 1)
                turns, busy = turns - 1, True

    async def release(
        self, chosen: list[int], action: Callable[[list[int]], None], test: Callable[[int], bool] = lambda _: True
    ) -> int:
        """Give `action` those of some held entries that pass `test`, a slice at a time. Returns how many."""
        released = 0
        chosen.reverse()  # so that it shrinks cheaply, and its entries are not all freed at once
        while chosen:
            some = list(filter(test, filter(self.held.holds, reversed(chosen[-SLICE:]))))
            del chosen[-SLICE:]
            self.held.remove(some)
            action(some)
            released += len(some)
            await trio.lowlevel.checkpoint()
        return released

    def move(self, lanes: list[Backlog], replayed: int, skipped: int) -> None:
        """Take the backlogs that a seek has worked out."""
        self.lanes = lanes
        self.drop("seek", skipped)
        if replayed:
            self.replayed_count += replayed
            self.replayed_at = self.broker.wall.ms()
            self.misdated = Misdated()
        self.changed()

    def configure(self, overrides: Settings) -> None:
        self.overrides = overrides
        self.settings = resolve(ChannelSettings, self.broker.options, overrides)
        self.changed()
        self.advance()

    def empty(self) -> None:
        """Drop all but dead letters, which have a call of their own."""
        self.drop("emptied", self.depth + self.deferred_count + self.flight.count)
        self.lanes = [Backlog(), Backlog()]
        self.held.clear_living()
        self.flight.clear()
        for consumer in self.consumers:
            self.review(consumer)

    def close(self) -> None:
        """Its topic has deleted it."""
        self.deleted = True
        self.broker.scanner.cancel(self)
        self.flight.clear()
        self.held.clear()
        consumers, self.consumers = self.consumers, {}
        for consumer in consumers:
            consumer.disconnect()

    def oldest_age(self) -> float:
        """How long the longest-waiting ready message has waited."""
        ages = [0]
        if self.lanes[0].count and (since := self.waiting_since()):
            ages.append(self.broker.wall.ms() - max(since, self.replayed_at))
        if (entry := self.held.oldest_ready()) is not None:
            ages.append(now_ms() - entries.time_of(entry))
        return max(ages) / 1000

    def statistics(self, include_clients: bool = True) -> ChannelStatistics:
        flight = self.flight
        zone, region, anywhere = flight.by_nearness
        return ChannelStatistics(
            channel_name=self.name,
            depth=self.depth,
            backend_depth=0 if self.topic.ephemeral else self.depth,
            in_flight_count=flight.count,
            deferred_count=self.deferred_count,
            message_count=self.message_count,
            zone_local_msg_count=zone or UNSET,
            region_local_msg_count=region or UNSET,
            global_msg_count=anywhere or UNSET,
            requeue_count=flight.requeue_count,
            timeout_count=flight.timeout_count,
            client_count=len(self.consumers),
            clients=[consumer.statistics() for consumer in self.consumers] if include_clients else None,
            paused=self.paused,
            e2e_processing_latency=summarise([self.latency], self.broker.options.e2e_processing_latency_percentiles),
            finish_count=flight.finish_count,
            dead_count=self.held.counts[DEAD],
            replayed_count=self.replayed_count,
            dropped=dict(self.dropped),
            oldest_age_seconds=self.oldest_age(),
            max_attempts=self.settings.max_attempts,
            ttl_seconds=self.settings.ttl,
        )
