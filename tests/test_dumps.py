"""Dumps, loads and moves, through their routes."""

import json
from pathlib import Path

import pytest
import trio

from trio_nsqd.model.dump import BadLine, pieces

from . import wire
from .rig import YEAR_2027, Rig

C = "topic=t&channel=c"
LONG_AGO = (YEAR_2027 - 86400) * 10**9


@pytest.fixture
async def other(rig, nursery):
    return await Rig(nursery).start()


async def page(rig, line):
    reply = await rig.http(line)
    assert reply.status == 200, reply
    return reply.body, json.loads(reply.headers["x-nsq-page"])


async def dump(rig, query="", between=None):
    text, about = await page(rig, f"GET /dump?{query}")
    while about["next"]:
        if between:
            await between()
        more, about = await page(rig, f"GET /dump?{query}&after={about['next']}")
        text += more
    return text


def records(text, kind=None):
    """Without IDs, which a load does not keep."""
    found = [{key: value for key, value in json.loads(line).items() if key != "id"} for line in text.splitlines()]
    return [record for record in found if kind in (None, record["type"])]


def lines(*given):
    return b"".join(json.dumps(record).encode() + b"\n" for record in given)


def message(body, timestamp=LONG_AGO, **channels):
    states = {name: {"state": state} if isinstance(state, str) else state for name, state in channels.items()}
    return {"type": "message", "topic": "t", "timestamp": timestamp, "channels": states or None, "body": body}


async def fill(rig):
    """Something in every state, differently in two channels, and more with the paused topic."""
    await rig.create("t", "c", "d")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    await rig.ok(f"POST /channel/config?{C}&max_attempts=2")
    await rig.ok("POST /channel/pause?topic=t&channel=d")
    await rig.publish([b"done", b"dead", b"retry", b"flying"])
    client = await rig.consumer()
    done, dead, retry, _ = client.take()
    await client.say(wire.fin([done]) + wire.req([dead]) + wire.req([retry], 30_000))
    await client.say(b"RDY 0\n" + wire.req(client.take()))
    await rig.publish([b"\xff\0", "é\n".encode()])
    await rig.publish([b"reminder"], defer=600_000)
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"withheld"])
    await rig.publish([b"withheld reminder"], defer=900_000)
    return client


async def test_the_sample_of_version_1_loads_whole(rig):
    sample = (Path(__file__).parent / "data" / "dump-1.jsonl").read_bytes()
    assert (await rig.ok("POST /load", sample))["messages"] == 4
    assert records(await dump(rig)) == records(sample)


def landed(text):
    """What a dump says once it has been loaded: in flight becomes ready. Due times are kept to the ms, or so."""
    result = records(text)
    for record in result:
        for standing in [*(record.get("channels") or {}).values(), record]:
            if standing.get("state") == "in_flight":
                standing |= {"state": "ready", "due": None}
            if standing.get("due"):
                standing["due"] = pytest.approx(standing["due"], abs=2e6, rel=0)
    return result


def in_order(found):
    return sorted(found, key=lambda record: (record["type"], record.get("channel", ""), record.get("body", "")))


