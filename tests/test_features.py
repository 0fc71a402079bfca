"""Dead letters, limits, peek and replay."""

import base64
from datetime import UTC, datetime

import pytest
import trio

from . import wire

C = "topic=t&channel=c"


async def peek(rig, state, limit=100):
    path = "/topic/peek?topic=t" if state == "topic" else f"/channel/peek?{C}&state={state}"
    return (await rig.ok(f"GET {path}&limit={limit}"))["messages"]


async def peeked(rig, state, limit=100):
    return [base64.b64decode(message["body_base64"]) for message in await peek(rig, state, limit)]


def now(rig):
    return datetime.fromtimestamp(rig.wall_ns() / 1e9, UTC).isoformat()


async def test_settings_default_to_flags_and_survive(idle_rig):
    rig = await idle_rig.start(max_attempts=4, retain="1h")
    await rig.create("t", "c")
    assert await rig.ok(f"GET /channel/config?{C}") == {"max_attempts": 4, "ttl": "0s"}
    await rig.ok(f"POST /channel/config?{C}&ttl=1m30s&max_attempts=0")
    await rig.ok("POST /topic/config?topic=t&max_bytes=1MB&overflow=drop-oldest")
    await rig.cut_power(retain="2h")
    assert await rig.ok("GET /topic/config?topic=t") == {
        "max_bytes": 1 << 20,
        "overflow": "drop-oldest",
        "retain": "2h0m0s",
        "key_window": "10m0s",
        "max_keys": 5_000_000,
    }
    assert await rig.ok(f"POST /channel/config?{C}&max_attempts=default") == {"max_attempts": 4, "ttl": "1m30s"}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"POST /channel/config?{C}&ttl=1s&max_attempts=-1", "max_attempts"),
        (f"POST /channel/config?{C}&ttl=5", "ttl"),
        (f"POST /channel/config?{C}&max_atempts=1", "max_atempts"),
        ("POST /topic/config?topic=t&overflow=spill", "overflow"),
        ("POST /topic/config?topic=t&retain=-1h", "retain"),
        (f"GET /channel/peek?{C}&state=gone", "state"),
        (f"GET /channel/peek?{C}&limit=0", "limit"),
        (f"POST /channel/seek?{C}&to=2027-01-01T00:00:00", "to"),
        (f"POST /channel/dead/requeue?{C}&id=7", "id"),
    ],
)
async def test_a_bad_value_is_named_and_changes_nothing(rig, line, named):
    await rig.create("t", "c")
    reply = await rig.http(line)
    assert reply.status == 400 and named in reply.json["detail"]
    assert await rig.ok(f"GET /channel/config?{C}") == {"max_attempts": 0, "ttl": "0s"}


@pytest.mark.parametrize("failure", ["req", "delayed req", "timeout", "disconnect"])
async def test_a_message_dies_after_its_last_attempt(rig, failure):
    await rig.create("t", "c", "other")
    await rig.ok(f"POST /channel/config?{C}&max_attempts=3")
    await rig.publish([b"poison"])
    consumer = await rig.consumer()
    for _ in range(2):
        await consumer.say(wire.req(consumer.take()))
    if "req" in failure:
        await consumer.say(wire.req(consumer.take(), 9000 * (failure != "req")))
    await trio.sleep(61 if failure == "timeout" else 1)
    await consumer.close()
    assert await rig.counts() == {"dead": 1}
    await trio.sleep(1)
    await rig.cut_power()
    assert [message["attempts"] for message in await peek(rig, "dead")] == [3]
    assert await rig.drain() == []
    assert await rig.ok(f"POST /channel/dead/requeue?{C}") == {"count": 1}
    await rig.cut_power()
    assert [(m.body, m.attempts) for m in await rig.drain()] == [(b"poison", 1)]
    assert await rig.counts("other") == {"ready": 1}


async def test_dead_letters_by_id(idle_rig):
    rig = await idle_rig.start(max_attempts=1)
    consumer = await rig.consumer()
    for number in range(30):
        await rig.publish(wire.numbered(2, 9000, 2 * number), defer=number % 2)
    await trio.sleep(1)
    messages = consumer.take()
    await consumer.say(wire.req(messages))
    for message in messages[::7]:
        assert await rig.ok(f"POST /channel/dead/requeue?{C}&id={message.id.decode()}") == {"count": 1}
        assert await consumer.finish_all() == [message]
        assert (await rig.http(f"POST /channel/dead/requeue?{C}&id={message.id.decode()}")).status == 404
    await rig.ok(f"POST /channel/empty?{C}")
    assert await rig.ok(f"POST /channel/dead/empty?{C}") == {"count": 51}
    assert (await rig.channel())["dropped"] == {"dead_emptied": 51} and await rig.counts() == {}


