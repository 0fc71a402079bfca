"""One connection's life: a nursery with its reader, its pump and its timers."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from trio_nsqd.broker.clock import grace
from trio_nsqd.logs import logger
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.wire import Wire
from trio_nsqd.node import Node
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.bodies import Limits
from trio_nsqd.protocol.commands import Answer, Command, Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.parser import Parser
from trio_nsqd.tcp.acks import Acks
from trio_nsqd.tcp.negotiation import DEFAULT_HEARTBEAT
from trio_nsqd.tcp.pump import Pump
from trio_nsqd.tcp.session import Session
from trio_nsqd.wakeup import Wakeup

_UNACKED_PER_CONNECTION = 4 << 20
_STAGED_OVERALL = 32 << 20
_FAREWELL_TIMEOUT = 5.0
_LAST_READS = 8
_COMMANDS_AT_ONCE = 2000


async def serve_tcp(node: Node, stream: trio.abc.Stream, peer: Peer) -> None:
    """Serve one client, and close `stream`. Whatever goes wrong ends this connection alone."""
    logger.debug("client %s connected", peer)
    try:
        await Connection(node, stream, peer).run()
    except* (trio.BrokenResourceError, trio.ClosedResourceError) as group:
        logger.debug("client %s: %s", peer, group.exceptions[0])
    except* Exception:
        logger.exception("client %s: dropped by a bug in trio-nsqd", peer)
    finally:
        await trio.aclose_forcefully(stream)


def _with_flag(error: ClientError) -> ClientError:
    """The parser knows the limit on a delay, but not what sets it."""
    code, _, text = str(error).partition(" ")
    return ClientError(code, f"{text} (--max-defer-timeout)") if text.startswith("DPUB timeout ") else error


class Connection:
    def __init__(self, node: Node, stream: trio.abc.Stream, peer: Peer) -> None:
        options = node.options
        self.node, self.peer = node, peer
        self.wire = Wire(stream)
        self.pump = Pump(self.wire)
        self.acks = Acks(self.pump, self._fail)
        self._parser = Parser(Limits(options.max_msg_size, options.max_body_size, round(options.longest_defer * 1000)))
        self._session = Session(self)
        self.pump.on_room = self._session.refill
        self._reading = trio.CancelScope()
        self._error: ClientError | None = None
        self._held_up: Publish | Answer | Command | None = None  # parsed, but waiting for earlier publishes
        self._heard = trio.current_time()  # the last whole command; infinite while we are not reading
        self._last_heartbeat = self._heard
        self._unreadable = False  # what follows a bad command means nothing
        self._handshaking = False
        self._retime = Wakeup()

    async def run(self) -> None:
        self.node.clients[self._session] = None
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._read)
                self._nursery.start_soon(self.pump.run)
                await self._keep_time()
        finally:
            # No await here: cancellation at any point above must still return the consumer's messages.
            del self.node.clients[self._session]
            self.acks.abandon()
            self._leave(stopping=trio.current_effective_deadline() == -math.inf)
            self.wire.release()
            self._parser.take_unread()

    def drop(self) -> None:
        self._nursery.cancel_scope.cancel()

    def _fail(self, error: ClientError) -> None:
        self._error = self._error or error
        self._reading.cancel()

    def guard(self, check: Callable[[str, str], Awaitable[None]], topic: str, channel: str) -> None:
        """Run `check` in the background, and end the connection with the error it raises."""

        async def run() -> None:
            try:
                await check(topic, channel)
            except ClientError as error:
                self._fail(error)

        self._nursery.start_soon(run)

    async def prepare_upgrade(self) -> None:
        """What was sent ahead of an upgrade is discarded: it must not pass for having come through it."""
        self._parser.take_unread()
        await self.pump.flush()

    def _leave(self, *, stopping: bool = False) -> None:
        """Settle the answers that have already arrived, then give back the rest."""
        session = self._session
        try:
            with suppress(ClientError):
                for _ in range(_LAST_READS if session.subscription and not self._unreadable else 0):
                    while command := self._held_up or self._parser.next():
                        self._held_up = None
                        if isinstance(command, Answer):
                            session.answer(command)
                        elif command.verb == "CLS":
                            session.excuse()
                    if not (data := self.wire.receive_nowait()):
                        break
                    self._parser.feed(data)
        finally:
            self._unreadable = True
            if stopping:
                session.excuse()
            session.leave()

    async def _read(self) -> None:
        error = None
        with self._reading:
            try:
                await self._run_commands()
            except ClientError as raised:
                error, self._unreadable = _with_flag(raised), True
        self._heard = math.inf
        self._leave()
        await self.acks.wait()  # earlier publishes get their replies first
        with trio.move_on_after(_FAREWELL_TIMEOUT):
            self._handshaking = True  # no heartbeat follows the last word
            if error := self._error or error:
                logger.warning("client %s: %s", self.peer, error)
                self.pump.reply(frames.error(error))
            await self.pump.flush()
            if error:
                await self.wire.linger()
        self.drop()

    async def _run_commands(self) -> None:
        parser, session, acks, pump = self._parser, self._session, self.acks, self.pump
        volume = self.node.broker.store.volume
        while data := await self.wire.receive():
            begins = parser.feed(data)
            count = 0
            while command := parser.next():
                self._heard = math.inf
                if session.lacks_tls and command.verb != "IDENTIFY":
                    raise ClientError("E_INVALID", f"cannot {command.verb} in current state (TLS required)")
                if session.login and isinstance(command, Publish):
                    await session.login.authorise(command.verb, command.topic)
                if self._error and not isinstance(command, Answer):
                    return  # woken before it was cancelled; an OK now would pass for the failed publish's
                if isinstance(command, Publish):
                    session.publish(command)
                    if acks.weight > _UNACKED_PER_CONNECTION or volume.staged_bytes > _STAGED_OVERALL:
                        await acks.wait()
                else:
                    if acks.weight:
                        self._held_up = command
                        await acks.wait()
                        await trio.lowlevel.checkpoint_if_cancelled()  # one of them may have failed
                        self._held_up = None
                    if not isinstance(command, Answer):
                        await self._run_other(command)
                    elif errors := session.answer(command):
                        pump.reply(errors)
                count += 1
                if count % _COMMANDS_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
            del data
            session.refill()
            if pump.unsent_replies and pump.congested:
                await pump.flush()
            if count or begins:  # a command that trickles in has one deadline, from its first byte
                self._heard = trio.current_time()

    async def _run_other(self, command: Command) -> None:
        # Clients read the replies to these blindly, so no heartbeat may come between.
        self._handshaking = command.verb in ("IDENTIFY", "AUTH")
        await self._session.other(command)
        if self._handshaking:
            self._handshaking, self._last_heartbeat = False, trio.current_time()
            self._retime.ring()

    async def _keep_time(self) -> None:
        """Send heartbeats, and drop a client that has stopped sending commands or reading."""
        alarm, doubted = trio.current_time(), -math.inf
        while True:
            now, interval = trio.current_time(), self._session.terms.heartbeat
            patience = 2 * (interval or DEFAULT_HEARTBEAT)
            # With heartbeats off a client may be silent, but not in the middle of a command.
            heard = self._heard if interval or self._parser.mid_command else math.inf
            deadline = min(heard, self.pump.sending_since) + patience
            if now >= deadline and deadline != doubted and (wait := grace(alarm, now)):
                doubted, deadline = deadline, now + wait  # once; it also has that long to answer a heartbeat
            if now >= deadline:
                verb = "sent no command" if heard + patience == deadline else "read nothing"
                logger.info("client %s: dropped, having %s for %g s", self.peer, verb, patience)
                return self.drop()
            if now >= self._last_heartbeat + (interval or patience):
                self._last_heartbeat = now
                if interval and self._parser.greeted and not self._handshaking:
                    self.pump.reply(frames.HEARTBEAT)
            with trio.move_on_at(alarm := min(deadline, self._last_heartbeat + (interval or patience))):
                await self._retime.wait()
