"""Each part that we wrote ourselves, beside the one that Trio or a library offers."""

import socket
import ssl
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial

import trio
import trio.testing
import trustme
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from trio_nsqd.budget import Budget
from trio_nsqd.daemon import Options, open_daemon
from trio_nsqd.disk.workers import Workers
from trio_nsqd.integrations import prometheus
from trio_nsqd.net.poller import Epoll, Inlet, Poller
from trio_nsqd.net.stream import RECEIVE_SIZE, SocketStream
from trio_nsqd.net.tls import Tls
from trio_nsqd.wakeup import Wakeup

_SECONDS = 0.1


async def _time(step):
    """Microseconds for each call."""
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < _SECONDS:
        await step()
        calls += 1
    return elapsed / calls * 1e6


class _Event:
    """A Wakeup made of `trio.Event`."""

    def __init__(self):
        self._event = trio.Event()

    def ring(self):
        self._event.set()

    async def wait(self):
        await self._event.wait()
        self._event = trio.Event()


async def _wakeup(ours):
    there, back = (Wakeup() if ours else _Event() for _ in range(2))

    async def echo():
        while True:
            await there.wait()
            back.ring()

    async def step():
        there.ring()
        await back.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(echo)
        cost = await _time(step)
        nursery.cancel_scope.cancel()
    return cost


async def _thread(ours):
    with closing(Workers(1)) as workers:
        return await _time(partial(workers.run if ours else trio.to_thread.run_sync, int))


async def _send(ours):
    near, far = socket.socketpair()

    async def step():
        if ours:
            stream.send_nowait(b"OK")
        else:
            await stream.send_all(b"OK")
        far.recv(2)

    with far:
        async with SocketStream(near) as stream:
            return await _time(step)


class _NoTurns:
    def _nothing(self, *_):
        return False

    begin = is_long = judge_load_by = note_input = _nothing

    def end(self, saturated):
        return True


async def _reads(ours):
    pairs, arrived, complete = [socket.socketpair() for _ in range(64)], [], Wakeup()

    def handler(data):
        arrived.append(data)
        if len(arrived) == len(pairs):
            complete.ring()

    async def step():
        arrived.clear()
        for _, far in pairs:
            far.send(b"NOP\n")
        await complete.wait()

    async def serve(near):
        async with SocketStream(near) as stream:
            await inlet.serve(stream, handler)

    with ExitStack() as stack:
        epoll = stack.enter_context(closing(Epoll()))
        inlet = Poller(_NoTurns(), Budget(), epoll) if ours else Inlet(_NoTurns(), Budget())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(inlet.run)
            for near, far in pairs:
                stack.enter_context(far)
                nursery.start_soon(serve, near)
            cost = await _time(step)
            nursery.cancel_scope.cancel()
    return cost


async def _tls(ours):
    authority, data = trustme.CA(), bytes(RECEIVE_SIZE)
    serving, dialling = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("localhost").configure_cert(serving)
    authority.configure_trust(dialling)
    near, far = trio.testing.memory_stream_pair()
    server, client = Tls(serving, None), Tls(dialling, "localhost")
    stream = trio.SSLStream(near, serving, server_side=True)

    async def receive():
        if not ours:
            return await stream.receive_some(RECEIVE_SIZE)
        server.feed(await near.receive_some(RECEIVE_SIZE))
        return server.read()

    async def shake(layer, transport):
        while not layer.handshake():
            await transport.send_all(layer.encode(b""))
            layer.feed(await transport.receive_some())
        await transport.send_all(layer.encode(b""))

    async def step():
        await far.send_all(client.encode(data))
        left = len(data)
        while left:
            left -= len(await receive())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(shake, server, near) if ours else stream.do_handshake)
        nursery.start_soon(shake, client, far)
    return await _time(step)


class _Families(list):
    def collect(self):
        return self


async def _metrics(ours):
    topics = {f"t{number}": {"channels": {"c": {}}} for number in range(200)}
    with tempfile.TemporaryDirectory() as folder:
        async with open_daemon(
            Options(data_path=folder, tcp_address="127.0.0.1:0", http_address="127.0.0.1:0", topics=topics)
        ) as daemon:
            snapshot = await daemon._node.statistics(clients=False)
    families = _Families(text_string_to_metric_families(prometheus.render(snapshot).decode()))

    async def step():
        return prometheus.render(snapshot) if ours else generate_latest(families)

    return await _time(step)


_ROWS = {
    "`Wakeup` | `trio.Event` | Two tasks wake each other": _wakeup,
    "`Workers` | `trio.to_thread` | A call on a thread": _thread,
    "`send_nowait` | `send_all` | Send an `OK`": _send,
    "`Poller` | A task that awaits each read | Read from 64 connections": _reads,
    "`Tls` | `trio.SSLStream` | Encrypt and receive 256 kB": _tls,
    "`prometheus.render` | prometheus-client | Format 200 topics and their channels": _metrics,
}


def report(runs):
    print("\n| Ours | In place of | Work | µs, ours | µs, the other | Gain |\n|---|---|---|--:|--:|--:|")
    for title, measure in _ROWS.items():
        pairs = [(trio.run(measure, True), trio.run(measure, False)) for _ in range(runs)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        gain = statistics.median(other / own for own, other in pairs)
        print(f"| {title} | {ours:,.1f} | {theirs:,.1f} | {gain:.1f}x |", flush=True)
