"""The snapshot behind /stats, /metrics, statsd and the dashboard. Field names are nsqd's JSON keys."""

import attrs
from msgspec import UNSET, UnsetType

DROP_CAUSES = (
    "cancelled",
    "damaged",
    "dead_emptied",
    "discarded",
    "emptied",
    "ephemeral_overflow",
    "max_bytes",
    "moved",
    "sampled",
    "seek",
    "torn",
    "ttl",
)


@attrs.frozen
class Percentile:
    quantile: float
    value: int  # ns


@attrs.frozen
class Latency:
    count: int = 0
    percentiles: list[Percentile] | None = None


@attrs.frozen
class PubCount:
    topic: str
    count: int


@attrs.frozen(kw_only=True)
class ClientStatistics:
    client_id: str
    hostname: str
    version: str = "V2"
    remote_address: str
    state: int
    ready_count: int = 0
    in_flight_count: int = 0
    message_count: int = 0
    zone_local_msg_count: int | UnsetType = UNSET
    region_local_msg_count: int | UnsetType = UNSET
    global_msg_count: int | UnsetType = UNSET
    finish_count: int = 0
    requeue_count: int = 0
    connect_ts: int
    sample_rate: int
    deflate: bool
    snappy: bool
    user_agent: str
    authed: bool | UnsetType = UNSET
    auth_identity: str | UnsetType = UNSET
    auth_identity_url: str | UnsetType = UNSET
    topology_zone: str
    topology_region: str
    pub_counts: list[PubCount] | UnsetType = UNSET
    tls: bool
    tls_cipher_suite: str
    tls_version: str
    tls_negotiated_protocol: str = ""
    tls_negotiated_protocol_is_mutual: bool = False


@attrs.frozen(kw_only=True)
class ChannelStatistics:
    channel_name: str
    depth: int
    backend_depth: int
    in_flight_count: int
    deferred_count: int
    message_count: int
    zone_local_msg_count: int | UnsetType
    region_local_msg_count: int | UnsetType
    global_msg_count: int | UnsetType
    requeue_count: int
    timeout_count: int
    client_count: int
    clients: list[ClientStatistics] | None
    paused: bool
    e2e_processing_latency: Latency
    # The rest are ours.
    finish_count: int
    dead_count: int
    replayed_count: int
    dropped: dict[str, int]
    oldest_age_seconds: float
    max_attempts: int
    ttl_seconds: float


@attrs.frozen(kw_only=True)
class TopicStatistics:
    topic_name: str
    channels: list[ChannelStatistics]
    depth: int
    backend_depth: int
    message_count: int
    message_bytes: int
    paused: bool
    e2e_processing_latency: Latency
    # The rest are ours.
    disk_bytes: int
    rejected_count: int
    dropped: dict[str, int]
    oldest_age_seconds: float
    max_bytes: int
    overflow: str
    retain_seconds: float
    key_count: int
    repeat_count: int
    key_window_seconds: float
    max_keys: int


@attrs.frozen(kw_only=True)
class DiskStatistics:
    free_bytes: int
    used_bytes: int
    sync_seconds: float
    sync_counts: list[int]  # one for each of log.syncs.BUCKETS


@attrs.frozen(kw_only=True)
class NodeStatistics:
    version: str
    health: str
    start_time: int
    topics: list[TopicStatistics] | None
    memory: dict[str, int] | UnsetType
    producers: list[ClientStatistics] | None
    # The rest are ours.
    draining: bool
    connection_count: int
    dropped: dict[str, int]
    disk: DiskStatistics
    lookupds: dict[str, bool]  # whether each is connected
