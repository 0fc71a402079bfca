"""Taking over nsqd's data folder, and going back."""

import itertools
import shutil
import subprocess
import sys

import pytest

from trio_nsqd.disk.folder import SUBFOLDER
from trio_nsqd.offline import nsqd_format
from trio_nsqd.offline.nsqd_import import ORIGINALS

from . import wire
from .folders import files, unpack
from .process import ANY_PORT, eventually, nsq_program, run

ORDERS = [b"order-%03d-" % number + b"x" * (number % 40) for number in range(120)]
WAITING = [b"waiting-1", b"waiting-2"]


@pytest.fixture
def sample(tmp_path):
    return unpack("nsqd-data.tar.gz", tmp_path / "data")


def depths(daemon):
    topics = daemon.ok("GET /stats?format=json")["topics"]
    queues = [(topic["topic_name"], topic) for topic in topics]
    queues += [(channel["channel_name"], channel) for topic in topics for channel in topic["channels"]]
    return {name: (queue["depth"], queue["paused"]) for name, queue in queues}


SAMPLE = {
    "no.channels": (1, False),
    "orders": (2, True),
    "audit": (120, True),
    "billing": (75, False),
    "idle": (0, False),
}


def test_everything_is_imported_and_the_originals_set_aside(sample, spawn):
    originals = files(sample)
    stamps = [message[0] for message in nsqd_format.read_queue(sample, "orders:audit", range(4))]
    spawn().kill()
    assert files(sample) == {} and files(sample / ORIGINALS) == originals
    daemon = spawn("--retain=1h")
    assert depths(daemon) == SAMPLE
    daemon.ok("POST /topic/unpause?topic=orders")
    daemon.ok("POST /channel/unpause?topic=orders&channel=audit")
    audit, billing = daemon.drain("orders", "audit"), daemon.drain("orders", "billing")
    assert wire.bodies(audit) == ORDERS + WAITING and [message.timestamp for message in audit[:120]] == stamps
    assert [message.body for message in billing if message.attempts == 1] == ORDERS[46:] + WAITING
    assert [message.body for message in billing if message.attempts == 2] == [ORDERS[45]]
    assert wire.bodies(daemon.drain("no.channels")) == [b"\0\xff\n"]
    daemon.ok("POST /channel/seek?topic=orders&channel=idle&to=earliest")
    assert wire.bodies(daemon.drain("orders", "idle")) == WAITING


def test_a_seek_by_time_stays_within_the_channels_own_queue(tmp_path, spawn):
    (tmp_path / "data").mkdir()
    for name, seconds in {"a": range(50, 60), "b": range(100), "c": range(100), "d": [*range(99, 0, -1)]}.items():
        writer = nsqd_format.QueueWriter(tmp_path / "data", f"t:{name}")
        writer.write((second * 10**9, 0, b"0" * 16, b"x") for second in seconds)
    daemon = spawn()
    seek = "POST /channel/seek?topic=t&to=1970-01-01T00:00:40Z&skip=true"
    skipped = [daemon.ok(f"{seek}&channel={channel}")["skipped"] for channel in "abcd"]
    assert skipped == [0, 40, 40, 0]


def test_what_a_crashed_nsqd_left_is_imported(sample, spawn):
    (sample / "nsqd.dat").unlink()
    (sample / "no.channels.diskqueue.meta.dat").unlink()
    (sample / "orders:audit.diskqueue.meta.dat").write_text("3\n0,0\n0,120\n")
    with open(sample / "orders:audit.diskqueue.000003.dat", "ab") as file:
        file.write(b"\0\0\0\x40 half a record")
    daemon = spawn()
    assert wire.bodies(daemon.drain("orders", "audit")) == ORDERS + WAITING
    assert daemon.topic("no.channels")["depth"] == 1
    assert "are no whole message" in daemon.log


# Starts and stops the daemon, unless it is killed at its Nth call that changes the disk.
DYING = """
import itertools, os, sys, trio
from trio_nsqd import Options, open_daemon
from trio_nsqd.state.database import Database

def run(folder, fuse):
    calls = itertools.count()
    def fused(real):
        return lambda *arguments: os._exit(9) if next(calls) == fuse else real(*arguments)
    for owner, name in [(os, "pwritev"), (os, "rename"), (os, "fsync"), (Database, "write")]:
        setattr(owner, name, fused(getattr(owner, name)))
    async def main():
        async with open_daemon(Options(data_path=folder, tcp_address="", http_address="")) as daemon:
            return {queue: depth(daemon._node.broker) for queue, depth in QUEUES.items()}
    return trio.run(main)

QUEUES = {
    "billing": lambda broker: broker.topics["orders"].channels["billing"].unfinished_count,
    "audit": lambda broker: broker.topics["orders"].channels["audit"].unfinished_count,
    "orders": lambda broker: broker.topics["orders"].depth,
}
for fuse, folder in enumerate(sys.argv[1:]):
    if not (pid := os.fork()):
        run(folder, fuse)
        os._exit(0)
    killed = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9
    print(killed, run(folder, -1), flush=True)
"""


