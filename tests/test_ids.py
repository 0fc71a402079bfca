"""IDs rise within a data folder, and two folders share none."""

import shutil

from . import wire
from .process import run
from .rig import Rig


async def some_ids(rig):
    await rig.publish(wire.numbered(3))
    return [message.id for message in await rig.drain()]


async def test_ids_rise_through_stops_and_crashes(rig):
    ids = await some_ids(rig)
    for interrupt in (rig.restart, rig.kill, rig.cut_power) * 3:
        await interrupt()
        ids += (await some_ids(rig))[-3:]
    assert ids == sorted(set(ids)) and len({id[:3] for id in ids}) == 1


async def test_two_new_nodes_with_one_node_id_share_no_ids(rig):
    twin = await Rig(rig.nursery).start()
    assert not {*await some_ids(rig)} & {*await some_ids(twin)}


async def test_a_restored_backup_parts_from_its_original(rig):
    await some_ids(rig)
    await rig.stop()
    restored = await Rig(rig.nursery, rig.disk.after_kill()).start()
    await rig.start()
    assert not {*await some_ids(rig)} & {*await some_ids(restored)}


def test_a_database_older_than_the_logs_is_refused_reported_and_mended(spawn, tmp_path):
    daemon = spawn()
    database, folder = daemon.data / "trio-nsqd.data/state.db", f"--data-path={daemon.data}"
    daemon.create("t", "c")
    daemon.publish([b"first"])
    daemon.stop()
    shutil.copy(database, tmp_path / "backup")
    daemon.start().publish(wire.numbered(5))
    daemon.stop()
    shutil.copy(tmp_path / "backup", database)

    assert daemon.launch().process.wait(30) == 1 and "older than the logs" in daemon.log
    status, output, _ = run("check", folder)
    assert status == 1 and b"older than the logs" in output
    assert run("check", "--repair", folder)[0] == run("check", folder)[0] == 0
    daemon.start().publish(wire.numbered(5, start=5))
    daemon.ok("POST /topic/unpause?topic=t")
    messages = daemon.drain()
    assert wire.bodies(messages) == [b"first", *wire.numbered(10)]
    assert [message.id for message in messages] == sorted({message.id for message in messages})
