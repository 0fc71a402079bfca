"""Scenarios with large backlogs, many connections and many timers. Each takes its size and returns its figures."""

import random
import signal
import socket
import statistics
import time
from datetime import UTC, datetime

from . import clients, traffic
from .clients import Consumer, Producer
from .servers import OURS, Daemon, wait_for
from .steps import SIZES, channel, consume, fill, longest_pause, make_dead_letters, publish, timed, until_channel_has


def start(_):
    """An idle daemon."""
    with Daemon(OURS) as server:
        server.stop(signal.SIGTERM)
        return {"start, ms": server.start() * 1000, "resident MB": server.memory()}


def timers(scale):
    """600 channels: how late a 100 ms DPUB arrives."""
    with Daemon(OURS) as server:
        idle = [Consumer(server, f"t{n}", "c", None, 1) for n in range(int(600 * scale))]
        producer, late = Producer(server, [b""]), []
        for number in range(0, len(idle), len(idle) // 20):
            idle[number].start()
            started = time.perf_counter()
            producer.send(b"DPUB t%d 100\n\0\0\0\1x" % number)
            idle[number].receive()
            late.append((time.perf_counter() - started) * 1000 - 100)
        clients.close([*idle, producer])
        return {"median lateness, ms": statistics.median(late), "worst lateness, ms": max(late)}


def backlog(scale):
    """5 million messages, and a consumer at RDY 2500 that never reads 600 of 1 MB."""
    count, figures = int(5e6 * scale), {}
    with Daemon(OURS, "--retain=1h") as server:
        server.create(["t"], ["c"])
        server.create(["big"], ["c"])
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
        seek = f"/channel/seek?topic=t&channel=c&to={middle}&skip=true"
        figures["seek, ms"] = timed(lambda: server.request("POST", seek))
        assert channel(server)["depth"] == count // 2
        with longest_pause(server, figures, "emptying and deleting"):
            server.request("POST", "/channel/empty?topic=t&channel=c")
            for topic in ("t", "big"):
                server.request("POST", f"/topic/delete?topic={topic}")
            wait_for(lambda: server.disk() < 30, "the space to come back")
        clients.close([deaf])
    return figures


def connections(scale):
    """2,000 topics, each with a channel and a log, and 5,000 idle consumers."""
    topics, figures = int(2000 * scale), {}
    with Daemon(OURS) as server:
        clients.drive([producer := Producer(server, [b"PUB t%d\n\0\0\0\1x" % n for n in range(topics)], topics)])
        sockets = [socket.create_connection(("127.0.0.1", server.tcp)) for _ in range(int(5000 * scale))]
        for number, sock in enumerate(sockets):
            sock.sendall(b"  V2SUB t%d c\nRDY 10\n" % (number % topics))
        assert all(sock.recv(10) == clients.OK for sock in sockets)
        time.sleep(1)
        cpu = server.cpu()
        time.sleep(31)  # one round of heartbeats, and of their answers
        for sock in sockets:
            assert clients.HEARTBEAT in sock.recv(4096)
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
    commands = [traffic.dpub("t", body, rng.randrange(15_000, 25_000)) for body in bodies]
    with Daemon(OURS) as server:
        server.create(["t"], ["c"])
        with longest_pause(server, figures, "publishing"):
            clients.drive([producer := Producer(server, commands, 5000)])
            time.sleep(1)
        figures["peak MB"] = server.memory()
        server.stop(signal.SIGKILL)
        figures["back up after kill -9, ms"] = server.start() * 1000
        with longest_pause(server, figures, "delivering"):
            figures["delivering, s"] = timed(lambda: clients.close([producer, consume(server, "t", count)])) / 1000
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
        commands = [traffic.dpub("t", b"xx", least + rng.randrange(3000)) for _ in range(count)]
        for way, target in (ways | more).items():
            with Daemon(OURS) as server:
                server.create(["t"], ["c"])
                publish(server, commands, 5000)
                until_channel_has(server, count, "depth" if more else "deferred_count")
                with longest_pause(server, figures, f"{state}, {way}"):
                    server.request("POST", target)
                    wait_for(lambda: not server.unfinished(), "the messages to be dropped")
                    time.sleep(1)
    return figures


def flood(scale):
    """The largest commands, made of one-byte messages, to a consumer and then through a restart."""
    size, figures = int((5 << 20) * scale), {}
    binary = (size // 5 - 1).to_bytes(4) + b"\0\0\0\1x" * (size // 5 - 1)
    lines = b"x\n" * (size // 2)

    def take_some():
        clients.close([consume(server, "t", 200_000 * scale)])

    for ack in ("sync", "write"):
        with Daemon(OURS, f"--ack={ack}") as server:
            server.create(["t"], ["c"])
            with longest_pause(server, figures, f"--ack={ack}"):
                for query, body in [("", lines), ("&binary=true", binary), ("&defer=3600000", lines[: size // 3])] * 2:
                    server.request("POST", f"/mpub?topic=t{query}", body)
                publish(server, [b"MPUB t\n" + traffic.sized(binary)] * 4)
                take_some()
            server.stop(signal.SIGKILL)
            server.start()
            with longest_pause(server, figures, f"--ack={ack}, reading them back"):
                take_some()
    return figures


def stragglers(scale):
    """600 MB pass six messages that are requeued for an hour, and six deferred for as long."""
    each = int(100_000 * scale)
    with Daemon(OURS) as server:
        server.create(["t"], ["c"])
        for _ in range(6):
            server.request("POST", "/pub?topic=t&defer=3600000", b"deferred")
            server.request("POST", "/pub?topic=t", b"requeued")
            holder = Consumer(server, "t", "c", None, 1)
            holder.start()
            holder.send(b"REQ %b 3600000\nCLS\n" % holder.receive()[18:34])
            holder.expect(b"CLOSE_WAIT")
            fill(server, "t", each, (1000, 1000))
            clients.close([holder, consume(server, "t", each)])
        time.sleep(15)
        assert channel(server)["deferred_count"] == 12
        return {"MB on disk after 15 s": server.disk()}


def dead(scale):
    """100,000 dead letters."""
    count, figures = int(100_000 * scale), {}
    with Daemon(OURS, "--max-attempts=1") as server:
        make_dead_letters(server, count)
        with longest_pause(server, figures, "requeueing"):
            figures["requeue, ms"] = timed(lambda: server.request("POST", "/channel/dead/requeue?topic=t&channel=c"))
        assert channel(server)["depth"] == count
    return figures


SCENARIOS = (start, timers, backlog, connections, deferred, shedding, flood, stragglers, dead)
