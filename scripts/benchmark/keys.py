"""Scenarios in which every publish has a key. Each takes its size and returns its figures."""

import signal
import time

from . import clients, traffic
from .clients import Producer
from .servers import OURS, Daemon, wait_for
from .steps import SIZES, longest_pause

_PRODUCERS, _WINDOW = 4, 64


def _publish(server, count):
    """Returns the seconds that it took."""
    bodies = enumerate(traffic.bodies(range(count), SIZES))
    commands = [b"KPUB t 0\n" + traffic.sized(b"order-%030d" % number) + traffic.sized(body) for number, body in bodies]
    producers = [Producer(server, commands[n::_PRODUCERS], _WINDOW, "keys") for n in range(_PRODUCERS)]
    seconds = clients.drive(producers)
    clients.close(producers)
    assert server.topic("t")["key_count"] == count
    return seconds


def keyed(scale):
    """Pipelined PUB with a key each, 4 producers with 64 outstanding, no consumer."""
    count = int(200_000 * scale)
    with Daemon(OURS) as server:
        cpu = server.cpu()
        seconds = _publish(server, count)
        return {"publishes a second": count / seconds, "for each second of CPU": count / (server.cpu() - cpu)}


def million_keys(scale):
    """A million live keys, through a restart and their expiry."""
    count, figures = int(1e6 * scale), {}
    with Daemon(OURS) as server:
        server.stop(signal.SIGTERM)
        idle_start, idle = server.start(), server.memory()
        with longest_pause(server, figures, "publishing"):
            _publish(server, count)
            time.sleep(1)
        figures["peak MB above idle"] = server.memory() - idle
        server.stop(signal.SIGKILL)
        figures["ms added to a start after kill -9"] = (server.start() - idle_start) * 1000
        server.stop(signal.SIGTERM)
        figures["ms added to a clean start"] = (server.start() - idle_start) * 1000
        figures["peak MB above idle since then"] = server.memory() - idle
        assert server.topic("t")["key_count"] == count
        with longest_pause(server, figures, "expiring"):
            server.request("POST", "/topic/config?topic=t&key_window=1ms")
            wait_for(lambda: not server.topic("t")["key_count"], "the keys to expire")
    return figures


SCENARIOS = (keyed, million_keys)
