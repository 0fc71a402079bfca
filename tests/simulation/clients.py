"""Publishers and consumers, which tell the model all that they say and hear."""

import itertools
from collections import deque

import trio
import trio.testing

from .. import wire
from .model import TOPICS, Published

TIMEOUT = 2.0
_ANSWERS = ("FIN",) * 6 + ("REQ", "REQ", "TOUCH", "nothing")


class Publisher:
    def __init__(self, server, client):
        self.server, self.client, self.unanswered = server, client, deque()

    def hear(self, frame):
        if self.server.image:  # but an OK after a bug is still a promise
            return
        if frame == "OK":
            command = self.unanswered.popleft()
            command[0].note_stored(trio.current_time())
            self.server.tally["acknowledged"] += len(command)
        else:
            assert frame.code in ("E_PUB_FAILED", "E_MPUB_FAILED", "E_DPUB_FAILED"), frame
            self.server.tally["publishes refused"] += 1


class Consumer:
    def __init__(self, server, client, topic, channel):
        self.server, self.client, self.topic, self.channel = server, client, topic, channel
        self.holding = []
        self.subscribed = self.closing = self.closed = self.gone = False  # `closed` once its CLS has been answered

    def hear(self, frame):
        self.subscribed |= frame == "OK"
        self.closed |= frame == "CLOSE_WAIT"
        if isinstance(frame, wire.Message) and not (self.server.down or self.gone):
            assert not self.closed, f"{frame} followed CLOSE_WAIT"
            self.server.tally["delivered"] += 1
            claim = self.server.model.delivered(self.topic, self.channel, self, frame, trio.current_time(), TIMEOUT)
            self.holding.append((frame, claim))
            if self.closing:
                self.server.model.closing(self)

    def answers(self, verbs):
        """What it says about the messages that it holds."""
        rng, model, now = self.server.rng, self.server.model, trio.current_time()
        rng.shuffle(self.holding)
        holding, self.holding, data = self.holding, [], b""
        for frame, claim in holding:
            verb = rng.choice(verbs)
            if verb == "FIN":
                data += wire.fin([frame])
                model.answered(claim, self, now)
            elif verb == "REQ":
                data += wire.req([frame], delay := rng.choice([0, 0, 500, 15_000]))
                model.answered(claim, self, now, delay / 1000)
            else:
                data += b"TOUCH %b\n" % frame.id if verb == "TOUCH" else b""
                self.holding.append((frame, claim))
        return data


class Clients:
    def __init__(self, server):
        self.server, self.rig, self.rng, self.model = server, server.rig, server.rng, server.model
        self.publishers, self.consumers = [], []
        self.served = []  # the daemon's end of each connection
        self._numbers = itertools.count()
        server.before_restart.append(self._forget_all)

    def _connect(self, kind, *about):
        """Some connections have narrow pipes, and on some the daemon's sends and receives fall short."""
        rng = self.rng
        client = self.rig.dial(capacities=rng.choices([100, 1000], k=2) if rng.random() < 0.15 else ())
        if rng.random() < 0.15:
            client.server_stream.shorten = lambda size: rng.choice([size, rng.randint(1, size)])
        self.served.append(client.server_stream)
        self.rig.nursery.start_soon(client.read, (party := kind(self.server, client, *about)).hear)
        return party

    def _forget(self, consumer):
        consumer.gone = True
        self.consumers.remove(consumer)
        self.model.released(consumer.topic, consumer.channel, consumer, trio.current_time())

    def _forget_all(self):
        self.publishers = []
        for consumer in [*self.consumers]:
            self._forget(consumer)

    # Publishers

    def _command(self, publisher):
        rng, now = self.rng, trio.current_time()
        topic, verb = rng.choice([*TOPICS]), rng.choice(["PUB", "PUB", "MPUB", "DPUB"])
        delay = rng.choice([1, 300, 4000, 20_000]) * (verb == "DPUB")
        publisher.unanswered.append(command := [])
        for number in itertools.islice(self._numbers, rng.randint(1, 12) if verb == "MPUB" else 1):
            body = (b"%d." % number).ljust(rng.choice([1, 30, 400]), b"x")
            command.append(Published(body, topic, (publisher, number), command, now, now + delay / 1000))
            self.model.publish(command[-1])
        self.server.tally["publishes to a topic not created"] += not self.model.topics[topic].created
        if verb == "MPUB":
            return wire.mpub(topic, wire.bodies(command))
        return wire.dpub(topic, delay, body) if delay else wire.pub(topic, body)

    async def publish(self):
        rng = self.rng
        self.publishers = [publisher for publisher in self.publishers if not publisher.client.closed]
        if len(self.publishers) < 3:
            self.publishers.append(self._connect(Publisher))
            await self.publishers[-1].client.write(b"  V2")
        publisher = rng.choice(self.publishers)
        data = b"".join(self._command(publisher) for _ in range(rng.choice([1, 1, 2, 5])))
        cut = rng.randrange(len(data))
        await publisher.client.write(data[:cut])
        await publisher.client.write(data[cut:])

    async def publish_into_a_crash(self):
        self.server.crash_at(self.rng.choice(["write", "sync"]), self.rng.randrange(3))
        await self.publish()

    async def settle(self):
        """Until no publish is under way."""
        await trio.sleep(0.2)
        while not self.server.down and any(p.unanswered and not p.client.closed for p in self.publishers):
            await trio.sleep(0.2)

    # Consumers

    async def subscribe(self, topic=None, channel=None):
        topic = topic or self.rng.choice([*TOPICS])
        channel = channel or self.rng.choice([*self.model.topics[topic].channels, None])
        if channel and not self.server.down:
            self.consumers.append(consumer := self._connect(Consumer, topic, channel))
            await consumer.client.write(f"  V2SUB {topic} {channel}\nRDY {self.rng.choice([1, 4, 50])}\n".encode())

    async def answer(self, verbs=_ANSWERS):
        for consumer in self.consumers:
            if consumer.holding and not self.server.down:
                await consumer.client.write(consumer.answers(verbs))
                await trio.testing.wait_all_tasks_blocked()

    async def answer_a_frozen_daemon(self):
        """The answers were in time, so they count, and nobody is dropped for silence."""
        await self.settle()
        await trio.testing.wait_all_tasks_blocked()
        if not self.server.down:
            subscribed = [consumer for consumer in self.consumers if consumer.subscribed]
            for consumer in subscribed:
                consumer.client.server_stream.incoming.put(consumer.answers(["FIN", "FIN", "REQ"]))
            self.server.freeze(self.rng.choice([2 * TIMEOUT, 100]))
            await trio.sleep(self.rng.choice([0.01, 1.5]))
            assert self.server.down or not any(c.client.closed for c in subscribed), "a freeze dropped a consumer"

    async def catch_up(self):
        """Consumers work through one topic, so that segments are freed, with a crash perhaps on its way."""
        name = self.rng.choice([name for name in TOPICS if self.model.topics[name].channels] or [*TOPICS])
        for channel in self.model.topics[name].channels:
            await self.subscribe(name, channel)
        for _ in range(8):
            await trio.sleep(0.02)
            await self.answer(["FIN"] * 20 + ["REQ"])
        if self.rng.random() < 0.6:
            self.server.crash_at(call := self.rng.choice(["checkpoint", "checkpoint", "remove", "rename"]))
            await trio.sleep(5 if call == "rename" else 0.3)

    async def say_cls(self):
        if staying := [consumer for consumer in self.consumers if not consumer.closing]:
            self.server.tally["CLS"] += 1
            (consumer := self.rng.choice(staying)).closing = True
            self.model.closing(consumer)
            await consumer.client.write(b"CLS\n")

    async def disconnect(self):
        if self.consumers:
            self._forget(consumer := self.rng.choice(self.consumers))
            if self.rng.random() < 0.5:
                self.server.tally["cancellations"] += 1
                self.model.interrupted()
                consumer.client.server_scope.cancel()
            await consumer.client.wire.stream.aclose()

    async def dismiss(self, topics):
        """Disconnect the consumers of those topics."""
        for consumer in [consumer for consumer in self.consumers if consumer.topic in topics]:
            self._forget(consumer)
            await consumer.client.close()
