"""In users' programs and tests."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest
import trio

from trio_nsqd import Options, StartupError, open_daemon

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
