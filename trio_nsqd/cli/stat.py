"""`trio-nsqd stat`."""

import shutil
import sys
from collections.abc import Iterator
from itertools import count as forever
from typing import Annotated, Any

import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.api import Api, api_of
from trio_nsqd.cli.cluster import Answers, Cluster, Lookupds
from trio_nsqd.cli.errors import checked
from trio_nsqd.cli.target import HttpTarget, tool
from trio_nsqd.logger import printable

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

Queues = dict[tuple[str, ...], dict[str, Any]]  # by topic, channel and, in a cluster, node


def _queues(by_node: dict[str, Any], cluster: bool) -> Queues:
    queues: Queues = {}
    for address, stats in by_node.items():
        node = [address] * cluster
        for topic in stats.get("topics") or ():
            name = topic["topic_name"]
            queues[name, "-", *node] = topic
            queues |= {(name, channel["channel_name"], *node): channel for channel in topic["channels"]}
    return dict(sorted(queues.items()))


def _health(stats: dict[str, Any]) -> str:
    return printable(stats.get("health", "?")) + (", draining" if stats.get("draining") else "")


def _title(answers: Answers[Any], cluster: bool) -> list[str]:
    """Of a cluster's nodes, it names those that are not well."""
    nodes = [f"{node}  health: {_health(stats)}" for node, stats in answers.by_node.items()]
    if not cluster:
        return nodes
    unwell = [line for line in nodes if not line.endswith("health: OK")]
    return [*map(printable, [f"{len(nodes)} nodes answered", *unwell, *answers.failures])]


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


def _table(rows: list[list[str]], cluster: bool) -> list[str]:
    rows = [[*_COLUMNS[:2], *["NODE"] * cluster, *_COLUMNS[2:]], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<" * cluster + "<<>>>>>>><"
    return ["  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip() for row in rows]


def _screen(title: list[str], lines: list[str]) -> str:
    columns, height = shutil.get_terminal_size()
    if len(lines) > (room := max(height - 2 - len(title), 2)):
        lines = [*lines[: room - 1], f"... and {len(lines) - room + 1} more; narrow it with --topic"]
    header, *rest = (line[:columns] for line in lines)
    return _HOME_AND_CLEAR + "\n".join([*(line[:columns] for line in title), "", f"\x1b[1m{header}\x1b[0m", *rest])


@tool
async def stat(
    target: HttpTarget,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="Only this topic.")] = None,
    channel: Annotated[str | None, typer.Option(metavar="NAME", help="Only channels of this name.")] = None,
    interval: Annotated[str, typer.Option(metavar="DURATION", help="Time between tables.")] = "1s",
    count: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Stop after this many; 0 is never. By default 1 when piped."),
    ] = None,
    lookupds: Lookupds = None,
) -> None:
    """Show depth, rates and consumers for each topic and channel: live on a terminal, plain when piped."""
    pause, live = checked("--interval", interval, values.positive_duration), sys.stdout.isatty()
    limit = count if count is not None else 0 if live else 1
    cluster = bool(lookupds)

    async def stats(api: Api) -> Any:
        return await api.call("GET", "/stats", format="json", topic=topic, channel=channel, include_clients=0)

    async def read() -> Answers[Any]:
        if lookupds:
            return await Cluster(target, lookupds).ask(stats)
        return Answers({target.address: await stats(api_of(target))})

    before: Queues = {}
    last = trio.current_time()
    for shown in forever():  # rates take two readings, so the first is only a start
        answers = await read()
        now, queues = trio.current_time(), _queues(answers.by_node, cluster)
        lines = _table(list(_rows(queues, before, now - last if shown else 0)), cluster)
        if live:
            print(_screen(_title(answers, cluster), lines), flush=True)
        elif shown:
            print("\n".join(lines), flush=True)
        if 0 < limit <= shown:
            return answers.check()
        if shown and not live:
            answers.report()
        before, last = before | queues if answers.failures else queues, now
        await trio.sleep(pause)
