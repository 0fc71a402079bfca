"""Consuming from asyncio or Trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from inspect import isawaitable
from time import perf_counter
from typing import Self, Unpack

import anyio
import anyio.lowlevel

from trio_nsqd.client.errors import Invalid, logger
from trio_nsqd.client.inbox import Inbox
from trio_nsqd.client.lookup import Lookupd
from trio_nsqd.client.message import Message
from trio_nsqd.client.nodes import Nodes, Plan
from trio_nsqd.client.retry import Backoff
from trio_nsqd.client.settings import (
    Addresses,
    ConnectionOptions,
    Settings,
    check_addresses,
    check_count,
    check_name,
    check_seconds,
    listed,
)
from trio_nsqd.client.shares import Shares
from trio_nsqd.client.tasks import in_background

Handler = Callable[[Message], Awaitable[object]]

_SLICE = 0.001  # how long handlers that never wait may keep the event loop to themselves


class _NotAsync(TypeError):
    """The handler would fail on every message, after doing its work, so this is raised and not retried."""


class Consumer:
    """The messages of one channel, from all of its nodes. `open_consumer` makes one.

    `run` answers each message for its handler. With `async for` or `receive_many`, answering is up to you.
    """

    def __init__(self, nodes: Nodes, inbox: Inbox, shares: Shares, name: str, max_in_flight: int | None) -> None:
        self._nodes, self._inbox, self._shares, self._name = nodes, inbox, shares, name
        self._max_in_flight = max_in_flight
        self._started = False
        self._yield_at = 0.0

    def set_max_in_flight(self, count: int) -> None:
        """Change how many unanswered messages it may have. 0 asks for no more, until it is raised again."""
        self._max_in_flight = check_count("max_in_flight", count, least=0)
        if self._started:
            self._shares.set_total(count)

    def stop(self) -> None:
        """Take no more messages, and hand back those that no handler has begun. Running handlers go on."""
        self._nodes.stop()

    def _start(self, at_once: int) -> None:
        """No message is asked for until someone is there to take it."""
        if not self._started:
            self._started = True
            self.set_max_in_flight(at_once if self._max_in_flight is None else self._max_in_flight)

    async def _wait(self) -> bool:
        """Whether there is a message to take, as against the consumer having stopped."""
        # A checkpoint for each message would cost more than all else together, so they come by the clock.
        if perf_counter() > self._yield_at:
            await anyio.lowlevel.checkpoint()
            self._yield_at = perf_counter() + _SLICE
        if not self._inbox:
            await self._inbox.wait()
        return not self._inbox.closed

    def _check(self) -> None:
        if self._nodes.failure:
            raise self._nodes.failure

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        self._start(1)
        if await self._wait():
            return self._inbox.take()
        self._check()
        raise StopAsyncIteration

    async def receive_many(self, most: int) -> list[Message]:
        """Up to `most` messages: those at hand as soon as there is one. Empty once the consumer has stopped."""
        self._start(check_count("most", most, least=1))
        if await self._wait():
            return self._inbox.take_many(most)
        self._check()
        return []

    async def run(self, handler: Handler, *, concurrency: int = 1) -> None:
        """Call `handler` with each message, up to `concurrency` at once. Returns after `stop`, when they have ended.

        A message is finished if its handler returns, and requeued if it raises, unless the handler has answered it.
        """
        if not callable(handler):
            raise TypeError(f"the handler must be an async function, not {type(handler).__name__}")
        self._start(check_count("concurrency", concurrency, least=1))
        if self._max_in_flight and concurrency > self._max_in_flight:
            logger.warning("%s: max_in_flight is %d, which limits concurrency", self._name, self._max_in_flight)
        try:
            async with anyio.create_task_group() as workers:
                for _ in range(concurrency):
                    workers.start_soon(self._work, handler)
        except BaseExceptionGroup as group:  # of KeyboardInterrupt or the like, which programs expect by itself
            raise group.exceptions[0] from None
        self._check()

    async def _work(self, handler: Handler) -> None:
        while await self._wait():
            message = self._inbox.take()
            try:
                if not isawaitable(handling := handler(message)):
                    raise _NotAsync("the handler must be an async function")
                await handling
            except BaseException as error:
                if not _is_failure(error):
                    if message.in_flight and not self._inbox.closed:
                        self._inbox.put_back(message)  # for the next `run`, or to be handed back
                    raise
                logger.exception("%s: the handler failed on %r", self._name, message)
                message.requeue()
            else:
                message.finish()


def _is_failure(error: BaseException) -> bool:
    """Whether a handler failed, as against being interrupted."""
    if isinstance(error, asyncio.CancelledError):  # asyncio raises this too if what it awaited was cancelled
        return not ((task := asyncio.current_task()) and task.cancelling())
    return isinstance(error, Exception) and not isinstance(error, _NotAsync)


@asynccontextmanager
async def open_consumer(
    topic: str,
    channel: str,
    *,
    nsqd: Addresses = (),
    lookupd: Addresses = (),
    max_in_flight: int | None = None,
    retry_delay: float = 1.0,
    max_retry_delay: float = 600.0,
    lookupd_interval: float = 15.0,
    **options: Unpack[ConnectionOptions],
) -> AsyncIterator[Consumer]:
    """A consumer of `channel` on each of the `nsqd` addresses, and on each node that a `lookupd` names.

    It has subscribed on the nodes that are up when the block begins, and keeps trying the others. However
    the block ends, unanswered messages are handed back. By default `max_in_flight` is as many as are taken at once.
    """
    settings = Settings(**options)
    plan = Plan(
        topic=check_name("topic", topic),
        channel=check_name("channel", channel),
        addresses=check_addresses(nsqd),
        lookupds=[Lookupd(address, topic, settings.tls) for address in listed(lookupd)],
        lookupd_interval=check_seconds("lookupd_interval", lookupd_interval, least=0.01),
        retry=Backoff(check_seconds("retry_delay", retry_delay), check_seconds("max_retry_delay", max_retry_delay)),
        settings=settings,
    )
    if not (plan.addresses or plan.lookupds):
        raise Invalid("a consumer needs an address in nsqd or in lookupd")
    if max_in_flight is not None:
        check_count("max_in_flight", max_in_flight, least=0)
    inbox, shares = Inbox(), Shares()
    nodes = Nodes(plan, inbox, shares)
    async with in_background(nodes.run):
        try:
            await nodes.wait_opened()
            yield Consumer(nodes, inbox, shares, f"{topic}/{channel}", max_in_flight)
        except Exception:
            nodes.retry_taken()  # or a message that crashes its `async for` would never use up its attempts
            raise
        finally:
            await nodes.leave()
    if nodes.failure:
        raise nodes.failure
