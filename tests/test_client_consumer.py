"""The consumer's rules, under asyncio and Trio."""

import asyncio
import time
from collections import Counter

import anyio
import pytest

from trio_nsqd.client import Invalid, Refused, Unavailable, open_consumer

from . import wire
from .pretend import MOMENT, on_both


def consume(*nodes, **options):
    return open_consumer("t", "c", nsqd=[node.address for node in nodes], **options)


async def run_for(seconds, consumer, handler, **options):
    async def stop():
        await anyio.sleep(seconds)
        consumer.stop()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop)
        await consumer.run(handler, **options)


def taking(seconds, seen=None):
    async def handle(message):
        if seen is not None:
            seen.append(message.body)
        await anyio.sleep(seconds)

    return handle


@on_both
async def test_a_handler_that_returns_finishes_its_message(world):
    node, seen = world.node(), []
    node.put(b"a", b"b")

    async def handle(message):
        seen.append((message.id, message.body, message.attempts, message.timestamp))

    async with consume(node) as consumer:
        await anyio.sleep(5)
        assert node.commands == ["IDENTIFY", "SUB"]  # nothing is taken before someone wants it
        await run_for(1, consumer, handle)
    assert seen == [("0" * 16, b"a", 1, 1.5), ("0" * 15 + "1", b"b", 1, 1.5)]
    assert node.finished == [b"a", b"b"] and not node.links


@pytest.mark.crashes
@on_both
async def test_a_failure_is_logged_and_retried_for_ever_with_growing_jittered_delays(world, caplog):
    node = world.node()
    node.put(b"private")

    async def handle(message):
        raise KeyError("broken")

    async with consume(node, max_retry_delay=60) as consumer:
        await run_for(1000, consumer, handle)
    delays = [delay for _, delay, _ in node.requeued]
    assert all(min(2**n, 60) / 2 <= delay <= min(2**n, 60) for n, delay in enumerate(delays))
    assert len(set(delays[7:])) > 10 and not node.finished
    assert "attempt 20" in caplog.text and "KeyError: 'broken'" in caplog.text and "private" not in caplog.text


@pytest.mark.crashes
@on_both
async def test_the_first_answer_counts(world):
    node = world.node()
    node.put(b"finish", b"requeue")

    async def handle(message):
        if message.body == b"requeue":
            with pytest.raises(Invalid):
                message.requeue(-1)
            return message.requeue(30)
        message.finish()
        assert not message.in_flight
        raise KeyError

    async with consume(node) as consumer:
        await run_for(1, consumer, handle)
    assert node.finished == [b"finish"] and node.requeued == [(b"requeue", 30, "counted")]
    assert node.commands.count("FIN") == node.commands.count("REQ") == 1


@on_both
async def test_concurrency_and_max_in_flight_are_kept(world):
    node, seen = world.node(), []
    node.put(*wire.numbered(100))
    async with consume(node, max_in_flight=20) as consumer:
        world.start(consumer.run, taking(1, seen), concurrency=5)
        await anyio.sleep(2.5)
        assert (len(seen), len(node.finished), node.in_flight) == (15, 10, 20)
        consumer.set_max_in_flight(0)
        await anyio.sleep(10)
        assert len(node.finished) == 30
        consumer.set_max_in_flight(1_000_000)
        await anyio.sleep(15)
        assert len(node.finished) == 100 and node.ready == 2500


@on_both
async def test_async_for_and_receive_many_leave_answering_to_the_caller(world):
    node = world.node()
    node.put(*wire.numbered(6))
    async with consume(node, max_in_flight=10) as consumer:
        await anext(consumer)
        await anyio.sleep(MOMENT)
        for message in await consumer.receive_many(2):
            message.finish()
        async for message in consumer:
            message.finish()
            consumer.stop()
        assert await consumer.receive_many(2) == []
    assert node.finished == [b"1.", b"2.", b"3."]
    assert node.requeued == [(b"4.", 0, "free"), (b"5.", 0, "free"), (b"0.", 0, "free")]


