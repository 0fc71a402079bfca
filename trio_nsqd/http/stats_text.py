"""/stats as text, in nsqd's columns, which scripts cut by."""

from collections.abc import Iterator
from datetime import datetime

from trio_nsqd.logger import printable
from trio_nsqd.model.statistics import ChannelStatistics, ClientStatistics, Latency, NodeStatistics
from trio_nsqd.values import format_duration


def _latency(latency: Latency) -> str:
    def human(ns: int) -> str:
        scale, unit = next((s, u) for s, u in ((1e9, "s"), (1e6, "ms"), (1e3, "us"), (1, "ns")) if ns > s or s == 1)
        return f"{ns / scale:.1f}{unit}"

    return ", ".join(human(percentile.value) for percentile in latency.percentiles or ())


def _client(client: ClientStatistics, now: float, as_producer: bool) -> str:
    name = printable(f"{client.hostname}:{client.remote_address.rpartition(':')[2]} {client.user_agent}")
    if as_producer:
        counts = client.pub_counts or []
        topics = ",".join(f"{count.topic}={count.count}" for count in counts)
        figures = f"msgs: {sum(count.count for count in counts):<8} topics: {topics}"
    else:
        figures = (
            f"state: {client.state} inflt: {client.in_flight_count:<4} rdy: {client.ready_count:<4} "
            f"fin: {client.finish_count:<8} re-q: {client.requeue_count:<8} msgs: {client.message_count:<8}"
        )
    return f"[{client.version} {name:<21}] {figures} connected: {format_duration(max(int(now) - client.connect_ts, 0))}"


def _channel(channel: ChannelStatistics) -> str:
    return (
        f"   {'*P' if channel.paused else '  '} [{channel.channel_name:<25}] depth: {channel.depth:<5} "
        f"be-depth: {channel.backend_depth:<5} inflt: {channel.in_flight_count:<4} def: {channel.deferred_count:<4} "
        f"re-q: {channel.requeue_count:<5} timeout: {channel.timeout_count:<5} msgs: {channel.message_count:<8} "
        f"e2e%: {_latency(channel.e2e_processing_latency)}"
    ) + (f" dead: {channel.dead_count}" if channel.dead_count else "")


def _lines(node: NodeStatistics, now: float) -> Iterator[str]:
    yield f"nsqd v{node.version}"
    yield f"start_time {datetime.fromtimestamp(node.start_time).astimezone().isoformat().replace('+00:00', 'Z')}"
    yield f"uptime {format_duration(max(round(now - node.start_time, 3), 0))}"
    yield f"\nHealth: {node.health}"
    if node.memory:
        yield "\nMemory:"
        yield from (f"   {name:<25}\t{value}" for name, value in node.memory.items())
    yield "\nTopics:" if node.topics else "\nTopics: None"
    for index, topic in enumerate(node.topics or ()):
        yield ("\n" if index else "") + (
            f"{'*P' if topic.paused else '  '} [{topic.topic_name:<15}] depth: {topic.depth:<5} "
            f"be-depth: {topic.backend_depth:<5} msgs: {topic.message_count:<8} "
            f"e2e%: {_latency(topic.e2e_processing_latency)}"
        )
        for channel in topic.channels:
            yield _channel(channel)
            yield from (f"        {_client(client, now, False)}" for client in channel.clients or ())
    yield "\nProducers:" if node.producers else "\nProducers: None"
    yield from (f"   {_client(client, now, True)}" for client in node.producers or ())


def render(node: NodeStatistics, now: float) -> str:
    return "\n".join(_lines(node, now)) + "\n"