async def test_a_dump_has_each_message_once_and_changes_nothing(rig):
    await fill(rig)
    await rig.consumer("t", "watcher#ephemeral", ready=0)
    before, text = await rig.counts(), await dump(rig)
    assert records(text)[:4] == [
        {"type": "dump", "version": 1},
        {"type": "topic", "topic": "t", "paused": True, "settings": {"retain": "1h0m0s"}},
        {"type": "channel", "topic": "t", "channel": "c", "paused": False, "settings": {"max_attempts": 2}},
        {"type": "channel", "topic": "t", "channel": "d", "paused": True, "settings": {}},
    ]
    assert [
        (
            m.get("body", m.get("body_base64")),
            {n: (s["state"], s["attempts"]) for n, s in (m["channels"] or {}).items()},
        )
        for m in records(text, "message")
    ] == [
        ("done", {"d": ("ready", 0)}),
        ("dead", {"c": ("dead", 2), "d": ("ready", 0)}),
        ("retry", {"c": ("deferred", 1), "d": ("ready", 0)}),
        ("flying", {"c": ("in_flight", 1), "d": ("ready", 0)}),
        ("/wA=", {"c": ("ready", 0), "d": ("ready", 0)}),
        ("é\n", {"c": ("ready", 0), "d": ("ready", 0)}),
        ("withheld", {}),
        ("reminder", {"c": ("deferred", 0), "d": ("deferred", 0)}),
        ("withheld reminder", {}),
    ]
    assert records(text)[-1] == {"type": "end"} and await rig.counts() == before
    (dead,) = records(await dump(rig, f"{C}&state=dead"), "message")
    assert dead["channels"] == {"c": {"state": "dead", "attempts": 2, "due": None}}
    assert [(await rig.http(f"GET /dump?{q}")).status for q in ("topic=u", "channel=e", "state=x")] == [404, 404, 400]


async def test_a_dump_under_traffic_ends_and_has_all_that_stayed(rig):
    await rig.create("t", "c")
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish(bodies := wire.numbered(4000, 1000))
    client = await rig.consumer(ready=1500)

    async def churn():
        await rig.ok("POST /topic/unpause?topic=t")
        await rig.publish([b"x" * 1000] * 2000)
        await client.say(wire.req(client.take(), 50))

    assert [m["body"].encode() for m in records(await dump(rig, between=churn), "message")] == bodies


@pytest.mark.parametrize("then", ["carry on", "restart", "kill", "cut_power", "cut twice"])
async def test_a_load_restores_everything(rig, other, then):
    await fill(rig)
    text = await dump(rig)
    assert (await other.ok("POST /load", text))["messages"] == 9
    for action in {"carry on": [], "cut twice": ["cut_power"] * 2}.get(then, [then]):
        await getattr(other, action)()
    other.node.broker.check_invariants()
    assert in_order(records(await dump(other))) == in_order(landed(text))
    await other.ok("POST /topic/unpause?topic=t")
    other.node.broker.check_invariants()
    delivered = {(m.body, m.attempts) for m in await other.drain()}
    assert delivered == {(b"flying", 2), (b"\xff\0", 1), ("é\n".encode(), 1), (b"withheld", 1)}
    await trio.sleep(901)
    assert wire.bodies(await other.drain()) == [b"retry", b"reminder", b"withheld reminder"]
    assert await other.counts() == {"dead": 1}


@pytest.mark.parametrize("ack", ["sync", "write"])
@pytest.mark.parametrize("wait", [0, 1])
async def test_loads_among_publishes_reach_their_own_channels_alone(idle_rig, ack, wait):
    rig = await idle_rig.start(ack=ack)
    await rig.create("t", "c", "d")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    async with trio.open_nursery() as nursery:
        for n in range(20):
            nursery.start_soon(rig.ok, "POST /pub?topic=t", b"both %d" % n)
            nursery.start_soon(rig.ok, "POST /load", lines(message(f"c {n}", c="ready")))
    await trio.sleep(wait)
    await rig.kill()
    both = {b"both %d" % n for n in range(20)}
    assert sorted(wire.bodies(await rig.drain())) == sorted(both | {b"c %d" % n for n in range(20)})
    assert sorted(wire.bodies(await rig.drain("t", "d"))) == sorted(both)
    assert (await rig.ok("POST /channel/seek?topic=t&channel=d&to=earliest"))["replayed"] == 20
    assert (await rig.ok(f"POST /channel/seek?{C}&to=earliest"))["replayed"] == 40


