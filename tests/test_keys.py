"""Publishing once under a key, and cancelling by it."""

import json
import sqlite3
from urllib.parse import quote

import pytest
import trio

from . import wire
from .auth_server import grant
from .folders import write_out
from .rig import Rig
from .test_dumps import dump, page, records
from .test_repair import folder, repair_and_start, resume, spoil_row  # noqa: F401 (a fixture)

REPEAT = "OK REPEAT"
C = "topic=t&channel=c"
LATER = 900_000  # ms, which is past the default key window


async def pub(rig, key, body=b"m", query="", path="/pub", topic="t"):
    """Whether it was stored, as against being a repeat."""
    reply = await rig.http(f"POST {path}?topic={quote(topic)}&key={quote(key)}&{query}", body)
    assert (reply.status, reply.body) == (200, b"OK"), reply
    return "x-nsq-repeat" not in reply.headers


async def cancel(rig, key, topic="t"):
    """How many it dropped, and for how many channels it was too late; None if the key is not known."""
    reply = await rig.http(f"POST /topic/cancel?topic={quote(topic)}&key={quote(key)}")
    if reply.status == 404:
        assert reply.json["message"] == "KEY_NOT_FOUND"
        return None
    assert reply.status == 200, reply
    return reply.json["dropped"], reply.json["too_late"]


async def producer(rig, **wishes):
    client = await rig.connect()
    assert await client.say(wire.identify(keys=True, **wishes)) == ["OK"]
    return client


async def publish_numbered(rig, count, ms=0):
    client = await producer(rig)
    replies = await client.say(b"".join(wire.kpub("t", body, body, ms) for body in wire.numbered(count)))
    while len(replies) < count and not client.closed:
        replies += await client.say()
    return replies


async def drained(rig, channel="c"):
    return wire.bodies(await rig.drain("t", channel))


def state_rows(rig):
    database = sqlite3.connect(":memory:")
    database.deserialize(rig.disk._database)
    try:
        return dict(database.execute("SELECT key, data FROM state"))
    finally:
        database.close()


@pytest.fixture(params=["restart", "kill", "cut_power"])
def restart(request, rig):
    return getattr(rig, request.param)


# Publishing once


async def test_a_repeat_gets_its_ok_stores_nothing_and_is_counted(rig):
    await rig.create("t", "c")
    assert await pub(rig, "order 1/é", b"first")
    assert not await pub(rig, "order 1/é", b"second")
    assert not await pub(rig, "order 1/é", b"a\nb", path="/mpub")
    assert await pub(rig, "batch", b"a\nb", path="/mpub")
    assert await pub(rig, "order 1/é", topic="other")
    assert await (await producer(rig)).say(wire.kpub("t", "order 1/é".encode(), b"third")) == [REPEAT]
    assert await drained(rig) == [b"first", b"a", b"b"]
    assert not await pub(rig, "batch")
    topic = await rig.topic()
    assert (topic["message_count"], topic["key_count"], topic["repeat_count"]) == (3, 2, 4)
    assert b'nsqd_topic_repeat_count_total{topic="t"} 4' in await rig.ok("GET /metrics")


