"""Scenarios in which a little work is asked for beside much that merely exists. Each takes its size."""

import math
import random
import statistics
import time
from functools import partial

from . import clients, traffic
from .clients import Client, Consumer, Tally
from .servers import OURS, Daemon
from .steps import (
    channel,
    consume,
    fill,
    hold,
    longest_pause,
    make_dead_letters,
    publish,
    timed,
    until_channel_has,
)

_HOUR_MS = 3_600_000


def _topics(server, count):
    names = [f"t{n}" for n in range(math.ceil(count))]
    server.create(names, ["c"])
    return names


def _delivery_costs(server, topics, each, body_size, *, ready=1, seconds=2):
    """Give each topic a consumer, until it has had `each` messages or the time is up."""
    tallies = [Tally(each) for _ in topics]
    consumers = [Consumer(server, topic, "c", tally, ready) for topic, tally in zip(topics, tallies, strict=True)]
    server.settle()
    cpu, read = server.cpu(), server.bytes_read()
    taken = clients.drive(consumers, seconds)
    cpu, read = server.cpu() - cpu, server.bytes_read() - read
    clients.close(consumers)
    count = sum(len(tally.numbers) for tally in tallies)
    return {
        "messages delivered": count,
        "seconds": taken,
        "CPU µs a message": cpu / max(count, 1) * 1e6,
        "bytes read for each byte delivered": read / max(count * body_size, 1),
        "peak MB": server.memory(),
    }


def large_batches(scale):
    """Backlogs of 1 MB MPUBs on 30 topics, read at RDY 1."""
    with Daemon(OURS) as server:
        topics = _topics(server, 30 * scale)
        publish(server, [traffic.mpub(topic, [bytes(200)] * 4900) for topic in topics * 2])
        return _delivery_costs(server, topics, 9800, 200)


def ttl(scale):
    """60 topics with two 4 MB MPUBs each, of which the first was requeued, read at RDY 1."""
    figures = {}
    for name, flags in [("no TTL", ()), ("a TTL", ("--ttl=1h",))]:
        with Daemon(OURS, *flags) as server:
            topics = _topics(server, 60 * scale)
            for topic in topics:
                publish(server, [traffic.mpub(topic, [bytes(400_000)] * 10)] * 2)
            clients.close([hold(server, topic, 10)[0] for topic in topics])
            costs = _delivery_costs(server, topics, 20, 400_000, seconds=10)
            figures |= {f"{name}: {figure}": value for figure, value in costs.items() if "CPU" not in figure}
    return figures


def leases(scale):
    """Eight topics with a 4 MB MPUB of 20-byte messages each, read at RDY 1 for 10 s."""
    count = int(166_000 * scale)
    with Daemon(OURS) as server:
        topics = _topics(server, 8)
        publish(server, [traffic.mpub(topic, [bytes(20)] * count) for topic in topics], 1)
        return _delivery_costs(server, topics, count, 20, seconds=10 * scale)


def jitter(scale):
    """100,000 messages of 1 kB come back after requeues with random delays."""
    count, rng = int(100 * scale) * 1000, random.Random(1)
    with Daemon(OURS) as server:
        server.create(["t"], ["c"])
        fill(server, "t", count, (996, 996), 1000)
        least = 500 + count // 40  # ms, so that none comes back before all have been requeued
        retrier = consume(server, "t", count, answer=lambda each: b"REQ %b %d\n" % (each, least + rng.randrange(2000)))
        retrier.send(b"CLS\n")
        retrier.expect(b"CLOSE_WAIT")
        clients.close([retrier])
        until_channel_has(server, count, "depth")
        return _delivery_costs(server, ["t"], count, 996, ready=2500, seconds=4)


def _trickle(server):
    """The cost of ten messages a second, published to t and finished on c."""
    producer, consumer = Client(server), Consumer(server, "t", "c", Tally(0), 1)
    consumer.start()
    server.settle(quiet=0.5)
    cpu, written, started = server.cpu(), server.bytes_written(), time.perf_counter()
    for tick in range(1, 31):
        producer.send(traffic.pub("t", b"hi"))
        producer.expect(clients.OK)
        consumer.readable()
        time.sleep(max(0, started + tick / 10 - time.perf_counter()))
    cpu, written, seconds = server.cpu() - cpu, server.bytes_written() - written, time.perf_counter() - started
    clients.close([producer, consumer])
    return {"CPU, %": cpu / seconds * 100, "MB written a second": written / seconds / 1e6}


