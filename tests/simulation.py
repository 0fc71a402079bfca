"""The real daemon under seeded random clients, admin calls, disk faults and crashes, judged by `Model`."""

import base64
import errno
import itertools
import logging
import math
import random
import sys
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor

import trio
import trio.testing

from . import wire
from .fake_disk import FakeDisk
from .model import CHECKPOINT, Channel, Model, Published, balance, unfinished
from .rig import open_rig

TOPICS = ("plain", "retained", "bounded")
CHANNELS = ("a", "b")
TIMEOUT = 2.0
SYNC_TIMEOUT = 0.5


class Publisher:
    def __init__(self, simulation, client):
        self.simulation, self.client, self.unanswered = simulation, client, deque()

    def hear(self, frame):
        if not self.simulation.image and frame == "OK":
            for message in self.unanswered.popleft():
                message.stored_at = message.stored_at or trio.current_time()
                self.simulation.tally["acknowledged"] += 1


class Consumer:
    def __init__(self, simulation, client, topic, channel):
        self.simulation, self.client, self.topic, self.channel = simulation, client, topic, channel
        self.holding, self.gone = [], False

    def hear(self, frame):
        if isinstance(frame, wire.Message) and not (self.simulation.image or self.gone):
            self.simulation.tally["delivered"] += 1
            now = trio.current_time()
            self.holding.append(
                (frame, self.simulation.model.delivered(self.topic, self.channel, self, frame, now, TIMEOUT))
            )


