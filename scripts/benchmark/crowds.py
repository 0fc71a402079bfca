"""Scenarios in which many clients at once ask for memory or time. Each takes its size."""

import socket
import time
from contextlib import ExitStack, suppress

from . import slow_disk, traffic
from .servers import OURS, Daemon
from .steps import fill, longest_pause


def _http(method, target, body=b""):
    return f"{method} {target} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def _crowd(server, port, request, count):
    """Each client sends as much of the request as the daemon takes, reads nothing, and leaves once it is quiet."""
    with ExitStack() as stack:
        unsent = {stack.enter_context(socket.socket()): memoryview(request) for _ in range(int(count))}
        for sock in unsent:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            sock.connect(("127.0.0.1", port))
            sock.setblocking(False)
        progressed = time.perf_counter()
        while any(unsent.values()) and time.perf_counter() < progressed + 0.5:
            for sock, rest in unsent.items():
                with suppress(BlockingIOError, ConnectionError):  # the daemon may put a client off, or turn it away
                    if sent := sock.send(rest):
                        unsent[sock], progressed = rest[sent:], time.perf_counter()
            time.sleep(0.001)
        server.settle(quiet=0.3)


def _memory(server):
    """The peak, and what is resident once the daemon has been left in peace. It must still take a publish."""
    server.settle(quiet=0.3)
    server.request("POST", "/pub?topic=t", b"x")
    time.sleep(2)
    return {"peak MB": server.memory(), "MB 2 s after they left": server.memory("VmRSS")}


def stalled_disk(scale):
    """400 clients each publish 1 MB while no sync ends, and leave."""
    figures, body = {}, bytes(1_000_000)
    for protocol, request in [("HTTP", _http("POST", "/pub?topic=t", body)), ("TCP", b"  V2" + traffic.pub("t", body))]:
        with Daemon(OURS, cloud_disk=True) as server:
            server.create(["t"], ["c"])
            server.request("POST", "/pub?topic=t", b"x")
            with slow_disk.stalled():
                _crowd(server, getattr(server, protocol.lower()), request, 400 * scale)
            figures |= {f"{protocol}: {figure}": value for figure, value in _memory(server).items()}
    return figures


def unread_peeks(scale):
    """150 clients each ask to peek at 4 MB, and leave without reading."""
    with Daemon(OURS) as server:
        server.create(["t"], ["c"])
        fill(server, "t", 1000, (4000, 4000), 125)
        _crowd(server, server.http, _http("GET", "/channel/peek?topic=t&channel=c&limit=1000"), 150 * scale)
        return _memory(server)


def abandoned(scale):
    """100 clients each send nearly all of a 5 MB MPUB, and leave."""
    with Daemon(OURS) as server:
        _crowd(server, server.tcp, b"  V2" + traffic.mpub("t", [bytes(1_000_000)] * 5)[:-10], 100 * scale)
        return _memory(server)


def stats(scale):
    """100 clients at once ask for /stats of 1,000 topics."""
    figures, request = {}, _http("GET", "/stats?format=json")
    with Daemon(OURS) as server:
        server.create([f"t{n}" for n in range(int(1000 * scale))], ["c"])
        server.settle()
        with longest_pause(server, figures, "answering"):
            _crowd(server, server.http, request, 100)
        return figures | {"peak MB": server.memory()}


SCENARIOS = (stalled_disk, unread_peeks, abandoned, stats)
