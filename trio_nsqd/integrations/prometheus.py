"""The snapshot in Prometheus's text format.

It is written directly, which is quicker than prometheus-client. Our labels are topic and channel names, whose
alphabet needs no escaping.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from trio_nsqd.log import syncs
from trio_nsqd.model.statistics import ChannelStatistics, NodeStatistics, TopicStatistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each /stats key is a metric of that name. Counters get `_total` after it.
_EITHER = {
    "depth": "Messages ready to be passed on.",
    "backend_depth": "Those of them on disk.",
    "paused": "1 while paused.",
    "oldest_age_seconds": "How long the oldest waiting message has waited.",
    "message_count_total": "Messages received since the daemon started.",
}
_TOPIC = _EITHER | {
    "message_bytes_total": "Bytes of those messages.",
    "rejected_count_total": "Messages refused: at max_bytes or max_keys, on a full disk, or while draining.",
    "disk_bytes": "Size of the topic's segments, and of its messages in the journal.",
    "max_bytes": "The cap on unfinished messages; 0 is none.",
    "retain_seconds": "How long finished messages are kept.",
    "key_count": "Keys remembered.",
    "repeat_count_total": "Publishes that stored nothing, because their key was remembered.",
    "key_window_seconds": "How long a key is remembered after its message is due.",
    "max_keys": "The cap on remembered keys.",
}
_CHANNEL = _EITHER | {
    "in_flight_count": "Messages with a consumer.",
    "deferred_count": "Messages waiting out a delay.",
    "dead_count": "Dead letters.",
    "client_count": "Consumers.",
    "finish_count_total": "Messages finished.",
    "requeue_count_total": "Messages requeued by consumers.",
    "timeout_count_total": "Messages that timed out.",
    "replayed_count_total": "Messages brought back by a seek.",
    "zone_local_msg_count_total": "Deliveries within this zone.",
    "region_local_msg_count_total": "Deliveries to other zones of this region.",
    "global_msg_count_total": "Other deliveries.",
    "max_attempts": "Deliveries after which a failed message is dead; 0 is never.",
    "ttl_seconds": "How long a message may wait; 0 is for ever.",
}

Samples = Iterable[tuple[str, float]]  # labels and value


def _family(name: str, help: str, samples: Samples, kind: str = "") -> str:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    lines = [f"nsqd_{name}{labels} {value + 0}\n" for labels, value in samples]  # + 0 makes a bool a number
    return f"# HELP nsqd_{name} {help}\n# TYPE nsqd_{name} {kind}\n{''.join(lines)}"


def _queues(
    kind: str, metrics: dict[str, str], queues: Sequence[tuple[str, TopicStatistics | ChannelStatistics]]
) -> Iterator[str]:
    for name, help in metrics.items():
        key = name.removesuffix("_total")
        yield _family(f"{kind}_{name}", help, [(f"{{{labels}}}", getattr(q, key) or 0) for labels, q in queues])
    drops = ((f'{{{labels},cause="{cause}"}}', n) for labels, q in queues for cause, n in q.dropped.items())
    yield _family(f"{kind}_dropped_total", "Messages dropped, by cause.", drops)
    percentiles = (
        (f'{{{labels},quantile="{percentile.quantile}"}}', percentile.value / 1e9)
        for labels, queue in queues
        for percentile in queue.e2e_processing_latency.percentiles or ()
    )
    yield _family(f"{kind}_e2e_processing_latency_seconds", "Time from publish to FIN.", percentiles, "summary")


def _node(node: NodeStatistics) -> Iterator[str]:
    disk = node.disk
    yield _family("info", "The version, as a label.", [(f'{{version="{node.version}"}}', 1)])
    for name, help, value in [
        ("healthy", "1 while /ping says OK.", node.health == "OK"),
        ("draining", "1 while draining.", node.draining),
        ("start_time_seconds", "When the daemon started.", node.start_time),
        ("connections", "Open TCP protocol connections.", node.connection_count),
        ("disk_free_bytes", "Space left on the data folder's disk.", disk.free_bytes),
        ("disk_used_bytes", "Size of the journal and all segments.", disk.used_bytes),
    ]:
        yield _family(name, help, [("", value)])
    for name, value in (node.memory or {}).items():
        yield _family(f"memory_{name}", "As in /stats.", [("", value)])
    drops = ((f'{{cause="{cause}"}}', count) for cause, count in node.dropped.items())
    yield _family("dropped_total", "Messages dropped in any topic or channel, by cause.", drops)
    links = ((f"{{address={json.dumps(name, ensure_ascii=False)}}}", up) for name, up in node.lookupds.items())
    yield _family("lookupd_connected", "1 while connected to that nsqlookupd.", links)
    bounds = (f'_bucket{{le="{bound}"}}'.replace("inf", "+Inf") for bound in syncs.BUCKETS)
    buckets = zip(bounds, accumulate(disk.sync_counts), strict=True)
    totals = [("_sum", disk.sync_seconds), ("_count", sum(disk.sync_counts))]
    yield _family("sync_seconds", "Time taken by each sync of the journal.", [*buckets, *totals], "histogram")


def render(node: NodeStatistics) -> bytes:
    topics = [(f'topic="{topic.topic_name}"', topic) for topic in node.topics or ()]
    channels = [(f'{labels},channel="{c.channel_name}"', c) for labels, topic in topics for c in topic.channels]
    families = [*_node(node), *_queues("topic", _TOPIC, topics), *_queues("channel", _CHANNEL, channels)]
    return "".join(families).encode()
