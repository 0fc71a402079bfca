"""The journal, and the way from it to the segments, on a disk that is damaged, failing or full."""

import errno
import re

import pytest
import trio

from trio_nsqd.log import journal, spiller

from . import wire

SIZE = 1000
GROUPS = [wire.numbered(10, SIZE, start) for start in range(0, 60, 10)]


async def losses(rig):
    found = re.findall(r'cause="(\w+)"} (\d+)', (await rig.ok("GET /metrics")).decode())
    return {cause: int(count) for cause, count in found if int(count)}


# These search from the end, since the last digit of an ID and a shorter number can look the same.


def flip(disk, name, number):
    disk.files[name][disk.files[name].rindex(b"%d.x" % number)] ^= 1


def blank(disk, name, number):
    at = disk.files[name].rindex(b"%d.x" % number)
    disk.files[name][at : at + 100] = bytes(100)


def cut(disk, name, number):
    del disk.files[name][disk.files[name].rindex(b"%d.x" % number) :]


def blank_all(disk, name, _):
    disk.files[name][:] = bytes(len(disk.files[name]))


def remove(disk, name, _):
    del disk.files[name]


async def killed_with_two_journal_files(rig, ack, known):
    """Each has three of GROUPS, and no segment has any."""
    await rig.start(ack=ack, max_bytes_per_file=30_000)
    await rig.create("t", "c")

    def before(call, name):
        if name.endswith(".log") or (call == "checkpoint" and not known):
            raise OSError(errno.EIO, "planted fault")

    await trio.sleep(1)
    rig.disk.before = before
    for group in GROUPS:
        await rig.publish(group)
    await trio.sleep(0.45)
    return rig.disk.after_kill()


@pytest.mark.parametrize("ack", ["sync", "write"])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("harm", "number", "lost"),
    [(flip, 15, [1]), (blank, 15, [1]), (cut, 15, [1, 2]), (blank_all, 5, [0, 1, 2]), (remove, 5, [0, 1, 2])],
)
async def test_a_loss_within_the_journal_is_loud_and_counted_once(idle_rig, caplog, ack, known, harm, number, lost):
    rig, image = idle_rig, await killed_with_two_journal_files(idle_rig, ack, known)
    harm(image, image.journals()[0], number)
    await rig.restart(image)
    await rig.publish([b"new"])
    intact = [body for index, group in enumerate(GROUPS) if index not in lost for body in group]
    assert wire.bodies(await rig.drain()) == [*intact, b"new"]
    assert await losses(rig) == {"damaged": 10 * len(lost)} and await rig.counts() == {}
    assert f"channel t:c lost {10 * len(lost)} messages" in caplog.text
    await trio.sleep(70)
    kept = [data for name, data in rig.disk.files.items() if name.endswith(".damaged")]
    assert [b"11.x" in data for data in kept] == [True] * (harm in (flip, blank, cut)) and rig.disk.journals() == []


@pytest.mark.parametrize("spilled", [False, True])
@pytest.mark.parametrize(("harm", "lost"), [(flip, 10), (blank, 10), (cut, 10), (blank_all, 30), (remove, 30)])
async def test_a_loss_at_the_end_that_a_checkpoint_knew_of(idle_rig, caplog, harm, lost, spilled):
    rig, image = idle_rig, await killed_with_two_journal_files(idle_rig, "sync", True)
    harm(image, name := image.journals()[1], 55)
    await rig.restart(image)
    said = "the journal file 1-*.journal is missing" if harm is remove else f"{name} is damaged"
    assert said in caplog.text
    await rig.publish([b"new"])
    if spilled:
        await rig.restart()
    assert wire.bodies(await rig.drain()) == [*wire.numbered(60 - lost, SIZE), b"new"]
    assert await losses(rig) == {"damaged": lost} and await rig.counts() == {}


async def test_no_part_of_a_broken_commit_is_recovered(rig):
    await rig.publish([b"whole"])
    await trio.sleep(1)
    large = wire.numbered(300, SIZE)  # many batches
    assert await (await rig.connect()).say(wire.mpub("t", large)) == ["OK"]
    image = rig.disk.after_kill()
    flip(image, image.journals()[0], 299)
    await rig.restart(image)
    assert wire.bodies(await rig.drain()) == [b"whole"] and await losses(rig) == {"torn": 300}


