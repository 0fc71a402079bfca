"""Ten minutes of churn: connections, topics and channels come and go while messages flow."""

import itertools
import time

from . import clients, traffic
from .clients import Consumer, Producer, Tally
from .servers import OURS, Daemon


def _round(server, number):
    topic = f"t{number}" if number % 3 else f"t{number}#ephemeral" if number % 2 else "lasting"
    tallies = {"c": Tally(2200), f"c{number}#ephemeral": Tally(2200)}
    transport = ("", "snappy", "deflate")[number % 3]
    consumers = [Consumer(server, topic, name, tally, 200, transport, requeue=True) for name, tally in tallies.items()]
    batches = traffic.mpubs(topic, 2000, (100, 3000), 50)
    deferred = [traffic.dpub(topic, body, 20) for body in traffic.bodies(range(2000, 2200), (100, 300))]
    producers = [Producer(server, batches, 2), Producer(server, deferred, 20)]
    quitter = Consumer(server, topic, "quit#ephemeral", None, 100)  # leaves with messages in flight
    quitter.start()
    clients.drive(consumers + producers)
    for tally in tallies.values():
        tally.verify()
    server.request("GET", "/metrics")
    clients.close([*consumers, *producers, quitter])
    if number % 3 or number % 2:
        server.request("POST", f"/topic/create?topic={topic.replace('#', '%23')}")
        server.request("POST", f"/topic/delete?topic={topic.replace('#', '%23')}")


def report(seconds):
    """`soak:60` takes a minute."""
    step = seconds / 10
    print("\n### Soak\n\n| Seconds | Rounds | Resident MB | Descriptors | MB on disk |\n|--:|--:|--:|--:|--:|")
    with Daemon(OURS, "--e2e-processing-latency-percentile=0.99", "--log-level=warn") as server:
        started, rounds = time.perf_counter(), itertools.count(1)
        for tenth in range(1, 11):
            while time.perf_counter() < started + tenth * step:
                _round(server, number := next(rounds))
            cells = tenth * step, number, server.memory("VmRSS"), server.descriptors(), server.disk()
            print(f"| {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