@on_both
async def test_a_message_that_crashes_its_loop_uses_up_an_attempt(world):
    node = world.node()
    node.put(b"poison", b"innocent")
    with pytest.raises(KeyError):
        async with consume(node, max_in_flight=2) as consumer:
            async for _ in consumer:
                await anyio.sleep(MOMENT)
                raise KeyError
    assert [(body, delay > 0, cost) for body, delay, cost in node.requeued] == [
        (b"poison", True, "counted"),
        (b"innocent", False, "free"),
    ]


@on_both
async def test_slow_handlers_keep_their_connection_and_their_messages(world):
    node = world.node()
    node.put(b"handled", b"waiting")
    async with consume(node, max_in_flight=2) as consumer:
        await run_for(850, consumer, taking(400))
    assert node.finished == [b"handled", b"waiting"] and node.timeouts == 0 and len(world.dials) == 1


@on_both
async def test_a_message_that_times_out_while_waiting_is_handled_once(world):
    node, seen = world.node(max_msg_timeout=100_000), []
    node.put(*wire.numbered(5))
    async with consume(node, max_in_flight=5) as consumer:
        await run_for(400, consumer, taking(45, seen))
    assert node.timeouts and sorted(node.finished) == wire.numbered(5)
    assert max(Counter(seen).values()) == 1


@on_both
async def test_a_hung_handler_does_not_keep_its_message(world, caplog):
    node, attempts = world.node(max_msg_timeout=100_000), []
    node.put(b"x")

    async def handle(message):
        attempts.append(message.attempts)
        await anyio.sleep(200 if message.attempts == 1 else 0)

    async with consume(node) as consumer:
        await run_for(150, consumer, handle, concurrency=2)
    assert attempts == [1, 2] and node.finished == [b"x"]


@on_both
async def test_a_handler_that_never_waits_does_not_hold_up_its_answers(world):
    node, finished = world.node(), []
    node.put(*wire.numbered(30))

    async def handle(message):
        time.sleep(0.0011)  # noqa: ASYNC251
        finished.append(len(node.finished))

    async with consume(node, max_in_flight=30) as consumer:
        await run_for(1, consumer, handle)
    assert finished[-1] >= 15


@on_both
async def test_stop_lets_handlers_end_and_hands_back_the_rest_at_once(world):
    node = world.node()
    node.put(*wire.numbered(10))
    async with consume(node, max_in_flight=5) as consumer:
        running = world.start(consumer.run, taking(100), concurrency=2)
        await anyio.sleep(1)
        consumer.stop()
        consumer.stop()
        await anyio.sleep(1)
        assert node.requeued == [(body, 0, "free") for body in wire.numbered(3, start=2)] and not running.outcome
        await anyio.sleep(99)
        assert running.outcome == "returned"
    assert sorted(node.finished) == wire.numbered(2) and node.timeouts == 0 and len(node.queue) == 8


@on_both
async def test_a_message_that_crosses_the_stop_is_handed_back(world):
    node = world.node()
    async with consume(node) as consumer:
        world.start(consumer.run, taking(0))
        await anyio.sleep(1)
        node.put(b"on its way")
    assert node.requeued == [(b"on its way", 0, "free")]


@on_both
async def test_cancellation_keeps_the_answers_and_hands_back_the_rest(world):
    node = world.node()
    node.put(*wire.numbered(5))

    async def handle(message):
        if message.body == b"1.":
            scope.cancel()  # before the first one's FIN can have been written
            await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        async with consume(node, max_in_flight=5) as consumer:
            await consumer.run(handle)
    assert scope.cancelled_caught and node.finished == [b"0."] and not node.links
    assert {cost for _, _, cost in node.requeued} == {"free"} and len(node.requeued) >= 4


