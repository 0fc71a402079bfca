"""`trio-nsqd tail`."""

import math
import os
import secrets
import select
import signal
from bisect import bisect_right
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated

import trio
import typer

from trio_nsqd.cli.errors import ToolError, checked
from trio_nsqd.cli.target import TcpTarget, explaining_client_errors, tool, valid_name
from trio_nsqd.logger import printable

if TYPE_CHECKING:  # every command imports this module, and most have no use for the client
    from trio_nsqd.client import Consumer, Message

_MOST_AHEAD = 10_000
_REPORT_EVERY = 0.5
_SECONDS_AHEAD = 5
_WRITE_SIZE = 16 << 10


def for_terminal(body: bytes) -> str:
    return printable(body.decode(errors="backslashreplace"))


class _Printer:
    """Finishes a message only once its whole line has been written, however slowly the output is read."""

    def __init__(self, consumer: "Consumer", count: float) -> None:
        self.failure: OSError | None = None
        self._consumer, self._left = consumer, count
        self._stop_by = math.inf
        self._written = 0

    def _set_window(self, pace: float) -> None:
        """Never ask for more than will be printed soon: the rest would lose an attempt for nothing."""
        self._consumer.set_max_in_flight(int(min(self._left, _MOST_AHEAD, max(pace * _SECONDS_AHEAD, 1))))

    def _write(self, data: memoryview) -> None:
        try:
            while self._written < len(data) and not self.failure:
                select.select([], [1], [])
                self._written += os.write(1, data[self._written :][:_WRITE_SIZE])
        except OSError as error:
            self.failure = error

    async def _print(self, messages: list["Message"]) -> None:
        lines = [message.body for message in messages]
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
                self._set_window(finished / elapsed if elapsed > _REPORT_EVERY else math.inf)
                for message in printed:
                    message.finish()
                if last:
                    nursery.cancel_scope.cancel()

    async def run(self) -> None:
        self._set_window(math.inf)
        while self._left and not self.failure:
            if not (messages := await self._consumer.receive_many(int(min(self._left, _MOST_AHEAD)))):
                return
            await self._print(messages)

    async def stop_on_signal(self) -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async for _ in signals:
                self._consumer.stop()
                self._stop_by = min(self._stop_by, trio.current_time() + _REPORT_EVERY)


@tool
async def tail(
    target: TcpTarget,
    topic: Annotated[str, typer.Argument(metavar="TOPIC")],
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Consume from this channel.")] = None,
    count: Annotated[int, typer.Option("-n", min=0, metavar="N", help="Stop after this many. 0 is never.")] = 0,
) -> None:
    """Print a topic's messages, one to a line.

    Without --channel it only watches: real channels, even those not made yet, miss nothing. With
    --channel it finishes exactly what it prints.
    """
    from trio_nsqd.client import open_consumer

    checked("topic", topic, valid_name)
    name = f"tail-{secrets.token_hex(4)}#ephemeral" if channel is None else checked("--channel", channel, valid_name)
    options = target.client_options()
    options["identify"] = {"watch_only": not channel, "output_buffer_timeout": 0}  # 0 suits any daemon
    with explaining_client_errors():
        async with open_consumer(topic, name, nsqd=target.address, **options) as consumer:
            printer = _Printer(consumer, count or math.inf)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(printer.stop_on_signal)
                with explaining_client_errors():  # before the nursery makes a group of it
                    await printer.run()
                nursery.cancel_scope.cancel()
    if printer.failure and not isinstance(printer.failure, BrokenPipeError):
        raise ToolError(f"cannot write: {printer.failure.strerror}")
