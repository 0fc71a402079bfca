"""A stream and the layers on it. One code path serves TCP, unix sockets and memory streams."""

import logging
import ssl
from contextlib import suppress
from functools import partial

import trio

from trio_nsqd.logger import logger
from trio_nsqd.net.poller import Handler, Inlet, Wait
from trio_nsqd.net.stack import Stack, compression_layer
from trio_nsqd.net.stream import RECEIVE_SIZE, PromptStream
from trio_nsqd.net.tls import Tls
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.timeouts import Timeouts

HANDSHAKE_TIMEOUT = 5.0
_LINGER = 1.0
_WORTH_A_THREAD = 8 << 10


async def _end_of_layer() -> None:
    """Stands for a wait, to say that a layer has ended the stream."""


class Wire:
    """One task may receive while one other sends. Both raise BrokenResourceError."""

    def __init__(self, stream: PromptStream) -> None:
        self.stream = stream
        self.tls: Tls | None = None
        self.compression = ""
        self._stack = Stack()
        self._layers = self._stack.layers
        self._unsent: Bytes = b""
        self._undeflated = b""  # follows that
        self._mid_flush = False  # stays true if a flush is cut short

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """As the server, unless given the server's name."""
        tls = Tls(context, server_name)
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
                self._stack.add(tls)
                return
            if not (data := await self.stream.receive_some()):
                raise trio.BrokenResourceError("TLS handshake was not completed")
            tls.feed(bytes(data))

    async def accept_tls(self, context: ssl.SSLContext, peer: object, timeouts: Timeouts) -> None:
        try:
            with timeouts.move_on_after(HANDSHAKE_TIMEOUT):
                return await self.start_tls(context)
            raise trio.BrokenResourceError("TLS handshake was not completed in time")
        except trio.BrokenResourceError as error:
            # A port check that only connects and leaves is not worth a line.
            logger.log(logging.WARNING if error.__cause__ else logging.DEBUG, "client %s: %s", peer, error)
            raise

    def start_compression(self, name: str, level: int = 6) -> None:
        self._stack.add(compression_layer(name, level))
        self.compression = name

    async def serve(self, inlet: Inlet, handler: Handler) -> Wait | None:
        """Pass all that arrives to `handler`, decoded, until that must wait. None at the end of the stream."""
        if not self._layers:
            return await inlet.serve(self.stream, handler)
        wait = self._decode(handler, b"") or await inlet.serve(self.stream, partial(self._decode, handler))
        return None if wait is _end_of_layer else wait

    def _decode(self, handler: Handler, data: bytes) -> Wait | None:
        stack, size = self._stack, 0
        if data:
            stack.feed(data)
        while decoded := stack.read():
            if wait := handler(decoded):
                return wait
            if (size := size + len(decoded)) > RECEIVE_SIZE:  # a little input can expand for a long time
                return trio.lowlevel.checkpoint
        return None if decoded is None else _end_of_layer

    def receive_nowait(self) -> bytes:
        """What has already arrived, decoded; empty once there is no more."""
        with suppress(trio.BrokenResourceError):
            while (decoded := self._stack.read()) is None and (data := self.stream.receive_nowait(RECEIVE_SIZE)):
                self._stack.feed(data)
            return decoded or b""
        return b""

    def send_nowait(self, data: Bytes) -> bool:
        """Only while no `flush` is under way. If it returns False, the next `flush` finishes the job."""
        if self._layers and data:
            if self._undeflated or (len(data) > _WORTH_A_THREAD and self.compression == "deflate"):
                self._undeflated += data
                return False
            data = self._stack.encode(data)
        if self._unsent:
            self._unsent = b"".join([self._unsent, data])
            return False
        if (sent := self.stream.send_nowait(data)) < len(data):
            self._unsent = memoryview(data)[sent:]
            return False
        return not self._undeflated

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
        if self.tls and not (self._unsent or self._undeflated or self._mid_flush):
            self.stream.send_nowait(self.tls.close_notify())

    def release(self) -> None:
        """End TLS and free the layers' buffers. Call it before closing the stream, however the connection ended.

        A finished connection is cyclic garbage, and may lie about for long.
        """
        self._end_tls()
        self._stack, self._layers, self._unsent, self._undeflated, self.tls = Stack(), [], b"", b"", None

    async def linger(self) -> None:
        """Closing on unread input resets the connection, which can destroy a last reply on its way."""
        self._end_tls()
        with trio.move_on_after(_LINGER), suppress(trio.BrokenResourceError):
            await self.stream.send_eof()
            while await self.stream.receive_some():
                pass
