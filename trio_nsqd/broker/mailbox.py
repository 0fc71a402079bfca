"""The memory channel to a connection's pump."""

import math

import trio

from trio_nsqd.broker.lease import Lease
from trio_nsqd.protocol.frames import Bytes

CAPACITY = 256 << 10


class Mailbox:
    """Carries leases and replies, in order. It is bounded in bytes, by senders who look at `size` first."""

    def __init__(self) -> None:
        self._send, self.receiver = trio.open_memory_channel[Lease | bytes](math.inf)
        self.size = 0  # of all that is waiting or being sent
        self._items = 0

    def put(self, item: Lease | bytes, size: int) -> None:
        self.size += size
        self._items += 1
        self._send.send_nowait(item)

    def unpack(self, item: Lease | bytes) -> Bytes:
        """The bytes of an item from `receiver`, and of all that wait behind it."""
        chunks: list[Bytes] = []
        while True:
            if isinstance(item, bytes):
                chunks.append(item)
            elif item.frames:  # empty if it was recalled while it waited
                chunks.append(item.frames)
                item.frames = None
            self._items -= 1
            if not self._items:
                return chunks[0] if len(chunks) == 1 else b"".join(chunks)
            item = self.receiver.receive_nowait()
