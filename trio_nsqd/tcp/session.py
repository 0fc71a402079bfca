"""One connection's protocol, as a synchronous object: bytes come in; replies, and what must be waited for, go out."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

import msgspec
import trio

from trio_nsqd.broker.cancel import cancel
from trio_nsqd.broker.driver import Subscriber
from trio_nsqd.budget import SMALL, Claim
from trio_nsqd.channel.lease import Consumer
from trio_nsqd.integrations.auth import Credentials
from trio_nsqd.log.committer import Refused
from trio_nsqd.model.statistics import ClientStatistics
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.poller import Wait
from trio_nsqd.net.wire import Wire
from trio_nsqd.node import Node
from trio_nsqd.protocol import frames, names
from trio_nsqd.protocol.bodies import Limits
from trio_nsqd.protocol.commands import Answer, Command, Publish
from trio_nsqd.protocol.errors import BadAnswer, ClientError
from trio_nsqd.protocol.identify import parse_identify
from trio_nsqd.protocol.parser import Parser, parse_name
from trio_nsqd.tcp.acks import Acks, publish_failed
from trio_nsqd.tcp.login import Login
from trio_nsqd.tcp.negotiation import Terms, Upgrades, identify_reply
from trio_nsqd.tcp.pump import Pump
from trio_nsqd.tcp.report import client_statistics
from trio_nsqd.tcp.subscription import Subscription

_MOST_UNANSWERED = 4 << 20  # of one connection's publishes
_COMMANDS_AT_ONCE = 500
_LAST_READS = 8


def _out_of_turn(verb: str) -> ClientError:
    return ClientError("E_INVALID", f"cannot {verb} in current state")


class Tasks(Protocol):
    """What a session needs of whoever owns the connection's tasks."""

    def drop(self) -> None:
        """End the connection at once."""

    def stop_reading(self) -> None:
        """The session has failed. Send its error, and end the connection."""

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None: ...

    def terms_changed(self) -> None: ...


