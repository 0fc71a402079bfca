"""An operator's calls."""

import itertools
import json
import math
from datetime import UTC, datetime

import trio

from .model import TOPICS, Channel, Published

CHANNELS = ("a", "b")
_DELETIONS = ("/topic/delete", "/channel/delete", "/channel/discard")
_VERBS = ["pause", "pause", "empty", "delete", "config", "config", "dead", "discard", "seek", "seek", "seek"]


class Admin:
    def __init__(self, server, clients, audit):
        self.server, self.clients, self.audit = server, clients, audit
        self.rng, self.model = server.rng, server.model
        self._numbers = itertools.count()

    async def call(self, line):
        """Repeat it through faults and crashes until it is answered, so that the model knows it happened."""
        for attempt in itertools.count():
            reply = await self.server.http(f"POST {line}")
            if (
                reply and reply.status == 404 and attempt and line.startswith(_DELETIONS)
            ):  # done, but perhaps not stored yet
                reply = await self.server.http("POST /topic/create?topic=retained")
            if not reply:
                await self.server.revive()
            elif reply.status == 200:
                self.server.tally["admin calls"] += 1
                return reply
            else:
                assert reply.status != 404, f"what {line} names is gone"
                assert reply.status == 500, reply
                self.server.make_room()

    async def create_topic(self, name):
        await self.call(f"/topic/create?topic={name}")
        self.model.topics[name].created = True
        if retain := TOPICS[name]:
            await self.call(f"/topic/config?topic={name}&retain={retain}s")

    async def create_channel(self, name, channel):
        self.model.topics[name].channels.setdefault(channel, Channel())
        self.model.hand_off(name)
        await self.call(f"/channel/create?topic={name}&channel={channel}")

    async def administer(self):
        await self.clients.settle()
        await self.server.revive()
        rng = self.rng
        name, channel, verb = rng.choice([*TOPICS]), rng.choice(CHANNELS), rng.choice(_VERBS)
        topic = self.model.topics[name]
        if verb in (
            "empty",
            "delete",
            "seek",
            "dead",
            "discard",
        ):  # what these do to a message on its way out is unknowable
            await self.clients.dismiss([name])
        if not topic.created:
            await self.create_topic(name)
        if channel not in topic.channels:
            await self.create_channel(name, channel)
        elif rng.random() < 0.35:
            await self._change_topic(verb, name, topic)
        else:
            await self._change_channel(verb, name, channel)

    async def load(self):
        """Messages for one channel alone, among whatever publishes are under way. Like those, it is not repeated."""
        rng, now = self.rng, trio.current_time()
        if not (queues := [(name, each) for name, topic in self.model.topics.items() for each in topic.channels]):
            return
        (name, channel), messages, lines = rng.choice(queues), [], []
        stamp, only = self.server.rig.wall_ns(), self.model.topics[name].channels[channel]
        for number in itertools.islice(self._numbers, rng.choice([1, 3, 30])):
            body, delay = f"loaded {number}", rng.choice([0, 0, 0, 0.5, 15])
            standing = {"state": "deferred", "due": stamp + int(delay * 1e9)} if delay else {"state": "ready"}
            fields = {"topic": name, "timestamp": stamp, "channels": {channel: standing}, "body": body}
            lines.append(json.dumps({"type": "message", **fields}))
            messages.append(Published(body.encode(), name, (body, 0), messages, now, now, only=only))
            self.model.load(messages[-1], now + delay)
        if (reply := await self.server.http("POST /load", "\n".join(lines).encode())) and reply.status == 200:
            messages[0].note_stored(trio.current_time())
            self.server.tally["messages loaded"] += len(messages)
        elif reply:
            assert reply.status in (500, 503) and not reply.json["messages"], reply

    async def _change_topic(self, verb, name, topic):
        if verb == "pause":
            await self._pause_topic(name, not topic.paused)
        elif verb == "empty":
            await self.call(f"/topic/empty?topic={name}")
            topic.waiting = []
        elif verb == "delete":
            await self.call(f"/topic/delete?topic={name}")
            del self.model.topics[name]
            self.audit.forget(name, topic.channels)
            if TOPICS[name]:  # else a publish makes it
                await self.create_topic(name)
        elif verb == "config" and name == "bounded":
            cap, overflow = self.rng.choice([0, 600, 5000]), self.rng.choice(["reject", "drop-oldest"])
            topic.settings = {"max_bytes": cap, "overflow": overflow}
            if overflow == "drop-oldest":
                self.model.make_lossy(name)
            await self.call(f"/topic/config?topic=bounded&max_bytes={cap}&overflow={overflow}")

    async def _pause_topic(self, name, paused):
        self.model.topics[name].paused = paused
        self.model.hand_off(name)
        await self.call(f"/topic/{'pause' if paused else 'unpause'}?topic={name}")

    async def _change_channel(self, verb, name, channel_name):
        channels, query = self.model.topics[name].channels, f"topic={name}&channel={channel_name}"
        channel = channels[channel_name]
        if verb == "pause":
            channel.paused = not channel.paused
            await self.call(f"/channel/{'pause' if channel.paused else 'unpause'}?{query}")
        elif verb == "empty":
            await self.call(f"/channel/empty?{query}")
            await self.call(f"/channel/dead/empty?{query}")
            channel.claims = {}
        elif verb == "delete":
            await self.call(f"/channel/delete?{query}")
            del channels[channel_name]
            self.audit.forget(name, [channel_name])
        elif verb == "config":
            ttl = self.rng.choice([0, 3]) * (name == "bounded")
            channel.settings = {"max_attempts": self.rng.choice([0, 1, 3]), "ttl_seconds": ttl}
            if ttl:
                self.model.make_lossy(name)
            await self.call(f"/channel/config?{query}&max_attempts={channel.settings['max_attempts']}&ttl={ttl}s")
        elif verb == "dead":
            await self._revive_dead(query, channel)
        elif verb == "discard":
            await self._discard(query, channel)
        else:
            await self._seek(name, query, channel)

    async def _discard(self, query, channel):
        """One message that is surely unfinished, and whose ID is known."""
        if known := [claim for claim in channel.claims.values() if claim.required and claim.message.id]:
            claim = self.rng.choice(known)
            await self.call(f"/channel/discard?{query}&id={claim.message.id.decode()}")
            del channel.claims[claim.message.body]
            self.server.tally["messages discarded"] += 1

    async def _seek(self, name, query, channel):
        rng, handed_off = self.rng, self.model.topics[name].handed_off
        moment = rng.choice(handed_off).sent_at + rng.uniform(-0.1, 0.1) if handed_off else trio.current_time()
        time = f"{datetime.fromtimestamp(moment + self.server.rig.wall_offset, UTC):%FT%T.%fZ}"
        to, since = rng.choice([("earliest", -math.inf), ("latest", math.inf), *[(time, moment)] * 3])
        skip = to == "latest" or (to == time and rng.random() < 0.3)
        moved = (await self.call(f"/channel/seek?{query}&to={to}&skip={str(skip).lower()}")).json
        assert skip or not moved["skipped"], "a replay dropped messages"
        self.server.tally.update({"messages replayed": moved["replayed"], "messages skipped": moved["skipped"]})
        if skip:
            self.model.skip(channel, since, trio.current_time())
        self.model.replay(name, channel, since, trio.current_time())

    async def _revive_dead(self, query, channel):
        self.server.tally["dead letters requeued"] += (await self.call(f"/channel/dead/requeue?{query}")).json["count"]
        channel.replayed = True
        for claim in channel.claims.values():
            claim.attempts, claim.not_before = 0, claim.message.due

    async def open_up(self, name):
        """Undo all that holds a topic's messages back."""
        await self.create_topic(name)
        await self.create_channel(name, CHANNELS[0])
        await self._pause_topic(name, False)
        for channel_name, channel in self.model.topics[name].channels.items():
            query = f"topic={name}&channel={channel_name}"
            channel.paused, channel.settings = False, {}
            await self.call(f"/channel/config?{query}&max_attempts=0")
            await self.call(f"/channel/unpause?{query}")
            await self._revive_dead(query, channel)