@pytest.mark.parametrize("how", ["restart", "kill", "cut_power"])
@pytest.mark.parametrize(("ack", "call"), [("sync", "write"), ("sync", "sync"), ("write", "write")])
async def test_a_failed_commit_stays_failed_though_nothing_follows_it(idle_rig, ack, call, how):
    rig = await idle_rig.start(ack=ack, sync_every=1)
    await rig.publish([b"before"])
    await trio.sleep(1)
    rig.disk.fail(call)
    (error,) = await (await rig.connect()).say(wire.pub("t", b"refused") + wire.pub("u", b"refused"))
    assert error.code == "E_PUB_FAILED"
    rig.disk.fail()
    await getattr(rig, how)()
    assert wire.bodies(await rig.drain()) == [b"before"] and await rig.drain("u") == []


async def test_after_a_failed_background_sync_memory_is_what_is_stored(idle_rig):
    rig = await idle_rig.start(ack="write", sync_every=1)
    await rig.publish([b"first"])
    await trio.sleep(1)
    (failed,) = rig.disk.journals()
    rig.disk.fail("sync")
    await rig.publish([b"second"])
    await trio.sleep(0.1)
    assert (await rig.http("GET /ping")).status == 500
    touched = set()
    rig.disk.before = lambda call, name: call == "remove" or touched.add(name)
    await rig.publish([b"third"])
    await trio.sleep(1.5)
    assert failed not in touched
    await rig.cut_power()
    assert wire.bodies(await rig.drain()) == [b"first", b"second", b"third"]


@pytest.mark.parametrize("how", ["kill", "cut_power"])
async def test_a_topic_that_only_the_journal_knows_takes_the_name_of_a_deleted_one(rig, how):
    await rig.create("t", "old")
    await rig.publish([b"old"])
    await rig.restart()
    rig.disk.fail("checkpoint")
    await rig.http("POST /topic/delete?topic=t")
    await rig.publish([b"new"])
    for _ in range(2):
        await getattr(rig, how)()
        assert (await rig.topic())["channels"] == [] and rig.disk.logs() == []
    assert wire.bodies(await rig.drain()) == [b"new"]


def break_files(disk, pattern, calls=("write",), code=errno.EIO):
    def before(call, name):
        if call in calls and re.match(pattern, name):
            raise OSError(code, "planted fault")

    disk.before = before


