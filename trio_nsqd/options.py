"""Every option, declared once. A field yields its flag, config key, environment variable and help."""

import hashlib
import socket
import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

import attrs

from trio_nsqd import values


class StartupError(Exception):
    """The daemon cannot start. The message says why, for the operator."""


class OptionError(ValueError):
    """An option has a value it cannot take."""

    def __init__(self, name: str, value: object, reason: object) -> None:
        super().__init__(f"invalid value {value!r} for {name}: {reason}")
        self.name, self.value, self.reason = name, value, reason


@attrs.frozen
class Kind:
    """How an option's value is read, and what `--help` calls it."""

    metavar: str
    parse: Callable[[object], object]
    bare: bool = False  # the flag alone means true
    repeats: bool = False
    ceiling: int = 0  # nsqd takes larger values, so the command lowers them to this rather than fail to start


@attrs.frozen
class Flag:
    kind: Kind
    help: str
    name: str = ""  # the flag and the config key, where nsqd does not derive them from one name
    key: str = ""


def _choice(*choices: str) -> Kind:
    return Kind("|".join(filter(None, choices)), values.choice(*choices))


def _list(metavar: str, parse: Callable[[object], object]) -> Kind:
    return Kind(metavar, values.many(parse), repeats=True)


def _size_up_to(ceiling: int) -> Kind:
    return Kind("BYTES", values.size(1, ceiling), ceiling=ceiling)


def _tls_required(value: object) -> str:
    spelling = str(value).lower()
    return spelling if spelling == "tcp-https" else str(values.boolean(value)).lower()


def _tls_version(value: object) -> str:
    return values.choice("tls1.0", "tls1.1", "tls1.2", "tls1.3")(value or "tls1.2")


def _log_level(value: object) -> str:
    return values.choice(*LOG_LEVELS)(str(value).lower().replace("warning", "warn"))


LOG_LEVELS = ("debug", "info", "warn", "error", "fatal")

TEXT = Kind("TEXT", values.text)
PATH = Kind("PATH", values.path)
SWITCH = Kind("true|false", values.boolean, bare=True)
COUNT = Kind("N", values.integer())
PORT = Kind("PORT", values.integer(0, 65535))
SIZE = Kind("BYTES", values.size())
MESSAGE_SIZE = _size_up_to(1 << 28)
DURATION = Kind("DURATION", values.duration)
PERIOD = Kind("DURATION", values.positive_duration)
LISTENER = Kind("ADDRESS", values.listen_address)

_NO_EFFECT = "No effect here:"
_ECHOED = "Checked and echoed to clients, but no message is held for over 5 ms."


def _node_id() -> int:
    digest = hashlib.md5(socket.gethostname().encode(), usedforsecurity=False).digest()
    return zlib.crc32(digest) % 1024


def _converter(name: str, flag: Flag, optional: bool) -> Callable[[object], object]:
    def convert(value: object) -> object:
        try:
            return None if optional and value is None else flag.kind.parse(value)
        except ValueError as error:
            raise OptionError(name, value, error) from None

    return convert


def _from_flags(_: type, fields: "list[attrs.Attribute[Any]]") -> "list[attrs.Attribute[Any]]":
    """Give each field the converter and the names that its `Flag` annotation implies."""
    result = []
    for field in fields:
        if not isinstance(flag := get_args(field.type)[1], Flag):
            result.append(field)
            continue
        flag = attrs.evolve(flag, name=flag.name or field.name.replace("_", "-"), key=flag.key or field.name)
        converter = _converter(field.name, flag, optional=field.default is None)
        result.append(field.evolve(converter=converter, metadata={"flag": flag}))
    return result


