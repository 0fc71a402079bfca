"""A subscribed connection's commands: RDY, FIN, REQ, TOUCH and CLS."""

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.channel.lease import Consumer
from trio_nsqd.net.listeners import Peer
from trio_nsqd.node import Node
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.commands import Answer, Command
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.parser import parse_number

_NOT_OWNED, _NOT_IN_FLIGHT = "client does not own message", "ID not in flight"


class Subscription:
    def __init__(self, node: Node, peer: Peer, channel: ChannelDriver, consumer: Consumer) -> None:
        self.consumer = consumer
        self.closing = False
        self._node, self._options, self._peer, self._channel = node, node.options, peer, channel

    def answer(self, command: Answer) -> bytes:
        """Returns an error frame for each ID that this client does not hold. Those are not fatal."""
        verb, channel = command.verb, self._channel
        if verb == "FIN":
            missing = channel.finish(self.consumer, command.ids)
        elif verb == "REQ":
            missing = channel.requeue(self.consumer, command.ids, self._shortened(command.delay))
        else:
            missing = channel.touch(self.consumer, command.ids)
        if not (missing or command.foreign_id):
            return b""
        others = channel.held_by_anyone(missing)
        reasons = [(frames.format_id(id), _NOT_OWNED if id in others else _NOT_IN_FLIGHT) for id in missing]
        reasons = reasons or [(command.foreign_id, _NOT_IN_FLIGHT)]
        return b"".join(frames.error(f"E_{verb}_FAILED {verb} {id} failed {reason}") for id, reason in reasons)

    def _shortened(self, delay: float) -> float:
        """As in nsqd, the client is not told."""
        if delay > (longest := self._options.max_req_timeout):
            text = "client %s: a REQ's delay of %g s was shortened to %g s, which is --max-req-timeout"
            self._node.warn_rarely(text, self._peer, delay, longest)
        return min(delay, longest)

    def set_ready(self, command: Command) -> None:
        if not self.closing:
            count = parse_number("RDY", "count", command.params[0]) if command.params else 1
            if count > self._options.max_rdy_count:
                raise ClientError("E_INVALID", f"RDY count {count} out of range 0-{self._options.max_rdy_count}")
            self._channel.set_ready(self.consumer, count)

    def close(self) -> None:
        """Deliver no more. From here on, a message that comes back is not one that its handler failed."""
        self.closing = True
        self._channel.set_ready(self.consumer, 0, closing=True)

    def end(self, *, interrupted: bool) -> None:
        self._channel.unsubscribe(self.consumer, interrupted=interrupted)
