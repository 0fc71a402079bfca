"""The API, as one table."""

from collections.abc import Awaitable, Callable

from trio_nsqd.http import admin, config, guard, publish, status
from trio_nsqd.http.guard import Access
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.logs import logger
from trio_nsqd.node import Node

Handler = Callable[[Node, Request], Awaitable[Response | None]]

OPEN, PUBLISH, CHANGE, BODIES = Access
_LOGGED = ("topic", "channel", "to", "id")

ROUTES: dict[tuple[str, str], tuple[Access, Handler]] = {
    ("GET", "/ping"): (OPEN, status.ping),
    ("GET", "/info"): (OPEN, status.info),
    ("GET", "/stats"): (OPEN, status.stats),
    ("GET", "/metrics"): (OPEN, status.metrics),
    ("POST", "/pub"): (PUBLISH, publish.pub),
    ("POST", "/mpub"): (PUBLISH, publish.mpub),
    ("POST", "/topic/create"): (CHANGE, admin.create_topic),
    ("POST", "/topic/delete"): (CHANGE, admin.delete_topic),
    ("POST", "/topic/empty"): (CHANGE, admin.empty_topic),
    ("POST", "/topic/pause"): (CHANGE, admin.pause),
    ("POST", "/topic/unpause"): (CHANGE, admin.unpause),
    ("GET", "/topic/config"): (OPEN, admin.show_settings),
    ("POST", "/topic/config"): (CHANGE, admin.configure),
    ("GET", "/topic/peek"): (BODIES, status.peek_topic),
    ("POST", "/channel/create"): (CHANGE, admin.create_channel),
    ("POST", "/channel/delete"): (CHANGE, admin.delete_channel),
    ("POST", "/channel/empty"): (CHANGE, admin.empty_channel),
    ("POST", "/channel/pause"): (CHANGE, admin.pause),
    ("POST", "/channel/unpause"): (CHANGE, admin.unpause),
    ("GET", "/channel/config"): (OPEN, admin.show_settings),
    ("POST", "/channel/config"): (CHANGE, admin.configure),
    ("GET", "/channel/peek"): (BODIES, status.peek_channel),
    ("POST", "/channel/seek"): (CHANGE, admin.seek_channel),
    ("POST", "/channel/dead/requeue"): (CHANGE, admin.requeue_dead),
    ("POST", "/channel/dead/empty"): (CHANGE, admin.empty_dead),
    ("GET", config.PREFIX): (OPEN, config.get_option),
    ("PUT", config.PREFIX): (CHANGE, config.put_option),
    **{("GET", path): (OPEN, status.dashboard) for path in status.DASHBOARD},
}


def _route(request: Request) -> tuple[Access, Handler]:
    """For paths that are not in the table as they stand."""
    path = config.PREFIX if request.path.startswith(config.PREFIX) else request.path
    if found := ROUTES.get((request.method, path)):
        return found
    if allowed := [method for method, known in ROUTES if known == path]:
        raise HttpError(405, "METHOD_NOT_ALLOWED", headers=f"Allow: {', '.join(allowed)}\r\n")
    raise HttpError(404, "NOT_FOUND")


async def respond(node: Node, request: Request) -> Response:
    if node.tls and not request.tls and node.options.http_needs_tls:
        return json_response({"message": "TLS_REQUIRED", "https_port": node.ports.get("https", 0)}, 403)
    try:
        access, handler = ROUTES.get((request.method, request.path)) or _route(request)
        if access is not OPEN:
            guard.check(node, request, access)
        response = await handler(node, request) or Response()
        if access is CHANGE:
            about = "".join(f" {name}={value[:80]}" for name, value in request.query.items() if name in _LOGGED)
            logger.info("client %s: %s %s%s", request.peer, request.method, request.path, about)
            if handler is not config.put_option:
                await node.broker.save()
    except HttpError as error:
        return error.response
    except OSError as error:
        return HttpError(500, "INTERNAL_ERROR", str(error.strerror)).response
    return response
