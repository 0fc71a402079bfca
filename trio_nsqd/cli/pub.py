"""`trio-nsqd pub` and `cancel`."""

import codecs
import os
import select
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated

import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.errors import ToolError, UsageError, checked
from trio_nsqd.cli.progress import Progress, progress_bar, size_of_file
from trio_nsqd.cli.target import TcpTarget, explaining_client_errors, tool, valid_name
from trio_nsqd.protocol import keys
from trio_nsqd.protocol.replies import Features

if TYPE_CHECKING:  # every command imports this module, and most have no use for the client
    from trio_nsqd.client.publish import Publish
    from trio_nsqd.client.sender import Sender

_READ_SIZE = 1 << 20
_BATCH_SIZE = 128 << 10
_MOST_PENDING = 4 << 20
_TIMEOUT = 600.0  # long, for a slow link; heartbeats tell sooner if the daemon is gone


def _read() -> bytes:
    try:
        select.select([0], [], [])  # whoever shares it may have made it non-blocking
        return os.read(0, _READ_SIZE)
    except OSError as error:
        raise ToolError(f"cannot read standard input: {error.strerror}") from None


async def _lines(largest: int) -> AsyncGenerator[list[bytes], None]:
    """Standard input's lines, as soon as they come."""
    rest, number, first = b"", 0, True
    while True:
        data = await trio.to_thread.run_sync(_read, abandon_on_cancel=True)
        if first and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ToolError("the input is UTF-16, whose lines cannot be told apart as bytes; convert it to UTF-8")
        text = rest + (data.removeprefix(codecs.BOM_UTF8) if first else data)
        if not (data or number) and b"\r" in text[:-1]:
            raise ToolError("the input's lines end in CR alone; convert them to LF or CRLF")
        text = text if data else text + b"\n"
        *lines, rest = (text.replace(b"\r\n", b"\n") if b"\r" in text else text).split(b"\n")  # `in` is far quicker
        if len(rest) > largest + 1:
            lines.append(rest)
        if lines and max(map(len, lines)) > largest:
            index = next(index for index, line in enumerate(lines) if len(line) > largest)
            yield list(filter(None, lines[:index]))
            raise ToolError(f"line {number + index + 1} is longer than the daemon's --max-msg-size of {largest}")
        yield list(filter(None, lines))
        number, first = number + len(lines), False
        if not data:
            return


async def _given(messages: list[str], largest: int | None) -> AsyncGenerator[list[bytes], None]:
    bodies = list(map(os.fsencode, messages))
    if largest and max(map(len, bodies)) > largest:
        raise ToolError(f"a message is longer than the daemon's --max-msg-size of {largest}")
    yield bodies


def _batches(bodies: list[bytes], limit: int) -> Iterator[list[bytes]]:
    """Runs that fit `limit` with their size fields. A body that does not fit goes alone."""
    ends = [0, *accumulate(map((4).__add__, map(len, bodies)))]
    start = 0
    while start < len(bodies):
        end = max(bisect_right(ends, ends[start] + limit) - 1, start + 1)
        yield bodies[start:end]
        start = end


class _Publisher:
    """Submits without waiting for each OK, and counts the OKs as they come, up to the first failure."""

    def __init__(self, sender: "Sender", topic: str, delay: float, progress: Progress) -> None:
        self.acknowledged = 0
        self._sender, self._topic, self._delay, self._progress = sender, topic, delay, progress
        self._pending: deque[tuple[Publish, int]] = deque()  # with the number of messages in each
        self._pending_size = 0
        self._counted = trio.Event()
        self._reading = trio.CancelScope()

    def _count(self) -> None:
        while self._pending and (publish := self._pending[0][0]).done:
            if publish.error:
                self._reading.cancel()
                break
            _, count = self._pending.popleft()
            self._pending_size -= publish.size
            self.acknowledged += count
            self._progress(publish.size - 4 - 3 * count, self.acknowledged)  # as lines, with their ends
        self._counted.set()

    async def _wait(self, pending_size: int) -> None:
        while self._pending_size > pending_size:
            self._pending[0][0].check()
            self._counted = trio.Event()
            await self._counted.wait()

    async def send(self, source: AsyncGenerator[list[bytes], None], features: Features) -> None:
        from trio_nsqd.client.publish import Publish

        limit = 0 if self._delay else min(_BATCH_SIZE, (features.max_body_size or _BATCH_SIZE) - 4)
        try:
            with self._reading:
                async with aclosing(source):
                    async for bodies in source:
                        for batch in _batches(bodies, limit):
                            publish = Publish(self._topic, batch, self._delay, self._count)
                            self._pending.append((publish, len(batch)))
                            self._pending_size += publish.size
                            self._sender.submit(publish)
                        await self._wait(_MOST_PENDING)
        except ToolError:
            await self._wait(0)  # what went before the bad line still deserves its count
            raise
        await self._wait(0)


