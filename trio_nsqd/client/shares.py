"""How a consumer's `max_in_flight` is shared among its nodes."""

import anyio
import attrs

from trio_nsqd.client.subscription import Subscription

_TICK = 0.2
_TICKS_IN_A_TURN = 5


@attrs.define
class _Turn:
    delivered: int = 0  # as of the last tick
    ticks: int = 0


class Shares:
    """Nodes get equal shares. With fewer slots than nodes they take turns, and an idle node's turn is short.

    A slot is handed on only once the message in it has been answered.
    """

    def __init__(self) -> None:
        self._total = 0
        self._line: dict[Subscription, _Turn] = {}  # those in front get the slots that do not divide evenly

    def set_total(self, total: int) -> None:
        self._total = total
        self.apply()

    def add(self, subscription: Subscription) -> None:
        self._line[subscription] = _Turn()
        self.apply()

    def remove(self, subscription: Subscription) -> None:
        del self._line[subscription]
        self.apply()

    def apply(self) -> None:
        """Bring each node as near to its share as the messages in flight allow."""
        each, extra = divmod(self._total, len(self._line) or 1)
        shares = {node: min(each + (place < extra), node.most_ready) for place, node in enumerate(self._line)}
        for node, share in shares.items():
            node.set_ready(min(node.ready, share))
        free = max(self._total - sum(map(_taken, shares)), 0)
        for node, share in shares.items():
            free += _taken(node)
            node.set_ready(min(share, free))
            free -= _taken(node)

    async def take_turns(self) -> None:
        while True:
            await anyio.sleep(_TICK)
            if 0 < self._total < len(self._line):
                self._tick()

    def _tick(self) -> None:
        for node, turn in list(self._line.items()):
            idle = node.delivered == turn.delivered and not node.held
            turn.delivered = node.delivered
            turn.ticks += node.ready > 0
            if node.ready and (idle or turn.ticks >= _TICKS_IN_A_TURN):
                turn.ticks = 0
                self._line[node] = self._line.pop(node)
        self.apply()


def _taken(node: Subscription) -> int:
    return max(node.ready, node.held)
