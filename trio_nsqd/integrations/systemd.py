"""The service manager's side of a daemon's life: notifications, the watchdog, and sockets it passes."""

import os
import socket
import time
from contextlib import suppress

import trio

from trio_nsqd.logger import printable
from trio_nsqd.options import StartupError

SOCKET_NAMES = ("tcp", "http", "https")
_MORE_TIME = 60_000_000  # µs


def notify(*fields: str) -> None:
    """Does nothing outside systemd."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.settimeout(1)
            address = "\0" + path[1:] if path.startswith("@") else path
            sock.sendto("\n".join(map(printable, fields)).encode(), address)


def still_starting(status: str) -> None:
    notify(f"STATUS={status}", f"EXTEND_TIMEOUT_USEC={_MORE_TIME}")


def reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def _is_for_us(variable: str) -> bool:
    return os.environ.get(variable, str(os.getpid())) == str(os.getpid())


async def feed_watchdog() -> None:
    """From the event loop, so that a stuck loop is what starves it."""
    if (interval := int(os.environ.get("WATCHDOG_USEC", 0))) and _is_for_us("WATCHDOG_PID"):
        while True:
            notify("WATCHDOG=1")
            await trio.sleep(interval / 3e6)


def passed_sockets() -> dict[str, list[socket.socket]]:
    """By name."""
    sockets: dict[str, list[socket.socket]] = {}
    if "LISTEN_PID" in os.environ and _is_for_us("LISTEN_PID"):
        names = os.environ.get("LISTEN_FDNAMES", "").split(":")
        for index in range(int(os.environ.get("LISTEN_FDS", 0))):
            name = names[index] if index < len(names) else ""
            if name not in SOCKET_NAMES:
                raise StartupError(
                    f"systemd passed a socket named {name!r}: set FileDescriptorName= to tcp, http or https"
                )
            sockets.setdefault(name, []).append(socket.socket(fileno=3 + index))
    return sockets
