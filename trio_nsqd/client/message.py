"""A delivered message."""

from typing import Protocol

import msgspec

from trio_nsqd.client.settings import check_seconds
from trio_nsqd.protocol import requests


class Source(Protocol):
    """The connection that delivered a message, which alone can answer it."""

    def holds(self, id: bytes, message: "Message") -> bool: ...
    def answer(self, id: bytes, message: "Message", command: bytes) -> None: ...
    def retry_delay(self, attempts: int) -> float: ...


class Message(msgspec.Struct, eq=False, gc=False):  # a Struct is made in C, several times quicker than a class
    """One delivery of a message. The first `finish` or `requeue` counts, and later ones do nothing.

    Neither blocks or fails. If the answer does not reach the daemon, the message is delivered again.
    """

    _id: bytes
    body: bytes
    attempts: int  # deliveries so far, with this one
    _timestamp: int
    _source: Source | None

    @property
    def id(self) -> str:
        return self._id.decode("latin-1")

    @property
    def timestamp(self) -> float:
        """When it was published, in Unix seconds."""
        return self._timestamp / 1e9

    @property
    def in_flight(self) -> bool:
        """False once it is answered, or known to have timed out, or its connection is lost."""
        return self._source is not None and self._source.holds(self._id, self)

    def finish(self) -> None:
        """Tell the daemon that it has been handled."""
        if (source := self._source) is not None:
            self._source = None
            source.answer(self._id, self, requests.fin(self._id))

    def requeue(self, delay: float | None = None) -> None:
        """Have it delivered again after `delay` seconds, or by default after the consumer's growing delay."""
        if delay is not None:
            check_seconds("delay", delay)
        if (source := self._source) is not None:
            self._source = None
            delay = source.retry_delay(self.attempts) if delay is None else delay
            source.answer(self._id, self, requests.req(self._id, delay))

    def __repr__(self) -> str:
        return f"<Message {self.id}, attempt {self.attempts}, {len(self.body)} bytes>"
