"""Sharing a channel's ready messages among its consumers."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

from trio_nsqd.channel.flight import Flight
from trio_nsqd.channel.lease import ANYWHERE, MOST_UNSENT, REGION, ZONE, Consumer, Lease
from trio_nsqd.channel.waiting import READ_AHEAD, Source, Waiting
from trio_nsqd.model.entries import attempts_of, lowest_at, position_of, size_of
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.protocol.frames import HEAD_SIZE, MAX_ATTEMPTS, Bytes

_MOST_RUNS = 32  # read for one turn of held messages
_EFFORT = 256  # for one deal: each turn costs one, as does each 16 KiB
_READ_EFFORT = 4  # of finding a held message's run, which may take a system call
_FULL_COUNT, _FULL_BYTES = 1024, 192 << 10  # a share this large gains nothing by gathering more


class Dealer:
    """Consumers with room stand in line, the nearest first, and take turns."""

    def __init__(self, source: Source, waiting: Waiting, flight: Flight, *, timestamps: bool) -> None:
        self.by_nearness = [0, 0, 0]  # deliveries
        self.line: OrderedDict[Consumer, None] = OrderedDict()  # the nearest that has anyone in it
        self._lines = [OrderedDict(), OrderedDict(), self.line]
        self._read, self._waiting, self._flight, self._timestamps = source.read, waiting, flight, timestamps
        self._backlog, self._held = waiting.backlogs.immediate, waiting.held
        self._held_first = 0  # how many held messages go before the backlog's next turn
        self._effort = 0

    def review(self, consumer: Consumer) -> None:
        """Put a consumer in line or take it out, after any change to its room."""
        line = self._lines[consumer.nearness]
        if consumer.ready_count > len(consumer.in_flight) and consumer.unsent < MOST_UNSENT:
            line[consumer] = None
        else:
            line.pop(consumer, None)
        if consumer.nearness != ANYWHERE:
            self.line = self._lines[ZONE] or self._lines[REGION] or self._lines[ANYWHERE]

    def put_held_first(self) -> None:
        """Some held messages were never sent, so in order they come before the backlog."""
        self._held_first = self._held.ready_count

    def would_gain_by_waiting(self) -> bool:
        """Whether the next consumer has room for more than its share, so that one send could carry more."""
        if not (line := self.line) or self._held.ready_count:
            return False
        consumer, backlog, consumers = next(iter(line)), self._backlog, len(line)
        room = consumer.ready_count - len(consumer.in_flight)
        small = backlog.count <= (min(room, _FULL_COUNT) - 1) * consumers and backlog.bytes < _FULL_BYTES * consumers
        return small and consumer.buffered

    def deal(self, leases: list[Lease], ttl_ms: int, now: Instant) -> bool:
        """Lease what is ready, and add the leases to `leases`. True if there is more to do at once."""
        backlog, held = self._backlog, self._held
        turns = share = 0
        self._effort, previous = _EFFORT, None
        while (line := self.line) and (depth := backlog.count + (again := held.ready_count)):
            if self._effort <= 0:
                return True
            if not turns or line is not previous:
                turns, previous = len(line), line
                share = -(-depth // turns)
            consumer = next(iter(line))
            most = consumer.ready_count - len(consumer.in_flight)
            if most > share:
                most = share
            # The two take turns, so that neither a poison message nor a deep backlog starves the other.
            if again and (self._held_first > 0 or not backlog.count):
                arrived = self._from_held(leases, consumer, most, ttl_ms, now)
                self._held_first -= again - held.ready_count
            elif arrived := self._from_backlog(leases, consumer, most, now):
                self._held_first = min(again, 1)  # one that comes back later follows what was waiting
            line.move_to_end(consumer)
            self.review(consumer)
            if not arrived:
                break
            turns -= 1
        return False

    def _from_backlog(self, leases: list[Lease], consumer: Consumer, most: int, now: Instant) -> bool:
        """Lease up to `most` from the head of the backlog: one slice of the log. False if it must be read first."""
        backlog = self._backlog
        if not (head := self._waiting.head(backlog, READ_AHEAD if most > 16 else 1)):
            return not backlog.count
        run, start, end = head
        if end - start > most:
            end = start + most
        frames = run.frames(start, end)
        if len(frames) > MOST_UNSENT:
            end = run.reach(start, end, MOST_UNSENT)
            frames = run.frames(start, end)
        backlog.take(end - start, len(frames) - HEAD_SIZE * (end - start))
        if consumer.sample_rate:
            self._scatter(leases, consumer, run, range(start, end), 1, now)
        else:
            shift = run.first_id - run.first
            leases.append(self._lease(consumer, run, range(start + shift, end + shift), 1, frames, now))
        return True

    def _from_held(self, leases: list[Lease], consumer: Consumer, most: int, ttl_ms: int, now: Instant) -> bool:
        """Lease up to `most` that are ready again, in a lease for each run and attempt count among them."""
        taken: list[int] = []
        groups: dict[tuple[Run | Gap, int], list[int]] = {}
        run: Run | Gap | None = None
        room, stale, arrived = MOST_UNSENT, 0, True
        # The ready queue is only nearly in order of time, so expiry may not have reached every stale entry.
        oldest = lowest_at(now.ms - ttl_ms)
        held = self._held
        by_page = held.ready_count > most > 1 and held.ready_is_scattered()
        for entry in islice(held.ready_by_page() if by_page else held.ready(), most):
            if ttl_ms and entry < oldest:
                taken.append(entry)
                stale += 1
                continue
            position = position_of(entry)
            if not (run and run.first <= position < run.end):
                self._effort -= _READ_EFFORT
                if not (run := self._read(position)):
                    arrived = False
                    break
            taken.append(entry)
            groups.setdefault((run, attempts_of(entry)), []).append(position)
            room -= size_of(entry) + HEAD_SIZE
            if room <= 0 or len(groups) == _MOST_RUNS:
                break
        (held.remove if by_page else held.take_ready)(taken)
        self._effort -= len(taken) >> 4
        self._waiting.drop("ttl", stale)
        for (found, attempts), positions in groups.items():
            if isinstance(found, Gap):
                self._waiting.drop("damaged", len(positions), found)
            else:
                self._scatter(leases, consumer, found, positions, min(attempts + 1, MAX_ATTEMPTS), now)
        return arrived

    def _scatter(
        self, leases: list[Lease], consumer: Consumer, run: Run, positions: Sequence[int], attempts: int, now: Instant
    ) -> None:
        """Lease any positions of one run."""
        if consumer.sample_rate:
            sampled = [position for position in positions if random.random() * 100 < consumer.sample_rate]
            self._waiting.drop("sampled", len(positions) - len(sampled))
            self._effort -= 1 + (len(positions) >> 6)
            if not (positions := sampled):
                return
        ids = [*map((run.first_id - run.first).__add__, positions)]
        leases.append(self._lease(consumer, run, ids, attempts, run.gather(positions, attempts), now))

    def _lease(
        self, consumer: Consumer, run: Run, ids: Sequence[int], attempts: int, frames: Bytes, now: Instant
    ) -> Lease:
        stamps, start = run.timestamps() if self._timestamps else (), now.seconds
        deadline = start + consumer.timeout
        lease = Lease(consumer, ids, attempts, start, deadline, frames, run.first_id, run.first, run.sizes, stamps)
        self._flight.begin(lease)
        consumer.unsent += len(frames)
        consumer.message_count += len(ids)
        self.by_nearness[consumer.nearness] += len(ids)
        self._effort -= 1 + (len(frames) >> 14)
        return lease

    def check_invariants(self, consumers: Iterable[Consumer]) -> None:
        assert self.line is next(filter(None, self._lines), self._lines[-1])
        assert {consumer for line in self._lines for consumer in line} <= {*consumers}, "one that left is in line"
        for consumer in consumers:
            has_room = consumer.ready_count > len(consumer.in_flight) and consumer.unsent < MOST_UNSENT
            assert has_room == (consumer in self._lines[consumer.nearness]), "a consumer's room and place disagree"
