"""Keeping a consumer subscribed to every node that it was given or that a lookupd names."""

from collections.abc import Callable, Sequence

import anyio
import attrs
from anyio.abc import TaskGroup

from trio_nsqd.client.connection import HANDSHAKE_TIMEOUT, Connection, connect
from trio_nsqd.client.errors import Refused, Unavailable
from trio_nsqd.client.inbox import Inbox
from trio_nsqd.client.lookup import Lookupd
from trio_nsqd.client.retry import RECONNECTING, Backoff, Outage, jittered
from trio_nsqd.client.settings import Settings
from trio_nsqd.client.shares import Shares
from trio_nsqd.client.subscription import Subscription
from trio_nsqd.client.tasks import Doorbell
from trio_nsqd.protocol import requests

_STRAGGLERS = 1.0  # how long opening waits for other nodes, once it has one
_PARTING_TIME = 5.0
_WISHES = {"output_buffer_timeout": 25}  # nsqd would otherwise hold a message back for 250 ms


@attrs.frozen(kw_only=True)
class Plan:
    """What a consumer subscribes to, where, and how."""

    topic: str
    channel: str
    addresses: Sequence[str]
    lookupds: Sequence[Lookupd]
    lookupd_interval: float
    retry: Backoff
    settings: Settings


class Nodes:
    """A node that no lookupd names any more keeps its connection, but is not dialled again."""

    def __init__(self, plan: Plan, inbox: Inbox, shares: Shares) -> None:
        self.failure: Refused | None = None  # what stopped it, under `fail_fast`
        self._plan, self._inbox, self._shares = plan, inbox, shares
        self._named: dict[Lookupd, set[str]] = {}  # each one's latest answer
        self._followed: set[str] = set()
        self._subscriptions: set[Subscription] = set()
        self._untried: set[str | Lookupd] = {*plan.addresses, *plan.lookupds}
        self._refusal: Refused | None = None
        self._worth_waiting = False  # some node or lookupd was merely unavailable
        self._changed = Doorbell()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def wait_opened(self) -> None:
        """Until each node has been tried. Raises if all refused: a wrong secret, say, is not worth waiting out."""
        await self._until(lambda: self._subscriptions or not self._untried)
        with anyio.move_on_after(_STRAGGLERS):
            await self._until(lambda: not self._untried)
        if self.failure:
            raise self.failure
        if self._refusal and not (self._subscriptions or self._worth_waiting):
            raise self._refusal

    def stop(self) -> None:
        """Take no more messages, and hand back those that wait."""
        for subscription in self._subscriptions:
            subscription.stop()
        for message in self._inbox.close():
            message.requeue(0)

    def retry_taken(self) -> None:
        """Requeue as failed each unanswered message that has left the inbox."""
        waiting = set(self._inbox)
        for subscription in self._subscriptions:
            subscription.retry_all(sparing=waiting)

    async def leave(self) -> None:
        """Hand back every message, and wait for the nodes to have run every answer, even if cancelled."""
        self.stop()
        for subscription in self._subscriptions:
            subscription.leave()
        with anyio.move_on_after(_PARTING_TIME, shield=True):
            await self._until(lambda: not self._subscriptions)
        if self._subscriptions:
            reason = Unavailable("a daemon did not confirm the last answers, so those messages may come again")
            self._fail(reason, Outage("a daemon"))

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            self._follow_new(tasks)
            for lookupd in self._plan.lookupds:
                tasks.start_soon(self._poll, lookupd, tasks)
            await self._shares.take_turns()

    def _wanted(self) -> set[str]:
        return set() if self._inbox.closed else set(self._plan.addresses).union(*self._named.values())

    def _follow_new(self, tasks: TaskGroup) -> None:
        for address in sorted(self._wanted() - self._followed):
            self._followed.add(address)
            self._untried.add(address)
            tasks.start_soon(self._follow, address)

    def _tried(self, source: str | Lookupd) -> None:
        self._untried.discard(source)
        self._changed.ring()

    def _report(self, source: str | Lookupd, reason: Refused, outage: Outage) -> None:
        if isinstance(reason, Unavailable):
            self._worth_waiting = True
        else:
            self._refusal = reason
        self._fail(reason, outage)
        self._tried(source)

    def _fail(self, reason: Refused, outage: Outage) -> None:
        if self._plan.settings.fail_fast:
            self.failure = self.failure or reason
            self.stop()
        else:
            outage.failed(reason)

    async def _poll(self, lookupd: Lookupd, tasks: TaskGroup) -> None:
        outage, interval = Outage(lookupd.name), self._plan.lookupd_interval
        eager, fruitless = Backoff(RECONNECTING.first, interval), 0
        while not self._inbox.closed:
            try:
                self._named[lookupd] = await lookupd.ask()
            except Unavailable as reason:
                self._report(lookupd, reason, outage)
            else:
                outage.ended()
                self._follow_new(tasks)
                self._tried(lookupd)
            # With no node to use it asks again soon, so that a new topic need not wait out the interval.
            fruitless = 0 if self._subscriptions else fruitless + 1
            await anyio.sleep(eager.delay(fruitless) if fruitless else jittered(interval))

    async def _follow(self, address: str) -> None:
        outage = Outage(address)
        while address in self._wanted():
            try:
                async with connect(address, self._plan.settings, _WISHES) as connection:
                    await self._subscribe(connection)
                    outage.connected()
                    await self._consume(connection)
            except Refused as reason:
                self._report(address, reason, outage)
                await anyio.sleep(RECONNECTING.delay(outage.failures))
        self._followed.remove(address)
        self._tried(address)

    async def _subscribe(self, connection: Connection) -> None:
        if self._plan.settings.identify.get("watch_only") and not connection.features.trio_nsqd_version:
            raise Refused(f"{connection.address} is not trio-nsqd, so watching could use up its backlog; use a channel")
        with anyio.move_on_after(HANDSHAKE_TIMEOUT) as scope:
            await connection.ask(requests.sub(self._plan.topic, self._plan.channel))
        if scope.cancelled_caught:
            raise Unavailable(f"{connection.address} did not answer SUB in {HANDSHAKE_TIMEOUT:g} s")

    async def _consume(self, connection: Connection) -> None:
        """Raises why the connection ended, unless we ended it."""
        if self._inbox.closed:
            return
        subscription = Subscription(connection, self._inbox, self._plan.retry, self._shares.apply)
        self._subscriptions.add(subscription)
        self._shares.add(subscription)
        self._tried(connection.address)
        try:
            reason = await subscription.run()
        finally:
            self._subscriptions.remove(subscription)
            self._shares.remove(subscription)
            self._changed.ring()
        if not subscription.said_goodbye:
            raise reason
