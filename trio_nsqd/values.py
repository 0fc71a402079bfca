"""Values as Go spells them. Each parser takes text or a Python value, and raises ValueError."""

import ipaddress
import os
import re
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|[uµμ]s|ms|s|m|h|d)")
_LONGEST = 2**63 / 1e9  # what Go's Duration holds
_BYTES = {"kb": 1 << 10, "mb": 1 << 20, "gb": 1 << 30, "tb": 1 << 40}


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected text")
    return str(value)


def path(value: object) -> str:
    try:
        if b"\0" in os.fsencode(text(value)):
            raise ValueError("expected a path with no NUL in it")
    except UnicodeError:
        raise ValueError("this locale cannot spell it; set LC_ALL=C.UTF-8") from None
    return text(value)


def boolean(value: object) -> bool:
    spelling = str(value).lower()
    if spelling not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError("expected true or false")
    return spelling in ("1", "t", "true")


def integer(low: int = 0, high: int = 2**63 - 1) -> Callable[[object], int]:
    def parse(value: object) -> int:
        try:
            number = int(str(value), 10 if str(value).isdecimal() else 0)  # zeros may lead, and so may 0x
        except ValueError:
            raise ValueError("expected a whole number") from None
        if not low <= number <= high:
            raise ValueError(f"expected at least {low}" if number < low else f"expected at most {high}")
        return number

    return parse


def size(low: int = 0, high: int = 2**63 - 1) -> Callable[[object], int]:
    """Bytes, or a whole number of KB, MB, GB or TB (powers of 1024)."""

    def parse(value: object) -> int:
        if match := re.fullmatch(r"([0-9]+) ?([kmgt]b)", str(value).lower()):
            value = int(match[1]) * _BYTES[match[2]]
        return integer(low, high)(value)

    return parse


def duration(value: object) -> float:
    """Seconds, from a number of them or from text such as `1m30s`. Go lacks the unit `d`, for 24 hours."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(value)
    elif value == "0" or (isinstance(value, str) and value and not _TERM.sub("", value.removeprefix("+"))):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(str(value)))
    else:
        raise ValueError("expected a duration such as 250ms, 1m30s, 2h or 7d")
    if not 0 <= seconds < _LONGEST:
        raise ValueError("expected a duration from 0 to 292 years")
    return round(seconds, 9)


def positive_duration(value: object) -> float:
    if not (seconds := duration(value)):
        raise ValueError("expected a duration above 0")
    return seconds


def format_duration(seconds: float) -> str:
    """As Go prints it: `1h0m0s`, `2.5s`, `250ms`."""
    for unit in ("ns", "µs", "ms"):
        if 0 < seconds < _UNITS[unit] * 1000:
            return f"{seconds / _UNITS[unit]:.9g}{unit}"
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    return (f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else "") + f"{round(rest, 9):.11g}s"


def choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (spelling := str(value).lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(filter(None, choices))}")
        return spelling

    return parse


def fraction(value: object) -> float:
    if not 0 < (number := float(str(value))) <= 1:
        raise ValueError("expected a number above 0 and at most 1")
    return number


def network(value: object) -> str:
    return str(ipaddress.ip_network(text(value), strict=False))


def origin(value: object) -> str:
    """A web origin as browsers send it: in lower case and ASCII, and without its scheme's usual port."""
    match = re.fullmatch(r"(https?)://([\w.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?", text(value).lower())
    if not match or not match[0].isascii():
        raise ValueError("expected an origin such as https://app.example.com, in ASCII, with no path or wildcard")
    scheme, host, port = match.groups()
    usual = port is None or (scheme, port) in (("http", "80"), ("https", "443"))
    return f"{scheme}://{host}" if usual else f"{scheme}://{host}:{port}"


def split_address(address: str) -> tuple[str, int] | None:
    """The host and port of `host:port` or `[v6]:port`. Anything else is the path of a unix socket: None."""
    host, colon, port = address.rpartition(":")
    if not colon or "/" in address:
        return None
    if not (port.isdecimal() and int(port) < 65536) or (":" in host and not host.startswith("[")):
        raise ValueError("expected HOST:PORT or [IPV6]:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_and_port(value: object) -> tuple[str, int]:
    if not (parts := split_address(text(value))):
        raise ValueError("expected HOST:PORT")
    return parts[0] or "127.0.0.1", parts[1]


def remote_address(value: object) -> str:
    return join_address(*host_and_port(value))


def listen_address(value: object) -> str:
    address = path(value)
    if not split_address(address) and re.fullmatch(r"[0-9.]+|localhost", address):
        raise ValueError(f"expected HOST:PORT, or a socket's path such as ./{address}")
    return address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def many(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """A list, whose text items may each hold several values between commas."""

    def parse_all(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        parts = (part.strip() for item in items for part in str(item).split(","))
        return tuple(parse(part) for part in parts if part)

    return parse_all
