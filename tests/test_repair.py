"""`check` and `--repair` on what a crash left, journal and all. The rig makes each folder, and opens it afterwards."""

import contextlib
import sqlite3

import pytest
import trio

from trio_nsqd.disk.folder import SUBFOLDER, open_folder
from trio_nsqd.offline.check import Check
from trio_nsqd.offline.repair import repair

from . import wire
from .folders import read_in, write_out

SPILLED, JOURNALLED = wire.numbered(100, 1000), wire.numbered(20, 1000, 100)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / SUBFOLDER).mkdir()
    return tmp_path / SUBFOLDER


def verified(folder, mend=False):
    with open_folder(folder.parent) as opened:
        check = Check(opened)
        check.verify(lambda size: None)
        if mend:
            assert check.needs_repair
            repair(check)
    return check


async def repair_and_start(rig, folder):
    verified(folder, mend=True)
    assert verified(folder).problems == []
    await rig.restart(read_in(folder))


async def resume(rig, topic="t"):
    await rig.create(topic, "c")
    await rig.ok(f"POST /topic/unpause?topic={topic}")
    return wire.bodies(await rig.drain(topic))


def spoil_row(folder, key):
    with contextlib.closing(sqlite3.connect(folder / "state.db")) as database, database:
        assert database.execute("UPDATE state SET data = 'junk' WHERE key = ?", [key]).rowcount == 1


@pytest.fixture
async def older_database(rig, folder):
    """It is from before all that `folder` holds: messages in a segment and in the journal, and a brand-new topic."""
    await rig.create("t", "c")
    older = rig.disk._database
    await rig.publish(SPILLED)
    await trio.sleep(4)
    await rig.publish(JOURNALLED[:10])
    await rig.publish([b"deferred"], defer=10)
    await trio.sleep(0.5)
    await rig.publish(JOURNALLED[10:])
    await rig.publish([b"new"], "new")
    assert len(rig.disk.logs()) == len(rig.disk.journals()) == 1
    write_out(rig.disk, folder)
    return older


async def test_a_killed_folder_is_sound_and_a_check_changes_nothing(older_database, rig, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    check = verified(folder)
    assert (check.messages, check.problems, check.notes) == (122, [], [])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("number", "problems", "notes"),
    [
        (b"105.x", ["is damaged from byte", "t:c has lost 10 unfinished"], 0),
        (b"115.x", [], 1),
        (None, ["missing", "lost 11"], 0),
    ],
)
async def test_check_reports_harm_to_the_journal(older_database, rig, folder, number, problems, notes):
    (path,) = folder.glob("*.journal")
    path.write_bytes(path.read_bytes().replace(number, b"?????")) if number else path.unlink()
    check = verified(folder)
    assert all(part in problem for part, problem in zip(problems, check.problems, strict=True))
    assert len(check.notes) == notes and not check.needs_repair


@pytest.mark.parametrize("harm", ["lost", "junk", "older", "node", "1", "1/c"])
async def test_a_repair_keeps_what_the_journal_holds(older_database, rig, folder, harm):
    if harm == "lost":
        (folder / "state.db").unlink()
    elif harm in ("junk", "older"):
        (folder / "state.db").write_bytes(older_database if harm == "older" else b"junk" * 5000)
    else:
        spoil_row(folder, harm)
    await repair_and_start(rig, folder)
    await rig.publish([b"later"])
    await rig.kill()
    await rig.restart()
    assert sorted(await resume(rig)) == sorted([*SPILLED, *JOURNALLED, b"deferred", b"later"])
    assert await resume(rig, "new") == [b"new"] and (await rig.channel())["dropped"] == {}


async def test_a_repair_trusts_the_journal_over_a_spill_that_was_interrupted(rig, folder):
    images = []
    rig.disk.before = lambda call, name: (
        call == "sync" and name.endswith(".log") and images.append(rig.disk.after_kill())
    )
    await rig.publish(bodies := wire.numbered(300, 1000))
    await trio.sleep(4)
    (image,) = images
    image.files[image.logs()[0]][100_000:104_096] = bytes(4096)  # a page that the power cut dropped
    write_out(image, folder)
    (folder / "state.db").unlink()
    await repair_and_start(rig, folder)
    assert await resume(rig) == bodies


async def with_spare_files(rig):
    """Messages of a deleted topic and of `t` are left in journal files that wait to be reused."""
    await rig.start(max_bytes_per_file=100_000)
    await rig.create("t", "c")
    await rig.publish([b"gone"], "gone")
    await rig.ok("POST /topic/delete?topic=gone")
    for start in (0, 100):
        await rig.publish(wire.numbered(100, 1000, start))
    await trio.sleep(1.8)
    await rig.create("other")
    assert any(b"gone" in rig.disk.files[name] for name in rig.disk.journals())


async def test_a_repair_brings_no_deleted_topic_back_from_a_spare_file(idle_rig, folder):
    await with_spare_files(rig := idle_rig)
    write_out(rig.disk, folder)
    spoil_row(folder, "1/c")
    await repair_and_start(rig, folder)
    assert [*await rig.topics()] == ["other", "t"] and await resume(rig) == wire.numbered(200, 1000)


async def test_an_old_spare_file_hides_nothing_in_the_segments(idle_rig, folder):
    await with_spare_files(rig := idle_rig)
    write_out(rig.disk, folder)
    for name in ("state.db", rig.disk.journals()[1]):
        (folder / name).unlink()
    await repair_and_start(rig, folder)
    assert await resume(rig) == wire.numbered(200, 1000)


async def test_of_two_topics_with_one_name_the_later_keeps_it(rig, folder):
    await rig.publish([b"old"])
    await rig.ok("POST /topic/delete?topic=t")
    await rig.publish([b"new"])
    write_out(rig.disk, folder)
    (folder / "state.db").unlink()
    await repair_and_start(rig, folder)
    assert await resume(rig) == [b"new"] and await resume(rig, "recovered-1") == [b"old"]
