"""In users' programs and tests."""

import asyncio
import os
import subprocess
import sys
import threading

import anyio
import pytest
import trio

from trio_nsqd import Options, StartupError, open_daemon
from trio_nsqd.client import Invalid, Refused, open_consumer

from . import wire
from .process import Client, eventually, request


def test_the_fixture_serves_a_sync_test(nsqd):
    assert Client(nsqd.tcp_address).ask(wire.pub("t", b"x")) == "OK"
    assert request(nsqd.http_address, "GET /ping") == (200, b"OK")


def test_the_fixture_serves_asyncio(nsqd):
    async def publish():
        reader, writer = await asyncio.open_connection(*nsqd.tcp_address.split(":"))
        writer.write(b"  V2" + wire.pub("t", b"x"))
        reply = await reader.readexactly(10)
        writer.close()
        return reply

    assert asyncio.run(publish()).endswith(b"OK")


@pytest.mark.parametrize("nsqd_options", [{"max_msg_size": 1}])
async def test_the_fixture_serves_trio_and_takes_options(nsqd):
    host, port = nsqd.tcp_address.split(":")
    async with await trio.open_tcp_stream(host, int(port)) as stream:
        await stream.send_all(b"  V2" + wire.pub("t", b"xx"))
        assert b"too big 2 > 1" in await stream.receive_some()


def use_every_plain_method(nsqd):
    addresses = nsqd.tcp_address, nsqd.http_address
    assert nsqd.received("t") == []
    nsqd.publish("t", b"a", b"b")
    nsqd.restart(max_msg_size=5)
    assert (nsqd.tcp_address, nsqd.http_address) == addresses
    with pytest.raises(Invalid, match="max-msg-size"):
        nsqd.publish("t", b"too large")
    assert nsqd.received("t") == [b"a", b"b"]
    with pytest.raises(StartupError):
        nsqd.reload(Options(tls_cert="missing.pem", tls_key="missing.pem"))
    nsqd.reload(Options())
    assert not nsqd.draining
    nsqd.drain()
    assert nsqd.draining
    with pytest.raises(Refused, match="DRAINING"):
        nsqd.publish("t", b"c")


def test_every_method_of_the_fixture_works_in_a_sync_test(nsqd):
    use_every_plain_method(nsqd)
    with pytest.raises(TimeoutError, match="unfinished"):
        nsqd.wait_drained(timeout=0.01)
    request(nsqd.http_address, "POST /topic/empty?topic=t")
    assert nsqd.wait_drained() is None


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_every_method_of_the_fixture_works_in_an_async_test(nsqd, library):
    handled = []

    async def handle(message):
        handled.append(message.body)

    async def test():
        use_every_plain_method(nsqd)
        async with open_consumer("t", "c", nsqd=nsqd.tcp_address) as consumer, anyio.create_task_group() as tasks:
            tasks.start_soon(consumer.run, handle)
            await nsqd.wait_drained()
            consumer.stop()

    anyio.run(test, backend=library)
    assert handled == nsqd.received("t") == [b"a", b"b"]


def test_received_shows_every_message_in_order_and_takes_none(nsqd):
    many = wire.numbered(2500)
    nsqd.publish("t", b"first")
    nsqd.publish("t", b"next week", delay=3000)
    request(nsqd.http_address, "POST /mpub?topic=t", b"\n".join(many))
    assert nsqd.received("t") == [b"first", b"next week", *many]
    consumer = Client(nsqd.tcp_address)
    assert consumer.ask(b"SUB t c\nRDY 1\n") == "OK"
    assert (first := consumer.ask()).body == b"first" and first.attempts == 1
    assert consumer.ask(wire.fin([first])).body == many[0]
    nsqd.restart()
    assert nsqd.received("t") == [b"first", b"next week", *many]
    assert nsqd.received("other") == []
    assert b"other" not in request(nsqd.http_address, "GET /stats")[1]


def test_the_plugin_imports_nothing_heavy():
    script = "import pytest, sys; old = {*sys.modules}; import trio_nsqd.testing; print(*sorted({*sys.modules} - old))"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"trio_nsqd", b"trio_nsqd.testing"]


async def test_open_daemon_lets_errors_out_as_they_are_and_leaves_nothing_behind(tmp_path):
    options = Options(data_path=tmp_path, tcp_address="127.0.0.1:0", http_address="127.0.0.1:0")
    await trio.to_thread.run_sync(int)
    descriptors = set(os.listdir("/proc/self/fd"))
    with pytest.raises(KeyError):
        async with open_daemon(options) as nsqd:
            await trio.to_thread.run_sync(request, nsqd.http_address, "POST /pub?topic=t", b"x")
            with pytest.raises(StartupError, match="in use"):
                async with open_daemon(options):
                    pass
            raise KeyError
    assert set(os.listdir("/proc/self/fd")) <= descriptors
    eventually(lambda: all(thread.name != "trio-nsqd disk" for thread in threading.enumerate()))
    with trio.CancelScope() as scope:
        async with open_daemon(options) as nsqd:
            assert (
                b'"depth":1' in (await trio.to_thread.run_sync(request, nsqd.http_address, "GET /stats?format=json"))[1]
            )
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught
