"""The HTTP client behind the other tools."""

import ssl
from typing import Any

import msgspec

from trio_nsqd import values
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.target import TIMEOUT, Target, ToolError, checked


async def call(target: Target, method: str, path: str, **query: object) -> Any:
    """One request to the HTTP API, and its JSON."""
    import httpx

    default = Target()
    if target.nsqd_tcp_address != default.nsqd_tcp_address and target.nsqd_http_address == default.nsqd_http_address:
        # Or a command meant for another node would act on this host's.
        raise UsageError(
            "this command uses HTTP, so --nsqd-tcp-address does not say where it goes: "
            "give --nsqd-http-address too (for this host, localhost:4151)"
        )
    address, context = target.nsqd_http_address, target.tls_context()
    if "://" in address:
        url, path_of_socket = address.rstrip("/"), None
    else:
        path_of_socket = None if checked("address", address, values.split_address) else address
        url = f"{'https' if context else 'http'}://{'localhost' if path_of_socket else values.remote_address(address)}"
    # Loading the system's authorities takes longer than the request, so plain HTTP gets an empty context.
    verify = context or url.startswith("https:") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    transport = httpx.AsyncHTTPTransport(verify, uds=path_of_socket)
    params = {name: str(value) for name, value in query.items() if value is not None}
    try:
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=6 * TIMEOUT) as client:
            response = await client.request(method, url + path, params=params)
        answer = msgspec.json.decode(response.content or b"{}")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, msgspec.MsgspecError) as error:
        cause = str(error) or type(error).__name__
        raise ToolError(f"no answer from {url} (--nsqd-http-address): {cause}") from None
    if "https_port" in answer:
        raise ToolError(f"the daemon requires TLS: pass --tls, and port {answer['https_port']} in --nsqd-http-address")
    if response.status_code != 200:
        raise ToolError(": ".join(filter(None, ("the daemon said", answer.get("message"), answer.get("detail")))))
    return answer
