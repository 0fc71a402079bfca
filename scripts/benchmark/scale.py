"""Large backlogs, many connections and many timers: each at a tenth of its size, then whole."""

import random
import resource
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime

from . import load, traffic
from .load import Consumer, Producer, Tally
from .servers import OURS, Server

SIZES = (100, 300)

# In a process of its own, so that the generator's work does not count as the daemon's pause.
_PINGER = """
import select, socket, sys, time
sock, worst = socket.create_connection(("127.0.0.1", int(sys.argv[1]))), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.002)[0]:
    started = time.perf_counter()
    sock.sendall(b"GET /ping HTTP/1.1\\r\\n\\r\\n")
    sock.recv(4096)
    worst = max(worst, time.perf_counter() - started)
print(worst * 1000)
"""


@contextmanager
def longest_pause(server, figures, name):
    """The slowest /ping meanwhile, which is at least the longest pause of the event loop."""
    with subprocess.Popen([sys.executable, "-c", _PINGER, str(server.http)], stdin=-1, stdout=-1) as pinger:
        pinger.stdout.readline()
        yield
        figures[f"{name}: longest pause, ms"] = float(pinger.communicate()[0])


def timed(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def fill(server, topic, count, sizes=SIZES, batch=200, window=8):
    """The same bodies over and over, to spare the generator's memory."""
    each = min(count, 250 * batch, (64 << 20) // sizes[1] // batch * batch)
    commands = traffic.commands("MPUB", topic, range(each), sizes, (batch,))
    producer = Producer(server, (commands * (count // each + 1))[: count // batch], window)
    load.drive([producer])
    load.close([producer])


def consume(server, topic, count, **options):
    consumer = Consumer(server, topic, "c", Tally(count), 2500, **options)
    load.drive([consumer])
    return consumer


def channel(server, topic="t"):
    return server.topic(topic)["channels"][0]


def wait_for(check):
    deadline = time.perf_counter() + 120
    while not check():
        assert time.perf_counter() < deadline, "it did not happen in time"
        time.sleep(0.05)


def start(_):
    """An idle daemon."""
    with Server(OURS) as server:
        server.stop(signal.SIGTERM)
        return {"start, ms": server.start() * 1000, "resident MB": server.memory()}


def timers(scale):
    """600 channels: how late a 100 ms DPUB arrives."""
    with Server(OURS) as server:
        idle = [Consumer(server, f"t{n}", "c", None, 1) for n in range(int(600 * scale))]
        producer, late = Producer(server, [b""]), []
        for number in range(0, len(idle), len(idle) // 20):
            idle[number].start()
            started = time.perf_counter()
            producer.send(b"DPUB t%d 100\n\0\0\0\1x" % number)
            idle[number].receive()
            late.append((time.perf_counter() - started) * 1000 - 100)
        load.close([*idle, producer])
        return {"median lateness, ms": statistics.median(late), "worst lateness, ms": max(late)}


def backlog(scale):
    """5 million messages, and a consumer at RDY 2500 that never reads 600 of 1 MB."""
    count, figures = int(5e6 * scale), {}
    with Server(OURS, "--retain=1h") as server:
        server.create("t", "c")
        server.create("big", "c")
        with longest_pause(server, figures, "flooding"):
            fill(server, "t", count // 2, window=1000)
            middle = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            fill(server, "t", count // 2, window=1000)
        fill(server, "big", int(600 * scale), (10**6, 10**6), 1)
        deaf = Consumer(server, "big", "c", None, 2500)
        deaf.start()
        time.sleep(1)
        figures["peak MB"] = server.memory()
        server.stop(signal.SIGKILL)
        figures["back up after kill -9, ms"] = server.start() * 1000
        assert (channel(server)["depth"], channel(server, "big")["depth"]) == (count, int(600 * scale))
        figures["seek, ms"] = timed(lambda: server.request("POST", f"/channel/seek?topic=t&channel=c&to={middle}"))
        assert channel(server)["depth"] == count // 2
        with longest_pause(server, figures, "emptying and deleting"):
            server.request("POST", "/channel/empty?topic=t&channel=c")
            for topic in ("t", "big"):
                server.request("POST", f"/topic/delete?topic={topic}")
            wait_for(lambda: server.disk() < 30)
        load.close([deaf])
    return figures


def connections(scale):
    """2,000 topics, each with a channel and a log, and 5,000 idle consumers."""
    topics, figures = int(2000 * scale), {}
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Server(OURS) as server:
        load.drive([producer := Producer(server, [b"PUB t%d\n\0\0\0\1x" % n for n in range(topics)], topics)])
        sockets = [socket.create_connection(("127.0.0.1", server.tcp)) for _ in range(int(5000 * scale))]
        for number, sock in enumerate(sockets):
            sock.sendall(b"  V2SUB t%d c\nRDY 10\n" % (number % topics))
        assert all(sock.recv(10) == load.OK for sock in sockets)
        time.sleep(1)
        cpu = server.cpu()
        time.sleep(31)  # one round of heartbeats, and of their answers
        for sock in sockets:
            assert load.HEARTBEAT in sock.recv(4096)
            sock.sendall(b"NOP\n")
        time.sleep(1)
        figures["CPU, %"] = (server.cpu() - cpu) / 32 * 100
        for path in ("/stats?format=json", "/stats", "/metrics"):
            figures[f"{path}, ms"] = statistics.median(timed(lambda: server.request("GET", path)) for _ in range(5))  # noqa: B023
        figures["peak MB"] = server.memory()
        figures["stop, ms"] = server.stop(signal.SIGTERM) * 1000
        for sock in (*sockets, producer.socket):
            sock.close()
    return figures


def deferred(scale):
    """A million deferred messages, each with its own delay of 15 to 25 s, through a restart and delivery."""
    count, figures, rng = int(1e6 * scale), {}, random.Random(1)
    bodies = traffic.bodies(range(count), SIZES)
    commands = [b"DPUB t %d\n%b" % (rng.randrange(15_000, 25_000), traffic.sized(body)) for body in bodies]
    with Server(OURS) as server:
        server.create("t", "c")
        with longest_pause(server, figures, "publishing"):
            load.drive([producer := Producer(server, commands, 5000)])
            time.sleep(1)
        figures["peak MB"] = server.memory()
        server.stop(signal.SIGKILL)
        figures["back up after kill -9, ms"] = server.start() * 1000
        with longest_pause(server, figures, "delivering"):
            figures["delivering, s"] = timed(lambda: load.close([producer, consume(server, "t", count)])) / 1000
        figures["peak MB since the restart"] = server.memory()
    return figures


def shedding(scale):
    """A million deferred messages are dropped at once: while they wait, and once they are due."""
    count, figures, rng = int(1e6 * scale), {}, random.Random(1)
    ways = {
        "emptying": "/channel/empty?topic=t&channel=c",
        "deleting": "/channel/delete?topic=t&channel=c",
        "a cap": "/topic/config?topic=t&max_bytes=1&overflow=drop-oldest",
    }
    ways_once_due = {
        "a TTL": "/channel/config?topic=t&channel=c&ttl=1ms",
        "a seek": "/channel/seek?topic=t&channel=c&to=latest",
    }
    for state, least, more in [("waiting", 3_000_000, {}), ("due", 1, ways_once_due)]:
        commands = [b"DPUB t %d\n\0\0\0\2xx" % (least + rng.randrange(3000)) for _ in range(count)]
        for way, target in (ways | more).items():
            with Server(OURS) as server:
                server.create("t", "c")
                load.drive([producer := Producer(server, commands, 5000)])
                load.close([producer])
                wait_for(lambda: channel(server)["depth" if more else "deferred_count"] == count)  # noqa: B023
                with longest_pause(server, figures, f"{state}, {way}"):
                    server.request("POST", target)
                    wait_for(lambda: not any(c["depth"] + c["deferred_count"] for c in server.topic("t")["channels"]))
                    time.sleep(1)
    return figures


def flood(scale):
    """The largest commands, made of one-byte messages, to a consumer and then through a restart."""
    size, figures = int((5 << 20) * scale), {}
    binary = (size // 5 - 1).to_bytes(4) + b"\0\0\0\1x" * (size // 5 - 1)
    lines = b"x\n" * (size // 2)

    def take_some():
        consumer = Consumer(server, "t", "c", Tally(200_000 * scale), 2500)
        load.drive([consumer])
        load.close([consumer])

    for ack in ("sync", "write"):
        with Server(OURS, f"--ack={ack}") as server:
            server.create("t", "c")
            with longest_pause(server, figures, f"--ack={ack}"):
                for query, body in [("", lines), ("&binary=true", binary), ("&defer=3600000", lines[: size // 3])] * 2:
                    server.request("POST", f"/mpub?topic=t{query}", body)
                load.drive([producer := Producer(server, [b"MPUB t\n" + traffic.sized(binary)] * 4, 4)])
                load.close([producer])
                take_some()
            server.stop(signal.SIGKILL)
            server.start()
            with longest_pause(server, figures, f"--ack={ack}, reading them back"):
                take_some()
    return figures


def stragglers(scale):
    """600 MB pass six messages that are requeued for an hour, and six deferred for as long."""
    each = int(100_000 * scale)
    with Server(OURS) as server:
        server.create("t", "c")
        for _ in range(6):
            server.request("POST", "/pub?topic=t&defer=3600000", b"deferred")
            server.request("POST", "/pub?topic=t", b"requeued")
            holder = Consumer(server, "t", "c", None, 1)
            holder.start()
            holder.send(b"REQ %b 3600000\nCLS\n" % holder.receive()[18:34])
            holder.expect(b"CLOSE_WAIT")
            fill(server, "t", each, (1000, 1000))
            load.close([holder, consume(server, "t", each)])
        time.sleep(15)
        assert channel(server)["deferred_count"] == 12
        return {"MB on disk after 15 s": server.disk()}


def dead(scale):
    """100,000 dead letters."""
    count, figures = int(100_000 * scale), {}
    with Server(OURS, "--max-attempts=1") as server:
        server.create("t", "c")
        fill(server, "t", count)
        killer = Consumer(server, "t", "c", tally := Tally(1), 2500, requeue=True)

        def until_all_are_dead(_):
            tally.count = channel(server)["dead_count"] == count

        load.drive([killer], until_all_are_dead)
        load.close([killer])
        with longest_pause(server, figures, "requeueing"):
            figures["requeue, ms"] = timed(lambda: server.request("POST", "/channel/dead/requeue?topic=t&channel=c"))
        assert channel(server)["depth"] == count
    return figures


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (start, timers, backlog, connections, deferred, shedding, flood, stragglers, dead)
}


def report(names, _runs):
    print("\n### Scale\n\n| Scenario | Figure | A tenth | Whole |\n|---|---|--:|--:|")
    for name in names.split(",") if names else SCENARIOS:
        title, tenth, whole = SCENARIOS[name].__doc__.rstrip("."), SCENARIOS[name](0.1), SCENARIOS[name](1)
        for figure in whole:
            cells = (f"{value:,.{int(value < 10)}f}" for value in (tenth[figure], whole[figure]))
            print(f"| {title} | {figure} | {' | '.join(cells)} |", flush=True)
            title = ""
