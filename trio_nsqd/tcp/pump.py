"""All that goes out on a connection."""

import math
from collections.abc import Callable

import trio

from trio_nsqd.broker.mailbox import CAPACITY, Mailbox
from trio_nsqd.net.wire import Wire
from trio_nsqd.wakeup import Wakeup

_MOST_UNSENT_REPLIES = 64 << 10


class Pump:
    """Sends whatever is in the mailbox as soon as it is there, in one write."""

    def __init__(self, wire: Wire) -> None:
        self.mailbox = Mailbox()
        self.sending_since = math.inf
        self.on_room: Callable[[], None] | None = None  # called when a send has made room in the mailbox
        self.unsent_replies = 0
        self._wire = wire
        self._progress = Wakeup()

    @property
    def congested(self) -> bool:
        """Whether the client asks faster than it reads the answers."""
        return self.unsent_replies > _MOST_UNSENT_REPLIES

    def reply(self, data: bytes) -> None:
        size = len(data)
        if not self.mailbox.size:  # nothing is ahead of it, so spare the pump a wake-up
            if self._wire.send_nowait(data):
                return
            data = b""  # the wire has it
        self.unsent_replies += size
        self.mailbox.put(data, size)

    async def run(self) -> None:
        mailbox = self.mailbox
        while True:
            chunks, size = await mailbox.take()
            replies, self.sending_since = self.unsent_replies, trio.current_time()
            await self._wire.send(chunks[0] if len(chunks) == 1 else b"".join(chunks))
            del chunks  # or an idle connection would pin them
            self.sending_since = math.inf
            self.unsent_replies -= replies
            was_full = mailbox.size >= CAPACITY
            mailbox.size -= size
            self._progress.ring()
            if was_full and self.on_room:
                self.on_room()

    async def flush(self) -> None:
        """Wait until every reply so far has been sent. For the reader alone."""
        while self.unsent_replies:
            await self._progress.wait()
