"""`trio-nsqd dump`, `load` and `move`."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any, BinaryIO

import attrs
import trio
import typer
from xxhash import xxh3_64

from trio_nsqd import values
from trio_nsqd.cli.api import Api, Refusal, api_of
from trio_nsqd.cli.errors import ToolError, UsageError, checked
from trio_nsqd.cli.progress import Progress, progress_bar, size_of_file
from trio_nsqd.cli.target import HttpTarget, tool
from trio_nsqd.logger import printable
from trio_nsqd.model.dump import BadLine, End, Header, Piece, Record, encode, pieces

_BLOCK = 2 << 20
_POLL = 0.1


def _lost(damaged: int) -> ToolError:
    return ToolError(f"{damaged} messages are damaged on the node's disk, and were left out")


@tool
async def dump(
    target: HttpTarget,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="Only this topic.")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Only channels of this name.")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="ready|in_flight|deferred|dead", help="Only messages in this state.")
    ] = None,
) -> None:
    """Print a running node's topics, channels and unfinished messages as JSON Lines, and change nothing."""
    count, damaged, after, checksum = 0, 0, None, xxh3_64()
    api = api_of(target)
    with progress_bar("dumped", None, shown=not sys.stdout.isatty()) as progress:
        while True:
            text, about = await api.page("GET", "/dump", topic=topic, channel=channel, state=state, after=after)
            checksum.update(text := text.removesuffix(encode([End()])))
            sys.stdout.buffer.write(_escaped(text) if sys.stdout.isatty() else text)
            count, damaged = count + about["messages"], damaged + about["damaged"]
            progress(0, count)
            if (after := about["next"]) is None:
                break
    sys.stdout.buffer.write(_last_line(checksum))
    sys.stdout.buffer.flush()
    if sys.stderr.isatty():
        print(f"dumped {count:,} messages", file=sys.stderr)
    if damaged:
        raise _lost(damaged)


def _last_line(checksum: xxh3_64) -> bytes:
    return encode([End(checksum.hexdigest())])


def _escaped(text: bytes) -> bytes:
    """JSON lets some control characters stand, which a terminal would obey."""
    return "\n".join(map(printable, text.decode().split("\n"))).encode()


@attrs.define
class _Loader:
    """It sends pieces of a dump in order, and keeps count of how far the node has stored them."""

    api: Api
    requeue: bool = False
    messages: int = 0
    line: int = 1  # all before this one are stored
    unsure: bool = False  # whether some after it may be
    _notes: set[str] = attrs.Factory(set)

    async def send(self, piece: Piece) -> None:
        self.line, self.unsure = piece.line, True
        try:
            self._count(await self.api.call("POST", "/load", piece.text, requeue=self.requeue or None))
        except Refusal as refusal:
            self._count(refusal.answer)
            self.line += refusal.answer.get("line", 1) - 1
            raise

    def _count(self, answer: dict[str, Any]) -> None:
        self.messages, self.unsure = self.messages + answer.get("messages", 0), False
        for note in answer.get("notes", ()):
            if note not in self._notes:
                self._notes.add(note)
                print(f"note: {printable(note)}", file=sys.stderr)

    def how_far(self) -> str:
        doubt = f", and perhaps up to {_BLOCK >> 20} MB after it" if self.unsure else ""
        return f"Loaded {self.messages} messages: all before line {self.line}{doubt}. --from-line={self.line} goes on"


def _read(file: BinaryIO, progress: Callable[[int], None]) -> Iterator[Piece]:
    """Raises BadLine, and ToolError after the last piece if the dump was cut short."""
    first: Record | None = None
    for piece in pieces(iter(partial(file.read, _BLOCK), b"")):
        if first is None and (first := _first(piece)) and not isinstance(first, Header):
            raise BadLine(piece.line_of(0), 'a dump begins with {"type":"dump","version":1}', [])
        yield piece
        progress(len(piece.text))
    if not isinstance(next(reversed(piece.decode()), None), End):
        raise ToolError('the dump was cut short: its last line is not {"type":"end"}')


def _first(piece: Piece) -> Record | None:
    try:
        return next(iter(piece.decode()), None)
    except BadLine as bad:
        if not bad.before:
            raise
        return bad.before[0]


def _is_as_dumped(file: BinaryIO, size: int) -> bool:
    checksum = xxh3_64()
    left = size - len(_last_line(checksum))
    with progress_bar("loaded; reading the file", size) as progress:
        while left > 0 and (block := file.read(min(left, _BLOCK))):
            checksum.update(block)
            left -= len(block)
            progress(len(block), 0)
    return file.read(_BLOCK) == _last_line(checksum)


def _check(file: BinaryIO, size: int) -> None:
    """Read it all, so that a mistake loads nothing. Only a file that has been changed can have one."""
    start = file.tell()
    try:
        if not _is_as_dumped(file, size):
            file.seek(start)
            with progress_bar("loaded; checking the file", size) as progress:
                for piece in _read(file, lambda more: progress(more, 0)):
                    piece.decode()
    except BadLine as bad:
        raise ToolError(f"line {bad.line}: {bad}. Nothing was loaded") from None
    except ToolError as error:
        raise ToolError(f"{error}. Nothing was loaded") from None
    file.seek(start)


