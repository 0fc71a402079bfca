"""Dumps that were made or edited by other tools. None may stop the daemon, or cost another message its life."""

import json

import h11
import pytest
import trio

from trio_nsqd.model import dump as dump_format

from . import wire
from .rig import YEAR_2027, Rig
from .test_dumps import LONG_AGO, dump, lines, message, records

LAYOUTS = {
    "a field a line": lambda record: json.dumps(record, separators=(",\n", ": ")),
    "indented": lambda record: "  " + json.dumps(record, indent=1).replace("\n", "\n  "),
    "as jq has it": lambda record: json.dumps(record, indent=2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_refusal_names_its_line_however_records_are_laid_out(idle_rig, layout):
    rig = await idle_rig.start(max_msg_size=10)
    first, second = (LAYOUTS[layout](message(body, c="ready")) + "\n\n" for body in ("é{\n", "x" * 11))
    reply = await rig.http("POST /load", (first + second).encode())
    assert (reply.status, reply.json["messages"], reply.json["line"]) == (413, 1, first.count("\n") + 1)


async def test_a_duration_too_long_to_add_up_is_a_bad_line(rig):
    topic = {"type": "topic", "topic": "t", "paused": False, "settings": {"retain": ("9" * 308 + "s") * 2}}
    reply = await rig.http("POST /load", lines(topic))
    assert reply.status == 400 and "invalid retain" in reply.json["detail"]


@pytest.mark.crashes
async def test_a_bug_in_parsing_a_dump_ends_that_connection_alone(rig, monkeypatch):
    monkeypatch.setattr(dump_format, "_decode", lambda text: 1 / 0)
    with pytest.raises(h11.RemoteProtocolError):
        await rig.http("POST /load", lines(message("x")))
    assert await rig.ok("GET /ping") == b"OK"


async def test_digests_that_overlap_are_told_apart(rig):
    due = YEAR_2027 * 10**9
    for number in (1, 1 << 8, 1 << 16, 0, 1):
        await rig.ok("POST /load", lines({"type": "key", "topic": "t", "digest": f"{number:032x}", "due": due}))
    assert [int(key["digest"], 16) for key in records(await dump(rig), "key")] == [1, 1 << 8, 1 << 16, 0]


async def test_the_latest_possible_due_time_can_be_dumped_and_loaded_again(rig, nursery):
    never = 2**63 - 1
    key = {"digest": "ab" * 16, "due": never}
    with_channel = message("a", c={"state": "deferred", "due": never}) | {"key": key}
    await rig.ok("POST /load", lines(with_channel, message("b") | {"topic": "u", "due": never}))
    other = await Rig(nursery).start()
    assert (await other.ok("POST /load", await dump(rig)))["messages"] == 2
    assert await other.counts() == {"deferred": 1}


async def test_a_ttl_spares_a_fresh_message_that_old_ones_follow(idle_rig):
    rig = await idle_rig.start(ttl=10)
    await rig.create("t", "c")
    await rig.publish([b"stale"])
    await trio.sleep(8)
    await rig.publish([b"fresh"])
    await rig.ok("POST /load", lines(*[message("old", LONG_AGO)] * 5))
    await trio.sleep(3)
    assert wire.bodies(await rig.drain())[:1] == [b"fresh"]
