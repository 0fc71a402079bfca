"""What producers and consumers are told, and the checks on it."""

import ssl
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, TypedDict

import attrs

from trio_nsqd import values
from trio_nsqd.client.errors import Invalid
from trio_nsqd.protocol import names, requests

Addresses = str | Iterable[str]

DEFAULT_HEARTBEAT = 30.0  # the daemons' own
_LONGEST = 2**63 / 1e9  # what nsqd's durations hold
_NEGOTIATED = {"feature_negotiation", "tls_v1", "snappy", "deflate", "heartbeat_interval", "keep_open_on_refusal"}


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments that every producer and consumer takes."""

    tls: bool | ssl.SSLContext | None
    auth_secret: str | bytes | None
    compression: Literal["snappy", "deflate"] | None
    heartbeat: float
    identify: Mapping[str, object]
    fail_fast: bool


def _tls_context(tls: bool | ssl.SSLContext | None) -> ssl.SSLContext | None:
    if not (tls is None or isinstance(tls, bool | ssl.SSLContext)):
        raise TypeError(f"tls must be True or an ssl.SSLContext, not {type(tls).__name__}")
    return ssl.create_default_context() if tls is True else tls or None


def _secret_bytes(secret: str | bytes | None) -> bytes:
    return secret.encode() if isinstance(secret, str) else b"".join([secret or b""])


@attrs.frozen(kw_only=True)
class Settings:
    """`ConnectionOptions`, checked and with their defaults."""

    tls: ssl.SSLContext | None = attrs.field(default=None, converter=_tls_context)
    auth_secret: bytes = attrs.field(default=None, converter=_secret_bytes, repr=False)
    compression: Literal["snappy", "deflate"] | None = None
    heartbeat: float = DEFAULT_HEARTBEAT
    identify: Mapping[str, object] = attrs.Factory(dict)
    fail_fast: bool = False

    def __attrs_post_init__(self) -> None:
        if self.compression not in (None, "snappy", "deflate"):
            raise Invalid(f"compression must be 'snappy', 'deflate' or None, not {self.compression!r}")
        check_seconds("heartbeat", self.heartbeat, least=1)
        if taken := _NEGOTIATED.intersection(self.identify):
            raise Invalid(f"identify cannot set {min(taken)}, which the client negotiates itself")
        requests.identify(self.identify)  # raises TypeError if it cannot be JSON


def check_seconds(what: str, seconds: float, least: float = 0) -> float:
    if not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be a number of seconds, not {type(seconds).__name__}")
    if not least <= seconds < _LONGEST:
        raise Invalid(f"{what} must be from {least:g} seconds to 292 years, not {seconds}")
    return seconds


def check_count(what: str, count: int, least: int) -> int:
    if not isinstance(count, int):
        raise TypeError(f"{what} must be an int, not {type(count).__name__}")
    if count < least:
        raise Invalid(f"{what} must be at least {least}, not {count}")
    return count


@lru_cache(maxsize=1024)
def check_name(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {what} is a str, not {type(name).__name__}")
    if not names.is_valid(name):
        raise Invalid(f"invalid {what} {name!r}: expected 1 to 64 of a-z A-Z 0-9 . _ - and perhaps #ephemeral")
    return name


def listed(addresses: Addresses) -> list[str]:
    """One address or several, each once."""
    return [addresses] if isinstance(addresses, str) else list(dict.fromkeys(map(values.text, addresses)))


def check_addresses(addresses: Addresses) -> list[str]:
    """Daemons' addresses, each `host:port` or the path of a unix socket."""
    for address in (checked := listed(addresses)):
        try:
            if not address or "://" in address:
                raise ValueError("expected HOST:PORT, or a socket's path")
            values.listen_address(address)
        except ValueError as error:
            raise Invalid(f"invalid address {address!r}: {error}") from None
    return checked
