"""Bad disks and exhausted resources, on a real process."""

import contextlib
import os
import sqlite3
import sys
import time
import zlib
from pathlib import Path

import pytest

from trio_nsqd.disk.folder import SUBFOLDER

from . import wire
from .process import ANY_PORT, COMMAND, Client, eventually, in_namespace, request, run

# The daemon, but with calls that misbehave while a file of their name exists in $SWITCHES.
FAULTY = """
import errno, os, pathlib, time

def switch(name):
    return pathlib.Path(os.environ["SWITCHES"], name)

def failing(name, real):
    def call(*arguments):
        if switch(name).exists():
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments)
    setattr(os, name, call)

failing("pwritev", os.pwritev)
failing("fdatasync", os.fdatasync)
real_time = time.time_ns
time.time_ns = lambda: real_time() + (int(switch("clock").read_text()) * 10**9 if switch("clock").exists() else 0)

from trio_nsqd.cli.main import main
main()
"""


@pytest.fixture
def faulty(spawn, tmp_path):
    return spawn(command=[sys.executable, "-c", FAULTY], env={"SWITCHES": str(tmp_path)})


@pytest.fixture
def small_disk(spawn, tmp_path):
    (tmp_path / "data").mkdir()
    return spawn(command=in_namespace("--mount", f"mount -t tmpfs -o size=96m none {tmp_path}/data") + COMMAND)


def seen_from_inside(daemon):
    return Path(f"/proc/{daemon.pid}/root{daemon.data}")


def fill(daemon):
    with open(seen_from_inside(daemon) / "other", "ab", buffering=0) as other, contextlib.suppress(OSError):
        while True:
            other.write(bytes(1 << 16))


def publishes(daemon):
    return request(daemon.http, "POST /pub?topic=t", b"x" * 500_000)[0] == 200


def test_a_full_disk_stops_publishes_until_consumers_drain(small_disk):
    daemon, accepted = small_disk, 0
    daemon.create("t", "c")
    for _ in range(2):  # the second time, the journal has given its space back
        while publishes(daemon):
            accepted += 1
        eventually(lambda: not any(seen_from_inside(daemon).glob("*/*.journal")))
        time.sleep(0.1)
    while publishes(daemon):
        accepted += 1
    assert 110 < accepted < 135  # about 96 - 32 MB
    assert request(daemon.http, "GET /ping")[0] == 500
    assert Client(daemon.tcp).ask(wire.pub("t", bytes(500_000))).code == "E_PUB_FAILED"
    assert len(daemon.drain()) == accepted
    eventually(lambda: publishes(daemon))
    assert daemon.ok("GET /ping") == b"OK"


def test_a_disk_that_another_program_filled(small_disk):
    daemon = small_disk
    daemon.create("t", "c")
    for _ in range(100):
        eventually(lambda: publishes(daemon))  # until it is spilled, the journal takes space too
    eventually(lambda: not any(seen_from_inside(daemon).glob("*/*.journal")))
    fill(daemon)
    assert not publishes(daemon)
    eventually(lambda: request(daemon.http, "GET /ping")[0] == 500)
    assert len(daemon.drain()) == 100
    eventually(lambda: publishes(daemon))


@pytest.mark.parametrize("relief", ["consumers", "space"])
def test_a_disk_that_fills_between_the_journal_and_the_spill(small_disk, relief):
    daemon, folder = small_disk, seen_from_inside(small_disk)
    daemon.create("t", "c")
    daemon.publish(bodies := wire.numbered(4, 1_000_000))
    fill(daemon)
    eventually(lambda: "cannot write topic t: No space left on device" in daemon.log)
    assert not publishes(daemon)
    if relief == "space":
        (folder / "other").unlink()
        eventually(lambda: not any(folder.glob("*/*.journal")))
    assert wire.bodies(daemon.drain()) == bodies
    eventually(lambda: not any(folder.glob("*/*.journal")))
    (folder / "other").unlink(missing_ok=True)
    eventually(lambda: publishes(daemon))


@pytest.mark.parametrize("call", ["pwritev", "fdatasync"])
def test_a_failed_write_or_sync_gets_no_ok(faulty, spawn, tmp_path, call):
    faulty.publish([b"before"])
    (failed,) = (faulty.data / SUBFOLDER).glob("*.journal")
    (tmp_path / call).touch()
    assert Client(faulty.tcp).ask(wire.pub("t", b"refused")).code == "E_PUB_FAILED"
    assert request(faulty.http, "GET /ping") == (500, b"NOK - cannot write the journal: Input/output error")
    (tmp_path / call).unlink()
    eventually(lambda: request(faulty.http, "GET /ping")[0] == 200)
    faulty.publish([b"after"])
    faulty.kill()
    assert [
        path == failed for path in (faulty.data / SUBFOLDER).glob("*.journal") if b"after" in path.read_bytes()
    ] == [False]
    assert wire.bodies(spawn().drain()) == [b"before", b"after"]


