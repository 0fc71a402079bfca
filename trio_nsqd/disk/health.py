"""Whether the disk can take more, and what to do when it cannot."""

from contextlib import suppress

import trio

from trio_nsqd.disk.disk import Disk
from trio_nsqd.logger import logger
from trio_nsqd.wakeup import Wakeup

BALLAST = "ballast"
_BALLAST_SIZE = 2 << 20
_PROBE = "probe"
_ROOMY = 1 << 30
_SMALL, _REFUSAL_COUNTS_FOR = 4 << 10, 5.0
_INTERVAL = 0.5  # longer than anything that failed waits to try again, so that health does not flap


class Health:
    """Publishes stop while `reserve` bytes are still free, which leaves consumers room to checkpoint. For
    when another program takes that too, a ballast file can be given up: without one, the checkpoint that
    would free segments could never commit.
    """

    def __init__(self, disk: Disk, reserve: int, ballast_size: int) -> None:
        self.room = disk.free() - reserve  # for publishes: as last measured, less what was spent since
        self._disk = disk
        self._reserve = reserve
        self._has_ballast = ballast_size >= _BALLAST_SIZE
        self._shortfall = 0  # the size of a publish that did not fit
        self._refused_at = 0.0
        self._fault: str | None = None
        self._fault_at = 0.0
        self._admitted = 0
        self._look = Wakeup()

    @property
    def free(self) -> int:
        return self.room + self._reserve

    @property
    def full(self) -> bool:
        return self.room < self._shortfall

    @property
    def roomy(self) -> bool:
        return self.room > _ROOMY

    @property
    def problem(self) -> str | None:
        if self.full:
            return f"disk is full: {max(self.free, 0)} bytes free, and --min-free-disk is {self._reserve}"
        return self._fault

    def refuse(self, size: int) -> None:
        """A publish of that size did not fit in `room`."""
        self._shortfall, self._refused_at = size, trio.current_time()

    def spend(self, size: int) -> None:
        self._shortfall = 0
        self.room -= size
        self._admitted += size
        if self.room < self._admitted:  # the estimate errs low, so measure before it bites
            self._look.ring()

    def report(self, doing: str, error: Exception) -> str:
        fault = f"cannot {doing}: {getattr(error, 'strerror', None) or error}"
        if fault != self._fault:
            logger.error("%s", fault)
        self._fault, self._fault_at = fault, trio.current_time()
        return fault

    def space_was_freed(self) -> None:
        self._look.ring()

    def release_ballast(self) -> None:
        """Blocks. The empty file stays, as a sign that this folder has had a database."""
        self._has_ballast = False
        with suppress(OSError):
            self._disk.create(BALLAST)

    def restore_ballast(self) -> None:
        """Blocks."""
        if not self._has_ballast and self._disk.free() > 4 * _BALLAST_SIZE:
            with suppress(OSError):
                self._disk.put(BALLAST, [bytes(_BALLAST_SIZE)])
                self._has_ballast = True

    def _measure(self, probe: bool) -> int:
        self.restore_ballast()
        if probe:  # a load balancer that saw /ping fail sends no publish that could show recovery
            self._disk.put(_PROBE, [b"\0"])
            self._disk.remove(_PROBE)
        return self._disk.free()

    async def watch(self) -> None:
        was_full = False
        while True:
            self._admitted = 0
            try:
                free = await self._disk.run(lambda: self._measure(bool(self._fault)))
                self.room = free - self._reserve - self._admitted
            except OSError as error:
                self._fault = self._fault or self.report("write to the data folder", error)
                self._fault_at = trio.current_time()
            else:
                if self._fault and trio.current_time() > self._fault_at + _INTERVAL:
                    logger.info("the disk works again")
                    self._fault = None
            if trio.current_time() > self._refused_at + _REFUSAL_COUNTS_FOR:
                # A load balancer that saw /ping fail sends no small publish that could show there is room.
                self._shortfall = min(self._shortfall, _SMALL)
            if self.full != was_full:
                was_full = self.full
                if was_full:
                    logger.error("refusing publishes: %s", self.problem)
                else:
                    logger.info("the disk has room again; accepting publishes")
            if not self.full:
                self._shortfall = 0
            with trio.move_on_after(_INTERVAL):
                await self._look.wait()
