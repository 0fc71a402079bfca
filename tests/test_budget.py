"""The one bound on what clients can make the daemon hold, seen from the wire."""

from contextlib import suppress
from functools import partial

import pytest
import trio

from trio_nsqd import budget
from trio_nsqd.http.server import serve_http

from . import wire

LIMIT = 1 << 20
BODY = bytes(300_000)
PIPE = 4096


class Tcp:
    def __init__(self, rig):
        self.client = rig.dial(capacities=(PIPE, 1 << 20))
        self.stream, self.opening = self.client.wire.stream, b"  V2"
        rig.nursery.start_soon(self.client.read)
        self.client.answers_heartbeats = False

    def request(self, body):
        opening, self.opening = self.opening, b""
        return opening + wire.pub("t", body)

    @property
    def oks(self):
        return self.client.replies.count("OK")

    @property
    def dropped(self):
        return self.client.closed or any(isinstance(reply, wire.Error) for reply in self.client.replies)


class Http:
    def __init__(self, rig):
        self.stream = rig.dial(serve_http, capacities=(PIPE, 1 << 20)).wire.stream

    def request(self, body):
        return b"POST /pub?topic=t HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    @property
    def oks(self):
        return self.stream.incoming.data.count(b"HTTP/1.1 200")

    @property
    def dropped(self):
        return self.stream.incoming.ended


class Publisher:
    """It sends in the background, through a narrow pipe, so what it has sent is what the daemon has read."""

    def __init__(self, rig, protocol):
        self.rig, self.connection, self.sent = rig, protocol(rig), 0

    def start(self, body=BODY, *, count=1, stop_at=None, pause=0):
        data = b"".join(self.connection.request(body) for _ in range(count))
        self.rest = data[stop_at or len(data) :]
        self.rig.nursery.start_soon(self.send, data[:stop_at], pause)
        return self

    async def send(self, data, pause=0):
        with suppress(trio.BrokenResourceError):
            for at in range(0, len(data), PIPE):
                await self.connection.stream.send_all(part := data[at : at + PIPE])
                self.sent += len(part)
                await trio.sleep(pause)


@pytest.fixture(params=[Tcp, Http])
async def publisher(request, idle_rig, monkeypatch):
    monkeypatch.setattr(budget, "LIMIT", LIMIT)
    await idle_rig.start()
    await idle_rig.create("t", "c")
    return partial(Publisher, idle_rig, request.param)


@pytest.fixture
def stall(idle_rig):
    """Stops the disk until the event that it returns is set."""
    ended, run = trio.Event(), idle_rig.disk.run

    async def stalled(job):
        await ended.wait()
        return await run(job)

    yield lambda: setattr(idle_rig.disk, "run", stalled) or ended
    ended.set()


def outcomes(publishers):
    return [(each.connection.oks, each.connection.dropped) for each in publishers]


@pytest.mark.parametrize(("size", "count"), [(300_000, 1), (5000, 60)], ids=["large", "pipelined"])
async def test_the_bound_holds_on_a_stalled_disk_and_nobody_is_timed_out(publisher, stall, size, count):
    ended = stall()
    crowd = [publisher().start(bytes(size), count=count) for _ in range(20)]
    await trio.sleep(600)
    each_may_hold = budget.SMALL + 3 * PIPE
    assert LIMIT // 2 < sum(each.sent for each in crowd) < LIMIT + len(BODY) + 20 * each_may_hold
    assert outcomes(crowd) == [(0, False)] * 20
    ended.set()
    await trio.sleep(5)
    assert outcomes(crowd) == [(count, False)] * 20


async def test_requests_that_together_exceed_the_bound_all_finish(publisher):
    crowd = [publisher().start(bytes(LIMIT), pause=0.001) for _ in range(5)]
    await trio.sleep(5)
    assert outcomes(crowd) == [(1, False)] * 5


async def test_stalled_holders_stay_while_nobody_waits(publisher):
    holders = [publisher().start(stop_at=250_000) for _ in range(3)]
    await trio.sleep(30)
    for holder in holders:
        await holder.send(holder.rest)
    await trio.sleep(1)
    assert outcomes(holders) == [(1, False)] * 3


async def test_stalled_holders_are_dropped_when_others_wait(publisher):
    holders = [publisher().start(stop_at=250_000) for _ in range(4)]
    await trio.sleep(5)
    late = publisher().start()
    await trio.sleep(0.5)
    assert outcomes([*holders, late]) == [(0, False)] * 5
    await trio.sleep(3)
    assert outcomes([holders[0], late]) == [(0, True), (1, False)]


async def test_a_slow_holder_that_gets_on_is_not_dropped(publisher):
    slow = publisher().start(bytes(LIMIT), pause=0.1)
    await trio.sleep(10)
    crowd = [publisher().start() for _ in range(10)]
    await trio.sleep(30)
    assert outcomes([slow, *crowd]) == [(1, False)] * 11


async def test_small_exchanges_never_wait(publisher, idle_rig):
    consumer = await idle_rig.consumer()
    holders = [publisher().start(stop_at=250_000) for _ in range(8)]
    await trio.sleep(0.1)
    assert sum(holder.sent for holder in holders) < 8 * 200_000, "memory is not short"
    small = publisher().start(bytes(10_000))
    with trio.fail_after(0.2):
        assert await idle_rig.ok("GET /ping") == b"OK"
        await trio.sleep(0.05)
        assert outcomes([small]) == [(1, False)]
        assert len(await consumer.finish_all()) == 1
        assert await idle_rig.counts() == {}


async def test_unread_replies_are_bounded_and_do_not_starve_a_reader(idle_rig):
    rig = await idle_rig.start()
    await rig.create("t", "c")
    await rig.publish([bytes(1 << 20)] * 3)
    line = "GET /channel/peek?topic=t&channel=c&state=ready"
    deaf = [rig.dial(serve_http, capacities=(PIPE, PIPE)).wire.stream for _ in range(20)]
    for stream in deaf:
        await stream.send_all(f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
    await trio.sleep(0.5)
    assert 0 < sum(bool(stream.incoming.data) for stream in deaf) <= budget.LIMIT // (4 << 20) + 1
    with trio.fail_after(10):
        assert len((await rig.ok(line))["messages"]) == 3


async def test_memory_goes_back_to_the_system_only_after_it_was_short(publisher, idle_rig, monkeypatch):
    """After each large reply would be too often: the next page of a dump would have to fault it all in again."""
    trims = []
    monkeypatch.setattr(budget, "_malloc_trim", trims.append)
    assert (await idle_rig.http("GET /dump")).status == 200
    await trio.sleep(5)
    assert not trims
    crowd = [publisher().start(bytes(LIMIT), pause=0.001) for _ in range(5)]
    await trio.sleep(5)
    assert trims and outcomes(crowd) == [(1, False)] * 5
