import json
import ssl
import zlib

import pytest
import snappy
import trio
from hypothesis import given
from hypothesis import strategies as st

from trio_nsqd.net.deflate import Deflate
from trio_nsqd.net.snappy import Snappy
from trio_nsqd.options import StartupError

from . import fuzz, wire
from .rig import ClientWire, exchange

COMPRESSIONS = ["snappy", "deflate"]


@pytest.fixture(autouse=True)
def no_threads(monkeypatch):
    """The virtual clock would not wait for the thread that deflates."""

    async def inline(function, *arguments):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    monkeypatch.setattr(trio.to_thread, "run_sync", inline)


async def upgraded(rig, compression="", context=None, behind=b""):
    """TLS on this side is Trio's, so that ours is tested against another."""
    client = rig.dial()
    asked = {"feature_negotiation": True, "tls_v1": bool(context), compression or "plain": True}
    await client.write(b"  V2" + wire.identify(**asked) + behind)
    size = int.from_bytes(await client.wire.stream.receive_some(4))
    assert json.loads((await client.wire.stream.receive_some(size))[4:])["tls_v1"] == bool(context)
    if context:
        client.wire = ClientWire(trio.SSLStream(client.wire.stream, context, server_hostname="localhost"))
        assert await client.wire.stream.receive_some(10) == b"\0\0\0\6\0\0\0\0OK"
    if compression:
        client.wire.start_compression(compression)
        assert await client.next_frames() == ["OK"]
    rig.nursery.start_soon(client.read)
    return client


@pytest.mark.parametrize("compression", ["", *COMPRESSIONS])
@pytest.mark.parametrize("tls", [False, True])
async def test_each_alone_and_over_tls(idle_rig, certificates, compression, tls):
    rig = await idle_rig.start(**certificates.options)
    client = await upgraded(rig, compression, certificates.context() if tls else None)
    bodies = [b"a", bytes(900_000), bytes(range(256)) * 800]
    assert await client.say(wire.mpub("t", bodies) + b"SUB t c\nRDY 9\n") == ["OK", "OK"]
    assert wire.bodies(await client.finish_all()) == bodies
    (stats,) = (await rig.channel())["clients"]
    assert (stats["finish_count"], stats["tls_version"]) == (3, "TLS1.3" * tls)
    assert [name for name in COMPRESSIONS if stats[name]] == [compression] * bool(compression)


async def test_plaintext_ahead_of_tls_is_never_run(idle_rig, certificates):
    rig = await idle_rig.start(**certificates.options, tls_required=True)
    client = await upgraded(rig, context=certificates.context(), behind=wire.pub("smuggled", b"x"))
    assert await client.say(wire.pub("t", b"x")) == ["OK"]
    assert list(rig.node.broker.topics) == ["t"]


@pytest.mark.parametrize(
    ("required", "tcp", "http"), [("false", True, 200), ("tcp-https", False, 200), ("true", False, 403)]
)
async def test_tls_required(idle_rig, certificates, required, tcp, http):
    rig = await idle_rig.start(**certificates.options, tls_required=required)
    replies = await (await rig.connect()).say(wire.pub("t", b"x"))
    assert replies == ["OK" if tcp else "E_INVALID cannot PUB in current state (TLS required)"]
    reply = await rig.http("GET /ping")
    assert reply.status == http and (http == 200 or reply.json["message"] == "TLS_REQUIRED")
    secure = ClientWire(
        trio.SSLStream(rig.dial_http(secure=True).stream, certificates.context(), server_hostname="localhost")
    )
    assert (await exchange(secure, "GET /ping")).body == b"OK"


