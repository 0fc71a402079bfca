"""What each command does. Handlers raise ClientError, and the connection's reader does the rest."""

from collections.abc import Awaitable, Callable
from enum import IntEnum
from typing import TYPE_CHECKING

import attrs
import msgspec
from msgspec import UNSET

from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.consumer import ANYWHERE, REGION, ZONE, Consumer
from trio_nsqd.broker.statistics import ClientStatistics, PubCount
from trio_nsqd.broker.topic import Refused
from trio_nsqd.integrations.auth import Credentials
from trio_nsqd.protocol import frames, names
from trio_nsqd.protocol.commands import Answer, Command, Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.identify import parse_identify
from trio_nsqd.protocol.parser import parse_name, parse_number
from trio_nsqd.tcp.acks import publish_failed
from trio_nsqd.tcp.login import Login
from trio_nsqd.tcp.negotiation import Terms, Upgrades, identify_reply

if TYPE_CHECKING:
    from trio_nsqd.tcp.connection import Connection

_NOT_OWNED, _NOT_IN_FLIGHT = "client does not own message", "ID not in flight"


class State(IntEnum):
    """The numbers are those that nsqd reports."""

    NEW = 0
    SUBSCRIBED = 3
    CLOSING = 4


class Session:
    def __init__(self, connection: "Connection") -> None:
        self._connection, self._node = connection, connection.node
        self._broker, self._options = self._node.broker, self._node.options
        self._reply = connection.pump.reply
        self._connect_ts = self._broker.wall.ms() // 1000
        self.state = State.NEW
        self.terms = Terms.default(self._options, connection.peer.host)
        self.login = Login(self._node.authority) if self._node.authority else None
        self.lacks_tls = self._options.tcp_needs_tls
        self.pub_counts = connection.acks.pub_counts
        self.subscription: tuple[Channel, Consumer] | None = None

    def _expect(self, state: State, verb: str) -> None:
        if self.state != state:
            raise ClientError("E_INVALID", f"cannot {verb} in current state")

    def publish(self, command: Publish) -> None:
        try:
            commit = self._broker.publish(command.topic, command.bodies, command.size, command.delay)
            self._connection.acks.expect(commit, command)
        except Refused as refusal:
            if command.replies == 1:
                return self._refuse(command, refusal)
            for body in command.bodies:  # each is a command of its own, and the first few may fit
                self.publish(attrs.evolve(command, bodies=[body], size=len(body), replies=1))

    def _refuse(self, command: Publish, refusal: Refused) -> None:
        self._broker.count_refusal(command.topic, len(command.bodies))
        error = publish_failed(command.verb, f"{refusal.code}: {refusal}")
        # Only on request: pynsq would take each later OK for that of the publish before.
        if not (refusal.code == "TOPIC_FULL" and self.terms.request.keep_open_on_refusal):
            raise error from None
        self._connection.acks.refuse(error)

    def answer(self, command: Answer) -> bytes:
        """Returns an error frame for each ID that this client does not hold. Those are not fatal."""
        verb = command.verb
        if not self.subscription:
            raise ClientError("E_INVALID", f"cannot {verb} in current state")
        channel, consumer = self.subscription
        if verb == "FIN":
            missing = channel.flight.finish(consumer, command.ids)
        elif verb == "REQ":
            missing = channel.flight.requeue(consumer, command.ids, self._shortened(command.delay))
        else:
            missing = channel.flight.touch(consumer, command.ids)
        if not (missing or command.foreign_id):
            return b""
        others = channel.flight.held_by_anyone(missing)
        reasons = [(frames.format_id(id), _NOT_OWNED if id in others else _NOT_IN_FLIGHT) for id in missing]
        reasons = reasons or [(command.foreign_id, _NOT_IN_FLIGHT)]
        return b"".join(frames.error(f"E_{verb}_FAILED {verb} {id} failed {reason}") for id, reason in reasons)

    def _shortened(self, delay: float) -> float:
        """As in nsqd, the client is not told."""
        if delay > (longest := self._options.max_req_timeout):
            text = "client %s: a REQ's delay of %g s was shortened to %g s, which is --max-req-timeout"
            self._node.warn_rarely(text, self._connection.peer, delay, longest)
        return min(delay, longest)

    def refill(self) -> None:
        """Let the channel use whatever room the commands so far have made."""
        if self.subscription:
            channel, consumer = self.subscription
            channel.review(consumer)
            channel.advance()

    def excuse(self) -> None:
        """From here on, a message that comes back is not one that its handler failed."""
        if self.subscription:
            self.subscription[1].leaving = True

    def leave(self) -> None:
        if self.subscription:
            channel, consumer = self.subscription
            channel.unsubscribe(consumer)

    async def other(self, command: Command) -> None:
        if not (handler := _HANDLERS.get(command.verb)):
            raise ClientError("E_INVALID", f"invalid command {command.verb}")
        await handler(self, command)

    async def _identify(self, command: Command) -> None:
        self._expect(State.NEW, "IDENTIFY")
        request, connection = parse_identify(command.body), self._connection
        self.terms = self.terms.revised(request, self._options)
        if not request.feature_negotiation:
            self._reply(frames.OK)
            return
        wire, tls = connection.wire, self._node.tls
        upgrades = Upgrades.granted(request, self._options, tls is not None)
        if (upgrades.tls and (wire.tls or wire.compression)) or (upgrades.compression and wire.compression):
            raise ClientError("E_IDENTIFY_FAILED", "IDENTIFY failed the connection is already upgraded")
        self._reply(frames.response(identify_reply(self.terms, upgrades, self._options)))
        if upgrades.tls and tls:
            await connection.prepare_upgrade()
            await wire.accept_tls(tls, connection.peer)
            self.lacks_tls = False
            self._reply(frames.OK)
        if upgrades.compression:
            await connection.prepare_upgrade()
            wire.start_compression(upgrades.compression, upgrades.deflate_level)
            self._reply(frames.OK)

    async def _auth(self, command: Command) -> None:
        self._expect(State.NEW, "AUTH")
        if not self.login:
            raise ClientError("E_AUTH_DISABLED", "AUTH disabled")
        tls = self._connection.wire.tls
        common_name = (tls and tls.common_name) or ""
        grant = await self.login.log_in(Credentials(command.body, self._connection.peer.host, bool(tls), common_name))
        reply = {
            "identity": grant.identity,
            "identity_url": grant.identity_url,
            "permission_count": len(grant.rules),
        }
        self._reply(frames.response(msgspec.json.encode(reply)))

    async def _sub(self, command: Command) -> None:
        self._expect(State.NEW, "SUB")
        if not self.terms.heartbeat:
            raise ClientError("E_INVALID", "cannot SUB with heartbeats disabled")
        if len(command.params) < 2:
            raise ClientError("E_INVALID", "SUB insufficient number of parameters")
        topic, name = (
            parse_name("SUB", "topic", command.params[0]),
            parse_name("SUB", "channel", command.params[1]),
        )
        if self.login:
            await self.login.authorise("SUB", topic, name)
            self._connection.guard(self.login.until_revoked, topic, name)

        # No await from finding the channel to joining it, so an ephemeral one cannot vanish in between.
        watching = self.terms.request.watch_only and names.is_ephemeral(name)
        channel = self._broker.topic(topic).channel(name, watching=watching)
        if 0 < (limit := self._options.max_channel_consumers) <= len(channel.consumers):
            raise ClientError("E_SUB_FAILED", f"SUB failed consumers for {topic}:{name} exceeds limit of {limit}")
        consumer = Consumer(
            mailbox=self._connection.pump.mailbox,
            timeout=self.terms.msg_timeout,
            disconnect=self._connection.drop,
            statistics=self.statistics,
            sample_rate=self.terms.request.sample_rate,
            nearness=self.terms.nearness,
        )
        channel.subscribe(consumer)
        self.state, self.subscription = State.SUBSCRIBED, (channel, consumer)
        try:
            await channel.topic.stored()
            await channel.stored()
        except OSError as error:
            raise ClientError("E_SUB_FAILED", f"SUB failed {error.strerror}") from None
        self._reply(frames.OK)

    async def _rdy(self, command: Command) -> None:
        if self.state != State.CLOSING:
            self._expect(State.SUBSCRIBED, "RDY")
            count = parse_number("RDY", "count", command.params[0]) if command.params else 1
            if count > self._options.max_rdy_count:
                raise ClientError("E_INVALID", f"RDY count {count} out of range 0-{self._options.max_rdy_count}")
            self._set_ready(count)

    def _set_ready(self, count: int) -> None:
        assert self.subscription
        channel, consumer = self.subscription
        consumer.ready_count = count
        channel.review(consumer)

    async def _cls(self, _: Command) -> None:
        self._expect(State.SUBSCRIBED, "CLS")
        self.state = State.CLOSING
        self._set_ready(0)
        self.excuse()
        self._reply(frames.CLOSE_WAIT)

    async def _nop(self, _: Command) -> None:
        pass

    def statistics(self, topic: str = "") -> ClientStatistics:
        request, wire = self.terms.request, self._connection.wire
        consumer = self.subscription[1] if self.subscription else None
        grant = self.login.grant if self.login else None
        delivered = {consumer.nearness: consumer.message_count} if consumer and consumer.message_count else {}
        published = [PubCount(name, count) for name, count in self.pub_counts.items() if topic in ("", name)]
        return ClientStatistics(
            client_id=request.client_id,
            hostname=request.hostname,
            remote_address=str(self._connection.peer),
            state=self.state.value,
            ready_count=consumer.ready_count if consumer else 0,
            in_flight_count=len(consumer.in_flight) if consumer else 0,
            message_count=consumer.message_count if consumer else 0,
            zone_local_msg_count=delivered.get(ZONE, UNSET),
            region_local_msg_count=delivered.get(REGION, UNSET),
            global_msg_count=delivered.get(ANYWHERE, UNSET),
            finish_count=consumer.finish_count if consumer else 0,
            requeue_count=consumer.requeue_count if consumer else 0,
            connect_ts=self._connect_ts,
            sample_rate=request.sample_rate,
            deflate=wire.compression == "deflate",
            snappy=wire.compression == "snappy",
            user_agent=request.user_agent,
            authed=bool(grant) or UNSET,
            auth_identity=(grant and grant.identity) or UNSET,
            auth_identity_url=(grant and grant.identity_url) or UNSET,
            topology_zone=request.topology_zone,
            topology_region=request.topology_region,
            pub_counts=published or UNSET,
            tls=bool(wire.tls),
            tls_cipher_suite=wire.tls.cipher if wire.tls else "",
            tls_version=wire.tls.version if wire.tls else "",
        )


_HANDLERS: dict[str, Callable[[Session, Command], Awaitable[None]]] = {
    "IDENTIFY": Session._identify,
    "AUTH": Session._auth,
    "SUB": Session._sub,
    "RDY": Session._rdy,
    "CLS": Session._cls,
    "NOP": Session._nop,
}
