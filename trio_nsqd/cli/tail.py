"""`trio-nsqd tail`."""

import math
import os
import secrets
import select
import signal
import sys
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from typing import Annotated

import msgspec
import trio
import typer

from trio_nsqd.cli.client import Connection, connect, sized
from trio_nsqd.cli.target import Target, ToolError, checked, tool, valid_name
from trio_nsqd.logs import printable

_ID_SIZE = 16
_PARTING_TIME = 5.0
_REPORT_EVERY = 0.5
_SECONDS_AHEAD = 5
_WRITE_SIZE = 16 << 10


def for_terminal(body: bytes) -> str:
    return printable(body.decode(errors="backslashreplace"))


class _Printer:
    """Finishes a message only once its whole line has been written, however slowly the output is read."""

    def __init__(self, connection: Connection, count: float) -> None:
        self.failure: OSError | None = None
        self._connection, self._left = connection, count
        self._receiving = trio.CancelScope()
        self._stop_by = math.inf
        self._ready = self._written = 0

    def _window(self, pace: float) -> bytes:
        """Never ask for more than will be printed soon: the rest would lose an attempt for nothing."""
        most = self._connection.features["max_rdy_count"]
        before, self._ready = self._ready, int(min(self._left, most, max(pace * _SECONDS_AHEAD, 1)))
        return b"RDY %d\n" % self._ready if self._ready != before else b""

    def _write(self, data: memoryview) -> None:
        try:
            while self._written < len(data) and not self.failure:
                select.select([], [1], [])
                self._written += os.write(1, data[self._written :][:_WRITE_SIZE])
        except OSError as error:
            self.failure = error

    async def _print(self, messages: list[bytes]) -> None:
        lines = [message[_ID_SIZE:] for message in messages]
        if os.isatty(1):
            lines = [for_terminal(line).encode() for line in lines]
        data, self._written = memoryview(b"\n".join([*lines, b""])), 0
        ends = list(accumulate(map((1).__add__, map(len, lines))))
        started, finished, done = trio.current_time(), 0, trio.Event()

        async def write() -> None:
            await trio.to_thread.run_sync(self._write, data, abandon_on_cancel=True)
            done.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            while not nursery.cancel_scope.cancel_called:
                with trio.move_on_after(_REPORT_EVERY):
                    await done.wait()
                last = done.is_set() or trio.current_time() > self._stop_by
                printed = messages[finished : bisect_right(ends, self._written)]
                finished += len(printed)
                self._left -= len(printed)
                elapsed = trio.current_time() - started
                window = self._window(finished / elapsed if elapsed > _REPORT_EVERY else math.inf)
                fins = b"".join([b"FIN %.16b\n" % message for message in printed])
                await self._connection.send(window + fins or b"NOP\n")
                if last:
                    nursery.cancel_scope.cancel()

    async def run(self) -> None:
        await self._connection.send(self._window(math.inf))
        while self._left and not self.failure and self._stop_by == math.inf:
            with trio.CancelScope() as self._receiving:
                _, messages = await self._connection.receive()
            if not self._receiving.cancelled_caught:
                await self._print(messages[: int(min(self._left, len(messages)))])

    async def confirm(self) -> None:
        """CLOSE_WAIT comes only after the FINs have been settled."""
        with trio.move_on_after(_PARTING_TIME), suppress(ToolError):
            await self._connection.send(b"CLS\n")
            while not (await self._connection.receive())[0]:
                pass
            if late := self._connection.late_fins:
                print(f"warning: {late} messages timed out before they were printed, and come twice", file=sys.stderr)
            return
        raise ToolError("the daemon did not confirm the last FINs, so some printed messages may come again")

    async def stop_on_signal(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for _ in signals:
                self._receiving.cancel()
                self._stop_by = min(self._stop_by, trio.current_time() + _REPORT_EVERY)


@tool
async def tail(
    target: Target,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Consume from this channel.")] = None,
    count: Annotated[int, typer.Option("-n", min=0, metavar="N", help="Stop after this many. 0 is never.")] = 0,
) -> None:
    """Print a topic's messages, one to a line.

    Without --channel it only watches: real channels, even those not made yet, miss nothing. With
    --channel it finishes exactly what it prints.
    """
    checked("topic", topic, valid_name)
    name = checked("--channel", channel, valid_name) if channel else f"tail-{secrets.token_hex(4)}#ephemeral"
    async with connect(target, watch_only=not channel) as connection:
        if not channel and "trio_nsqd_version" not in connection.features:
            raise ToolError("this daemon is not trio-nsqd, so watching could use up its backlog; pass --channel")
        # Output may be read slowly, as by `less`, so take all the time that the daemon allows.
        if (longest := connection.features["max_msg_timeout"]) > max(connection.features["msg_timeout"], 1000):
            patient = connection.identity | {"msg_timeout": longest}
            await connection.ask(b"IDENTIFY\n" + sized(msgspec.json.encode(patient)))
        await connection.ask(f"SUB {topic} {name}\n".encode())
        printer = _Printer(connection, count or math.inf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(printer.stop_on_signal)
            await printer.run()
            if channel:
                await printer.confirm()
            nursery.cancel_scope.cancel()
    if printer.failure and not isinstance(printer.failure, BrokenPipeError):
        raise ToolError(f"cannot write: {printer.failure.strerror}")
