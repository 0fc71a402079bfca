"""A bug in the broker stops the daemon as if it were killed. One in a connection's own code ends that alone."""

import sys
from contextlib import suppress

import attrs
import h11
import pytest
import trio

from trio_nsqd.broker import scanner
from trio_nsqd.broker.keyring import Keyring
from trio_nsqd.broker.turn import Turn
from trio_nsqd.channel.channel import Channel
from trio_nsqd.channel.dealer import Dealer
from trio_nsqd.channel.lease import Lease
from trio_nsqd.http import params
from trio_nsqd.http.messages import Response
from trio_nsqd.http.reader import RequestReader
from trio_nsqd.log import cache
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.log import Log
from trio_nsqd.model.run import Gap
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.parser import Parser

from . import wire
from .process import Process

BODIES = wire.numbered(100)


class Bug(Exception):
    pass


@pytest.fixture
def plant(monkeypatch):
    """Makes the next call raise, once it has done its work."""

    def plant(owner, name, on_raise=lambda: None):
        real = getattr(owner, name)

        def buggy(*arguments, **keywords):
            setattr(owner, name, real)
            real(*arguments, **keywords)
            on_raise()
            raise Bug

        monkeypatch.setattr(owner, name, buggy)

    return plant


@pytest.fixture(params=["lending", "alone"])
async def rig(idle_rig, request):
    idle_rig.lending, idle_rig.expected_errors = request.param == "lending", Bug
    await idle_rig.start(msg_timeout=5)
    await idle_rig.create("t", "c")
    await idle_rig.publish(BODIES)
    return idle_rig


async def unanswered(rig, line, body=None):
    with suppress(h11.RemoteProtocolError, trio.BrokenResourceError):
        return not await rig.http(line, body)
    return True


async def finish(rig, consumer):
    await consumer.write(wire.fin(consumer.take()))


async def subscribe(rig, consumer):
    await (await rig.connect()).write(b"SUB t other\n")


async def leave(rig, consumer):
    await consumer.close()


async def get_ready(rig, consumer):
    await consumer.write(b"RDY 100\n")


async def empty(rig, consumer):
    assert await unanswered(rig, "POST /channel/empty?topic=t&channel=c")


async def publish(rig, consumer):
    await consumer.write(wire.pub("elsewhere", b"in doubt"))


async def publish_by_http(rig, consumer):
    await unanswered(rig, "POST /pub?topic=elsewhere", b"in doubt")


async def wait(rig, consumer):
    pass


@pytest.mark.parametrize(
    ("owner", "method", "action"),
    [
        pytest.param(Channel, "finish", finish, id="a TCP handler"),
        pytest.param(Log, "__init__", publish_by_http, id="an HTTP handler"),
        pytest.param(Channel, "attach", subscribe, id="a reader that waits"),
        pytest.param(Channel, "detach", leave, id="a reader that leaves"),
        pytest.param(Lease, "take_frames", get_ready, id="the pump"),
        pytest.param(Channel, "empty", empty, id="an HTTP route"),
        pytest.param(Channel, "expire", wait, id="the scanner"),
        pytest.param(Dealer, "deal", get_ready, id="the turn"),
        pytest.param(Turn, "end", get_ready, id="the poller"),
        pytest.param(Log, "append", publish, id="the committer"),
        pytest.param(Journal, "close", wait, id="the spiller"),
        pytest.param(Log, "stored", wait, id="a spill"),
        pytest.param(Channel, "take_changes", finish, id="a checkpoint"),
    ],
)
async def test_a_bug_in_the_broker_stops_the_daemon_without_a_checkpoint(rig, plant, owner, method, action):
    consumer = await rig.consumer(ready=10)
    await trio.sleep(1)
    plant(owner, method, rig.disk.calls.clear)
    await action(rig, consumer)
    with trio.fail_after(100):
        await rig.stopped.wait()
    assert isinstance(rig.error, Bug) and "checkpoint" not in rig.disk.calls
    await rig.start()
    await trio.sleep(5)
    assert sorted(wire.bodies(await rig.drain())) == sorted(BODIES)


async def test_a_publish_that_a_bug_left_without_its_key_is_not_stored(rig, plant):
    await rig.restart(ack="write")
    first, second = await rig.connect(), await rig.connect()
    await second.say(wire.identify(keys=True))
    rig.disk.latency = 1
    await first.write(wire.pub("t", b"slow"))  # it waits for a journal file, and so is written on a thread
    while not rig.node.broker._journal.writing:
        await trio.sleep(0.01)
    plant(Keyring, "stage")
    await second.write(wire.kpub("t", b"key", b"once", 0))
    await rig.stopped.wait()
    rig.disk.latency = 0.001
    await rig.start()
    await rig.ok("POST /pub?topic=t&key=key", b"once")
    assert wire.bodies(await rig.drain()).count(b"once") == 1


