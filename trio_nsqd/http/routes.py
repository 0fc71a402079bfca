"""The API, as one table."""

import posixpath
from collections.abc import Awaitable, Callable
from urllib.parse import quote, urlencode

import attrs

from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.move import Move
from trio_nsqd.http import admin, assets, config, guard, params, publish, status, transfer
from trio_nsqd.http.guard import Access
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.logger import logger
from trio_nsqd.model.settings import ChannelSettings, TopicSettings
from trio_nsqd.node import Node

_Reply = Awaitable[Response | None]


@attrs.frozen
class Route:
    """A route that lists its `parameters` refuses any other, and refuses a body unless it `takes_body`.

    The rest ignore what they do not know, as nsqd does: they destroy nothing, and monitors add parameters.
    """

    access: Access
    handler: Callable[[Node, Request], _Reply]
    parameters: tuple[str, ...] | None = None
    takes_body: bool = False
    saves: bool = True  # whether a change needs a checkpoint before its reply
    reply_size: Callable[[Node, Request], int] | None = None  # about, if it can be large enough to budget for


def _on_broker(handler: Callable[[Broker, Request], _Reply]) -> Callable[[Node, Request], _Reply]:
    """For a handler that needs nothing of the node but its broker."""
    return lambda node, request: handler(node.broker, request)


def _on_move(handler: Callable[[Move, Request], _Reply]) -> Callable[[Node, Request], _Reply]:
    return lambda node, request: handler(node.move, request)


OPEN, PUBLISH, CHANGE, BODIES = Access
TOPIC, CHANNEL, PAGE = ("topic",), ("topic", "channel"), ("limit", "after", "id", "contains")
_LONGEST_REDIRECT = 2048
_LARGE_REPLY = 256 << 10

ROUTES: dict[tuple[str, str], Route] = {
    ("GET", "/ping"): Route(OPEN, status.ping),
    ("GET", "/ready"): Route(OPEN, status.ready),
    ("GET", "/info"): Route(OPEN, status.info),
    ("GET", "/stats"): Route(OPEN, status.stats, reply_size=status.stats_size),
    ("GET", "/metrics"): Route(OPEN, status.metrics, reply_size=status.stats_size),
    ("POST", "/pub"): Route(PUBLISH, publish.pub),
    ("POST", "/mpub"): Route(PUBLISH, publish.mpub),
    ("POST", "/topic/cancel"): Route(PUBLISH, publish.cancel, (*TOPIC, "key")),
    ("POST", "/topic/create"): Route(CHANGE, _on_broker(admin.create_topic), TOPIC),
    ("POST", "/topic/delete"): Route(CHANGE, _on_broker(admin.delete_topic), TOPIC),
    ("POST", "/topic/empty"): Route(CHANGE, _on_broker(admin.empty_topic), TOPIC),
    ("POST", "/topic/pause"): Route(CHANGE, _on_broker(admin.pause), TOPIC),
    ("POST", "/topic/unpause"): Route(CHANGE, _on_broker(admin.unpause), TOPIC),
    ("GET", "/topic/config"): Route(OPEN, _on_broker(admin.show_settings), TOPIC),
    ("POST", "/topic/config"): Route(CHANGE, _on_broker(admin.configure), (*TOPIC, *attrs.fields_dict(TopicSettings))),
    ("GET", "/topic/peek"): Route(BODIES, _on_broker(status.peek_topic), (*TOPIC, *PAGE), reply_size=status.page_size),
    ("POST", "/channel/create"): Route(CHANGE, _on_broker(admin.create_channel), CHANNEL),
    ("POST", "/channel/delete"): Route(CHANGE, _on_broker(admin.delete_channel), CHANNEL),
    ("POST", "/channel/empty"): Route(CHANGE, _on_broker(admin.empty_channel), CHANNEL),
    ("POST", "/channel/pause"): Route(CHANGE, _on_broker(admin.pause), CHANNEL),
    ("POST", "/channel/unpause"): Route(CHANGE, _on_broker(admin.unpause), CHANNEL),
    ("GET", "/channel/config"): Route(OPEN, _on_broker(admin.show_settings), CHANNEL),
    ("POST", "/channel/config"): Route(
        CHANGE, _on_broker(admin.configure), (*CHANNEL, *attrs.fields_dict(ChannelSettings))
    ),
    ("GET", "/channel/peek"): Route(
        BODIES, _on_broker(status.peek_channel), (*CHANNEL, "state", *PAGE), reply_size=status.page_size
    ),
    ("POST", "/channel/discard"): Route(CHANGE, _on_broker(admin.discard), (*CHANNEL, "id")),
    ("POST", "/channel/seek"): Route(CHANGE, _on_broker(admin.seek_channel), (*CHANNEL, "to", "skip", "dry_run")),
    ("POST", "/channel/dead/requeue"): Route(CHANGE, _on_broker(admin.requeue_dead), (*CHANNEL, "id")),
    ("POST", "/channel/dead/empty"): Route(CHANGE, _on_broker(admin.empty_dead), (*CHANNEL, "id")),
    ("GET", "/dump"): Route(
        BODIES, _on_broker(transfer.dump), (*CHANNEL, "state", "after"), reply_size=transfer.page_size
    ),
    ("POST", "/load"): Route(CHANGE, _on_broker(transfer.load), ("requeue",), takes_body=True, saves=False),
    ("POST", "/move/begin"): Route(CHANGE, _on_move(transfer.begin_move), ()),
    ("POST", "/move/offer"): Route(
        BODIES, _on_move(transfer.offer), ("in_flight", "after"), reply_size=transfer.page_size
    ),
    ("POST", "/move/release"): Route(CHANGE, _on_move(transfer.release), ("receipt",)),
    ("GET", config.PREFIX): Route(OPEN, config.get_option),
    ("PUT", config.PREFIX): Route(CHANGE, config.put_option, (), takes_body=True, saves=False),
    **{("GET", path): Route(OPEN, assets.serve) for path in assets.FILES},
}


