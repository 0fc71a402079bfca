"""Asking nsqlookupd which nodes have a topic."""

import ssl
from urllib.parse import urlencode, urlsplit

import anyio
import attrs
import msgspec

from trio_nsqd import values
from trio_nsqd.client.errors import Invalid, Unavailable
from trio_nsqd.client.transport import reason_of
from trio_nsqd.protocol.json import decode_like_go

_TIMEOUT = 5.0
_LARGEST_REPLY = 4 << 20


@attrs.frozen
class _Node:
    broadcast_address: str
    tcp_port: int


@attrs.frozen
class _Answer:
    producers: tuple[_Node, ...] = ()
    message: str = ""


class Lookupd:
    """One nsqlookupd, given as the `host:port` of its HTTP API or as a URL."""

    def __init__(self, address: str, topic: str, tls: ssl.SSLContext | None) -> None:
        if "@" in address or "?" in address:
            raise Invalid("a lookupd address cannot have a user, a password or a query")
        try:
            base = address.rstrip("/") if "://" in address else f"http://{values.remote_address(address)}"
            parts = urlsplit(base)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("expected HOST:PORT, or an HTTP or HTTPS URL")
        except ValueError as error:
            raise Invalid(f"invalid lookupd address {address!r}: {error}") from None
        self.name = f"lookupd {address}"
        self._url = f"{base}/lookup?{urlencode({'topic': topic})}"
        # Loading the system's authorities blocks the event loop, so it is done once, and only for HTTPS.
        self._tls = tls or (ssl.create_default_context() if parts.scheme == "https" else None)

    async def _get(self) -> tuple[int, bytes]:
        import httpx  # slow to import, and most consumers never need it

        body = b""
        try:
            # Without httpx's client, which would log each poll and heed HTTP_PROXY.
            async with httpx.AsyncHTTPTransport(self._tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)) as http:
                response = await http.handle_async_request(httpx.Request("GET", self._url))
                async for data in response.aiter_raw():
                    if len(body := body + data) > _LARGEST_REPLY:
                        break
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise Unavailable(f"cannot ask {self.name}: {reason_of(error)}") from None
        return response.status_code, body

    async def ask(self) -> set[str]:
        """The nodes' TCP addresses. Raises Unavailable."""
        with anyio.move_on_after(_TIMEOUT) as scope:
            status, body = await self._get()
        if scope.cancelled_caught:
            raise Unavailable(f"{self.name} gave no answer in {_TIMEOUT:g} s")
        try:
            answer = decode_like_go(body, _Answer)
            if status == 200 or answer.message == "TOPIC_NOT_FOUND":
                return {_address_of(node) for node in answer.producers}
        except (msgspec.MsgspecError, ValueError):
            pass
        raise Unavailable(f"{self.name} gave no list of nodes (status {status}); is that nsqlookupd's HTTP port?")


def _address_of(node: _Node) -> str:
    """Always a host and a port: what a lookupd says must not be taken for a socket's path."""
    return values.remote_address(values.join_address(node.broadcast_address, node.tcp_port))