@pytest.mark.parametrize("policy", ["require", "require-verify"])
async def test_client_certificates_guard_tcp_and_bodies(idle_rig, certificates, policy):
    rig = await idle_rig.start(**certificates.options, tls_client_auth_policy=policy, tls_required="tcp-https")
    with pytest.raises(trio.BrokenResourceError):
        await upgraded(rig, context=certificates.context())
    context = certificates.context(with_certificate=True)
    assert await (await upgraded(rig, context=context)).say(wire.pub("t", b"x")) == ["OK"]

    refusal = await rig.http("GET /topic/peek?topic=t")
    assert refusal.status == 403 and b"--http-trusted-cidr" in refusal.body
    secure = ClientWire(trio.SSLStream(rig.dial_http(secure=True).stream, context, server_hostname="localhost"))
    assert len((await exchange(secure, "GET /topic/peek?topic=t")).json["messages"]) == 1


async def test_minimum_version(idle_rig, certificates):
    rig, context = await idle_rig.start(**certificates.options), certificates.context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    await upgraded(rig, context=context)
    await rig.restart(tls_min_version="tls1.3")
    with pytest.raises(trio.BrokenResourceError):
        await upgraded(rig, context=context)


async def test_a_stalled_handshake_is_dropped(idle_rig, certificates):
    client = await (await idle_rig.start(**certificates.options)).connect()
    await client.say(wire.identify(feature_negotiation=True, tls_v1=True, heartbeat_interval=1000))
    await trio.sleep(5)
    assert client.closed and not client.replies


async def test_a_connection_is_upgraded_once(rig):
    client = await upgraded(rig, "snappy")
    (error,) = await client.say(wire.identify(feature_negotiation=True, snappy=True))
    assert error.code == "E_IDENTIFY_FAILED"


@pytest.mark.parametrize(
    "options", [{"tls_required": True}, {"tls_client_auth_policy": "require"}, {"tls_cert": "/none"}]
)
async def test_tls_that_cannot_work_refuses_to_start(idle_rig, options):
    with pytest.raises(StartupError, match="--tls-cert"):
        await idle_rig.start(**options)


@pytest.mark.parametrize("compression", COMPRESSIONS)
async def test_fins_count_though_plain_bytes_follow(rig, compression):
    """That is how nsqjs closes."""
    await rig.publish([b"a", b"b"])
    client = await upgraded(rig, compression)
    await client.say(b"SUB t c\nRDY 9\n")
    await client.wire.stream.send_all(client.wire._layers[0].encode(wire.fin(client.take())) + b"CLS\n")
    await client.close()
    assert await rig.counts() == {}


@pytest.mark.parametrize("compression", COMPRESSIONS)
async def test_a_bomb_is_refused_at_the_line_limit(rig, compression):
    client = await upgraded(rig, compression)
    assert await client.say(bytes(20 << 20)) == ["E_INVALID command line longer than 16384 bytes"]


def test_compression_agrees_with_other_libraries():
    data = b"".join(wire.numbered(30_000, 12))
    assert snappy.StreamDecompressor().decompress(Snappy().encode(data)) == data
    assert zlib.decompressobj(-15).decompress(Deflate(6).encode(data)) == data
    tiny = b"".join(snappy.StreamCompressor().add_chunk(piece) for piece in fuzz.pieces(data[:999], 3))
    assert fuzz.decode(Snappy(), [tiny + b"\xfe\x02\0\0..", Snappy().encode(bytes(9 << 20))]) == data[:999] + bytes(
        9 << 20
    )


def test_a_wrong_snappy_checksum_ends_the_stream():
    layer, chunk = Snappy(), Snappy().encode(b"PUB t")
    assert fuzz.decode(layer, [chunk[:-1] + b"u"]) == b""
    assert layer.ended


@given(st.sampled_from(COMPRESSIONS), st.lists(st.binary(max_size=300), max_size=4), st.binary(), st.integers(1, 99))
def test_decompression_keeps_what_precedes_junk(name, sent, junk, step):
    fuzz.decompression_keeps_what_precedes_junk(name, sent, junk, step)


@given(st.binary(max_size=200), st.integers(1, 99))
def test_deflate_agrees_with_zlib(data, step):
    fuzz.deflate_agrees_with_zlib(data, step)
