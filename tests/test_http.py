"""HTTP itself, and the routes that the recorded conversations leave out."""

import re

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from trio_nsqd.options import FLAGS

from . import wire


async def raw(stream, data, wait=0.05):
    """The status of each response, and whether the daemon then closed the connection."""
    await stream.send(data)
    received, closed = b"", False
    with trio.move_on_after(wait):
        while chunk := await stream.receive():
            received += chunk
        closed = True
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", received)], closed


def post(body=b"x", headers=b"", version=b"1.1", target=b"/pub?topic=t"):
    return b"POST %b HTTP/%b\r\n%bContent-Length: %d\r\n\r\n%b" % (target, version, headers, len(body), body)


H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEA\r\n"
CHUNKED = b"POST /pub?topic=t HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\nX: y\r\n\r\n"


@pytest.mark.parametrize(
    ("data", "statuses", "closed", "stored"),
    [
        (post(b"1") + post(b"2") + b"GET /nope HTTP/1.1\r\n\r\n" + post(b"3"), [200, 200, 404, 200], False, b"1 2 3"),
        (post(version=b"1.0"), [200], True, b"x"),
        (post(version=b"1.0", headers=b"Connection: keep-alive\r\n") * 2, [200, 200], False, b"x x"),
        (post(b"1", b"Connection: close\r\n") + post(b"2"), [200], True, b"1"),
        (post(b"java", H2C) + post(b"next"), [200, 200], False, b"java next"),
        (CHUNKED % b"" + CHUNKED % H2C, [200, 200], False, b"ab ab"),
        (post(target=b"http://example.test/pub?topic=t"), [200], False, b"x"),
        (post().replace(b"\r\n", b"\n"), [200], False, b"x"),
        (post() + b"junk\r\n", [200, 400], True, b"x"),
        (b"  V2IDENTIFY\n", [400], True, b""),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", [405], True, b""),
        (post(headers=b"Content-Length: 2\r\n"), [400], True, b""),
        (b"POST /mpub?topic=t HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 999999999\r\n\r\n", [413], True, b""),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000, [431], True, b""),
        (b"GET /" + b"x" * 70_000 + b" HTTP/1.1\r\n\r\n", [431], True, b""),
        (b"GET / HTTP/1.1\r\n" + b"Name: value\r\n" * 9000 + b"\r\n", [431], True, b""),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_framing(rig, data, statuses, closed, stored):
    assert await raw(rig.dial_http(), data) == (statuses, closed)
    assert b" ".join(wire.bodies(await rig.drain())) == stored


async def test_expect_100_continue(rig):
    stream = rig.dial_http()
    assert await raw(stream, post(b"ab", b"Expect: 100-continue\r\n")[:-2]) == ([100], False)
    assert await raw(stream, b"a") == ([], False)
    assert await raw(stream, b"b") == ([200], False)


async def test_a_pipelined_request_sees_the_publishes_before_it(rig):
    stream = rig.dial_http()
    await raw(stream, post() + post(b"", target=b"/topic/empty?topic=t"))
    assert (await rig.topic())["dropped"] == {"emptied": 1}


@pytest.mark.parametrize(("sent", "seconds"), [(b"", 60), (post()[:-1], 60), (post(), 120)])
async def test_a_quiet_connection_is_closed(rig, sent, seconds):
    started = trio.current_time()
    assert (await raw(rig.dial_http(), sent, 1000))[1]
    assert trio.current_time() - started == pytest.approx(seconds, abs=1.1)


async def test_a_trickled_request_has_one_deadline(rig):
    stream = rig.dial_http()
    outcomes = [(await raw(stream, b"x" if turn else b"GET /", 7))[1] for turn in range(9)]
    assert outcomes == [False] * 8 + [True]


async def test_a_client_that_never_reads_is_closed(rig):
    stream = rig.dial_http(lockstep=True)
    await stream.send(b"GET /ping HTTP/1.1\r\n\r\n")
    await trio.sleep(121)
    assert (await raw(stream, b""))[1]


async def test_defer_on_mpub_and_its_own_limit(idle_rig):
    rig = await idle_rig.start(max_defer_timeout="2h")
    await rig.create("t", "c")
    await rig.ok("POST /mpub?topic=t&defer=7200000", b"a\nb")
    assert await rig.counts() == {"deferred": 2}
    assert (await rig.http("POST /mpub?topic=t&defer=7200001", b"a")).json["message"] == "INVALID_DEFER"


async def test_stats_as_text(rig):
    await rig.consumer(ready=1, hostname="box", user_agent="ua/1")
    await (await rig.connect()).say(wire.mpub("t", [b"1", b"2"]) + wire.pub("u", b"3"))
    await rig.ok("POST /topic/pause?topic=u")
    text = (await rig.ok("GET /stats?include_mem=false")).decode()
    assert text.partition("Health")[2] == (
        ": OK\n\nTopics:\n"
        "   [t              ] depth: 0     be-depth: 0     msgs: 2        e2e%: \n"
        "      [c                        ] depth: 1     be-depth: 1     inflt: 1    def: 0    re-q: 0     "
        "timeout: 0     msgs: 2        e2e%: \n"
        "        [V2 box:50000 ua/1       ] state: 3 inflt: 1    rdy: 1    fin: 0        re-q: 0        "
        "msgs: 1        connected: 0s\n\n"
        "*P [u              ] depth: 1     be-depth: 1     msgs: 1        e2e%: \n\n"
        "Producers:\n"
        "   [V2 127.0.0.1:50000      ] msgs: 3        topics: t=2,u=1 connected: 0s\n"
    )


async def test_latency_percentiles_cover_a_window(idle_rig):
    rig = await idle_rig.start(e2e_processing_latency_percentiles=[0.99, 0.5])
    consumer = await rig.consumer()
    await rig.publish(wire.numbered(100))
    messages = consumer.take()
    for wait, some in [(1, messages[:90]), (9, messages[90:])]:
        await trio.sleep(wait)
        await consumer.write(wire.fin(some))
    latency = (await rig.topic())["e2e_processing_latency"]
    assert latency["count"] == 100
    assert [(p["quantile"], round(p["value"] / 1e9)) for p in latency["percentiles"]] == [(0.99, 10), (0.5, 1)]
    await trio.sleep(600)
    assert (await rig.channel())["e2e_processing_latency"]["count"] == 0


async def test_metrics(idle_rig):
    rig = await idle_rig.start(e2e_processing_latency_percentiles=0.5)
    await rig.create("t", "c", "emptied")
    await rig.publish(wire.numbered(3))
    await trio.sleep(30)
    await rig.publish([b"newer"])
    await rig.ok("POST /channel/empty?topic=t&channel=emptied")
    families = text_string_to_metric_families((await rig.ok("GET /metrics")).decode())
    metrics = {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}
    assert metrics["nsqd_channel_depth", "c", "t"] == metrics["nsqd_topic_message_count_total", "t"] == 4
    assert metrics["nsqd_channel_oldest_age_seconds", "c", "t"] == pytest.approx(30, abs=0.1)
    assert (
        metrics["nsqd_channel_dropped_total", "emptied", "emptied", "t"]
        == metrics["nsqd_dropped_total", "emptied"]
        == 4
    )
    assert metrics["nsqd_sync_seconds_bucket", "+Inf"] == 2 and metrics["nsqd_topic_disk_bytes", "t"] > 0
    names = {name.removesuffix("_total") for name, *_ in metrics}
    for kind, figures in [("topic", await rig.topic()), ("channel", await rig.channel())]:
        assert {f"nsqd_{kind}_{key}" for key, value in figures.items() if isinstance(value, int | float)} <= names


async def test_the_oldest_age_follows_the_head_through_a_restart(rig):
    for _ in range(3):
        await rig.publish([b"x"])
        await trio.sleep(10)
    await rig.consumer(ready=1)
    await rig.ok("POST /channel/pause?topic=t&channel=c")
    assert (await rig.channel())["oldest_age_seconds"] == pytest.approx(20, abs=0.2)
    await rig.restart()
    assert (await rig.channel())["oldest_age_seconds"] == pytest.approx(20, abs=0.2)


async def test_every_option_can_be_read_and_shows_no_password(idle_rig):
    rig = await idle_rig.start(auth_http_addresses="http://user:hidden@127.0.0.1:9/a?key=hidden", node_id=7)
    answers = {flag.key: await rig.ok(f"GET /config/{flag.key}") for flag in FLAGS.values()}
    assert answers["auth_http_addresses"] == ["http://127.0.0.1:9/a"]
    assert (answers["id"], answers["tcp_address"], answers["tls_min_version"]) == (b"7", b"127.0.0.1:4150", b"771")


@pytest.mark.parametrize("body", [b'["no port"]', b"[1]", b"[" * 100_000], ids=len)
async def test_bad_lookupd_addresses_are_refused(rig, body):
    assert (await rig.http("PUT /config/nsqlookupd_tcp_addresses", body)).json["message"] == "INVALID_VALUE"


async def test_draining_refuses_publishes_and_says_what_is_left(rig):
    consumer = await rig.consumer()
    await rig.publish([b"a", b"b"])
    assert await rig.ok("PUT /config/drain") == b"true"
    assert (await rig.http("POST /pub?topic=new", b"x")).status == 503 and "new" not in await rig.topics()
    assert [error.code for error in await (await rig.connect()).say(wire.pub("t", b"x"))] == ["E_PUB_FAILED"]
    await consumer.say(wire.fin(consumer.take()[:1]))
    info = await rig.ok("GET /info")
    assert (info["draining"], info["unfinished_count"]) == (True, 1)


async def test_health_checks_are_not_logged(rig, caplog):
    for path in ("/ping", "/stats", "/metrics", "/info"):
        await rig.ok(f"GET {path}")
    await (await rig.connect(b"")).close()
    assert not caplog.records
