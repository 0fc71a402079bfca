"""A channel on its own, against a model that keeps each message's state in a dict."""

from collections import Counter

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.channel.channel import Channel, Rules
from trio_nsqd.channel.lease import ANYWHERE, ZONE, Consumer
from trio_nsqd.model import entries
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import END, LANE_LENGTH, STARTS, Lanes
from trio_nsqd.model.rows import SavedChannel, SavedPage
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.protocol import frames

from . import wire

STATES = READY, DEFERRED, IN_FLIGHT, DEAD = "ready", "deferred", "in_flight", "dead"
# Times are multiples of a quarter second, which a float holds exactly.
SIZE, TIMEOUT, LONGEST, TTL = 20, 2, 3, 4.1
DELAYS = st.sampled_from([0, 0, 0.5, 1.5, 6])
RANDOMS = st.randoms(use_true_random=True)


def body_at(position):
    return b"%020d" % position


class Source:
    """Two lanes. A cold run must be sent for, and a damaged one reads as a gap."""

    def __init__(self):
        self.ends = [start + 100 for start in STARTS]  # near the end of a page
        self.firsts = [*self.ends]
        self.runs, self.ids = {}, {}  # by position
        self.cold, self.damaged, self.sent_for = set(), set(), set()

    def append(self, count, delay, now):
        lane, first_id = int(delay > 0), len(self.ids) + 1
        positions = range(self.ends[lane], self.ends[lane] + count)
        bodies = [*map(body_at, positions)]
        data = frames.messages(bodies, sizes := [*map(len, bodies)], first_id, now.wall_ns)
        dues = [now.wall_ms + int(delay * 1000)] * count * lane
        run = Run(positions.start, first_id, SIZE * (positions.start - self.firsts[lane]), sizes, dues, data)
        self.runs |= dict.fromkeys(positions, run)
        self.ids |= zip(positions, range(first_id, first_id + count), strict=True)
        self.ends[lane] = positions.stop
        return lane, positions

    def read(self, position, ahead=0):
        if (run := self.runs[position]) in self.cold:
            self.sent_for.add(run)
            return None
        return Gap(run.first, run.end, "damaged") if run in self.damaged else run

    def arrive(self):
        """False if nothing was sent for."""
        arrived, self.sent_for = self.sent_for, set()
        self.cold -= arrived
        return bool(arrived)


@attrs.define
class Message:
    state: str
    time: float  # when it is due or times out; or, if it is ready, since when at the earliest
    attempts: int = 0
    unread: bool = False  # it is in the immediate backlog
    consumer: Consumer | None = None
    delivered: float = 0
    sent: bool = False


