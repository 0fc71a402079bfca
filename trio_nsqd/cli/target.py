"""What the tools share: the flags that say how to reach the daemon, and how they fail."""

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
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # to trust what NSQ's own tools do
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def checked_tcp_address(self) -> str:
        return str(checked("address", self.nsqd_tcp_address, values.listen_address))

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
        raise ToolError(f"{text} (--nsqd-tcp-address)" if text.startswith("cannot connect") else text) from None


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


def valid_name(text: str) -> str:
    if not names.is_valid(text):
        raise ValueError("expected 1 to 64 of a-z A-Z 0-9 . _ - and perhaps #ephemeral")
    return text
