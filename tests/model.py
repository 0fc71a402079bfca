"""What a client may expect of a daemon, worked out from what was said on the wire and nothing else."""

import math
from collections import defaultdict

import attrs

CHECKPOINT = 1.0  # a crash may bring back what was finished within this
SLACK = 0.003  # due times are rounded to whole ms


@attrs.define(eq=False)
class Published:
    body: bytes
    topic: str
    order: tuple  # the publisher, and its count
    due: float
    deferred: bool
    stored_at: float | None = None  # when an OK or a delivery showed it stored
    id: bytes | None = None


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
        message.id, message.stored_at = frame.id, message.stored_at or now
        claim.holder, claim.not_before, claim.attempts, claim.seen = consumer, now + timeout, frame.attempts, True
        return claim

    def answered(self, claim, consumer, now, delay=None):
        """A FIN, or with `delay` a REQ. One that may have come too late proves nothing."""
        in_time = claim.holder is consumer and now < claim.not_before - SLACK
        if delay is None:
            claim.owed, claim.finished_at = False, now if in_time else claim.finished_at
        if claim.holder is consumer:
            claim.holder, claim.not_before = None, now + (delay or 0) * in_time

    def released(self, topic, name, consumer, now):
        self.topics[topic].channels[name].lost_consumer_at = now
        for claim in self.claims():
            if claim.holder is consumer:
                claim.holder, claim.not_before = None, -math.inf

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
                if message.stored_at is not None and message.stored_at > synced_until:
                    message.stored_at = None

    def check_counts(self, stats):
        """`stats` is /stats' topics by name, taken while no publish is under way."""
        assert {name for name, topic in self.topics.items() if topic.channels} <= set(stats)
        for name, figures in stats.items():
            topic = self.topics[name]
            stored = sum(message.stored_at is not None for message in topic.waiting)
            assert stored * (not topic.lossy) <= figures["depth"] <= len(topic.waiting), f"depth of {name}"
            assert figures["paused"] == topic.paused
            assert topic.settings.items() <= figures.items()
            channels = {c["channel_name"]: c for c in figures["channels"] if "#" not in c["channel_name"]}
            assert set(channels) == set(topic.channels)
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
