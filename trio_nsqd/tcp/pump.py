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
        if self.mailbox.size:
            self.mailbox.put(data, len(data))
        elif self._wire.send_nowait(data):  # nothing is ahead of it, so spare the pump a wake-up
            return
        else:
            self.mailbox.put(b"", len(data))  # the wire has it
        self.unsent_replies += len(data)

    async def run(self) -> None:
        mailbox, wire = self.mailbox, self._wire
        while True:
            data = mailbox.unpack(await mailbox.receiver.receive())
            size, replies = mailbox.size, self.unsent_replies
            if not wire.send_nowait(data):
                self.sending_since = trio.current_time()
                await wire.flush()
                self.sending_since = math.inf
            del data  # or an idle connection would pin it
            if replies:
                self.unsent_replies -= replies
                self._progress.ring()
            was_full = mailbox.size >= CAPACITY
            mailbox.size -= size
            if was_full and self.on_room:
                self.on_room()

    async def flush(self) -> None:
        """Wait until every reply so far has been sent. For the reader alone."""
        while self.unsent_replies:
            await self._progress.wait()
