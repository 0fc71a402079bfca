"""Scenarios that kill the daemon in the midst of sustained publishes, when it has the most to recover."""

import random
import signal
import statistics

from . import clients, traffic
from .clients import Producer
from .servers import OURS, Daemon

_KILLS = 3


def _restarts(topics, commands, each, window):
    """The commands hold `each` messages. What there is to recover rises and falls, hence several kills."""
    times, acknowledged, rng = [], 0, random.Random(1)
    with Daemon(OURS) as server:
        server.create(topics, ["c"])
        for _ in range(_KILLS):
            endless = commands * (10**6 // len(commands))
            producers = [Producer(server, endless, window) for _ in range(4)]
            clients.drive(producers, seconds=rng.uniform(1.5, 2.5))
            server.stop(signal.SIGKILL)
            clients.close(producers)
            acknowledged += each * sum(producer.acknowledged for producer in producers)
            times.append(server.start() * 1000)
            assert server.unfinished() + server.undistributed() >= acknowledged, "acknowledged messages were lost"
    return {
        "back up after kill -9, median ms": statistics.median(times),
        f"worst of {_KILLS}, ms": max(times),
        "messages acknowledged": acknowledged,
    }


def restart_small(scale):
    """A kill in the midst of small PUBs to 1,000 topics."""
    topics = [f"t{n}" for n in range(int(1000 * scale))]
    bodies = traffic.bodies(range(len(topics)), (100, 300))
    return _restarts(topics, list(map(traffic.pub, topics, bodies)), 1, window=250)


def restart_large(scale):
    """A kill in the midst of 1 MB MPUBs to 30 topics."""
    topics, bodies = [f"t{n}" for n in range(30)], list(traffic.bodies(range(int(5000 * scale)), (100, 300)))
    return _restarts(topics, [traffic.mpub(topic, bodies) for topic in topics], len(bodies), window=2)


SCENARIOS = (restart_small, restart_large)
