"""One bound on the memory that clients can make the daemon hold.

It covers commands that are still arriving, publishes that wait for the disk, and HTTP replies that wait to be read.
"""

import ctypes
from collections.abc import Callable

import trio

from trio_nsqd.wakeup import Wakeup

LIMIT = 32 << 20
SMALL = 16 << 10  # a client may always hold this much, so that small exchanges never wait
_LARGE_READ = 256 << 10
_LOOK_EVERY, _LOOKS = 0.25, 4  # a client that stalls for this long while others wait is dropped
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


class Budget:
    def __init__(self) -> None:
        self.exhausted = False
        self.read_size = _LARGE_READ  # the most that should be read from a connection at once
        self._staged = self._claimed = 0
        self._holders: dict[Claim, None] = {}  # oldest first
        self._waiters: dict[Claim, Wakeup] = {}
        self._pressure = Wakeup()

    def stage(self, size: int) -> None:
        """Count publishes that wait for the disk, or with a negative `size` those that no longer do."""
        self._staged += size
        self._review()

    def _resize(self, claim: "Claim", change: int) -> None:
        self._claimed += change
        if claim.size:
            self._holders[claim] = None
        else:
            del self._holders[claim]
        self._review()

    def _review(self) -> None:
        self.exhausted = self._staged + self._claimed >= LIMIT
        self.read_size = SMALL if self.exhausted else _LARGE_READ
        if self._waiters:
            # One at a time: each passes the turn on once it has taken its share.
            first = next(iter(self._holders if self.exhausted and self._holders else self._waiters))
            if first in self._waiters and self._admits(first):
                self._waiters[first].ring()

    def _admits(self, claim: "Claim") -> bool:
        """The oldest command may always be finished, or many that had each begun would wait for one another."""
        return not self.exhausted or (self._staged < LIMIT // 2 and claim is next(iter(self._holders), None))

    async def _wait(self, claim: "Claim") -> None:
        self._waiters[claim] = wakeup = Wakeup()
        try:
            while not self._admits(claim):
                self._pressure.ring()
                await wakeup.wait()
        finally:
            del self._waiters[claim]
            self._review()

    async def watch(self) -> None:
        """Drop clients that hold memory and get nowhere, while others wait for it. Then give back what is free."""
        while True:
            await self._pressure.wait()
            while self._waiters or self._staged + self._claimed > LIMIT // 4:
                await trio.sleep(_LOOK_EVERY)
                if self._waiters and self._staged < LIMIT // 2:  # else it is the disk that all are waiting for
                    for claim in [*self._holders]:
                        if claim not in self._waiters:
                            claim._look()
            if _malloc_trim:
                _malloc_trim(0)


class Claim:
    """What one connection holds."""

    def __init__(self, budget: Budget, evict: Callable[[], None]) -> None:
        self.size = 0
        self._budget, self._evict = budget, evict
        self._size_at_progress = self._idle_looks = 0

    def hold(self, size: int, *, progress: bool = False) -> None:
        """Say how much it holds now. To have grown or shrunk by much is progress too."""
        if progress or self._idle_looks < 0 or abs(size - self._size_at_progress) >= SMALL:
            self._size_at_progress, self._idle_looks = size, 0
        size = size if size > SMALL else 0
        if change := size - self.size:
            self.size = size
            self._budget._resize(self, change)

    def reserve(self, size: int) -> None:
        """Hold that much for work of the daemon's own, during which the client cannot be said to stall."""
        self.hold(size)
        self._idle_looks = -1

    @property
    def must_wait(self) -> bool:
        return not self._budget._admits(self)

    async def wait(self) -> None:
        """Until it may take more."""
        await self._budget._wait(self)
        self._idle_looks = 0

    def _look(self) -> None:
        self._idle_looks += self._idle_looks >= 0
        if self._idle_looks == _LOOKS + 1:
            self._evict()