@pytest.mark.parametrize("step", [1, 7, 10_000])
async def test_replies_keep_their_order_however_the_bytes_arrive(rig, step):
    await rig.create("t", "c")
    await pub(rig, "old", b"0")
    client = await producer(rig)
    data = b"".join(
        [
            *(wire.kpub("t", key, body) for key, body in [(b"a", b"1"), (b"old", b"x"), (b"a", b"x"), (b"b", b"2")]),
            wire.pub("t", b"3"),
            wire.kmpub("t", b"c", [b"4", b"5"]),
            wire.kmpub("t", b"b", [b"x", b"x"]),
            wire.kmpub("t", b"d", [b"x", b"x"], 50),
            wire.cancel("t", b"unknown"),
        ]
    )
    for at in range(0, len(data), step):
        await client.write(data[at : at + step])
        await trio.sleep(0.0001)
    await trio.sleep(0.01)
    *replies, cancelled = await client.say()
    assert replies == ["OK", REPEAT, REPEAT, "OK", "OK", "OK", REPEAT, "OK"]
    assert json.loads(cancelled) == {"found": False, "dropped": 0, "too_late": 0}
    await trio.sleep(0.1)
    assert await drained(rig) == [b"0", b"1", b"2", b"3", b"4", b"5", b"x", b"x"]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_repeat_shares_the_fate_of_a_first_that_is_being_written(rig, fails):
    await rig.create("t", "c")
    await rig.publish([b"warm"])
    first, second = await producer(rig), await producer(rig)
    rig.disk.latency = 1
    if fails:
        rig.disk.fail("sync")
    assert await first.say(wire.kpub("t", b"k", b"1")) == await second.say(wire.kpub("t", b"k", b"2")) == []
    await trio.sleep(5)
    rig.disk.latency, rig.disk.before = 0.001, lambda *_: None
    await trio.sleep(5)
    replies = [*await first.say(), *await second.say()]
    assert [reply.code for reply in replies] == ["E_PUB_FAILED"] * 2 if fails else replies == ["OK", REPEAT]
    assert await pub(rig, "k", b"3") == fails
    assert await drained(rig) == [b"warm", b"3" if fails else b"1"]


async def test_the_window_counts_from_when_the_message_is_due(rig):
    await pub(rig, "now")
    await pub(rig, "later", query="defer=100000")
    await trio.sleep(599.9)
    assert not await pub(rig, "now")
    await trio.sleep(0.3)
    assert await pub(rig, "now")
    await rig.restart(downtime=99)
    assert not await pub(rig, "later")
    await trio.sleep(3)
    assert (await rig.topic())["key_count"] == 1
    await rig.ok("POST /topic/config?topic=t&key_window=1s")
    await trio.sleep(3)
    assert (await rig.topic())["key_count"] == 0
    assert not [key for key in state_rows(rig) if "#" in key]


async def test_keys_that_expired_during_a_stop_go_at_once(rig):
    await publish_numbered(rig, 10_000)
    await rig.restart(downtime=3600)
    await trio.sleep(0.1)
    assert (await rig.topic())["key_count"] == 0


@pytest.mark.parametrize("step", [-7200, 7200])
async def test_setting_the_clock_changes_no_window(rig, step):
    await pub(rig, "before")
    rig.wall_offset += step
    await pub(rig, "after")
    await trio.sleep(599)
    assert [await pub(rig, "before"), await pub(rig, "after")] == [False, False]
    await trio.sleep(2)
    assert [await pub(rig, "before"), await pub(rig, "after")] == [True, True]


@pytest.mark.parametrize("wait", [0, 0.5, 70])
async def test_keys_outlive_a_restart_and_their_messages(rig, restart, wait):
    await rig.create("t", "c")
    assert await publish_numbered(rig, 300) == ["OK"] * 300
    if wait:
        await drained(rig)
        await trio.sleep(wait)
    await restart()
    await restart()
    assert await publish_numbered(rig, 301) == [REPEAT] * 300 + ["OK"]
    assert await rig.counts() == {"ready": 1 if wait else 301}


async def test_a_key_is_lost_with_its_message_if_a_checkpoint_was_ahead_of_the_journal(idle_rig):
    rig = await idle_rig.start(ack="write", sync_timeout=30)
    await rig.create("t", "c")
    outcomes = set()
    for number in range(12):
        await pub(rig, str(number), body := b"%d" % number)
        await trio.sleep(0.5)
        await rig.cut_power()
        outcomes.add(await pub(rig, str(number), body))
        assert await drained(rig) == [body]
        await rig.restart()
    assert True in outcomes


async def test_past_max_keys_a_keyed_publish_is_refused_and_no_key_forgotten(idle_rig):
    rig = await idle_rig.start(max_keys=2)
    client = await producer(rig, keep_open_on_refusal=True)
    replies = await client.say(b"".join(wire.kpub("t", key, b"m") for key in (b"a", b"b", b"c", b"a")))
    assert replies == ["OK", "OK", "E_PUB_FAILED PUB failed TOPIC_FULL: topic t is at its max_keys of 2", REPEAT]
    assert (await rig.http("POST /pub?topic=t&key=c", b"m")).status == 503
    await rig.publish([b"unkeyed"])
    await cancel(rig, "a")
    assert await pub(rig, "c")


