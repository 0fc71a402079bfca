"""No request or command destroys more than it was asked to, or ignores a part of what it was asked."""

import base64
import json
import os
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
import trio

from trio_nsqd.http.guard import Access
from trio_nsqd.http.routes import ROUTES

from . import wire
from .process import eventually, run

C = "topic=t&channel=c"


def now(rig):
    return datetime.fromtimestamp(rig.wall_ns() / 1e9, UTC).isoformat()


async def seek(rig, query):
    """Replayed and skipped, after a dry run that must say the same and change nothing."""
    before = await rig.counts(), (await rig.channel())["dropped"]
    foretold = await rig.ok(f"POST /channel/seek?{C}&{query}&dry_run=true")
    assert (await rig.counts(), (await rig.channel())["dropped"]) == before
    assert await rig.ok(f"POST /channel/seek?{C}&{query}") == foretold
    return foretold["replayed"], foretold["skipped"]


@pytest.fixture
async def mixed(idle_rig):
    """Old messages in every state, then a moment, then a new one that is finished and one that is ready."""
    rig = await idle_rig.start(retain="1h", max_attempts=1)
    consumer = await rig.consumer()
    await rig.publish([b"finished", b"requeued", b"dead", b"in flight", b"waiting"])
    await rig.publish([b"deferred"], defer=600_000)
    finished, requeued, dead, _, waiting = consumer.take()
    await trio.sleep(1)
    rig.moment = now(rig)
    await rig.publish([b"new, finished"])
    await consumer.say(b"RDY 0\n" + wire.fin([finished, *consumer.take()]) + wire.req([requeued, dead, waiting]))
    for message in (requeued, waiting):
        await rig.ok(f"POST /channel/dead/requeue?{C}&id={message.id.decode()}")
    await rig.publish([b"new"])
    return rig


@pytest.mark.parametrize(
    ("query", "moved", "ready"),
    [
        ("to={}", (1, 0), {b"requeued", b"waiting", b"new, finished", b"new"}),
        ("to=2099-01-01T00:00:00Z", (0, 0), {b"requeued", b"waiting", b"new"}),
        ("to=earliest", (2, 0), {b"finished", b"requeued", b"waiting", b"new, finished", b"new"}),
        ("to={}&skip=true", (1, 2), {b"new, finished", b"new"}),
        ("to=latest", (0, 3), set()),
    ],
)
async def test_a_seek_skips_only_ready_messages_and_only_when_asked(mixed, query, moved, ready):
    assert await seek(mixed, query.format(mixed.moment)) == moved
    assert sorted(wire.bodies(await mixed.drain())) == sorted(ready)
    assert await mixed.counts() == {"in_flight": 1, "deferred": 1, "dead": 1}


async def test_a_seek_to_a_time_keeps_an_older_backlog(rig):
    await rig.create("t", "c")
    await rig.publish(wire.numbered(20))
    await trio.sleep(1)
    assert await seek(rig, f"to={now(rig)}") == (0, 0)
    await rig.cut_power()
    assert wire.bodies(await rig.drain()) == wire.numbered(20)


async def test_a_seek_to_latest_on_a_new_channel_keeps_what_is_not_due(rig):
    await rig.publish(wire.numbered(30_000), defer=600_000)
    await rig.publish(wire.numbered(5000), defer=1)
    await trio.sleep(1)
    rig.disk.cached = 0
    await rig.restart()
    await rig.create("t", "c")
    assert await rig.ok(f"POST /channel/seek?{C}&to=latest") == {"replayed": 0, "skipped": 5000}
    await trio.sleep(1)
    assert await rig.counts() == {"deferred": 30_000}


