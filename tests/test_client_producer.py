"""The producer's rules, under asyncio and Trio."""

import itertools

import anyio
import pytest

from trio_nsqd.client import Invalid, OutcomeUnknown, Refused, TopicFull, Unavailable, open_producer

from . import wire
from .pretend import MOMENT, on_both

FULL = "E_PUB_FAILED PUB failed TOPIC_FULL: it is full"
DRAINING = "E_PUB_FAILED PUB failed DRAINING: this node is draining"


def stored(node):
    return [body for _, body, _ in node.published]


async def in_turn(world, producer, bodies):
    """Start a publish of each, in order, since Trio shuffles tasks that start together."""
    calls = []
    for body in bodies:
        calls.append(world.start(producer.publish, "t", body))
        await anyio.sleep(MOMENT / 100)
    return calls


def outcomes(calls):
    return [type(call.outcome) if isinstance(call.outcome, Exception) else call.outcome for call in calls]


@on_both
async def test_each_kind_of_publish(world):
    node = world.node()
    async with open_producer(node.address) as producer:
        await producer.publish("t", b"now")
        await producer.publish("u", bytearray(b"later"), delay=1.5)
        await producer.publish_many("t", iter([b"a", memoryview(b"b")]))
        await producer.publish_many("t", [])
    assert node.published == [("t", b"now", 0), ("u", b"later", 1500), ("t", b"a", 0), ("t", b"b", 0)]
    assert node.commands == ["IDENTIFY", "PUB", "DPUB", "MPUB"]


@on_both
async def test_concurrent_publishes_share_a_write_at_once_and_in_call_order(world):
    node, called = world.node(), []

    async def publish(body):
        called.append(body)
        await producer.publish("t", body)

    async with open_producer(node.address) as producer:
        await anyio.sleep(MOMENT)
        began, node.writes = anyio.current_time(), []
        async with anyio.create_task_group() as tasks:
            for body in wire.numbered(100):
                tasks.start_soon(publish, body)
    assert stored(node) == called and len(called) == 100
    assert len(node.writes) == 1 and anyio.current_time() == began


@on_both
async def test_what_is_unanswered_is_bounded(world):
    node, body = world.node(), bytes(100_000)
    node.answers_publishes = False
    async with open_producer(node.address) as producer:
        calls = await in_turn(world, producer, [body] * 200)
        await anyio.sleep(1)
        assert 4_000_000 < sum(map(len, node.writes)) < 4_400_000
        node.answers_publishes = True
        node.drop_connections()
    await anyio.sleep(MOMENT)
    assert outcomes(calls) == ["returned"] * 200


@on_both
async def test_it_resends_in_order_what_had_no_answer(world):
    node = world.node()
    async with open_producer(node.address) as producer:
        await producer.publish("t", b"answered")
        node.answers_publishes = False
        calls = await in_turn(world, producer, [b"1", b"2"])
        node.kill()
        calls += await in_turn(world, producer, [b"3"])
        await anyio.sleep(10)
        node.up = node.answers_publishes = True
    assert stored(node) == [b"answered", b"1", b"2", b"1", b"2", b"3"]
    await anyio.sleep(MOMENT)
    assert outcomes(calls) == ["returned"] * 3


@on_both
async def test_it_reconnects_with_backoff_and_logs_the_cause_once(world, caplog):
    async with open_producer("a:4150"):
        await anyio.sleep(60)
    gaps = [later - earlier for (_, earlier), (_, later) in itertools.pairwise(world.dials)]
    assert gaps[0] <= 0.1 and gaps[3] >= 0.4 and all(2.5 <= gap <= 5 for gap in gaps[7:]) and len(set(gaps[7:])) > 5
    assert caplog.messages == ["cannot connect to a:4150: Connection refused"]


@pytest.mark.parametrize("trouble", ["killed", "draining", "silent", "stalled"])
@on_both
async def test_it_fails_over(world, trouble):
    first, second = world.node("a"), world.node("b")
    async with open_producer(["down:4150", first.address, second.address]) as producer:
        await producer.publish("t", b"1")
        first.silent, first.answers_publishes = trouble == "silent", trouble != "stalled"
        first.refuse = {b"2": DRAINING} if trouble == "draining" else {}
        if trouble == "killed":
            first.kill()
        began = anyio.current_time()
        await producer.publish("t", b"2")
    assert stored(first)[0] == b"1" and stored(second) == [b"2"]
    assert anyio.current_time() - began <= (13 if trouble in ("silent", "stalled") else 0)


@on_both
async def test_at_the_deadline_refused_is_told_from_unknown(world):
    node = world.node()
    node.answers_publishes = False
    async with open_producer(node.address, timeout=6) as producer:
        (sent,) = await in_turn(world, producer, [b"sent"])
        node.kill()
        await anyio.sleep(1)
        began = anyio.current_time()
        with pytest.raises(Unavailable, match="within 6 s; cannot connect to a:4150"):
            await producer.publish("t", b"never sent")
        assert anyio.current_time() - began == pytest.approx(6)
        assert isinstance(sent.outcome, OutcomeUnknown) and not isinstance(sent.outcome, Refused)
        node.up = node.answers_publishes = True
        await producer.publish("t", b"next")
    assert stored(node) == [b"sent", b"next"]


@pytest.mark.parametrize(("error", "kind"), [(DRAINING, Unavailable), ("E_PUB_FAILED PUB failed EIO", OutcomeUnknown)])
@on_both
async def test_a_node_in_trouble_is_retried_until_the_deadline(world, error, kind):
    node = world.node()
    node.refuse = {b"x": error}
    async with open_producer(node.address) as producer:
        with pytest.raises(kind, match=error):
            await producer.publish("t", b"x")
    assert 5 < node.commands.count("PUB") < 25


@on_both
async def test_a_refusal_after_an_unanswered_sending_is_still_unknown(world):
    node = world.node()
    node.answers_publishes = False
    async with open_producer(node.address) as producer:
        (call,) = await in_turn(world, producer, [b"x"])
        node.refuse = {b"x": FULL}
        node.drop_connections()
        await anyio.sleep(1)
    assert isinstance(call.outcome, OutcomeUnknown) and stored(node) == [b"x"]


@on_both
async def test_mistakes_are_raised_without_reaching_the_daemon(world):
    node = world.node(max_msg_size=10, max_body_size=30)
    async with open_producer(node.address) as producer:
        for kind, call in [
            (Invalid, producer.publish("t\nPUB u", b"x")),
            (Invalid, producer.publish("t", b"")),
            (Invalid, producer.publish("t", bytes(11))),
            (Invalid, producer.publish("t", b"x", delay=-1)),
            (Invalid, producer.publish("t", b"x", delay=1e308)),
            (Invalid, producer.publish("t", b"x", delay=float("nan"))),
            (Invalid, producer.publish_many("t", [b"x", bytes(11)])),
            (Invalid, producer.publish_many("t", [b"x"] * 6)),
            (TypeError, producer.publish("t", "text")),
            (TypeError, producer.publish("t", 5)),
            (TypeError, producer.publish(b"t", b"x")),
            (TypeError, producer.publish_many("t", b"one body")),
            (TypeError, producer.publish_many("t", [b"x", "text"])),
        ]:
            with pytest.raises(kind):
                await call
        await producer.publish("t", bytes(10))
        await producer.publish_many("t", [b"x"] * 5)
    assert node.commands == ["IDENTIFY", "PUB", "MPUB"]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("E_BAD_MESSAGE PUB message too big 9 > 8", Invalid),
        ('E_UNAUTHORIZED AUTH failed for PUB on "TOPIC_FULL" ""', Refused),
        (FULL, TopicFull),
    ],
)
@on_both
async def test_a_publish_that_closes_the_connection_harms_no_other(world, error, kind):
    node = world.node()
    node.up, node.refuse = False, {b"bad": error}
    async with open_producer(node.address) as producer:
        calls = await in_turn(world, producer, [b"1", b"bad", b"2", b"bad", b"3"])
        node.up = True
        await anyio.sleep(0.11)
    assert outcomes(calls) == ["returned", kind, "returned", kind, "returned"]
    assert stored(node) == [b"1", b"2", b"3"]


@on_both
async def test_after_a_lost_connection_it_starts_with_one_publish_at_a_time(world):
    node = world.node()
    node.answers_publishes = False
    async with open_producer(node.address) as producer:
        await in_turn(world, producer, wire.numbered(7))
        node.answers_publishes, node.writes = True, []
        node.drop_connections()
    counts = [write.count(b"PUB t") for write in node.writes]
    assert counts[:3] == [0, 1, 2] and sum(counts) == 7  # the first is IDENTIFY


@on_both
async def test_a_full_topic_keeps_the_connection_if_the_daemon_agrees(world):
    node = world.node(keep_open_on_refusal=True)
    node.refuse = {b"full": FULL}
    async with open_producer(node.address) as producer:
        calls = await in_turn(world, producer, [b"1", b"full", b"2"])
        assert node.links[0].request["keep_open_on_refusal"] is True
    assert outcomes(calls) == ["returned", TopicFull, "returned"] and len(world.dials) == 1


@on_both
async def test_a_cancelled_publish_harms_no_other_and_is_not_sent_later(world):
    node = world.node(keep_open_on_refusal=True)
    node.up = node.answers_publishes = False
    async with open_producer(node.address) as producer:
        unsent, sent, kept = await in_turn(world, producer, [b"unsent", b"sent", b"kept"])
        unsent.scope.cancel()
        node.up = True
        await anyio.sleep(1)
        sent.scope.cancel()
        node.links[0].say(FULL.encode(), 1)  # the cancelled one's reply must not pass for the next one's
        await anyio.sleep(1)
        assert kept.outcome is None
        node.links[0].say(b"OK")
        with anyio.CancelScope() as scope:
            scope.cancel()
            await producer.publish("t", b"cancelled beforehand")
        await anyio.sleep(1)
    assert kept.outcome == "returned" and stored(node) == [b"sent", b"kept"]


@on_both
async def test_an_idle_producer_answers_heartbeats_and_notices_their_end(world):
    node = world.node()
    async with open_producer(node.address, heartbeat=5):
        await anyio.sleep(100)
        assert len(world.dials) == 1 and node.commands.count("NOP") >= 19
        node.silent = True
        await anyio.sleep(16)
        assert len(world.dials) == 2


@pytest.mark.parametrize(
    ("features", "options", "text"),
    [
        ({"auth_required": True}, {}, "needs a secret"),
        ({"auth_required": True}, {"auth_secret": "hunter2"}, "E_AUTH_FAILED"),
        ({}, {"tls": True}, "does not offer TLS"),
    ],
)
@on_both
async def test_a_daemon_that_turns_it_away_fails_publishes_at_once(world, features, options, text, caplog):
    node = world.node(**features)
    async with open_producer(node.address, **options) as producer:
        with anyio.fail_after(1), pytest.raises(Refused, match=text):
            await producer.publish("t", b"x")
    assert not node.published and "hunter2" not in caplog.text


@on_both
async def test_leaving_by_an_error_fails_what_is_under_way(world):
    node = world.node()
    node.answers_publishes = False
    with pytest.raises(KeyError):
        async with open_producer(node.address) as producer:
            (call,) = await in_turn(world, producer, [b"x"])
            raise KeyError
    with pytest.raises(Unavailable, match="closed"):
        await producer.publish("t", b"y")
    await anyio.sleep(MOMENT)
    assert isinstance(call.outcome, OutcomeUnknown) and not node.links


@on_both
async def test_fail_fast_sends_nothing_twice(world):
    node = world.node()
    node.answers_publishes = False
    async with open_producer(["down:4150", node.address], fail_fast=True) as producer:
        (call,) = await in_turn(world, producer, [b"x"])
        node.drop_connections()
        await anyio.sleep(1)
        with pytest.raises(Unavailable, match="was lost"):
            await producer.publish("t", b"y")
    assert isinstance(call.outcome, OutcomeUnknown) and stored(node) == [b"x"]


@pytest.mark.parametrize(
    ("address", "options", "kind"),
    [
        ([], {}, Invalid),
        ("localhost", {}, Invalid),
        ("a:port", {}, Invalid),
        ("tcp://a:4150", {}, Invalid),
        ("a:1", {"compression": "gzip"}, Invalid),
        ("a:1", {"timeout": 0}, Invalid),
        ("a:1", {"heartbeat": 0.1}, Invalid),
        ("a:1", {"identify": {"tls_v1": True}}, Invalid),
        ("a:1", {"identify": {"client_id": object()}}, TypeError),
        ("a:1", {"tls": "yes"}, TypeError),
        ("a:1", {"secret": "misspelt"}, TypeError),
    ],
)
@on_both
async def test_bad_arguments_are_raised_on_opening(world, address, options, kind):
    with pytest.raises(kind):
        async with open_producer(address, **options):
            pass
