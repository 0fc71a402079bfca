"""Pushing statistics to statsd, under nsqd's keys."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio

from trio_nsqd import values
from trio_nsqd.logger import logger
from trio_nsqd.model.statistics import Latency, NodeStatistics
from trio_nsqd.options import Options
from trio_nsqd.protocol import names

_PACKETS_AT_ONCE = 20

Reading = tuple[str, int, bool]  # key, value, and whether it is a running total


def _latency(key: str, latency: Latency) -> Iterator[Reading]:
    for percentile in latency.percentiles or ():
        yield f"{key}.e2e_processing_latency_{percentile.quantile * 100:.0f}", percentile.value, False


def _readings(statistics: NodeStatistics, exclude_ephemeral: bool) -> Iterator[Reading]:
    for topic in statistics.topics or ():
        if exclude_ephemeral and names.is_ephemeral(topic.topic_name):
            continue
        key = f"topic.{topic.topic_name}"
        yield f"{key}.message_count", topic.message_count, True
        yield f"{key}.message_bytes", topic.message_bytes, True
        yield f"{key}.depth", topic.depth, False
        yield f"{key}.backend_depth", topic.backend_depth, False
        yield from _latency(key, topic.e2e_processing_latency)
        for channel in topic.channels:
            if exclude_ephemeral and names.is_ephemeral(channel.channel_name):
                continue
            key = f"topic.{topic.topic_name}.channel.{channel.channel_name}"
            yield f"{key}.message_count", channel.message_count, True
            yield f"{key}.depth", channel.depth, False
            yield f"{key}.backend_depth", channel.backend_depth, False
            yield f"{key}.in_flight_count", channel.in_flight_count, False
            yield f"{key}.deferred_count", channel.deferred_count, False
            yield f"{key}.requeue_count", channel.requeue_count, True
            yield f"{key}.timeout_count", channel.timeout_count, True
            yield f"{key}.clients", channel.client_count, False
            yield from _latency(key, channel.e2e_processing_latency)
    for name, value in (statistics.memory or {}).items():
        yield ("mem.gc_runs", value, True) if name == "gc_total_runs" else (f"mem.{name}", value, False)


def _packets(lines: Iterable[bytes], size: int) -> Iterator[bytes]:
    packet = b""
    for line in lines:
        if packet and len(packet) + len(line) > size:
            yield packet
            packet = b""
        packet += line
    if packet:
        yield packet


async def push_statsd(options: Options, node_address: str, snapshot: Callable[[], Awaitable[NodeStatistics]]) -> None:
    prefix = options.statsd_prefix.replace("%s", node_address.replace(".", "_").replace(":", "_"))
    prefix = prefix and prefix.removesuffix(".") + "."
    totals: dict[str, int] = {}
    due = trio.current_time()
    while True:
        due = max(due + options.statsd_interval, trio.current_time())
        await trio.sleep_until(due)
        lines, before, totals = [], totals, {}
        for key, value, running in _readings(await snapshot(), options.statsd_exclude_ephemeral):
            if running:
                totals[key] = value
                if value >= before.get(key, 0):  # else it was deleted and made again
                    value -= before.get(key, 0)
            lines.append(f"{prefix}{key}:{value}|{'c' if running else 'g'}\n".encode())
        try:
            await _send(options, list(_packets(lines, options.statsd_udp_packet_size)))
        except (OSError, ValueError) as error:
            logger.warning("cannot push to statsd at %s: %s", options.statsd_address, error)


async def _send(options: Options, packets: list[bytes]) -> None:
    host, port = values.host_and_port(options.statsd_address)
    family, kind, _, _, address = min(await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    with trio.socket.socket(family, kind) as sock:
        for number, packet in enumerate(packets, 1):
            await sock.sendto(packet, address)
            if number % _PACKETS_AT_ONCE == 0:  # a burst would overflow the server's buffer
                await trio.sleep(min(0.01, options.statsd_interval / 2 * _PACKETS_AT_ONCE / len(packets)))
