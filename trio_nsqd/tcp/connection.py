"""One connection's life: a nursery with its reader, its pump and its timers."""

import math
from collections.abc import Awaitable, Callable

import trio

from trio_nsqd.clock import let_input_in
from trio_nsqd.logger import logger
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.stream import PromptStream
from trio_nsqd.net.wire import Wire
from trio_nsqd.node import Node
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.tcp.negotiation import DEFAULT_HEARTBEAT
from trio_nsqd.tcp.pump import Pump
from trio_nsqd.tcp.session import Session
from trio_nsqd.wakeup import Wakeup

_FAREWELL_TIMEOUT = 5.0


async def serve_tcp(node: Node, stream: PromptStream, peer: Peer) -> None:
    """Serve one client, and close `stream`. Whatever goes wrong outside the broker ends this connection alone."""
    logger.debug("client %s connected", peer)
    try:
        await Connection(node, stream, peer).run()
    except* (trio.BrokenResourceError, trio.ClosedResourceError) as group:
        logger.debug("client %s: %s", peer, group.exceptions[0])
    except* Exception:
        node.report_bug(peer)
    finally:
        await node.close(stream)


class Connection:
    def __init__(self, node: Node, stream: PromptStream, peer: Peer) -> None:
        self._node, self._peer, self._inlet, self._fuse = node, peer, node.inlet, node.fuse
        self._wire = Wire(stream)
        self._pump = Pump(self._wire)
        self._session = Session(node, peer, self._wire, self._pump, self)
        self._reading = trio.CancelScope()
        self._last_heartbeat = trio.current_time()
        self._parting = False  # no heartbeat may follow the last word
        self._retime = Wakeup()

    async def run(self) -> None:
        try:
            with self._node.listing(self._session):
                async with trio.open_nursery() as self._nursery:
                    self._nursery.start_soon(self._read)
                    self._nursery.start_soon(self._send)
                    await self._keep_time()
        finally:
            # No await here: cancellation at any point above must still return the consumer's messages.
            self._session.abandon()
            self._session.leave(readable=True, interrupted=trio.current_effective_deadline() == -math.inf)
            self._wire.release()

    def drop(self) -> None:
        self._nursery.cancel_scope.cancel()

    def stop_reading(self) -> None:
        self._reading.cancel()

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(task)

    def terms_changed(self) -> None:
        self._last_heartbeat = trio.current_time()
        self._retime.ring()

    async def _send(self) -> None:
        with self._fuse:
            await self._pump.run()

    async def _read(self) -> None:
        session, raised = self._session, None
        with self._reading, self._fuse:
            try:
                while wait := await self._wire.serve(self._inlet, session.receive):
                    await session.wait_for(wait)
            except ClientError as error:
                raised = error
        session.leave(readable=not raised)  # what follows a bad command means nothing
        await session.answered()  # earlier publishes get their replies first
        await self._part(session.failure or raised)

    async def _part(self, error: ClientError | None) -> None:
        with trio.move_on_after(_FAREWELL_TIMEOUT):
            self._parting = True
            if error:
                logger.warning("client %s: %s", self._peer, error)
                self._pump.reply(frames.error(error))
            await self._pump.flush()
            if error:
                await self._wire.linger()
        self.drop()

    def _deadline(self) -> tuple[float, str]:
        """When the client will be dropped unless it does something, and what it will have failed to do."""
        session = self._session
        interval = session.terms.heartbeat
        # With heartbeats off a client may be silent, but not in the middle of a command.
        heard = session.heard if interval or session.mid_command else math.inf
        since, fault = min((heard, "sent no command"), (self._pump.sending_since, "read nothing"))
        patience = 2 * (interval or DEFAULT_HEARTBEAT)
        return since + patience, f"{fault} for {patience:g} s"

    async def _keep_time(self) -> None:
        """Send heartbeats, and drop a client that has stopped sending commands or reading."""
        session = self._session
        while True:
            now, interval = trio.current_time(), session.terms.heartbeat
            period = interval or 2 * DEFAULT_HEARTBEAT
            if now >= self._last_heartbeat + period:
                self._last_heartbeat = now
                if interval and session.greeted and not (session.handshaking or self._parting):
                    self._pump.reply(frames.HEARTBEAT)
            if now >= (deadline := self._deadline()[0]):
                await let_input_in(deadline)
                deadline, fault = self._deadline()
                if now >= deadline:
                    logger.info("client %s: dropped, having %s", self._peer, fault)
                    return self.drop()
            with trio.move_on_at(min(deadline, self._last_heartbeat + period)):
                await self._retime.wait()