# fmt: off
@attrs.frozen(kw_only=True, field_transformer=_from_flags)
class Options:
    """The daemon's settings. Durations are seconds; any value may also be spelled as on the command line."""

    # Listeners
    tcp_address: Annotated[str | None, Flag(LISTENER,
        "HOST:PORT or socket path for TCP clients. By default port 4150 on loopback, or on every "
        "interface once --lookupd-tcp-address or --broadcast-address is given.")] = None
    http_address: Annotated[str | None, Flag(LISTENER,
        "The same for HTTP, with port 4151. Empty turns it off.")] = None
    https_address: Annotated[str | None, Flag(LISTENER,
        "The same for HTTPS, with port 4152. It opens only with --tls-cert.")] = None

    # Storage
    data_path: Annotated[str, Flag(PATH,
        "Folder for messages and state, made if missing. By default the working folder.")] = ""
    ack: Annotated[str, Flag(_choice("sync", "write"),
        "When a publish gets its OK. sync: once on disk. write: once with the kernel, which survives "
        "a crash of the daemon but not a power cut.")] = "sync"
    sync_every: Annotated[int, Flag(COUNT,
        "With --ack=write, start a sync after this many messages, to all topics together.")] = 2500
    sync_timeout: Annotated[float, Flag(DURATION,
        "With --ack=write, start a sync at most this long after a write.")] = 2.0
    max_bytes_per_file: Annotated[int, Flag(_size_up_to(1 << 38),
        "Size by which a topic's log moves on to a new file. A short backlog has shorter files.")] = 100 << 20
    min_free_disk: Annotated[int, Flag(SIZE,
        "Refuse publishes that would leave less disk free than this.")] = 32 << 20
    mem_queue_size: Annotated[int, Flag(COUNT,
        "Most messages waiting in an ephemeral topic or channel. Others are always on disk.")] = 10000

    # Messages
    msg_timeout: Annotated[float, Flag(PERIOD,
        "How long a consumer may hold a message before it is requeued.")] = 60.0
    max_msg_timeout: Annotated[float, Flag(PERIOD,
        "Longest a client may make that, through IDENTIFY or TOUCH.")] = 900.0
    max_req_timeout: Annotated[float, Flag(DURATION, "Longest delay of a REQ.")] = 3600.0
    max_defer_timeout: Annotated[float | None, Flag(DURATION,
        "Longest delay of a publish. By default --max-req-timeout.")] = None
    max_msg_size: Annotated[int, Flag(MESSAGE_SIZE, "Largest message.")] = 1 << 20
    max_body_size: Annotated[int, Flag(MESSAGE_SIZE, "Largest command body, such as an MPUB's.")] = 5 << 20

    # Defaults for /topic/config and /channel/config
    max_attempts: Annotated[int, Flag(Kind("N", values.integer(0, 32767)),
        "Deliveries after which a failed message becomes a dead letter. 0 is never.")] = 0
    ttl: Annotated[float, Flag(DURATION,
        "Drop a message that has waited this long in a channel. 0 is never.")] = 0.0
    max_bytes: Annotated[int, Flag(SIZE, "Cap on a topic's unfinished messages. 0 is none.")] = 0
    overflow: Annotated[str, Flag(_choice("reject", "drop-oldest"),
        "What a topic does at --max-bytes.")] = "reject"
    retain: Annotated[float, Flag(DURATION, "Keep finished messages this long, for replay.")] = 0.0
    key_window: Annotated[float, Flag(DURATION,
        "Remember a publish's key for this long after its message is due.")] = 600.0
    max_keys: Annotated[int, Flag(COUNT,
        "Most keys that a topic remembers. Past that, it refuses keyed publishes.")] = 5_000_000

    # Clients
    max_rdy_count: Annotated[int, Flag(COUNT, "Largest RDY count.")] = 2500
    max_heartbeat_interval: Annotated[float, Flag(DURATION,
        "Longest heartbeat interval a client may ask for.")] = 60.0
    max_channel_consumers: Annotated[int, Flag(COUNT, "Most consumers on a channel. 0 is no limit.")] = 0
    snappy: Annotated[bool, Flag(SWITCH, "Offer snappy compression.")] = True
    deflate: Annotated[bool, Flag(SWITCH, "Offer deflate compression.")] = True
    max_deflate_level: Annotated[int, Flag(Kind("N", values.integer(1, 9)),
        "Highest deflate level a client may ask for.")] = 6
    output_buffer_timeout: Annotated[float, Flag(DURATION, _ECHOED)] = 0.25
    min_output_buffer_timeout: Annotated[float, Flag(DURATION, _ECHOED)] = 0.025
    max_output_buffer_timeout: Annotated[float, Flag(DURATION, _ECHOED)] = 30.0
    max_output_buffer_size: Annotated[int, Flag(SIZE, _ECHOED)] = 64 << 10

    # TLS
    tls_cert: Annotated[str, Flag(PATH, "Certificate chain, in PEM.")] = ""
    tls_key: Annotated[str, Flag(PATH, "Its private key, in PEM.")] = ""
    tls_root_ca_file: Annotated[str, Flag(PATH,
        "Authorities trusted for client certificates and HTTPS auth servers.")] = ""
    tls_client_auth_policy: Annotated[str, Flag(_choice("", "require", "require-verify"),
        "Demand a client certificate. Both values verify it, and imply --tls-required.")] = ""
    tls_required: Annotated[str, Flag(Kind("true|false|tcp-https", _tls_required, bare=True),
        "Refuse clients without TLS. tcp-https leaves plain HTTP open.")] = "false"
    tls_min_version: Annotated[str, Flag(Kind("tls1.0|tls1.1|tls1.2|tls1.3", _tls_version),
        "Oldest TLS version to accept.")] = "tls1.2"

    # Auth
    auth_http_addresses: Annotated[tuple[str, ...], Flag(Kind("ADDRESS", values.many(values.text), repeats=True),
        "HOST:PORT or URL of an auth server.", name="auth-http-address")] = ()
    auth_http_request_method: Annotated[str, Flag(_choice("get", "post"), "How to ask it.")] = "get"
    http_trusted_cidr: Annotated[tuple[str, ...], Flag(_list("CIDR", values.network),
        "With auth on, a network that may administer this node and read messages over HTTP.")] = ()
    http_allowed_host: Annotated[tuple[str, ...], Flag(_list("NAME", values.text),
        "A further DNS name by which browsers may reach this node.")] = ()
    http_allowed_origin: Annotated[tuple[str, ...], Flag(_list("ORIGIN", values.origin),
        "A site, such as https://app.example.com, whose pages may use this node's HTTP API.")] = ()
    http_client_connect_timeout: Annotated[float, Flag(PERIOD,
        "Time allowed to connect to an auth server or nsqlookupd over HTTP.")] = 2.0
    http_client_request_timeout: Annotated[float, Flag(PERIOD, "Time allowed for the whole request.")] = 5.0

    # Cluster
    node_id: Annotated[int, Flag(Kind("N", values.integer(0, 1023)),
        "This node's part of each message ID, below 1024. By default a hash of the host name.",
        key="id")] = attrs.Factory(_node_id)
    lookupd_tcp_addresses: Annotated[tuple[str, ...], Flag(_list("HOST:PORT", values.remote_address),
        "An nsqlookupd to register with.", name="lookupd-tcp-address", key="nsqlookupd_tcp_addresses")] = ()
    broadcast_address: Annotated[str, Flag(TEXT,
        "The address at which others find this node. By default the host name.")] = ""
    broadcast_tcp_port: Annotated[int, Flag(PORT, "The TCP port to register. 0 is the real one.")] = 0
    broadcast_http_port: Annotated[int, Flag(PORT, "The HTTP port to register. 0 is the real one.")] = 0
    topology_region: Annotated[str, Flag(TEXT, "This node's region.")] = ""
    topology_zone: Annotated[str, Flag(TEXT, "This node's zone.")] = ""
    enable_experiment: Annotated[tuple[str, ...], Flag(_list("NAME", values.choice("topology-aware-consumption")),
        "topology-aware-consumption: prefer consumers in this zone, then in this region.")] = ()

    # Operation
    sigterm: Annotated[str, Flag(_choice("stop", "drain"),
        "On SIGTERM, stop at once, or refuse publishes and stop when consumers have finished.")] = "stop"
    log_level: Annotated[str, Flag(Kind("|".join(LOG_LEVELS), _log_level), "Least level to log.")] = "info"
    log_format: Annotated[str, Flag(_choice("text", "json"), "Form of log lines.")] = "text"
    log_prefix: Annotated[str, Flag(TEXT, "Start of each text log line.")] = "[nsqd] "
    e2e_processing_latency_percentiles: Annotated[tuple[float, ...], Flag(_list("FRACTION", values.fraction),
        "A percentile of the time from publish to FIN to track, such as 0.99.",
        name="e2e-processing-latency-percentile")] = ()
    e2e_processing_latency_window_time: Annotated[float, Flag(PERIOD,
        "How far back those percentiles look.")] = 600.0
    statsd_address: Annotated[str, Flag(Kind("HOST:PORT", lambda value: value and values.remote_address(value)),
        "A statsd server to push statistics to, over UDP.")] = ""
    statsd_interval: Annotated[float, Flag(PERIOD, "Time between pushes.")] = 60.0
    statsd_prefix: Annotated[str, Flag(TEXT, "Start of each key; %s is this node.")] = "nsq.%s"
    statsd_mem_stats: Annotated[bool, Flag(SWITCH, "Push memory statistics too.")] = True
    statsd_udp_packet_size: Annotated[int, Flag(Kind("BYTES", values.size(1)), "Largest packet.")] = 508
    statsd_exclude_ephemeral: Annotated[bool, Flag(SWITCH, "Leave out ephemeral topics and channels.")] = False

    # Accepted so that nsqd's command lines work
    queue_scan_worker_pool_max: Annotated[int, Flag(COUNT, f"{_NO_EFFECT} timers are exact, not scanned.")] = 4
    queue_scan_selection_count: Annotated[int, Flag(COUNT, f"{_NO_EFFECT} timers are exact, not scanned.")] = 20
    verbose: Annotated[bool, Flag(SWITCH, f"{_NO_EFFECT} use --log-level.")] = False
    worker_id: Annotated[bool, Flag(SWITCH, f"{_NO_EFFECT} use --node-id.")] = False
    # fmt: on

    # The config file's [topics.NAME] tables, which have no flag
    topics: Mapping[str, Any] = attrs.field(factory=dict, hash=False)

    @property
    def public(self) -> bool:
        """Whether other hosts are meant to reach this node, so that listeners default to every interface."""
        if self.broadcast_address:
            return not values.is_loopback(self.broadcast_address)
        return bool(self.lookupd_tcp_addresses)

    def listen_address(self, listener: str) -> str:
        """Where "tcp", "http" or "https" listens; empty if nowhere."""
        given: str | None = getattr(self, f"{listener}_address")
        port = {"tcp": 4150, "http": 4151, "https": 4152}[listener]
        return f"{'0.0.0.0' if self.public else '127.0.0.1'}:{port}" if given is None else given

    @property
    def longest_defer(self) -> float:
        return self.max_req_timeout if self.max_defer_timeout is None else self.max_defer_timeout

    @property
    def max_load_size(self) -> int:
        """The largest body for /load: a few MB of lines, and one of a message whose every byte JSON must escape."""
        return (4 << 20) + 6 * self.max_msg_size

    @property
    def tcp_needs_tls(self) -> bool:
        return self.tls_required != "false" or bool(self.tls_client_auth_policy)

    @property
    def http_needs_tls(self) -> bool:
        return self.tcp_needs_tls and self.tls_required != "tcp-https"


FLAGS: dict[str, Flag] = {field.name: field.metadata["flag"] for field in attrs.fields(Options) if field.metadata}
