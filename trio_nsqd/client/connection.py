"""One connection to a daemon: the handshake, then frames in and commands out."""

import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import anyio
import msgspec

from trio_nsqd.client import transport
from trio_nsqd.client.errors import Refused, Unavailable, error_from, logger
from trio_nsqd.client.settings import DEFAULT_HEARTBEAT, Settings
from trio_nsqd.client.tasks import Doorbell
from trio_nsqd.protocol import frames, requests
from trio_nsqd.protocol.json import decode_like_go
from trio_nsqd.protocol.replies import HEARTBEAT, Delivery, Failure, Features, FrameReader, NotNsq, Reply
from trio_nsqd.version import VERSION

HANDSHAKE_TIMEOUT = 10.0
_SILENT_BEATS = 2

Listener = Callable[[list[Reply], list[Delivery]], None]


class Connection:
    """Once it is open, `run` does all of the I/O, so no other method blocks or can be cancelled halfway."""

    features: Features

    def __init__(self, link: transport.Transport, address: str, settings: Settings) -> None:
        self.address = address
        self._transport, self._settings = link, settings
        self._reader = FrameReader()
        self._unsent: list[bytes] = []
        self._source: Callable[[], bytes] | None = None
        self._to_send = Doorbell()
        self._last_word_said = False
        self._silent_beats = 0
        self._running = anyio.CancelScope()
        self._end: Refused | None = None

    def _not_nsq(self) -> Refused:
        return Refused(f"{self.address} does not speak NSQ's TCP protocol; is it the HTTP port?")

    def _take(self, *most: int) -> tuple[list[Reply], list[Delivery]]:
        try:
            return self._reader.take(*most)
        except NotNsq:
            raise self._not_nsq() from None

    async def ask(self, command: bytes) -> bytes:
        """Before `run`: send a command, if any, and return the next response. An error frame is raised."""
        if command:
            await self._transport.send(command)
        while True:
            match self._take(1)[0]:
                case []:
                    self._reader.feed(await self._transport.receive())
                case [Failure() as failure]:
                    raise error_from(self.address, failure)
                case [bytes() as response] if response != HEARTBEAT:
                    return response

    async def shake_hands(self, wishes: Mapping[str, object]) -> None:
        """IDENTIFY with `wishes` among its fields, then TLS, compression and AUTH."""
        settings, hostname = self._settings, socket.gethostname()
        fields = {
            "client_id": hostname.partition(".")[0],
            "hostname": hostname,
            "user_agent": f"trio-nsqd/{VERSION}",
            **wishes,
            **settings.identify,
            "feature_negotiation": True,
            # Asked for by its number, even the default can be over the daemon's --max-heartbeat-interval.
            "heartbeat_interval": 0 if settings.heartbeat == DEFAULT_HEARTBEAT else round(settings.heartbeat * 1000),
            "tls_v1": bool(settings.tls),
            "snappy": settings.compression == "snappy",
            "deflate": settings.compression == "deflate",
        }
        try:
            reply = await self.ask(frames.MAGIC + requests.identify(fields))
            self.features = features = decode_like_go(reply, Features)
        except msgspec.MsgspecError:
            raise self._not_nsq() from None
        if settings.tls:
            if not features.tls_v1:
                raise Refused(f"{self.address} does not offer TLS")
            self._reader.take_unread()  # it must not pass for having come through TLS
            await self._transport.start_tls(settings.tls)
            await self.ask(b"")
        if settings.compression and (features.snappy or features.deflate):
            self._transport.start_compression(settings.compression, features.deflate_level, self._reader.take_unread())
            await self.ask(b"")
        elif settings.compression:
            logger.warning("%s does not offer %s, so nothing is compressed", self.address, settings.compression)
        if features.auth_required:
            if not settings.auth_secret:
                raise Refused(f"{self.address} needs a secret, and no auth_secret was given")
            await self.ask(requests.auth(settings.auth_secret))

    def send(self, command: bytes) -> None:
        """All that is sent before the writer next gets its turn shares one write."""
        if not self._unsent:
            self._to_send.ring()
        self._unsent.append(command)

    def send_later(self, source: Callable[[], bytes]) -> None:
        """The writer calls `source` when it next gets its turn, for commands that follow those sent till then."""
        if not self._source:
            self._source = source
            self._to_send.ring()

    def send_eof(self) -> None:
        """The daemon closes its side once it has run every command that came before this."""
        self._last_word_said = True
        self._to_send.ring()

    def abort(self, reason: Refused) -> None:
        self._end = self._end or reason
        self._running.cancel()

    async def run(self, listener: Listener) -> Refused:
        """Pass on every frame but heartbeats, and return why the connection ended. `listener` may raise that."""
        with self._running:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._write)
                tasks.start_soon(self._watch_silence)
                try:
                    await self._read(listener)
                except Refused as reason:
                    self.abort(reason)
        assert self._end
        return self._end

    async def _read(self, listener: Listener) -> None:
        while True:
            replies, deliveries = self._take()
            if HEARTBEAT in replies:
                replies = [reply for reply in replies if reply != HEARTBEAT]
                self.send(requests.NOP)
            listener(replies, deliveries)
            self._reader.feed(await self._transport.receive())
            self._silent_beats = 0

    async def _write(self) -> None:
        while self._unsent or not self._last_word_said:
            if source := self._source:
                self._source = None
                if commands := source():
                    self._unsent.append(commands)
            if self._unsent:
                data, self._unsent = b"".join(self._unsent), []
                await self._transport.send(data)
            elif not self._source:
                await self._to_send.wait()
        await self._transport.send_eof()

    async def _watch_silence(self) -> None:
        # Beats are counted, and not seconds, so that a blocked event loop is not taken for a silent daemon.
        while self._silent_beats <= _SILENT_BEATS:
            await anyio.sleep(self._settings.heartbeat)
            self._silent_beats += 1
        self.abort(Unavailable(f"{self.address} has missed {_SILENT_BEATS} heartbeats"))


@asynccontextmanager
async def connect(
    address: str, settings: Settings, wishes: Mapping[str, object], patience: float = HANDSHAKE_TIMEOUT
) -> AsyncIterator[Connection]:
    """Raises Unavailable, or another Refused if trying again is unlikely to help."""
    stream = None
    try:
        with anyio.move_on_after(patience) as scope:
            stream = await transport.dial(address)
            connection = Connection(transport.Transport(stream, address), address, settings)
            await connection.shake_hands(wishes)
        if scope.cancelled_caught:
            raise Unavailable(f"{address} gave no answer in {patience:.3g} s")
        yield connection
    finally:
        if stream:
            await anyio.aclose_forcefully(stream)
