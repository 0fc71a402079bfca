"""Costs that are counts: syncs, and bytes read or written. Each follows the work, not what merely exists."""

import pytest
import trio

from trio_nsqd.log import cache
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.block import BLOCK_SIZE
from trio_nsqd.log.journal_file import JournalFile
from trio_nsqd.state.database import Database

from . import wire
from .fake_disk import FakeDisk


@pytest.fixture
def row_bytes(monkeypatch):
    """The size of each row that checkpoints write."""
    sizes, write = [], Database.write

    def measure(self, changes):
        sizes.extend(len(key) + len(data or b"") for key, data in changes.items())
        write(self, changes)

    monkeypatch.setattr(Database, "write", measure)
    return sizes


def used(disk):
    return sum(len(disk.files[name]) for name in disk.logs() + disk.journals())


async def test_a_turns_publishes_to_64_topics_share_one_write_and_one_sync(rig):
    producers = [await rig.connect() for _ in range(64)]
    for number in range(64):
        await rig.publish([b"x"], f"t{number}")
    await trio.sleep(1)
    rig.disk.calls = []
    for number, producer in enumerate(producers):
        producer.wire.stream.send_nowait(wire.pub(f"t{number}", b"x"))
    await trio.sleep(0.1)
    assert [producer.replies for producer in producers] == [["OK"]] * 64 and rig.disk.calls == ["write", "sync"]


@pytest.mark.parametrize("ack", ["sync", "write"])
async def test_no_segment_is_written_while_consumers_keep_up(idle_rig, ack):
    rig, names = await idle_rig.start(ack=ack, max_bytes_per_file=200_000), set()
    consumers = [await rig.consumer(topic, channel) for topic in "tu" for channel in "cd"]
    rig.disk.before = lambda call, name: names.add(name)
    for _ in range(30):
        for topic in "tu":
            await rig.publish(wire.numbered(50, 1000), topic)
        assert [len(await consumer.finish_all()) for consumer in consumers] == [50] * 4
    await rig.restart()
    assert sum(name.endswith(".journal") for name in names) > 10 and not any(name.endswith(".log") for name in names)


@pytest.mark.parametrize("cached", [1.0, 0.0])
@pytest.mark.parametrize("ttl", ["0s", "1h"])
@pytest.mark.parametrize("requeued", [0, 50])
async def test_backlogs_of_large_commands_are_read_about_once(idle_rig, monkeypatch, cached, ttl, requeued):
    monkeypatch.setattr(cache, "CAPACITY", 1000)  # not even one block
    rig, topics, taken = await idle_rig.start(ttl=ttl), [f"t{number}" for number in range(6)], 300
    for topic in topics:
        await rig.create(topic, "c")
        await rig.publish(wire.numbered(5000, 200), topic)
        if requeued:
            await (await rig.consumer(topic, ready=requeued)).close()
    await rig.restart()
    rig.disk.cached, rig.disk.bytes_read = cached, 0

    async def consume(topic):
        client, count = rig.dial(), 0
        await client.write(f"  V2SUB {topic} c\nRDY 1\n".encode())
        while count < taken:
            messages = [frame for frame in await client.next_frames() if isinstance(frame, wire.Message)]
            await client.write(wire.fin(messages))
            count += len(messages)

    with trio.fail_after(10):
        async with trio.open_nursery() as nursery:
            for topic in topics:
                nursery.start_soon(consume, topic)
    assert rig.disk.bytes_read < 10 * 200 * taken * len(topics)


async def trickle(rig, row_bytes):
    """The bytes of rows written in a second, for ten messages a second through `t:c`."""
    consumer = await rig.consumer(ready=1)
    await trio.sleep(10)
    row_bytes.clear()
    for _ in range(40):
        await rig.publish([b"hi"])
        assert len(await consumer.finish_all()) == 1
        await trio.sleep(0.08)
    return sum(row_bytes) / 4


async def test_a_trickle_does_not_rewrite_what_is_in_flight(idle_rig, row_bytes):
    rig = await idle_rig.start(msg_timeout="10m")
    await rig.publish(wire.numbered(20_000))
    for _ in range(8):
        await rig.consumer()
    assert await rig.counts() == {"in_flight": 20_000}
    assert await trickle(rig, row_bytes) < 10_000


async def test_a_trickle_does_not_rewrite_idle_channels(rig, row_bytes):
    await rig.create("t", *(f"c{number}" for number in range(300)))
    assert await trickle(rig, row_bytes) < 10_000
    await rig.cut_power()
    assert await rig.counts("c299") == {"ready": 40}


async def test_a_trickle_does_not_rewrite_what_was_requeued_and_is_retained(idle_rig, row_bytes):
    rig = await idle_rig.start(retain="1h")
    consumer = await rig.consumer()
    await rig.publish(wire.numbered(20_000), defer=1)
    while (
        (await rig.counts()) != {"deferred": 20_000} or consumer.messages or not (await rig.channel())["requeue_count"]
    ):
        await consumer.say(wire.req(consumer.take(), 3_600_000))
    await consumer.close()
    assert await trickle(rig, row_bytes) < 10_000


@pytest.mark.parametrize("interrupt", [None, "restart", "kill"])
async def test_one_long_delay_pins_only_itself_and_is_retained_after_its_delivery(idle_rig, interrupt):
    rig = await idle_rig.start(retain="20s")

    async def pause(seconds):
        await trio.sleep(seconds / 2)
        if interrupt:
            await getattr(rig, interrupt)()
        await trio.sleep(seconds / 2)

    async def replayable():
        return (await rig.ok("POST /channel/seek?topic=t&channel=c&to=earliest&dry_run=true"))["replayed"]

    await rig.create("t", "c")
    await rig.publish([b"straggler"], defer=600_000)
    for _ in range(10):
        await rig.publish(wire.numbered(100, 2000), defer=1)
        assert len(await rig.drain()) == 100
    await pause(10)
    assert used(rig.disk) > 2_000_000 and await replayable() == 1000
    await pause(30)
    assert used(rig.disk) < 1000 and await replayable() == 0

    await pause(700)  # it is due, and waits for a consumer for longer than `retain`
    assert wire.bodies(await rig.drain()) == [b"straggler"]
    await pause(18)
    assert await replayable() == 1
    await pause(80)
    assert await replayable() == 0 and used(rig.disk) == 0


async def test_one_dead_letter_is_found_by_its_id_in_a_few_reads(idle_rig):
    rig = await idle_rig.start(max_attempts=1)
    consumer, ids = await rig.consumer(), []
    for start in range(0, 40_000, 10_000):
        await rig.publish(wire.numbered(10_000, 400, start))
    while messages := consumer.take():
        ids += [message.id.decode() for message in messages]
        await consumer.say(wire.req(messages))
    for index in (0, 12_345, 39_999):
        await rig.restart()
        rig.disk.bytes_read = 0
        await rig.ok(f"POST /channel/dead/requeue?topic=t&channel=c&id={ids[index]}")
        assert rig.disk.bytes_read < 32 * BLOCK_SIZE  # of over 500
        assert wire.bodies(await rig.drain()) == wire.numbered(1, 400, index)


@pytest.mark.parametrize("count", [1, 15, 16, 128, 129, 143, 144, 400])
def test_a_record_of_many_batches_is_packed_in_slices_and_reads_back_whole(count):
    batches = [Batch(1, "t", number, number, number, 0, [1], [], b"frame %d" % number) for number in range(count)]
    disk, file, chunks = FakeDisk(), JournalFile(1), []

    def pack():
        chunks.extend((yield from file.encode(batches, count)))

    assert len([*pack()]) == (count - 1) // 128
    disk.create(file.name)
    disk.write(file.name, file.size, chunks)
    file.size += sum(map(len, chunks))
    (replayed,) = file.replay(disk, 0, closed=False)
    assert [batch.frames for batch in replayed] == [batch.frames for batch in batches]