async def _gathered(source: AsyncGenerator[list[bytes], None], features: Features) -> list[bytes]:
    """All of it, since one key covers one publish."""
    bodies: list[bytes] = []
    size, limit = 0, features.max_body_size or _MOST_PENDING
    async with aclosing(source):
        async for more in source:
            bodies += more
            size += sum(map(len, more))
            if size > limit and len(bodies) > 1:
                raise ToolError(f"with --key, the messages must together fit the daemon's --max-body-size of {limit}")
    return bodies


async def _publish_once(sender: "Sender", topic: str, delay: float, key: str, bodies: list[bytes]) -> None:
    from trio_nsqd.client.publish import Publish

    settled = trio.Event()
    sender.submit(publish := Publish(topic, bodies, delay, settled.set, key))
    await settled.wait()
    publish.check()
    if publish.repeated:
        print(f"a repeat: {topic} remembers this key, so nothing was stored")
    elif sys.stderr.isatty():
        print(f"published {len(bodies):,} to {topic}", file=sys.stderr)


@tool
async def pub(
    target: TcpTarget,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    messages: Annotated[list[str] | None, typer.Argument(metavar="MESSAGE")] = None,
    defer: Annotated[str, typer.Option(metavar="DURATION", help="Deliver only after this long, such as 30s.")] = "0",
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="Publish all as one, unless the topic remembers this key."),
    ] = None,
) -> None:
    """Publish each MESSAGE, or else each line of standard input.

    Lines end in LF or CRLF, and empty ones are skipped. The status is 0 only if all were acknowledged.
    """
    from trio_nsqd.client.sender import Sender
    from trio_nsqd.client.settings import Settings

    checked("topic", topic, valid_name)
    delay = checked("--defer", defer, values.duration)
    if key is not None:
        checked("--key", key, keys.encode)
    if messages and not all(messages):
        raise UsageError("a message cannot be empty")
    with explaining_client_errors():
        sender = Sender(target.address, _TIMEOUT, Settings(**target.client_options()))
        async with sender.running():
            features = await sender.wait_connected()
            largest = features.max_msg_size
            source = _given(messages, largest) if messages else _lines(largest or 1 << 20)
            if key is not None:
                return await _publish_once(sender, topic, delay, key, await _gathered(source, features))
            shown = sys.stderr.isatty() and not messages and not os.isatty(0)
            with progress_bar("acknowledged", size_of_file(0) if shown else None, shown=shown) as progress:
                publisher = _Publisher(sender, topic, delay, progress)
                try:
                    with explaining_client_errors():
                        await publisher.send(source, features)
                except ToolError as error:
                    raise ToolError(f"{error}. The first {publisher.acknowledged} messages were acknowledged") from None
    if sys.stderr.isatty():
        print(f"published {publisher.acknowledged:,} to {topic}", file=sys.stderr)


@tool
async def cancel(
    target: TcpTarget,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    key: Annotated[str, typer.Argument(metavar="KEY")],
) -> None:
    """Take back the publish with that key, from every channel where it is not in flight or finished."""
    from trio_nsqd.client import open_producer

    checked("topic", topic, valid_name)
    checked("key", key, keys.encode)
    with explaining_client_errors():
        async with open_producer(target.address, timeout=_TIMEOUT, **target.client_options()) as producer:
            result = await producer.cancel(topic, key)
    if not result.found:
        raise ToolError(f"topic {topic} does not remember that key on this node")
    print(f"dropped {result.dropped} messages; too late for {result.too_late} channels")