@tool
async def load(
    target: HttpTarget,
    path: Annotated[str, typer.Argument(metavar="FILE", help="By default standard input.", show_default=False)] = "-",
    requeue: Annotated[bool, typer.Option("--requeue", help="Make dead letters ready, with attempts reset.")] = False,
    from_line: Annotated[int, typer.Option(min=1, metavar="N", help="Go on with a load that stopped here.")] = 1,
) -> None:
    """Read a dump into a running node, each message into its own channels."""
    if path == "-" and sys.stdin.isatty():
        raise UsageError("give the FILE to load, or pipe it in")
    with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:  # noqa: ASYNC230 - no other task
        if size := size_of_file(file.fileno()):
            _check(file, size)
        api = api_of(target)
        await api.call("POST", "/load")
        await _load(_Loader(api, requeue, line=from_line), file, size)


def _one_ahead(reading: Iterator[Piece]) -> Iterator[Piece]:
    """Read the next piece while the node stores this one."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, reading, None)
        while piece := coming.result():
            coming = thread.submit(next, reading, None)
            yield piece


async def _load(loader: _Loader, file: BinaryIO, size: int | None) -> None:
    first = loader.line
    try:
        with progress_bar("loaded", size) as progress:
            reading = _read(file, lambda more: progress(more, loader.messages))
            for piece in _one_ahead(reading) if size else reading:  # a read from a pipe might never end
                if (wanted := piece.from_line(first)).text:
                    await loader.send(wanted)
                    loader.line = piece.end
    except BadLine as bad:
        raise ToolError(f"line {bad.line}: {bad}. {loader.how_far()}") from None
    except Refusal as refusal:
        raise ToolError(f"line {loader.line}: {refusal}. {loader.how_far()}") from None
    except (ToolError, OSError, KeyboardInterrupt) as error:
        raise ToolError(f"{str(error) or 'interrupted'}. {loader.how_far()}") from None
    if loader.line == first:
        raise UsageError(f"--from-line={first} is past the end of the dump")
    print(f"loaded {loader.messages} messages")


@attrs.define
class _Mover:
    """Three tasks work on successive pages, so that neither node waits for the other."""

    source: Api
    loader: _Loader
    progress: Progress
    damaged: int = 0

    async def run(self, impatient_at: float) -> None:
        while (await self.source.call("POST", "/move/begin"))["left"]:
            before = self.loader.messages
            await self.one_pass(in_flight=trio.current_time() >= impatient_at)
            if self.loader.messages == before:
                await trio.sleep(min(max(impatient_at - trio.current_time(), _POLL), 5 * _POLL))

    async def one_pass(self, *, in_flight: bool) -> None:
        pages_in, pages = trio.open_memory_channel[tuple[bytes, str]](0)
        receipts_in, receipts = trio.open_memory_channel[str](1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._take, pages_in, in_flight)
            nursery.start_soon(self._store, pages, receipts_in)
            async for receipt in receipts:
                released = await self.source.call("POST", "/move/release", receipt=receipt)
                self.progress(released["count"], self.loader.messages)

    async def _take(self, pages: trio.MemorySendChannel[tuple[bytes, str]], in_flight: bool) -> None:
        after = None
        while True:
            text, about = await self.source.page("POST", "/move/offer", in_flight=in_flight, after=after)
            self.damaged += about["damaged"]
            await pages.send((text, about["receipt"]))
            if (after := about["next"]) is None:
                return pages.close()

    async def _store(
        self, pages: trio.MemoryReceiveChannel[tuple[bytes, str]], receipts: trio.MemorySendChannel[str]
    ) -> None:
        async for text, receipt in pages:
            # A page is mostly one request. With very many channels it can be too large for that.
            blocks = (text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK))
            for piece in pieces(blocks) if len(text) > 2 * _BLOCK else [Piece(text, 1)]:
                await self.loader.send(piece)
            await receipts.send(receipt)
        receipts.close()


@tool
async def move(
    target: HttpTarget,
    to: Annotated[str, typer.Option(metavar="HTTP_ADDRESS", help="The node that takes the messages.")],
    wait: Annotated[
        str, typer.Option(metavar="DURATION", help="How long consumers have to finish what is in flight.")
    ] = "10s",
) -> None:
    """Retire a node: refuse its publishes, and move every unfinished message to another."""
    patience = checked("--wait", wait, values.duration)
    source = api_of(target)
    other = Api(to, target.tls_context(), "--to")
    ours, theirs = [(await api.call("GET", "/info")).get("run_id") for api in (source, other)]
    if not (ours and theirs):
        raise ToolError(f"{to if ours else source.address} is not a trio-nsqd that can take part in a move")
    if ours == theirs:
        raise ToolError(f"--to={to} is the node that is being moved")
    loader = _Loader(other)
    try:
        await other.call("POST", "/load")
    except Refusal as refusal:
        raise ToolError(f"{to} takes no messages, so nothing was changed: {refusal}") from None
    with progress_bar("moved", (await source.call("POST", "/move/begin"))["left"]) as progress:
        mover, impatient_at = _Mover(source, loader, progress), trio.current_time() + patience
        try:
            await mover.one_pass(in_flight=not patience)  # even an empty node has topics and channels
            await mover.run(impatient_at)
        except* (ToolError, KeyboardInterrupt) as errors:
            raise ToolError(
                f"{str(errors.exceptions[0]) or 'interrupted'}. Moved {loader.messages} messages, and lost none. "
                "Run this again to finish; the node refuses publishes until it is restarted"
            ) from None
    print(f"moved {loader.messages} messages; the node refuses publishes, and can be stopped")
    if mover.damaged:
        raise _lost(mover.damaged)