@pytest.mark.parametrize("offsets", [[-500, -400], [-400, 300, -500], [100, 200]])
async def test_a_seek_passes_nothing_because_of_a_load(rig, offsets):
    await rig.create("t", "c", "d")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    await rig.publish([b"before"])
    for offset in [*offsets, None]:  # each alone, and then all together
        stamps = [(YEAR_2027 + each) * 10**9 for each in ([offset] if offset else offsets)]
        await rig.ok("POST /load", lines(*(message(str(stamp), stamp, c="ready") for stamp in stamps)))
    await rig.publish([b"after"])
    for channel in "cd":
        recent = {m.body for m in await rig.drain("t", channel) if m.timestamp >= YEAR_2027 * 10**9}
        await rig.ok(f"POST /channel/seek?topic=t&channel={channel}&to=2027-01-01T00:00:00Z")
        assert {b"before", b"after"} <= recent <= {*wire.bodies(await rig.drain("t", channel))}


@pytest.mark.parametrize("finished", [False, True])
async def test_a_replay_reaches_what_was_loaded_past_a_paused_topics_backlog(rig, finished):
    await rig.create("t", "c", "d")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    await rig.publish([b"before"])
    await rig.drain("t", "c")
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"withheld"])
    await rig.ok("POST /load", lines(message("ours", c="ready")))
    await rig.ok("POST /load", lines(message("theirs", d="ready")))
    if finished:
        await rig.drain("t", "c")
    assert (await rig.ok(f"POST /channel/seek?{C}&to=earliest"))["replayed"] == 1 + finished
    assert wire.bodies(await rig.drain("t", "c")) == [b"before", b"ours"]
    await rig.ok("POST /topic/unpause?topic=t")
    assert wire.bodies(await rig.drain("t", "c")) == [b"withheld"]


@pytest.mark.parametrize("kill", [False, True])
async def test_an_old_message_has_its_whole_ttl(rig, kill):
    await rig.create("t", "c")
    await rig.ok(f"POST /channel/config?{C}&ttl=1m")
    await rig.ok("POST /load?requeue=true", lines(message("a", c="ready"), message("b", c="dead")))
    if kill:
        await rig.kill()
    await trio.sleep(55)
    assert await rig.counts() == {"ready": 2}
    await trio.sleep(10)
    assert (await rig.channel())["dropped"] == {"ttl": 2}


async def test_what_exists_keeps_its_settings_and_is_never_unpaused(rig):
    await rig.create("t", "c")
    await rig.ok("POST /topic/pause?topic=t")
    topic = {"type": "topic", "topic": "t", "paused": False, "settings": {}}
    channel = topic | {"type": "channel", "channel": "c", "paused": True, "settings": {"ttl": "1s"}}
    assert (await rig.ok("POST /load", lines(topic, channel)))["notes"] == [
        "channel t:c keeps ttl=0s, and does not take ttl=1s",
        "channel t:c is now paused, as it was where it came from",
    ]
    assert (await rig.topic())["paused"] and (await rig.channel())["ttl_seconds"] == 0


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b"oops\n", "malformed"),
        (lines(message("x", c="ready")).replace(b'"x"', b'"\xe9"'), "UTF-8"),
        (lines(message("x", c="ready") | {"colour": "k"}), "unknown field `colour`"),
        (lines(message("x", c="ready") | {"key": {"digest": "k", "due": 0}}), "key.digest"),
        (lines(message("", c="ready")), "may not be empty"),
        (lines(message("x", c="deferred")), "with a `due`"),
        (lines(message("x", c="retained")), "a `state` is"),
        (lines(message("x", -1, c="ready")), "timestamp"),
        (lines(message("x", **{"c#ephemeral": "ready"})), "invalid name"),
        (lines(message("x" * 101, c="ready")), "--max-msg-size"),
        (lines({"type": "dump", "version": 2, "more": 1}), "version 2"),
        (lines({"type": "topic", "topic": "t", "paused": False, "settings": {"retain": 5}}), "invalid retain"),
    ],
)
async def test_a_bad_line_is_named_and_all_before_it_is_loaded(idle_rig, bad, reason):
    rig, good = await idle_rig.start(max_msg_size=100), lines(message("good", c="ready"))
    reply = (await rig.http("POST /load", good + b"\r\n" + good + bad + good)).json
    assert (reply["line"], reply["messages"]) == (4, 2) and reason in reply["detail"]
    assert await rig.counts() == {"ready": 2}