def test_steps_of_the_wall_clock(faulty, tmp_path):
    consumer, ids = faulty.consumer(), []
    for step in (86400, -86400):
        started = time.monotonic()
        faulty.ok("POST /pub?topic=t&defer=300", b"deferred")
        faulty.channel()  # by now its timer runs
        (tmp_path / "next").write_text(str(step))
        (tmp_path / "next").rename(tmp_path / "clock")
        faulty.publish([b"now"])
        messages = sorted([consumer.ask(), consumer.ask()], key=lambda message: message.body)
        assert wire.bodies(messages) == [b"deferred", b"now"] and time.monotonic() - started > 0.29
        assert messages[1].timestamp / 1e9 == pytest.approx(time.time() + step, abs=60)
        ids += [message.id for message in messages]
    assert len(set(ids)) == 4 and faulty.channel()["timeout_count"] == 0


def test_out_of_descriptors(spawn):
    daemon = spawn("--max-bytes-per-file=1000", command=["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *COMMAND])
    producer, consumer = Client(daemon.tcp), daemon.consumer()
    crowd = [Client(daemon.tcp) for _ in range(200)]
    eventually(lambda: "new connections have to wait" in daemon.log)
    cpu = daemon.cpu()
    time.sleep(1)
    assert daemon.cpu() - cpu < 0.1
    for number, body in enumerate(wire.numbered(40, 1000)):
        assert producer.ask(wire.pub("t", body) + wire.pub(f"new{number}", body)) == producer.ask() == "OK"
        assert consumer.ask().body == body
    for client in crowd[:-1]:
        client.socket.close()
    assert crowd[-1].ask(wire.pub("t", b"x")) == "OK"


def test_clients_that_stall_are_dropped_and_delay_nobody(spawn):
    daemon, hello = spawn(), b"  V2" + wire.identify(heartbeat_interval=1000)
    for _ in range(8):
        daemon.publish([bytes(1 << 20)] * 4, "big")
    silent, deaf = Client(daemon.tcp, hello), Client(daemon.tcp, hello + b"SUB big c\nRDY 100\n")
    trickler = Client(daemon.tcp, hello + b"PUB t\n\0\1\0\0")

    def all_dropped():
        for client, data in [(deaf, b"NOP\n"), (trickler, b"x")]:
            with contextlib.suppress(OSError):
                client.send(data)
        daemon.publish([b"others are served"])
        return daemon.log.count("dropped, having") == 3

    eventually(all_dropped)
    assert silent.ask() == "OK" and silent.frames() == []
    assert daemon.channel(topic="big")["depth"] == 32


def test_input_past_a_limit_gets_a_quick_refusal(spawn):
    daemon = spawn()
    false_size = b"MPUB t\n\0\0\0\1\0\0\0\x09" + wire.sized(bytes(1 << 20)) * 5
    for data, code in [
        (b"x" * 20_000, "E_INVALID"),
        (false_size, "E_BAD_BODY"),
        (b"IDENTIFY\n" + wire.sized(b"[" * 10**6), "E_BAD_BODY"),
    ]:
        assert Client(daemon.tcp).ask(data).code == code
    bomber = Client(daemon.tcp, b"  V2" + wire.identify(feature_negotiation=True, deflate=True))
    bomber.socket.recv(4096)
    bomber.send(zlib.compress(bytes(200 << 20), 1, -15))
    eventually(lambda: daemon.log.count("command line longer than") == 2)
    assert request(daemon.http, "GET /ping", headers={"X": "x" * 70_000})[0] == 431
    assert daemon.ok("GET /stats?format=json")["memory"]["resident_bytes"] < 100 << 20


@pytest.fixture
def stored(spawn):
    """The folder of a stopped daemon, with 500 messages in channel c, 10 to a block and 80 or 90 to a segment."""
    daemon = spawn("--max-bytes-per-file=13000")
    daemon.create("t", "c")
    for start in range(0, 500, 10):
        daemon.publish(wire.numbered(10, 90, start))
    assert daemon.stop() == 0
    return daemon.data / SUBFOLDER


def check(folder, *flags):
    status, output, _ = run("check", f"--data-path={folder.parent}", *flags)
    return status, output.decode()


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "state.db-journal"}


def test_only_damaged_records_are_lost(stored, spawn):
    assert check(stored) == (0, "500 intact messages, finished or not; 0 problems\n")
    first, second, third, fourth, *_, last = sorted(stored.glob("*.log"))
    first.write_bytes(bytes(200) + first.read_bytes()[200:].replace(b"55.xx", b"55.yx"))
    os.truncate(second, second.read_bytes().index(b"155.x"))
    third.unlink()
    os.truncate(last, last.read_bytes().index(b"495.x"))
    lost = {*range(10), *range(50, 60), *range(150, int(fourth.name.split("-")[1], 16)), *range(490, 500)}

    status, report = check(stored)
    assert status == 1 and f"t:c has lost {len(lost)} unfinished" in report
    daemon = spawn()
    assert wire.bodies(daemon.drain()) == [body for n, body in enumerate(wire.numbered(500, 90)) if n not in lost]
    assert daemon.channel()["dropped"] == {"damaged": len(lost)}
    assert "ERROR: channel t:c lost 10 messages" in daemon.log
    assert any(b"55.yx" in path.read_bytes() for path in stored.glob("*.damaged"))


def test_damage_to_a_record_that_no_checkpoint_knew(spawn):
    daemon = spawn()
    daemon.create("t", "c")
    folder = daemon.data / SUBFOLDER
    checkpoint = (folder / "state.db").read_bytes()
    daemon.publish([b"whole"])
    daemon.publish([b"harmed", b"with it"])
    daemon.kill()
    (folder / "state.db").write_bytes(checkpoint)  # as if the kill had come before the next
    (folder / "state.db-journal").unlink()
    next(folder.glob("checkpoint-*")).unlink()
    (log,) = folder.glob("*.journal")
    log.write_bytes(log.read_bytes().replace(b"harmed", b"HARMED"))

    daemon = spawn()
    assert wire.bodies(daemon.drain()) == [b"whole"] and daemon.topic()["dropped"] == {"torn": 2}
    assert "ERROR: topic t: 2 of its last messages cannot be read" in daemon.log
    assert [b"HARMED" in path.read_bytes() for path in folder.glob("*.damaged")] == [True]


@pytest.mark.parametrize(
    ("harm", "cause", "channel_survives"),
    [
        (Path.unlink, "is missing", False),
        (lambda path: path.write_bytes(b""), "is damaged", False),
        (lambda path: path.write_bytes(b"junk" * 5000), "is damaged (file is not a database)", False),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"name":"t"', b'"name":"u"')), "checksum", True),
    ],
)
def test_an_unusable_database_is_refused_and_repaired(stored, spawn, harm, cause, channel_survives):
    harm(stored / "state.db")
    before = snapshot(stored)
    status, _, error = run(*ANY_PORT, f"--data-path={stored.parent}")
    assert status == 1 and cause in error and "check --repair" in error
    assert check(stored)[0] == 1 and snapshot(stored) == before

    assert check(stored, "--repair")[0] == 0 and check(stored)[0] == 0
    daemon = spawn()
    topic = daemon.topic()
    assert (topic["paused"], topic["depth"], len(topic["channels"])) == (True, 500, channel_survives)
    daemon.create("t", "c", "d")
    daemon.ok("POST /topic/unpause?topic=t")
    daemon.publish([b"new"])
    for channel in "cd":
        messages = daemon.drain(channel=channel)
        assert wire.bodies(messages) == [*wire.numbered(500, 90), b"new"]
        assert messages[-1].id > messages[-2].id


@pytest.mark.parametrize("lost", ["2", "2/c", "2/c/0"])
def test_repair_restarts_only_the_topics_that_lost_a_row(spawn, lost):
    daemon = spawn("--retain=1h")
    for topic in "tu":
        daemon.create(topic, "c")
        daemon.publish([b"finished", b"requeued", b"waiting"], topic)
        consumer = daemon.consumer(topic, ready=2)
        finished, requeued = consumer.ask(), consumer.ask()
        assert consumer.ask(b"RDY 0\n" + wire.fin([finished]) + wire.req([requeued], 10**6) + b"CLS\n") == "CLOSE_WAIT"
    assert daemon.stop() == 0
    with contextlib.closing(sqlite3.connect(daemon.data / SUBFOLDER / "state.db")) as database, database:
        assert database.execute("UPDATE state SET data = 'junk' WHERE key = ?", [lost]).rowcount == 1

    status, report = check(daemon.data / SUBFOLDER, "--repair")
    assert status == 0 and "where they were: t\n" in report and "finished or not: u\n" in report
    daemon = spawn()
    for topic, counts in {"t": (1, 1), "u": (3, 0)}.items():
        assert daemon.topic(topic)["paused"]
        daemon.create(topic, "c")
        daemon.ok(f"POST /topic/unpause?topic={topic}")
        channel = daemon.channel(topic=topic)
        assert (channel["depth"], channel["deferred_count"]) == counts


def test_after_a_kill_the_state_is_in_the_database_alone(spawn):
    daemon = spawn()
    daemon.create("t", "c", "d")
    daemon.publish([b"x"])
    daemon.kill()
    for path in (daemon.data / SUBFOLDER).glob("state.db?*"):
        path.unlink()
    assert spawn().channel("d")["depth"] == 1


def test_a_newer_format_is_refused_untouched(stored):
    with contextlib.closing(sqlite3.connect(stored / "state.db")) as database:
        database.execute("PRAGMA user_version = 3")
    before = snapshot(stored)
    for command in (ANY_PORT, ["check", "--repair"], ["export", stored.parent / "out"]):
        status, _, error = run(*command, f"--data-path={stored.parent}")
        assert status == 1 and "data format 3" in error and snapshot(stored) == before


def test_size_flags_lowered_over_a_backlog(stored, spawn):
    daemon = spawn("--max-msg-size=5", "--max-body-size=20", "--max-bytes-per-file=1", "--mem-queue-size=0")
    client = Client(daemon.tcp, b"  V2SUB t c\nRDY 500\n")
    assert client.ask() == "OK"
    assert [client.ask().body for _ in range(500)] == wire.numbered(500, 90)