class ChannelMachine(RuleBasedStateMachine):
    def __init__(self, moves):
        super().__init__()
        self.moves = moves  # of all runs, to show that they reach each one
        self.source, self.messages, self.saved = Source(), {}, SavedChannel()
        self.time = self.renewed = 100.0  # a replay or a restart may start a TTL again
        self.booted, self.rules, self.paused = 0, Rules(), False
        self.boot()

    def boot(self):
        self.consumers, self.unsent, self.drops = [], [], Counter()
        self.channel = Channel(self.source, self.on_drop, self.saved, self.rules, self.now)

    @property
    def now(self):
        return Instant(self.time - self.booted, int(self.time * 1000) * 10**6 + 1_800_000_000 * 10**9)

    def having(self, state):
        return {position: message for position, message in sorted(self.messages.items()) if message.state == state}

    def look(self):
        """The state and attempts of each position that the channel has."""
        found = {}
        for run in dict.fromkeys(self.source.runs.values()):
            survey = enumerate(self.channel.survey(run.first, run.end, run.dues, self.now), run.first)
            found |= {position: (standing.state, standing.attempts) for position, standing in survey if standing}
        return found

    # The model's moves

    def move(self, position, how, message=None):
        self.moves[how] += 1
        self.messages[position] = message
        if not message:
            del self.messages[position]

    def give_back(self, position, how, delay=0, excused=False):
        attempts = self.messages[position].attempts
        if not excused and 0 < self.rules.max_attempts <= attempts:
            self.move(position, f"dead after {how}", Message(DEAD, self.time, attempts))
        else:
            self.move(position, how, Message(DEFERRED if delay else READY, self.time + delay, attempts - excused))

    def on_drop(self, cause, count, gap):
        self.drops[cause] += count

    def account_for_drops(self, **reasons):
        """The channel chooses what a limit drops. Each must be counted, and fit one of the causes that it gave."""
        if self.drops:
            reasons["damaged"] = lambda position, _: self.source.runs[position] in self.source.damaged
            gone = sorted(self.messages.keys() - self.look().keys())
            assert len(gone) == self.drops.total()
            for position in gone:
                causes = [cause for cause in self.drops if reasons[cause](position, self.messages[position])]
                assert causes, f"{self.messages[position]} was dropped for none of {self.drops}"
                self.move(position, causes[0])
            self.drops.clear()

    def take_lease(self, lease):
        consumer = lease.consumer
        assert consumer in self.consumers and not self.paused
        for position in map(lease.position_of, lease.ids):
            old = self.messages[position]
            assert (old.state, old.attempts + 1) == (READY, lease.attempts)
            assert not self.rules.ttl_ms or self.time - max(old.time, self.renewed) < TTL
            new = Message(IN_FLIGHT, self.time + TIMEOUT, lease.attempts, False, consumer, self.time)
            self.move(position, "advance", new)
        assert len(self.held_by(consumer)) <= consumer.ready_count
        self.unsent.append(lease)

    def held_by(self, consumer):
        return [position for position, message in self.messages.items() if message.consumer is consumer]

    @rule()
    def drive(self):
        """Do as the broker would, until the channel has nothing more to do."""
        channel, now = self.channel, self.now
        for position, message in [*self.messages.items()]:
            if message.state == IN_FLIGHT and message.time <= self.time:
                self.give_back(position, "timeout", excused=not message.sent)
            elif message.state == DEFERRED and message.time <= self.time:
                self.move(position, "due", Message(READY, message.time, message.attempts))
        unread = [position for position, message in sorted(self.messages.items()) if message.unread]
        for _ in range(1000):
            if channel.next_deadline <= now.seconds:
                channel.expire(now.seconds, now)
            for lease in channel.advance(now):
                self.take_lease(lease)
            channel.check_invariants()
            if not self.source.arrive() and channel.next_deadline > now.seconds:
                break
        else:
            raise AssertionError("it never comes to rest")
        self.account_for_drops(
            ttl=lambda _, message: message.state == READY and self.rules.ttl_ms and self.time - message.time > TTL,
            sampled=lambda _, message: message.state == READY and any(c.sample_rate for c in self.consumers),
        )
        left = [self.messages[position].unread for position in unread if position in self.messages]
        assert left == sorted(left), "first deliveries are out of order"
        has_room = any(consumer.ready_count > len(self.held_by(consumer)) for consumer in self.consumers)
        assert self.paused or not (has_room and channel.depth), "a consumer waits beside a ready message"
        timers = [message.time for message in self.messages.values() if message.state in (DEFERRED, IN_FLIGHT)]
        assert all(channel.next_deadline <= time - self.booted for time in timers), "it would sleep past a timer"

    @invariant()
    def counts_agree(self):
        channel, counts = self.channel, Counter(message.state for message in self.messages.values())
        channel.check_invariants()
        found = [channel.depth, channel.deferred_count, channel.in_flight_count, channel.dead_count]
        assert found == [counts[state] for state in STATES]
        assert channel.unfinished_bytes == SIZE * (len(self.messages) - counts[IN_FLIGHT] * (not self.rules.metered))
        assert not self.drops

    @rule(state=st.sampled_from(STATES))
    def peek(self, state):
        """It is no invariant, since to look tidies what the channel would else leave for later."""
        assert self.channel.first_from(0, [state]) == min(self.having(state), default=END)
        assert self.look() == {position: (m.state, m.attempts) for position, m in self.messages.items()}
        pinned = {*map(entries.position_of, self.channel.pins(0, END))}
        starts = Lanes(*(self.channel.backlog_start(lane, END) for lane in (0, 1)))
        assert all(position in pinned or position >= starts.at(position) for position in self.messages)

    # The log, and time

    @initialize(limit=st.sampled_from([0, 1, 2]), count=st.integers(1, 70), rng=RANDOMS)
    def begin(self, limit, count, rng):
        """With messages in every state, or most runs would be over before there were any."""
        self.configure(limit, ttl=False, metered=True)
        self.attach(rng.choice([1, 5, 40]), 0, ANYWHERE)
        self.publish(count, 0, via_topic=False)
        self.answer(rng, rng.randrange(4))
        self.drive()
        self.pump()
        if rng.random() < 0.2:  # left to the rules, these two are so rare that some runs never meet them
            self.trouble_the_log(rng, damage=True)
            self.wait(TIMEOUT, pump=False)
        rng.choice([lambda: self.detach(rng, False, False), lambda: self.wait(TIMEOUT, False), *[self.pump] * 4])()

    @rule(count=st.sampled_from([1, 3, 70]), delay=DELAYS, via_topic=st.booleans())
    def publish(self, count, delay, via_topic):
        lane, new = self.source.append(count, delay, self.now)
        if via_topic:
            given = Backlog([(new.start, new.stop)], SIZE * count)
            self.channel.add_backlogs(Lanes(Backlog(), given) if lane else Lanes(given, Backlog()))
        else:
            self.channel.add(lane, new.start, new.stop, SIZE * count)
        self.messages |= {at: Message(DEFERRED if delay else READY, self.time + delay, unread=not delay) for at in new}

    @rule(rng=RANDOMS, damage=st.booleans())
    def trouble_the_log(self, rng, damage):
        runs = [*dict.fromkeys(self.source.runs.values())]
        self.source.cold = {run for run in runs if rng.random() < 0.7}
        self.source.damaged |= {run for run in runs if damage and rng.random() < 0.2}

    @rule(seconds=st.sampled_from([0.25, 1, 2, 5]), pump=st.booleans())
    def wait(self, seconds, pump):
        if pump:
            self.pump()
        self.time += seconds
        self.drive()

    @rule()
    def checkpoint(self):
        row, pages = self.channel.take_changes(self.now)
        stored = self.saved.pages | {n: p and SavedPage(entries.to_bytes(p.entries), p.epoch) for n, p in pages.items()}
        self.saved = SavedChannel(row, {number: page for number, page in stored.items() if page})

    @rule(downtime=st.sampled_from([0, 1]))
    def restart(self, downtime):
        self.checkpoint()
        self.time += downtime
        self.booted, self.renewed = self.time - 7, self.time
        self.boot()
        attempts = {position: count for position, (_, count) in self.look().items()}
        for position, message in self.having(IN_FLIGHT).items():
            # A page that was stored while its lease waited for the pump is not stored again for the send alone.
            most = message.attempts - (not message.sent) - bool(self.rules.max_attempts)
            assert most - message.sent <= attempts[position] <= max(most, 0)
            self.move(position, "restart", Message(READY, message.delivered, attempts[position]))
        self.drive()

    # Consumers

    @rule(
        ready=st.sampled_from([1, 5, 40]), rate=st.sampled_from([0] * 5 + [50]), near=st.sampled_from([ANYWHERE, ZONE])
    )
    def attach(self, ready, rate, near):
        self.consumers.append(consumer := Consumer(timeout=TIMEOUT, sample_rate=rate, nearness=near))
        self.channel.attach(consumer)
        self.channel.set_ready(consumer, ready)

    @precondition(lambda self: self.consumers)
    @rule(rng=RANDOMS, ready=st.sampled_from([0, 3, 200]), closing=st.booleans())
    def set_ready(self, rng, ready, closing):
        self.channel.set_ready(rng.choice(self.consumers), ready, closing=closing and not ready)

    @precondition(lambda self: self.consumers)
    @rule(rng=RANDOMS, interrupted=st.booleans(), pump=st.booleans())
    def detach(self, rng, interrupted, pump):
        if pump:
            self.pump()
        self.consumers.remove(consumer := rng.choice(self.consumers))
        limit = self.rules.max_attempts
        for position in self.held_by(consumer):
            message = self.messages[position]
            excused = not message.sent or (limit > 0 and (interrupted or consumer.closing))
            if excused or message.attempts < 3 or 0 < limit <= message.attempts:  # else it waits out its timeout
                self.give_back(position, "detach", excused=excused)
        self.channel.detach(consumer, self.now, interrupted=interrupted)

    @rule()
    def pump(self):
        for lease in self.unsent:
            for frame in wire.take_frames(bytearray(lease.take_frames())):
                message = self.messages[position := int(frame.body)]
                assert (message.consumer, message.attempts) == (lease.consumer, frame.attempts)
                assert int(frame.id, 16) == self.source.ids[position] and not message.sent
                message.sent = True
            if lease.consumer in self.consumers:
                self.channel.review(lease.consumer)
        self.unsent = []
        assert all(message.sent for message in self.having(IN_FLIGHT).values())

    @precondition(lambda self: self.consumers)
    @rule(rng=RANDOMS, rounds=st.integers(1, 4))
    def answer(self, rng, rounds):
        for _ in range(rounds):
            self.drive()
            self.pump()
            consumer = rng.choice(self.consumers)
            for verb in rng.choices([self.finish, self.requeue, self.requeue, self.touch], k=3):
                own = self.held_by(consumer)
                others = [position for position in self.source.ids if position not in own]
                own, others = rng.sample(own, rng.randint(0, len(own))), rng.sample(others, min(len(others), 2))
                missing = verb(consumer, own, [self.source.ids[position] for position in own + others], rng)
                assert [*missing] == [self.source.ids[position] for position in others]

    def finish(self, consumer, positions, ids, rng):
        for position in positions:
            self.move(position, "finish")
        return self.channel.finish(consumer, ids, self.now)

    def requeue(self, consumer, positions, ids, rng):
        delay, excused = rng.choice([0, 0, 0.5, 6]), consumer.closing and self.rules.max_attempts > 0
        for position in positions:
            self.give_back(position, "delay" if delay else "requeue", delay, excused)
        return self.channel.requeue(consumer, ids, delay, self.now)

    def touch(self, consumer, positions, ids, rng):
        for message in map(self.messages.get, positions):
            message.time = min(self.time + TIMEOUT, message.delivered + LONGEST)
        return self.channel.touch(consumer, ids, self.now)

    # Limits

    @rule(limit=st.sampled_from([0, 1, 2, 5]), ttl=st.booleans(), metered=st.booleans())
    def configure(self, limit, ttl, metered):
        self.rules = Rules(max_attempts=limit, ttl_ms=round(ttl * TTL * 1000), longest_timeout=LONGEST, metered=metered)
        self.channel.set_rules(self.rules)

    @rule(paused=st.sampled_from([False, False, True]))
    def pause(self, paused):
        self.paused = paused
        self.channel.set_paused(paused)

    @rule(window=st.sampled_from([0, 10, 100]))
    def keep_count(self, window):
        self.drive()  # so that no consumer has room
        before = self.channel.depth
        self.channel.keep_count(window)
        self.account_for_drops(ephemeral_overflow=lambda _, message: message.state == READY)
        assert self.channel.depth == min(before, window)

    @rule(count=st.sampled_from([0, 10, 100]))
    def keep_bytes(self, count):
        def waiting():
            return sorted(position for position, message in self.messages.items() if message.state != IN_FLIGHT)

        before = waiting()
        for _ in range(1 + 2 * len(before)):
            self.channel.keep_bytes(SIZE * count, self.now)
            self.source.arrive()
        self.account_for_drops(max_bytes=lambda _, message: message.state != IN_FLIGHT)
        assert len(waiting()) <= count
        if not self.source.damaged:
            stamps = {position: self.source.runs[position].timestamp(position) for position in before}
            assert sorted(map(stamps.get, waiting())) == sorted(stamps.values())[max(len(before) - count, 0) :]

    # Operators

    @rule()
    def empty(self):
        self.channel.empty()
        self.account_for_drops(emptied=lambda _, message: message.state != DEAD)
        assert self.messages == self.having(DEAD)

    @precondition(lambda self: self.having(DEAD))
    @rule(rng=RANDOMS, revive=st.booleans(), one=st.booleans())
    def release_dead(self, rng, revive, one):
        dead = [rng.choice([*self.having(DEAD)])] if one else [*self.having(DEAD)]
        span = (dead[0], dead[0] + 1) if one else (0, END)
        assert (self.channel.revive(*span, self.now) if revive else self.channel.discard(*span))[0] == len(dead)
        self.account_for_drops(dead_emptied=lambda position, _: position in dead)
        for position in dead * revive:
            self.move(position, "revive", Message(READY, self.time))

    @precondition(lambda self: self.messages)
    @rule(rng=RANDOMS)
    def remove(self, rng):
        run = self.source.runs[rng.choice([*self.messages])]
        chosen = rng.sample(range(run.first, run.end), rng.randint(1, run.end - run.first))
        for lease in self.unsent:  # one that has not gone out is taken back whole
            positions = {*map(lease.position_of, lease.unanswered())}
            for position in positions if positions.intersection(chosen) else ():
                self.give_back(position, "remove", excused=True)
        count = self.channel.remove(dict.fromkeys(sorted(chosen), SIZE), "discarded", self.now)
        assert count == self.drops.total() == len(self.messages.keys() & chosen)
        self.account_for_drops(discarded=lambda position, _: position in chosen)

    def replayed(self, position):
        if position < LANE_LENGTH:
            return Message(READY, self.time, unread=True)
        due = (self.source.runs[position].dues[0] - self.now.wall_ms) / 1000
        return Message(DEFERRED, self.time + max(due, 0))

    @rule(rng=RANDOMS, lane=st.integers(0, 1), dry_run=st.booleans())
    def replay(self, rng, lane, dry_run):
        start = rng.randint(self.source.firsts[lane], end := self.source.ends[lane])
        end = rng.choice([end, rng.randint(start, end)])
        new = [position for position in range(start, end) if position not in self.messages]
        offered = Backlog([(start, end)], SIZE * (end - start))
        assert self.channel.replay(lane, start, end, offered, self.now, dry_run=dry_run) == len(new)
        for position in new * (not dry_run):
            self.move(position, "replay", self.replayed(position))
            self.renewed = self.time

    @rule(dry_run=st.booleans())
    def replay_entries(self, dry_run):
        self.drive()  # so that all are below the backlog
        offers = {at: self.replayed(at) for at in range(self.source.firsts[1], self.source.ends[1], 2)}
        offered = [
            entries.pack(int((m.time - self.booted) * 1000), at, SIZE, 0, entries.DEFERRED) for at, m in offers.items()
        ]
        new = sorted(offers.keys() - self.messages.keys())
        assert self.channel.replay_entries(offered, self.now, dry_run=dry_run) == len(new)
        for position in new * (not dry_run):
            self.move(position, "replay", offers[position])

    @rule(rng=RANDOMS, dry_run=st.booleans())
    def skip(self, rng, dry_run):
        cut, ready = rng.randint(self.source.firsts[0], self.source.ends[0]), self.having(READY)
        bytes_after = SIZE * sum(message.unread for position, message in ready.items() if position >= cut)
        count = self.channel.skip_backlog(cut, bytes_after, dry_run=dry_run)
        count += self.channel.skip_held(0, lambda entry: entries.position_of(entry) < cut, dry_run=dry_run)[0]
        assert count == sum(position < cut for position in ready)
        assert self.drops.total() == count * (not dry_run)
        self.account_for_drops(seek=lambda position, message: message.state == READY and position < cut)


def test_a_channel_agrees_with_the_model_through_every_move():
    made = Counter()
    run_state_machine_as_test(lambda: ChannelMachine(made), settings=settings(max_examples=400, stateful_step_count=50))
    moves = {"advance", "due", "finish", "requeue", "delay", "timeout", "detach", "restart", "revive", "replay"}
    moves |= {f"dead after {how}" for how in ("requeue", "delay", "timeout", "detach")}
    moves |= {"ttl", "ephemeral_overflow", "max_bytes", "sampled", "damaged", "seek", "emptied", "dead_emptied"}
    moves |= {"discarded"}
    assert not moves - made.keys()