class Session:
    """Handlers raise ClientError, and the connection's reader does the rest."""

    def __init__(self, node: Node, peer: Peer, wire: Wire, pump: Pump, tasks: Tasks) -> None:
        options, broker = node.options, node.broker
        self.terms = Terms.default(options, peer.host)
        self.failure: ClientError | None = None  # one that arose outside `receive`
        self.heard = broker.clock.read().seconds  # when the last whole command came; infinite while we are not reading
        self.handshaking = False  # the client is reading replies blindly, so no heartbeat may come between
        self._node, self._broker, self._options = node, broker, options
        self._clock, self._budget, self._fuse = broker.clock, broker.budget, broker.fuse
        self._peer, self._wire, self._pump, self._tasks, self._reply = peer, wire, pump, tasks, pump.reply
        self._parser = Parser(Limits(options.max_msg_size, options.max_body_size, round(options.longest_defer * 1000)))
        self._acks = Acks(pump.reply, self._fail)
        self.pub_counts, self.answered = self._acks.pub_counts, self._acks.wait
        self._claim = Claim(broker.budget, self._evict)
        self._login = Login(node.authority) if node.authority else None
        self._lacks_tls = options.tcp_needs_tls
        self._subscription: Subscription | None = None
        self._held_up: Publish | Answer | Command | None = None  # parsed, and to be run when a wait is over
        self._connected_at = self._clock.now.wall_ms // 1000

    @property
    def greeted(self) -> bool:
        return self._parser.greeted

    @property
    def mid_command(self) -> bool:
        return self._parser.mid_command

    def receive(self, data: bytes) -> Wait | None:
        """Run the commands that `data` completes. If it returns a wait, pass that to `wait_for`."""
        try:
            if command := self._parser.alone(data):
                self.heard = self._clock.now.seconds
                return self._run(command)
            return self._run_all(data)
        except Exception as error:
            self._fuse.check(error)
            raise

    def _run_all(self, data: bytes) -> Wait | None:
        parser, count = self._parser, 0
        begins = parser.feed(data)
        try:
            while command := parser.next():
                count += 1
                if (wait := self._run(command)) or count == _COMMANDS_AT_ONCE:
                    return wait or trio.lowlevel.checkpoint
        except BadAnswer as error:
            raise error if self._subscription else _out_of_turn(error.verb) from None
        if count or begins:  # a command that trickles in has one deadline, from its first byte
            self.heard = self._clock.now.seconds
        if not count or self._claim.size or len(data) > SMALL:
            return self._account(progress=count > 0)
        return None

    async def wait_for(self, wait: Wait | None) -> None:
        """Do what `receive` said must be waited for, and run the commands behind it. The client's time stands still."""
        while wait:
            self.heard = math.inf
            # Only a wait for the client to read may count as its stalling.
            (self._claim.hold if wait == self._pump.flush else self._claim.reserve)(self._parser.buffered)
            await wait()
            await trio.lowlevel.checkpoint_if_cancelled()  # a publish may have failed meanwhile
            self.heard = self._clock.read().seconds
            command, self._held_up = self._held_up, None
            wait = (command and self._run(command)) or self._run_all(b"")

    def _account(self, *, progress: bool) -> Wait | None:
        """Count the part of a command that has arrived, and read no more of it while memory is short."""
        self._claim.hold(self._parser.buffered, progress=progress)
        return self._claim.wait if self._claim.size and self._claim.must_wait else None

    def _run(self, command: Publish | Answer | Command) -> Wait | None:
        if self._lacks_tls and command.verb != "IDENTIFY":
            raise ClientError("E_INVALID", f"cannot {command.verb} in current state (TLS required)")
        if isinstance(command, Publish):
            if self._login and not self._login.allows(command.topic, self._clock.now.seconds):
                return partial(self._authorise_and_publish, self._login, command)
            return self._publish(command)
        if self._acks.weight:  # replies keep the order of the commands
            self._held_up = command
            return self._acks.wait
        if not isinstance(command, Answer):
            return trio.sleep_forever if self.failure else self._run_other(command)
        if not self._subscription:
            raise _out_of_turn(command.verb)
        if errors := self._subscription.answer(command):
            self._reply(errors)
            return self._pump.flush if self._pump.congested else None
        return None

    def _run_other(self, command: Command) -> Wait | None:
        verb, subscription = command.verb, self._subscription
        if verb == "RDY" and subscription:
            subscription.set_ready(command)
        elif verb == "CLS" and subscription and not subscription.closing:
            subscription.close()
            self._reply(frames.CLOSE_WAIT)
        elif verb == "CANCEL" and command.body:  # it has its key only if IDENTIFY asked for keys
            return partial(self._cancel, command)
        elif verb in _OPENERS and not subscription:
            return partial(_OPENERS[verb], self, command)
        elif verb in ("RDY", "CLS", *_OPENERS):
            raise _out_of_turn(verb)
        elif verb != "NOP":
            raise ClientError("E_INVALID", f"invalid command {verb}")
        return None

    # Publishing

    def _publish(self, command: Publish) -> Wait | None:
        if self.failure:  # it is being cancelled, and an OK now would pass for the failed publish's
            return trio.sleep_forever
        if command.keys:
            self._publish_keyed(command)
        else:
            try:
                commit = self._broker.publish(command.topic, command.bodies, command.size, command.delay)
            except Refused as refusal:
                self._refuse(command, refusal)
            else:
                self._acks.expect(commit, command)
        if self._acks.weight > _MOST_UNANSWERED or (self._budget.exhausted and self._acks.weight):
            return self._acks.wait
        return self._pump.flush if self._pump.congested else None

    def _publish_keyed(self, command: Publish) -> None:
        publish, expect, alone = self._broker.publish_once, self._acks.expect_keyed, command.replies == 1
        for key, body in zip(command.keys, command.bodies, strict=False):
            bodies, size = (command.bodies, command.size) if alone else ([body], len(body))
            try:
                commit, repeat = publish(command.topic, key, bodies, size, command.delay)
            except Refused as refusal:
                self._refuse(msgspec.structs.replace(command, bodies=bodies, replies=1), refusal)
            else:
                expect(commit, command, len(bodies), size, repeat)

    async def _cancel(self, command: Command) -> None:
        topic = command.params[0].decode()
        if self._login:
            await self._login.authorise("CANCEL", topic)
        try:
            self._reply(frames.response(msgspec.json.encode(await cancel(self._broker, topic, command.body))))
        except Refused as refusal:
            raise publish_failed("CANCEL", f"{refusal.code}: {refusal}") from None
        except OSError as error:
            raise publish_failed("CANCEL", error.strerror) from None
        if self._pump.congested:
            await self._pump.flush()

    def _refuse(self, command: Publish, refusal: Refused) -> None:
        if command.replies > 1:  # each is a command of its own, and the first few may fit
            for body in command.bodies:
                self._publish(msgspec.structs.replace(command, bodies=[body], size=len(body), replies=1))
            return
        self._broker.count_refusal(command.topic, len(command.bodies))
        error = publish_failed(command.verb, f"{refusal.code}: {refusal}")
        # Only on request: pynsq would take each later OK for that of the publish before.
        if not (refusal.code == "TOPIC_FULL" and self.terms.request.keep_open_on_refusal):
            raise error from None
        self._acks.refuse(error)

    async def _authorise_and_publish(self, login: Login, command: Publish) -> None:
        await login.authorise(command.verb, command.topic)
        if wait := self._publish(command):
            await wait()

    # Commands that open a conversation, and must wait

    async def _identify(self, command: Command) -> None:
        self.handshaking = True
        request = parse_identify(command.body)
        self.terms = self.terms.revised(request, self._options)
        if request.keys:
            self._parser.take_keys()
        if request.feature_negotiation:
            await self._upgrade(Upgrades.granted(request, self._options, self._node.tls is not None))
        else:
            self._reply(frames.OK)
        await self._end_handshake()

    async def _upgrade(self, upgrades: Upgrades) -> None:
        wire, tls = self._wire, self._node.tls
        if (upgrades.tls and (wire.tls or wire.compression)) or (upgrades.compression and wire.compression):
            raise ClientError("E_IDENTIFY_FAILED", "IDENTIFY failed the connection is already upgraded")
        self._reply(frames.response(identify_reply(self.terms, upgrades, self._options)))
        if upgrades.tls or upgrades.compression:
            self._parser.take_unread()  # what was sent ahead of an upgrade must not pass for having come through it
        if upgrades.tls and tls:
            await self._pump.flush()
            await wire.accept_tls(tls, self._peer, self._node.timeouts)
            self._lacks_tls = False
            self._reply(frames.OK)
        if upgrades.compression:
            await self._pump.flush()
            wire.start_compression(upgrades.compression, upgrades.deflate_level)
            self._reply(frames.OK)

    async def _auth(self, command: Command) -> None:
        if not self._login:
            raise ClientError("E_AUTH_DISABLED", "AUTH disabled")
        self.handshaking, tls = True, self._wire.tls
        credentials = Credentials(command.body, self._peer.host, bool(tls), (tls and tls.common_name) or "")
        grant = await self._login.log_in(credentials)
        reply = {"identity": grant.identity, "identity_url": grant.identity_url, "permission_count": len(grant.rules)}
        self._reply(frames.response(msgspec.json.encode(reply)))
        await self._end_handshake()

    async def _end_handshake(self) -> None:
        self.handshaking = False
        self._tasks.terms_changed()
        await trio.lowlevel.checkpoint()
        if self._pump.congested:
            await self._pump.flush()

    async def _sub(self, command: Command) -> None:
        terms = self.terms
        if not terms.heartbeat:
            raise ClientError("E_INVALID", "cannot SUB with heartbeats disabled")
        if len(command.params) < 2:
            raise ClientError("E_INVALID", "SUB insufficient number of parameters")
        topic_name, name = (
            parse_name("SUB", "topic", command.params[0]),
            parse_name("SUB", "channel", command.params[1]),
        )
        if self._login:
            await self._login.authorise("SUB", topic_name, name)
            self._tasks.start_soon(partial(self._end_when_revoked, self._login, topic_name, name))

        # No await from finding the channel to joining it, so an ephemeral one cannot vanish in between.
        topic = self._broker.topic(topic_name)
        channel = topic.channel(name, watching=terms.request.watch_only and names.is_ephemeral(name))
        if 0 < (limit := self._options.max_channel_consumers) <= channel.consumer_count:
            raise ClientError("E_SUB_FAILED", f"SUB failed consumers for {topic_name}:{name} exceeds limit of {limit}")
        consumer = Consumer(
            timeout=terms.msg_timeout,
            sample_rate=terms.request.sample_rate,
            nearness=terms.nearness,
            buffered=terms.buffered,
        )
        channel.subscribe(consumer, Subscriber(self._pump.mailbox, self._tasks.drop, self.statistics))
        self._subscription = Subscription(self._node, self._peer, channel, consumer)
        try:
            await topic.stored(name)
        except OSError as error:
            raise ClientError("E_SUB_FAILED", f"SUB failed {error.strerror}") from None
        self._reply(frames.OK)

    async def _end_when_revoked(self, login: Login, topic: str, channel: str) -> None:
        try:
            await login.until_revoked(topic, channel)
        except ClientError as error:
            self._fail(error)

    # Ending

    def _fail(self, error: ClientError) -> None:
        self.failure = self.failure or error
        self._tasks.stop_reading()

    def _evict(self) -> None:
        self._fail(ClientError("E_INVALID", "the rest of a large command was slow to come, while memory was short"))

    def leave(self, *, readable: bool, interrupted: bool = False) -> None:
        """Settle the answers that have already arrived, if the input can be trusted, and give back the rest."""
        self.heard = math.inf
        subscription, self._subscription = self._subscription, None
        with self._fuse:
            try:
                if subscription and readable:
                    with suppress(ClientError):
                        self._settle(subscription)
            finally:
                self._parser.take_unread()
                self._claim.hold(0)
                if subscription and not self._fuse.blown:
                    subscription.end(interrupted=interrupted)

    def _settle(self, subscription: Subscription) -> None:
        for _ in range(_LAST_READS):
            while command := self._held_up or self._parser.next():
                self._held_up = None
                with self._fuse:
                    if isinstance(command, Answer):
                        subscription.answer(command)
                    elif command.verb == "CLS":
                        subscription.close()
            if not (data := self._wire.receive_nowait()):
                break
            self._parser.feed(data)

    def abandon(self) -> None:
        """The connection is gone, so no publish will be answered."""
        self._acks.abandon()

    def statistics(self, topic: str = "") -> ClientStatistics:
        counts = {name: count for name, count in self.pub_counts.items() if topic in ("", name)}
        grant = self._login.grant if self._login else None
        request = self.terms.request
        return client_statistics(request, self._peer, self._wire, self._connected_at, self._subscription, grant, counts)


_OPENERS: dict[str, Callable[[Session, Command], Awaitable[None]]] = {
    "IDENTIFY": Session._identify,
    "AUTH": Session._auth,
    "SUB": Session._sub,
}
