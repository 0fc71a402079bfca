"""The shapes of traffic, and one measured run of each."""

import json
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attrs
import trustme

from . import load, traffic
from .load import Consumer, Producer, Tally
from .servers import Server


@attrs.frozen(kw_only=True)
class Workload:
    title: str
    count: int
    verb: str = "MPUB"
    batches: tuple = (200,)
    producers: int = 2
    window: int = 1  # commands that each producer keeps unanswered
    topics: int = 1
    channels: int = 1
    consumers: int = 0  # on each channel
    ready: int = 2500
    backlog: bool = False  # publish first, and time only the consumers
    sizes: tuple = (100, 300)
    transport: str = ""
    auth: bool = False
    requeue: bool = False
    delay: int = 0
    slow_consumers: int = 0
    rate: int = 0  # publish this many a second, and measure latency
    flags: tuple = ()
    our_flags: tuple = ()


_ONE = {"verb": "PUB", "batches": (1,)}
_PIPELINED = {**_ONE, "producers": 4, "window": 64}
_THROUGH = {"consumers": 2, "count": 1_000_000}
_FEATURES = ("--max-attempts=5", "--ttl=1h", "--max-bytes=10GB", "--retain=1h")
_TRACKING = ("--e2e-processing-latency-percentile=0.5,0.99",)

WORKLOADS = {
    "mpub": Workload(title="MPUB of 200, 2 producers, no consumer", count=1_500_000),
    "pipelined": Workload(title="Pipelined PUB, 4 producers, 64 outstanding each", count=600_000, **_PIPELINED),
    "drain": Workload(title="Drain a backlog, 2 consumers", count=1_500_000, consumers=2, backlog=True),
    "drain-singles": Workload(
        title="Drain a backlog written one PUB at a time", count=250_000, producers=1, consumers=2, backlog=True, **_ONE
    ),
    "through": Workload(title="MPUB to consumer", **_THROUGH),
    "channels": Workload(title="Four channels at RDY 200", count=400_000, channels=4, consumers=1, ready=200),
    "tls": Workload(title="MPUB to consumer, TLS", transport="tls", consumers=2, count=600_000),
    "snappy": Workload(title="MPUB to consumer, snappy", transport="snappy", consumers=2, count=400_000),
    "deflate": Workload(title="MPUB to consumer, deflate", transport="deflate", consumers=2, count=200_000),
    "configured": Workload(
        title="MPUB to consumer, dead letters, TTL, cap and retention on", our_flags=_FEATURES, **_THROUGH
    ),
    "auth": Workload(title="MPUB to consumer, auth on", auth=True, **_THROUGH),
    "requeue": Workload(title="Every message requeued once", requeue=True, consumers=2, count=400_000),
    "deferred": Workload(
        title="Every message deferred", count=400_000, consumers=2, delay=50, **_PIPELINED | {"verb": "DPUB"}
    ),
    "producers": Workload(title="64 producers, one PUB at a time", count=128_000, producers=64, **_ONE),
    "topics": Workload(
        title="64 producers on 64 topics, one PUB at a time", count=64_000, producers=64, topics=64, **_ONE
    ),
    "rdy1": Workload(title="32 consumers at RDY 1", count=128_000, consumers=32, ready=1, backlog=True),
    "large": Workload(title="64 kB bodies, to a consumer", count=12_000, consumers=2, sizes=(65536, 65536), **_ONE),
    "http": Workload(title="HTTP /pub, 32 connections", count=96_000, verb="/pub", batches=(1,), producers=32),
    "http-mpub": Workload(title="HTTP /mpub of 200", count=1_000_000, verb="/mpub"),
    "http-auth": Workload(
        title="HTTP /pub, auth on (nsqd checks none)", count=96_000, verb="/pub", batches=(1,), producers=32, auth=True
    ),
    "lone": Workload(title="One producer, one PUB at a time", count=30_000, producers=1, **_ONE),
    "latency": Workload(
        title="p99 delivery at 500 messages a second", count=1500, producers=1, consumers=1, rate=500, **_ONE
    ),
    # Shapes to catch cliffs.
    "odd": Workload(title="MPUB of 7, 61 and 1,013 in turn, to consumer", batches=(7, 61, 1013), **_THROUGH),
    "small": Workload(title="MPUB of 10, to consumer", batches=(10,), consumers=2, count=300_000),
    "rdy20": Workload(title="Drain at RDY 20, 4 consumers", count=500_000, consumers=4, ready=20, backlog=True),
    "shared": Workload(title="MPUB to 16 consumers of one channel", count=600_000, consumers=16, ready=200),
    "many": Workload(
        title="MPUB of 50 to 100 topics", count=500_000, batches=(50,), producers=100, topics=100, consumers=1
    ),
    "mixed": Workload(title="MPUB to 2 fast and 2 slow consumers", slow_consumers=2, ready=200, **_THROUGH),
    "tracked": Workload(title="MPUB to consumer, latency tracking on", flags=_TRACKING, **_THROUGH),
    "pipelined-through": Workload(title="Pipelined PUB to consumer", count=400_000, consumers=2, **_PIPELINED),
    "kilobytes": Workload(
        title="MPUB of 20 bodies of 1 to 8 kB", count=100_000, batches=(20,), sizes=(1024, 8192), consumers=2
    ),
}


