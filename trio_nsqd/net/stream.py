"""Streams that can also be used without waiting."""

import socket
import threading
from abc import abstractmethod
from contextlib import suppress

import trio

from trio_nsqd.protocol.frames import Bytes

RECEIVE_SIZE = 256 << 10


class PromptStream(trio.abc.HalfCloseableStream):
    """A stream with two more calls, which spare a trip through the scheduler when there is no need to wait."""

    @abstractmethod
    def send_nowait(self, data: Bytes) -> int:
        """How much it took. A broken stream takes nothing, and `send_all` says why."""

    @abstractmethod
    def receive_nowait(self, max_bytes: int) -> bytes | None:
        """What has arrived: None if nothing has, and b"" at the end. Raises BrokenResourceError."""

    @abstractmethod
    def fileno(self) -> int:
        """What a poller knows it by."""


class _Scratch(threading.local):
    """`recv` allocates all that it may read, and at this size malloc can make that three system calls."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(RECEIVE_SIZE))


_scratch = _Scratch()


class SocketStream(PromptStream):
    """`trio.SocketStream` does all the waiting."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._buffer = sock, _scratch.buffer
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        if sock.family != socket.AF_UNIX and hasattr(socket, "TCP_NOTSENT_LOWAT"):
            with suppress(OSError):  # Trio sets it low, so that a batch would take many sends
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 0)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send_nowait(self, data: Bytes) -> int:
        try:
            return self._socket.send(data)
        except OSError:
            return 0

    def receive_nowait(self, max_bytes: int) -> bytes | None:
        try:
            return self._buffer[: self._socket.recv_into(self._buffer, max_bytes)].tobytes()
        except BlockingIOError:
            return None
        except OSError as error:
            raise trio.BrokenResourceError(error.strerror) from error

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()
