"""`trio-nsqd peek`, `dead` and `seek`: the HTTP routes of those names, from a shell."""

import base64
import json
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from trio_nsqd import values
from trio_nsqd.cli.api import call
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.tail import for_terminal
from trio_nsqd.cli.target import Target, tool

TopicName = Annotated[str, typer.Argument(metavar="TOPIC")]
ChannelName = Annotated[str, typer.Argument(metavar="CHANNEL")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="Show this many at most.")]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON object to a line, with the body in base64.")]


def _time(ns: int) -> str:
    return datetime.fromtimestamp(ns / 1e9, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _show(messages: list[dict[str, Any]], as_json: bool) -> None:
    for message in messages:
        due = f" due={_time(message['due'])}" if message["due"] else ""
        body = for_terminal(base64.b64decode(message["body_base64"]))
        line = f"{message['id']} {_time(message['timestamp'])} attempts={message['attempts']}{due} {body}"
        print(json.dumps(message) if as_json else line)
    if not messages:
        print("no messages", file=sys.stderr)


@tool
async def peek(
    target: Target,
    topic: TopicName,
    channel: Annotated[str | None, typer.Argument(metavar="CHANNEL")] = None,
    state: Annotated[
        str | None, typer.Option(metavar="ready|in_flight|deferred|dead", help="By default ready.")
    ] = None,
    limit: Limit = 10,
    as_json: AsJson = False,
) -> None:
    """Show a channel's messages, or those still with the topic, and change nothing."""
    if state and not channel:
        raise UsageError("--state needs a CHANNEL")
    path = "/channel/peek" if channel else "/topic/peek"
    _show(
        (await call(target, "GET", path, topic=topic, channel=channel, state=state, limit=limit))["messages"],
        as_json,
    )


@tool
async def dead(
    target: Target,
    topic: TopicName,
    channel: ChannelName,
    requeue: Annotated[bool, typer.Option("--requeue", help="Deliver them again, with attempts reset.")] = False,
    empty: Annotated[bool, typer.Option("--empty", help="Discard them for good.")] = False,
    id: Annotated[str | None, typer.Option(metavar="ID", help="Requeue or discard only this one.")] = None,
    limit: Limit = 10,
    as_json: AsJson = False,
) -> None:
    """Show a channel's dead letters, or requeue or discard them."""
    if requeue != empty:
        path, done = ("/channel/dead/requeue", "requeued") if requeue else ("/channel/dead/empty", "discarded")
        print(done, (await call(target, "POST", path, topic=topic, channel=channel, id=id))["count"])
    elif requeue or id:
        raise UsageError("give one of --requeue and --empty")
    else:
        answer = await call(target, "GET", "/channel/peek", topic=topic, channel=channel, state="dead", limit=limit)
        _show(answer["messages"], as_json)


@tool
async def seek(
    target: Target,
    topic: TopicName,
    channel: ChannelName,
    to: Annotated[
        str,
        typer.Option(metavar="WHEN", help="earliest, latest, an RFC 3339 time, or how long ago, such as 10m."),
    ],
) -> None:
    """Move one channel: back to replay what the topic retains, or forward to skip."""
    with suppress(ValueError):
        to = (datetime.now(UTC) - timedelta(seconds=values.duration(to))).isoformat()
    moved = await call(target, "POST", "/channel/seek", topic=topic, channel=channel, to=to)
    print(f"replayed {moved['replayed']}, skipped {moved['skipped']}")
