"""A seek back over many scattered messages that its channel still holds goes in slices."""

import pytest
import trio

from trio_nsqd.channel import channel

from . import wire

C = "topic=t&channel=c"
BODIES = wire.numbered(600)


@pytest.fixture
def slices(monkeypatch):
    """Each slice, as the length of what it went through."""
    lengths, replay = [], channel.Channel.replay

    def measure(self, lane, start, end, *more, **options):
        lengths.append(end - start)
        return replay(self, lane, start, end, *more, **options)

    monkeypatch.setattr(channel, "SLICE", 10)
    monkeypatch.setattr(channel.Channel, "replay", measure)
    return lengths


@pytest.fixture
async def rig(idle_rig):
    """Every third message is finished, every third deferred, and every third in flight."""
    rig = await idle_rig.start(retain=3600)
    client = await rig.consumer()
    await rig.publish(BODIES)
    await client.say(b"RDY 0\n")
    messages = client.take()
    await client.say(wire.fin(messages[::3]) + wire.req(messages[1::3], 30_000))
    rig.flying = client, messages[2::3]
    return rig


async def test_it_replays_each_finished_message_once(rig, slices):
    for query, replayed in ("&dry_run=true", 200), ("", 200), ("", 0):
        assert (await rig.ok(f"POST /channel/seek?{C}&to=earliest{query}"))["replayed"] == replayed
        rig.node.broker.check_invariants()
    assert max(slices) <= 33 and await rig.counts() == {"ready": 200, "deferred": 200, "in_flight": 200}
    await rig.kill(downtime=31)
    assert sorted(wire.bodies(await rig.drain())) == sorted(BODIES)


async def test_a_backlog_with_many_holes_is_gone_through_in_slices_too(rig, slices):
    await rig.ok(f"POST /channel/seek?{C}&to=earliest")
    client, flying = rig.flying
    await client.say(wire.fin(flying))
    assert (await rig.ok(f"POST /channel/seek?{C}&to=earliest"))["replayed"] == 200 and max(slices) <= 33
    assert wire.bodies(await rig.drain()) == [body for index, body in enumerate(BODIES) if index % 3 != 1]


@pytest.mark.parametrize(
    "change",
    [f"/channel/delete?{C}", "/topic/delete?topic=t", "/topic/config?topic=t&retain=0s", f"/channel/empty?{C}"],
)
async def test_whatever_happens_in_the_middle(rig, slices, change):
    async def seek():
        await rig.ok(f"POST /channel/seek?{C}&to=earliest")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(seek)
        while not slices:
            await trio.lowlevel.checkpoint()
        await rig.ok(f"POST {change}")
    rig.node.broker.check_invariants()
    await rig.kill()
    assert await rig.ok("GET /ping") == b"OK" and not rig.node.broker.dropped["damaged"]
