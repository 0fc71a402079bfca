"""Deliveries wait for more only while the node is busy, and then not for long."""

from contextlib import closing

import pytest
import trio

from trio_nsqd.broker.turn import LONGEST_GATHERING
from trio_nsqd.net import poller

from . import wire


async def delay_behind_a_sync(rig, ready=100, **identify):
    """From a message's OK to its delivery, while the next publish is being synced."""
    await rig.start()
    consumer, first, second = await rig.consumer(ready=ready, **identify), await rig.connect(), await rig.connect()
    await first.say(wire.pub("other", b"opens the journal"))
    rig.disk.latency = 1
    await first.write(wire.pub("t", b"first"))
    await trio.sleep(0.1)
    await second.write(wire.pub("t", b"second"))
    times = []
    for heard in first.replies, consumer.messages:
        while not heard:
            await trio.sleep(0.0005)
        times.append(trio.current_time())
    assert not second.replies
    return times[1] - times[0]


async def test_an_idle_node_delivers_at_once(idle_rig):
    assert await delay_behind_a_sync(idle_rig) == 0


async def test_a_busy_node_waits_but_not_for_a_slow_sync(idle_rig):
    idle_rig.busy = True
    assert await delay_behind_a_sync(idle_rig) == pytest.approx(LONGEST_GATHERING, abs=0.0006)


@pytest.mark.parametrize("consumer", [{"ready": 1}, {"output_buffer_size": -1}, {"output_buffer_timeout": -1}])
async def test_a_consumer_that_would_gain_nothing_is_not_made_to_wait(idle_rig, consumer):
    idle_rig.busy = True
    assert await delay_behind_a_sync(idle_rig, **consumer) == 0


async def test_a_busy_node_delivers_as_soon_as_nothing_is_on_its_way(idle_rig):
    idle_rig.busy, idle_rig.disk.latency = True, 0
    rig = await idle_rig.start()
    consumer, producer = await rig.consumer(), await rig.connect()
    await producer.write(wire.pub("t", b"alone"))
    await trio.sleep(LONGEST_GATHERING / 5)
    assert [message.body for message in consumer.take()] == [b"alone"]


@pytest.mark.skipif(not hasattr(poller.select, "epoll"), reason="there is no epoll here")
def test_busy_means_working_for_most_of_the_time(monkeypatch):
    now = worked = 0
    monkeypatch.setattr(poller, "perf_counter", lambda: now)
    monkeypatch.setattr(poller, "thread_time", lambda: worked)
    with closing(poller.Epoll()) as epoll:
        for passed, work, busy in [(0.001, 0.001, False), (0.1, 0.09, True), (0.001, 0, True), (0.1, 0.02, False)]:
            now, worked = now + passed, worked + work
            assert epoll.is_busy() == busy
