"""One measured run of one workload on one server."""

import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import attrs

from .generator import Generator, Outcome
from .servers import wait_for

WARM_UP = 0.2  # seconds


@attrs.frozen
class Result:
    rate: float  # deliveries a second, or acknowledged messages if there are no consumers
    p99: float  # ms from publish to delivery
    cpu_share: float  # the server's share of a core
    memory: float  # its peak, in MB
    generator_share: float


def run(work, peer, seconds, profiler=None):
    """Every message has to arrive exactly once on every channel, or this raises."""
    topics, channels = [f"t{n}" for n in range(work.topics)], [f"c{n}" for n in range(work.channels)]
    with peer.serving(work) as server, Generator(work, server) as generator:
        server.create(topics, channels if work.consumers else ())
        if work.delay_ms and peer.kind == "nsqd":
            time.sleep(5.2)  # it runs no timers on a new channel for this long
        load = (_prepare_backlog if work.backlog else _prepare_live)(work, server, generator, seconds)

        with _attached(profiler, server) if profiler else nullcontext():
            cpu = server.cpu()
            outcome = load()
            cpu = server.cpu() - cpu
        count, taken = outcome.delivered if work.consumers else outcome.published, outcome.seconds
        result = Result(count / taken, outcome.p99_ms, cpu / taken, server.memory(), outcome.cpu_seconds / taken)

        if not work.consumers:
            # nsqd rewrites its list of all channels for each lasting one, which for a thousand takes many seconds.
            # Redis has no ephemeral channels, and those of a strict nsqd hold nothing.
            ephemeral = work.topics >= 1000 and peer.name not in ("redis", "strict")
            if not ephemeral:
                server.create(topics, channels)
            generator.add_consumers(1, ephemeral)
        generator.set_ready(2500)
        generator.run()
        wait_for(lambda: not server.unfinished(), "the server to have nothing left to deliver", 10)
    return result


def _prepare_backlog(work, server, generator, seconds):
    """Returns the call that makes the load."""
    generator.add_producers()
    generator.run(seconds, limit=work.backlog)
    wait_for(lambda: not server.undistributed(), "the backlog to reach its channel")
    generator.add_consumers(work.consumers)
    server.settle()
    generator.set_ready(work.ready)
    return lambda: generator.drain(seconds)


def _prepare_live(work, server, generator, seconds):
    """Returns the call that makes the load."""
    generator.add_producers()
    generator.add_consumers(work.consumers)
    generator.set_ready(work.ready)
    server.settle()
    generator.run(WARM_UP, rate=work.rate)
    if work.at_rest:
        time.sleep(2.5)  # for the last background sync and checkpoint
        return lambda: _rest(seconds)
    rate = work.rate
    if work.load:
        top = generator.run(seconds / 2)
        rate = work.load * top.published / top.seconds
    return lambda: generator.run(seconds, rate=rate)


def _rest(seconds):
    time.sleep(seconds)
    return Outcome(seconds=seconds)


@contextmanager
def _attached(profiler, server):
    with subprocess.Popen(
        shlex.split(profiler.replace("{pid}", str(server.process.pid))), stdout=sys.stderr
    ) as process:
        time.sleep(0.5)
        try:
            yield
        finally:
            process.send_signal(signal.SIGINT)
