"""Small daemons for the client's tests, on memory streams and a virtual clock, under asyncio or Trio.

The real daemon runs on Trio alone, and cannot be made to misbehave in all of these ways.
"""

import asyncio
import functools
import inspect
import itertools
import json
import math
import selectors
import struct
from collections import deque

import anyio
import anyio.lowlevel
import attrs
import httpx
import pytest
import trio
import trio.testing
from anyio.streams.buffered import BufferedByteReceiveStream

MOMENT = 0.001


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps whenever all tasks wait."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


def on_both(test):
    """Run an async test under each library. Its first parameter is a `World`."""

    async def main(monkeypatch, arguments):
        with anyio.fail_after(100_000):
            async with anyio.create_task_group() as tasks:
                world = World(tasks)
                monkeypatch.setattr(anyio, "connect_tcp", world.connect)
                monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda _: httpx.MockTransport(world.look_up))
                await test(world, **arguments)
                tasks.cancel_scope.cancel()
        assert len(anyio.get_running_tasks()) <= 3  # this one, and Trio's own

    @functools.wraps(test)
    def run(library, monkeypatch, **arguments):
        if library == "trio":
            trio.run(main, monkeypatch, arguments, clock=trio.testing.MockClock(autojump_threshold=0))
        else:
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                runner.run(main(monkeypatch, arguments))

    names = ["library", "monkeypatch", *list(inspect.signature(test).parameters)[1:]]
    run.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    del run.__wrapped__
    return pytest.mark.parametrize("library", ["asyncio", "trio"])(run)


class World:
    def __init__(self, tasks):
        self.tasks = tasks
        self.nodes, self.dials = {}, []
        self.lookupds = {}  # by host: the nodes that it names

    def node(self, host="a", **options):
        self.nodes[host] = node = Node(self.tasks, host, **options)
        return node

    async def connect(self, host, port):
        self.dials.append((host, anyio.current_time()))
        await anyio.lowlevel.checkpoint()
        if not (host in self.nodes and self.nodes[host].up):
            raise ConnectionRefusedError
        return Link(self.nodes[host])

    def look_up(self, request):
        if request.url.host not in self.lookupds:
            raise httpx.ConnectError("down")
        nodes = [{"broadcast_address": node.host, "tcp_port": 4150} for node in self.lookupds[request.url.host]]
        status, answer = (200, {"producers": nodes}) if nodes else (404, {"message": "TOPIC_NOT_FOUND"})
        return httpx.Response(status, stream=httpx.ByteStream(json.dumps(answer).encode()))

    def start(self, function, *arguments, **keywords):
        """Run a call in a task of its own. The `Call` gets its outcome."""
        call = Call()

        async def run():
            with call.scope:
                try:
                    await function(*arguments, **keywords)
                    call.outcome = "returned"
                except Exception as error:
                    call.outcome = error

        self.tasks.start_soon(run)
        return call


class Call:
    def __init__(self):
        self.outcome, self.scope = None, anyio.CancelScope()


@attrs.define
class Stored:
    id: bytes
    body: bytes
    attempts: int = 0
    delivered: float = 0
    due: float = 0


class Node:
    """It has one queue. `refuse` maps a body to the error that its publish gets."""

    def __init__(self, tasks, host, **features):
        self.tasks, self.host, self.address = tasks, host, f"{host}:4150"
        self.features = {"max_rdy_count": 2500, "msg_timeout": 60_000, "max_msg_timeout": 900_000} | features
        self.up = self.answers_publishes = True
        self.silent = False
        self.refuse, self.links, self.commands, self.writes = {}, [], [], []
        self.published, self.finished, self.requeued, self.timeouts = [], [], [], 0
        self.queue = deque()
        self._ids = itertools.count()

    @property
    def ready(self):
        return sum(link.ready for link in self.links)

    @property
    def in_flight(self):
        return sum(len(link.in_flight) for link in self.links)

    def put(self, *bodies):
        self.queue += (Stored(b"%016x" % next(self._ids), body) for body in bodies)
        self.deliver()

    def deliver(self):
        for link in self.links:
            while self.queue and len(link.in_flight) < link.ready:
                link.deliver(self.queue.popleft())

    async def put_later(self, message, delay):
        await anyio.sleep(delay)
        self.queue.append(message)
        self.deliver()

    def drop_connections(self):
        for link in list(self.links):
            link.drop()

    def kill(self):
        self.up = False
        self.drop_connections()


