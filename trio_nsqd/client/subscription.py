"""A consumer's connection to one node, and the messages in flight on it."""

from collections.abc import Callable, Container

import anyio

from trio_nsqd.client.connection import Connection
from trio_nsqd.client.errors import Refused, error_from, logger
from trio_nsqd.client.inbox import Inbox
from trio_nsqd.client.message import Message
from trio_nsqd.client.retry import Backoff
from trio_nsqd.protocol import requests
from trio_nsqd.protocol.replies import CLOSE_WAIT, Delivery, Failure, Reply

_TOUCHES = 3  # in each message timeout
_TOO_LATE = ("E_FIN_FAILED", "E_REQ_FAILED", "E_TOUCH_FAILED")  # the errors that leave a connection open


class Subscription:
    """It parts in two steps. After `stop` it takes no more messages, and after `leave` it holds none."""

    def __init__(self, connection: Connection, inbox: Inbox, retry: Backoff, on_room: Callable[[], None]) -> None:
        """`on_room` hears when it gives up a slot that it had beyond its ready count."""
        self.most_ready = connection.features.max_rdy_count
        self.ready = 0
        self.delivered = 0
        self.said_goodbye = False
        self._connection, self._inbox, self._retry, self._on_room = connection, inbox, retry, on_room
        self._held: dict[bytes, Message] = {}
        self._stopped = self._leaving = self._close_confirmed = False

    @property
    def held(self) -> int:
        return len(self._held)

    def set_ready(self, count: int) -> None:
        if count != self.ready and not self._stopped:
            self.ready = count
            self._connection.send(requests.rdy(count))

    def holds(self, id: bytes, message: Message) -> bool:
        return self._held.get(id) is message

    def retry_delay(self, attempts: int) -> float:
        return self._retry.delay(attempts)

    def answer(self, id: bytes, message: Message, command: bytes) -> None:
        if (latest := self._held.pop(id, None)) is None:
            return
        self._connection.send(command)
        if latest is not message:  # it timed out and came again, and this answers that delivery too
            self._inbox.prune()
        if len(self._held) >= self.ready:
            self._on_room()

    def retry_all(self, sparing: Container[Message]) -> None:
        for message in list(self._held.values()):
            if message not in sparing:
                message.requeue()

    def stop(self) -> None:
        """trio-nsqd does not count what is handed back after CLS as an attempt."""
        if not self._stopped:
            self._stopped = True
            self._connection.send(requests.CLS)

    def leave(self) -> None:
        """`run` returns once the daemon has run every answer."""
        self.stop()
        self._leaving = True
        for message in list(self._held.values()):
            message.requeue(0)
        self._say_goodbye_if_done()

    def _say_goodbye_if_done(self) -> None:
        # Until CLOSE_WAIT, messages may be on their way, and nsqd would keep those for their whole timeout.
        if self._leaving and self._close_confirmed:
            self.said_goodbye = True
            self._connection.send_eof()

    async def run(self) -> Refused:
        """Returns why the connection ended."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_touching)
                reason = await self._connection.run(self._on_frames)
                tasks.cancel_scope.cancel()
            return reason
        finally:
            self._held.clear()
            self._inbox.prune()

    async def _keep_touching(self) -> None:
        while True:
            await anyio.sleep(self._connection.features.msg_timeout / 1000 / _TOUCHES)
            if self._held:
                self._connection.send(b"".join(map(requests.touch, self._held)))

    def _on_frames(self, replies: list[Reply], deliveries: list[Delivery]) -> None:
        if failures := [reply for reply in replies if isinstance(reply, Failure)]:
            self._on_failures(failures)
        if deliveries:
            self._on_deliveries(deliveries)
        if CLOSE_WAIT in replies:
            self._close_confirmed = True
            self._say_goodbye_if_done()

    def _on_failures(self, failures: list[Failure]) -> None:
        address = self._connection.address
        for failure in failures:
            if failure.code not in _TOO_LATE:
                raise error_from(address, failure)
            if failure.code == "E_TOUCH_FAILED":  # which goes on "TOUCH <id> failed"
                self._held.pop(b"".join(failure.text.encode().split()[2:3]), None)
        logger.warning("%s had taken back %d unanswered messages, which may come twice", address, len(failures))
        self._inbox.prune()
        self._on_room()

    def _on_deliveries(self, deliveries: list[Delivery]) -> None:
        held, expected = self._held, len(self._held) + len(deliveries)
        messages = []
        for id, body, attempts, timestamp in deliveries:
            held[id] = message = Message(id, body, attempts, timestamp, self)
            messages.append(message)
        self.delivered += len(messages)
        if self._stopped:
            for message in messages:
                message.requeue(0)
            return
        self._inbox.put(messages)
        if len(held) < expected:  # some timed out and came again, in place of their earlier deliveries
            self._inbox.prune()
