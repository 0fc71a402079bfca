"""Requests to auth servers and nsqlookupd."""

import base64
import math
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import attrs
import msgspec
import trio

from trio_nsqd.net.certificates import client_context
from trio_nsqd.options import Options
from trio_nsqd.protocol.json import decode_like_go
from trio_nsqd.timeouts import Timeouts
from trio_nsqd.version import VERSION

if TYPE_CHECKING:
    import httpx

T = TypeVar("T")

MOST_CONNECTIONS = 32  # to one server
_SUSPICION = 30.0
_LARGEST_REPLY = 4 << 20
_MOST_REQUESTS = 10  # in a chain of redirects, as in Go


class WebError(Exception):
    """Its text never holds a URL, which may hold a secret."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status


def redact(address: str) -> str:
    """Without any password or query."""
    scheme, slashes, rest = address.partition("://") if "://" in address else ("", "", address)
    return scheme + slashes + rest.rpartition("@")[2].partition("?")[0]


def _transport(options: Options) -> "httpx.AsyncHTTPTransport":
    import httpx

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=MOST_CONNECTIONS // 2)
    return httpx.AsyncHTTPTransport(client_context(options), trust_env=False, limits=limits)


@attrs.define
class _Server:
    slots: trio.Semaphore = attrs.Factory(lambda: trio.Semaphore(MOST_CONNECTIONS))
    timed_out_at: float = -math.inf


class Web:
    """It uses httpx's transport without its client, which would log each URL and heed HTTP_PROXY."""

    def __init__(self, options: Options, timeouts: Timeouts) -> None:
        self._options, self._timeouts = options, timeouts
        self._transport: httpx.AsyncHTTPTransport | None = None
        self._servers: defaultdict[str, _Server] = defaultdict(_Server)  # by URL, less our query

    def open(self) -> "httpx.AsyncHTTPTransport":
        """Slow the first time, so call it at start-up if it will be needed."""
        self._transport = self._transport or _transport(self._options)
        return self._transport

    def reload(self, options: Options, nursery: trio.Nursery) -> None:
        """Trust the certificates that `options` names now. On StartupError, nothing has changed."""
        if old := self._transport:
            self._transport = _transport(options)
            nursery.start_soon(self._retire, old)
        self._options = options

    async def _retire(self, transport: "httpx.AsyncHTTPTransport") -> None:
        try:
            await trio.sleep(self._options.http_client_request_timeout)  # for the requests under way
        finally:
            with trio.move_on_after(1, shield=True):
                await transport.aclose()

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()

    def lately_silent(self, url: str) -> bool:
        return trio.current_time() < self._servers[url].timed_out_at + _SUSPICION

    async def ask(self, url: str, kind: type[T], *, query: str = "", post: object = None) -> T:
        """A request's time starts with its turn. But once one times out, those queued behind it give up too."""
        server, queued_at = self._servers[url], trio.current_time()
        async with server.slots:
            if server.timed_out_at <= queued_at:
                seconds = self._options.http_client_request_timeout
                with suppress(trio.TooSlowError), self._timeouts.move_on_after(seconds):
                    return await self._ask(f"{url}{'&' if '?' in url else '?'}{query}" if query else url, kind, post)
                server.timed_out_at = trio.current_time()
        raise WebError("it did not answer in time")

    async def _ask(self, url: str, kind: type[T], post: object) -> T:
        import httpx

        try:
            return decode_like_go(await self._follow(httpx.URL(url), post), kind)
        except httpx.ConnectTimeout:
            raise trio.TooSlowError from None
        except msgspec.MsgspecError as error:
            raise WebError(f"its answer makes no sense: {error}") from None
        except httpx.ConnectError as error:
            raise WebError(f"cannot connect: {error}") from None
        except WebError:
            raise
        except Exception as error:  # an odd address from a peer raises more than httpx's own errors
            raise WebError(type(error).__name__) from None

    async def _follow(self, url: "httpx.URL", post: object) -> bytes:
        """The body at the end of any redirects."""
        for _ in range(_MOST_REQUESTS):
            response, body = await self._fetch(url, post)
            if response.status_code == 200:
                return body
            if not response.has_redirect_location:
                raise WebError(f"it answered with status {response.status_code}", response.status_code)
            secure, url = url.scheme == "https", url.join(response.headers["Location"])
            if secure and url.scheme != "https":
                raise WebError("it redirected from HTTPS to an address without it")
            if response.status_code not in (307, 308):  # the others ask for a GET
                post = None
        raise WebError("it redirected too many times")

    async def _fetch(self, url: "httpx.URL", post: object) -> tuple["httpx.Response", bytes]:
        import httpx

        headers = {"Accept": "application/vnd.nsq; version=1.0", "User-Agent": f"trio-nsqd/{VERSION}"}
        if url.userinfo:
            credentials = base64.b64encode(f"{url.username}:{url.password}".encode())
            headers["Authorization"] = f"Basic {credentials.decode()}"
        timeouts = {"timeout": {"connect": self._options.http_client_connect_timeout}}
        request = httpx.Request("POST" if post else "GET", url, headers=headers, json=post, extensions=timeouts)
        response = await self.open().handle_async_request(request)
        try:
            body = bytearray()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _LARGEST_REPLY:
                    raise WebError("its answer is too large")
            return response, bytes(body)
        finally:
            await response.aclose()
