"""Messages that have arrived and wait for a handler."""

from collections import deque
from collections.abc import Iterator
from itertools import repeat, starmap

import anyio

from trio_nsqd.client.message import Message


class Inbox:
    """A queue that is filled a batch at a time, and wakes only as many takers as it has messages for."""

    def __init__(self) -> None:
        self.closed = False
        self._messages: deque[Message] = deque()
        self._takers: dict[anyio.Event, None] = {}

    def __len__(self) -> int:
        return len(self._messages)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._messages)

    def put(self, messages: list[Message]) -> None:
        self._messages += messages
        self._wake(len(messages))

    def put_back(self, message: Message) -> None:
        self._messages.appendleft(message)
        self._wake(1)

    def take(self) -> Message:
        return self._messages.popleft()

    def take_many(self, most: int) -> list[Message]:
        return [*starmap(self._messages.popleft, repeat((), min(most, len(self._messages))))]

    def prune(self) -> None:
        """Forget the messages that the daemon has taken back, since it will deliver them again."""
        self._messages = deque(message for message in self._messages if message.in_flight)

    def close(self) -> list[Message]:
        """Release every taker, and return what was still waiting."""
        self.closed = True
        self._wake(len(self._takers))
        return self.take_many(len(self._messages))

    def _wake(self, count: int) -> None:
        for _ in range(min(count, len(self._takers))):
            self._takers.popitem()[0].set()

    async def wait(self) -> None:
        """Until there is a message to take, or there will be no more."""
        while not (self._messages or self.closed):
            woken = anyio.Event()
            self._takers[woken] = None
            try:
                await woken.wait()
            except BaseException:
                self._takers.pop(woken, None)
                self._wake(min(len(self._messages), 1))  # the message that woke it is now another's
                raise