@pytest.mark.parametrize(
    ("line", "body", "code"),
    [
        (f"POST /channel/empty?{C}&id=0000000000000001", None, "UNEXPECTED_ARG"),
        (f"POST /channel/empty?{C}&dry_run=true", None, "UNEXPECTED_ARG"),
        (f"POST /topic/delete?{C}", None, "UNEXPECTED_ARG"),
        (f"POST /channel/create?{C}&max_attempts=3", None, "UNEXPECTED_ARG"),
        (f"GET /channel/config?{C}&max_attempts=3", None, "UNEXPECTED_ARG"),
        (f"POST /channel/dead/empty?{C}&limit=1", None, "UNEXPECTED_ARG"),
        ("GET /topic/peek?topic=t&state=dead", None, "UNEXPECTED_ARG"),
        ("PUT /config/drain?value=false", None, "UNEXPECTED_ARG"),
        (f"POST /channel/delete?{C}&channel=other", None, "REPEATED_ARG"),
        (f"POST /channel/dead/empty?{C}", b"id=0000000000000001", "UNEXPECTED_BODY"),
        (f"POST /channel/config?{C}", b'{"max_attempts": 3}', "UNEXPECTED_BODY"),
        (f"POST /channel/dead/empty?{C}&id=", None, "INVALID_ARG_ID"),
        (f"POST /channel/seek?{C}&to=latest&dry_run=maybe", None, "INVALID_ARG_DRY_RUN"),
        (f"POST /channel/seek?{C}&to=latest&dry_run", None, "INVALID_ARG_DRY_RUN"),
        (f"POST /channel/seek?{C}&to=latest&skip=false", None, "INVALID_ARG_SKIP"),
        (f"GET /channel/peek?{C}&after=0000000000000001", None, "INVALID_ARG_AFTER"),
    ],
)
async def test_what_would_be_ignored_is_refused(mixed, line, body, code):
    reply = await mixed.http(line, body)
    assert (reply.status, reply.json["message"]) == (400, code) and reply.json["detail"]
    assert await mixed.counts() == {"ready": 3, "in_flight": 1, "deferred": 1, "dead": 1}
    await mixed.ok("GET /ready")


async def test_every_route_that_changes_something_is_strict(rig):
    changing = [key for key, route in ROUTES.items() if route.access is Access.CHANGE]
    assert {(await rig.http(f"{method} {path}?odd=1")).json["message"] for method, path in changing} == {
        "UNEXPECTED_ARG"
    }


async def test_what_nsqd_tolerates_and_is_harmless_still_works(rig):
    await rig.ok("POST /topic/create?topic=t&", b"{}")
    await rig.ok("POST /pub?topic=t&topic=other&trace=1", b"x")
    await rig.ok("GET /stats?format=json&_=123")
    assert {name: topic["depth"] for name, topic in (await rig.topics()).items()} == {"t": 1}


async def pages(rig, query, limit):
    found, after = [], ""
    while True:
        page = await rig.ok(f"GET {query}&limit={limit}{after}")
        found.append([base64.b64decode(message["body_base64"]) for message in page["messages"]])
        if page["next"] is None:
            return found
        after = f"&after={page['next']}"


@pytest.mark.parametrize("state", ["ready", "in_flight", "deferred", "dead", "topic"])
async def test_peek_pages_through_each_state_in_the_order_of_the_log(idle_rig, state):
    rig, bodies = await idle_rig.start(max_attempts=int(state == "dead")), wire.numbered(30)
    consumer = state != "topic" and await rig.consumer(ready=20 if state == "ready" else 30)
    await rig.publish(bodies)
    if state in ("ready", "deferred", "dead"):
        requeues = (wire.req([m], (state == "deferred") * (5000 + n)) for n, m in enumerate(consumer.take()[::-1]))
        await consumer.say(b"RDY 0\n" + b"".join(requeues))
    query = "/topic/peek?topic=t" if state == "topic" else f"/channel/peek?{C}&state={state}"
    assert await pages(rig, query, 15) == [bodies[:15], bodies[15:]]
    assert await pages(rig, query, 29) == [bodies[:29], bodies[29:]]


async def test_a_page_that_is_full_of_bytes_has_a_next(rig):
    for body in (bodies := wire.numbered(6, 1 << 20)):
        await rig.publish([body])
    assert await pages(rig, "/topic/peek?topic=t", 100) == [bodies[:4], bodies[4:]]


