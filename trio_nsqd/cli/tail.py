"""`trio-nsqd tail`."""

import math
import os
import secrets
import signal
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from typing import Annotated

import trio
import typer

from trio_nsqd.cli.client import Connection, Target, ToolError, checked, connect, tool, valid_name
from trio_nsqd.logs import printable

_ID_SIZE = 16
_PARTING_TIME = 2.0


def for_terminal(body: bytes) -> str:
    return printable(body.decode(errors="backslashreplace"))


class _Printer:
    """Finishes a message only once its whole line has been written."""

    def __init__(self, connection: Connection, count: float) -> None:
        self.receiving, self.finishing = trio.CancelScope(), trio.CancelScope()
        self.failure: OSError | None = None
        self._connection, self._left = connection, count
        self._ready = 0
        self._written = 0

    def _window(self) -> bytes:
        """Never ask for more than will be printed: the rest would lose an attempt for nothing."""
        before, self._ready = self._ready, int(min(self._left, self._connection.features["max_rdy_count"]))
        return b"RDY %d\n" % self._ready if self._ready != before else b""

    def _write(self, data: bytes) -> None:
        try:
            while self._written < len(data):
                self._written += os.write(1, memoryview(data)[self._written :])
        except OSError as error:
            self.failure = error

    async def run(self) -> None:
        connection, terminal = self._connection, os.isatty(1)
        await connection.send(self._window())
        while self._left and not self.failure and not self.receiving.cancel_called:
            self.receiving = trio.CancelScope()
            messages: list[bytes] = []
            with self.receiving:
                _, messages = await connection.receive()
            if len(messages) > self._left:
                del messages[int(self._left) :]
            lines = [message[_ID_SIZE:] for message in messages]
            if terminal:
                lines = [for_terminal(line).encode() for line in lines]
            data, self._written = b"\n".join([*lines, b""]), 0
            self.finishing = trio.CancelScope()
            with self.finishing:
                await trio.to_thread.run_sync(self._write, data, abandon_on_cancel=True)
            if self._written < len(data):
                del messages[bisect_right(list(accumulate(len(line) + 1 for line in lines)), self._written) :]
            self._left -= len(messages)
            fins = b"".join([b"FIN %.16b\n" % message for message in messages])
            await connection.send(self._window() + fins)
        # CLOSE_WAIT comes after the FINs have been settled.
        with trio.move_on_after(_PARTING_TIME), suppress(ToolError):
            await connection.send(b"CLS\n")
            while not (await connection.receive())[0]:
                pass

    async def stop_on_signal(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for _ in signals:
                self.receiving.cancel()
                self.finishing.deadline = trio.current_time() + _PARTING_TIME / 2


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
        await connection.ask(f"SUB {topic} {name}\n".encode())
        printer = _Printer(connection, count or math.inf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(printer.stop_on_signal)
            await printer.run()
            nursery.cancel_scope.cancel()
    if printer.failure and not isinstance(printer.failure, BrokenPipeError):
        raise ToolError(f"cannot write: {printer.failure.strerror}")
