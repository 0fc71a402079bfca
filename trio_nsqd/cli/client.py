"""The small client behind the command-line tools."""

import inspect
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial, wraps
from typing import Annotated, Any

import attrs
import msgspec
import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.flags import UsageError, variable
from trio_nsqd.net.stream import SocketStream
from trio_nsqd.net.wire import Wire
from trio_nsqd.protocol import frames, names
from trio_nsqd.version import VERSION

_TIMEOUT = 10.0
_SILENCE = 75.0  # two missed heartbeats, and a margin


class ToolError(Exception):
    """Exits with status 1."""


def _option(name: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", metavar=metavar, help=help, **more)


@attrs.frozen(kw_only=True)
class Target:
    """How to reach the daemon. Every tool takes these as flags."""

    nsqd_tcp_address: Annotated[
        str,
        _option("nsqd-tcp-address", "ADDRESS", "HOST:PORT or socket path.", envvar=variable("nsqd-tcp-address")),
    ] = "127.0.0.1:4150"
    nsqd_http_address: Annotated[
        str,
        _option("nsqd-http-address", "ADDRESS", "The same for HTTP.", envvar=variable("nsqd-http-address")),
    ] = "127.0.0.1:4151"
    tls: Annotated[bool, _option("tls", None, "Use TLS. Each --tls-* flag implies it.")] = False
    tls_root_ca_file: Annotated[str | None, _option("tls-root-ca-file", "PATH", "Authorities to trust.")] = None
    tls_cert: Annotated[str | None, _option("tls-cert", "PATH", "A client certificate.")] = None
    tls_key: Annotated[str | None, _option("tls-key", "PATH", "Its private key.")] = None
    auth_secret: Annotated[
        str | None, _option("auth-secret", "TEXT", "For the auth server.", envvar=variable("auth-secret"))
    ] = attrs.field(default=None, repr=False)

    def tls_context(self) -> ssl.SSLContext | None:
        if self.tls_key and not self.tls_cert:
            raise UsageError("--tls-key needs --tls-cert")
        if not (self.tls or self.tls_root_ca_file or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_root_ca_file)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise ToolError(f"cannot load the TLS files: {error}") from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


def tool(function: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a typer command of an async function whose first parameter is a `Target`."""
    _, *own = inspect.signature(function).parameters.values()
    shared = inspect.signature(Target).parameters

    @wraps(function)
    def command(**arguments: Any) -> None:
        target = Target(**{name: arguments.pop(name) for name in shared})
        try:
            trio.run(partial(function, target, **arguments))
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None

    command.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return command


def checked(what: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"invalid {what} {text!r}: {error}") from None


def valid_name(text: str) -> str:
    if not names.is_valid(text):
        raise ValueError("expected 1 to 64 of a-z A-Z 0-9 . _ - and perhaps #ephemeral")
    return text


def sized(body: bytes) -> bytes:
    return len(body).to_bytes(4) + body


class Connection:
    """Protocol V2. `features` is the daemon's reply to IDENTIFY."""

    def __init__(self, wire: Wire) -> None:
        self.features: dict[str, Any] = {}
        self.identity: dict[str, object] = {}
        self.late_fins = 0  # each for a message that timed out, and will come again
        self._wire = wire
        self._data = bytearray()
        self._sending = trio.StrictFIFOLock()
        self._need = 0

    async def send(self, data: bytes) -> None:
        """A failure is left for `receive` to report, since the daemon's reason may be on its way."""
        async with self._sending:
            with suppress(trio.BrokenResourceError):
                await self._wire.send(data)

    async def receive(self) -> tuple[list[bytes], list[bytes]]:
        """The next responses, and the next messages, each as its ID and then its body. Raises an error frame."""
        while True:
            responses, messages = self._take_frames()
            if b"_heartbeat_" in responses:
                responses = [response for response in responses if response != b"_heartbeat_"]
                if not self._sending.locked():
                    await self.send(b"NOP\n")
            if responses or messages:
                return responses, messages
            data = b""
            with trio.move_on_after(_SILENCE), suppress(trio.BrokenResourceError):
                data = await self._wire.receive()
            if not data:
                raise ToolError("the connection to the daemon was lost")
            self._data += data

    def _take_frames(self) -> tuple[list[bytes], list[bytes]]:
        responses: list[bytes] = []
        messages: list[bytes] = []
        if len(self._data) < self._need:
            return responses, messages
        data, at, unpack = bytes(self._data), 0, frames.FRAME.unpack_from
        self._need = 0
        while at + 8 <= len(data):
            size, kind = unpack(data, at)
            end = at + 4 + size
            if kind > frames.MESSAGE:
                raise ToolError("that address does not speak NSQ's TCP protocol; is it the HTTP port?")
            if end > len(data):
                self._need = 4 + size
                break
            if kind == frames.MESSAGE:
                messages.append(data[at + frames.ID_AT : end])
            elif kind == frames.RESPONSE:
                responses.append(data[at + 8 : end])
            elif responses or messages:
                break  # they came before the error, so they count
            elif data.startswith(b"E_FIN_FAILED", at + 8):
                self.late_fins += 1
            else:
                raise ToolError(f"the daemon said: {data[at + 8 : end].decode(errors='replace')}")
            at = end
        del self._data[:at]
        return responses, messages

    async def ask(self, command: bytes) -> bytes:
        await self.send(command)
        return (await self.receive())[0][0]


async def _dial(address: str) -> socket.socket:
    if checked("address", address, values.split_address):
        parts = values.host_and_port(address)
        return await trio.to_thread.run_sync(socket.create_connection, parts, _TIMEOUT, abandon_on_cancel=True)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(address)
    return sock


@asynccontextmanager
async def connect(target: Target, **identify: object) -> AsyncIterator[Connection]:
    address, context = target.nsqd_tcp_address, target.tls_context()
    try:
        stream = SocketStream(await _dial(address))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ToolError(f"cannot connect to {address} (--nsqd-tcp-address): {reason}") from None
    async with stream:
        wire = Wire(stream)
        connection = Connection(wire)
        hostname = socket.gethostname()
        identify |= {"client_id": hostname, "hostname": hostname, "user_agent": f"trio-nsqd/{VERSION}"}
        connection.identity = dict(identify)
        identify |= {"feature_negotiation": True, "tls_v1": bool(context)}
        try:
            with trio.fail_after(_TIMEOUT):
                reply = await connection.ask(frames.MAGIC + b"IDENTIFY\n" + sized(msgspec.json.encode(identify)))
                connection.features = features = msgspec.json.decode(reply)
                if context and not features["tls_v1"]:
                    raise ToolError(f"{address} does not offer TLS")
                if context:
                    await wire.start_tls(context, (values.split_address(address) or ("",))[0] or "localhost")
                    await connection.receive()
                if features["auth_required"] and not target.auth_secret:
                    raise ToolError(f"{address} needs a secret: set --auth-secret or {variable('auth-secret')}")
                if features["auth_required"] and target.auth_secret:
                    await connection.ask(b"AUTH\n" + sized(os.fsencode(target.auth_secret)))
        except (trio.TooSlowError, trio.BrokenResourceError) as error:
            raise ToolError(f"{address}: {str(error) or 'no answer'}") from None
        yield connection


async def call(target: Target, method: str, path: str, **query: object) -> Any:
    """One request to the HTTP API, and its JSON."""
    import httpx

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
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=6 * _TIMEOUT) as client:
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