class Simulation:
    def __init__(self, rig, rng):
        self.rig, self.rng, self.model, self.tally = rig, rng, Model(), Counter()
        self.publishers, self.consumers = [], []
        self.numbers = itertools.count()
        self.image = None  # of the disk, once the daemon has crashed; nothing it says after that counts
        self.fuse, self.fuse_call = math.inf, None  # how many disk calls, and of what kind, until it does
        self.fault_rate, self.last_fault = 0, -math.inf
        self.may_be_torn = False
        self.balances = {}

    # Faults

    def on_disk_call(self, call, name):
        self.fuse -= self.fuse_call in (call, None)
        self.tally["files reused"] += call == "rename" and name.endswith(".log")
        if self.fuse < 0 and not self.image:
            self.crash()
        if self.rng.random() < self.fault_rate:
            self.last_fault = trio.current_time()
            self.tally["disk faults"] += 1
            self.may_be_torn = True
            if call == "sync" and name.endswith(".log"):
                self.fuse = max(self.fuse, 1)  # a kill before the blanking of that write is beyond anyone's help
                self.unsynced_since = min(self.unsynced_since, trio.current_time() - 2 * SYNC_TIMEOUT)
            raise OSError(errno.EIO, "planted fault")

    def crash(self):
        power, disk, now = self.rng.random() < 0.7, self.rig.disk, trio.current_time()
        self.image = disk.after_power_cut() if power else disk.after_kill()
        self.tally["power cuts" if power else "kills"] += 1
        at_risk = power and self.rig.options.ack == "write"
        self.may_be_damaged |= at_risk
        self.may_be_torn |= power
        synced = min(self.unsynced_since, now - 2 * SYNC_TIMEOUT) if at_risk else math.inf
        self.model.crashed(min(now, self.unhealthy_since()) - CHECKPOINT, synced)

    def unhealthy_since(self):
        return self.faults_began if self.last_fault > trio.current_time() - CHECKPOINT else math.inf

    async def revive(self):
        """Start again, if there has been a crash."""
        if self.image:
            await self.restart(self.image)

    async def restart(self, image=None):
        self.fault_rate, self.fuse = 0, math.inf
        for consumer in list(self.consumers):
            self.forget(consumer)
        self.check_for_gaps()
        self.model.interrupted()
        await self.rig.stop()
        if self.rng.random() < 0.3:  # and again, in the middle of recovery
            image = await self.crash_in_recovery(image or self.rig.disk)
        self.rig.disk, self.image, self.publishers, self.balances = image or self.rig.disk, None, [], {}
        self.rig.disk.before = self.on_disk_call
        await self.rig.start()
        torn = self.rig.node.broker.dropped["torn"]
        assert self.may_be_torn or not torn, "a log that was left whole is said to be torn"
        self.may_be_torn = bool(torn)  # it is found again until a checkpoint has passed it

    async def crash_in_recovery(self, disk):
        images, calls = [], itertools.count(-self.rng.randrange(12))
        disk.before = lambda *_: next(calls) or images.append(disk.after_kill())
        self.rig.disk = disk
        await self.rig.start()
        await self.rig.stop()
        return images[0] if images else disk

    async def light_fuse(self):
        """Half the time aim at one kind of call, or the rarer moments would seldom be hit."""
        self.fuse_call = self.rng.choice([None, None, None, "checkpoint", "checkpoint", "remove", "sync"])
        self.fuse = min(self.fuse, self.rng.randrange(4 if self.fuse_call else 25))

    async def crash_now(self):
        self.crash()

    async def stop_cleanly(self):
        await self.settle()
        if not self.image:
            self.tally["clean stops"] += 1
            await self.restart()

    async def toggle_faults(self):
        if self.last_fault < trio.current_time() - CHECKPOINT:
            self.faults_began = trio.current_time()
        self.fault_rate = 0 if self.fault_rate else self.rng.choice([0.02, 0.2])

    # Clients

    async def publish(self):
        rng = self.rng
        self.publishers = [publisher for publisher in self.publishers if not publisher.client.closed]
        if len(self.publishers) < 3:
            self.publishers.append(Publisher(self, self.rig.dial()))
            self.rig.nursery.start_soon(self.publishers[-1].client.read, self.publishers[-1].hear)
            await self.publishers[-1].client.write(b"  V2")
        publisher, data = rng.choice(self.publishers), b""
        for _ in range(rng.choice([1, 1, 2, 5])):
            topic, verb = rng.choice(TOPICS), rng.choice(["PUB", "PUB", "MPUB", "DPUB"])
            delay = rng.choice([1, 300, 4000, 20_000]) * (verb == "DPUB")
            messages = []
            for number in itertools.islice(self.numbers, rng.randint(1, 12) if verb == "MPUB" else 1):
                body = (b"%d." % number).ljust(rng.choice([1, 30, 400]), b"x")
                messages.append(
                    Published(body, topic, (publisher, number), trio.current_time() + delay / 1000, delay > 0)
                )
                self.model.publish(messages[-1])
            publisher.unanswered.append(messages)
            if verb == "MPUB":
                data += wire.mpub(topic, wire.bodies(messages))
            else:
                data += wire.dpub(topic, delay, body) if delay else wire.pub(topic, body)
        cut = rng.randrange(len(data))
        await publisher.client.write(data[:cut])
        await publisher.client.write(data[cut:])

    async def subscribe(self, topic=None, channel=None):
        topic = topic or self.rng.choice(TOPICS)
        if channel := channel or self.rng.choice([*self.model.topics[topic].channels, None]):
            consumer = Consumer(self, self.rig.dial(), topic, channel)
            self.consumers.append(consumer)
            self.rig.nursery.start_soon(consumer.client.read, consumer.hear)
            await consumer.client.write(f"  V2SUB {topic} {channel}\nRDY {self.rng.choice([1, 4, 50])}\n".encode())

    async def answer(self, verbs=("FIN",) * 6 + ("REQ", "REQ", "TOUCH", "nothing")):
        for consumer in self.consumers:
            if self.image:
                return
            self.rng.shuffle(consumer.holding)
            holding, consumer.holding, data, now = consumer.holding, [], b"", trio.current_time()
            for frame, claim in holding:
                verb = self.rng.choice(verbs)
                if verb == "FIN":
                    data += wire.fin([frame])
                    self.model.answered(claim, consumer, now)
                elif verb == "REQ":
                    data += wire.req([frame], delay := self.rng.choice([0, 0, 500, 15_000]))
                    self.model.answered(claim, consumer, now, delay / 1000)
                else:
                    data += b"TOUCH %b\n" % frame.id if verb == "TOUCH" else b""
                    consumer.holding.append((frame, claim))
            await consumer.client.write(data)
            await trio.testing.wait_all_tasks_blocked()

    async def catch_up(self):
        """Consumers work through one topic, so that segments are freed, with a crash perhaps on its way."""
        name = self.rng.choice(TOPICS)
        for channel in self.model.topics[name].channels:
            await self.subscribe(name, channel)
        for _ in range(8):
            await trio.sleep(0.02)
            await self.answer(["FIN"] * 20 + ["REQ"])
        if self.rng.random() < 0.4:
            self.fuse, self.fuse_call = 0, self.rng.choice(["checkpoint", "remove", "rename"])
            await trio.sleep(5 if self.fuse_call == "rename" else 0.3)

    def forget(self, consumer):
        consumer.gone = True
        self.consumers.remove(consumer)
        self.model.released(consumer.topic, consumer.channel, consumer, trio.current_time())

    async def disconnect(self):
        if self.consumers:
            self.forget(consumer := self.rng.choice(self.consumers))
            if self.rng.random() < 0.5:
                self.tally["cancellations"] += 1
                self.model.interrupted()
                consumer.client.server_scope.cancel()
            await consumer.client.wire.stream.aclose()

    async def wait(self):
        await trio.sleep(self.rng.choice([0.05, 0.3, 0.3, 1.2, 5]))

    async def settle(self):
        """Until no publish is under way."""
        await trio.sleep(0.2)
        while not self.image and any(p.unanswered and not p.client.closed for p in self.publishers):
            await trio.sleep(0.2)

    # Admin calls

    async def call(self, line):
        """Repeat it through faults and crashes until it is answered, so that the model knows it happened."""
        for attempt in itertools.count():
            reply = await self.rig.http(f"POST {line}")
            if self.image:
                await self.revive()
            elif reply.status == 200:
                self.tally["admin calls"] += 1
                return
            elif reply.status == 404 and attempt:  # deleted by the call before, which may not be stored yet
                line = "/topic/create?topic=plain"
            else:
                assert reply.status == 500, reply

    async def administer(self):
        await self.settle()
        await self.revive()
        rng, model = self.rng, self.model
        name, channel_name = rng.choice(TOPICS), rng.choice(CHANNELS)
        topic, query = model.topics[name], f"topic={name}&channel={channel_name}"
        channel = topic.channels.get(channel_name)
        verb = rng.choice(["pause", "pause", "empty", "delete", "config", "config", "dead", "seek", "seek"])
        if verb in ("empty", "delete", "seek", "dead"):  # what these do to a message on its way out is unknowable
            for consumer in [c for c in self.consumers if c.topic == name]:
                self.forget(consumer)
                await consumer.client.close()
        if not channel:
            topic.channels[channel_name] = Channel()
            model.hand_off(name)
            await self.call(f"/channel/create?{query}")
        elif rng.random() < 0.35:
            await self.administer_topic(verb, name, topic)
        else:
            await self.administer_channel(verb, name, query, topic, channel)
            if verb == "delete":
                del topic.channels[channel_name]
                self.balances.pop((name, channel_name), None)

    async def administer_topic(self, verb, name, topic):
        if verb == "pause":
            topic.paused = not topic.paused
            self.model.hand_off(name)
            await self.call(f"/topic/{'pause' if topic.paused else 'unpause'}?topic={name}")
        elif verb == "empty":
            await self.call(f"/topic/empty?topic={name}")
            topic.waiting = []
        elif verb == "delete":
            await self.call(f"/topic/delete?topic={name}")
            del self.model.topics[name]
            self.balances = {key: value for key, value in self.balances.items() if key[0] != name}
            await self.create(name)
        elif verb == "config" and name == "bounded":
            topic.settings = {
                "max_bytes": self.rng.choice([0, 600, 5000]),
                "overflow": self.rng.choice(["reject", "drop-oldest"]),
            }
            if topic.settings["overflow"] == "drop-oldest":
                self.model.make_lossy(name)
            await self.call(
                "/topic/config?topic=bounded&max_bytes={max_bytes}&overflow={overflow}".format(**topic.settings)
            )

    async def administer_channel(self, verb, name, query, topic, channel):
        if verb == "pause":
            channel.paused = not channel.paused
            await self.call(f"/channel/{'pause' if channel.paused else 'unpause'}?{query}")
        elif verb == "empty":
            await self.call(f"/channel/empty?{query}")
            await self.call(f"/channel/dead/empty?{query}")
            channel.claims = {}
        elif verb == "delete":
            await self.call(f"/channel/delete?{query}")
        elif verb == "config":
            ttl = self.rng.choice([0, 3]) * (name == "bounded")
            channel.settings = {"max_attempts": self.rng.choice([0, 1, 3]), "ttl_seconds": ttl}
            if ttl:
                self.model.make_lossy(name)
            await self.call(f"/channel/config?{query}&max_attempts={channel.settings['max_attempts']}&ttl={ttl}s")
        elif verb == "dead":
            await self.revive_dead(query, channel)
        elif name == "retained" and self.rng.random() < 0.7:
            await self.call(f"/channel/seek?{query}&to=earliest")
            self.model.grant(topic, channel, topic.handed_off)
            channel.replayed = True
        else:
            await self.call(f"/channel/seek?{query}&to=latest")
            for claim in channel.claims.values():
                claim.owed = False

    async def revive_dead(self, query, channel):
        await self.call(f"/channel/dead/requeue?{query}")
        channel.replayed = True
        for claim in channel.claims.values():
            claim.attempts, claim.not_before = 0, claim.message.due

    async def create(self, name):
        await self.call(f"/topic/create?topic={name}")
        if name == "retained":
            await self.call("/topic/config?topic=retained&retain=100h")

    # Checks

    def check_for_gaps(self):
        assert self.may_be_damaged or not self.rig.node.broker.dropped["damaged"], "a log has a gap"

    async def peek(self, stats):
        """It shows only a channel's own unfinished messages, and all its dead letters."""
        name = self.rng.choice(TOPICS)
        for counts in stats[name]["channels"]:
            state, channel = self.rng.choice(["ready", "in_flight", "deferred", "dead"]), counts["channel_name"]
            reply = await self.rig.http(f"GET /channel/peek?topic={name}&channel={channel}&state={state}&limit=1000")
            if reply.status == 200 and not self.image:
                claims, messages = self.model.topics[name].channels[channel].claims, reply.json["messages"]
                assert all(claims[base64.b64decode(m["body_base64"])].finished_at is None for m in messages)
                if state == "dead" and not (self.may_be_damaged or self.model.topics[name].lossy):
                    assert len(messages) >= counts["dead_count"]

    async def audit(self):
        await self.settle()
        stats = await self.rig.topics()
        if self.image:
            return None
        self.check_for_gaps()
        self.model.check_counts(stats)
        for name, topic in stats.items():
            for counts in topic["channels"]:
                key = name, counts["channel_name"]
                assert self.balances.setdefault(key, balance(counts)) == balance(counts), f"{key} miscounted"
                connected = [c for c in self.consumers if (c.topic, c.channel) == key and not c.client.closed]
                assert counts["client_count"] == len(connected), f"{key} has a consumer that is gone"
        await self.peek(stats)
        return stats

    async def drain(self):
        """Faults stop, and everything must come out."""
        self.fault_rate, self.fuse = 0, math.inf
        await self.settle()
        await self.revive()
        for consumer in list(self.consumers):
            self.forget(consumer)
            await consumer.client.close()
        for name in TOPICS:
            topic = self.model.topics[name]
            topic.channels.setdefault("a", Channel())
            await self.call(f"/channel/create?topic={name}&channel=a")
            topic.paused = False
            self.model.hand_off(name)
            await self.call(f"/topic/unpause?topic={name}")
            for channel_name, channel in topic.channels.items():
                query = f"topic={name}&channel={channel_name}"
                channel.paused, channel.settings = False, {}
                await self.call(f"/channel/config?{query}&max_attempts=0")
                await self.call(f"/channel/unpause?{query}")
                await self.revive_dead(query, channel)
                await self.subscribe(name, channel_name)
        for _ in range(60):
            await trio.sleep(0.5)
            while any(consumer.holding for consumer in self.consumers):
                await self.answer(["FIN"])
                await trio.sleep(0.02)
        stats = await self.audit()
        assert not [claim for claim in self.model.claims() if claim.required], "messages were lost"
        assert not any(unfinished(counts) for topic in stats.values() for counts in topic["channels"])
        assert stats["plain"]["disk_bytes"] < 20_000, "finished segments were kept"

    async def run(self, steps):
        rng = self.rng
        self.may_be_damaged, self.unsynced_since, self.faults_began = False, math.inf, math.inf
        self.rig.disk.latency, self.rig.disk.cached = rng.choice([0.0005, 0.01]), rng.choice([0, 0.5, 1])
        self.rig.disk.before = self.on_disk_call
        await self.rig.start(
            ack=rng.choice(["sync", "sync", "write"]),
            max_bytes_per_file=rng.choice([300, 2000, 8000]),
            msg_timeout=TIMEOUT,
            sync_timeout=SYNC_TIMEOUT,
        )
        for name in TOPICS:
            await self.create(name)
        weights = {self.publish: 30, self.answer: 25, self.subscribe: 8, self.disconnect: 4, self.wait: 8}
        weights |= {self.administer: 10, self.audit: 4, self.catch_up: 3, self.toggle_faults: rng.choice([0, 2])}
        weights |= {self.light_fuse: 3, self.crash_now: 0.5, self.stop_cleanly: 0.5}
        for action in rng.choices(list(weights), list(weights.values()), k=steps):
            await self.revive()
            await action()
            await trio.sleep(rng.choice([0, 0.0002, 0.005]))
        await self.drain()


