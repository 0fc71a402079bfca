"""The storage invariants, one at a time. The simulation mixes them."""

import errno

import pytest
import trio

from trio_nsqd.disk.folder import SUBFOLDER, open_folder
from trio_nsqd.integrations.lookupd import Lookupds
from trio_nsqd.log import ids, stragglers
from trio_nsqd.log.records import HEADER_SIZE
from trio_nsqd.log.recovery import recover
from trio_nsqd.offline.check import Check
from trio_nsqd.offline.repair import repair
from trio_nsqd.options import StartupError
from trio_nsqd.state import database

from . import wire

SPILLED = 4  # seconds, after which an idle node has moved a journal of some size to segments


async def test_neither_ok_nor_delivery_comes_before_the_sync(rig):
    consumer, producer = await rig.consumer(), await rig.connect()
    await producer.say(wire.pub("t", b"first"))
    consumer.take()
    rig.disk.latency, rig.disk.calls = 4, []
    assert await producer.say(wire.pub("t", b"x")) == []
    while "sync" not in rig.disk.calls:
        assert not producer.replies and not consumer.messages
        await trio.sleep(0.1)
    await trio.sleep(2)
    assert (producer.replies, wire.bodies(consumer.messages)) == (["OK"], [b"x"])


@pytest.mark.parametrize(("options", "count", "synced_after"), [({}, 1, 2), ({"sync_every": 5}, 5, 0)])
async def test_ack_write_paces_a_background_sync(idle_rig, options, count, synced_after):
    rig = await idle_rig.start(ack="write", **options)
    await rig.create()
    rig.disk.calls, started = [], trio.current_time()
    await rig.publish(wire.numbered(count))
    while "sync" not in rig.disk.calls:
        await trio.sleep(0.01)
    assert trio.current_time() - started == pytest.approx(synced_after, abs=0.05)
    await rig.cut_power()
    assert (await rig.topic())["depth"] == count


async def test_busy_topics_do_not_queue_behind_each_others_syncs(rig):
    for number in range(20):
        await rig.publish([b"x"], f"t{number}")
    rig.disk.latency = 1
    client = await rig.connect(b"  V2" + b"".join(wire.pub(f"t{number}", b"x") for number in range(20)))
    await trio.sleep(1.01)
    assert client.replies == ["OK"] * 20


@pytest.mark.parametrize("how", ["restart", "kill", "cut_power"])
async def test_delays_attempts_and_pauses_survive(rig, how):
    consumer = await rig.consumer()
    await rig.publish([b"finished", b"requeued", b"in flight"])
    await rig.publish([b"deferred"], defer=100_000)
    finished, requeued, _ = consumer.take()
    await consumer.say(wire.fin([finished]) + wire.req([requeued], 50_000))
    await rig.ok("POST /channel/pause?topic=t&channel=c")
    await getattr(rig, how)(downtime=30)
    assert (await rig.channel())["paused"]
    await rig.ok("POST /channel/unpause?topic=t&channel=c")
    consumer = await rig.consumer()
    for wait, expected in [(19, (b"in flight", 2)), (2, (b"requeued", 2)), (48, None), (2, (b"deferred", 1))]:
        await trio.sleep(wait)
        assert [(m.body, m.attempts) for m in await consumer.finish_all()] == [expected] * bool(expected)


async def test_a_channel_made_by_sub_is_stored_before_the_reply(rig):
    await rig.consumer()
    await rig.cut_power()
    assert (await rig.channel())["channel_name"] == "c"


async def test_ids_are_never_reused(idle_rig):
    rig, seen = await idle_rig.start(ack="write"), []
    for event in ("cut_power", "delete", "restart", "kill", "delete", "cut_power"):
        for topic in ("t", "u"):
            await rig.publish([b"x", b"y"], topic)
            seen += [message.id for message in await rig.drain(topic) if message.attempts == 1][-2:]
        rig.wall_offset -= 86400
        await (rig.ok("POST /topic/delete?topic=t") if event == "delete" else getattr(rig, event)())
    assert len(set(seen)) == len(seen) == 24