@attrs.frozen
class Result:
    value: float  # messages a second, or for latency the p99 in ms
    cpu: float  # the server's, in µs a message
    memory: float  # its peak, in MB
    busy: float  # the generator's share of a core


@lru_cache(maxsize=2)
def _traffic(work):
    """For each producer."""
    each, sharing = work.count // work.producers, work.producers // work.topics
    result = []
    for index in range(work.producers):
        topic, first = f"t{index // sharing}", index % sharing * each
        secret = load.SECRET if work.auth else None
        commands = traffic.commands(
            work.verb, topic, range(first, first + each), work.sizes, work.batches, work.delay, secret
        )
        layer = load.compressor(work.transport)
        result.append(list(map(layer.encode, commands)) if layer else commands)
    return result


@contextmanager
def _auth_server():
    grant = {"topic": ".*", "channels": [".*"], "permissions": ["publish", "subscribe"]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"ttl": 3600, "authorizations": [grant]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"--auth-http-address=127.0.0.1:{server.server_port}"
        server.shutdown()


def _flags(work, ours, stack):
    flags = [*work.flags, *work.our_flags * ours]
    if work.transport == "tls":
        pem = f"{stack.enter_context(tempfile.TemporaryDirectory())}/server.pem"
        trustme.CA().issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
        flags += [f"--tls-cert={pem}", f"--tls-key={pem}"]
    if work.auth:
        flags += [stack.enter_context(_auth_server())] + ["--http-trusted-cidr=127.0.0.1"] * ours
    if not work.rate:
        flags.append("--output-buffer-timeout=5ms")  # or nsqd's 250 ms flush timer would pad the end of a run
    return flags


def _consumers(server, work, count):
    tallies, consumers = [], []
    for topic in range(work.topics):
        for channel in range(work.channels):
            tallies.append(Tally(work.count // work.producers * (work.producers // work.topics)))
            options = work.ready, work.transport, work.auth, work.requeue
            for lag in [0] * count + [0.05] * work.slow_consumers:
                consumers.append(Consumer(server, f"t{topic}", f"c{channel}", tallies[-1], *options, lag))
    return tallies, consumers


def _p99(producer, consumer, tally, rate):
    """Milliseconds from each send to the arrival of that message."""
    sent, arrived = [], []
    producer.start = lambda: None

    def each_turn(elapsed):
        arrived.extend([time.perf_counter()] * (tally.count - len(arrived)))
        if len(sent) < min(elapsed * rate, tally.expected):
            sent.append(time.perf_counter())
            producer.send_up_to(len(sent))

    _, busy = load.drive([producer, consumer], each_turn)
    delays = [when - sent[number] for number, when in zip(tally.in_order(), arrived, strict=True)]
    return statistics.quantiles(delays, n=100)[98] * 1000, busy


def run(work, command, ours, wrap=None):
    """Every message has to arrive exactly once on every channel, or this raises."""
    commands = _traffic(work)
    with ExitStack() as stack:
        server = stack.enter_context(Server(command, *_flags(work, ours, stack)))
        for topic in range(work.topics):
            server.create(f"t{topic}", *(f"c{channel}" for channel in range(work.channels * bool(work.consumers))))
        if work.delay and not ours:
            time.sleep(5.2)  # nsqd runs no timers on a new channel for this long
        clients = [Producer(server, each, work.window, work.transport, work.auth) for each in commands]
        stack.callback(load.close, list(clients))
        if work.backlog:
            load.drive(clients)
            while server.topic("t0")["depth"]:
                time.sleep(0.05)
            clients = []
        tallies, consumers = _consumers(server, work, work.consumers)
        stack.callback(load.close, consumers)

        with wrap(server) if wrap else ExitStack():
            cpu = server.cpu()
            if work.rate:
                value, busy = _p99(clients[0], consumers[0], tallies[0], work.rate)
            else:
                seconds, busy = load.drive(consumers + clients)
                value = sum(tally.expected for tally in tallies) / seconds
            cpu = (server.cpu() - cpu) * 1e6 / sum(tally.expected for tally in tallies)
        result = Result(value, cpu, server.memory(), busy)

        if not consumers:
            tallies, consumers = _consumers(server, work, 1)
            stack.callback(load.close, consumers)
            load.drive(consumers)
        for tally in tallies:
            tally.verify()
    return result
