"""`trio-nsqd pub`."""

import codecs
import os
import select
import stat
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from itertools import accumulate
from struct import Struct
from typing import Annotated

import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.client import Connection, connect, sized
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.target import Target, ToolError, checked, tool, valid_name

_READ_SIZE = 1 << 20
_BATCH_SIZE = 128 << 10
_size_field = Struct(">I").pack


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
        *lines, rest = (text if data else text + b"\n").replace(b"\r\n", b"\n").split(b"\n")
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


async def _given(messages: list[str]) -> AsyncGenerator[list[bytes], None]:
    yield list(map(os.fsencode, messages))


class _Publisher:
    """Sends without waiting for each OK, and counts the OKs as they come."""

    def __init__(self, connection: Connection, topic: str, delay: int) -> None:
        self.acknowledged = 0
        self.failure: ToolError | None = None
        self._connection, self._topic, self._delay = connection, topic.encode(), delay
        self._batch_size = min(_BATCH_SIZE, connection.features.get("max_body_size", _BATCH_SIZE) - 4)
        self._unanswered: deque[tuple[int, int]] = deque()  # messages and bytes of each command
        self._all_sent = False

    def _commands(self, bodies: list[bytes]) -> Iterator[bytes]:
        if self._delay:
            self._unanswered += ((1, len(body) + 1) for body in bodies)
            line = b"DPUB %b %d\n" % (self._topic, self._delay)
            yield b"".join([line + sized(body) for body in bodies])
            return
        sizes = list(map(len, bodies))
        ends = [0, *accumulate(map((4).__add__, sizes))]
        start = 0
        while start < len(bodies):
            end = max(bisect_right(ends, ends[start] + self._batch_size) - 1, start + 1)
            count, size = end - start, ends[end] - ends[start]
            self._unanswered.append((count, size - 3 * count))
            pieces = [b""] * (2 * count)
            pieces[0::2], pieces[1::2] = map(_size_field, sizes[start:end]), bodies[start:end]
            head = b"MPUB %b\n%b%b" % (self._topic, _size_field(size + 4), _size_field(count))
            yield b"".join([head if count > 1 else b"PUB %b\n" % self._topic, *pieces])
            start = end

    async def send(self, source: AsyncGenerator[list[bytes], None], done: Callable[[], None]) -> None:
        try:
            async with aclosing(source):
                async for bodies in source:
                    for command in self._commands(bodies):
                        await self._connection.send(command)
        except ToolError as error:  # what went before it still deserves its count
            self.failure = error
        self._all_sent = True
        if not self._unanswered:
            done()

    async def count(self, progress: Callable[[int, int], None]) -> None:
        try:
            while self._unanswered or not self._all_sent:
                for _ in (await self._connection.receive())[0]:
                    count, size = self._unanswered.popleft()
                    self.acknowledged += count
                    progress(size, self.acknowledged)
        except ToolError as error:
            self.failure = error


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[int, int], None]]:
    if not shown:
        yield lambda size, count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    source = os.fstat(0)
    columns = (
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[count]:,} acknowledged"),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=source.st_size if stat.S_ISREG(source.st_mode) else None, count=0)
        yield lambda size, count: bar.update(task, advance=size, count=count)


@tool
async def pub(
    target: Target,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    messages: Annotated[list[str] | None, typer.Argument(metavar="MESSAGE")] = None,
    defer: Annotated[str, typer.Option(metavar="DURATION", help="Deliver only after this long, such as 30s.")] = "0",
) -> None:
    """Publish each MESSAGE, or else each line of standard input.

    Lines end in LF or CRLF, and empty ones are skipped. The status is 0 only if all were acknowledged.
    """
    checked("topic", topic, valid_name)
    delay = round(checked("--defer", defer, values.duration) * 1000)
    if messages and not all(messages):
        raise UsageError("a message cannot be empty")
    async with connect(target) as connection:
        publisher = _Publisher(connection, topic, delay)
        source = _given(messages) if messages else _lines(connection.features.get("max_msg_size", 1 << 20))
        with _progress_bar(sys.stderr.isatty() and not messages and not os.isatty(0)) as progress:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(publisher.send, source, nursery.cancel_scope.cancel)
                await publisher.count(progress)
                nursery.cancel_scope.cancel()
    if publisher.failure:
        raise ToolError(f"{publisher.failure}. The first {publisher.acknowledged} messages were acknowledged")
    if sys.stderr.isatty():
        print(f"published {publisher.acknowledged:,} to {topic}", file=sys.stderr)
