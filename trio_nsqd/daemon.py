"""The root nursery: start, supervise, stop."""

import itertools
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

import trio

from trio_nsqd import values
from trio_nsqd.broker.broker import open_broker
from trio_nsqd.broker.fuse import Fuse
from trio_nsqd.disk.disk import Disk
from trio_nsqd.disk.folder import open_folder, pool_size
from trio_nsqd.http.server import serve_http
from trio_nsqd.integrations.statsd import push_statsd
from trio_nsqd.integrations.web import MOST_CONNECTIONS, Web
from trio_nsqd.log.store import Store, open_store
from trio_nsqd.logger import logger, set_level
from trio_nsqd.model.declared import parse_topics
from trio_nsqd.net.certificates import check_tls_files
from trio_nsqd.net.listeners import Acceptor, Handler, address_of, listen
from trio_nsqd.net.poller import Epoll, Inlet, Poller, Selector
from trio_nsqd.node import Node
from trio_nsqd.offline.nsqd_import import import_nsqd
from trio_nsqd.options import Options, StartupError
from trio_nsqd.tcp.connection import serve_tcp
from trio_nsqd.timeouts import Timeouts
from trio_nsqd.version import VERSION

__all__ = ["Daemon", "Options", "StartupError", "open_daemon", "open_node"]

_OTHER_DESCRIPTORS = 16 + MOST_CONNECTIONS  # standard streams, Trio, SQLite, listeners, nsqlookupd
_DRAIN_POLL, _DRAIN_POLLS_PER_LINE = 0.25, 60

Listeners = Mapping[str, Sequence[socket.socket]]


class Daemon:
    """A running daemon. Each address is `host:port` or a socket's path, and empty if that listener is off."""

    def __init__(self, node: Node, listeners: Listeners) -> None:
        self._node = node
        addresses = {name: address_of(sockets[0]) for name, sockets in listeners.items()}
        self.tcp_address: str = addresses.get("tcp", "")
        self.http_address: str = addresses.get("http", "")
        self.https_address: str = addresses.get("https", "")

    def reload(self, options: Options) -> None:
        """Take new certificates, log level, lookupd addresses and topics. On StartupError, nothing has changed."""
        self._node.reload(options)

    def drain(self) -> None:
        """Refuse publishes from now on."""
        self._node.drain()

    @property
    def draining(self) -> bool:
        return self._node.drain_requested.is_set()

    async def wait_drained(self, report: Callable[[int], None] = lambda unfinished: None) -> None:
        """Return once a drain has been asked for, by any means, and nothing is unfinished."""
        await self._node.drain_requested.wait()
        for turn in itertools.count():
            await trio.sleep(_DRAIN_POLL)  # also time for the reply to whoever asked
            if not (left := self._node.unfinished()):
                return self._warn_of_dead_letters()
            report(left.total())
            if turn % _DRAIN_POLLS_PER_LINE == 0:
                largest = ", ".join(f"{count} in {label}" for label, count in left.most_common(5))
                logger.info("draining: waiting for %d messages: %s", left.total(), largest)

    def _warn_of_dead_letters(self) -> None:
        for name, count in self._node.dead_letters().most_common():
            logger.warning("drained, but %d dead letters of channel %s stay in the data folder", count, name)


