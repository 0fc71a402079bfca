"""Sharing, timers, and what happens to a lost consumer's messages."""

import random

import pytest
import trio

from trio_nsqd.broker.scanner import Scanner
from trio_nsqd.channel.lease import MOST_UNSENT

from . import wire
from .rig import open_rig


async def arrival(client):
    """How long until the next message."""
    started = trio.current_time()
    while not client.messages:
        await trio.sleep(0.005)
    return trio.current_time() - started


async def test_a_batch_is_split_among_ready_consumers(rig):
    consumers = [await rig.consumer(ready=ready) for ready in (100, 100, 100, 3)]
    await rig.publish(wire.numbered(63))
    assert sorted(len(consumer.messages) for consumer in consumers) == [3, 20, 20, 20]


async def test_single_messages_take_turns(rig):
    consumers = [await rig.consumer() for _ in range(3)]
    for body in wire.numbered(9):
        await rig.publish([body])
    assert [len(consumer.messages) for consumer in consumers] == [3, 3, 3]


@pytest.mark.parametrize("cached", [0, 1])
async def test_a_backlog_comes_in_order_and_finishes_in_any(idle_rig, cached):
    rig, bodies = await idle_rig.start(max_bytes_per_file=50_000), wire.numbered(3000, 100)
    for start in range(0, 3000, 250):
        await rig.publish(bodies[start : start + 250])
    rig.disk.cached = cached
    consumer, seen = await rig.consumer(ready=700), []
    while batch := consumer.take():
        seen += batch
        assert await consumer.say(wire.fin(random.Random(1).sample(batch, len(batch)))) == []
    assert wire.bodies(seen) == bodies and await rig.counts() == {}


async def test_a_poison_message_and_a_backlog_take_turns(rig):
    await rig.publish([b"poison", *wire.numbered(3)])
    consumer, seen = await rig.consumer(ready=1), []
    for _ in range(6):
        seen += (message := consumer.take())
        await consumer.say(wire.req(message) if message[0].body == b"poison" else wire.fin(message))
    assert wire.bodies(seen) == [b"poison", b"0.", b"poison", b"1.", b"poison", b"2."]


async def test_timers_are_exact_with_600_channels(rig):
    for number in range(600):
        rig.node.broker.topic("t").channel(f"idle{number}")
    consumer = await rig.consumer(msg_timeout=2000)
    await rig.publish([b"x"], defer=100)
    assert await arrival(consumer) == pytest.approx(0.1, abs=0.007)
    consumer.take()
    assert await arrival(consumer) == pytest.approx(2, abs=0.007)
    await consumer.write(wire.req(consumer.take(), 700))
    assert await arrival(consumer) == pytest.approx(0.7, abs=0.007)
    assert consumer.take()[0].attempts == 3


async def test_touch_renews_one_message_up_to_the_maximum(idle_rig):
    rig = await idle_rig.start(msg_timeout=2, max_msg_timeout=5)
    consumer = await rig.consumer()
    await rig.publish([b"touched", b"left"])
    touched, _ = consumer.take()
    await consumer.say(b"RDY 0\n")
    for _ in range(4):
        await trio.sleep(1.1)
        assert await consumer.say(b"TOUCH %b\n" % touched.id) == []
    assert await rig.counts() == {"ready": 1, "in_flight": 1}
    await trio.sleep(0.6)
    assert await rig.counts() == {"ready": 2}


async def test_sampling_drops_and_counts_the_rest(rig):
    random.seed(1)
    consumer = await rig.consumer(sample_rate=10)
    await rig.publish(wire.numbered(2000))
    assert 150 < len(consumer.messages) < 250
    assert (await rig.channel())["dropped"] == {"sampled": 2000 - len(consumer.messages)}


async def test_a_lost_consumers_messages_return_at_once_but_wait_from_the_third_delivery(rig):
    await rig.publish([b"x"])
    for attempt in (1, 2, 3):
        consumer = await rig.consumer()
        assert [message.attempts for message in consumer.take()] == [attempt]
        await consumer.close()
    assert await rig.counts() == {"in_flight": 1}
    assert await arrival(await rig.consumer()) == pytest.approx(60, abs=0.1)


async def test_unsent_messages_keep_their_attempts_and_order_and_are_bounded(rig):
    bodies = wire.numbered(40, 100_000)
    await rig.create("t", "c")
    stuck = rig.dial(lockstep=True)
    await stuck.write(b"  V2SUB t c\nRDY 2500\n")
    assert await stuck.wire.stream.receive_some(10) == b"\0\0\0\6\0\0\0\0OK"
    for body in bodies:
        await rig.publish([body])
    assert (await rig.counts())["in_flight"] * 100_000 < 2 * MOST_UNSENT
    await stuck.close()
    messages = await rig.drain()
    assert wire.bodies(messages) == bodies
    assert [message.attempts for message in messages] == [2] + [1] * 39  # the first was on its way


@pytest.mark.parametrize("steps", range(24))
async def test_cancellation_at_any_await_returns_all_that_was_not_finished(rig, steps):
    await rig.create("t", "c")
    await rig.publish(wire.numbered(6))
    client, received = rig.dial(lockstep=True), []

    async def consume():
        await client.write(b"  V2SUB t c\nRDY 2\n")
        while frames := await client.next_frames():
            received.extend(messages := [frame for frame in frames if frame != "OK"])
            await client.write(wire.fin(messages[:1]) + wire.req(messages[1:]))

    rig.nursery.start_soon(consume)
    for _ in range(steps):
        await trio.lowlevel.checkpoint()
    client.server_scope.cancel()
    await trio.sleep(61)
    channel = await rig.channel()
    assert (channel["client_count"], channel["in_flight_count"]) == (0, 0)
    rest = await rig.drain()
    assert len(rest) == 6 - channel["finish_count"]
    assert set(wire.bodies(rest + received)) == set(wire.numbered(6))


