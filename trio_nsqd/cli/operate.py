"""`trio-nsqd peek`, `dead`, `discard` and `seek`: the HTTP routes of those names, from a shell."""

import base64
import json
import math
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Any

import attrs
import typer

from trio_nsqd import values
from trio_nsqd.cli.api import Api, Refusal, api_of
from trio_nsqd.cli.cluster import Cluster, Lookupds
from trio_nsqd.cli.errors import ToolError, UsageError
from trio_nsqd.cli.tail import for_terminal
from trio_nsqd.cli.target import TIMEOUT, HttpTarget, tool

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


@attrs.frozen
class _Listing:
    """How much of a peek to print, and how."""

    limit: int | None
    every: bool
    as_json: bool

    def __attrs_post_init__(self) -> None:
        if self.every and self.limit:
            raise UsageError("give one of --all and --limit")

    async def show(self, api: Api, path: str, *, name_node: bool = False, **query: object) -> int:
        """Print page after page. Returns how many messages."""
        wanted, shown, after = math.inf if self.every else self.limit or 10, 0, None
        node = api.address if name_node else None
        while shown < wanted:
            page = await api.call("GET", path, None, **query, limit=min(wanted - shown, _PAGE), after=after)
            if messages := page["messages"]:
                print("\n".join(self._format(message, node, query.get("state") == "any") for message in messages))
            shown, after = shown + len(messages), page["next"]
            if after is None:
                return shown
        print(f"there are more than these {shown}{f' on {node}' if node else ''}: --all shows them", file=sys.stderr)
        return shown

    def _format(self, message: dict[str, Any], node: str | None, with_state: bool) -> str:
        if self.as_json:
            return json.dumps(message | {"node": node} if node else message)
        return f"{node} {_line(message, with_state)}" if node else _line(message, with_state)


def _say_if_none(shown: int) -> None:
    if not shown:
        print("no messages", file=sys.stderr)


@tool
async def peek(
    target: HttpTarget,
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
    api = api_of(target)
    show = partial(_Listing(limit, every, as_json).show, api, path)
    _say_if_none(await show(topic=topic, channel=channel, state=state, id=id, contains=contains))


@tool
async def discard(
    target: HttpTarget, topic: TopicName, channel: ChannelName, id: Annotated[str, typer.Argument(metavar="ID")]
) -> None:
    """Drop one message from one channel for good, whatever its state."""
    answer = await api_of(target).call("POST", "/channel/discard", topic=topic, channel=channel, id=id)
    print(f"discarded {answer['count']}")


@tool
async def dead(
    target: HttpTarget,
    topic: TopicName,
    channel: ChannelName,
    requeue: Annotated[bool, typer.Option("--requeue", help="Deliver them again, with attempts reset.")] = False,
    empty: Annotated[bool, typer.Option("--empty", help="Discard them for good.")] = False,
    id: Annotated[str | None, typer.Option(metavar="ID", help="Requeue or discard only this one.")] = None,
    limit: Limit = None,
    every: Every = False,
    as_json: AsJson = False,
    lookupds: Lookupds = None,
) -> None:
    """Show a channel's dead letters, or requeue or discard them."""
    if requeue != empty and (limit or every or as_json):
        raise UsageError("--limit, --all and --json only show: --requeue and --empty act on all, or on one --id")
    if requeue == empty and (requeue or id is not None):
        raise UsageError("give one of --requeue and --empty")
    listing = _Listing(limit, every, as_json)

    async def act(api: Api) -> int:
        if requeue or empty:
            path = "/channel/dead/requeue" if requeue else "/channel/dead/empty"
            return int((await api.call("POST", path, topic=topic, channel=channel, id=id))["count"])
        name_node = bool(lookupds)
        return await listing.show(api, "/channel/peek", name_node=name_node, topic=topic, channel=channel, state="dead")

    def report(count: int) -> None:
        if requeue or empty:
            print(f"{'requeued' if requeue else 'discarded'} {count}")
        else:
            _say_if_none(count)

    if lookupds:
        return await _on_every_node(Cluster(target, lookupds), act, report)
    report(await act(api_of(target)))


async def _on_every_node(cluster: Cluster, act: Callable[[Api], Awaitable[int]], report: Callable[[int], None]) -> None:
    """A node need not have the channel, or the message, as long as one does."""

    async def act_if_there(api: Api) -> int | None:
        try:
            return await act(api)
        except Refusal as refusal:
            if refusal.answer.get("message") not in ("TOPIC_NOT_FOUND", "CHANNEL_NOT_FOUND", "MESSAGE_NOT_FOUND"):
                raise
            return None

    answers = await cluster.ask(act_if_there, 3 * TIMEOUT)
    if counts := [count for count in answers.by_node.values() if count is not None]:
        report(sum(counts))
    answers.check()
    if not counts:
        raise ToolError("no node has that channel, or that message in it")


@tool
async def seek(
    target: HttpTarget,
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
    moved = await api_of(target).call("POST", "/channel/seek", None, topic=topic, channel=channel, to=to, **switches)
    report = "would replay {replayed}, and skip {skipped}" if dry_run else "replayed {replayed}, skipped {skipped}"
    print(report.format_map(moved))