def simulate(seed, steps=250):
    """Raises AssertionError if the daemon breaks a promise. Returns a count of what happened."""

    async def main():
        async with open_rig(FakeDisk(seed)) as rig:
            simulation = Simulation(rig, random.Random(seed))
            await simulation.run(steps)
        return simulation.tally

    # Trio shuffles its tasks; these are the switches that pytest-trio uses to make that repeatable.
    scheduler = trio._core._run
    scheduler._r.seed(seed)
    before, scheduler._ALLOW_DETERMINISTIC_SCHEDULING = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, True
    try:
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    except* AssertionError as group:
        while isinstance(group, BaseExceptionGroup):
            group = group.exceptions[0]
        raise AssertionError(f"seed {seed}: {group}") from group
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = before


def _outcome(seed, steps):
    logging.disable()
    try:
        return simulate(seed, steps)
    except Exception as error:
        print(f"seed {seed} failed: {error!r}", flush=True)
        return Counter(failures=1)


if __name__ == "__main__":
    count, first, steps = map(int, sys.argv[1:])
    with ProcessPoolExecutor() as pool:
        total = sum(pool.map(_outcome, range(first, first + count), itertools.repeat(steps)), Counter())
    print(
        f"{count} seeds, {total['failures']} failed:", ", ".join(f"{n:,} {what}" for what, n in sorted(total.items()))
    )
    sys.exit(total["failures"] > 0)
