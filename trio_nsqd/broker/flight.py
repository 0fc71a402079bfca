"""What becomes of a channel's messages in flight: FIN, REQ, TOUCH, a timeout, or a lost consumer."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import attrs
import trio

from trio_nsqd.broker import lease as leases
from trio_nsqd.broker.clock import due_ms, grace, now_ms
from trio_nsqd.broker.consumer import Consumer
from trio_nsqd.broker.lease import Lease, LeaseHeap
from trio_nsqd.broker.queue import SLICE
from trio_nsqd.protocol.frames import HEAD_SIZE
from trio_nsqd.storage.entries import DEAD, DEFERRED, IN_FLIGHT, READY, STATE, TIMELESS, attempts_of, pack

if TYPE_CHECKING:
    from trio_nsqd.broker.channel import Channel

# go-nsq and pynsq discard a message after five attempts, and a consumer in a crash loop would burn those
# in seconds. So from this attempt on, a lost consumer's message waits out its timeout, as all do in nsqd.
_PATIENT_ATTEMPT = 3
_MOMENT = 0.002  # to split a batch that one consumer finishes this soon would only multiply system calls
_NONES = repeat(None)

Messages = Iterable[tuple[int, Lease]]


class Flight:
    """The methods that take a client's IDs return those that it does not hold."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._departed: dict[Consumer, None] = {}  # gone, but with messages waiting out a timeout
        self._heap = LeaseHeap(self.holders)
        self.finish_count = self.requeue_count = self.timeout_count = 0
        self.by_nearness = [0, 0, 0]
        self.bytes = 0  # kept up only while `metered`, since it costs work for each message
        self._metered = False
        self._late_at = self._resume_at = -math.inf  # when timeouts were last found overdue, and when they go on

    def holders(self) -> list[Consumer]:
        return [*self._channel.consumers, *self._departed]

    @property
    def count(self) -> int:
        return sum(len(consumer.in_flight) for consumer in self.holders())

    def snapshot(self) -> Iterator[int] | None:
        """An entry for each, made only when asked for, from copies: a checkpoint's thread does the work."""
        copies = [consumer.in_flight.copy() for consumer in self.holders() if consumer.in_flight]
        messages = (message for copy in copies for message in copy.items())
        # These are read only after a crash, which is no fault of theirs.
        excused = self._channel.settings.max_attempts > 0
        return leases.entries(messages, now_ms(), IN_FLIGHT, excused) if copies else None

    def entries(self) -> list[int]:
        return list(self.snapshot() or ())

    def meter(self, on: bool) -> None:
        self._metered = on
        self.bytes = sum(_bytes(consumer.in_flight.items()) for consumer in self.holders()) if on else 0

    def begin(self, lease: Lease, size: int) -> None:
        """`size` is that of its frames."""
        consumer, count = lease.consumer, len(lease.ids)
        consumer.message_count += count
        self.by_nearness[consumer.nearness] += count
        if self._metered:
            self.bytes += size - HEAD_SIZE * count
        self._cover(lease)

    def _cover(self, lease: Lease) -> None:
        lease.consumer.in_flight.update(zip(lease.ids, repeat(lease)))
        self._heap.add(lease)
        if lease.deadline < self._channel.alarm:
            self._channel.wake_at(lease.deadline)

    def _land(self, consumer: Consumer, ids: Sequence[int]) -> tuple[Sequence[int], list[Lease], Sequence[int]]:
        """Take `ids` out of flight: those that were, their leases, and those that were not."""
        found: list[Any] = [*map(consumer.in_flight.pop, ids, _NONES)]
        missing: Sequence[int] = ()
        if not all(found):
            missing = [id for id, lease in zip(ids, found, strict=True) if not lease]
            ids = [id for id, lease in zip(ids, found, strict=True) if lease]
            found = list(filter(None, found))
        if self._metered:
            self.bytes -= _bytes(zip(ids, found, strict=True))
        return ids, found, missing

    def finish(self, consumer: Consumer, ids: Sequence[int]) -> Sequence[int]:
        ids, landed, missing = self._land(consumer, ids)
        consumer.finish_count += len(ids)
        self.finish_count += len(ids)
        if landed:
            lease = landed[-1]
            consumer.appetite = 2 * len(lease.ids) if trio.current_time() < lease.delivered + _MOMENT else 0
        channel = self._channel
        if channel.latency:
            channel.latency.add(_timestamps(ids, landed), channel.broker.wall.ns())
        channel.topic.changed()
        return missing

    def requeue(self, consumer: Consumer, ids: Sequence[int], delay: float) -> Sequence[int]:
        ids, landed, missing = self._land(consumer, ids)
        consumer.requeue_count += len(ids)
        self.requeue_count += len(ids)
        self._give_back(zip(ids, landed, strict=True), delay, self._excuses(consumer))
        return missing

    def touch(self, consumer: Consumer, ids: Sequence[int]) -> Sequence[int]:
        longest = self._channel.broker.options.max_msg_timeout
        for id in ids:
            if lease := consumer.in_flight.get(id):
                deadline = min(trio.current_time() + consumer.timeout, lease.delivered + longest)
                self._cover(attrs.evolve(lease, ids=(id,), deadline=deadline, frames=None))
        return [id for id in ids if id not in consumer.in_flight]

    def held_by_anyone(self, ids: Sequence[int]) -> set[int]:
        wanted = set(ids)
        return set().union(*(consumer.in_flight.keys() & wanted for consumer in self.holders()))

    def expire(self, now: float) -> None:
        budget = SLICE
        while budget > 0 and (due := max(self._heap.next_deadline(), self._resume_at)) <= now:
            if self._heap.next_deadline() > self._late_at and (wait := grace(due, now)):
                self._late_at, self._resume_at = now, now + wait
                break
            lease = self._heap.pop()
            budget -= len(lease.ids)
            self.timeout_count += self._recall(lease)
            if not lease.consumer.in_flight:
                self._departed.pop(lease.consumer, None)
            self._channel.review(lease.consumer)
        self._channel.wake_at(max(self._heap.next_deadline(), self._resume_at, now))

    def orphan(self, consumer: Consumer) -> None:
        """Take back a lost consumer's messages, including those still in its mailbox."""
        limit, excused = self._channel.settings.max_attempts, self._excuses(consumer)
        for lease in dict.fromkeys(consumer.in_flight.values()):
            if excused or lease.attempts < _PATIENT_ATTEMPT or lease.frames is not None or 0 < limit <= lease.attempts:
                self._recall(lease, excused)
        if consumer.in_flight:
            self._departed[consumer] = None

    def _excuses(self, consumer: Consumer) -> bool:
        """Whether what it gives back keeps its attempt count. Without a limit, counts rise as in nsqd."""
        return consumer.leaving and self._channel.settings.max_attempts > 0

    def _recall(self, lease: Lease, excused: bool = False) -> int:
        ids, landed, _ = self._land(lease.consumer, lease.unanswered())
        self._give_back(zip(ids, landed, strict=True), 0, excused)
        if lease.frames is not None:  # never sent, so in order these still come before the backlog
            self._channel.held_first = self._channel.held.counts[READY]
        _void(lease)
        return len(ids)

    def _give_back(self, messages: Messages, delay: float, excused: bool) -> None:
        """Hold them to be delivered again, or as dead if they failed their last attempt."""
        time, state = (due_ms(delay), DEFERRED) if delay else (now_ms(), READY)
        held, failed = self._channel.held, leases.entries(messages, time, state, excused)
        if (limit := self._channel.settings.max_attempts) and not excused:
            death = pack(now_ms(), 0, 0, 0, DEAD)
            held.add(e & TIMELESS & ~STATE | death if attempts_of(e) >= limit else e for e in failed)
        elif state == READY:
            held.add_ready(failed)
        else:
            held.add(failed)
        self._channel.changed()

    def clear(self) -> None:
        for consumer in self.holders():
            for lease in set(consumer.in_flight.values()):
                _void(lease)
            consumer.in_flight.clear()
        self._departed.clear()
        self._heap.sweep()
        self.bytes = 0


def _void(lease: Lease) -> None:
    """See that the pump does not send what is no longer the consumer's."""
    if lease.frames:
        lease.frames = b""


def _bytes(messages: Messages) -> int:
    return sum(lease.sizes[id - lease.first_id] for id, lease in messages)


def _timestamps(ids: Sequence[int], landed: list[Lease]) -> Iterable[tuple[int, int]]:
    """Each timestamp, and how many messages have it."""
    counts = Counter(landed)
    if all(len(lease.timestamps) == 1 for lease in counts):
        return [(lease.timestamps[0], count) for lease, count in counts.items()]
    messages = zip(ids, landed, strict=True)
    return Counter([lease.timestamps[(id - lease.first_id) % len(lease.timestamps)] for id, lease in messages]).items()
