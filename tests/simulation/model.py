"""What a client may expect of a daemon, worked out from what was said on the wire and nothing else."""

import math
from collections import defaultdict

import attrs

CHECKPOINT = 1.0  # a crash may bring back what was finished within this
SLACK = 0.003  # due times are rounded to whole ms
TOPICS = {"plain": 0, "retained": 360_000, "brief": 3, "bounded": 0}  # and how many seconds each retains


@attrs.define(eq=False)
class Published:
    body: bytes
    topic: str
    order: tuple  # the publisher, and its count
    command: list = attrs.field(repr=False)  # it and the others of its MPUB
    sent_at: float
    due: float
    stored_at: float | None = None  # when an OK or a delivery showed it stored
    id: bytes | None = None
    only: object = attrs.field(default=None, repr=False)  # the channel, if it was loaded into one

    @property
    def deferred(self):
        return self.due > self.sent_at

    def note_stored(self, now):
        """A command is all or nothing, so one message speaks for the rest."""
        for message in self.command:
            message.stored_at = message.stored_at or now


@attrs.define(eq=False)
class Claim:
    """One message in one channel."""

    message: Published
    owed: bool = True  # if it was stored, the channel must still deliver it
    finished_at: float | None = None  # by a FIN that was surely in time
    holder: object = None
    not_before: float = -math.inf
    attempts: int = 0  # of the last delivery seen, while no crash can have lowered it
    seen: bool = False
    late_requeues: list = attrs.Factory(list)  # by whom; each may yet hit that consumer's next delivery

    @property
    def required(self):
        return self.owed and self.message.stored_at is not None


@attrs.define
class Channel:
    claims: dict = attrs.Factory(dict)
    paused: bool = False
    settings: dict = attrs.Factory(dict)
    latest: dict = attrs.Factory(dict)  # the last first delivery to each consumer from each publisher
    lost_consumer_at: float = -math.inf
    replayed: bool = False


@attrs.define
class Topic:
    waiting: list = attrs.Factory(list)
    handed_off: list = attrs.Factory(list)
    channels: dict = attrs.Factory(dict)
    paused: bool = False
    settings: dict = attrs.Factory(dict)
    created: bool = False  # by a call of its own
    lossy: bool = False  # it has been told to drop messages at some time