@contextmanager
def ungrouped() -> Iterator[None]:
    """Our nurseries are no business of the caller's: let a lone exception out as itself."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
    else:
        return
    raise error


async def _run_inlet(inlet: Inlet, fuse: Fuse) -> None:
    try:
        await inlet.run()
    except Exception as error:  # it takes the broker's turns
        fuse.blow(error)


@asynccontextmanager
async def _serving(
    store: Store, options: Options, ports: dict[str, int], wall_ns: Callable[[], int], selector: Selector | None
) -> AsyncIterator[tuple[Node, trio.Nursery]]:
    """On the way out, connections end first, and then the broker stores what they did."""
    timeouts = Timeouts()
    web = Web(options, timeouts)
    try:
        async with open_broker(store, options, wall_ns) as broker, trio.open_nursery() as nursery:
            inlet = Poller(broker.turn, broker.budget, selector) if selector else Inlet(broker.turn, broker.budget)
            nursery.start_soon(_run_inlet, inlet, broker.fuse)
            nursery.start_soon(timeouts.run)
            yield Node(nursery, broker, web, inlet, timeouts, ports), nursery
            nursery.cancel_scope.cancel()
    finally:
        with trio.move_on_after(1, shield=True):
            await web.aclose()


@asynccontextmanager
async def open_node(
    options: Options, disk: Disk, wall_ns: Callable[[], int], selector: Selector | None
) -> AsyncIterator[tuple[Node, trio.Nursery]]:
    """A daemon without listeners, on any disk, clock and streams, and the nursery for its connections."""
    with ungrouped():
        async with open_store(disk, options) as store, _serving(store, options, {}, wall_ns, selector) as serving:
            yield serving


async def _push_statsd(node: Node, options: Options) -> None:
    address = values.join_address(options.broadcast_address or node.hostname, node.broadcast_http_port)
    with node.fuse:
        await push_statsd(options, address, partial(node.statistics, clients=False, memory=options.statsd_mem_stats))


def _bind(options: Options, passed: Listeners, stack: AsyncExitStack) -> Listeners:
    if "https" in passed and not options.tls_cert:
        raise StartupError("a socket named https was passed, but there is no --tls-cert")
    listeners = dict(passed)
    for name in ("tcp", "http", "https") if options.tls_cert else ("tcp", "http"):
        if name not in listeners and (address := options.listen_address(name)):
            listeners[name] = stack.enter_context(listen(f"--{name}-address", address))
    return listeners


def _explain_listeners(options: Options, listeners: Listeners, passed: Listeners) -> None:
    for name, sockets in listeners.items():
        logger.info("%s: listening on %s", name.upper(), ", ".join(map(address_of, sockets)))
    defaulted = [name for name in listeners if name not in passed and getattr(options, f"{name}_address") is None]
    flags = " and ".join(f"--{name}-address" for name in defaulted)
    if flags and options.public:
        cause = "--broadcast-address" if options.broadcast_address else "--lookupd-tcp-address"
        logger.info("listening on every interface, because %s is set; to narrow that, set %s", cause, flags)
    elif flags:
        logger.info("listening on loopback only; to let other hosts in, set --broadcast-address, or %s", flags)


@asynccontextmanager
async def open_daemon(
    options: Options,
    *,
    sockets: Listeners | None = None,
    progress: Callable[[str], None] = lambda status: None,
) -> AsyncIterator[Daemon]:
    """Recover the data folder and serve until the block is left, however it is left, then stop cleanly.

    `sockets` are listening sockets to use in place of addresses, under "tcp", "http" and "https".
    `progress` hears how a long start is going. Raises StartupError.
    """
    logger.info("trio-nsqd %s, node %d, --ack=%s", VERSION, options.node_id, options.ack)
    if options.log_level != "info":  # else the logger's level is the program's business
        set_level(options.log_level)
    if options.http_trusted_cidr and not options.auth_http_addresses:
        logger.warning("without --auth-http-address, callers outside --http-trusted-cidr may also administer this node")
    check_tls_files(options)  # a start that is going to fail must not import nsqd's data first
    parse_topics(options.topics)
    with ungrouped():
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(open_folder(options.data_path))
            # Bound before recovery: a taken port fails at once, and early clients queue rather than bounce.
            listeners = _bind(options, sockets or {}, stack)
            progress("Recovering")
            store = await stack.enter_async_context(open_store(folder, options))
            await import_nsqd(store, folder.path.parent, progress)
            ports = {name: s[0].getsockname()[1] for name, s in listeners.items() if s[0].family != socket.AF_UNIX}
            selector = stack.enter_context(closing(Epoll())) if sys.platform == "linux" else None
            node, nursery = await stack.enter_async_context(_serving(store, options, ports, time.time_ns, selector))
            logger.info("data: %s, with %d topics", folder.path, node.topic_count)

            handlers: dict[str, Handler] = {
                "tcp": partial(serve_tcp, node),
                "http": partial(serve_http, node),
                "https": partial(serve_http, node, secure=True),
            }
            acceptor = Acceptor(nursery, pool_size() + _OTHER_DESCRIPTORS)
            for name, group in listeners.items():
                for listener in group:
                    nursery.start_soon(acceptor.serve, listener, handlers[name])
            if options.statsd_address:
                nursery.start_soon(_push_statsd, node, options)
            _explain_listeners(options, listeners, sockets or {})
            yield Daemon(node, listeners)