async def test_a_fin_held_up_by_a_slow_publish_still_counts_at_a_stop(rig):
    await rig.publish([b"x"])
    consumer = await rig.consumer()
    rig.disk.latency = 2
    await consumer.say(wire.pub("other", b"y") + wire.fin(consumer.take()))
    await rig.restart()
    assert await rig.counts() == {}


async def test_nearer_consumers_are_served_first(idle_rig):
    place = {"topology_region": "north", "topology_zone": "n1"}
    rig = await idle_rig.start(enable_experiment="topology-aware-consumption", **place)
    far = await rig.consumer(topology_region="south", topology_zone="s1")
    region = await rig.consumer(ready=3, topology_region="north", topology_zone="n2")
    zone = await rig.consumer(ready=5, **place)
    await rig.publish(wire.numbered(4))
    assert [len(client.messages) for client in (zone, region, far)] == [4, 0, 0]
    await rig.publish(wire.numbered(6))
    channel = await rig.channel()
    assert [channel[f"{kind}_msg_count"] for kind in ("zone_local", "region_local", "global")] == [5, 3, 2]


@pytest.mark.parametrize(
    ("topic", "channel"), [("t", "c#ephemeral"), ("t#ephemeral", "c"), ("t#ephemeral", "c#ephemeral")]
)
async def test_ephemeral_queues_keep_a_window_and_end_with_the_process(idle_rig, topic, channel):
    rig = await idle_rig.start(mem_queue_size=2)
    consumer = await rig.consumer(topic, channel, ready=3)
    await rig.publish(wire.numbered(10), topic)
    assert (await rig.channel(channel, topic))["dropped"] == {"ephemeral_overflow": 5}
    assert wire.bodies(await consumer.finish_all()) == [b"0.", b"1.", b"2.", b"8.", b"9."]
    await rig.kill()
    assert [t["channels"] for t in (await rig.topics()).values()] == [[]] * (topic == "t")


async def test_a_ready_consumer_is_served_at_window_size_0(idle_rig):
    rig = await idle_rig.start(mem_queue_size=0)
    consumer = await rig.consumer("t#ephemeral", "c#ephemeral")
    await rig.publish(wire.numbered(2000, 1000), "t#ephemeral")
    assert len(consumer.messages) == 2000
    assert not rig.disk.logs()


async def test_an_ephemeral_topic_holds_only_its_window_and_its_stragglers(idle_rig):
    rig, topic = await idle_rig.start(mem_queue_size=10, retain="1h"), "t#ephemeral"
    consumer = await rig.consumer(topic, ready=1)
    for number in range(40):
        await rig.publish(wire.numbered(10, 50_000, 10 * number), topic)
        await trio.sleep(0.1)
    assert rig.node.broker.topics[topic].logs.immediate.tail_bytes < 3 << 20
    await consumer.say(wire.req(consumer.take()))
    assert sorted(wire.bodies(await consumer.finish_all())) == wire.numbered(1, 50_000) + wire.numbered(10, 50_000, 390)


@pytest.mark.parametrize("steps", range(8))
async def test_a_sub_that_races_an_ephemeral_deletion_stays(rig, steps):
    topic, channel = "t#ephemeral", "c#ephemeral"
    leaving, joining = await rig.consumer(topic, channel), await rig.connect()
    rig.nursery.start_soon(leaving.close)
    for _ in range(steps):
        await trio.lowlevel.checkpoint()
    assert await joining.say(f"SUB {topic} {channel}\nRDY 1\n".encode()) == ["OK"]
    await rig.publish([b"x"], topic)
    assert wire.bodies(joining.messages) == [b"x"]


async def test_a_watcher_sees_the_backlog_and_leaves_it(idle_rig):
    rig = await idle_rig.start(mem_queue_size=1)
    await rig.publish(wire.numbered(5))
    watcher = await rig.consumer(channel="w#ephemeral", ready=2, watch_only=True)
    await rig.publish(wire.numbered(2, start=5))
    assert wire.bodies(await watcher.finish_all()) == wire.numbered(7)
    assert wire.bodies(await rig.drain()) == wire.numbered(7)
    await rig.publish([b"later"])
    assert wire.bodies(watcher.messages) == [b"later"]


async def test_a_slow_watcher_pins_only_its_window(idle_rig):
    rig = await idle_rig.start(mem_queue_size=10)
    await rig.consumer(channel="w#ephemeral", ready=0, watch_only=True)
    await rig.publish(wire.numbered(100))
    await rig.drain()
    await rig.publish([b"x"])
    assert await rig.counts("w#ephemeral") == {"ready": 11}


@pytest.mark.crashes
async def test_a_crashed_scanner_is_restarted(rig, monkeypatch, caplog):
    consumer = await rig.consumer()
    await rig.publish([b"x"], defer=1000)
    with monkeypatch.context() as patch:
        patch.setattr(Scanner, "_ring_until", None)
        await trio.sleep(1.05)
    assert "the scanner crashed" in caplog.text
    assert await arrival(consumer) < 0.2


@pytest.mark.crashes
async def test_a_scanner_that_keeps_crashing_stops_the_daemon(autojump_clock, monkeypatch):
    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="scanner keeps crashing")):
        async with open_rig() as rig:
            await (await rig.start()).create("t", "c")
            await rig.publish([b"x"], defer=1000)
            monkeypatch.setattr(Scanner, "_ring_until", None)
            await trio.sleep(5)
