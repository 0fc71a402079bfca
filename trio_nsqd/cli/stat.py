"""`trio-nsqd stat`."""

import shutil
import sys
from collections.abc import Iterator
from itertools import count as forever
from typing import Annotated, Any

import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.api import call
from trio_nsqd.cli.target import Target, checked, tool
from trio_nsqd.logs import printable

_COLUMNS = (
    "TOPIC",
    "CHANNEL",
    "DEPTH",
    "IN/S",
    "OUT/S",
    "IN-FLIGHT",
    "DEFERRED",
    "DEAD",
    "CONSUMERS",
    "STATE",
)
_HOME_AND_CLEAR = "\x1b[H\x1b[J"

Queues = dict[tuple[str, str], dict[str, Any]]


def _queues(stats: dict[str, Any]) -> Queues:
    queues = {}
    for topic in stats["topics"] or ():
        queues[topic["topic_name"], "-"] = topic
        queues |= {(topic["topic_name"], channel["channel_name"]): channel for channel in topic["channels"]}
    return queues


def _rows(now: Queues, before: Queues, seconds: float) -> Iterator[list[str]]:
    for names, queue in now.items():
        earlier = before.get(names, {})
        rates = [
            round(max(queue[key] - earlier.get(key, 0), 0) / seconds) if key in queue and seconds else "-"
            for key in ("message_count", "finish_count")
        ]
        counts = [queue.get(f"{key}_count", "-") for key in ("in_flight", "deferred", "dead", "client")]
        cells = [*names, queue["depth"], *rates, *counts, "paused" if queue["paused"] else "active"]
        yield [printable(str(cell)) for cell in cells]


def _table(rows: list[list[str]]) -> list[str]:
    rows = [list(_COLUMNS), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<>>>>>>><"
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip() for row in rows]


def _screen(title: str, lines: list[str]) -> str:
    columns, height = shutil.get_terminal_size()
    if len(lines) > (room := height - 3):
        lines = [*lines[: room - 1], f"... and {len(lines) - room + 1} more; narrow it with --topic"]
    header, *rest = (line[:columns] for line in lines)
    return "\n".join([_HOME_AND_CLEAR + title[:columns], "", f"\x1b[1m{header}\x1b[0m", *rest])


@tool
async def stat(
    target: Target,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="Only this topic.")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Only channels of this name.")] = None,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="Time between tables.")] = "1s",
    count: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Stop after this many; 0 is never. By default 1 when piped."),
    ] = None,
) -> None:
    """Show depth, rates and consumers for each topic and channel: live on a terminal, plain when piped."""
    pause, live = checked("--interval", interval, values.positive_duration), sys.stdout.isatty()
    limit = count if count is not None else 0 if live else 1
    before: Queues = {}
    last = trio.current_time()
    for shown in forever():  # rates take two readings, so the first is only a start
        stats = await call(target, "GET", "/stats", format="json", topic=topic, channel=channel, include_clients=0)
        now, queues = trio.current_time(), _queues(stats)
        lines = _table(list(_rows(queues, before, now - last if shown else 0)))
        if live:
            health = printable(stats["health"]) + (", draining" if stats.get("draining") else "")
            print(_screen(f"{target.nsqd_http_address}  health: {health}", lines), flush=True)
        elif shown:
            print("\n".join(lines), flush=True)
        if 0 < limit <= shown:
            return
        before, last = queues, now
        await trio.sleep(pause)