async def test_a_refused_publish_leaves_its_key_free_and_a_repeat_is_never_refused(idle_rig):
    rig = await idle_rig.start(max_bytes=5)
    await pub(rig, "a", b"12345")
    assert (await rig.http("POST /pub?topic=t&key=b", b"m")).json["message"] == "TOPIC_FULL"
    assert not await pub(rig, "a")
    await cancel(rig, "a")
    assert await pub(rig, "b")
    await rig.ok("POST /move/begin")
    assert not await pub(rig, "b")


async def test_deleting_a_topic_deletes_its_keys(rig, restart):
    await pub(rig, "a")
    await pub(rig, "b")
    await cancel(rig, "b")
    await rig.ok("POST /topic/delete?topic=t")
    await restart()
    assert await pub(rig, "a")


async def test_an_ephemeral_topic_has_keys_in_memory(rig):
    topic = "e#ephemeral"
    assert [await pub(rig, "k", topic=topic), await pub(rig, "k", topic=topic)] == [True, False]
    assert await cancel(rig, "k", topic) == (1, 0)
    await rig.create("t")
    assert not [key for key in state_rows(rig) if "#" in key]


@pytest.mark.parametrize("query", ["key=", "key=" + "x" * 129, "key=" + "%C3%A9" * 65, "key=%FF", "key=a&key=b"])
@pytest.mark.parametrize("path", ["/pub", "/mpub", "/topic/cancel"])
async def test_a_bad_key_over_http(rig, path, query):
    reply = await rig.http(f"POST {path}?topic=t&{query}", b"" if "cancel" in path else b"m")
    assert (reply.status, await rig.topics()) == (400, {})
    assert "key" in reply.json["detail"]


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (wire.kpub("t", b"", b"m"), "E_BAD_KEY"),
        (wire.kpub("t", b"x" * 129, b"m"), "E_BAD_KEY"),
        (wire.kpub("t", b"\xff", b"m"), "E_BAD_KEY"),
        (b"KPUB t 0\n\xff\xff\xff\xfc....", "E_BAD_KEY"),
        (wire.cancel("t", b""), "E_BAD_KEY"),
        (wire.kpub("t", b"k", b""), "E_BAD_MESSAGE"),
        (b"KPUB t 0\n" + wire.sized(b"k") + b"\x7f\0\0\0", "E_BAD_MESSAGE"),
        (wire.kmpub("t", b"k", []), "E_BAD_BODY"),
        (wire.kpub("t!", b"k", b"m"), "E_BAD_TOPIC"),
        (wire.kpub("t", b"k", b"m", 10**15), "E_INVALID"),
        (b"KPUB t\n", "E_INVALID"),
    ],
)
async def test_a_bad_command_ends_the_connection_after_the_good_ones(rig, command, code):
    client = await producer(rig)
    good, bad = await client.say(wire.kpub("t", b"x" * 128, b"m") + command)
    assert (good, bad.code, client.closed) == ("OK", code, True)


@pytest.mark.parametrize("command", [wire.kpub("t", b"k", b"m"), wire.kmpub("t", b"k", [b"m"]), wire.cancel("t", b"k")])
async def test_a_client_that_did_not_ask_sees_no_change(rig, command):
    client = await rig.connect()
    (hello,) = await client.say(wire.identify(feature_negotiation=True))
    assert "keys" not in json.loads(hello)
    assert await client.say(command) == [f"E_INVALID invalid command {command.split()[0].decode()}"]


# Cancelling


