"""The HTTP client behind the other tools."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from trio_nsqd import values
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.target import TIMEOUT, Target, ToolError, checked

if TYPE_CHECKING:
    import httpx


class Refusal(ToolError):
    """The server answered with an error. `answer` is its JSON."""

    def __init__(self, reason: str, answer: dict[str, Any]) -> None:
        super().__init__(reason)
        self.answer = answer


@attrs.frozen
class Api:
    """One server's HTTP API. Its methods raise ToolError."""

    address: str
    _client: "httpx.AsyncClient"
    _url: str
    _flag: str  # that gave its address

    async def call(self, method: str, path: str, body: bytes | None = None, **query: object) -> Any:
        """One request, and its JSON."""
        return self._json((await self._request(method, path, body, query)).content)

    async def page(self, method: str, path: str, **query: object) -> tuple[bytes, dict[str, Any]]:
        """A page of a dump, and what the daemon says about it."""
        response = await self._request(method, path, None, query)
        return response.content, self._json(response.headers.get("X-Nsq-Page", "?").encode())

    async def _request(self, method: str, path: str, body: bytes | None, query: dict[str, object]) -> "httpx.Response":
        import httpx

        params = {name: str(value) for name, value in query.items() if value is not None}
        try:
            response = await self._client.request(method, self._url + path, params=params, content=body)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise self._no_answer(error) from None
        if response.status_code == 200:
            return response
        if "https_port" in (answer := self._json(response.content)):
            raise Refusal(
                f"the daemon requires TLS: pass --tls, and port {answer['https_port']} in {self._flag}", answer
            )
        raise Refusal(": ".join(filter(None, ("the daemon said", answer.get("message"), answer.get("detail")))), answer)

    def _json(self, text: bytes) -> dict[str, Any]:
        try:
            return msgspec.json.decode(text or b"{}", type=dict[str, Any])
        except (UnicodeError, msgspec.MsgspecError) as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> ToolError:
        return ToolError(f"no answer from {self._url} ({self._flag}): {str(error) or type(error).__name__}")


@asynccontextmanager
async def open_api(
    address: str, context: ssl.SSLContext | None, flag: str, patience: float = 6 * TIMEOUT
) -> AsyncIterator[Api]:
    import httpx

    if "://" in address:
        url, path_of_socket = address.rstrip("/"), None
    else:
        path_of_socket = None if checked("address", address, values.split_address) else address
        url = f"{'https' if context else 'http'}://{'localhost' if path_of_socket else values.remote_address(address)}"
    # Loading the system's authorities takes longer than the request, so plain HTTP gets an empty context.
    verify = context or url.startswith("https:") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    transport = httpx.AsyncHTTPTransport(verify, uds=path_of_socket)
    async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=patience) as client:
        yield Api(address, client, url, flag)


def open_target(target: Target) -> AbstractAsyncContextManager[Api]:
    default = Target()
    if target.nsqd_tcp_address != default.nsqd_tcp_address and target.nsqd_http_address == default.nsqd_http_address:
        # Or a command meant for another node would act on this host's.
        raise UsageError(
            "this command uses HTTP, so --nsqd-tcp-address does not say where it goes: "
            "give --nsqd-http-address too (for this host, localhost:4151)"
        )
    return open_api(target.nsqd_http_address, target.tls_context(), "--nsqd-http-address")


async def call(target: Target, method: str, path: str, **query: object) -> Any:
    """One request to the daemon, and its JSON."""
    async with open_target(target) as api:
        return await api.call(method, path, None, **query)