async def test_a_load_is_refused_as_a_publish_would_be(rig):
    await rig.create("t", "c")
    await rig.ok("POST /topic/config?topic=t&max_bytes=3")
    assert (await rig.http("POST /load", lines(message("four", c="ready")))).json["message"] == "TOPIC_FULL"
    await rig.ok("POST /move/begin")
    assert (await rig.http("POST /load", lines(message("x", c="ready")))).json["message"] == "DRAINING"
    assert await rig.counts() == {}


async def test_a_topic_that_was_at_its_cap_fits_again(rig):
    await rig.create("t", "c", "d")
    await rig.ok("POST /topic/config?topic=t&max_bytes=4")
    await rig.ok("POST /load", lines(message("four", c="dead"), message("two", d="ready")))
    await rig.ok("POST /load", lines(message("1", d="ready")))
    assert (await rig.http("POST /load", lines(message("1", d="ready")))).json["message"] == "TOPIC_FULL"


async def test_the_largest_message_travels_however_json_spells_it(rig, other):
    await rig.publish([bytes(1 << 20)])
    await other.ok("POST /load", await dump(rig))
    assert wire.bodies(await other.drain()) == [bytes(1 << 20)]


@pytest.mark.parametrize("size", [4, 50, 1 << 20])
def test_edited_text_is_read_in_any_pieces(size):
    given = [message("a", float(LONG_AGO), c="ready"), message("b", c="dead")]
    spread = "\n".join(json.dumps(record, indent=2) for record in given)
    text = b"\xef\xbb\xbf" + f"{spread}\n\n{json.dumps(given[0])}\nbad".replace("\n", "\r\n").encode()
    found = []
    with pytest.raises(BadLine) as caught:
        for piece in pieces(text[at : at + size] for at in range(0, len(text), size)):
            found += piece.decode()
    read = [line for messages in found + caught.value.before for line in messages.lines]
    assert [(m.body, m.timestamp) for m in read] == [(body, LONG_AGO) for body in "aba"]
    assert caught.value.line == text.count(b"\n") + 1


async def test_the_routes_follow_the_rules_for_bodies_and_changes(idle_rig):
    rig = await idle_rig.start(auth_http_addresses=["127.0.0.1:1"])
    for line in ("GET /dump", "POST /load", "POST /move/begin", "POST /move/offer", "POST /move/release?receipt=a"):
        assert (await rig.http(line)).status == 403
    assert (await rig.http("GET /ready")).status == 200


async def test_a_move_drops_only_what_was_offered(rig, other):
    client = await fill(rig)
    expected = landed(await dump(rig))
    assert await rig.ok("POST /move/begin") == {"left": 15}
    assert (await rig.http("POST /pub?topic=t", b"x")).status == 503
    text, about = await page(rig, "POST /move/offer")
    await rig.ok("POST /topic/unpause?topic=t")
    await rig.ok(f"POST /channel/seek?{C}&to=earliest")  # which brings back "done"
    await client.say(b"RDY 10\n")
    assert not client.take()
    await other.ok("POST /load", text)
    await rig.ok(f"POST /move/release?receipt={about['receipt']}")
    rig.node.broker.check_invariants()
    assert (await rig.counts(), await rig.counts("d")) == ({"ready": 1, "in_flight": 1}, {})
    assert len(records(await dump(other))) == len(expected)
    await trio.sleep(10)  # the mover has gone
    assert wire.bodies(client.take()) == [b"done"]
    text, about = await page(rig, "POST /move/offer?in_flight=true")
    assert await rig.ok(f"POST /move/release?receipt={about['receipt']}") == {"count": 2}
    await rig.cut_power()
    assert await rig.ok("POST /move/begin") == {"left": 0}


async def test_a_receipt_is_void_after_a_restart(rig):
    await rig.publish([b"x"])
    _, about = await page(rig, "POST /move/offer")
    await rig.kill()
    assert (await rig.http(f"POST /move/release?receipt={about['receipt']}")).status == 404
    assert (await rig.topic())["depth"] == 1