@pytest.mark.parametrize("steps", range(0, 60, 3))
@on_both
async def test_cancellation_at_any_point_loses_nothing(world, steps):
    node, seen = world.node(), []
    node.put(*wire.numbered(20))

    async def work():
        async with consume(node, max_in_flight=4) as consumer:
            await consumer.run(taking(0, seen), concurrency=2)

    call = world.start(work)
    for _ in range(steps):
        await anyio.lowlevel.checkpoint()
    call.scope.cancel()
    await anyio.sleep(MOMENT)
    assert call.scope.cancelled_caught and not node.links and set(node.finished) <= set(seen)
    assert sorted([*node.finished, *(message.body for message in node.queue)]) == sorted(wire.numbered(20))


@on_both
async def test_a_cancelled_run_leaves_its_message_for_the_next(world):
    node = world.node()
    node.put(b"x")
    async with consume(node) as consumer:
        with anyio.move_on_after(1):
            await consumer.run(taking(100))
        await run_for(1, consumer, taking(0))
    assert node.finished == [b"x"] and not node.requeued


@pytest.mark.crashes
@on_both
async def test_asyncios_own_cancellation(world):
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        return
    node = world.node()
    node.put(b"awaits something cancelled", b"interrupted")

    async def handle(message):
        future = asyncio.get_running_loop().create_future()
        if message.body != b"interrupted":
            future.cancel()
        await future

    async def work():
        async with consume(node, retry_delay=100) as consumer:
            await consumer.run(handle)

    task = asyncio.create_task(work())
    await anyio.sleep(1)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and [cost for _, _, cost in node.requeued] == ["counted", "free"] and not node.links


@on_both
async def test_leaving_a_silent_daemon_is_bounded(world, caplog):
    node = world.node()
    async with consume(node):
        node.silent, began = True, anyio.current_time()
    assert anyio.current_time() - began == pytest.approx(5) and "did not confirm" in caplog.text


@pytest.mark.parametrize("trouble", ["killed", "silent"])
@on_both
async def test_it_resubscribes_and_forgets_what_the_lost_connection_held(world, trouble):
    node, seen = world.node(msg_timeout=900_000), []
    node.put(*wire.numbered(3))
    async with consume(node, max_in_flight=3) as consumer:
        world.start(consumer.run, taking(150, seen))
        await anyio.sleep(1)
        node.kill() if trouble == "killed" else setattr(node, "silent", True)
        await anyio.sleep(100)
        node.up, node.silent = True, False
        await anyio.sleep(600)
    assert seen == [b"0.", *wire.numbered(3)] and node.finished == wire.numbered(3)


@on_both
async def test_slots_are_shared_evenly_and_follow_the_nodes(world):
    nodes = [world.node("a"), world.node("b"), world.node("c")]
    nodes[2].up = False
    async with consume(*nodes, max_in_flight=10) as consumer:
        nodes[0].put(*wire.numbered(20))
        nodes[1].put(*wire.numbered(20))
        world.start(consumer.run, taking(20), concurrency=10)
        await anyio.sleep(1)
        assert [node.ready for node in nodes] == [5, 5, 0]
        nodes[2].up = True
        await anyio.sleep(10)
        assert sorted(node.ready for node in nodes) == [0, 3, 4]  # every slot is still in use
        await anyio.sleep(10)
        assert sorted(node.ready for node in nodes) == [3, 3, 4]
        nodes[0].kill()
        await anyio.sleep(1)
        assert [node.ready for node in nodes] == [0, 5, 5]


@pytest.mark.parametrize(("slots", "seconds"), [(1, 0.013), (2, 0.013), (1, 3.01)])
@on_both
async def test_with_fewer_slots_than_nodes_each_gets_its_turn(world, slots, seconds):
    nodes, in_flight = [world.node(host) for host in "abcde"], []
    for node in nodes:
        node.put(*wire.numbered(1000))

    async def handle(message):
        in_flight.append(sum(node.in_flight for node in nodes))
        await anyio.sleep(seconds)

    async with consume(*nodes, max_in_flight=slots) as consumer:
        await run_for(10 if seconds < 1 else 31, consumer, handle, concurrency=slots)
    counts = [len(node.finished) for node in nodes]
    assert max(in_flight) == slots and min(counts) >= 0.6 * max(counts) > 0, counts


@on_both
async def test_idle_nodes_give_up_their_turn_early(world):
    nodes = [world.node(host) for host in "abc"]
    nodes[1].put(*wire.numbered(1000))
    async with consume(*nodes, max_in_flight=1) as consumer:
        await run_for(10, consumer, taking(0.013))
    assert len(nodes[1].finished) > 0.65 * 10 / 0.013


@on_both
async def test_it_follows_lookupd(world):
    a, b = world.node("a"), world.node("b")
    world.lookupds = {"one": [], "two": []}
    async with open_consumer("t", "c", lookupd=["one:4161", "http://two:4161/", "down:4161"]) as consumer:
        world.start(consumer.run, taking(0), concurrency=2)
        world.lookupds = {"one": [a], "two": [a]}
        await anyio.sleep(0.2)
        assert len(a.links) == 1  # a new topic is found at once, and by both, but joined once
        world.lookupds["two"] = [a, b]
        await anyio.sleep(15)
        assert (a.ready, b.ready) == (1, 1)

        for world.lookupds in ({}, {"one": [], "two": []}):  # they restart, and know nothing
            await anyio.sleep(60)
            assert (a.ready, b.ready) == (1, 1)
        a.kill()
        await anyio.sleep(60)
        assert Counter(host for host, _ in world.dials) == {"a": 1, "b": 1} and b.ready == 2
        a.up, world.lookupds["one"] = True, [a]
        await anyio.sleep(15)
        assert (a.ready, b.ready) == (1, 1)


@on_both
async def test_it_opens_while_its_nodes_are_down_but_not_if_they_refuse_it(world):
    async with open_consumer("t", "c", nsqd="a:4150") as consumer:
        world.node().put(b"x")
        assert (await anext(consumer)).body == b"x"
    guarded = world.node("b", auth_required=True)
    with pytest.raises(Refused, match="E_AUTH_FAILED"):
        async with consume(guarded, auth_secret="wrong"):
            pass
    with pytest.raises(Refused, match="not trio-nsqd"):
        async with consume(guarded, auth_secret="s3cret", identify={"watch_only": True}):
            pass
    assert "SUB" not in guarded.commands


@on_both
async def test_fail_fast_raises_the_first_failure(world):
    with pytest.raises(Unavailable, match="cannot connect"):
        async with open_consumer("t", "c", nsqd="down:4150", fail_fast=True):
            pytest.fail("it opened")
    node = world.node()
    with pytest.raises(Unavailable, match="was lost"):
        async with consume(node, fail_fast=True) as consumer:
            node.kill()
            await consumer.run(taking(0))


@on_both
async def test_a_handler_that_is_not_async_is_raised_and_loses_nothing(world):
    node = world.node()
    node.put(b"x")
    with pytest.raises(TypeError, match="async"):
        async with consume(node) as consumer:
            await consumer.run(lambda message: None)
    assert not node.finished and len(node.requeued) == 1


@on_both
async def test_what_is_no_failure_leaves_run_as_itself(world):
    class Interrupt(BaseException):
        pass

    async def handle(message):
        raise Interrupt

    node = world.node()
    node.put(b"x")
    with pytest.raises(Interrupt):
        async with consume(node) as consumer:
            await consumer.run(handle, concurrency=3)
    assert node.requeued == [(b"x", 0, "free")]


@on_both
async def test_bad_arguments_are_raised_on_opening(world):
    cases = [
        {"nsqd": []},
        {"topic": "a b"},
        {"channel": ""},
        {"max_in_flight": -1},
        {"retry_delay": -1},
        *({"lookupd": address} for address in ("nohost", "ftp://a:1", "http://me:secret@a:1", "http://a:port")),
    ]
    for case in cases:
        with pytest.raises(Invalid) as raised:
            async with open_consumer(**{"topic": "t", "channel": "c", "nsqd": "a:1"} | case):
                pass
        assert "secret" not in str(raised.value)
    assert not world.dials
