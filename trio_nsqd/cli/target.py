"""The flags that tell a tool how to reach the daemon. A tool has only those that it uses."""

import inspect
import os
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import trio
import typer

from trio_nsqd import values
from trio_nsqd.cli.errors import ToolError, UsageError, checked
from trio_nsqd.cli.flags import variable
from trio_nsqd.protocol import names

if TYPE_CHECKING:
    from trio_nsqd.client import ConnectionOptions

TIMEOUT = 10.0

_TCP, _HTTP = "nsqd-tcp-address", "nsqd-http-address"
_DEFAULTS = {_TCP: "127.0.0.1:4150", _HTTP: "127.0.0.1:4151"}


def _option(name: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", metavar=metavar, help=help, **more)


def _address_option(name: str) -> Any:
    return _option(name, "ADDRESS", f"HOST:PORT or socket path. By default ${variable(name)}, or {_DEFAULTS[name]}.")


def _address_without_flag(name: str, other: str) -> str:
    if address := os.environ.get(variable(name)):
        return address
    if (os.environ.get(variable(other)) or _DEFAULTS[other]) != _DEFAULTS[other]:
        # Or a command meant for another node would act on this host's.
        raise UsageError(
            f"this command does not use {variable(other)}: "
            f"give --{name} or set {variable(name)} too (for this host, {_DEFAULTS[name]})"
        )
    return _DEFAULTS[name]


@attrs.frozen(kw_only=True)
class _Target:
    tls: Annotated[bool, _option("tls", None, "Use TLS. Each --tls-* flag implies it.")] = False
    tls_root_ca_file: Annotated[str | None, _option("tls-root-ca-file", "PATH", "Authorities to trust.")] = None
    tls_cert: Annotated[str | None, _option("tls-cert", "PATH", "A client certificate.")] = None
    tls_key: Annotated[str | None, _option("tls-key", "PATH", "Its private key.")] = None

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
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # to trust what NSQ's own tools do
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


@attrs.frozen(kw_only=True)
class HttpTarget(_Target):
    """For a tool that uses the HTTP API. It has no secret, since over HTTP only a publish takes one."""

    nsqd_http_address: Annotated[str | None, _address_option(_HTTP)] = None

    @property
    def address(self) -> str:
        return self.nsqd_http_address or _address_without_flag(_HTTP, _TCP)


@attrs.frozen(kw_only=True)
class TcpTarget(_Target):
    """For a tool that uses the client."""

    nsqd_tcp_address: Annotated[str | None, _address_option(_TCP)] = None
    auth_secret: Annotated[
        str | None, _option("auth-secret", "TEXT", "For the auth server.", envvar=variable("auth-secret"))
    ] = attrs.field(default=None, repr=False)

    @property
    def address(self) -> str:
        address = self.nsqd_tcp_address or _address_without_flag(_TCP, _HTTP)
        return str(checked("address", address, values.listen_address))

    def client_options(self) -> "ConnectionOptions":
        """A tool does not reconnect: it ends, and says how far it got."""
        return {"tls": self.tls_context(), "auth_secret": os.fsencode(self.auth_secret or ""), "fail_fast": True}


@contextmanager
def explaining_client_errors() -> Iterator[None]:
    """Turn the client's errors into ToolError, with flags in place of its arguments."""
    from trio_nsqd.client import Error

    try:
        yield
    except Error as error:
        text = str(error).replace("auth_secret", f"--auth-secret or {variable('auth-secret')}")
        raise ToolError(f"{text} (--{_TCP})" if text.startswith("cannot connect") else text) from None


def tool(function: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a typer command of an async function whose first parameter is a `TcpTarget` or an `HttpTarget`."""
    first, *own = inspect.signature(function).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @wraps(function)
    def command(**arguments: Any) -> None:
        target = first.annotation(**{name: arguments.pop(name) for name in shared})
        try:
            trio.run(partial(function, target, **arguments))
        except BaseExceptionGroup as group:
            raise group.exceptions[0] from None

    command.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return command


def valid_name(text: str) -> str:
    if not names.is_valid(text):
        raise ValueError("expected 1 to 64 of a-z A-Z 0-9 . _ - and perhaps #ephemeral")
    return text
