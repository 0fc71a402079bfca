"""The HTTP client behind the other tools."""

import http.client
import socket
import ssl
from base64 import b64encode
from contextlib import closing, suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

import msgspec
import trio

from trio_nsqd import values
from trio_nsqd.cli.errors import ToolError, UsageError, checked
from trio_nsqd.cli.target import TIMEOUT, HttpTarget


class Refusal(ToolError):
    """The server answered with an error. `answer` is its JSON."""

    def __init__(self, reason: str, answer: dict[str, Any]) -> None:
        super().__init__(reason)
        self.answer = answer


class _Reply(NamedTuple):
    status: int
    body: bytes
    about_page: str


class Api:
    """One server's HTTP API, at an `address` that `flag` gave. Its methods raise ToolError.

    Each request blocks in a thread, where it moves a megabyte for a fraction of what an async client spends.
    """

    def __init__(self, address: str, context: ssl.SSLContext | None, flag: str, patience: float = 6 * TIMEOUT) -> None:
        self.address, self._context, self._flag, self._patience = address, context, flag, patience
        self._socket_path, url = None, address.rstrip("/")
        if "://" not in address:
            self._socket_path = None if checked("address", address, values.split_address) else address
            host = "localhost" if self._socket_path else values.remote_address(address)
            url = f"{'https' if context else 'http'}://{host}"
        self._url = checked("address", url, urlsplit)
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.query or self._url.fragment:
            raise UsageError(f"{flag} takes HOST:PORT, a socket's path, or an HTTP or HTTPS URL with no query")
        if context and self._url.scheme == "http":
            raise UsageError(f"the TLS flags cannot apply to the http:// URL in {flag}")

    async def call(self, method: str, path: str, body: bytes | None = None, **query: object) -> Any:
        """One request, and its JSON."""
        return self._json((await self._request(method, path, body, query)).body)

    async def page(self, method: str, path: str, **query: object) -> tuple[bytes, dict[str, Any]]:
        """A page of a dump, and what the daemon says about it."""
        reply = await self._request(method, path, None, query)
        return reply.body, self._json(reply.about_page.encode())

    async def _request(self, method: str, path: str, body: bytes | None, query: dict[str, object]) -> _Reply:
        try:
            pairs = urlencode({name: value for name, value in query.items() if value is not None})
            target = f"{self._url.path}{path}?{pairs}".removesuffix("?")
            reply = await trio.to_thread.run_sync(self._exchange, method, target, body, abandon_on_cancel=True)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._no_answer(error) from None
        if reply.status == 200:
            return reply
        if port := (answer := self._json(reply.body)).get("https_port"):
            raise Refusal(f"the daemon requires TLS: pass --tls, and port {port} in {self._flag}", answer)
        raise Refusal(": ".join(filter(None, ("the daemon said", answer.get("message"), answer.get("detail")))), answer)

    def _exchange(self, method: str, target: str, body: bytes | None) -> _Reply:
        url, headers = self._url, {}
        if url.username:  # for a proxy in front of the daemon
            headers["Authorization"] = (
                "Basic " + b64encode(unquote(f"{url.username}:{url.password or ''}").encode()).decode()
            )
        with closing(http.client.HTTPConnection(url.netloc.rpartition("@")[2])) as connection:
            connection.sock = self._connect()
            with suppress(BrokenPipeError):  # a server that refuses a body need not read it, and its reply says why
                connection.request(method, target, body, headers)
            response = connection.getresponse()
            return _Reply(response.status, response.read(), response.getheader("X-Nsq-Page", "?"))

    def _connect(self) -> socket.socket:
        url, secure = self._url, self._url.scheme == "https"
        if self._socket_path:
            plain = socket.socket(socket.AF_UNIX)
            plain.settimeout(self._patience)
            plain.connect(self._socket_path)
        else:
            plain = socket.create_connection((url.hostname, url.port or (443 if secure else 80)), self._patience)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if not secure:
            return plain
        self._context = self._context or ssl.create_default_context()
        return self._context.wrap_socket(plain, server_hostname=url.hostname)

    def _json(self, text: bytes) -> dict[str, Any]:
        try:
            return msgspec.json.decode(text or b"{}", type=dict[str, Any])
        except (UnicodeError, msgspec.MsgspecError) as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> ToolError:
        where = self._socket_path or f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"
        return ToolError(f"no answer from {where} ({self._flag}): {str(error).strip() or type(error).__name__}")


def api_of(target: HttpTarget) -> Api:
    return Api(target.address, target.tls_context(), "--nsqd-http-address")
