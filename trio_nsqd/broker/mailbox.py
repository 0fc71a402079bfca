"""The memory channel through which a channel delivers to a connection's pump."""

import math
from collections.abc import Callable

import trio

from trio_nsqd.channel.lease import MOST_UNSENT, Lease
from trio_nsqd.protocol.frames import Bytes


class Mailbox:
    """Carries leases and replies, in order. Senders bound it in bytes: a channel by `MOST_UNSENT`."""

    def __init__(self) -> None:
        self._sender, self._receiver = trio.open_memory_channel[Lease | bytes](math.inf)
        self.receive = self._receiver.receive
        self.count = 0  # of items that have not been unpacked
        self._on_room: Callable[[], None] = lambda: None

    def on_room(self, callback: Callable[[], None]) -> None:
        """Have `callback` called when a mailbox that was full of leases has been emptied."""
        self._on_room = callback

    def put(self, item: Lease | bytes) -> None:
        self.count += 1
        self._sender.send_nowait(item)

    def unpack(self, item: Lease | bytes) -> Bytes:
        """The bytes of an item from `receive`, and of all that wait behind it."""
        chunks: list[Bytes] = []
        was_full = False
        while True:
            if isinstance(item, Lease):
                was_full = was_full or item.consumer.unsent >= MOST_UNSENT
                chunks.append(item.take_frames())
            else:
                chunks.append(item)
            self.count -= 1
            if not self.count:
                break
            item = self._receiver.receive_nowait()
        if was_full:
            self._on_room()
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)
