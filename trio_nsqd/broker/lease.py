"""Messages in flight."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TYPE_CHECKING

import attrs

from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage.entries import ATTEMPTS_SHIFT, POSITION_SHIFT, SIZE_SHIFT, TIME_SHIFT

if TYPE_CHECKING:
    from trio_nsqd.broker.consumer import Consumer


@attrs.define(eq=False)
class Lease:
    """Messages of one run that went to a consumer together, with one deadline and one heap entry.

    A lease never learns which of them were answered. Only its consumer's `in_flight` says which it still
    covers, so a FIN is one dict operation.
    """

    consumer: "Consumer"
    ids: Sequence[int]
    attempts: int
    delivered: float
    deadline: float
    frames: Bytes | None  # until the pump takes them
    first_id: int  # of the run, as are the rest
    first: int
    sizes: Sequence[int]
    timestamps: Sequence[int]  # only when latency is tracked

    def unanswered(self) -> list[int]:
        covering = self.consumer.in_flight.get
        return [id for id in self.ids if covering(id) is self]


def entries(messages: Iterable[tuple[int, Lease]], time: int, state: int, excused: bool = False) -> Iterator[int]:
    """An entry for each ID. The delivery counts as an attempt, unless it is `excused` or never reached the socket."""
    common, current = 0, None
    for id, lease in messages:
        if lease is not current:
            attempts = lease.attempts - (excused or lease.frames is not None)
            common = time << TIME_SHIFT | lease.first << POSITION_SHIFT | attempts << ATTEMPTS_SHIFT | state
            current = lease
        index = id - lease.first_id
        yield common + (index << POSITION_SHIFT | lease.sizes[index] << SIZE_SHIFT)


class LeaseHeap:
    """Leases by deadline. Spent ones are swept out when they may outnumber the rest."""

    def __init__(self, consumers: Callable[[], Sequence["Consumer"]]) -> None:
        self._consumers = consumers
        self._heap: list[tuple[float, int, Lease]] = []
        self._order = count()
        self._credit = 0  # IDs that may be added before the next sweep

    def add(self, lease: Lease) -> None:
        heappush(self._heap, (lease.deadline, next(self._order), lease))
        self._credit -= len(lease.ids) if len(lease.ids) < 16 else 16
        if self._credit < 0:
            self.sweep()

    def sweep(self) -> None:
        consumers = self._consumers()
        live: set[Lease] = set()
        self._credit = 256 + len(consumers)
        for consumer in consumers:
            live.update(consumer.in_flight.values())
            self._credit += len(consumer.in_flight)
        self._heap = [item for item in self._heap if item[2] in live]
        heapify(self._heap)

    def next_deadline(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def pop(self) -> Lease:
        return heappop(self._heap)[2]
