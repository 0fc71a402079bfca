"""What keeps a producer's outbox moving: a connection to one of its daemons, and the deadlines."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from trio_nsqd.client.connection import HANDSHAKE_TIMEOUT, Connection, connect
from trio_nsqd.client.errors import Invalid, Refused, TopicFull, Unavailable, error_from
from trio_nsqd.client.outbox import Outbox
from trio_nsqd.client.publish import Publish
from trio_nsqd.client.retry import RECONNECTING, Outage
from trio_nsqd.client.settings import Addresses, Settings, check_addresses, check_seconds
from trio_nsqd.client.tasks import Doorbell, in_background
from trio_nsqd.protocol.replies import Delivery, Failure, Features, Reply

DEFAULT_TIMEOUT = 30.0
_CHECKS = 4  # for progress, in each period of patience
_NOTHING_STORED = (" failed DRAINING", " failed DISK_FULL", "E_AUTH_FAILED ")


class Sender:
    """It does the work of `Producer` and `BlockingProducer`. Its I/O is all in the tasks that `running` starts."""

    def __init__(self, addresses: Addresses, timeout: float, settings: Settings) -> None:
        self._addresses = check_addresses(addresses)
        if not self._addresses:
            raise Invalid("a producer needs at least one address")
        self._timeout = check_seconds("timeout", timeout, least=0.001)
        self._patience = timeout / 3  # with one daemon, so that a publish has time to try another
        self._settings = settings
        self.writes = 0  # so far, on all connections
        self._outbox = Outbox()
        self._connection: Connection | None = None
        self._stalled_checks = 0
        self._explained = False  # the connection ended with an error frame after which nothing was stored
        self._culprit_found = False  # and that error was one publish's fault, not the daemon's
        self._trouble: Refused | None = None  # why the last connection ended
        self._closed: Refused | None = None  # why no publish is taken any more
        self._changed = Doorbell()

    def submit(self, publish: Publish) -> None:
        if self._closed:
            publish.settle(self._closed)
        elif not publish.done:
            self._outbox.submit(publish, anyio.current_time() + self._timeout)
            self._flush()

    def withdraw(self, publish: Publish) -> None:
        """Never send it, or never again."""
        self._outbox.fail(publish, Refused("cancelled"))
        self._changed.ring()

    async def wait_connected(self) -> Features:
        while not self._connection:
            if self._closed:
                raise self._closed
            await self._changed.wait()
        return self._connection.features

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A block that ends normally waits for the outcome of what it has submitted."""
        reason = Unavailable("the producer is closed")
        try:
            async with in_background(self._run):
                yield
                self._closed = self._closed or reason
                while self._outbox.next_deadline < math.inf:
                    await self._changed.wait()
        finally:
            self._close(reason)

    def _close(self, reason: Refused) -> None:
        self._closed = self._closed or reason
        self._fail_due(math.inf, reason)

    def _fail_due(self, now: float, reason: Refused) -> None:
        self._outbox.fail_due(now, reason)
        self._changed.ring()

    def _flush(self) -> None:
        if self._connection:
            self._connection.send_later(self._release)

    def _release(self) -> bytes:
        assert self._connection
        self.writes += 1
        commands = self._outbox.release(self._connection.features)
        self._changed.ring()  # it may have refused some
        return commands

    async def _run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._enforce_deadlines)
            if self._settings.fail_fast:
                await self._connect_once()
            else:
                tasks.start_soon(self._watch_progress)
                await self._keep_connected()

    async def _enforce_deadlines(self) -> None:
        while True:
            # No publish that is yet to come can be due sooner than this, so none needs to wake it.
            await anyio.sleep_until(min(self._outbox.next_deadline, anyio.current_time() + self._timeout))
            if self._outbox.next_deadline <= (now := anyio.current_time()):
                cause = "" if self._connection or not self._trouble else f"; {self._trouble}"
                reason = Unavailable(f"no daemon acknowledged it within {self._timeout:g} s{cause}")
                if self._settings.fail_fast:
                    self._close(reason)
                self._fail_due(now, reason)

    async def _watch_progress(self) -> None:
        """Leave a daemon that has stopped answering, as when its disk hangs. Heartbeats would not show that."""
        while True:
            await anyio.sleep(self._patience / _CHECKS)
            self._stalled_checks = self._stalled_checks + 1 if self._outbox.unanswered else 0
            if self._connection and self._stalled_checks > _CHECKS:
                address = self._connection.address
                self._connection.abort(Unavailable(f"{address} has answered no publish for {self._patience:.3g} s"))

    async def _connect_once(self) -> None:
        for address in self._addresses:
            reason, connected = await self._use(address)
            if connected:
                break
        self._close(reason)

    async def _keep_connected(self) -> None:
        outages = {address: Outage(address) for address in self._addresses}
        while True:
            reasons = []
            for address, outage in outages.items():
                while True:
                    reason, _ = await self._use(address, outage)
                    if not self._culprit_found:
                        break
                outage.failed(reason)
                reasons.append(reason)
                self._trouble = reason
            if not any(isinstance(reason, Unavailable) for reason in reasons):
                self._fail_due(math.inf, reason)  # a wrong secret, say, is not worth waiting out
            await anyio.sleep(RECONNECTING.delay(min(outage.failures for outage in outages.values())))

    async def _use(self, address: str, outage: Outage | None = None) -> tuple[Refused, bool]:
        """Publish through `address` for as long as possible. Returns why that ended, and whether it began."""
        self._explained = self._culprit_found = False
        wishes = {"keep_open_on_refusal": not self._settings.fail_fast}
        try:
            async with connect(address, self._settings, wishes, min(self._patience, HANDSHAKE_TIMEOUT)) as connection:
                if outage:
                    outage.connected()
                self._connection, self._stalled_checks = connection, 0
                self._changed.ring()
                self._flush()
                try:
                    return await connection.run(self._on_frames), True
                finally:
                    self._connection = None
                    self._outbox.recall(maybe_stored=not self._explained)
        except Refused as reason:
            return reason, False

    def _on_frames(self, replies: list[Reply], _: list[Delivery]) -> None:
        assert self._connection
        try:
            if replies:
                self._stalled_checks = 0
            for reply in replies:
                if isinstance(reply, Failure):
                    self._on_failure(self._connection, reply)
                elif self._outbox.unanswered:
                    self._outbox.answer(None)
            if self._outbox.waiting:
                self._flush()
        finally:
            self._changed.ring()

    def _on_failure(self, connection: Connection, failure: Failure) -> None:
        """An error frame answers the oldest publish. As a rule the daemon then runs no more, and closes."""
        reason = error_from(connection.address, failure)
        harmless = any(sign in failure.text for sign in _NOTHING_STORED)
        culprit = self._outbox.unanswered > 0 and not (harmless or isinstance(reason, Unavailable))
        if culprit:
            self._outbox.answer(reason)
            if isinstance(reason, TopicFull) and connection.features.keep_open_on_refusal:
                return
        self._explained, self._culprit_found = culprit or harmless, culprit
        raise reason