class Model:
    def __init__(self):
        self.topics = defaultdict(Topic)
        self.ids = {}

    def claims(self):
        return (claim for topic in self.topics.values() for c in topic.channels.values() for claim in c.claims.values())

    def publish(self, message):
        self.topics[message.topic].waiting.append(message)
        self.hand_off(message.topic)

    def load(self, message, due):
        topic = self.topics[message.topic]
        topic.handed_off.append(message)
        message.only.claims[message.body] = Claim(message, owed=not topic.lossy, not_before=due)

    def hand_off(self, name):
        topic = self.topics[name]
        if topic.channels and not topic.paused:
            for channel in topic.channels.values():
                self.grant(topic, channel, topic.waiting)
            topic.handed_off += topic.waiting
            topic.waiting = []

    def grant(self, topic, channel, messages):
        for message in messages:
            channel.claims[message.body] = Claim(message, owed=not topic.lossy, not_before=message.due)

    def replay(self, name, channel, since, now):
        """A seek that ended by `now`. It only adds: what is unfinished stays as it is."""
        topic = self.topics[name]
        channel.replayed = True
        for message in topic.handed_off:
            if message.only and message.only is not channel:
                continue
            claim = channel.claims.get(message.body)
            if not (claim and claim.owed) and (message.stored_at or now) > since - SLACK:
                owed = message.sent_at > since + SLACK and self._is_retained(message, now) and not topic.lossy
                channel.claims[message.body] = Claim(message, owed=owed, not_before=message.due)

    def _is_retained(self, message, now):
        """Surely. A delay, however long, keeps a message for as long as a channel waits for it."""
        claims = (channel.claims.get(message.body) for channel in self.topics[message.topic].channels.values())
        awaited = message.due > now + SLACK and any(claim and claim.owed for claim in claims)
        retain = TOPICS[message.topic]
        return retain > 0 and (awaited or message.sent_at + retain > now + SLACK)

    def skip(self, channel, before, now):
        """A seek that ended by `now` dropped the ready messages that were published before then."""
        for claim in channel.claims.values():
            claim.owed &= claim.message.sent_at > before + SLACK or claim.not_before > now + SLACK

    def make_lossy(self, name):
        topic = self.topics[name]
        topic.lossy = True
        for channel in topic.channels.values():
            for claim in channel.claims.values():
                claim.owed = False

    def delivered(self, topic, name, consumer, frame, now, timeout):
        channel = self.topics[topic].channels[name]
        claim = channel.claims.get(frame.body)
        assert claim, f"{topic}:{name} delivered {frame}, which is not its own"
        message = claim.message
        if consumer in claim.late_requeues and frame.attempts < claim.attempts:
            claim.late_requeues.remove(consumer)  # a late REQ hit it, and the next delivery was heard first
            return claim
        assert claim.finished_at is None, f"{frame} was delivered after its FIN"
        assert now >= claim.not_before - SLACK, f"{frame} came while deferred or in flight"
        assert frame.attempts > claim.attempts, f"{frame} follows attempt {claim.attempts}"
        assert self.ids.setdefault(frame.id, frame.body) == frame.body, f"{frame} has another message's ID"
        assert message.id in (None, frame.id), f"{frame} changed its ID"
        if frame.attempts == 1 and not (claim.seen or message.deferred or channel.replayed):
            publisher, number = message.order
            latest, when = channel.latest.get((consumer, publisher), (-1, now))
            # A batch is split among consumers, so a share that one never got comes after the others' shares.
            assert number > latest or when <= channel.lost_consumer_at, f"{frame} is out of order"
            channel.latest[consumer, publisher] = number, now
        message.id = frame.id
        message.note_stored(now)
        claim.holder, claim.not_before, claim.attempts, claim.seen = consumer, now + timeout, frame.attempts, True
        if consumer in claim.late_requeues:
            claim.late_requeues.remove(consumer)
            claim.not_before = now
        return claim

    def answered(self, claim, consumer, now, delay=None):
        """A FIN, or with `delay` a REQ. One that may have come too late proves nothing."""
        in_time = claim.holder is consumer and now < claim.not_before - SLACK
        if delay is None:
            claim.owed, claim.finished_at = False, now if in_time else claim.finished_at
        elif not in_time:
            claim.late_requeues.append(consumer)
        if claim.holder is consumer:
            claim.holder, claim.not_before = None, now + (delay or 0) * in_time

    def released(self, topic, name, consumer, now):
        channel = self.topics[topic].channels[name]
        channel.lost_consumer_at = now
        for claim in channel.claims.values():
            if claim.holder is consumer:
                claim.holder, claim.not_before = None, -math.inf

    def closing(self, consumer):
        """What it gives back after its CLS may not count as an attempt."""
        for frame, claim in consumer.holding:
            claim.attempts = min(claim.attempts, frame.attempts - 1)

    def interrupted(self):
        """Where attempts are limited, one that the daemon itself cut short is given back."""
        for topic in self.topics.values():
            for channel in topic.channels.values():
                for claim in channel.claims.values() if channel.settings.get("max_attempts") else ():
                    claim.attempts = max(claim.attempts - 1, 0)

    def crashed(self, checkpointed_until, synced_until):
        for claim in self.claims():
            if claim.finished_at is None or claim.finished_at > checkpointed_until:
                claim.finished_at, claim.attempts, claim.not_before = None, 0, claim.message.due
        for topic in self.topics.values():
            for message in (*topic.waiting, *topic.handed_off):
                if message.only and (message.stored_at or message.sent_at) > synced_until:
                    # If it is lost, so is whose it was. Every channel counts its gap in the log, until that is read.
                    gap = attrs.evolve(message, body=b"gap " + message.body, command=[], stored_at=None, only=None)
                    self.publish(gap)
                if message.stored_at is not None and message.stored_at > synced_until:
                    message.stored_at = message.id = None  # a retry under its key would store it anew

    def check_counts(self, stats):
        """`stats` is /stats' topics by name, taken while no publish is under way."""
        for name, topic in self.topics.items():
            assert name in stats or not (topic.created or any(m.stored_at for m in topic.waiting)), f"{name} is gone"
        for name, figures in stats.items():
            topic = self.topics[name]
            stored = sum(message.stored_at is not None for message in topic.waiting)
            assert stored * (not topic.lossy) <= figures["depth"] <= len(topic.waiting), f"depth of {name}"
            assert figures["paused"] == topic.paused
            assert topic.settings.items() <= figures.items()
            channels = {c["channel_name"]: c for c in figures["channels"] if "#" not in c["channel_name"]}
            assert set(channels) == set(topic.channels), f"{name} has the channels {[*channels]}"
            for channel_name, channel in topic.channels.items():
                counts, claims = channels[channel_name], channel.claims.values()
                least, most = sum(c.required for c in claims), sum(c.finished_at is None for c in claims)
                assert least <= unfinished(counts) <= most, f"{name}:{channel_name} should have {least} to {most}"
                assert counts["paused"] == channel.paused
                assert channel.settings.items() <= counts.items()


def unfinished(counts):
    return sum(counts[key] for key in ("depth", "in_flight_count", "deferred_count", "dead_count"))


def balance(counts):
    """What a channel had when the daemon started. Nothing may change it: each message is in exactly one state."""
    gone = counts["finish_count"] + sum(counts["dropped"].values())
    return unfinished(counts) + gone - counts["message_count"] - counts["replayed_count"]