async def test_a_reminder_is_cancelled_and_rescheduled(rig, restart):
    await rig.create("t", "c", "d")
    await pub(rig, "k", b"old", f"defer={LATER}")
    await pub(rig, "other", b"other", f"defer={LATER}")
    assert await cancel(rig, "k") == (2, 0)
    assert (await rig.channel())["dropped"] == {"cancelled": 1}
    await restart()
    assert await cancel(rig, "k") is None
    assert await pub(rig, "k", b"new", "defer=1000")
    await restart()
    assert not await pub(rig, "k")
    await trio.sleep(901)
    assert await drained(rig) == await drained(rig, "d") == [b"new", b"other"]


async def test_it_is_too_late_where_the_message_is_in_flight_or_finished(rig):
    await rig.create("t", "ready", "flying", "finished", "dead", "requeued")
    await rig.ok("POST /channel/config?topic=t&channel=dead&max_attempts=1")
    await pub(rig, "k")
    await rig.create("t", "newer")
    await drained(rig, "finished")
    flying = await rig.consumer("t", "flying")
    for name in ("dead", "requeued"):
        client = await rig.consumer("t", name)
        await client.say(wire.req(client.take(), 60_000))
    await rig.consumer("t", "w#ephemeral", watch_only=True)
    assert await cancel(rig, "k") == (3, 2)
    assert [await rig.counts(name) for name in ("ready", "dead", "requeued")] == [{}] * 3
    assert await flying.say(wire.fin(flying.take())) == []


async def test_a_large_batch_is_cancelled_whole_from_disk(rig):
    await rig.create("t", "c")
    await rig.publish([b"before"])
    await pub(rig, "k", b"\n".join(wire.numbered(5000, 100)), path="/mpub")
    await rig.publish([b"after"])
    await rig.restart()
    assert await cancel(rig, "k") == (5000, 0)
    assert await drained(rig) == [b"before", b"after"]


async def test_a_cancel_waits_for_a_publish_that_is_being_written(rig):
    await rig.create("t", "c")
    client, rig.disk.latency = await producer(rig), 0.5
    await client.say(wire.kpub("t", b"k", b"m"))
    assert await cancel(rig, "k") == (1, 0)


@pytest.mark.parametrize("defer", [0, 1000])
@pytest.mark.parametrize("paused", [False, True])
async def test_a_cancel_reaches_what_the_topic_has_not_handed_off(rig, restart, paused, defer):
    if paused:
        await rig.create("t", "c")
        await rig.ok("POST /topic/pause?topic=t")
    await publish_numbered(rig, 5, defer)
    assert [await cancel(rig, key) for key in ("0.", "2.", "4.")] == [(1, 0)] * 3
    assert (await rig.topic())["dropped"] == {"cancelled": 3}
    await restart()
    await rig.ok("POST /topic/unpause?topic=t")
    await rig.create("t", "c")
    await trio.sleep(2)
    assert await drained(rig) == [b"1.", b"3."]


@pytest.mark.parametrize("defer", [0, 1000, LATER])
async def test_a_replay_does_not_undo_a_cancel(rig, restart, defer):
    await rig.create("t", "c")
    await rig.ok("POST /topic/config?topic=t&retain=10m")
    assert await publish_numbered(rig, 3, defer) == ["OK"] * 3
    await trio.sleep(0.5)
    await cancel(rig, "1.")
    await trio.sleep(defer / 1000 or 200)
    await restart()
    assert await drained(rig) == [b"0.", b"2."]
    assert len((await rig.ok(f"GET /channel/peek?{C}&state=retained"))["messages"]) == 2
    await rig.create("t", "d")
    for channel in "cd":
        await rig.ok(f"POST /channel/seek?topic=t&channel={channel}&to=earliest")
        await trio.sleep(1)
        assert await drained(rig, channel) == [b"0.", b"2."]


async def test_cancels_do_not_grow_the_topics_row_and_are_forgotten_with_the_messages(rig):
    await publish_numbered(rig, 300)
    await cancel(rig, "1.")
    before = state_rows(rig)
    for number in range(3, 300, 2):
        await cancel(rig, f"{number}.")
    assert len(state_rows(rig)["1"]) < len(before["1"]) + 20
    await rig.restart()
    assert await drained(rig) == wire.numbered(300)[::2]
    await trio.sleep(700)
    assert sorted(state_rows(rig)) == ["1", "1/c", "node"]


