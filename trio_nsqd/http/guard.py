"""Who may make which request."""

import ipaddress
from contextlib import suppress
from enum import Enum, auto
from urllib.parse import urlsplit

from trio_nsqd.http.messages import HttpError, Request
from trio_nsqd.integrations.auth import AuthError, Authority, Credentials
from trio_nsqd.logger import logger
from trio_nsqd.node import Node

_CHALLENGE = "WWW-Authenticate: Bearer\r\n"


class Access(Enum):
    OPEN = auto()
    PUBLISH = auto()
    CHANGE = auto()
    BODIES = auto()


_PUBLISH = Access.PUBLISH  # finding an enum's member is slow, and this is the hot path


def check(node: Node, request: Request, access: Access) -> None:
    """Everything but the grant that a publish needs."""
    from_browser = b"origin" in request.headers or b"sec-fetch-site" in request.headers
    if not from_browser and access is _PUBLISH:
        return
    if request.header(b"origin") not in node.options.http_allowed_origin:
        if from_browser and not _is_our_page(node, request):
            raise _forbid(request, "a page on another site may not do this; name your own with --http-allowed-origin")
        # Browsers mark every POST, but a GET over plain HTTP may carry no sign of them.
        if (from_browser or access is Access.BODIES) and not _is_our_name(node, request):
            detail = "this node does not know the name in the Host header; add it with --http-allowed-host"
            raise _forbid(request, detail)
    if access is _PUBLISH:
        return
    certified = request.tls is not None and request.tls.common_name is not None
    needs_certificate = access is Access.BODIES and node.options.tls_client_auth_policy and not certified
    if (node.authority or needs_certificate) and not _is_trusted(node, request):
        other_way = "" if node.authority else "a client certificate, "
        detail = f"this needs {other_way}an address within --http-trusted-cidr, or a unix socket not open to all users"
        raise _forbid(request, detail, "FORBIDDEN: not in --http-trusted-cidr")  # some tools show only `message`


def _forbid(request: Request, detail: str, code: str = "FORBIDDEN") -> HttpError:
    """Log the reason too: nsqadmin reports any 403 as a failure to connect, and a browser may hide the reply."""
    logger.warning("client %s: refused %s %s: %s", request.peer, request.method, request.path[:80], detail)
    return HttpError(403, code, detail)


def _is_our_page(node: Node, request: Request) -> bool:
    if (site := request.header(b"sec-fetch-site")) is not None:
        return site in ("same-origin", "none")
    authority = (request.header(b"origin") or "").partition("://")[2].lower()
    # A proxy may have rewritten Host, but then the operator has named the public one.
    return authority == (request.header(b"host") or "?").lower() or _is_listed(node, _host_name(authority))


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    except ValueError:
        return "."


def _is_listed(node: Node, name: str) -> bool:
    return name in map(str.lower, node.options.http_allowed_host)


def _is_our_name(node: Node, request: Request) -> bool:
    """Against DNS rebinding, where another site's name is made to point at this node."""
    name = _host_name(request.header(b"host") or "")
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    own = node.hostname.lower(), node.broadcast_address.lower()
    return "." not in name or name.endswith(".localhost") or name in own or _is_listed(node, name)


def _is_trusted(node: Node, request: Request) -> bool:
    if not request.peer.host:
        return not request.peer.any_user
    address = ipaddress.ip_address(request.peer.host)
    return any(address in ipaddress.ip_network(network) for network in node.options.http_trusted_cidr)


def _credentials(request: Request) -> Credentials:
    scheme, _, secret = request.headers.get(b"authorization", b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not secret:
        raise HttpError(401, "UNAUTHORIZED", "send the header Authorization: Bearer SECRET", _CHALLENGE)
    tls = request.tls
    return Credentials(secret.strip(), request.peer.host, bool(tls), (tls and tls.common_name) or "")


def has_grant(authority: Authority, request: Request, topic: str) -> bool:
    """Whether it may publish there, as far as can be told without asking an auth server."""
    grant = authority.recall_nowait(_credentials(request))
    return grant is not None and grant.allows(topic)


async def check_grant(authority: Authority, request: Request, topic: str) -> None:
    try:
        grant = await authority.recall(_credentials(request))
    except AuthError as error:
        detail = "the auth server refused this secret" if error.denied else "no auth server could check this secret"
        raise HttpError(401, "UNAUTHORIZED", detail, _CHALLENGE) from None
    if not grant.rules:
        raise HttpError(401, "UNAUTHORIZED", "this secret has no grants", _CHALLENGE)
    if not grant.allows(topic):
        raise HttpError(403, "FORBIDDEN", f"this secret may not publish to {topic}")
