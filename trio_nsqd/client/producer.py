"""Publishing from asyncio or Trio."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Unpack

import anyio
import anyio.lowlevel

from trio_nsqd.client.publish import Body, Publish
from trio_nsqd.client.sender import DEFAULT_TIMEOUT, Sender
from trio_nsqd.client.settings import Addresses, ConnectionOptions, Settings


class Producer:
    """Publishes for any number of tasks, in the order of their calls. `open_producer` makes one.

    A call returns once a daemon has acknowledged it. It raises `Refused` if nothing was stored, and
    `OutcomeUnknown` if something may have been. One that is cancelled may have been stored too.
    """

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    async def publish(self, topic: str, body: Body, *, delay: float = 0) -> None:
        """Publish one message, to be delivered after `delay` seconds."""
        await self._publish(topic, (body,), delay)

    async def publish_many(self, topic: str, bodies: Iterable[Body]) -> None:
        """Publish all of `bodies` or none. Together they must fit the daemon's `--max-body-size`."""
        await self._publish(topic, bodies, 0)

    async def _publish(self, topic: str, bodies: Iterable[Body], delay: float) -> None:
        settled = anyio.Event()
        publish = Publish(topic, bodies, delay, settled.set)
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._sender.submit(publish)
        try:
            await settled.wait()
        except BaseException:
            self._sender.withdraw(publish)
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