def _table_path(path: str) -> str:
    return config.PREFIX if path.startswith(config.PREFIX) else path


def _route(request: Request) -> Route:
    """For paths that are not in the table as they stand."""
    _redirect_if_unclean(request)
    path = _table_path(request.path)
    if found := ROUTES.get((request.method, path)):
        return found
    if allowed := [method for method, known in ROUTES if known == path]:
        raise HttpError(405, "METHOD_NOT_ALLOWED", headers=f"Allow: {', '.join(allowed)}\r\n")
    raise HttpError(404, "NOT_FOUND")


def _redirect_if_unclean(request: Request) -> None:
    """As nsqd does for `//stats`, `/stats/` and `/STATS`. To serve those in place would get round a proxy's rules."""
    clean = posixpath.normpath("/" + request.path.lstrip("/")).lower()
    if clean != request.path and (request.method, _table_path(clean)) in ROUTES:
        location = f"{quote(clean)}?{urlencode(request.query.pairs)}".removesuffix("?")
        if len(location) <= _LONGEST_REDIRECT:
            raise HttpError(301 if request.method == "GET" else 307, "MOVED", headers=f"Location: {location}\r\n")


def expected_size(node: Node, request: Request) -> int:
    """How much memory to ask for before responding: none, for a small reply."""
    route = ROUTES.get((request.method, request.path))
    size = route.reply_size(node, request) if route and route.reply_size else 0
    return size if size > _LARGE_REPLY else 0


def _lacks_tls(node: Node, request: Request) -> bool:
    return node.tls is not None and not request.tls and node.options.http_needs_tls


def respond_nowait(node: Node, request: Request) -> Response | None:
    """The response to a /pub that need not ask an auth server. None for any other request: `respond` to that."""
    if request.path != "/pub" or request.method != "POST" or _lacks_tls(node, request):
        return None
    try:
        guard.check(node, request, PUBLISH)
        return publish.pub_nowait(node, request)
    except HttpError as error:
        return error.response


async def respond(node: Node, request: Request) -> Response:
    if _lacks_tls(node, request):
        return json_response({"message": "TLS_REQUIRED", "https_port": node.ports.get("https", 0)}, 403)
    try:
        route = ROUTES.get((request.method, request.path)) or _route(request)
        access, handler = route.access, route.handler
        if access is not OPEN:
            guard.check(node, request, access)
        if route.parameters is not None:
            params.refuse_unused(request, route.parameters, route.takes_body)
        response = await handler(node, request) or Response()
        if access is CHANGE:
            about = "".join(f" {name}={value[:80]}" for name, value in request.query.pairs)
            logger.info("client %s: %s %s%s", request.peer, request.method, request.path, about)
            if route.saves:
                await node.save()
    except HttpError as error:
        return error.response
    except OSError as error:
        return HttpError(500, "INTERNAL_ERROR", str(error.strerror)).response
    return response
