"""Telling nsqlookupd what this node has, and asking it what channels a new topic should have."""

import socket
from collections.abc import Iterable
from itertools import islice
from urllib.parse import urlencode

import attrs
import msgspec
import trio

from trio_nsqd import values
from trio_nsqd.broker.broker import Broker
from trio_nsqd.integrations.web import Web, WebError
from trio_nsqd.logger import logger
from trio_nsqd.protocol.errors import shown
from trio_nsqd.protocol.json import decode_like_go
from trio_nsqd.timeouts import Timeouts
from trio_nsqd.wakeup import Wakeup

_PING_INTERVAL = 15.0
_TIMEOUT = 2.0
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 2.0
_LARGEST_REPLY = 64 << 10
_COMMANDS_AT_ONCE = 100


class _Failure(Exception):
    pass


@attrs.frozen
class _Identity:
    broadcast_address: str = ""
    http_port: int = 0


@attrs.frozen
class _Channels:
    channels: list[str] = attrs.Factory(list)


class _Link:
    """The connection to one lookupd, made again whenever it fails."""

    def __init__(self, address: str, identify: bytes, broker: Broker, timeouts: Timeouts) -> None:
        self.address = address
        self.connected = False
        self.url = ""  # of its HTTP API, once it has told us
        self.tried = trio.Event()
        self.scope = trio.CancelScope()
        self._identify, self._broker, self._timeouts = identify, broker, timeouts
        self._news: dict[str, bool] = {}  # the last word on each name, so that it is bounded
        self._wakeup = Wakeup()

    def announce(self, name: str, exists: bool) -> None:
        if self.connected:
            self._news.pop(name, None)
            self._news[name] = exists
            self._wakeup.ring()

    async def run(self) -> None:
        delay, complaint = _FIRST_RETRY, ""
        with self.scope:
            while True:
                started = trio.current_time()
                try:
                    await self._converse()
                except* Exception as group:  # no peer, and no odd address, may take the daemon down
                    if self.connected or str(group.exceptions[0]) != complaint:
                        complaint = str(group.exceptions[0])
                        logger.warning("nsqlookupd %s: %s; will keep trying", self.address, complaint)
                self.connected = False
                self.tried.set()
                lasted = trio.current_time() - started > _PING_INTERVAL
                delay = _FIRST_RETRY if lasted else min(2 * delay, _LONGEST_RETRY)
                await trio.sleep(delay)

    async def _converse(self) -> None:
        with self._timeouts.move_on_after(_TIMEOUT) as connecting:
            stream = await trio.open_tcp_stream(*values.host_and_port(self.address))
        if connecting.cancelled_caught:
            raise _Failure("cannot connect in time")
        async with stream, trio.open_nursery() as nursery:
            if hasattr(socket, "TCP_KEEPIDLE"):  # a host that rebooted says so only when spoken to
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
                stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            send, replies = trio.open_memory_channel[bytes](_COMMANDS_AT_ONCE)
            nursery.start_soon(_read_replies, stream, send)  # always reading, to see a close at once

            async def say(commands: list[bytes]) -> bytes:
                with self._timeouts.move_on_after(_TIMEOUT):
                    await stream.send_all(b"".join(commands))
                    return [await replies.receive() for _ in commands][-1]
                raise _Failure("it does not answer (is this its TCP port?)")

            hello = b"  V1IDENTIFY\n" + len(self._identify).to_bytes(4) + self._identify
            self._greeted(decode_like_go(await say([hello]), _Identity))
            ping_at = trio.current_time() + _PING_INTERVAL
            while True:
                if trio.current_time() >= ping_at:
                    ping_at = trio.current_time() + _PING_INTERVAL
                    await say([b"PING\n"])
                elif names := list(islice(self._news, _COMMANDS_AT_ONCE)):
                    await say([f"{'' if self._news.pop(name) else 'UN'}REGISTER {name}\n".encode() for name in names])
                else:
                    with trio.move_on_at(ping_at):
                        await self._wakeup.wait()

    def _greeted(self, identity: _Identity) -> None:
        logger.info("nsqlookupd %s: connected", self.address)
        if identity.broadcast_address and identity.http_port:
            self.url = f"http://{values.join_address(identity.broadcast_address, identity.http_port)}"
        self.connected = True
        self.tried.set()
        self._news = {}
        for topic in self._broker.topics.values():
            self._news |= dict.fromkeys([topic.name, *(f"{topic.name} {name}" for name in topic.channels)], True)


async def _read_replies(stream: trio.abc.Stream, replies: trio.MemorySendChannel[bytes]) -> None:
    data = b""
    async for chunk in stream:
        data += chunk
        while len(data) >= 4:
            if (size := int.from_bytes(data[:4])) > _LARGEST_REPLY:
                raise _Failure(f"it answered {shown(data[:16])!r} (is this its TCP port?)")
            if len(data) < 4 + size:
                break
            reply, data = data[4 : 4 + size], data[4 + size :]
            if reply.startswith(b"E_"):
                raise _Failure(f"it answered {shown(reply)}")
            await replies.send(reply)
    raise _Failure("it closed the connection")


class Lookupds:
    def __init__(
        self, nursery: trio.Nursery, broker: Broker, web: Web, timeouts: Timeouts, identity: dict[str, object]
    ) -> None:
        self._nursery, self._broker, self._web, self._timeouts = nursery, broker, web, timeouts
        self._identify = msgspec.json.encode(identity)
        self._reachable = bool(identity["tcp_port"])
        self._links: dict[str, _Link] = {}

    @property
    def configured(self) -> bool:
        return bool(self._links)

    def status(self) -> dict[str, bool]:
        return {address: link.connected for address, link in self._links.items()}

    def follow(self, addresses: Iterable[str]) -> None:
        links, self._links = self._links, {}
        for address in dict.fromkeys(addresses):
            if not (link := links.pop(address, None)):
                if not self._reachable:
                    logger.warning("nsqlookupd %s takes no node without a TCP port; set --broadcast-tcp-port", address)
                self._web.open()
                link = _Link(address, self._identify, self._broker, self._timeouts)
                self._nursery.start_soon(link.run)
            self._links[address] = link
        for link in links.values():
            link.scope.cancel()
            link.tried.set()

    def announce(self, topic: str, channel: str | None, exists: bool) -> None:
        for link in self._links.values():
            link.announce(f"{topic} {channel}" if channel else topic, exists)

    async def channels_of(self, topic: str) -> set[str]:
        known: set[str] = set()

        async def ask(link: _Link) -> None:
            await link.tried.wait()
            if link.connected and link.url:
                try:
                    answer = await self._web.ask(f"{link.url}/channels", _Channels, query=urlencode({"topic": topic}))
                    known.update(answer.channels)
                except WebError as error:
                    logger.warning("nsqlookupd %s: no channels for topic %s: %s", link.address, topic, error)

        async with trio.open_nursery() as nursery:
            for link in self._links.values():
                nursery.start_soon(ask, link)
        return known
