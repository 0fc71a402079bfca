"""A cancellation at any checkpoint of start or stop ends the daemon, and loses nothing."""

import itertools
import json
import shutil
import threading
import time
from functools import partial

import pytest
import trio
import trio.testing

from trio_nsqd.daemon import Options, open_daemon, open_node

from . import wire
from .memory import MemorySelector
from .process import request
from .rig import open_rig
from .test_nsqd_data import ORDERS, WAITING, unpack


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, scope, steps):
        self._scope, self._left = scope, steps

    def before_task_step(self, task):
        if not self._left:
            self._scope.cancel()
        self._left -= 1


def virtual():
    return trio.testing.MockClock(autojump_threshold=0)


def was_cancelled(open_it, step, clock=None):
    """Enter and leave `open_it()`. A shielded hang can be seen only from another thread."""
    outcome = []

    async def main():
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(CancelAtStep(scope, step))
            async with open_it():
                await trio.lowlevel.checkpoint()
        outcome.append(scope.cancel_called)

    thread = threading.Thread(target=partial(trio.run, main, clock=clock), daemon=True)
    thread.start()
    thread.join(20)
    assert outcome, f"it hung or failed when cancelled at step {step}"
    return outcome[0]


async def crashed_disk():
    async with open_rig() as rig:
        await rig.start()
        await rig.consumer(ready=1)
        await rig.publish([b"in flight", b"ready"])
        await rig.publish([b"deferred"], defer=600_000)
        await trio.sleep(1)
        await rig.publish([b"after the checkpoint"])
        return rig.disk.after_power_cut()


async def contents(disk):
    async with open_rig(disk) as rig:
        rig.wall_offset += 3600
        await rig.start()
        return sorted(wire.bodies(await rig.drain()))


def test_during_a_recovery():
    crashed = trio.run(crashed_disk, clock=virtual())
    for step in itertools.count():
        disk = crashed.after_kill()
        cancelled = was_cancelled(partial(open_node, Options(), disk, time.time_ns, MemorySelector()), step, virtual())
        assert trio.run(contents, disk, clock=virtual()) == [
            b"after the checkpoint",
            b"deferred",
            b"in flight",
            b"ready",
        ]
        if not cancelled:
            break
    assert step > 10


@pytest.mark.parametrize("importing", [False, True], ids=["a new folder", "nsqd's folder"])
def test_with_real_files_and_listeners(tmp_path, importing):
    folder = tmp_path / "data"
    options = Options(data_path=folder, tcp_address="127.0.0.1:0", http_address="127.0.0.1:0")

    async def depths():
        async with open_daemon(options) as daemon:
            stats = await trio.to_thread.run_sync(request, daemon.http_address, "GET /stats?format=json&topic=orders")
        (topic,) = json.loads(stats[1])["topics"]
        return topic["depth"], topic["channels"][0]["depth"]

    for step in itertools.count(step=7 if importing else 1):  # an import has hundreds, most of them alike
        if importing:
            unpack("nsqd-data.tar.gz", folder)
        cancelled = was_cancelled(partial(open_daemon, options), step)
        if importing:
            assert trio.run(depths) == (len(WAITING), len(ORDERS))
        shutil.rmtree(folder)
        if not cancelled:
            break
    assert step > 10