async def test_a_bug_in_a_reload_stops_the_daemon_though_its_caller_carries_on(rig, plant):
    await trio.sleep(5)
    plant(Channel, "__init__", rig.disk.calls.clear)
    with pytest.raises(Bug):
        rig.node.reload(attrs.evolve(rig.options, topics={"t": {"channels": {"d": {}}}}))
    with trio.fail_after(5):
        await rig.stopped.wait()
    assert isinstance(rig.error, Bug) and "checkpoint" not in rig.disk.calls


async def test_no_checkpoint_follows_a_bug_in_one_topics_spill_while_anothers_is_slow(rig, plant):
    await rig.publish(BODIES, "slow")
    consumer, run = await rig.consumer(), rig.disk.run

    async def slow_spills(job):
        with trio.CancelScope(shield=True):
            await trio.sleep(5 * ("Segments.write" in repr(job)))
        return await run(job)

    def on_spill(call, name):
        if name.endswith(".log"):
            rig.disk.before, rig.disk.run = lambda call, name: None, slow_spills
            rig.disk.calls.clear()
            raise Bug

    async def first_is_quick(job):
        if "Segments.write" in repr(job):
            rig.disk.run = slow_spills
        return await run(job)

    rig.disk.before, rig.disk.run = on_spill, first_is_quick
    while not rig.stopped.is_set():
        await consumer.say(wire.req(consumer.take()[:1]))
        await trio.sleep(0.2)
    assert isinstance(rig.error, Bug) and "checkpoint" not in rig.disk.calls


@pytest.mark.crashes
async def test_the_scanner_starts_again_after_a_bug_of_its_own(rig, plant, caplog):
    consumer = await rig.consumer()
    plant(scanner.Scanner, "_ring_until")
    await trio.sleep(11)
    assert [message.attempts for message in consumer.take()] == [1] * 100 + [2] * 100 + [3] * 100
    assert not rig.stopped.is_set() and "the scanner crashed" in caplog.text


@pytest.mark.crashes
@pytest.mark.parametrize(
    ("owner", "name", "command"),
    [(Parser, "next", b"NOP\nNOP\n"), (frames, "error", b"FIN 0000000000000000\n")],
    ids=["parsing", "answering"],
)
async def test_a_bug_in_a_tcp_connection_ends_it_alone(rig, plant, caplog, owner, name, command):
    unlucky, other = await rig.consumer(), await rig.consumer()
    plant(owner, name)
    await unlucky.say(command)
    assert unlucky.closed and "dropped by a bug" in caplog.text
    assert wire.bodies(await other.finish_all()) == BODIES


@pytest.mark.crashes
@pytest.mark.parametrize(
    ("owner", "name", "line"),
    [
        (RequestReader, "feed", "GET /ping"),
        (params, "topic", "POST /topic/pause?topic=x"),
        (Response, "encode", "GET /ping"),
    ],
    ids=["parsing", "a route", "answering"],
)
async def test_a_bug_in_an_http_connection_ends_it_alone(rig, plant, caplog, owner, name, line):
    await rig.create("x")
    plant(owner, name)
    assert await unanswered(rig, line) and "dropped by a bug" in caplog.text
    assert wire.bodies(await rig.drain()) == BODIES


# The messages have left the backlog, and are not yet in flight.
_BUGGY_DAEMON = """
from trio_nsqd.channel.flight import Flight
from trio_nsqd.cli.main import main
Flight.begin = lambda self, lease: 1 / 0
main()
"""


@pytest.mark.parametrize("ack", ["sync", "write"])
def test_a_process_that_meets_a_bug_fails_and_loses_nothing(spawn, tmp_path, ack):
    buggy = Process(tmp_path / "data", [f"--ack={ack}"], command=[sys.executable, "-c", _BUGGY_DAEMON]).start()
    try:
        buggy.create("t", "c")
        buggy.publish(BODIES)
        consumer = buggy.consumer()
        assert buggy.process.wait(15) == 1
    finally:
        buggy.kill()
    assert not consumer.frames()
    assert "stopped by a bug in trio-nsqd" in buggy.log and "ZeroDivisionError" in buggy.log
    assert wire.bodies(spawn().drain()) == BODIES


def test_eviction_ends_even_if_a_bug_has_left_the_cache_half_changed(monkeypatch):
    """Else a read that ends while the daemon stops for that bug would hang it."""
    share, calls = cache.LogCache(cache.Cache()), []
    share.add(Gap(0, 1, ""))

    def discard_nothing(start, end):
        calls.append(start)
        assert len(calls) < 10
        return 0

    monkeypatch.setattr(cache, "CAPACITY", 0)
    monkeypatch.setattr(share, "discard", discard_nothing)
    share.add(Gap(1, 2, ""))
    assert calls == [1, 0, 0]