@pytest.fixture
def small_journal(monkeypatch):
    monkeypatch.setattr(journal, "FILE_SIZE", 50_000)
    monkeypatch.setattr(spiller, "MOST_WEIGHT", 200_000)
    monkeypatch.setattr(spiller, "_MOST_STUCK", spiller._MOST_STUCK * 200_000 // (32 << 20))


@pytest.mark.parametrize(
    ("ack", "call", "killed"),
    [("sync", "write", True), ("write", "write", False), ("sync", "sync", False), ("write", "create", True)],
)
async def test_one_topics_bad_segment_does_not_stop_the_others(small_journal, idle_rig, ack, call, killed):
    rig = await idle_rig.start(ack=ack)
    for topic in ("bad", "good"):
        await rig.create(topic, "c")
    break_files(rig.disk, r"1-.*\.log", [call])
    accepted, bodies = [], wire.numbered(200, 20_000)
    for index, body in enumerate(bodies):  # twenty times what the journal may hold
        await rig.publish([body], "good")
        if (reply := await rig.http("POST /pub?topic=bad", body)).status == 200:
            accepted.append(body)
        if killed and index == 100:
            break_files(
                image := rig.disk.after_power_cut() if ack == "sync" else rig.disk.after_kill(), r"1-.*\.log", [call]
            )
            await rig.restart(image)
    assert (reply.status, reply.json["message"]) == (503, "DISK_FAILED") and len(accepted) < 30
    (error,) = await (await rig.connect()).say(wire.pub("bad", b"x"))
    assert error.code == "E_PUB_FAILED" and "DISK_FAILED" in error
    await trio.sleep(5)
    rig.disk.calls = []
    await trio.sleep(5)
    assert "checkpoint" not in rig.disk.calls

    rig.disk.fail()
    await trio.sleep(2)
    assert await rig.ok("GET /ping") == b"OK" and len(rig.disk.journals()) <= 1  # which is open, and small
    await rig.publish([b"again"], "bad")
    await rig.kill()
    assert wire.bodies(await rig.drain("bad")) == [*accepted, b"again"]
    assert wire.bodies(await rig.drain("good")) == bodies


async def test_a_stop_that_cannot_spill_leaves_the_journal(rig):
    await rig.publish(GROUPS[0])
    break_files(rig.disk, r".*\.log")
    await rig.stop()
    assert rig.disk.journals() and not rig.disk.logs()
    await rig.cut_power()
    assert wire.bodies(await rig.drain()) == GROUPS[0]


async def test_deleting_a_topic_that_cannot_be_spilled_frees_the_journal(rig):
    break_files(rig.disk, r".*\.log")
    await rig.publish(wire.numbered(100, SIZE))
    await trio.sleep(10)
    assert rig.disk.journals()
    await rig.ok("POST /topic/delete?topic=t")
    await trio.sleep(3)
    assert rig.disk.journals() == rig.disk.logs() == []


async def test_while_checkpoints_fail_the_journal_fills_and_then_refuses(small_journal, idle_rig):
    rig = await idle_rig.start()
    await rig.create("t", "c")
    rig.disk.fail("checkpoint")
    accepted = 0
    while (reply := await rig.http("POST /pub?topic=t", bytes(20_000))).status == 200:
        accepted += 1
    assert (reply.status, accepted) == (500, 10) and "checkpoint" in reply.json["detail"]
    rig.disk.fail()
    await trio.sleep(1)
    await rig.publish([b"x"])
    await rig.cut_power()
    assert len(await rig.drain()) == accepted + 1


@pytest.mark.parametrize("killed", [False, True])
async def test_a_disk_that_fills_between_the_journal_and_the_spill(rig, killed):
    await rig.create("t", "c")
    await rig.publish(bodies := wire.numbered(500, SIZE))
    rig.disk.capacity -= rig.disk.free()
    break_files(rig.disk, r".*\.log", code=errno.ENOSPC)
    await trio.sleep(10)
    if killed:
        break_files(image := rig.disk.after_power_cut(), r".*\.log", code=errno.ENOSPC)
        await rig.restart(image)
    assert (await rig.http("POST /pub?topic=t", b"x")).json["message"] == "DISK_FULL"
    assert wire.bodies(await rig.drain()) == bodies
    await trio.sleep(2)
    assert rig.disk.journals() == rig.disk.logs() == [] and await losses(rig) == {}


@pytest.mark.parametrize("ack", ["sync", "write"])
@pytest.mark.parametrize("count", [1, 10_000])
async def test_an_idle_node_gives_the_journal_back_and_then_writes_nothing(idle_rig, ack, count):
    rig = await idle_rig.start(ack=ack)
    for start in range(0, count, 2000):
        await rig.publish(wire.numbered(min(count, 2000), SIZE, start))
    await trio.sleep(63 if count == 1 else 5)
    assert rig.disk.journals() == []
    rig.disk.calls = []
    await trio.sleep(600)
    assert rig.disk.calls == []
    await rig.cut_power()
    assert (await rig.topic())["depth"] == count


async def test_the_journal_is_as_small_as_the_traffic(rig):
    assert rig.disk.journals() == []
    for _ in range(20):
        await rig.publish([b"x" * 100])
    assert sum(len(rig.disk.files[name]) for name in rig.disk.journals()) < 10_000


async def test_a_tiny_disk_passes_many_times_its_size(idle_rig):
    idle_rig.disk.capacity = 2 << 20
    rig = await idle_rig.start(min_free_disk="256KB")
    consumer = await rig.consumer()
    for _ in range(200):
        await rig.publish(wire.numbered(50, SIZE))
        assert len(await consumer.finish_all()) == 50 and rig.disk.free() > 1 << 20