def _put_in_flight(server, count):
    server.create(["t"], ["c"])
    fill(server, "t", count // 2500 * 2500, batch=100)
    return [hold(server, "t", 2500) for _ in range(count // 2500)]


def trickle_flight(scale):
    """Ten messages a second beside 100,000 in flight."""
    with Daemon(OURS, "--msg-timeout=10m") as server:
        holders = _put_in_flight(server, int(100_000 * scale))
        figures = _trickle(server)
        clients.close(consumer for consumer, _ in holders)
    return figures


def trickle_channels(scale):
    """Ten messages a second to 3,000 channels."""
    with Daemon(OURS) as server:
        server.create(["t"], ["c", *(f"c{n}" for n in range(1, int(3000 * scale)))])
        return _trickle(server)


def trickle_retained(scale):
    """Ten messages a second beside 500,000 that were deferred and then requeued for an hour, with retention."""
    count = int(50 * scale) * 10_000
    with Daemon(OURS, "--retain=1h") as server:
        server.create(["t"], ["c"])
        for _ in range(count // 10_000):
            server.request("POST", "/mpub?topic=t&defer=1", b"xxxxxxxx\n" * 10_000)
        retrier = consume(server, "t", count, answer=lambda each: b"REQ %b %d\n" % (each, _HOUR_MS))
        until_channel_has(server, count, "deferred_count")
        clients.close([retrier])
        time.sleep(6)  # for the work that follows a requeue, such as moving stragglers, to begin
        return _trickle(server)


def one_delay(scale):
    """With a retention of 1 s, 200 MB of briefly deferred messages pass one that is deferred for an hour."""
    megabytes = int(200 * scale)
    with Daemon(OURS, "--retain=1s") as server:
        server.create(["t"], ["c"])
        server.request("POST", f"/pub?topic=t&defer={_HOUR_MS}", b"straggler")
        for _ in range(megabytes):
            server.request("POST", "/mpub?topic=t&defer=1", (b"x" * 9999 + b"\n") * 100)
        consumer = consume(server, "t", megabytes * 100)
        time.sleep(12)
        clients.close([consumer])
        assert (channel(server)["depth"], channel(server)["deferred_count"]) == (0, 1)
        return {"MB on disk after 12 s": server.disk()}


def touch(scale):
    """100,000 messages in flight are each touched three times."""
    figures = {}
    with Daemon(OURS) as server:
        holders = _put_in_flight(server, int(100_000 * scale))
        server.settle()
        cpu = server.cpu()
        with longest_pause(server, figures, "touching"):
            for consumer, ids in holders * 3:
                consumer.send(b"".join(b"TOUCH %b\n" % each for each in ids))
            for consumer, _ in holders:
                consumer.send(b"CLS\n")
                consumer.expect(b"CLOSE_WAIT")
        figures["CPU µs a TOUCH"] = (server.cpu() - cpu) / (len(holders) * 2500 * 3) * 1e6
        clients.close(consumer for consumer, _ in holders)
    return figures


def dead_by_id(scale):
    """One dead letter among 500,000 is discarded by its ID."""
    count = int(500_000 * scale)
    with Daemon(OURS, "--max-attempts=1") as server:
        ids = random.Random(1).sample(make_dead_letters(server, count), 20)
        server.settle()
        discards = [
            partial(server.request, "POST", f"/channel/dead/empty?topic=t&channel=c&id={i.decode()}") for i in ids
        ]
        times = list(map(timed, discards))
        assert channel(server)["dead_count"] == count - 20
        return {"median, ms": statistics.median(times), "worst, ms": max(times)}


SCENARIOS = (
    large_batches,
    ttl,
    leases,
    jitter,
    trickle_flight,
    trickle_channels,
    trickle_retained,
    one_delay,
    touch,
    dead_by_id,
)
