"""Every release opens the folders of those before it. Never rewrite a sample: add another beside it.

`format-1` and `format-2` were left by `kill -9`, and `format-1-stopped` by a clean stop. All were made on 2 January
2027. In the two later ones, delays are of a century, and topic `retained` keeps messages for half that.
"""

import subprocess
import sys

import pytest
import trio

from trio_nsqd.disk.folder import SUBFOLDER

from . import wire
from .folders import files, read_in, unpack
from .process import run

DAY, CENTURY = 86400, 876_000 * 3600
SAMPLES = ["format-1", "format-1-stopped", "format-2"]


async def delivered(rig, topic="t", channel="c"):
    return sorted((message.body, message.attempts) for message in await rig.drain(topic, channel))


async def replayed(rig, topic):
    await rig.ok(f"POST /channel/seek?topic={topic}&channel=c&to=earliest")
    return sorted(wire.bodies(await rig.drain(topic)))


async def assert_whole(rig, sample):
    assert (await rig.ok("GET /topic/config?topic=t"))["max_bytes"] == 1 << 20
    assert (await rig.channel("paused"))["paused"]
    assert wire.bodies(await rig.drain("no.channels")) == [b"\0\xff\n"]
    ready, delayed = [(b"in flight", 1), (b"ready", 1)], [(b"deferred", 1), (b"requeued", 2)]
    if sample == "format-1-stopped":
        ready[0] = (b"in flight", 2)  # that release counted a delivery which its own stop cut short
    else:
        ready.append((b"uncheckpointed", 1))
    if sample == "format-1":
        assert await delivered(rig) == sorted(ready + delayed)
        assert wire.bodies(await rig.drain("straggler")) == [b"straggler"]
    else:
        assert await delivered(rig) == ready and await rig.counts() == {"deferred": 2, "dead": 1}
        assert (await rig.ok("GET /channel/config?topic=t&channel=c"))["max_attempts"] == 2
        assert await replayed(rig, "retained") == [b"finished", b"was deferred"]
        await rig.restart(downtime=CENTURY)
        assert await delivered(rig) == delayed and await delivered(rig, "retained") == [(b"kept", 1)]
        await trio.sleep(1)
        assert await replayed(rig, "retained") == [b"kept"]
    if sample == "format-2":
        assert await delivered(rig, "journal.only") == [(b"new", 1)]
    await rig.ok("POST /channel/dead/requeue?topic=t&channel=c")
    assert await delivered(rig) == [(b"dead", 1)]
    assert not any(topic["dropped"] or topic["channels"][0]["dropped"] for topic in (await rig.topics()).values())


async def open_and_assert_whole(rig, disk, sample, offset):
    rig.disk, rig.wall_offset = disk, offset + 2 * DAY
    await assert_whole(await rig.start(), sample)
    await rig.stop()


@pytest.mark.parametrize("sample", SAMPLES)
async def test_a_sample_opens_whole_even_if_the_power_fails_at_any_point_of_that(idle_rig, tmp_path, sample):
    rig, offset, images = idle_rig, idle_rig.wall_offset, []
    rig.disk = disk = read_in(unpack(f"{sample}.tar.gz", tmp_path) / SUBFOLDER)
    disk.files["ballast"].clear()
    disk.before = lambda call, name: call == "read" or images.append(disk.after_power_cut())
    rig.wall_offset += 2 * DAY
    await rig.start()
    await trio.sleep(3)
    await rig.stop()
    assert len(images) > 10
    for image in [*images, disk.after_kill()]:
        await open_and_assert_whole(rig, image, sample, offset)


# Starts and stops the daemon in each folder, and dies at the Nth call that changes the disk in the Nth.
DYING = """
import itertools, os, sys, trio
from trio_nsqd import Options, open_daemon
from trio_nsqd.state.database import Database

async def main(folder):
    async with open_daemon(Options(data_path=folder, tcp_address="", http_address="")):
        pass

for fuse, folder in enumerate(sys.argv[1:]):
    if not (pid := os.fork()):
        calls = itertools.count()
        def fused(real):
            return lambda *arguments: os._exit(9) if next(calls) == fuse else real(*arguments)
        for name in ("pwritev", "rename", "unlink", "fsync", "fdatasync"):
            setattr(os, name, fused(getattr(os, name)))
        Database.prepare, Database.write = fused(Database.prepare), fused(Database.write)
        trio.run(main, folder)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@pytest.fixture(params=SAMPLES[:2])
def killed_while_upgrading(request, tmp_path):
    folders = [unpack(f"{request.param}.tar.gz", tmp_path / str(number)) for number in range(18)]
    statuses = subprocess.run([sys.executable, "-c", DYING, *folders], capture_output=True, check=True).stdout.split()
    assert statuses.count(b"9") > 8 and statuses[-1] == b"0"
    return request.param, folders


async def test_a_kill_at_any_point_of_an_upgrade_loses_nothing(idle_rig, killed_while_upgrading):
    (sample, folders), offset = killed_while_upgrading, idle_rig.wall_offset
    for folder in folders:
        await open_and_assert_whole(idle_rig, read_in(folder / SUBFOLDER), sample, offset)


@pytest.mark.parametrize(("sample", "count"), [("format-1", 14), ("format-1-stopped", 13), ("format-2", 15)])
def test_check_and_export_leave_a_sample_as_it_is(tmp_path, sample, count):
    """So the release that wrote it can still open it."""
    folder = unpack(f"{sample}.tar.gz", tmp_path / "data")
    before = files(folder / SUBFOLDER)
    status, output, _ = run("check", f"--data-path={folder}")
    assert status == 0 and output.endswith(b"; 0 problems\n")
    status, output, _ = run("export", f"--data-path={folder}", tmp_path / "out")
    assert status == 0 and b"exported %d messages" % count in output
    after = files(folder / SUBFOLDER)
    assert all(after.get(name) == before.get(name) for name in {*before, *after} - {"state.db-journal"})
