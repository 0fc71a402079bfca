"""Odd paths, delays past their limit, odd disks and clocks."""

import errno
import fcntl
import os
import socket
from contextlib import suppress

import pytest
import trio

from trio_nsqd.daemon import Options, StartupError, open_daemon

from . import wire
from .process import Client, Process, eventually, nsq_program, request


@pytest.mark.parametrize(
    ("line", "status", "location"),
    [
        ("GET //stats?format=json", 301, "/stats?format=json"),
        ("GET /stats/", 301, "/stats"),
        ("GET /a/../PING", 301, "/ping"),
        ("GET //config/log_level", 301, "/config/log_level"),
        ("POST //pub?topic=t%23ephemeral&x=%0D%0Ay", 307, "/pub?topic=t%23ephemeral&x=%0D%0Ay"),
        ("POST /channel//empty?topic=a&topic=b", 307, "/channel/empty?topic=a&topic=b"),
        ("GET //example.test/stats", 404, None),
    ],
)
async def test_an_unclean_path_is_redirected_as_by_nsqd(rig, line, status, location):
    reply = await rig.http(line)
    assert (reply.status, reply.headers.get("location")) == (status, location)


async def test_a_refused_delay_names_its_flag(rig):
    (error,) = await (await rig.connect()).say(wire.dpub("t", 3_600_001, b"x"))
    assert error.startswith("E_INVALID DPUB timeout 3600001 out of range 0-3600000") and "--max-defer-timeout" in error
    assert "--max-defer-timeout" in (await rig.http("POST /pub?topic=t&defer=3600001", b"x")).json["detail"]


async def test_a_shortened_delay_names_its_flag_once_a_minute(idle_rig, caplog):
    rig = await idle_rig.start(max_req_timeout="100s")
    consumer = await rig.consumer()
    await rig.publish(wire.numbered(5))
    for lines in (1, 2):
        for message in consumer.take():
            assert await consumer.say(wire.req([message], 10**7)) == []
        assert caplog.text.count("--max-req-timeout") == lines
        await trio.sleep(101)


async def test_ping_recovers_from_one_publish_that_was_too_large(rig):
    await rig.publish([b"x"])
    rig.disk.capacity += rig.options.min_free_disk + 500_000 - rig.disk.free()
    await trio.sleep(1)
    for publish_again in (True, False):
        assert (await rig.http("POST /pub?topic=t", bytes(1 << 20))).json["message"] == "DISK_FULL"
        if publish_again:
            await rig.publish([b"small"])
        else:
            await trio.sleep(10)
        await rig.ok("GET /ping")


async def test_a_message_stamped_in_the_future_does_not_block_expiry(idle_rig):
    rig = await idle_rig.start(ttl="10s")
    await rig.create("t", "c")
    rig.wall_offset += 3600
    await rig.publish([b"future"])
    rig.wall_offset -= 3600
    await rig.publish(wire.numbered(100))
    await trio.sleep(9)
    assert await rig.counts() == {"ready": 101}
    await trio.sleep(6)
    await rig.publish([b"fresh"])
    await trio.sleep(6)
    assert wire.bodies(await rig.drain()) == [b"fresh"] and (await rig.channel())["dropped"] == {"ttl": 101}


async def publish_on_real_files(folder):
    async with open_daemon(Options(data_path=folder, tcp_address="", http_address="127.0.0.1:0")) as daemon:
        return await trio.to_thread.run_sync(request, daemon.http_address, "POST /pub?topic=t", b"x")


def test_a_file_system_that_reports_no_size_is_not_full(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((512, 512, 0, 0, 0, 0, 0, 0, 0, 255)))
    assert trio.run(publish_on_real_files, tmp_path) == (200, b"OK")


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EIO])
def test_fsync_stands_in_only_where_macos_has_no_full_sync(tmp_path, monkeypatch, code):
    synced = []

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", synced.append)
    reply = None
    with suppress(StartupError):
        reply = trio.run(publish_on_real_files, tmp_path)
    assert (reply, bool(synced)) == (((200, b"OK"), True) if code == errno.ENOTSUP else (None, False))


def test_a_node_without_http_is_registered(spawn, tmp_path):
    listen = ["--tcp-address=127.0.0.1:0", "--http-address=127.0.0.1:0"]
    lookupd = spawn(command=[nsq_program("nsqlookupd"), "--broadcast-address=127.0.0.1"], listen=listen, data=None)
    flags = ["--http-address=", "--broadcast-address=127.0.0.1", f"--lookupd-tcp-address={lookupd.tcp}"]
    daemon = Process(tmp_path / "data", flags, listen=listen[:1]).launch()
    try:
        (node,) = eventually(lambda: lookupd.ok("GET /nodes")["producers"])
        assert Client(f"127.0.0.1:{node['tcp_port']}").ask(wire.pub("t", b"x")) == "OK"
    finally:
        daemon.kill()


async def test_a_node_without_a_tcp_port_says_why_nsqlookupd_will_not_take_it(idle_rig, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig = await idle_rig.start(lookupd_tcp_addresses=[f"127.0.0.1:{closed.getsockname()[1]}"])
        await rig.restart(broadcast_tcp_port=1)
        await rig.stop()
    assert caplog.text.count("set --broadcast-tcp-port") == 1
