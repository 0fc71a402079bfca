"""One seed: random steps, and then faults stop and everything must come out."""

import random
from collections import Counter

import trio
import trio.testing

from ..fake_disk import FakeDisk
from ..rig import open_rig
from .admin import Admin
from .audit import Audit
from .clients import TIMEOUT, Clients
from .keyed import WINDOW, KeyedProducer
from .model import TOPICS, Model, unfinished
from .server import RESERVE, SYNC_TIMEOUT, Server
from .surroundings import surroundings

_LONGEST_STEP = 300


class Simulation:
    def __init__(self, rig, rng, tally):
        self.rig, self.rng, self.tally, self.model = rig, rng, tally, Model()
        self.server = Server(rig, rng, self.model, tally)
        self.clients = Clients(self.server)
        self.keyed = KeyedProducer(self.server, self.clients)
        self.audit = Audit(self.server, self.clients)
        self.admin = Admin(self.server, self.clients, self.audit)

    async def start(self):
        rig, rng = self.rig, self.rng
        rig.disk.latency, rig.disk.cached = rng.choice([0.0005, 0.01]), rng.choice([0, 0.5, 1])
        rig.lending, rig.busy = rng.random() < 0.7, rng.random() < 0.5
        await rig.start(
            ack=rng.choice(["sync", "sync", "write"]),
            max_bytes_per_file=rng.choice([300, 2000, 8000, 50_000]),
            msg_timeout=TIMEOUT,
            sync_timeout=SYNC_TIMEOUT,
            min_free_disk=RESERVE,
            key_window=WINDOW,
        )
        for name, retain in TOPICS.items():
            if retain or rng.random() < 0.5:
                await self.admin.create_topic(name)
                await self.admin.create_channel(name, "a")

    async def wait(self):
        await trio.sleep(self.rng.choice([0.05, 0.3, 0.3, 1.2, 5]))

    async def stop_cleanly(self):
        await self.clients.settle()
        await self.server.restart()

    def choose_steps(self, count):
        rng, server, clients = self.rng, self.server, self.clients
        weights = {
            clients.publish: 30,
            clients.publish_into_a_crash: 1,
            self.keyed.publish: 6,
            self.keyed.repeat: 2,
            self.keyed.cancel: 2,
            clients.answer: 25,
            clients.subscribe: 8,
            clients.disconnect: 4,
            clients.say_cls: 1,
            clients.catch_up: 3,
            clients.answer_a_frozen_daemon: 0.5,
            self.wait: 8,
            self.admin.administer: 10,
            self.admin.load: 3,
            self.audit.run: 4,
            server.toggle_faults: rng.choice([0, 2]),
            server.toggle_full_disk: rng.choice([0, 0, 2]),
            server.crash_soon: rng.choice([1, 3]),
            server.crash_now: 0.5,
            server.plant_bug: rng.choice([0, 2]),
            self.stop_cleanly: 0.5,
        }
        return rng.choices([*weights], [*weights.values()], k=count)

    async def drain(self):
        server, clients = self.server, self.clients
        server.calm()
        await clients.settle()
        await server.revive()
        await clients.dismiss(TOPICS)
        for name in TOPICS:
            await self.admin.open_up(name)
            for channel in self.model.topics[name].channels:
                await clients.subscribe(name, channel)
        for _ in range(60):
            await trio.sleep(0.5)
            while any(consumer.holding for consumer in clients.consumers):
                await clients.answer(["FIN"])
                await trio.sleep(0.02)
        stats = await self.audit.run()
        assert not [claim for claim in self.model.claims() if claim.required], "messages were lost"
        assert not any(unfinished(counts) for topic in stats.values() for counts in topic["channels"])
        await trio.sleep(70)  # a long delay's message is looked at once a minute
        stats = await self.audit.run()
        assert not any(stats[name]["disk_bytes"] for name in ("plain", "brief")), "finished messages were kept"

    async def run(self, steps):
        await self.start()
        for step in [*self.choose_steps(steps), self.drain]:
            with trio.move_on_after(_LONGEST_STEP) as scope:
                await self.server.revive()
                await step()
            assert not scope.cancelled_caught, f"{step.__name__} never ended"
            self.server.check()
            await trio.sleep(self.rng.choice([0, 0.0002, 0.005]))
        self.tally["sends that went the direct way"] = sum(stream.direct_sends for stream in self.clients.served)
        self.tally["sends that waited"] = sum(stream.slow_sends for stream in self.clients.served)


def simulate(seed, steps=250):
    """Raises AssertionError if the daemon breaks a promise. Returns a count of what happened."""
    rng, tally = random.Random(seed), Counter()

    async def main():
        async with open_rig(FakeDisk(seed)) as rig:
            simulation = Simulation(rig, rng, tally)
            try:
                await simulation.run(steps)
            finally:
                simulation.server.calm()

    try:
        with surroundings(rng, tally):
            trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    except* AssertionError as group:
        while isinstance(group, BaseExceptionGroup):
            group = group.exceptions[0]
        raise AssertionError(f"seed {seed}: {group}") from group
    return +tally
