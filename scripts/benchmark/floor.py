"""What Trio and the kernel cost by themselves: a server that does nothing but answer each read."""

import math
import multiprocessing
import socket
import statistics
from contextlib import suppress

import trio

from trio_nsqd.net.stream import SocketStream

from . import load

EXCHANGES = 64_000


async def _answer(stream, pumped):
    send, receive = trio.open_memory_channel(math.inf)

    async def pump():
        async for data in receive:
            await stream.send_all(data)

    async with trio.open_nursery() as nursery, send:
        nursery.start_soon(pump)
        with suppress(trio.BrokenResourceError):
            while data := await stream.receive_some():
                send.send_nowait(data) if pumped else stream.send_nowait(data)


async def _serve(listener, connections, pumped):
    async with trio.open_nursery() as nursery:
        for _ in range(connections):
            nursery.start_soon(_answer, SocketStream(listener.accept()[0]), pumped)


class _Caller(load.Client):
    def __init__(self, port, count):
        super().__init__(port)
        self._left, self.done = count, False

    def start(self):
        self.send(bytes(200))

    def readable(self):
        self.receive()
        self._left -= 1
        self.done = not self._left
        if not self.done:
            self.start()


def _rate(connections, pumped):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(
            target=trio.run, args=(_serve, listener, connections, pumped)
        )
        server.start()
        callers = [_Caller(listener.getsockname()[1], EXCHANGES // connections) for _ in range(connections)]
        seconds, _ = load.drive(callers)
        load.close(callers)
        server.join()
    return EXCHANGES / seconds


def report(_names, runs):
    print("\n### Floor\n\n| A Trio server that only answers | Exchanges a second |\n|---|--:|")
    for title, *shape in [
        ("64 connections", 64, False),
        ("32 connections, through a memory channel and a pump", 32, True),
        ("One connection", 1, False),
    ]:
        print(f"| {title} | {statistics.median(_rate(*shape) for _ in range(runs)) / 1000:.0f}k |")
