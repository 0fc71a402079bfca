"""Receiving from a crowd of sockets."""

import select
import socket
from collections.abc import Coroutine
from typing import Any

import trio
from outcome import Error, Outcome, Value
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_readable, wait_task_rescheduled

_CROWD = 8  # with fewer sockets it does not pay
_AT_ONCE = 64


class Poller:
    """Trio arms a socket anew for each wait, with a system call. Here a socket stays armed, at the price of
    one more trip through the scheduler, which all that are ready together share.
    """

    def __init__(self) -> None:
        self.crowded = False
        self._sockets = 0
        self.epoll = select.epoll()
        self.armed: dict[int, Watch] = {}

    def count(self, change: int) -> None:
        self._sockets += change
        self.crowded = self._sockets >= _CROWD and not self.epoll.closed

    async def run(self) -> None:
        try:
            while True:
                await wait_readable(self.epoll)
                for fd, _ in self.epoll.poll(0, _AT_ONCE):
                    self.armed[fd].hand_over()
        finally:
            self.crowded = False
            self.armed.clear()
            self.epoll.close()


class Watch:
    """One socket's place in a poller."""

    def __init__(self, poller: Poller, sock: socket.socket, buffer: memoryview) -> None:
        self.poller = poller
        self._socket, self._fd, self._buffer = sock, sock.fileno(), buffer
        self._task: Task | None = None
        poller.count(1)

    def receive(self) -> Coroutine[Any, Any, bytes]:
        if self._fd not in self.poller.armed:
            self.poller.epoll.register(self._socket, select.EPOLLIN)
            self.poller.armed[self._fd] = self
        self._task = current_task()
        return wait_task_rescheduled(self._abort)  # noqa: ASYNC105 - the caller awaits it, which spares a coroutine

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED

    def hand_over(self) -> None:
        """The read happens here, or the socket would still be ready at the next poll."""
        if not (task := self._task):
            return self._disarm()
        try:
            result: Outcome[bytes] = Value(self._buffer[: self._socket.recv_into(self._buffer)].tobytes())
        except BlockingIOError:
            return
        except OSError as error:
            result = Error(trio.BrokenResourceError(error.strerror))
        self._task = None
        reschedule(task, result)

    def _disarm(self) -> None:
        if self.poller.armed.pop(self._fd, None):
            self.poller.epoll.unregister(self._fd)

    def close(self) -> None:
        self._disarm()
        self.poller.count(-1)
        if task := self._task:
            self._task = None
            reschedule(task, Error(trio.ClosedResourceError("another task closed this socket")))
