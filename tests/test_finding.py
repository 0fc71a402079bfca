"""Searching for one message, and discarding it."""

import base64

import pytest
import trio

from . import wire

C = "topic=t&channel=c"
EACH_STATE = {b"done": "retained", b"dead": "dead", b"flying": "in_flight", b"waiting": "ready", b"later": "deferred"}


async def one_in_each_state(rig):
    await rig.create("t", "c", "other")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    await rig.ok(f"POST /channel/config?{C}&max_attempts=1")
    await rig.publish([b"done", b"dead", b"flying"])
    client = await rig.consumer()
    done, dead, flying = client.take()
    await client.say(b"RDY 0\n" + wire.fin([done]) + wire.req([dead]))
    await rig.publish([b"waiting"])
    await rig.publish([b"later"], defer=60_000)
    return client, flying


async def search(rig, query, path="channel"):
    """Every message of every page, by body."""
    found, after = {}, ""
    while True:
        page = await rig.ok(f"GET /{path}/peek?{query}{after}")
        found |= {base64.b64decode(message["body_base64"]): message for message in page["messages"]}
        if not page["next"]:
            return found
        after = f"&after={page['next']}"


async def test_a_message_is_found_in_any_state(rig):
    await one_in_each_state(rig)
    every = await search(rig, f"{C}&state=any&limit=2")
    assert {body: message["state"] for body, message in every.items()} == EACH_STATE
    for body, message in every.items():
        for query in (f"id={message['id']}", f"contains={body[1:].decode()}", f"state={message['state']}"):
            assert await search(rig, f"{C}&{query}") == {body: message}
    assert await search(rig, f"{C}&id={every[b'dead']['id']}&state=ready") == {}
    assert await search(rig, f"{C}&id={'0' * 16}") == {}
    assert await search(rig, f"{C}&contains={every[b'dead']['id']}") == {}  # which its frame does hold


async def test_what_the_topic_holds_or_emptied_is_not_retained_for_a_channel(rig):
    await rig.create("t", "c")
    await rig.ok("POST /topic/config?topic=t&retain=1h")
    await rig.ok("POST /topic/pause?topic=t")
    await rig.publish([b"emptied"])
    await rig.ok("POST /topic/empty?topic=t")
    await rig.publish([b"held", "né".encode()])
    assert await search(rig, f"{C}&state=any") == {}
    assert [*await search(rig, "topic=t&contains=%C3%A9", "topic")] == ["né".encode()]


async def test_a_long_search_takes_several_requests(rig):
    await rig.create("t", "c")
    for _ in range(40):
        await rig.publish([b"x" * 40_000] * 100)
    await rig.publish([b"needle"])
    page = await rig.ok(f"GET /channel/peek?{C}&contains=needle")
    assert not page["messages"] and page["next"]
    assert [*await search(rig, f"{C}&contains=needle")] == [b"needle"]


@pytest.mark.parametrize("body", [b"dead", b"flying", b"waiting", b"later"])
async def test_one_message_is_discarded_in_any_state(rig, body):
    await one_in_each_state(rig)
    line = f"POST /channel/discard?{C}&id={(await search(rig, f'{C}&state=any'))[body]['id']}"
    assert await rig.ok(line) == {"count": 1}
    assert (await rig.http(line)).json["message"] == "MESSAGE_NOT_FOUND"
    assert (await rig.channel())["dropped"] == {"discarded": 1}
    rig.node.broker.check_invariants()
    await rig.cut_power()
    await trio.sleep(1)
    left = await search(rig, f"{C}&state=any")
    assert {each for each in left if left[each]["state"] != "retained"} == {*EACH_STATE} - {b"done", body}
    assert await rig.counts("other") == {"ready": 4, "deferred": 1}


async def test_a_discard_from_the_middle_of_a_backlog_frees_its_bytes_alone(rig):
    await rig.create("t", "c")
    await rig.ok("POST /topic/config?topic=t&max_bytes=100")
    await rig.publish([b"a", b"b" * 98, b"c"])
    (message,) = (await search(rig, f"{C}&contains=bb")).values()
    assert (await rig.http(f"POST /channel/discard?{C}")).json["message"] == "MISSING_ARG_ID"
    await rig.ok(f"POST /channel/discard?{C}&id={message['id']}")
    assert (await rig.http("POST /pub?topic=t", b"d" * 99)).status == 503
    await rig.publish([b"d" * 98])
    assert wire.bodies(await rig.drain()) == [b"a", b"c", b"d" * 98]
