"""Publishing from asyncio or Trio."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Unpack

import anyio
import anyio.lowlevel

from trio_nsqd.client.publish import Body, Publish, several
from trio_nsqd.client.sender import DEFAULT_TIMEOUT, Sender
from trio_nsqd.client.settings import Addresses, ConnectionOptions, Settings

_LARGEST_GROUP = 128


class _Group:
    """Publishes that share a write tend to be answered together, so they share an event, which is slow to make."""

    def __init__(self, write: int) -> None:
        self.write, self.size = write, 0
        self._event: anyio.Event | None = None

    def event(self) -> anyio.Event:
        self._event = self._event or anyio.Event()
        return self._event

    def wake(self) -> None:
        if self._event:
            self._event.set()
            self._event = None


class Producer:
    """Publishes for any number of tasks, in the order of their calls. `open_producer` makes one.

    A call returns once a daemon has acknowledged it. It raises `Refused` if nothing was stored, and
    `OutcomeUnknown` if something may have been. One that is cancelled may have been stored too.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._group = _Group(sender.writes)

    async def publish(self, topic: str, body: Body, *, delay: float = 0) -> None:
        """Publish one message, to be delivered after `delay` seconds."""
        await self._publish(topic, [body], delay)

    async def publish_many(self, topic: str, bodies: Iterable[Body]) -> None:
        """Publish all of `bodies` or none. Together they must fit the daemon's `--max-body-size`."""
        await self._publish(topic, several(bodies), 0)

    async def _publish(self, topic: str, bodies: list[Body], delay: float) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        sender, group = self._sender, self._group
        if group.write != sender.writes or group.size >= _LARGEST_GROUP:
            group = self._group = _Group(sender.writes)
        publish = Publish(topic, bodies, delay, group.wake)
        group.size += 1
        sender.submit(publish)
        try:
            if publish.done:
                await anyio.lowlevel.cancel_shielded_checkpoint()  # or a loop that retries it would never yield
            while not publish.done:
                await group.event().wait()
        except BaseException:
            sender.withdraw(publish)
            raise
        publish.check()


@asynccontextmanager
async def open_producer(
    nsqd: Addresses,
    *,
    timeout: float = DEFAULT_TIMEOUT,  # noqa: ASYNC109 (it is each publish's, and not this call's)
    **options: Unpack[ConnectionOptions],
) -> AsyncIterator[Producer]:
    """A producer that publishes to the first of the `nsqd` addresses that works.

    It connects in the background, so it opens even while every daemon is down. Each publish is tried for
    `timeout` seconds. Leaving the block normally waits for those under way.
    """
    sender = Sender(nsqd, timeout, Settings(**options))
    async with sender.running():
        yield Producer(sender)
