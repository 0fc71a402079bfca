"""How an auth server's statuses, redirects and patterns are read."""

import ssl
import time

import pytest
import trio

from trio_nsqd.integrations.patterns import searcher

from . import wire
from .auth_server import AuthServer, Handler, grant
from .test_access import ask, logged_in, skip_ahead


class Scripted(Handler):
    """It gives the status and Location in the server's `script` for a path, and otherwise the usual answer."""

    def answer(self, fields):
        if not (step := self.server.script.get(self.path.partition("?")[0])):
            return super().answer({"secret": [""]} | fields)
        self.server.requests.append((self.command, self.path, fields))
        self.send_response(step[0])
        self.send_header("Location", step[1].format(query=self.path.partition("?")[2]))
        self.end_headers()


@pytest.fixture
def auth_server():
    with AuthServer(Scripted) as server:
        server.script = {}
        yield server


async def publish(rig):
    return (await rig.http("POST /pub?topic=t", b"x", {"Authorization": "Bearer s3cret"})).status


@pytest.mark.parametrize("status", [400, 401, 403, 404, 408, 429, 500, 503])
async def test_only_a_refusal_drops_a_subscriber(idle_rig, auth_server, caplog, status):
    auth_server.answers["s3cret"] = grant(ttl=10)
    consumer = await logged_in(await idle_rig.start(auth_http_addresses=auth_server.address))
    assert await ask(consumer, b"SUB t c\n") == "OK"
    auth_server.script["/auth"] = status, ""
    skip_ahead(10)
    with trio.fail_after(10):
        while f"status {status}" not in caplog.text:
            await trio.sleep(0.002)
    if status in (401, 403):
        assert (await ask(consumer, b"")).code == "E_AUTH_FAILED"
    else:
        assert await ask(consumer, b"CLS\n") == "CLOSE_WAIT"


@pytest.mark.parametrize(
    ("method", "status", "then", "outcome"),
    [("get", 301, "GET", 200), ("post", 307, "POST", 200), ("post", 308, "POST", 200), ("post", 302, "GET", 401)],
)
async def test_a_redirect_is_followed_as_go_follows_it(idle_rig, auth_server, method, status, then, outcome):
    auth_server.script["/auth"] = status, "/auth/?{query}"
    rig = await idle_rig.start(auth_http_addresses=auth_server.address, auth_http_request_method=method)
    assert await publish(rig) == outcome
    assert auth_server.requests[1][:2] == (then, "/auth/")


async def test_redirects_come_to_an_end(idle_rig, auth_server, caplog):
    auth_server.script["/auth"] = 302, "/auth?{query}"
    assert await publish(await idle_rig.start(auth_http_addresses=auth_server.address)) == 401
    assert len(auth_server.requests) == 10 and "too many times" in caplog.text and "s3cret" not in caplog.text


async def test_a_redirect_may_lead_to_https_but_not_from_it(idle_rig, auth_server, certificates, caplog):
    (context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)).load_cert_chain(certificates.server)
    with AuthServer(Scripted, context) as secure:
        auth_server.script["/auth"] = 307, f"https://{secure.address}/auth?{{query}}"
        secure.script = {"/auth": (307, f"http://{auth_server.address}/plain?{{query}}")}
        rig = await idle_rig.start(auth_http_addresses=auth_server.address, tls_root_ca_file=certificates.ca)
        assert await publish(rig) == 401
        assert len(auth_server.requests) == 1 and "redirected from HTTPS" in caplog.text
        secure.script.clear()
        assert await publish(rig) == 200


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        (r"^orders\.[\w-.]+(#ephemeral)?$", "orders.eu-1#ephemeral", "orders_eu"),
        (r"\A[[:alpha:][:digit:]]{2,3}\z", "a1", "a-1"),
        (r"^[^[:upper:]]\pL\p{Lu}\P{Ll}$", "aaA1", "aaa1"),
        (r"^\Qa.b\E+$", "a.bb", "axb"),
        (r"^\x61\x{62}\143[\x30-\071]$", "abc7", "abc"),
        (r"^(?P<one>a(?i)b|c)d$", "Cd", "aBD"),
        (r"(?iU)^a+?(?-i:b)$", "AAb", "AAB"),
        (r"^[]a&&b-]+$", "a-b", "c"),
        (r"^ab{,2}$", "ab{,2}", "ab"),
        (r"^(?:orders){e<=1}$", "orders{e<=1}", "orderz"),
    ],
)
def test_a_pattern_means_what_it_means_in_go(pattern, matched, unmatched):
    assert searcher(pattern)(matched) and not searcher(pattern)(unmatched)


@pytest.mark.parametrize(
    "pattern",
    [
        *("*", "a**", "a++", "a{1001}", "a{2,1}", "(a{100}){100}"),
        *("(?=a)", "(?<!a)", "(?>a)", "(?x)a", "(?#a)", "(*F)", "(", ")"),
        *("[", "[]", "[b-a]", r"[a-\d]", "[[:bogus:]]"),
        *(r"(a)\1", r"a\Z", r"\h", r"\p{Bogus}", r"\x{110000}", r"\xZ", "\\"),
    ],
)
def test_what_go_refuses_is_refused(pattern):
    with pytest.raises(ValueError):
        searcher(pattern)


async def test_a_pattern_that_would_take_for_ever_denies(idle_rig, auth_server, caplog):
    auth_server.answers["s3cret"] = grant("(a|aa)+$")
    client = await logged_in(await idle_rig.start(auth_http_addresses=auth_server.address))
    started = time.process_time()
    assert (await ask(client, wire.pub("a" * 63 + "-", b"x"))).code == "E_UNAUTHORIZED"
    assert time.process_time() - started < 1 and "too long to match" in caplog.text