async def test_an_id_starts_with_the_node_id_of_its_time(idle_rig):
    rig = await idle_rig.start(node_id=1023)
    await rig.publish([b"x"])
    await rig.restart(node_id=5)
    await rig.publish([b"y"])
    assert [message.id[:3] for message in await rig.drain()] == [b"3ff", b"005"]
    assert await rig.counts() == {}


@pytest.mark.parametrize("step", [-86400, 86400])
async def test_a_step_of_the_wall_clock_moves_no_timer(rig, step):
    consumer = await rig.consumer(msg_timeout=10_000)
    await rig.publish([b"timed"])
    await rig.publish([b"deferred"], defer=5000)
    rig.wall_offset += step
    await rig.publish([b"after"], defer=7000)
    for wait, expected in [(4.9, [b"timed"]), (0.2, [b"deferred"]), (2, [b"after"]), (3, [b"timed"])]:
        await trio.sleep(wait)
        assert wire.bodies(consumer.take()) == expected


async def test_finished_segments_go_only_after_their_checkpoint(idle_rig):
    rig = await idle_rig.start(max_bytes_per_file=100_000)
    await rig.create("t", "c")
    for _ in range(5):
        await rig.publish(wire.numbered(100, 1000))
    await trio.sleep(SPILLED)
    rig.disk.fail("checkpoint")
    await rig.drain()
    await trio.sleep(10)
    assert len(rig.disk.logs()) == 5
    assert (await rig.http("GET /ping")).status == (await rig.http("POST /topic/create?topic=u")).status == 500
    rig.disk.fail()
    await trio.sleep(5)
    assert rig.disk.logs() == []


async def test_stragglers_do_not_pin_their_segments(idle_rig):
    rig = await idle_rig.start(max_bytes_per_file=100_000)
    consumer, stragglers = await rig.consumer(), []
    for number in range(6):
        await rig.publish(wire.numbered(100, 1000, 100 * number))
        await trio.sleep(SPILLED)
        straggler, *rest = consumer.take()
        stragglers.append((straggler.id, straggler.body))
        await consumer.say(wire.req([straggler], 3_600_000) + wire.fin(rest))
    await trio.sleep(10)
    assert sum(len(rig.disk.files[name]) for name in rig.disk.logs()) < 10_000
    await rig.cut_power(downtime=3600)
    assert [(message.id, message.body) for message in await rig.drain()] == stragglers
    await trio.sleep(1)
    assert rig.disk.logs() == []


async def test_segments_that_are_full_of_held_messages_hide_no_stragglers_behind_them(idle_rig, monkeypatch):
    monkeypatch.setattr(stragglers, "MOST_STRAGGLERS", 20)
    rig = await idle_rig.start(max_bytes_per_file=100_000)
    consumer = await rig.consumer()
    for held in (100, 100, 100, 1, 100, 1):
        await rig.publish(wire.numbered(100, 1000))
        await trio.sleep(SPILLED)
        messages = consumer.take()
        await consumer.say(wire.req(messages[:held], 3_600_000) + wire.fin(messages[held:]))
    await trio.sleep(90)
    assert [len(rig.disk.files[name]) > 100_000 for name in rig.disk.logs()] == [True, True, True, False, True, False]
    rig.disk.calls = []
    await trio.sleep(600)
    assert rig.disk.calls == []


async def test_an_idle_daemon_writes_nothing(idle_rig):
    rig = await idle_rig.start(max_bytes_per_file=1000)
    await rig.create("t", "c")
    for _ in range(4):
        await rig.publish(wire.numbered(50, 100), defer=3_600_000)
        await trio.sleep(1.3)
    await trio.sleep(20)
    assert rig.disk.journals() == []
    rig.disk.calls = []
    await trio.sleep(600)
    assert rig.disk.calls == []


async def test_repair_counts_only_the_bytes_that_are_there(idle_rig, tmp_path):
    rig = await idle_rig.start(max_bytes_per_file=10_000, max_bytes=50_000, overflow="drop-oldest")
    consumer = await rig.consumer()
    await rig.publish([b"straggler"])
    await consumer.say(wire.req(consumer.take(), 3_600_000))
    for _ in range(10):
        await rig.publish(wire.numbered(20, 1000))
        await consumer.finish_all()
    await trio.sleep(10)
    await consumer.close()
    await rig.publish([b"waiting"])
    await rig.stop()
    real = tmp_path / SUBFOLDER
    real.mkdir()
    for name in rig.disk.logs():
        (real / name).write_bytes(rig.disk.files[name])
    with open_folder(tmp_path) as folder:
        check = Check(folder)
        check.verify(lambda size: None)
        repair(check)
        found = recover(folder)
        found.database.close()
    assert found.topics[1].row.backlog[0].bytes == len(b"straggler" + b"waiting")


