"""Listening sockets, and accepting from them without running out of descriptors."""

import errno
import os
import resource
import socket
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import attrs
import trio

from trio_nsqd import values
from trio_nsqd.logger import logger
from trio_nsqd.net.stream import PromptStream, SocketStream
from trio_nsqd.options import StartupError

_BACKLOG = 65535  # the kernel lowers it to its own limit
_PAUSE = 0.1
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@attrs.frozen
class Peer:
    host: str = ""  # empty on a unix socket
    port: int = 0
    any_user: bool = False  # it came by a unix socket that every local user may open

    def __str__(self) -> str:
        return values.join_address(self.host, self.port) if self.host else "@"


Handler = Callable[[PromptStream, Peer], Awaitable[None]]


def address_of(listener: socket.socket) -> str:
    name = listener.getsockname()
    return os.fsdecode(name) if listener.family == socket.AF_UNIX else values.join_address(*name[:2])


def _admits_any_user(listener: socket.socket) -> bool:
    """Whether neither a unix socket's mode nor that of a folder above it keeps anyone out."""
    try:
        path = Path(address_of(listener)).resolve()
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in reversed(path.parents))
        return reachable and bool(path.stat().st_mode & stat.S_IWOTH)
    except (OSError, ValueError):  # it has no file, as in Linux's abstract namespace, or none that we can see
        return True


def _bind_unix(path: str, stack: ExitStack) -> socket.socket:
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)  # a killed daemon's
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(path)
    listener.listen(_BACKLOG)

    @stack.callback
    def remove() -> None:
        with suppress(OSError):
            os.unlink(path)

    return listener


def _bind_tcp(host: str, port: int, stack: ExitStack) -> list[socket.socket]:
    def bind(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
        return stack.enter_context(socket.create_server(address, family=family, backlog=_BACKLOG))

    if host in ("", "0.0.0.0", "::"):  # to Go, each of these means both families
        listeners = [bind(socket.AF_INET, ("0.0.0.0", port))]
        with suppress(OSError):
            listeners.append(bind(socket.AF_INET6, ("::", listeners[0].getsockname()[1])))
        return listeners
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    return [bind(family, (str(address[0]), port))]


@contextmanager
def listen(flag: str, address: str) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        try:
            parts = values.split_address(address)
            listeners = _bind_tcp(*parts, stack) if parts else [_bind_unix(address, stack)]
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise StartupError(f"cannot listen on {address} ({flag}): {reason}") from None
        except UnicodeError:
            raise StartupError(f"cannot listen on {address} ({flag}): that is no host name") from None
        yield listeners


class Acceptor:
    """Connections beyond the descriptor limit, less `reserve`, wait in the kernel's queue."""

    def __init__(self, nursery: trio.Nursery, reserve: int) -> None:
        self._nursery, self._reserve = nursery, reserve
        self._open = 0
        self._warned_at = -60.0

    async def serve(self, listener: socket.socket, handler: Handler) -> None:
        listener.setblocking(False)
        local = Peer(any_user=_admits_any_user(listener)) if listener.family == socket.AF_UNIX else None
        while True:
            await trio.lowlevel.wait_readable(listener)
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            try:
                for _ in range(64):
                    if self._open >= max(limit - self._reserve, limit // 4):
                        raise OSError(errno.EMFILE, f"{self._open} are open, and the descriptor limit is {limit}")
                    sock, address = listener.accept()
                    self._open += 1
                    peer = local or _peer(*address[:2])
                    self._nursery.start_soon(self._handle, handler, SocketStream(sock), peer)
            except OSError as error:  # all others concern one connection, or say that none is waiting
                if error.errno in _EXHAUSTED:
                    if trio.current_time() > self._warned_at + 60:
                        self._warned_at = trio.current_time()
                        logger.warning("new connections have to wait: %s", error.strerror)
                    await trio.sleep(_PAUSE)

    async def _handle(self, handler: Handler, stream: SocketStream, peer: Peer) -> None:
        try:
            await handler(stream, peer)
        finally:
            self._open -= 1


def _peer(host: str, port: int) -> Peer:
    return Peer(host.removeprefix("::ffff:") if "." in host else host, port)
