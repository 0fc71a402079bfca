"""A producer's publishes that have no outcome yet, with no I/O.

submit ─▶ waiting ─ release ─▶ unanswered ─ a reply ─▶ settled
             ▲                     │
             └─────── recall ──────┘        (and either is settled by its deadline)
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain

from trio_nsqd.client.errors import Invalid, Refused
from trio_nsqd.client.publish import Publish
from trio_nsqd.protocol.replies import Features

WINDOW = 4 << 20  # of unanswered bytes. A waiting publish is not copied, so this bounds the producer's memory.
_OVERHEAD = 256  # what an unanswered publish weighs beyond its bytes


class Outbox:
    """Publishes keep the order of their calls throughout, and so do their deadlines."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Publish, float] = OrderedDict()
        self._unanswered: deque[tuple[Publish, float]] = deque()
        self._weight = 0
        self._allowance = math.inf  # how many may be unanswered

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def _unsettled(self) -> Iterator[tuple[Publish, float]]:
        return (entry for entry in chain(self._unanswered, self._waiting.items()) if not entry[0].done)

    @property
    def next_deadline(self) -> float:
        """Infinite if every publish has its outcome."""
        return next((deadline for _, deadline in self._unsettled()), math.inf)

    def submit(self, publish: Publish, deadline: float) -> None:
        self._waiting[publish] = deadline

    def fail(self, publish: Publish, reason: Refused) -> None:
        """One that is unanswered keeps its place, since replies are matched by their order."""
        self._waiting.pop(publish, None)
        publish.settle(reason)

    def fail_due(self, now: float, reason: Refused) -> None:
        due = []
        for publish, deadline in self._unsettled():
            if deadline > now:
                break
            due.append(publish)
        for publish in due:
            self.fail(publish, reason)

    def release(self, features: Features) -> bytes:
        """The commands that there is room to send now."""
        commands = []
        while self._waiting and self._weight < WINDOW and len(self._unanswered) < self._allowance:
            publish, _ = entry = self._waiting.popitem(last=False)
            try:
                publish.check_size(features)
            except Invalid as reason:
                publish.settle(reason)
                continue
            commands.append(publish.take_command())
            self._unanswered.append(entry)
            self._weight += publish.size + _OVERHEAD
        return b"".join(commands)

    def answer(self, reason: Refused | None) -> None:
        """Settle the oldest unanswered publish: it was stored, or else refused for `reason`."""
        publish, _ = self._unanswered.popleft()
        self._weight -= publish.size + _OVERHEAD
        self._allowance += 1
        if reason:
            publish.not_stored()
        publish.settle(reason)

    def recall(self, *, maybe_stored: bool) -> None:
        """The connection has ended, so what it left unanswered waits for the next."""
        # When nsqd closes a connection over one publish, the writes behind it can destroy its reply. So the
        # next connection starts with one at a time, and that publish cannot fail the others again and again.
        self._allowance = 1 if self._unanswered else math.inf
        for publish, deadline in reversed(self._unanswered):
            if not maybe_stored:
                publish.not_stored()
            if not publish.done:
                self._waiting[publish] = deadline
                self._waiting.move_to_end(publish, last=False)
        self._unanswered.clear()
        self._weight = 0
