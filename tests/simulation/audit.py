"""Comparing what the daemon says of itself with the model."""

import base64

from .model import balance


class Audit:
    def __init__(self, server, clients):
        self.server, self.clients, self.model = server, clients, server.model
        self._balances = {}
        server.before_restart.append(self._balances.clear)

    def forget(self, topic, channels):
        for channel in channels:
            self._balances.pop((topic, channel), None)

    async def run(self):
        """Returns /stats' topics by name, unless the daemon went down."""
        await self.clients.settle()
        if not (reply := await self.server.http("GET /stats?format=json&include_mem=false")):
            return None
        self.model.check_counts(stats := {topic["topic_name"]: topic for topic in reply.json["topics"]})
        for name, topic in stats.items():
            for counts in topic["channels"]:
                key = name, counts["channel_name"]
                assert self._balances.setdefault(key, balance(counts)) == balance(counts), f"{key} miscounted"
                connected = [c for c in self.clients.consumers if (c.topic, c.channel) == key and not c.client.closed]
                assert counts["client_count"] == len(connected), f"{key} has a consumer that is gone"
        name = self.server.rng.choice([*stats])
        for counts in stats[name]["channels"]:
            await self._peek(name, counts)
        return stats

    async def _peek(self, name, counts):
        """It shows only a channel's own unfinished messages, and all its dead letters."""
        state, channel = self.server.rng.choice(["ready", "in_flight", "deferred", "dead"]), counts["channel_name"]
        reply = await self.server.http(f"GET /channel/peek?topic={name}&channel={channel}&state={state}&limit=1000")
        if reply and reply.status == 200:
            claims, messages = self.model.topics[name].channels[channel].claims, reply.json["messages"]
            for body in (base64.b64decode(message["body_base64"]) for message in messages):
                assert body in claims, f"a peek at {name}:{channel} showed {body}, which is not its own"
                assert claims[body].finished_at is None, f"a peek showed {body} after its FIN"
            if state == "dead" and not (self.server.may_be_damaged or self.model.topics[name].lossy):
                assert len(messages) >= counts["dead_count"]
