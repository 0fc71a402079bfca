"""What the TCP and HTTP servers share: the broker, the integrations, and this node's identity."""

import gc
import math
import resource
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import attrs
import trio
from msgspec import UNSET

from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.move import Move
from trio_nsqd.integrations.auth import Authority
from trio_nsqd.integrations.lookupd import Lookupds
from trio_nsqd.integrations.web import Web
from trio_nsqd.logger import logger, set_level
from trio_nsqd.model.declared import parse_topics
from trio_nsqd.model.statistics import ClientStatistics, NodeStatistics
from trio_nsqd.net.certificates import server_context
from trio_nsqd.net.poller import Inlet
from trio_nsqd.net.stream import PromptStream
from trio_nsqd.options import Options, StartupError
from trio_nsqd.timeouts import Timeouts
from trio_nsqd.version import NSQ_VERSION

_QUIET = 60.0
_LONGEST_SLICE = 0.005


class Client(Protocol):
    @property
    def pub_counts(self) -> Mapping[str, int]: ...

    def statistics(self, topic: str = "") -> ClientStatistics: ...


class Node:
    def __init__(
        self, nursery: trio.Nursery, broker: Broker, web: Web, inlet: Inlet, timeouts: Timeouts, ports: dict[str, int]
    ) -> None:
        self.broker, self.inlet, self.timeouts = broker, inlet, timeouts
        self.clock, self.budget, self.fuse = broker.clock, broker.budget, broker.fuse
        self.save, self.unfinished, self.dead_letters = broker.save, broker.unfinished, broker.dead_letters
        self._nursery, self._web = nursery, web
        self.options = options = broker.options
        self.ports = ports  # by listener; one on a unix socket has none
        self.hostname = socket.gethostname()
        self.start_time = self.clock.read().wall_ms // 1000
        self.run_id = secrets.token_hex(16)  # by which two addresses can be told to be one node
        self.move = Move(broker)
        self.clients: dict[Client, None] = {}
        self.drain_requested = trio.Event()
        self._counting = trio.Lock()
        self._warned: dict[str, float] = {}
        self.tls = server_context(options)
        self.authority = Authority(options, web) if options.auth_http_addresses else None
        # Tools follow this address, and a host name would not lead them to a listener on loopback.
        local = options.http_address is None and not options.public
        self.broadcast_address = options.broadcast_address or ("127.0.0.1" if local else self.hostname)
        self.broadcast_http_port = options.broadcast_http_port or ports.get("http", 0)
        identity: dict[str, object] = {
            "version": NSQ_VERSION,
            "broadcast_address": self.broadcast_address,
            "tcp_port": options.broadcast_tcp_port or ports.get("tcp", 0),
            "http_port": self.broadcast_http_port or -1,  # nsqlookupd rejects 0, and consumers need only TCP
            "hostname": self.hostname,
            "topology_zone": options.topology_zone,
            "topology_region": options.topology_region,
        }
        self.lookupds = Lookupds(nursery, broker, web, timeouts, identity)
        self.lookupds.follow(options.lookupd_tcp_addresses)
        broker.join(self.lookupds)
        broker.declare(parse_topics(options.topics))

    @contextmanager
    def listing(self, client: Client) -> Iterator[None]:
        self.clients[client] = None
        try:
            yield
        finally:
            del self.clients[client]

    async def close(self, stream: PromptStream) -> None:
        self.inlet.forget(stream)
        await trio.aclose_forcefully(stream)

    def report_bug(self, peer: object) -> None:
        """Log the exception that is being handled, unless it is already stopping the daemon."""
        if not self.fuse.blown:
            logger.exception("client %s: dropped by a bug in trio-nsqd", peer)

    def warn_rarely(self, template: str, *values: object) -> None:
        """Log each template at most once a minute, for what clients may do with every message."""
        if (now := trio.current_time()) >= self._warned.get(template, -math.inf) + _QUIET:
            self._warned[template] = now
            logger.warning(template, *values)

    def set_log_level(self, level: object) -> None:
        self.options = attrs.evolve(self.options, log_level=level)  # type: ignore[arg-type]
        set_level(self.options.log_level)

    def set_lookupds(self, addresses: list[str] | tuple[str, ...]) -> None:
        self.options = attrs.evolve(self.options, lookupd_tcp_addresses=tuple(addresses))
        self.lookupds.follow(self.options.lookupd_tcp_addresses)

    def reload(self, new: Options) -> None:
        """Take certificates, log level, lookupd addresses and topics from `new`: all, or on StartupError none."""
        files = {"tls_cert": new.tls_cert, "tls_key": new.tls_key, "tls_root_ca_file": new.tls_root_ca_file}
        options = attrs.evolve(self.options, topics=new.topics, **files)  # type: ignore[arg-type]
        declared = parse_topics(new.topics)
        tls = server_context(options)
        if (tls is None) != (self.tls is None):
            raise StartupError("turning TLS on or off takes a restart")
        self._web.reload(options, self._nursery)
        self.options, self.tls = options, tls
        self.set_log_level(new.log_level)
        self.set_lookupds(new.lookupd_tcp_addresses)
        self.broker.declare(declared)
        current = attrs.asdict(self.options)
        if others := [name for name, value in attrs.asdict(new).items() if value != current[name]]:
            logger.warning("these changes take a restart: %s", ", ".join(others))

    def drain(self) -> None:
        if not self.drain_requested.is_set():  # a move also refuses publishes, but does not stop the daemon
            logger.info("draining: refusing publishes, and waiting for consumers to finish")
            self.broker.drain()
            self.drain_requested.set()

    @property
    def draining(self) -> bool:
        """Whether it refuses publishes, for a drain or a move."""
        return self.broker.draining

    @property
    def health(self) -> str:
        problem = self.broker.problem
        return f"NOK - {problem}" if problem else "OK"

    @property
    def topic_count(self) -> int:
        return len(self.broker.topics)

    def size(self, topic: str = "") -> int:
        """How many topics, channels and clients its statistics would list."""
        topics = filter(None, [self.broker.topics.get(topic)]) if topic else self.broker.topics.values()
        return len(self.clients) + sum(1 + len(each.channels) for each in topics)

    async def statistics(
        self, topic: str = "", channel: str = "", *, clients: bool = True, memory: bool = True
    ) -> NodeStatistics:
        """Each topic's figures are of one moment. Other work runs between topics, and callers take turns."""
        broker, topics = self.broker, []
        async with self._counting:
            pause_at = trio.current_time() + _LONGEST_SLICE
            for figures in broker.statistics(topic, channel, clients):
                topics.append(figures)
                if trio.current_time() > pause_at:
                    await trio.lowlevel.checkpoint()
                    pause_at = trio.current_time() + _LONGEST_SLICE
        known = not topic or topic in broker.topics
        producers = [client for client in self.clients if client.pub_counts] if clients and known else []
        return NodeStatistics(
            version=NSQ_VERSION,
            health=self.health,
            start_time=self.start_time,
            topics=topics if known else None,
            memory=_memory() if memory else UNSET,
            producers=[client.statistics(topic) for client in producers] or None,
            draining=broker.draining,
            connection_count=len(self.clients),
            dropped=broker.dropped,
            disk=broker.disk_statistics(),
            lookupds=self.lookupds.status(),
        )


def _memory() -> dict[str, int]:
    """nsqd's keys where Python measures the same thing, and the resident size."""
    memory = {
        "heap_objects": sys.getallocatedblocks(),
        "gc_total_runs": sum(generation["collections"] for generation in gc.get_stats()),
    }
    with suppress(OSError):
        memory["resident_bytes"] = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return memory