async def test_reject_counts_all_that_is_unfinished(rig):
    consumer = await rig.consumer(ready=4)
    await rig.ok("POST /topic/config?topic=t&max_bytes=1000")
    await rig.publish([bytes(100)], defer=60_000)
    replies = await (await rig.connect()).say(wire.pub("t", bytes(100)) * 12)
    assert [reply.split(" ")[0] for reply in replies] == ["OK"] * 9 + ["E_PUB_FAILED"]
    await consumer.say(wire.req(consumer.take()[:1], 60_000))
    await trio.sleep(1)
    await rig.kill()
    assert (await rig.http("POST /pub?topic=t", b"x")).json["message"] == "TOPIC_FULL"
    consumer = await rig.consumer()
    await consumer.say(wire.fin(consumer.take()[:2]))
    await rig.publish([bytes(200)])
    assert (await rig.http("POST /pub?topic=t", b"x")).status == 503
    assert (await rig.topic())["rejected_count"] == 2


@pytest.mark.parametrize("channels", [(), ("c",)])
@pytest.mark.parametrize("cached", [0, 1])
async def test_drop_oldest_keeps_the_newest(rig, channels, cached):
    rig.disk.cached = cached
    await rig.create("t", *channels)
    await rig.ok("POST /topic/config?topic=t&max_bytes=1000&overflow=drop-oldest")
    for start in range(0, 210, 7):
        await rig.publish(wire.numbered(7, 100, start), defer=start % 3)
    await trio.sleep(1)
    assert (await (rig.channel() if channels else rig.topic()))["dropped"] == {"max_bytes": 200}
    assert (await rig.http("POST /pub?topic=t", bytes(1001))).status == 503
    await rig.kill()
    assert sorted(wire.bodies(await rig.drain())) == wire.numbered(10, 100, 200)


async def test_ttl_drops_what_waited_too_long_and_nothing_else(rig):
    consumer = await rig.consumer(ready=2)
    await rig.ok(f"POST /channel/config?{C}&ttl=10s")
    await rig.publish([b"in flight", b"requeued", b"stale"])
    await rig.publish([b"deferred"], defer=15_000)
    await consumer.say(b"RDY 0\n" + wire.req(consumer.take()[1:]))
    await trio.sleep(6)
    await rig.publish([b"fresh"])
    await trio.sleep(5)
    assert await peeked(rig, "ready") == [b"fresh"]
    await trio.sleep(10)
    assert await peeked(rig, "ready") == [b"deferred"]
    await trio.sleep(5)
    assert await rig.counts() == {"in_flight": 1} and (await rig.channel())["dropped"] == {"ttl": 4}


async def test_peek_shows_each_state_and_changes_nothing(rig):
    consumer = await rig.consumer(ready=2)
    await rig.publish([b"flying", b"\xff\0", b"ready"])
    await rig.publish([b"later"], defer=9000)
    flying, requeued = consumer.take()
    await consumer.say(b"RDY 0\n" + wire.req([requeued], 5000))
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"with the topic"])
    before = await rig.counts()
    assert await peek(rig, "in_flight") == [
        {
            "id": flying.id.decode(),
            "timestamp": flying.timestamp,
            "state": "in_flight",
            "attempts": 1,
            "body_base64": "Zmx5aW5n",
            "due": pytest.approx(flying.timestamp + 60e9, abs=1e7),
        }
    ]
    shown = [await peeked(rig, state) for state in ("ready", "deferred", "dead", "topic")]
    assert shown == [[b"ready"], [b"\xff\0", b"later"], [], [b"with the topic"]]
    assert await rig.counts() == before


async def test_peek_is_bounded(rig):
    await rig.publish(wire.numbered(1500))
    assert len(await peek(rig, "topic", 10**9)) == 1000
    await rig.ok("POST /topic/empty?topic=t")
    for _ in range(6):
        await rig.publish([bytes(1 << 20)])
    assert len(await peek(rig, "topic")) == 4


async def test_seek_back_replays_the_finished_and_leaves_the_rest(idle_rig):
    rig = await idle_rig.start(retain="1h", max_bytes_per_file=200, max_attempts=1)
    await rig.create("t", "c", "other")
    await rig.publish([b"too early"])
    await trio.sleep(10)
    since = now(rig)
    await rig.publish([b"finished", b"dead", b"in flight"])
    await rig.publish([b"deferred"], defer=10)
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"discarded"])
    await rig.ok("POST /topic/empty?topic=t")
    await rig.ok("POST /topic/unpause?topic=t")
    consumer = await rig.consumer()
    by_body = {message.body: message for message in consumer.take()}
    done = [by_body[body] for body in (b"too early", b"finished", b"deferred")]
    await consumer.say(b"RDY 0\n" + wire.fin(done) + wire.req([by_body[b"dead"]]))
    await rig.publish([b"waiting"])
    await trio.sleep(20)

    assert await rig.ok(f"POST /channel/seek?{C}&to={since}") == {"replayed": 2, "skipped": 0}
    assert await rig.counts() == {"ready": 3, "in_flight": 1, "dead": 1}
    await rig.cut_power()
    assert sorted(wire.bodies(await rig.drain())) == [b"deferred", b"finished", b"in flight", b"waiting"]
    assert await rig.counts("other") == {"ready": 6}


