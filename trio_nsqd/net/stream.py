"""A thin stream over a socket."""

import socket
import threading
from collections.abc import Coroutine
from contextlib import suppress
from time import perf_counter
from typing import Any

import trio
from trio.lowlevel import checkpoint, wait_readable, wait_writable

from trio_nsqd.net.poller import Poller, Watch
from trio_nsqd.protocol.frames import Bytes

RECEIVE_SIZE = 256 << 10

# To sleep and be woken takes longer than a prompt peer does to answer, so such a peer is polled for that long.
# It has to be prompt this many times first, and again each time that polling was in vain.
_PROMPT, _DOUBTS = 120e-6, 50


class _Scratch(threading.local):
    """`recv` allocates all that it may read, and at this size malloc can make that three system calls."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(RECEIVE_SIZE))


_scratch = _Scratch()


class SocketStream(trio.abc.HalfCloseableStream):
    """Unlike `trio.SocketStream`, it waits before it reads and not before it writes. With many
    connections that saves a failed system call and a trip through the scheduler for each exchange.
    """

    def __init__(self, sock: socket.socket, poller: Poller | None = None) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            with suppress(OSError):  # the peer may be gone already
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._fd = sock, sock.fileno()
        self._buffer = _scratch.buffer
        self._watch = poller and Watch(poller, sock, self._buffer)
        self._doubts, self._prompt_until = _DOUBTS, 0.0

    def send_nowait(self, data: Bytes) -> int:
        """How much the kernel took. A broken socket takes nothing, and `send_all` says why."""
        try:
            return self._socket.send(data)
        except OSError:
            return 0

    def receive_nowait(self) -> bytes:
        try:
            return self._buffer[: self._socket.recv_into(self._buffer)].tobytes()
        except OSError:
            return b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        while True:
            try:
                sent = self._socket.send(data)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise trio.BrokenResourceError(error.strerror) from error
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            await wait_writable(self._fd)

    async def wait_send_all_might_not_block(self) -> None:
        await wait_writable(self._fd)

    def receive_some(self, max_bytes: int | None = None) -> Coroutine[Any, Any, bytes]:
        # Not itself async, since each coroutine between a task and its socket slows every wake-up.
        buffer = self._buffer[:max_bytes] if max_bytes and max_bytes < RECEIVE_SIZE else self._buffer
        if (now := perf_counter()) < self._prompt_until:
            self._doubts -= 1
        self._prompt_until = now + _PROMPT
        if self._doubts > 0 and self._watch and self._watch.poller.crowded and buffer is self._buffer:
            return self._watch.receive()
        return self._receive(buffer)

    async def _receive(self, buffer: memoryview) -> bytes:
        while True:
            if self._doubts <= 0 and perf_counter() > self._prompt_until:
                self._doubts = _DOUBTS
            if self._doubts > 0:
                await wait_readable(self._fd)
            else:
                await checkpoint()
            try:
                return buffer[: self._socket.recv_into(buffer)].tobytes()
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError(error.strerror) from error

    async def send_eof(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        if self._socket.fileno() >= 0:
            if self._watch:
                self._watch.close()
            trio.lowlevel.notify_closing(self._fd)
            self._socket.close()
        await trio.lowlevel.checkpoint()
