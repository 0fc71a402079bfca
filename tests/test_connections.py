"""Deadlines, back-pressure and isolation."""

import pytest
import trio

from trio_nsqd.tcp.session import Session

from . import wire


async def lifetime(rig):
    started = trio.current_time()
    while rig.node.clients or trio.current_time() == started:
        await trio.sleep(0.25)
    return trio.current_time() - started


@pytest.mark.parametrize(
    ("greeting", "seconds", "heartbeats"),
    [
        (b"", 60, False),
        (b"  V2", 60, True),
        (b"  V2" + wire.identify(heartbeat_interval=1000), 2, True),
        (b"  V2" + wire.identify(heartbeat_interval=-1) + b"PUB", 60, False),
    ],
)
async def test_a_silent_client_is_dropped(rig, greeting, seconds, heartbeats):
    client = await rig.connect(greeting)
    client.answers_heartbeats = False
    assert await lifetime(rig) == pytest.approx(seconds, abs=0.3)
    assert ("_heartbeat_" in client.replies) == heartbeats


@pytest.mark.parametrize("interval", [1000, -1])
async def test_an_idle_client_that_keeps_its_side_stays(rig, interval):
    client = await rig.connect()
    await client.say(wire.identify(heartbeat_interval=interval))
    await trio.sleep(200)
    assert await client.say(wire.pub("t", b"x")) == ["OK"]


async def test_a_trickling_client_is_dropped(rig):
    client = await rig.connect(b"  V2PUB t\n\0\1\0\0")

    async def trickle():
        while True:
            await client.write(b"x")
            await trio.sleep(1)

    rig.nursery.start_soon(trickle)
    assert await lifetime(rig) == pytest.approx(60, abs=0.3)


async def test_a_client_that_never_reads_is_dropped_and_delays_nobody(rig):
    deaf, other = rig.dial(lockstep=True), await rig.consumer()
    await deaf.write(b"  V2SUB t c\nRDY 1\n")
    await rig.publish(wire.numbered(9))
    assert len(await other.finish_all()) == 8
    for _ in range(7):
        await trio.sleep(10)
        await deaf.write(b"NOP\n")
    assert len(other.messages) == 1 and (await rig.channel())["client_count"] == 1


async def test_unread_replies_stop_the_reading(rig):
    client, sent = rig.dial(lockstep=True), 0
    await client.write(b"  V2SUB t c\n")
    with trio.move_on_after(10):
        while sent < 1000:
            await client.write(b"FIN 0000000000000000\n" * 100)
            sent += 1
    assert sent < 20


async def test_pipelined_publishes_share_syncs_up_to_a_bound(rig):
    await rig.publish([b"first"])
    rig.disk.latency, rig.disk.calls = 10, []
    client = await rig.connect()
    for body in wire.numbered(300, 50_000):
        await client.write(wire.pub("t", body))
    await trio.sleep(1)
    assert 4 << 20 > rig.node.broker.topics["t"].pending_bytes - (1 << 20) > 1 << 20
    await trio.sleep(100)
    assert client.replies == ["OK"] * 300
    assert rig.disk.calls.count("sync") < 12


async def test_a_slow_disk_delays_no_heartbeat_and_times_nobody_out(rig):
    client = await rig.connect()
    client.answers_heartbeats = False
    await client.say(wire.identify(heartbeat_interval=1000))
    rig.disk.latency = 10
    await client.write(wire.pub("t", b"x") + b"NOP\n")
    await trio.sleep(9.5)
    assert client.replies == ["_heartbeat_"] * 9
    while "OK" not in client.replies:
        assert not client.closed
        await trio.sleep(0.5)


async def test_a_client_that_has_finished_sending_gets_its_replies(rig):
    client = await rig.connect(b"  V2" + wire.pub("t", b"1") + wire.pub("u", b"2"))
    await client.wire.stream.send_eof()
    await trio.sleep(1)
    assert (client.replies, client.closed) == (["OK", "OK"], True)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"null", "OK"),
        (b'{"Heartbeat_Interval": 1}', "E_BAD_BODY"),
        (b'{"client_id": "\xff"}', "OK"),
        (b'{"msg_timeout": 30000.0}', "E_BAD_BODY"),
        (b'{"msg_timeout": true}', "E_BAD_BODY"),
        (b'{"snappy": 1}', "E_BAD_BODY"),
        (b'{"x": NaN}', "E_BAD_BODY"),
        (b"{} junk", "E_BAD_BODY"),
        pytest.param(b'{"x":' + b"[" * 60_000, "E_BAD_BODY", id="deep"),
        pytest.param(b"{}" + b" " * 70_000, "E_BAD_BODY", id="large"),
        pytest.param(b'{"hostname": "%b"}' % (b"x" * 2000), "E_BAD_BODY", id="long"),
    ],
)
async def test_identify_is_read_as_go_reads_it(rig, body, code):
    (reply,) = await (await rig.connect()).say(b"IDENTIFY\n" + wire.sized(body))
    assert reply.split(" ")[0] == code


async def test_a_clients_text_cannot_forge_a_line(rig, caplog):
    await rig.consumer(hostname="a\nFORGED\x1b[2J")
    assert b"a\\nFORGED\\x1b[2J" in await rig.ok("GET /stats")
    assert await (await rig.connect()).say(b"\x1b[2J\r\xff\n") == ["E_INVALID invalid command \\x1b[2J\\r\\xff"]


@pytest.mark.crashes
async def test_a_bug_in_a_handler_ends_that_connection_alone(rig, monkeypatch):
    await rig.publish([b"x"])
    unlucky, other = await rig.consumer(), await rig.consumer()
    monkeypatch.setattr(Session, "_run_other", None)
    await unlucky.say(b"NOP\n")
    assert unlucky.closed and wire.bodies(other.messages) == [b"x"]


@pytest.mark.parametrize("verb", ["FIN", "REQ", "TOUCH"])
async def test_an_answer_before_sub_is_out_of_turn_however_it_is_written(rig, verb):
    assert await (await rig.connect()).say(f"{verb}\n".encode()) == [f"E_INVALID cannot {verb} in current state"]
    assert await (await rig.consumer()).say(f"{verb}\n".encode()) == [f"E_INVALID {verb} insufficient number of params"]
