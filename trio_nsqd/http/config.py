"""/config/NAME: the daemon's own options, as nsqd shows them."""

import msgspec

from trio_nsqd import values
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.integrations.web import redact
from trio_nsqd.node import Node
from trio_nsqd.options import FLAGS, LOG_LEVELS

PREFIX = "/config/"
_FIELDS = {flag.key: name for name, flag in FLAGS.items()}


def _value(node: Node, name: str) -> object:
    options = node.options
    match name, getattr(options, name):
        case "log_level", level:
            return LOG_LEVELS.index(level) + 1
        case "tls_required", _:
            return options.tcp_needs_tls + options.http_needs_tls
        case "tls_min_version", version:
            return 0x301 + int(version[-1])
        case "auth_http_addresses", addresses:
            return list(map(redact, addresses))
        case "broadcast_address", _:
            return node.broadcast_address
        case "max_defer_timeout", _:
            return round(options.longest_defer * 1e9)
        case _, None:
            return options.listen_address(name.removesuffix("_address"))
        case _, float(seconds):
            return round(seconds * 1e9)
        case _, value:
            return value
    raise AssertionError


async def get_option(node: Node, request: Request) -> Response:
    key = request.path.removeprefix(PREFIX)
    if key == "drain":
        return json_response(node.draining)
    if key not in _FIELDS:
        raise HttpError(400, "INVALID_OPTION")
    value = _value(node, _FIELDS[key])
    return Response(value.encode()) if isinstance(value, str) else json_response(value)


async def put_option(node: Node, request: Request) -> Response:
    key, text = request.path.removeprefix(PREFIX), request.body.decode(errors="replace").strip()
    if not text and key != "drain":
        raise HttpError(413, "INVALID_VALUE")
    try:
        if key == "log_level":
            node.set_log_level(text)
        elif key == "nsqlookupd_tcp_addresses":
            node.set_lookupds(msgspec.json.decode(text, type=list[str] | None) or [])
        elif key == "drain":
            if not values.boolean(text or "true"):
                raise ValueError("a drain cannot be called off; restart the daemon")
            node.drain()
        else:
            raise HttpError(400, "INVALID_OPTION")
    except (ValueError, msgspec.MsgspecError) as error:
        raise HttpError(400, "INVALID_VALUE", str(error)[:200]) from None
    return await get_option(node, request)