async def test_a_cursor_outlives_the_messages_before_it(rig):
    await rig.create("t", "c")
    await rig.publish(wire.numbered(6))
    cursor = (await rig.ok(f"GET /channel/peek?{C}&limit=3"))["next"]
    consumer = await rig.consumer(ready=2)
    await consumer.say(b"RDY 0\n" + wire.fin(consumer.take()))
    assert await pages(rig, f"/channel/peek?{C}&after={cursor}", 10) == [wire.numbered(3, start=3)]


async def test_ready_fails_while_publishes_would(rig):
    await rig.ok("GET /ready")
    rig.disk.capacity, room = 1, rig.disk.capacity
    await trio.sleep(1)
    assert (await rig.http("GET /ready")).status == 503
    rig.disk.capacity = room
    await trio.sleep(1)
    await rig.ok("GET /ready")
    await rig.ok("PUT /config/drain")
    assert ((await rig.http("GET /ready")).status, (await rig.http("GET /ping")).status) == (503, 200)


def with_dead_letters(spawn, count):
    daemon = spawn("--max-attempts=1")
    daemon.create("t", "c")
    daemon.publish(wire.numbered(count))
    consumer = daemon.consumer()
    consumer.send(wire.req([consumer.ask() for _ in range(count)]))
    eventually(lambda: daemon.channel()["dead_count"] == count)
    consumer.socket.close()
    return daemon


def test_commands_page_through_and_say_when_they_stop_short(spawn):
    daemon = with_dead_letters(spawn, 2500)
    for flag, count in (("--all", 2500), ("-n5000", 2500), ("-n1200", 1200)):
        status, output, error = run("dead", "t", "c", "--json", flag, daemon.http_flag)
        shown = [base64.b64decode(json.loads(line)["body_base64"]) for line in output.splitlines()]
        assert (status, shown, "--all" in error) == (0, wire.numbered(count), count < 2500)
    daemon.publish([b"waiting"])
    assert run("seek", "t", "c", "--to=0s", daemon.http_flag)[1] == b"replayed 0, skipped 0\n"
    assert run("seek", "t", "c", "--to=0s", "--skip", "--dry-run", daemon.http_flag)[1] == (
        b"would replay 0, and skip 1\n"
    )
    assert daemon.channel()["depth"] == 1


def test_a_drain_names_dead_letters_and_an_export_resets_their_attempts(spawn, tmp_path):
    daemon = with_dead_letters(spawn, 3)
    daemon.publish([b"waiting"])
    daemon.ok("PUT /config/drain")
    info = daemon.ok("GET /info")
    assert (info["unfinished_count"], info["dead_count"], info["dead"]) == (1, 3, {"t:c": 3})
    daemon.ok(f"POST /channel/empty?{C}")
    assert daemon.process.wait(15) == 0 and "3 dead letters of channel t:c" in daemon.log
    assert run("export", tmp_path / "out", f"--data-path={daemon.data}")[0] == 0
    assert [message.attempts for message in spawn(data=tmp_path / "out").drain()] == [1, 1, 1]


def test_a_repair_leaves_a_locked_database_alone(spawn):
    daemon = with_dead_letters(spawn, 3)
    daemon.stop()
    folder = daemon.data / "trio-nsqd.data"
    names = sorted(folder.iterdir())
    with closing(sqlite3.connect(folder / "state.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        status, _, error = run("check", "--repair", f"--data-path={daemon.data}")
        assert status == 1 and "locked" in error and "repair" not in error
        assert sorted(folder.iterdir()) == names
    assert spawn().channel()["dead_count"] == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root makes files for another user")
def test_a_repair_by_root_leaves_files_that_the_service_can_open(spawn):
    daemon = with_dead_letters(spawn, 3)
    daemon.stop()
    folder = daemon.data / "trio-nsqd.data"
    (folder / "state.db").unlink()
    for path in (folder, *folder.iterdir()):
        os.chown(path, 1234, 1234)
    assert run("check", "--repair", f"--data-path={daemon.data}")[0] == 0
    assert {(path.stat().st_uid, path.stat().st_gid) for path in folder.iterdir()} == {(1234, 1234)}
