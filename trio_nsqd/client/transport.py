"""A stream to a daemon, and the layers on it."""

import ssl

import anyio
from anyio.abc import ByteStream

from trio_nsqd import values
from trio_nsqd.client.errors import Refused, Unavailable
from trio_nsqd.net.stack import Stack, compression_layer
from trio_nsqd.net.tls import Tls

_RECEIVE_SIZE = 256 << 10
_BROKEN = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


async def dial(address: str) -> ByteStream:
    """Raises Unavailable."""
    try:
        if values.split_address(address):
            return await anyio.connect_tcp(*values.host_and_port(address))
        return await anyio.connect_unix(address)
    except (OSError, ValueError) as error:  # a host name that cannot be encoded is a ValueError
        raise Unavailable(f"cannot connect to {address}: {reason_of(error)}") from None


def reason_of(error: BaseException) -> str:
    """The innermost cause: libraries wrap "Connection refused" in "All connection attempts failed"."""
    while inner := error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__:
        error = inner
    if isinstance(error, ConnectionRefusedError):
        return "Connection refused"  # which asyncio calls "Connect call failed"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class Transport:
    """One task may receive while one other sends."""

    def __init__(self, stream: ByteStream, address: str) -> None:
        self._stream, self._address = stream, address
        self._stack = Stack()

    def _lost(self) -> Unavailable:
        return Unavailable(f"the connection to {self._address} was lost")

    async def _send_raw(self, data: bytes) -> None:
        try:
            await self._stream.send(data)
        except _BROKEN:
            return  # `receive` will report it, after any reason that the daemon gave

    async def _receive_raw(self) -> bytes:
        try:
            return await self._stream.receive(_RECEIVE_SIZE)
        except _BROKEN:
            raise self._lost() from None

    async def send(self, data: bytes) -> None:
        await self._send_raw(bytes(self._stack.encode(data)))

    async def send_eof(self) -> None:
        try:
            await self._stream.send_eof()
        except _BROKEN:
            return

    async def receive(self) -> bytes:
        """Some decoded bytes. Raises Unavailable at the end of the stream."""
        while (data := self._stack.read()) is None:
            self._stack.feed(await self._receive_raw())
        if not data:
            raise self._lost()
        return data

    async def start_tls(self, context: ssl.SSLContext) -> None:
        host, _ = values.split_address(self._address) or ("", 0)
        try:
            tls = Tls(context, host or "localhost")
            while not tls.handshake():
                await self._send_raw(tls.encode(b""))
                tls.feed(await self._receive_raw())
        except ssl.SSLError as error:
            raise Refused(f"TLS handshake with {self._address} failed: {error}") from None
        await self._send_raw(tls.encode(b""))
        self._stack.add(tls)

    def start_compression(self, name: str, level: int, unread: bytes) -> None:
        """`unread` is what has been received of the compressed stream so far."""
        layer = compression_layer(name, level)
        layer.feed(unread)
        self._stack.add(layer)
