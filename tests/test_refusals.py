"""A publish to a topic at its max_bytes closes the connection, unless the client asked otherwise."""

import json

import pytest

from .wire import Error, bodies, dpub, identify, mpub, pub


@pytest.fixture
async def capped(rig):
    await rig.create("full", "c")
    await rig.create("other", "c")
    await rig.ok("POST /topic/config?topic=full&max_bytes=4")
    return rig


async def producer(rig, **fields):
    client = await rig.connect()
    (reply,) = await client.say(identify(feature_negotiation=True, **fields))
    assert json.loads(reply)["keep_open_on_refusal"] is bool(fields)
    return client


def codes(replies):
    assert all("TOPIC_FULL" in reply for reply in replies if isinstance(reply, Error))
    return [reply.split(" ")[0] for reply in replies]


async def test_a_stock_client_is_disconnected(capped):
    client = await producer(capped)
    assert codes(await client.say(pub("other", b"a") + pub("full", b"large") + pub("other", b"b"))) == [
        "OK",
        "E_PUB_FAILED",
    ]
    assert client.closed
    assert bodies(await capped.drain("other")) == [b"a"]


async def test_each_refusal_keeps_its_place_among_the_replies(capped):
    client = await producer(capped, keep_open_on_refusal=True)
    conversation = [
        (pub("full", b"large"), "E_PUB_FAILED"),
        (pub("full", b"123"), "OK"),
        (pub("full", b"45"), "E_PUB_FAILED"),
        (pub("full", b"4"), "OK"),
        (pub("other", b"a"), "OK"),
        (mpub("full", [b"5", b"6"]), "E_MPUB_FAILED"),
        (dpub("full", 10, b"7"), "E_DPUB_FAILED"),
        (pub("other", b"b"), "OK"),
        (pub("full", b"8"), "E_PUB_FAILED"),
    ]
    replies = await client.say(b"".join(command for command, _ in conversation))
    assert codes(replies) == [code for _, code in conversation]
    assert (await capped.topic("full"))["rejected_count"] == 6
    assert bodies(await capped.drain("full")) == [b"123", b"4"]
    assert bodies(await capped.drain("other")) == [b"a", b"b"]
    assert await client.say(pub("full", b"9")) == ["OK"]


async def test_no_refusal_passes_for_the_reply_to_a_failed_write(capped):
    client = await producer(capped, keep_open_on_refusal=True)
    capped.disk.fail("write")
    (error,) = await client.say(pub("other", b"a") + pub("full", b"large"))
    assert "planted fault" in error and client.closed


async def test_a_drain_still_closes_the_connection(capped):
    client = await producer(capped, keep_open_on_refusal=True)
    await capped.ok("PUT /config/drain")
    (error,) = await client.say(pub("other", b"a"))
    assert error.startswith("E_PUB_FAILED PUB failed DRAINING") and client.closed
