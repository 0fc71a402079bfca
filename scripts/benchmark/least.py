"""The least that a broker of our shape can do, to show what Python, Trio and the kernel cost by themselves.

It has our sockets, parser and framing, a reader and a pump for each connection, and one write for each batch
before its OK. It has no checksum, no messages in flight, no timers, limits or counters, and it could never
read its file back. It serves the benchmark's generator and nothing else.
"""

import math
import os
import socket
import sys
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial

import trio

from trio_nsqd.net.certificates import server_context
from trio_nsqd.net.listeners import Acceptor
from trio_nsqd.net.wire import Wire
from trio_nsqd.options import Options
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.bodies import Limits
from trio_nsqd.protocol.parser import Parser
from trio_nsqd.storage.workers import Workers
from trio_nsqd.wakeup import Wakeup

FLAGS = dict(flag.removeprefix("--").split("=") for flag in sys.argv[1:])
RING = 16 << 20


class Topic:
    def __init__(self):
        self.bodies, self.publishers, self.consumers = [], [], deque()
        self.backlog, self.delivered = [], 0


topics, staged, work = defaultdict(Topic), {}, Wakeup()


async def commit():
    file, offset, workers = os.open(f"{FLAGS['data-path']}/ring", os.O_CREAT | os.O_WRONLY), 0, Workers(1)
    os.write(file, bytes(RING))
    os.fsync(file)

    def write_and_sync(data):
        os.pwrite(file, data, offset)
        os.fdatasync(file)

    while True:
        await work.wait()
        while staged:
            topic, _ = staged.popitem()
            bodies, publishers, topic.bodies, topic.publishers = topic.bodies, topic.publishers, [], []
            data, _ = frames.messages(bodies, 0, 0)
            if FLAGS["ack"] == "sync":
                await workers.run(partial(write_and_sync, data))
            else:
                os.pwrite(file, data, offset)
            offset = (offset + len(data)) % RING
            for wire in publishers:
                wire.send_nowait(frames.OK)
            if topic.consumers:
                topic.consumers.rotate()
                topic.consumers[0].send_nowait(data)
            else:
                topic.backlog += bodies


async def serve_tcp(stream, _):
    wire, parser, topic = Wire(stream), Parser(Limits(1 << 20, 5 << 20, 0)), None
    mailbox, receiver = trio.open_memory_channel(math.inf)

    async def pump():
        while True:
            await wire.send(await receiver.receive())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(pump)
        while data := await wire.receive():
            parser.feed(data)
            while command := parser.next():
                if command.verb in ("PUB", "MPUB"):
                    target = topics[command.topic]
                    target.bodies += command.bodies
                    target.publishers.append(wire)
                    if not staged:
                        work.ring()
                    staged[target] = None
                elif command.verb in ("FIN", "RDY"):
                    if (start := topic.delivered) < len(topic.backlog):
                        topic.delivered += len(command.ids) if command.verb == "FIN" else int(command.params[0])
                        mailbox.send_nowait(b"".join(topic.backlog[start : topic.delivered]))
                elif command.verb == "SUB":
                    topic = topics[command.params[0].decode()]
                    if not topic.consumers:
                        topic.backlog = [frames.message(body, 0, 0) for body in topic.backlog]
                    topic.consumers.append(mailbox)
                    wire.send_nowait(frames.OK)
                else:
                    wire.send_nowait(frames.response(b'{"snappy":true,"tls_v1":true}'))
                    if b"tls_v1" in command.body:
                        await wire.start_tls(server_context(Options(tls_cert=FLAGS["tls-cert"])))
                        wire.send_nowait(frames.OK)
                    if b"snappy" in command.body:
                        wire.start_compression("snappy")
                        wire.send_nowait(frames.OK)


async def serve_http(stream, _):
    async with stream:
        await stream.receive_some()
        await stream.send_all(b'HTTP/1.0 200 OK\r\n\r\n{"topics":[{"depth":0}]}')


async def quietly(serve, *arguments):
    with suppress(Exception):
        await serve(*arguments)


async def main():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(commit)
        acceptor = Acceptor(nursery, 0)
        for name, serve in (("tcp", serve_tcp), ("http", serve_http)):
            listener = socket.create_server(("127.0.0.1", int(FLAGS[f"{name}-address"].split(":")[1])))
            nursery.start_soon(acceptor.serve, listener, partial(quietly, serve))


trio.run(main)