async def test_deleting_a_topic_is_finished_by_recovery(rig):
    await rig.publish([b"old"])
    await rig.restart()
    assert len(rig.disk.logs()) == 1
    rig.disk.fail("remove")
    await rig.ok("POST /topic/delete?topic=t")
    await rig.publish([b"new"])
    await rig.cut_power()
    assert rig.disk.logs() == [] and wire.bodies(await rig.drain()) == [b"new"]


@pytest.mark.parametrize(("ack", "call"), [("sync", "write"), ("sync", "sync"), ("write", "write")])
@pytest.mark.parametrize("how", ["restart", "kill", "cut_power"])
async def test_a_failed_write_or_sync_gets_no_ok_and_no_second_try(idle_rig, ack, call, how):
    rig = await idle_rig.start(ack=ack, sync_every=1)
    producer = await rig.connect()
    assert await producer.say(wire.pub("t", b"before")) == ["OK"]
    (failed,) = rig.disk.journals()
    rig.disk.fail(call)
    (error,) = await producer.say(wire.pub("t", b"refused") * 2)
    assert error.code == "E_PUB_FAILED" and producer.closed
    assert (await rig.http("GET /ping")).status == 500

    touched = set()
    rig.disk.before = lambda call, name: call == "remove" or touched.add(name)
    await trio.sleep(1.1)
    assert await rig.ok("GET /ping") == b"OK"
    await rig.publish([b"after"])
    await trio.sleep(0.01)
    assert failed not in touched
    await getattr(rig, how)()
    assert wire.bodies(await rig.drain()) == [b"before", b"after"]


async def test_a_read_error_is_retried_not_taken_for_loss(rig):
    await rig.publish([b"x"])
    await rig.stop()
    rig.disk.fail("read")
    await rig.start()
    consumer = await rig.consumer()
    await trio.sleep(5)
    assert consumer.messages == []
    rig.disk.fail()
    await trio.sleep(1.1)
    assert wire.bodies(consumer.messages) == [b"x"]


async def test_a_full_disk_refuses_publishes_until_consumers_make_room(idle_rig):
    idle_rig.disk.capacity = 16 << 20
    rig = await idle_rig.start(min_free_disk="10MB")
    accepted = 0
    while (reply := await rig.http("POST /pub?topic=t", bytes(100_000))).status == 200:
        accepted += 1
    assert (reply.status, reply.json["message"]) == (503, "DISK_FULL")
    assert b"--min-free-disk" in (await rig.http("GET /ping")).body
    assert len(await rig.drain()) == accepted > 30
    await trio.sleep(1)
    await rig.publish([b"x"])


async def test_the_ballast_is_given_up_for_a_checkpoint(rig):
    await rig.publish([b"x"])

    def full(call, name):
        if call == "checkpoint" and rig.disk.files["ballast"]:
            raise OSError(errno.ENOSPC, "full")

    rig.disk.before = full
    await rig.create("t", "c")
    await rig.cut_power()
    assert await rig.counts() == {"ready": 1}


async def test_damage_is_loud_counted_and_kept(rig, caplog):
    await rig.create("t", "c")
    for number in range(5):
        await rig.publish(wire.numbered(10, 1000, 10 * number))  # enough for a block of its own
    await rig.stop()
    file = rig.disk.files[rig.disk.logs()[0]]
    file[file.rindex(b"25.x")] ^= 1
    await rig.start()
    assert wire.bodies(await rig.drain()) == wire.numbered(20, 1000) + wire.numbered(20, 1000, 30)
    assert (await rig.channel())["dropped"] == {"damaged": 10} and await rig.counts() == {}
    assert "channel t:c lost 10 messages" in caplog.text
    await trio.sleep(10)
    (kept,) = (data for name, data in rig.disk.files.items() if name.endswith(".damaged"))
    assert b"20.x" in kept and b"29.x" in kept and b"30.x" not in kept


