"""A stream and the layers on it. One code path serves TCP, unix sockets and memory streams."""

import logging
import ssl
from collections.abc import Awaitable
from contextlib import suppress

import trio

from trio_nsqd.logs import logger
from trio_nsqd.net.layer import Layer
from trio_nsqd.net.stream import RECEIVE_SIZE, SocketStream
from trio_nsqd.net.tls import Tls
from trio_nsqd.protocol.frames import Bytes

HANDSHAKE_TIMEOUT = 5.0
_LINGER = 1.0
_WORTH_A_THREAD = 8 << 10


class Wire:
    """One task may receive while one other sends. Both raise BrokenResourceError."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self.stream = stream
        self.tls: Tls | None = None
        self.compression = ""
        self._socket = stream if isinstance(stream, SocketStream) else None
        self._layers: list[Layer] = []  # from the stream up
        self._unsent: Bytes = b""
        self._undeflated = b""  # follows that
        self._decoded_since_yield = 0
        self._mid_flush = False  # stays true if a flush is cut short

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """As the server, unless given the server's name."""
        tls = Tls(context, server_name)
        with trio.move_on_after(HANDSHAKE_TIMEOUT):
            while True:
                try:
                    done = tls.handshake()
                except ssl.SSLError as error:
                    await self.stream.send_all(tls.encode(b""))
                    raise trio.BrokenResourceError(f"TLS handshake failed: {error}") from error
                if flight := tls.encode(b""):
                    await self.stream.send_all(flight)
                if done:
                    self.tls = tls
                    self._layers.append(tls)
                    return
                if not (data := await self.stream.receive_some(RECEIVE_SIZE)):
                    break
                tls.feed(bytes(data))
        raise trio.BrokenResourceError("TLS handshake was not completed")

    async def accept_tls(self, context: ssl.SSLContext, peer: object) -> None:
        try:
            await self.start_tls(context)
        except trio.BrokenResourceError as error:
            # A port check that only connects and leaves is not worth a line.
            logger.log(logging.WARNING if error.__cause__ else logging.DEBUG, "client %s: %s", peer, error)
            raise

    def start_compression(self, name: str, level: int = 6) -> None:
        # Imported on first use: most daemons never need them.
        if name == "snappy":
            from trio_nsqd.net.snappy import Snappy

            self._layers.append(Snappy())
        else:
            from trio_nsqd.net.deflate import Deflate

            self._layers.append(Deflate(level))
        self.compression = name

    def _decode(self, depth: int) -> bytes | None:
        """What the layers up to `depth` can yield without more from the stream: b"" at the end."""
        layer = self._layers[depth]
        while not (data := layer.read()) and not layer.ended:
            below = self._decode(depth - 1) if depth else None
            if not below:
                return below
            layer.feed(below)
        return data

    def receive(self) -> Awaitable[bytes]:
        """Empty at the end of the stream."""
        # Not itself async, since each coroutine between a task and its socket slows every wake-up.
        return self._socket.receive_some() if self._socket and not self._layers else self._receive_decoded()

    async def _receive_decoded(self) -> bytes:
        if not self._layers:
            return bytes(await self.stream.receive_some(RECEIVE_SIZE))
        if self._decoded_since_yield > RECEIVE_SIZE:  # a little input can expand for a long time
            self._decoded_since_yield = 0
            await trio.lowlevel.checkpoint()
        while (decoded := self._decode(len(self._layers) - 1)) is None:
            if not (data := await self.stream.receive_some(RECEIVE_SIZE)):
                return b""
            self._layers[0].feed(bytes(data))
            self._decoded_since_yield = 0
        self._decoded_since_yield += len(decoded)
        return decoded

    def receive_nowait(self) -> bytes:
        """What has already arrived, if this is a socket; empty once there is no more."""
        while not self._layers or (decoded := self._decode(len(self._layers) - 1)) is None:
            data = self._socket.receive_nowait() if self._socket else b""
            if not data or not self._layers:
                return data
            self._layers[0].feed(data)
        return decoded

    def send_nowait(self, data: Bytes) -> bool:
        """Only while no `flush` is under way. If it returns False, the next `flush` finishes the job."""
        if self._layers and data:
            if self._undeflated or (len(data) > _WORTH_A_THREAD and self.compression == "deflate"):
                self._undeflated += data
                return False
            for layer in reversed(self._layers):
                data = layer.encode(data)
        if self._unsent or not self._socket:
            self._unsent = b"".join([self._unsent, data])
        elif (sent := self._socket.send_nowait(data)) < len(data):
            self._unsent = memoryview(data)[sent:]
        return not (self._unsent or self._undeflated)

    async def flush(self) -> None:
        data, self._unsent, self._mid_flush = self._unsent, b"", True
        if plain := self._undeflated:
            self._undeflated = b""
            deflated = await trio.to_thread.run_sync(self._layers[-1].encode, plain)  # the one slow layer
            data = b"".join([data, self.tls.encode(deflated) if self.tls else deflated])
        if data:
            await self.stream.send_all(data)
        self._mid_flush = False

    async def send(self, data: Bytes) -> None:
        if not self.send_nowait(data):
            await self.flush()

    def _end_tls(self) -> None:
        """Send close_notify if all before it has gone out. It never waits, since the peer may not be reading."""
        if self.tls and self._socket and not (self._unsent or self._undeflated or self._mid_flush):
            self._socket.send_nowait(self.tls.close_notify())

    def release(self) -> None:
        """End TLS and free the layers' buffers. Call it before closing the stream, however the connection ended.

        A finished connection is cyclic garbage, and may lie about for long.
        """
        self._end_tls()
        self._layers, self._unsent, self._undeflated, self.tls = [], b"", b"", None

    async def linger(self) -> None:
        """Closing on unread input resets the connection, which can destroy a last reply on its way."""
        if self._socket:
            self._end_tls()
            await self._socket.send_eof()
            with trio.move_on_after(_LINGER), suppress(trio.BrokenResourceError):
                while await self._socket.receive_some():
                    pass
