"""A consumer, and the leases under which it holds messages."""

from collections.abc import Iterable, Sequence

import attrs
import msgspec

from trio_nsqd.model.entries import pack_many
from trio_nsqd.protocol.frames import Bytes

ZONE, REGION, ANYWHERE = range(3)  # how near a consumer is
MOST_UNSENT = 256 << 10  # bytes of frames that may wait for a consumer's pump


@attrs.define(eq=False, kw_only=True)
class Consumer:
    """One subscribed connection, as its channel sees it. The channel alone changes it."""

    timeout: float
    sample_rate: int = 0
    nearness: int = ANYWHERE
    buffered: bool = True  # whether its messages may gather for a moment

    ready_count: int = attrs.field(init=False, default=0)
    closing: bool = attrs.field(init=False, default=False)
    in_flight: "dict[int, Lease]" = attrs.field(init=False, factory=dict)  # by ID
    unsent: int = attrs.field(init=False, default=0)
    message_count: int = attrs.field(init=False, default=0)
    finish_count: int = attrs.field(init=False, default=0)
    requeue_count: int = attrs.field(init=False, default=0)


class Lease(msgspec.Struct, eq=False, gc=False):
    """Messages of one run that went to a consumer together, with one deadline and one place in the heap.

    A lease never learns which of them were answered. Only its consumer's `in_flight` says which it still
    covers, so a FIN is one dict operation.
    """

    consumer: Consumer
    ids: Sequence[int]
    attempts: int
    delivered: float
    deadline: float
    frames: Bytes  # empty once the pump has taken them, or must not
    first_id: int  # of the run, as are the next three
    first: int
    sizes: Sequence[int]
    timestamps: Sequence[int]  # empty unless latency is tracked
    sent: bool = False

    def take_frames(self) -> Bytes:
        """For the pump, as it sends them."""
        frames, self.frames, self.sent = self.frames, b"", True
        self.consumer.unsent -= len(frames)
        return frames

    def withdraw(self) -> None:
        """See that the pump does not send what is no longer the consumer's."""
        self.consumer.unsent -= len(self.frames)
        self.frames = b""

    def unanswered(self) -> list[int]:
        covering = self.consumer.in_flight.get
        return [id for id in self.ids if covering(id) is self]

    def position_of(self, id: int) -> int:
        return id - self.first_id + self.first

    def size_of(self, id: int) -> int:
        return self.sizes[id - self.first_id]

    def entries(self, ids: Iterable[int], time: int, state: int, attempts: int) -> list[int]:
        return pack_many(time, self.first, self.sizes, map((-self.first_id).__add__, ids), attempts, state)
