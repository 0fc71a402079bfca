"""Only a message's own failures use up its attempts: not a graceful stop, a restart, or a frozen daemon."""

import signal
import time

import pytest
import trio

from . import wire
from .process import Client, eventually
from .rig import exchange
from .test_access import ask


async def interrupt(rig, consumer, held, how):
    if how.startswith("CLS"):
        assert await consumer.say(b"CLS\n") == ["CLOSE_WAIT"]
        await consumer.say({"CLS": b"", "CLS, REQ": wire.req(held), "CLS, delayed REQ": wire.req(held, 500)}[how])
        await consumer.close()
    else:
        await trio.sleep(1)
        await getattr(rig, how)()
    await trio.sleep(1)


INTERRUPTIONS = ["CLS", "CLS, REQ", "CLS, delayed REQ", "restart", "kill", "cut_power"]


@pytest.mark.parametrize("failures", [0, 3])
@pytest.mark.parametrize("how", INTERRUPTIONS)
async def test_an_interruption_gives_even_the_last_attempt_back(idle_rig, how, failures):
    rig = await idle_rig.start(max_attempts=failures + 1)
    await rig.publish(wire.numbered(3))
    consumer = await rig.consumer()
    for _ in range(failures):
        await consumer.say(wire.req(consumer.take()))
    for _ in range(4):
        assert [message.attempts for message in consumer.messages] == [failures + 1] * 3
        await interrupt(rig, consumer, consumer.take(), how)
        assert await rig.counts() == {"ready": 3}
        consumer = await rig.consumer()
    await consumer.say(wire.req(consumer.take()))
    assert await rig.counts() == {"dead": 3}


@pytest.mark.parametrize("how", INTERRUPTIONS)
async def test_without_a_limit_every_delivery_counts(rig, how):
    await rig.publish([b"x"])
    consumer = await rig.consumer()
    await interrupt(rig, consumer, consumer.take(), how)
    assert [message.attempts for message in await rig.drain()] == [2]


async def test_a_limit_set_at_a_restart_kills_nothing_that_was_in_flight(rig):
    await rig.publish([b"x"])
    await rig.consumer()
    await trio.sleep(1)
    await rig.kill(max_attempts=1)
    assert await rig.counts() == {"ready": 1}


async def test_a_failure_before_cls_and_a_timeout_after_it_still_count(idle_rig):
    rig = await idle_rig.start(max_attempts=1)
    await rig.publish([b"fails", b"hangs"])
    consumer = await rig.consumer()
    await consumer.say(wire.req(consumer.take()[:1]) + b"CLS\n")
    await trio.sleep(62)
    assert await rig.counts() == {"dead": 2}


async def test_at_rdy_1_a_message_that_timed_out_follows_the_one_that_was_waiting(rig):
    consumer = await rig.consumer(ready=1, msg_timeout=1000)
    await rig.publish([b"first"])
    await rig.publish([b"second"])
    await trio.sleep(1.5)
    first, second = consumer.take()
    await consumer.say(wire.fin([second]))
    assert wire.bodies([first, second, *consumer.take()]) == [b"first", b"second", b"first"]


def freeze(rig, seconds, arrivals):
    """Time passes while no task runs. The input is on its way, as a socket's is, when the timers come due."""
    for client, data in arrivals:
        rig.nursery.start_soon(client.write, data)
    trio.lowlevel.current_clock().jump(seconds)


@pytest.mark.parametrize("seconds", [2.1, 3, 600])
async def test_input_that_came_during_a_freeze_is_read_before_timers_fire(idle_rig, seconds):
    rig = await idle_rig.start(max_attempts=1)
    consumers = [await rig.consumer(ready=1, heartbeat_interval=1000, msg_timeout=2000) for _ in range(20)]
    await rig.publish(wire.numbered(20))
    freeze(rig, seconds, [(consumer, wire.fin(consumer.take())) for consumer in consumers[1:]])
    await trio.sleep(1.5)
    channel = await rig.channel()
    # The first answered only heartbeats, so its timeout stands.
    assert [channel[f"{key}_count"] for key in ("client", "finish", "timeout", "dead")] == [20, 19, 1, 1]


async def test_a_silent_client_is_still_dropped_after_a_freeze(rig):
    consumer = await rig.consumer(heartbeat_interval=1000)
    consumer.answers_heartbeats = False
    freeze(rig, 10, [])
    await trio.sleep(2.5)
    assert consumer.closed


async def test_an_http_request_that_came_during_a_freeze_is_answered(rig):
    talker, silent = rig.dial_http(), rig.dial_http()
    assert (await exchange(talker, "GET /ping")).status == 200
    rig.nursery.start_soon(talker.send, b"POST /pub?topic=t HTTP/1.1\r\nContent-Length: 1\r\n\r\nx")
    freeze(rig, 600, [])
    assert (await talker.receive()).endswith(b"\r\n\r\nOK")
    with trio.fail_after(2):
        assert await silent.receive() == b""
    await trio.sleep(60)
    assert (await exchange(talker, "GET /ping")).status == 200


async def test_a_tls_handshake_outlives_a_freeze(idle_rig, certificates):
    rig = await idle_rig.start(**certificates.options)
    client = rig.dial_http(secure=True)
    await trio.sleep(1)
    freeze(rig, 10, [])
    await client.start_tls(certificates.context(), "localhost")
    assert (await exchange(client, "GET /ping")).status == 200


async def test_an_auth_answer_that_came_during_a_freeze_counts(idle_rig, auth_server):
    rig = await idle_rig.start(auth_http_addresses=auth_server.address)
    client = await rig.connect()
    auth_server.may_answer.clear()
    await client.write(b"AUTH\n" + wire.sized(b"s3cret"))
    while not auth_server.requests:
        await trio.sleep(0.002)
    freeze(rig, 10, [])
    auth_server.may_answer.set()
    assert "permission_count" in await ask(client, b"")


def test_a_real_freeze(spawn):
    daemon = spawn("--max-attempts=1")
    daemon.create("t", "c")
    daemon.publish(wire.numbered(20))
    consumers = [Client(daemon.tcp) for _ in range(20)]
    for consumer in consumers:
        assert consumer.ask(wire.identify(heartbeat_interval=1000, msg_timeout=2000) + b"SUB t c\nRDY 1\n") == "OK"
        assert consumer.ask() == "OK"
    messages = [consumer.ask() for consumer in consumers]
    daemon.process.send_signal(signal.SIGSTOP)
    for consumer, message in zip(consumers, messages, strict=True):
        consumer.send(wire.fin([message]))
    time.sleep(2.5)
    daemon.process.send_signal(signal.SIGCONT)
    channel = eventually(lambda: (figures := daemon.channel())["in_flight_count"] == 0 and figures)
    assert [channel[f"{key}_count"] for key in ("client", "finish", "timeout", "dead")] == [20, 20, 0, 0]
