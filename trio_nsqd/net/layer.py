"""What TLS and compression have in common."""

from abc import ABC, abstractmethod

from trio_nsqd.protocol.frames import Bytes


class Layer(ABC):
    """Transforms a stream's bytes, with no I/O. Input that makes no sense simply ends the stream."""

    ended = False

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Take bytes from below. Call it only when `read` has nothing."""

    @abstractmethod
    def read(self) -> bytes:
        """Some of what was fed, decoded; under a megabyte however far it expands."""

    @abstractmethod
    def encode(self, data: Bytes) -> bytes:
        """Bytes from which the peer can decode all of `data`."""