def flip_a_body(file):
    file[file.rindex(b"10.x")] ^= 1


def flip_the_marker(file):
    file[file.rindex(file[HEADER_SIZE : HEADER_SIZE + 4])] ^= 1


def blot_the_head(file):
    at = file.rindex(file[HEADER_SIZE : HEADER_SIZE + 4])
    file[at : at + 30] = b"?" * 30


def cut(file):
    del file[file.rindex(b"15.x") :]


@pytest.mark.parametrize("ack", ["sync", "write"])
@pytest.mark.parametrize(
    ("harm", "count", "whose"),
    [
        (flip_a_body, 10, "topic t"),
        (flip_the_marker, 10, "topic t"),
        (blot_the_head, 1, "the journal"),
        (cut, 10, "topic t"),
    ],
)
async def test_a_broken_record_past_the_checkpoint_is_loud_counted_and_kept(idle_rig, caplog, ack, harm, count, whose):
    """Without its head, neither its count nor its topic can be known."""
    rig = await idle_rig.start(ack=ack)
    await rig.create("t", "c")
    for start in (0, 10):
        await rig.publish(wire.numbered(10, 100, start))
    image = rig.disk.after_kill()
    harm(image.files[image.journals()[0]])
    await rig.restart(image)
    assert wire.bodies(await rig.drain()) == wire.numbered(10, 100)
    assert (await rig.topic())["dropped"] == ({"torn": count} if whose == "topic t" else {})
    assert f'cause="torn"}} {count}'.encode() in await rig.ok("GET /metrics") and await rig.counts() == {}
    assert f"{whose}: {count} of its last messages cannot be read" in caplog.text
    (kept,) = (data for name, data in rig.disk.files.items() if name.endswith(".damaged"))
    assert b"11.x" in kept and b"8.x" not in kept.replace(b"18.x", b"")
    await rig.restart()
    assert (await rig.topic())["dropped"] == {}


async def test_recovery_leaves_what_it_does_not_understand(rig):
    await rig.publish([b"x"])
    await rig.create("gone")
    await rig.ok("POST /topic/delete?topic=gone")
    await rig.restart()  # after which no journal mentions that topic, and the database forgets it
    await rig.create("stored")
    strangers = ["notes.txt", "2-0000000000000000-0-8000000000000000.log"]
    for name in strangers:
        rig.disk.put(name, [b"?"])
    await rig.kill()
    await rig.publish([b"y"], "u")
    await trio.sleep(10)
    assert set(strangers) <= set(rig.disk.files)


async def test_a_database_older_than_the_logs_refuses_to_start(rig):
    backup = rig.disk.after_kill()
    await rig.publish([b"x"])
    await trio.sleep(1)
    backup.files |= rig.disk.after_kill().files
    with pytest.raises(StartupError, match="older than the logs"):
        await rig.restart(backup)


async def test_ids_are_reserved_in_time_for_ephemeral_topics_too(idle_rig, monkeypatch):
    monkeypatch.setattr(ids, "_AHEAD", 1 << 19)
    rig = await idle_rig.start()
    for number in range(20):
        await rig.publish([b"x"], f"t{number}#ephemeral")
        await trio.sleep(0.1)
    assert len(await rig.topics()) == 20


async def test_a_hand_off_waits_for_the_clusters_channels_through_a_crash(rig, monkeypatch):
    async def channels_of(self, topic):
        await trio.sleep(5)
        return {"known"}

    monkeypatch.setattr(Lookupds, "configured", True)
    monkeypatch.setattr(Lookupds, "channels_of", channels_of)
    await rig.create("t", "c")
    await rig.publish([b"x"])
    await rig.cut_power()
    await trio.sleep(6)
    assert await rig.counts("c") == await rig.counts("known") == {"ready": 1}


async def test_a_missing_database_refuses_to_start(rig):
    await rig.publish([b"x"])
    await rig.stop()
    del rig.disk.files[database.NAME]
    with pytest.raises(StartupError, match=r"state\.db is missing.*--repair"):
        await rig.start()