def test_a_kill_at_any_point_of_an_import_loses_and_doubles_nothing(sample, tmp_path):
    folders = [shutil.copytree(sample, tmp_path / str(number)) for number in range(45)]
    lines = subprocess.run([sys.executable, "-c", DYING, *folders], capture_output=True, text=True, check=True).stdout
    counts = "{'billing': 75, 'audit': 120, 'orders': 2}"
    assert [line for line, _ in itertools.groupby(lines.splitlines())] == [f"True {counts}", f"False {counts}"]
    for folder in folders:
        assert files(folder / ORIGINALS) == files(sample) and len(list((folder / SUBFOLDER).glob("*.log"))) == 2


def test_a_start_that_fails_leaves_nsqds_files_in_place(sample):
    before = files(sample)
    assert run(*ANY_PORT, f"--data-path={sample}", "--tls-cert=/mistyped")[0] == 1
    assert files(sample) == before


def test_new_queues_beside_a_finished_import_are_refused(sample, spawn):
    spawn().stop()
    (sample / "nsqd.dat").write_text('{"topics": []}')
    spawn().stop()
    shutil.copy(sample / ORIGINALS / "orders.diskqueue.000003.dat", sample)
    status, _, error = run(*ANY_PORT, f"--data-path={sample}")
    assert status == 1 and SUBFOLDER in error and "orders.diskqueue.000003.dat" in error


def test_export_says_what_nsqd_cannot_keep(sample, spawn, tmp_path):
    daemon = spawn()
    daemon.ok("POST /pub?topic=orders&defer=3600000", b"later")
    assert run("export", f"--data-path={sample}", tmp_path / "out")[0] == 1  # it is in use
    daemon.kill()
    status, output, _ = run("export", f"--data-path={sample}", tmp_path / "out")
    assert (
        status == 0
        and b"exported 199 messages" in output
        and b"1 deferred messages will be delivered at once" in output
    )
    assert run("export", f"--data-path={sample}", tmp_path / "out")[0] == 1  # it is not empty
    assert depths(spawn(data=tmp_path / "out")) == SAMPLE | {"orders": (3, True)}


def test_nsqd_to_us_to_nsqd_loses_and_repeats_nothing(spawn, tmp_path):
    nsqd = {"command": [nsq_program("nsqd"), "--broadcast-address=127.0.0.1", "--max-bytes-per-file=20000"]}
    (tmp_path / "data").mkdir()
    bodies, finished = wire.numbered(3000, 50), []
    for turn, options in enumerate([nsqd, {}]):
        daemon = spawn(**options)
        daemon.create("t", "c", "untouched")
        daemon.publish(bodies[1500 * turn :][:1500])
        eventually(lambda: not daemon.topic()["depth"])  # noqa: B023
        consumer = daemon.consumer(ready=400)
        taken = [consumer.ask() for _ in range(400)]
        assert consumer.ask(b"RDY 0\n" + wire.fin(taken[:300]) + b"CLS\n") == "CLOSE_WAIT"
        finished += taken[:300]
        assert daemon.stop() == 0
    assert run("export", f"--data-path={daemon.data}", tmp_path / "back")[0] == 0
    daemon = spawn(data=tmp_path / "back", **nsqd)
    rest = daemon.drain()
    assert (
        sorted(wire.bodies(finished + rest)) == sorted(wire.bodies(daemon.drain(channel="untouched"))) == sorted(bodies)
    )
    assert sum(message.attempts - 1 for message in rest) >= 100


def test_format_1_still_opens(tmp_path, spawn):
    """The folder was left by `kill -9`. Never rewrite it: add another beside it for a new format."""
    daemon = spawn(data=unpack("format-1.tar.gz", tmp_path / "data"))
    assert daemon.ok("GET /topic/config?topic=t")["max_bytes"] == 1 << 20
    assert daemon.channel()["dead_count"] == 1 and daemon.channel("paused")["paused"]
    expected = [(b"deferred", 1), (b"in flight", 1), (b"ready", 1), (b"requeued", 2), (b"uncheckpointed", 1)]
    assert sorted((message.body, message.attempts) for message in daemon.drain()) == expected
    daemon.ok("POST /channel/dead/requeue?topic=t&channel=c")
    assert wire.bodies(daemon.drain()) == [b"dead"]
    assert wire.bodies(daemon.drain("straggler")) == [b"straggler"]
    assert wire.bodies(daemon.drain("no.channels")) == [b"\0\xff\n"]
