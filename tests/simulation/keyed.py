"""A producer that gives each publish a key, retries it until it is answered, and cancels some."""

import itertools
from collections import deque

import attrs
import trio

from .. import wire
from .clients import TIMEOUT
from .model import SLACK, Claim, Published

WINDOW = 400  # --key-window
_TOPICS = ("plain", "retained", "brief")  # none is ever full, so a retry gets through in the end
_REPEAT = "OK REPEAT"


@attrs.define(eq=False)
class Keyed:
    key: str
    topic: object  # the model's, which is another object once the topic has been deleted
    messages: list
    data: bytes
    tries: int = 0


class KeyedProducer:
    def __init__(self, server, clients):
        self.server, self.clients = server, clients
        self.rng, self.model, self.tally = server.rng, server.model, server.tally
        self._answered, self._numbers = [], itertools.count()

    def _new(self, name=None, key=None):
        rng, now, messages = self.rng, trio.current_time(), []
        name, delay = name or rng.choice(_TOPICS), rng.choice([0, 0, 300, 4000, 20_000])
        for number in itertools.islice(self._numbers, rng.choice([1, 1, 5])):
            body = (b"k%d." % number).ljust(rng.choice([1, 30, 400]), b"x")
            order = messages[0].body if messages else body, number  # only a command's own messages keep their order
            messages.append(Published(body, name, order, messages, now, now + delay / 1000))
            self.model.publish(messages[-1])
        key, bodies = key or f"key{number}", wire.bodies(messages)
        if len(bodies) == 1:
            return Keyed(key, self.model.topics[name], messages, wire.kpub(name, key.encode(), body, delay))
        return Keyed(key, self.model.topics[name], messages, wire.kmpub(name, key.encode(), bodies, delay))

    def _remembered(self):
        """Those whose keys must stay known for a good while, unless a power cut took them with their messages."""
        soon = trio.current_time() + WINDOW / 2
        return [
            each
            for each in self._answered
            if self.model.topics[each.messages[0].topic] is each.topic and each.messages[0].due + WINDOW > soon
        ]

    def _allow_gaps(self, each):
        """Under --ack=write, messages that a power cut took are still counted until their gap in the log is read."""
        for message in each.messages:
            gap = attrs.evolve(message, body=b"gap %d" % next(self._numbers), command=[], stored_at=None)
            for messages in (each.topic.waiting, each.topic.handed_off):
                messages += [gap] * (message in messages)
            for channel in each.topic.channels.values():
                if message.body in channel.claims:
                    channel.claims[gap.body] = Claim(gap, owed=False)

    def _perhaps_crash(self, *calls):
        if self.rng.random() < 0.25:
            self.server.crash_at(self.rng.choice(calls), self.rng.randrange(3))

    async def _send(self, publishes):
        """One connection. Returns those that it left unanswered."""
        await self.server.revive()
        server, client, unanswered = self.server, self.server.rig.dial(), deque(publishes)
        known = {each for each in publishes if each.messages[0].stored_at is not None}
        hello, frames = b"  V2" + wire.identify(keys=True, heartbeat_interval=-1), []
        await client.write(hello + b"".join(each.data for each in publishes))
        while len(frames) <= len(publishes) and not server.down and (more := await client.next_frames()):
            frames += more
        for each in publishes:
            each.tries += 1
        for frame in () if server.down else frames[1:]:
            if isinstance(frame, wire.Error):
                assert frame.code in ("E_PUB_FAILED", "E_MPUB_FAILED"), frame
                break
            each = unanswered.popleft()
            assert frame == _REPEAT or each not in known, f"{each.key} was stored twice"
            assert frame == "OK" or each.tries > 1, f"{each.key} was taken for a repeat"
            if frame == "OK" and each.tries > 1 and server.may_be_damaged:
                self._allow_gaps(each)
            each.messages[0].note_stored(trio.current_time())
            self.tally["keyed publishes stored" if frame == "OK" else "repeats"] += 1
            if each not in self._answered:
                self._answered.append(each)
                self.tally["retries that were repeats"] += frame == _REPEAT
        await client.wire.stream.aclose()
        return [*unanswered]

    async def _until_answered(self, publishes):
        self._perhaps_crash("write", "sync", "checkpoint")
        while publishes := await self._send(publishes):
            self.tally["keyed retries"] += 1
            self.server.make_room()
            await trio.sleep(0.05)

    async def publish(self):
        await self._until_answered([self._new() for _ in range(self.rng.choice([1, 1, 3]))])

    async def repeat(self):
        """As a producer would that never heard the OK."""
        if stored := [each for each in self._remembered() if each.messages[0].stored_at is not None]:
            unanswered = await self._send([self.rng.choice(stored)])
            assert self.server.down or not unanswered, "a repeat was refused"

    async def cancel(self):
        if not (remembered := self._remembered()):
            return
        self._answered.remove(each := self.rng.choice(remembered[-5:]))
        first, topic = each.messages[0], each.topic
        if quiet := self.rng.random() < 0.5:  # so that none is in flight
            await self.clients.dismiss([first.topic])
            await trio.sleep(TIMEOUT + 0.5)
        for channel, message in itertools.product(topic.channels.values(), each.messages):
            if claim := channel.claims.get(message.body):
                claim.owed = False
        self._perhaps_crash("checkpoint", None)
        reply = await self._cancel(each)
        if first.stored_at is None:
            self._allow_gaps(each)
        topic.handed_off = [message for message in topic.handed_off if message not in each.messages]
        topic.waiting = [message for message in topic.waiting if message not in each.messages]
        if quiet or first.due > trio.current_time() + SLACK:
            self.tally["messages cancelled"] += reply.json.get("dropped", 0)
            for channel, message in itertools.product(topic.channels.values(), each.messages):
                channel.claims.pop(message.body, None)
        if self.rng.random() < 0.5:
            self.tally["keys used again"] += 1
            await self._until_answered([self._new(first.topic, each.key)])

    async def _cancel(self, each):
        for attempt in itertools.count():
            await self.server.revive()
            stored = each.messages[0].stored_at is not None
            reply = await self.server.http(f"POST /topic/cancel?topic={each.messages[0].topic}&key={each.key}")
            if reply and reply.status != 500:
                assert reply.status == 200 or (reply.status == 404 and (attempt or not stored)), f"{each.key} is lost"
                return reply
            self.server.make_room()
