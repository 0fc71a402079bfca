"""Making one request of every node that nsqlookupd knows."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Generic, TypeVar

import attrs
import msgspec
import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.api import Api, Refusal
from trio_nsqd.cli.errors import ToolError, UsageError
from trio_nsqd.cli.target import TIMEOUT, HttpTarget
from trio_nsqd.logger import printable

T = TypeVar("T")

_FLAG = "--lookupd-http-address"
Lookupds = Annotated[
    list[str] | None,
    typer.Option(_FLAG, metavar="ADDRESS", help="Cover every node that this nsqlookupd knows. May be repeated."),
]


@attrs.frozen
class _Producer:
    broadcast_address: str
    http_port: int
    tcp_port: int


@attrs.define
class Answers(Generic[T]):
    by_node: dict[str, T] = attrs.Factory(dict)  # in order of address
    failures: list[str] = attrs.Factory(list)  # each names a node or a lookupd

    def report(self) -> None:
        for failure in self.failures:
            print(printable(failure), file=sys.stderr)

    def check(self) -> None:
        """Call it once the answers are shown. Raises ToolError unless they cover the whole cluster."""
        self.report()
        if self.failures:
            raise ToolError("that is not the whole cluster")


@attrs.frozen
class Cluster:
    target: HttpTarget
    lookupds: list[str]

    def __attrs_post_init__(self) -> None:
        if self.target.nsqd_http_address:
            raise UsageError(f"give one of --nsqd-http-address and {_FLAG}")

    async def ask(self, request: Callable[[Api], Awaitable[T]], patience: float = TIMEOUT / 2) -> Answers[T]:
        answers, nodes = Answers[T](), set[str]()
        async with trio.open_nursery() as nursery:
            for lookupd in self.lookupds:
                nursery.start_soon(_find_nodes, lookupd, nodes, answers.failures)

        async def ask_one(node: str) -> None:
            try:
                address = await _https_address(node) if (context := self.target.tls_context()) else node
                answers.by_node[node] = await request(Api(address, context, _FLAG, patience))
            except ToolError as error:
                answers.failures.append(f"node {node}: {error}")

        async with trio.open_nursery() as nursery:
            for node in nodes:
                nursery.start_soon(ask_one, node)
        if not (nodes or answers.failures):
            raise ToolError("nsqlookupd knows of no node")
        return Answers(dict(sorted(answers.by_node.items())), sorted(answers.failures))


async def _find_nodes(lookupd: str, nodes: set[str], failures: list[str]) -> None:
    try:
        api = Api(lookupd, None, _FLAG, TIMEOUT / 2)
        producers = msgspec.convert((await api.call("GET", "/nodes")).get("producers"), list[_Producer])
        for each in producers:
            if each.http_port > 0:  # always a host and a port: what a lookupd says must not be taken for a path
                nodes.add(values.remote_address(values.join_address(each.broadcast_address, each.http_port)))
            else:
                failures.append(f"node {values.join_address(each.broadcast_address, each.tcp_port)}: no HTTP port")
    except (Refusal, msgspec.MsgspecError, ValueError):
        failures.append(f"lookupd {lookupd} gave no list of nodes; is that nsqlookupd's HTTP port?")
    except ToolError as error:
        failures.append(f"lookupd {lookupd}: {error}")


async def _https_address(node: str) -> str:
    """A lookupd knows only the plain port, at which a node that requires TLS names its other one."""
    api = Api(node, None, _FLAG, TIMEOUT / 2)
    try:
        await api.call("GET", "/info")
    except Refusal as refusal:
        if port := refusal.answer.get("https_port"):
            return values.join_address(values.host_and_port(node)[0], port)
    raise ToolError("it does not require TLS over HTTP, so it names no HTTPS port; leave out the TLS flags")
