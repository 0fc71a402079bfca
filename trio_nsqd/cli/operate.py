"""`trio-nsqd peek`, `dead` and `seek`: the HTTP routes of those names, from a shell."""

import base64
import json
import math
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any

import typer

from trio_nsqd import values
from trio_nsqd.cli.api import call
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.tail import for_terminal
from trio_nsqd.cli.target import Target, tool

TopicName = Annotated[str, typer.Argument(metavar="TOPIC")]
ChannelName = Annotated[str, typer.Argument(metavar="CHANNEL")]
Limit = Annotated[int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="Show this many; by default 10.")]
Every = Annotated[bool, typer.Option("--all", help="Show them all.")]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON object to a line, with the body in base64.")]

_PAGE = 1000


def _time(ns: int) -> str:
    return datetime.fromtimestamp(ns / 1e9, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _line(message: dict[str, Any], with_state: bool) -> str:
    state = f" state={message['state']}" if with_state else ""
    due = f" due={_time(message['due'])}" if message["due"] else ""
    body = for_terminal(base64.b64decode(message["body_base64"]))
    return f"{message['id']} {_time(message['timestamp'])}{state} attempts={message['attempts']}{due} {body}"


async def _show(target: Target, path: str, limit: int | None, every: bool, as_json: bool, **query: object) -> None:
    """Print page after page of a peek."""
    if every and limit:
        raise UsageError("give one of --all and --limit")
    wanted, shown, after = math.inf if every else limit or 10, 0, None
    line = json.dumps if as_json else partial(_line, with_state=query.get("state") == "any")
    while shown < wanted:
        page = await call(target, "GET", path, **query, limit=min(wanted - shown, _PAGE), after=after)
        if messages := page["messages"]:
            print("\n".join(map(line, messages)))
        shown, after = shown + len(messages), page["next"]
        if after is None:
            break
    if after is not None:
        print(f"there are more than these {shown}: --all shows them", file=sys.stderr)
    elif not shown:
        print("no messages", file=sys.stderr)


@tool
async def peek(
    target: Target,
    topic: TopicName,
    channel: Annotated[str | None, typer.Argument(metavar="CHANNEL")] = None,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="ready|in_flight|deferred|dead|retained|any", help="By default ready, or any in a search."
        ),
    ] = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Search for the one with this ID.")] = None,
    contains: Annotated[str | None, typer.Option(metavar="TEXT", help="Search for bodies that hold this.")] = None,
    limit: Limit = None,
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """Show a channel's messages, or those still with the topic, and change nothing."""
    if state is not None and channel is None:
        raise UsageError("--state needs a CHANNEL")
    path = "/topic/peek" if channel is None else "/channel/peek"
    if state is None and channel is not None and (id, contains) != (None, None):
        state = "any"
    await _show(
        target, path, limit, every, as_json, topic=topic, channel=channel, state=state, id=id, contains=contains
    )


@tool
async def discard(
    target: Target, topic: TopicName, channel: ChannelName, id: Annotated[str, typer.Argument(metavar="ID")]
) -> None:
    """Drop one message from one channel for good, whatever its state."""
    answer = await call(target, "POST", "/channel/discard", topic=topic, channel=channel, id=id)
    print(f"discarded {answer['count']}")


@tool
async def dead(
    target: Target,
    topic: TopicName,
    channel: ChannelName,
    requeue: Annotated[bool, typer.Option("--requeue", help="Deliver them again, with attempts reset.")] = False,
    empty: Annotated[bool, typer.Option("--empty", help="Discard them for good.")] = False,
    id: Annotated[str | None, typer.Option(metavar="ID", help="Requeue or discard only this one.")] = None,
    limit: Limit = None,
    every: Every = False,
    as_json: AsJson = False,
) -> None:
    """Show a channel's dead letters, or requeue or discard them."""
    if requeue != empty:
        if limit or every or as_json:
            raise UsageError("--limit, --all and --json only show: --requeue and --empty act on all, or on one --id")
        path, done = ("/channel/dead/requeue", "requeued") if requeue else ("/channel/dead/empty", "discarded")
        answer = await call(target, "POST", path, topic=topic, channel=channel, id=id)
        print(f"{done} {answer['count']}")
    elif requeue or id is not None:
        raise UsageError("give one of --requeue and --empty")
    else:
        await _show(target, "/channel/peek", limit, every, as_json, topic=topic, channel=channel, state="dead")


@tool
async def seek(
    target: Target,
    topic: TopicName,
    channel: ChannelName,
    to: Annotated[
        str,
        typer.Option(metavar="WHEN", help="earliest, latest, an RFC 3339 time, or how long ago, such as 10m."),
    ],
    skip: Annotated[bool, typer.Option("--skip", help="Also discard ready messages from before that time.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the counts, and change nothing.")] = False,
) -> None:
    """Replay what the topic retains to one channel. Only --to=latest and --skip discard anything."""
    with suppress(ValueError, OverflowError):
        to = (datetime.now(UTC) - timedelta(seconds=values.duration(to))).isoformat()
    switches = {"skip": skip or None, "dry_run": dry_run or None}
    moved = await call(target, "POST", "/channel/seek", topic=topic, channel=channel, to=to, **switches)
    report = "would replay {replayed}, and skip {skipped}" if dry_run else "replayed {replayed}, skipped {skipped}"
    print(report.format_map(moved))
