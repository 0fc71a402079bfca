"""How publishes reach the disk: who shares a sync, which file is written, and commands of the largest size."""

import random
import statistics

import pytest
import trio

from trio_nsqd.disk.health import Health
from trio_nsqd.log.rendezvous import Rendezvous

from . import wire


async def publish_one_at_a_time(rig, count, pause=lambda: 0.0001):
    """Returns how long each waited for its OK."""
    client, waits = rig.dial(), []
    await client.write(b"  V2")
    for _ in range(count):
        await trio.sleep(pause())
        started = trio.current_time()
        await client.write(wire.pub("t", b"x"))
        assert await client.next_frames() == ["OK"]
        waits.append(trio.current_time() - started)
    return waits


@pytest.fixture
async def steady(rig, monkeypatch):
    """A rig whose every disk job takes 2 ms."""
    await rig.publish([b"x"])
    rig.disk.latency, rig.disk.calls = 0.004, []
    monkeypatch.setattr(rig.disk.rng, "uniform", lambda low, high: low)
    return rig


async def test_publishers_that_wait_for_each_ok_come_to_share_syncs(steady):
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(publish_one_at_a_time, steady, 50)
            await trio.sleep(0.0007)
    assert steady.disk.calls.count("sync") < 55


async def test_a_lone_publisher_waits_for_nobody(steady):
    assert await publish_one_at_a_time(steady, 20) == [pytest.approx(0.002)] * 20


@pytest.mark.parametrize("publishers", [3, 20])
async def test_publishers_that_keep_their_own_pace_are_seldom_held_up(steady, monkeypatch, publishers):
    async def mean_wait():
        rng, waits = random.Random(1), []

        async def publish():
            waits.extend(await publish_one_at_a_time(steady, 1500 // publishers, lambda: rng.uniform(0, 0.02)))

        async with trio.open_nursery() as nursery:
            for _ in range(publishers):
                nursery.start_soon(publish)
        return statistics.mean(waits)

    as_it_is = await mean_wait()
    monkeypatch.setattr(Rendezvous, "expect", lambda *_: None)
    assert as_it_is < 1.05 * await mean_wait()


async def test_no_ok_follows_a_failed_publish(rig, monkeypatch):
    """Its client would take it for the answer to the one that failed."""
    producer, real_report = await rig.connect(), Health.report
    stream = producer.wire.stream
    assert await producer.say(wire.pub("t", b"first")) == ["OK"]

    def report(*arguments):
        rig.disk.fail()
        stream.send_nowait(wire.pub("t", b"follows"))  # so the reader is woken just as the first one fails
        return real_report(*arguments)

    monkeypatch.setattr(Health, "report", report)
    rig.disk.fail("sync")
    assert [reply[:12] for reply in await producer.say(wire.pub("t", b"fails"))] == ["E_PUB_FAILED"]


async def churn(rig, rounds):
    """Each round fills a journal file, and a consumer keeps up."""
    consumer = await rig.consumer()
    for _ in range(rounds):
        await rig.publish(wire.numbered(100, 1000))
        assert len(await consumer.finish_all()) == 100
    await consumer.close()


@pytest.mark.parametrize("ack", ["sync", "write"])
async def test_a_busy_journal_reuses_a_few_files_and_an_idle_one_keeps_none(idle_rig, ack):
    rig = await idle_rig.start(ack=ack, max_bytes_per_file=100_000)
    await rig.create("t")
    rig.disk.calls = []
    await churn(rig, 30)
    assert rig.disk.calls.count("create") <= 4 and len(rig.disk.journals()) <= 4
    await trio.sleep(10)
    assert rig.disk.journals() == rig.disk.logs() == []


@pytest.mark.parametrize("how", ["restart", "kill", "cut_power"])
async def test_nothing_comes_back_from_a_files_earlier_use(idle_rig, how):
    rig = await idle_rig.start(max_bytes_per_file=100_000)
    await churn(rig, 6)
    await trio.sleep(0.5)
    await rig.publish([b"new"])
    assert b"99.xxx" in rig.disk.files[rig.disk.journals()[-1]]
    await getattr(rig, how)()
    assert wire.bodies(await rig.drain()) == [b"new"]
    assert not any(rig.node.broker.dropped.values())


async def test_a_file_whose_sync_failed_is_not_reused(idle_rig):
    rig = await idle_rig.start(ack="write", max_bytes_per_file=100_000, sync_timeout=1)
    await rig.create("t", "c")
    await rig.publish(wire.numbered(30, 1000))
    failed = rig.disk.files[rig.disk.journals()[0]]
    rig.disk.fail("sync")
    await trio.sleep(1.1)
    rig.disk.fail()
    contents = bytes(failed)
    await rig.drain()
    await churn(rig, 6)
    assert any(b"99.xxx" in rig.disk.files[name] for name in rig.disk.journals()) and failed == contents


@pytest.mark.parametrize("ack", ["sync", "write"])
@pytest.mark.parametrize("binary", [False, True])
async def test_a_command_of_very_many_messages_is_stored_whole_and_in_order(idle_rig, ack, binary):
    rig, bodies = await idle_rig.start(ack=ack), wire.numbered(70_000)
    await (rig.publish(bodies) if binary else rig.ok("POST /mpub?topic=t", b"\n\n".join(bodies)))
    assert (await rig.topic())["message_bytes"] == sum(map(len, bodies))
    await rig.kill()
    assert wire.bodies(await rig.drain()) == bodies
