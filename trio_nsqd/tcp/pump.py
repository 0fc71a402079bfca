"""All that goes out on a connection."""

import math

import trio

from trio_nsqd.broker.mailbox import Mailbox
from trio_nsqd.net.wire import Wire
from trio_nsqd.wakeup import Wakeup

_MOST_UNSENT_REPLIES = 64 << 10


class Pump:
    """Sends whatever is in the mailbox as soon as it is there, in one write."""

    def __init__(self, wire: Wire) -> None:
        self.mailbox = Mailbox()
        self.sending_since = math.inf
        self.congested = False  # the client asks faster than it reads the answers
        self._wire = wire
        self._unsent_replies = 0
        self._flushing = False
        self._progress = Wakeup()

    def reply(self, data: bytes) -> None:
        if self._flushing or self.mailbox.count:
            self.mailbox.put(data)
        elif self._wire.send_nowait(data):  # nothing is ahead of it, so spare the pump a wake-up
            return
        else:
            self.mailbox.put(b"")  # the wire has it
        self._unsent_replies += len(data)
        self.congested = self._unsent_replies > _MOST_UNSENT_REPLIES

    async def run(self) -> None:
        mailbox, wire = self.mailbox, self._wire
        while True:
            data = mailbox.unpack(await mailbox.receive())
            replies = self._unsent_replies
            if not wire.send_nowait(data):
                self._flushing, self.sending_since = True, trio.current_time()
                await wire.flush()
                self._flushing, self.sending_since = False, math.inf
            del data  # or an idle connection would pin it
            if replies:
                self._unsent_replies -= replies
                self.congested = self._unsent_replies > _MOST_UNSENT_REPLIES
                self._progress.ring()

    async def flush(self) -> None:
        """Wait until every reply so far has been sent. For the reader alone."""
        while self._unsent_replies:
            await self._progress.wait()
