"""The real daemon on memory streams, a fake disk and Trio's clock."""

import json
from contextlib import asynccontextmanager, suppress
from functools import partial

import attrs
import h11
import trio
import trio.testing

from trio_nsqd.daemon import open_node
from trio_nsqd.http.server import serve_http
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.wire import Wire
from trio_nsqd.options import Options
from trio_nsqd.tcp.connection import serve_tcp

from . import wire
from .fake_disk import FakeDisk
from .memory import MemorySelector, stream_pair

MOMENT = 0.02  # enough for the fake disk to do all it has been asked
LOCAL = Peer("127.0.0.1", 50000)
YEAR_2027 = 1_798_761_600


class ClientWire(Wire):
    """The daemon's TLS and compression, for a client that reads by waiting."""

    async def receive(self):
        while (data := self._stack.read()) is None:
            if not (data := await self.stream.receive_some()):
                return b""
            self._stack.feed(data)
        return data

    async def send(self, data):
        await self.stream.send_all(self._stack.encode(data) if data else data)


class Client:
    """Reads in the background, once told to, and keeps what has come."""

    def __init__(self, stream, scope, server_stream=None):
        self.wire, self.server_scope, self.server_stream = ClientWire(stream), scope, server_stream
        self.replies, self.messages, self.closed = [], [], False
        self.answers_heartbeats = True
        self._buffer = bytearray()
        self._lock = trio.Lock()

    async def next_frames(self):
        while not (frames := wire.take_frames(self._buffer)):
            data = b""
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                data = await self.wire.receive()
            if not data:
                self.closed = True
                break
            self._buffer += data
        return frames

    async def read(self, on_frame=None):
        while frames := await self.next_frames():
            for frame in frames:
                if frame == "_heartbeat_" and self.answers_heartbeats:
                    await self.write(b"NOP\n")
                elif on_frame:
                    on_frame(frame)
                else:
                    (self.messages if isinstance(frame, wire.Message) else self.replies).append(frame)

    async def write(self, data):
        async with self._lock:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self.wire.send(data)

    async def say(self, data=b""):
        """Send, wait a moment, and return the replies since the last call."""
        await self.write(data)
        await trio.sleep(MOMENT)
        replies, self.replies = self.replies, []
        return replies

    def take(self):
        messages, self.messages = self.messages, []
        return messages

    async def finish_all(self):
        """Until no more come."""
        finished = []
        while True:
            await self.say(wire.fin(messages := self.take()))
            finished += messages
            if not self.messages:
                return finished

    async def close(self):
        await self.wire.stream.aclose()
        await trio.sleep(MOMENT)


@attrs.frozen
class Reply:
    status: int
    body: bytes
    headers: dict

    @property
    def json(self):
        return json.loads(self.body)


async def exchange(stream, line, body=None, headers=None, chunked=False):
    """One request over a `Wire`, through h11, which also judges the response's form."""
    method, target = line.split(" ", 1)
    framing = {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": str(len(body or b""))}
    fields = {"Host": "127.0.0.1:4151"} | framing | (headers or {})
    http = h11.Connection(h11.CLIENT)
    events = (
        h11.Request(method=method, target=target, headers=list(fields.items())),
        h11.Data(body or b""),
        h11.EndOfMessage(),
    )
    await stream.send(b"".join(map(http.send, events)))
    parts = []
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await stream.receive())
        elif isinstance(event, h11.Response):
            head = event
        else:
            parts.append(event.data)
    return Reply(head.status_code, b"".join(parts), {name.decode(): value.decode() for name, value in head.headers})


