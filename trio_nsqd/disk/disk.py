"""The few things storage asks of a folder, so that memory, or a disk that misbehaves on cue, can stand in."""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from trio_nsqd.protocol.frames import Bytes

T = TypeVar("T")

UNLIMITED = 1 << 62  # free bytes


class Disk(ABC):
    """One flat folder. Methods block and raise OSError, so call them inside `run` unless they say otherwise."""

    @abstractmethod
    async def run(self, job: Callable[[], T]) -> T:
        """Run `job` off the event loop. Once begun it cannot be cancelled."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Every file's size, by name."""

    @abstractmethod
    def create(self, name: str) -> None:
        """Make an empty file, in place of any of that name."""

    @abstractmethod
    def write(self, name: str, offset: int, chunks: Sequence[Bytes]) -> None:
        """Hand bytes to the kernel. May be called on the event loop."""

    @abstractmethod
    def read(self, name: str, offset: int, size: int, *, wait: bool = True) -> bytes | bytearray:
        """Short only at the file's end. With `wait=False`, raise BlockingIOError rather than block."""

    @abstractmethod
    def sync(self, name: str) -> None: ...

    @abstractmethod
    def sync_folder(self) -> None: ...

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None: ...

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is already gone is no error."""

    @abstractmethod
    def free(self) -> int:
        """Bytes that may still be written."""

    @abstractmethod
    def connect(self, name: str) -> sqlite3.Connection: ...

    def remove_all(self, names: Sequence[str]) -> None:
        """Durably."""
        for name in names:
            self.remove(name)
        self.sync_folder()

    def put(self, name: str, chunks: Sequence[Bytes]) -> None:
        """Store a whole file, and its name, durably."""
        self.create(name)
        self.write(name, 0, chunks)
        self.sync(name)
        self.sync_folder()