async def test_seek_forward_counts_what_it_skips(rig):
    consumer = await rig.consumer(ready=2)
    await rig.publish(wire.numbered(5))
    await consumer.say(b"RDY 0\n" + wire.req(consumer.take()[:1]))
    middle = now(rig)
    await rig.publish(wire.numbered(3, start=5))
    assert await rig.ok(f"POST /channel/seek?{C}&to={middle}&skip=true") == {"replayed": 0, "skipped": 4}
    assert await peeked(rig, "ready") == wire.numbered(3, start=5)
    await rig.ok(f"POST /channel/seek?{C}&to=latest")
    assert await rig.counts() == {"in_flight": 1} and (await rig.channel())["dropped"] == {"seek": 7}


async def test_seek_finds_every_moment(idle_rig):
    rig, moments = await idle_rig.start(retain="1h", max_bytes_per_file=30_000), []
    await rig.create("t", "c")
    for _ in range(40):
        moments.append(now(rig))
        await rig.publish([bytes(2000)] * 3)
        await trio.sleep(1)
    for index in (*range(39, 0, -3), *range(40)):
        await rig.ok(f"POST /channel/seek?{C}&to={moments[index]}&skip=true")
        assert await rig.counts() == {"ready": 120 - 3 * index}


@pytest.mark.parametrize(("retain", "wait", "replayed"), [("0", 1, 0), ("1h", 3500, 200), ("1h", 3700, 0)])
async def test_retention_runs_from_delivery_through_restarts(rig, retain, wait, replayed):
    await rig.create("t", "c")
    await rig.ok(f"POST /topic/config?topic=t&retain={retain}")
    await rig.publish(wire.numbered(100, 1000))
    await rig.publish(wire.numbered(100, 1000), defer=3_000_000)
    await trio.sleep(1)
    await rig.restart(downtime=7200)
    assert len(await rig.drain()) == 200
    await trio.sleep(1)
    await rig.kill(downtime=wait)
    await trio.sleep(5)
    await rig.create("t", "new")
    assert (await rig.ok("POST /channel/seek?topic=t&channel=new&to=earliest"))["replayed"] == replayed
    assert bool(rig.disk.logs()) == bool(replayed)


async def test_seek_passes_nothing_newer_though_the_clock_stepped_back(rig):
    await rig.create("t", "c")
    await rig.publish([b"old"])
    await trio.sleep(100)
    target = now(rig)
    await rig.publish([b"new"])
    rig.wall_offset -= 50
    for _ in range(10):
        await rig.publish([b"stamped earlier"])
    await rig.kill()
    assert await rig.ok(f"POST /channel/seek?{C}&to={target}&skip=true") == {"replayed": 0, "skipped": 1}


async def test_seek_forward_judges_deferred_publishes_by_their_time(rig):
    await rig.create("t", "c")
    await rig.publish([b"old", b"old"], defer=1)
    await rig.publish([b"old"])
    await trio.sleep(1)
    target = now(rig)
    await rig.publish([b"new"], defer=1)
    await trio.sleep(1)
    assert await rig.ok(f"POST /channel/seek?{C}&to={target}&skip=true") == {"replayed": 0, "skipped": 3}
    assert await peeked(rig, "ready") == [b"new"]


async def test_seek_back_over_many_held_messages_keeps_the_cap_exact(idle_rig):
    rig = await idle_rig.start(retain="1h", max_bytes=6000)
    await rig.create("t", "c")
    for delay in (1, 3_600_000):
        await rig.publish(wire.numbered(300, 10), defer=delay)
    assert len(await rig.drain()) == 300
    assert await rig.ok(f"POST /channel/seek?{C}&to=earliest") == {"replayed": 300, "skipped": 0}
    assert rig.node.broker.topics["t"].channels["c"].unfinished_bytes == 6000


async def test_ttl_catches_a_stale_message_behind_a_fresh_one(idle_rig):
    rig = await idle_rig.start(ttl="10s")
    consumer = await rig.consumer()
    await rig.publish([b"fresh"])
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"stale"], defer=1)
    await trio.sleep(50)
    await consumer.say(b"RDY 0\n" + wire.req(consumer.take()))
    await rig.ok("POST /topic/unpause?topic=t")
    assert wire.bodies(await rig.drain()) == [b"fresh"]


@pytest.mark.parametrize("lost", [range(start, end) for start in (0, 3) for end in range(start + 1, 9)], ids=str)
async def test_a_seek_passes_no_message_whichever_segments_are_lost(idle_rig, lost):
    rig, bodies = await idle_rig.start(retain="1h", max_bytes_per_file=1), wire.numbered(8)
    await rig.create("t", "c")
    for body in bodies:
        await rig.publish([body])
    await rig.drain()
    await rig.stop()
    for number, name in enumerate(rig.disk.logs()):
        if number in lost:
            del rig.disk.files[name][80:]
    await rig.start()
    await rig.ok("POST /channel/seek?topic=t&channel=c&to=earliest")
    assert wire.bodies(await rig.drain()) == [body for number, body in enumerate(bodies) if number not in lost]


async def test_a_ttl_under_a_millisecond_is_not_taken_for_none(idle_rig):
    rig = await idle_rig.start(ttl="100us")
    await rig.create("t", "c")
    await rig.publish([b"x"])
    await trio.sleep(0.01)
    assert (await rig.channel())["dropped"] == {"ttl": 1}