@pytest.mark.parametrize("spoiled", ["node", "1", "1/c"])
async def test_a_repair_keeps_keys_and_cancels(rig, folder, spoiled):  # noqa: F811
    await rig.create("t", "c")
    await publish_numbered(rig, 3, 200_000)
    await cancel(rig, "1.")
    await trio.sleep(190)
    await rig.stop()
    write_out(rig.disk, folder)
    spoil_row(folder, spoiled)
    await rig.start()
    await repair_and_start(rig, folder)
    await trio.sleep(20)
    assert await resume(rig) == [b"0.", b"2."]
    assert await publish_numbered(rig, 3) == [REPEAT, "OK", REPEAT]


async def test_cancelling_needs_the_grant_that_publishing_does(idle_rig, auth_server):
    auth_server.answers |= {"ours": grant("^t$"), "theirs": grant("^u$"), "reader": grant(permissions=["subscribe"])}
    rig = await idle_rig.start(auth_http_addresses=(auth_server.address,))

    async def status(line, secret, body=None):
        return (await rig.http(line, body, secret and {"Authorization": f"Bearer {secret}"})).status

    assert await status("POST /pub?topic=t&key=k", "ours", b"m") == 200
    secrets = [None, "theirs", "reader", "ours"]
    assert [await status("POST /topic/cancel?topic=t&key=k", secret) for secret in secrets] == [401, 403, 403, 200]
    for secret, expected in [(b"theirs", "E_UNAUTHORIZED"), (b"ours", '{"found"')]:
        client = await producer(rig)
        await client.write(b"AUTH\n" + wire.sized(secret) + wire.cancel("t", b"k"))
        with trio.fail_after(10):
            while len(client.replies) < 2:
                await trio.sleep(0.01)
        assert client.replies[1].startswith(expected)


# Dump, load and move


async def fill(rig):
    await rig.create("t", "c")
    await pub(rig, "finished")
    await drained(rig)
    await pub(rig, "batch", b"a\nb", path="/mpub")
    await rig.publish([b"unkeyed"])
    await pub(rig, "reminder", b"later", f"defer={LATER}")
    await pub(rig, "waiting", topic="u")


async def check_arrived(rig):
    assert [await pub(rig, key) for key in ("finished", "batch", "reminder")] == [False] * 3
    assert [await cancel(rig, key) for key in ("finished", "batch")] == [(0, 1), (2, 0)]
    assert await cancel(rig, "waiting", "u") == (1, 0)
    await trio.sleep(800)
    assert await cancel(rig, "reminder") == (1, 0)
    await trio.sleep(200)
    assert await drained(rig) == [b"unkeyed"]


async def test_keys_travel_in_a_dump(rig, nursery):
    await fill(rig)
    other = await Rig(nursery).start()
    await other.ok("POST /load", await dump(rig))
    await other.cut_power()
    await check_arrived(other)
    assert not records(await dump(rig, "state=dead"), "key")


async def test_keys_travel_in_a_move_and_cancels_must_follow_them(rig, nursery):
    await fill(rig)
    other = await Rig(nursery).start()
    text, about = await page(rig, "POST /move/offer")
    assert (await rig.http("POST /topic/cancel?topic=t&key=batch")).json["message"] == "DRAINING"
    await other.ok("POST /load", text)
    await rig.ok(f"POST /move/release?receipt={about['receipt']}")
    await other.ok("POST /load", (await page(rig, "POST /move/offer"))[0])
    assert (await other.topic())["key_count"] == 3
    await check_arrived(other)


async def test_many_keys_take_several_pages_of_a_dump(rig, nursery):
    await publish_numbered(rig, 15_000)
    await rig.ok("POST /topic/empty?topic=t")
    await pub(rig, "k", topic="u")
    text = await dump(rig)
    assert (len(records(text, "key")), len(records(text, "message"))) == (15_001, 1)
    other = await Rig(nursery).start()
    await other.ok("POST /load", text)
    await other.kill()
    assert await publish_numbered(other, 15_000) == [REPEAT] * 15_000
