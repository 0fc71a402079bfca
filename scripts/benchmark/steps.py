"""The steps that the scenarios of `scale` share."""

import subprocess
import sys
import time
from contextlib import contextmanager

from . import clients, traffic
from .clients import Consumer, Producer, Tally
from .servers import wait_for

SIZES = (100, 300)

# In a process of its own, so that the generator's work does not count as the daemon's pause.
_PINGER = """
import select, socket, sys, time
sock, worst = socket.create_connection(("127.0.0.1", int(sys.argv[1]))), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.002)[0]:
    started = time.perf_counter()
    sock.sendall(b"GET /ping HTTP/1.1\\r\\n\\r\\n")
    sock.recv(4096)
    worst = max(worst, time.perf_counter() - started)
print(worst * 1000)
"""


@contextmanager
def longest_pause(server, figures, name):
    """The slowest /ping meanwhile, which is at least the longest pause of the event loop."""
    with subprocess.Popen([sys.executable, "-c", _PINGER, str(server.http)], stdin=-1, stdout=-1) as pinger:
        pinger.stdout.readline()
        yield
        figures[f"{name}: longest pause, ms"] = float(pinger.communicate()[0])


def timed(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def publish(server, commands, window=8):
    clients.drive([producer := Producer(server, commands, window)])
    clients.close([producer])


def fill(server, topic, count, sizes=SIZES, batch=200, window=8):
    """The same bodies over and over, to spare the generator's memory."""
    each = min(count, 250 * batch, (64 << 20) // sizes[1] // batch * batch)
    commands = traffic.mpubs(topic, each, sizes, batch)
    publish(server, (commands * (count // each + 1))[: count // batch], window)


def consume(server, topic, count, **options):
    consumer = Consumer(server, topic, "c", Tally(count), 2500, **options)
    clients.drive([consumer])
    return consumer


def hold(server, topic, count):
    """A consumer that has that many messages in flight, and their IDs."""
    ids = []
    consumer = Consumer(server, topic, "c", Tally(count), count, answer=lambda each: ids.append(each) or b"")
    clients.drive([consumer])
    return consumer, ids


def channel(server, topic="t"):
    return server.topic(topic)["channels"][0]


def until_channel_has(server, count, *keys):
    wait_for(lambda: sum(channel(server)[key] for key in keys) == count, f"{' + '.join(keys)} to be {count}")


def make_dead_letters(server, count):
    """On a daemon with --max-attempts=1. Returns their IDs."""
    ids = []
    server.create(["t"], ["c"])
    fill(server, "t", count)
    killer = consume(server, "t", count, answer=lambda each: ids.append(each) or b"REQ %b 0\n" % each)
    until_channel_has(server, count, "dead_count")
    clients.close([killer])
    return ids