class Link:
    """The client's stream, and the daemon's end of it."""

    def __init__(self, node):
        self.node, self.ready, self.in_flight, self.request = node, 0, {}, {}
        self.closing, self.heard = False, anyio.current_time()
        self._to_daemon, from_client = anyio.create_memory_object_stream(math.inf)
        self._to_client, self._from_daemon = anyio.create_memory_object_stream(math.inf)
        self._from_client, self._input = from_client, BufferedByteReceiveStream(from_client)
        self._scope = anyio.CancelScope()
        node.links.append(self)
        node.tasks.start_soon(self._serve)

    async def send(self, data):
        self.node.writes.append(data)
        await self._to_daemon.send(data)

    async def receive(self, _):
        return await self._from_daemon.receive()

    async def send_eof(self):
        self._to_daemon.close()

    async def aclose(self):
        self._to_daemon.close()
        self._from_daemon.close()

    def drop(self):
        if self in self.node.links:
            self.node.links.remove(self)
            self._scope.cancel()
            self._to_client.close()
            self._from_client.close()
            self.node.queue += self.in_flight.values()
            self.in_flight = {}
            self.node.deliver()

    def say(self, data, kind=0):
        if not self.node.silent and self._to_client.statistics().open_receive_streams and self in self.node.links:
            self._to_client.send_nowait(struct.pack(">II", len(data) + 4, kind) + data)

    def deliver(self, message):
        message.attempts += 1
        message.delivered = anyio.current_time()
        message.due = message.delivered + self.node.features["msg_timeout"] / 1000
        self.in_flight[message.id] = message
        self.say(struct.pack(">qH16s", 1_500_000_000, message.attempts, message.id) + message.body, 2)

    async def _sized(self):
        return await self._input.receive_exactly(int.from_bytes(await self._input.receive_exactly(4)))

    async def _serve(self):
        with self._scope:
            async with anyio.create_task_group() as self._timers:
                try:
                    assert await self._input.receive_exactly(4) == b"  V2"
                    while True:
                        verb, *parameters = (await self._input.receive_until(b"\n", 200)).split()
                        self.heard = anyio.current_time()
                        self.node.commands.append(verb.decode())
                        await getattr(self, f"_{verb.decode().lower()}")(*parameters)
                        self.node.deliver()
                except (anyio.IncompleteRead, anyio.ClosedResourceError):
                    self.drop()

    async def _keep_time(self):
        interval = self.request["heartbeat_interval"] / 1000 or 30
        for second in itertools.count(1):
            await anyio.sleep(1)
            if second % interval == 0:
                self.say(b"_heartbeat_")
            if anyio.current_time() - self.heard > 2 * interval and not self.node.silent:
                self.drop()
            for message in [message for message in self.in_flight.values() if message.due <= anyio.current_time()]:
                self.node.timeouts += 1
                self.node.queue.append(self.in_flight.pop(message.id))
            self.node.deliver()

    async def _identify(self):
        self.request = json.loads(await self._sized())
        self.say(json.dumps(self.node.features).encode())
        self._timers.start_soon(self._keep_time)

    async def _auth(self):
        self.say(*(b"{}", 0) if await self._sized() == b"s3cret" else (b"E_AUTH_FAILED AUTH failed", 1))

    def _store(self, topic, bodies, delay=0):
        if error := self.node.refuse.get(bodies[0]):
            self.say(error.encode(), 1)
            if not ("TOPIC_FULL" in error and self.node.features.get("keep_open_on_refusal")):
                self.drop()
        elif self in self.node.links:
            self.node.published += ((topic.decode(), body, delay) for body in bodies)
            if self.node.answers_publishes:
                self.say(b"OK")

    async def _pub(self, topic):
        self._store(topic, [await self._sized()])

    async def _dpub(self, topic, delay):
        self._store(topic, [await self._sized()], int(delay))

    async def _mpub(self, topic):
        size, count = struct.unpack(">II", await self._input.receive_exactly(8))
        bodies = [await self._sized() for _ in range(count)]
        assert size == 4 + sum(4 + len(body) for body in bodies)
        self._store(topic, bodies)

    async def _sub(self, topic, channel):
        self.say(b"OK")

    async def _rdy(self, count):
        assert int(count) <= self.node.features["max_rdy_count"]
        self.ready = 0 if self.closing else int(count)

    def _holds(self, verb, id):
        if id not in self.in_flight:
            self.say(b"E_%b_FAILED %b %b failed ID not in flight" % (verb, verb, id), 1)
        return id in self.in_flight

    async def _fin(self, id):
        if self._holds(b"FIN", id):
            self.node.finished.append(self.in_flight.pop(id).body)

    async def _req(self, id, delay):
        if self._holds(b"REQ", id):
            message = self.in_flight.pop(id)
            self.node.requeued.append((message.body, int(delay) / 1000, "free" if self.closing else "counted"))
            self.node.tasks.start_soon(self.node.put_later, message, int(delay) / 1000)

    async def _touch(self, id):
        if self._holds(b"TOUCH", id):
            message, features = self.in_flight[id], self.node.features
            latest = message.delivered + features["max_msg_timeout"] / 1000
            message.due = min(anyio.current_time() + features["msg_timeout"] / 1000, latest)

    async def _cls(self):
        assert not self.closing
        self.closing, self.ready = True, 0
        self.say(b"CLOSE_WAIT")

    async def _nop(self):
        pass