class Rig:
    def __init__(self, nursery, disk=None):
        self.nursery, self.disk = nursery, disk or FakeDisk()
        self.options = Options()
        self.wall_offset = YEAR_2027
        self.node = None
        self.lending = True  # whether readers lend their handlers to a poller, as on Linux
        self.busy = False  # what the poller makes of the event loop's load
        self.expected_errors = ()  # with which the daemon may stop by itself; `error` then has the one

    def wall_ns(self):
        return round((trio.current_time() + self.wall_offset) * 1e6) * 1000

    async def start(self, **options):
        self.options = attrs.evolve(self.options, **options)
        await self.nursery.start(self._serve)
        return self

    async def _serve(self, task_status):
        self.stopped = stopped = trio.Event()
        self.error = None
        self._selector = MemorySelector(self.busy)
        node = open_node(self.options, self.disk, self.wall_ns, self._selector if self.lending else None)
        with trio.CancelScope() as self._scope:
            try:
                async with node as (self.node, self._connections):
                    task_status.started()
                    await trio.sleep_forever()
            except self.expected_errors as error:
                self.error = error
        stopped.set()

    async def stop(self):
        self._scope.cancel()
        await self.stopped.wait()

    async def restart(self, image=None, downtime=0, **options):
        """Cleanly, unless given the image of a crash."""
        await self.stop()
        self.wall_offset += downtime
        self.disk = image or self.disk
        await self.start(**options)

    async def kill(self, **options):
        await self.restart(self.disk.after_kill(), **options)

    async def cut_power(self, **options):
        await self.restart(self.disk.after_power_cut(), **options)

    def dial(self, serve=serve_tcp, peer=LOCAL, lockstep=False, capacities=()):
        """A client that does not read yet. With `lockstep`, the daemon's writes wait for it."""
        ours, theirs = stream_pair(*((4096, 0) if lockstep else capacities))
        self._selector.know(theirs)
        scope = trio.CancelScope()

        async def handle(node):
            with scope:
                await serve(node, theirs, peer)

        self._connections.start_soon(handle, self.node)
        return Client(ours, scope, theirs)

    def dial_http(self, peer=LOCAL, secure=False, lockstep=False):
        return self.dial(partial(serve_http, secure=secure), peer, lockstep).wire

    async def connect(self, magic=b"  V2"):
        client = self.dial()
        self.nursery.start_soon(client.read)
        await client.write(magic)
        return client

    async def consumer(self, topic="t", channel="c", ready=2500, **identify):
        client = await self.connect()
        hello = wire.identify(**identify) + f"SUB {topic} {channel}\nRDY {ready}\n".encode()
        assert await client.say(hello) == ["OK", "OK"]
        return client

    async def publish(self, bodies, topic="t", defer=0):
        query = f"topic={topic.replace('#', '%23')}&binary=1&defer={defer}"
        await self.ok(f"POST /mpub?{query}", len(bodies).to_bytes(4) + b"".join(map(wire.sized, bodies)))
        await trio.testing.wait_all_tasks_blocked()

    async def http(self, line, body=None, headers=None, chunked=False, peer=LOCAL):
        stream = self.dial_http(peer)
        async with stream.stream:
            return await exchange(stream, line, body, headers, chunked)

    async def ok(self, line, body=None):
        reply = await self.http(line, body)
        assert reply.status == 200, reply
        return (
            reply.json
            if reply.body.startswith((b"{", b"[")) and "json" in reply.headers["content-type"]
            else reply.body
        )

    async def create(self, topic="t", *channels):
        await self.ok(f"POST /topic/create?topic={topic}")
        for channel in channels:
            await self.ok(f"POST /channel/create?topic={topic}&channel={channel}")

    async def topics(self):
        return {topic["topic_name"]: topic for topic in (await self.ok("GET /stats?format=json"))["topics"]}

    async def topic(self, name="t"):
        return (await self.topics())[name]

    async def channel(self, name="c", topic="t"):
        return next(channel for channel in (await self.topic(topic))["channels"] if channel["channel_name"] == name)

    async def counts(self, name="c", topic="t"):
        """Those of a channel's four states that have any messages."""
        channel = await self.channel(name, topic)
        keys = {"ready": "depth", "in_flight": "in_flight_count", "deferred": "deferred_count", "dead": "dead_count"}
        return {state: channel[key] for state, key in keys.items() if channel[key]}

    async def drain(self, topic="t", channel="c"):
        client = await self.consumer(topic, channel)
        messages = await client.finish_all()
        await client.close()
        return messages


@asynccontextmanager
async def open_rig(disk=None):
    async with trio.open_nursery() as nursery:
        yield Rig(nursery, disk)
        nursery.cancel_scope.cancel()
