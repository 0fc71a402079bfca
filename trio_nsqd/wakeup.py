"""A doorbell for one task."""

import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled


class Wakeup:
    """Like `trio.Event`, but it resets itself and has one waiter, which makes it cheap enough for hot loops."""

    __slots__ = ("_busy", "_rung", "_waiter")

    def __init__(self) -> None:
        self._rung = self._busy = False
        self._waiter: trio.lowlevel.Task | None = None

    def ring(self) -> None:
        waiter = self._waiter
        if waiter is None:
            self._rung = True
        else:
            self._waiter = None
            reschedule(waiter)

    async def wait(self) -> None:
        """Return once `ring` has been called since the last return."""
        if self._busy:
            raise trio.BusyResourceError("another task is already waiting for this wakeup")
        self._busy = True
        try:
            if self._rung:
                await trio.lowlevel.checkpoint()
                self._rung = False
            else:
                self._waiter = current_task()
                await wait_task_rescheduled(self._abort)
        finally:
            self._busy = False

    def _abort(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED
