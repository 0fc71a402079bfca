"""Auth, and who may do what over HTTP."""

import json
import logging
import math
import socket

import pytest
import trio
import trio.testing

from trio_nsqd.http.guard import Access
from trio_nsqd.http.routes import ROUTES
from trio_nsqd.integrations.web import Web, redact
from trio_nsqd.net.listeners import Peer
from trio_nsqd.protocol.json import decode_like_go

from . import wire
from .auth_server import grant

GUARDED = [key for key, route in ROUTES.items() if route.access in (Access.CHANGE, Access.BODIES)]


async def ask(client, data):
    """`say` would not wait for a real auth server."""
    await client.write(data)
    with trio.fail_after(10):
        while not client.replies:
            await trio.sleep(0.002)
    return client.replies.pop(0)


async def logged_in(rig, secret=b"s3cret"):
    client = await rig.connect()
    assert json.loads(await ask(client, b"AUTH\n" + wire.sized(secret)))["permission_count"] == 1
    return client


def skip_ahead(seconds):
    trio.lowlevel.current_clock().jump(seconds)


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("method", ["get", "post"])
async def test_the_auth_server_is_asked_as_nsqd_asks(idle_rig, auth_server, method, closed_port, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://{closed_port}")
    auth_server.answers["a b&c"] = grant()
    rig = await idle_rig.start(auth_http_addresses=[closed_port, auth_server.address], auth_http_request_method=method)
    assert await ask(await logged_in(rig, b"a b&c"), wire.pub("t", b"x")) == "OK"
    fields = {"common_name": [""], "remote_ip": ["127.0.0.1"], "secret": ["a b&c"], "tls": ["false"]}
    assert auth_server.requests == [(method.upper(), "/auth", fields)]


@pytest.mark.parametrize(
    ("answer", "command", "code"),
    [
        (grant("oba"), wire.pub("foobar", b"x"), "OK"),
        (grant(r"^[[:alpha:]]+\z"), wire.pub("t", b"x"), "OK"),
        (grant("^a$"), wire.mpub("t", [b"x"]), "E_UNAUTHORIZED"),
        (grant(channels=["c"]), wire.dpub("t", 1, b"x"), "E_UNAUTHORIZED"),
        (grant(channels=["c"]), b"SUB t c\n", "OK"),
        (grant(permissions=["publish"]), b"SUB t c\n", "E_UNAUTHORIZED"),
    ],
)
async def test_grants(idle_rig, auth_server, answer, command, code):
    auth_server.answers["s3cret"] = answer
    rig = await idle_rig.start(auth_http_addresses=auth_server.address)
    assert (await ask(await logged_in(rig), command)).split(" ")[0] == code
    assert bool(await rig.topics()) == (code == "OK")


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        (None, "E_AUTH_FAILED"),
        (grant(ttl=0), "E_AUTH_FAILED"),
        (grant("(?=x)"), "E_AUTH_FAILED"),
        (grant(permissions=["admin"]), "E_AUTH_FAILED"),
        ("nonsense", "E_AUTH_FAILED"),
        ({"ttl": 5, "authorizations": None}, "E_UNAUTHORIZED"),
    ],
)
async def test_auth_fails_closed_and_logs_no_secret(idle_rig, auth_server, closed_port, caplog, answer, code):
    caplog.set_level(logging.DEBUG)
    auth_server.answers["s3cret"] = answer
    rig = await idle_rig.start(auth_http_addresses=[auth_server.address, closed_port])
    assert (await ask(await rig.connect(), b"AUTH\n" + wire.sized(b"s3cret"))).code == code
    assert (await ask(await rig.connect(), wire.pub("t", b"x"))).code == "E_AUTH_FIRST"
    assert (await rig.http("POST /pub?topic=t", b"x", {"Authorization": "Bearer s3cret"})).status == 401
    assert "s3cret" not in caplog.text


async def test_a_revoked_grant_ends_at_its_ttl(idle_rig, auth_server):
    auth_server.answers["s3cret"] = grant(ttl=10)
    rig = await idle_rig.start(auth_http_addresses=auth_server.address)
    producer, consumer, bearer = await logged_in(rig), await logged_in(rig), {"Authorization": "Bearer s3cret"}
    assert await ask(consumer, b"SUB t c\n") == "OK"
    assert (await rig.http("POST /pub?topic=t", b"x", bearer)).status == 200
    auth_server.answers["s3cret"] = grant("other")
    assert await ask(producer, wire.pub("t", b"x")) == "OK"
    assert (await rig.http("POST /pub?topic=t", b"x", bearer)).status == 200
    skip_ahead(10)
    assert (await ask(consumer, b"")).code == (await ask(producer, wire.pub("t", b"x"))).code == "E_UNAUTHORIZED"
    assert (await rig.http("POST /mpub?topic=t", b"x", bearer)).status == 403


async def test_an_outage_refuses_new_commands_but_keeps_subscribers(idle_rig, auth_server):
    auth_server.answers["s3cret"] = grant(ttl=10)
    rig = await idle_rig.start(auth_http_addresses=auth_server.address)
    producer, consumer = await logged_in(rig), await logged_in(rig)
    assert await ask(consumer, b"SUB t c\n") == "OK"
    auth_server.server_close()
    skip_ahead(10)
    assert (await ask(producer, wire.pub("t", b"x"))).code == "E_AUTH_FAILED"
    assert await ask(consumer, b"CLS\n") == "CLOSE_WAIT"


async def test_a_crowd_is_not_timed_out_by_our_own_queue_nor_held_up_by_a_hung_server(idle_rig, monkeypatch):
    async def answer(self, url, kind, post):
        await trio.sleep(math.inf if "hung" in url else 1)
        return decode_like_go(json.dumps(grant()).encode(), kind)

    monkeypatch.setattr(Web, "_ask", answer)
    rig = await idle_rig.start(auth_http_addresses=["hung.test:1", "slow.test:1"])
    crowd = [await rig.connect(b"  V2AUTH\n" + wire.sized(b"s3cret")) for _ in range(300)]
    await trio.sleep(12)
    assert all("permission_count" in client.replies[0] for client in crowd)


@pytest.mark.parametrize("address", ["u:hidden@a:1", "https://u:hidden@a:1", "http://a:1?key=hidden"])
def test_no_password_is_shown(address):
    assert redact(address).endswith("a:1") and "hidden" not in redact(address)


async def test_publishes_with_one_secret_share_one_question(idle_rig, auth_server):
    rig = await idle_rig.start(auth_http_addresses=auth_server.address)
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(rig.http, "POST /pub?topic=t", b"x", {"Authorization": "Bearer s3cret"})
    assert ((await rig.topic())["depth"], len(auth_server.requests)) == (10, 1)


async def test_with_auth_on_http_is_no_back_door(idle_rig, auth_server):
    rig = await idle_rig.start(auth_http_addresses=auth_server.address, http_trusted_cidr="127.0.0.8/30")
    for path in ("/pub", "/mpub"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic s3cret"}):
            assert (await rig.http(f"POST {path}?topic=t", b"", headers)).status == 401
    for method, path in GUARDED:
        reply = await rig.http(f"{method} {path}?topic=t&channel=c", headers={"Authorization": "Bearer s3cret"})
        assert reply.status == 403 and "--http-trusted-cidr" in reply.json["message"], path
    assert await rig.topics() == {}
    for path in ("/ping", "/info", "/stats", "/metrics"):
        await rig.ok(f"GET {path}")
    for trusted in (Peer("127.0.0.9", 1), Peer()):
        assert (await rig.http("POST /topic/create?topic=t", peer=trusted)).status == 200


def test_whatever_is_not_a_get_is_guarded():
    assert all(
        method == "GET" and "peek" not in path
        for (method, path), route in ROUTES.items()
        if route.access is Access.OPEN
    )


@pytest.mark.parametrize(
    ("headers", "may_change", "may_read"),
    [
        ({}, True, True),
        ({"Origin": "http://127.0.0.1:4151"}, True, True),
        ({"Host": "localhost:4151", "Sec-Fetch-Site": "same-origin"}, True, True),
        ({"Host": "[::1]:4151"}, True, True),
        ({"Host": "nsqd:4151"}, True, True),
        ({"Host": "queue.example.test", "Origin": "https://queue.example.test"}, True, True),
        ({"Origin": "http://evil.test"}, False, False),
        ({"Origin": "http://127.0.0.1:8080"}, False, False),
        ({"Origin": "null"}, False, False),
        ({"Sec-Fetch-Site": "cross-site"}, False, False),
        ({"Sec-Fetch-Site": "same-site"}, False, False),
        # DNS rebinding. A browser's POST always has an Origin; its GET may have no mark at all.
        ({"Host": "evil.test:4151", "Origin": "http://evil.test:4151"}, False, False),
        ({"Host": "evil.test:4151"}, True, False),
        ({"Host": "127.0.0.1.evil.test"}, True, False),
    ],
)
async def test_another_sites_page_can_neither_change_nor_read(idle_rig, headers, may_change, may_read):
    rig = await idle_rig.start(http_allowed_host="queue.example.test")
    await rig.create()
    for line in ("POST /pub?topic=t", "POST /topic/pause?topic=t", "PUT /config/log_level"):
        body = None if "pause" in line else b"info"
        assert (await rig.http(line, body, headers)).status == (200 if may_change else 403)
    assert (await rig.http("GET /topic/peek?topic=t", headers=headers)).status == (200 if may_read else 403)
