"""Threads for blocking disk calls."""

import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

import outcome
from trio import lowlevel

T = TypeVar("T")

# While jobs are quick, this many threads keep the event loop busy, and more only fight it for the GIL.
_FEW, _SLOW = 16, 0.001

_Order = tuple[Callable[[], Any], lowlevel.TrioToken, lowlevel.Task]


def _uncancellable(_: object) -> lowlevel.Abort:
    return lowlevel.Abort.FAILED


class Workers:
    """Like `trio.to_thread.run_sync`, less its limiter, context and thread naming, which each sync would pay for."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._threads = self._jobs = 0
        self._usual_seconds = 0.0
        self._orders: SimpleQueue[_Order | None] = SimpleQueue()
        self._finished: deque[tuple[lowlevel.Task, outcome.Outcome[Any]]] = deque()
        self._report_due = False

    async def run(self, job: Callable[[], T]) -> T:
        await lowlevel.checkpoint_if_cancelled()
        limit = self._limit if self._usual_seconds > _SLOW else min(self._limit, _FEW)
        if self._threads > limit:
            self._threads -= 1
            self._orders.put(None)
        elif self._jobs >= self._threads < limit:
            self._add_thread()
        self._jobs += 1
        self._orders.put((job, lowlevel.current_trio_token(), lowlevel.current_task()))
        try:
            result: T = await lowlevel.wait_task_rescheduled(_uncancellable)
        finally:
            self._jobs -= 1
        return result

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=self._work, name="trio-nsqd disk", daemon=True).start()
            self._threads += 1
        except RuntimeError:  # at the limit on tasks, the job can wait for a thread that we have
            if not self._threads:
                raise

    def close(self) -> None:
        for _ in range(self._threads):
            self._orders.put(None)

    def _work(self) -> None:
        while order := self._orders.get():
            started = time.perf_counter()
            self._finished.append((order[2], outcome.capture(order[0])))
            self._usual_seconds += (time.perf_counter() - started - self._usual_seconds) / 16
            if not self._report_due:  # each wake-up of the loop is a system call, and a fight for the GIL
                self._report_due = True
                order[1].run_sync_soon(self._report)
            del order  # or an idle thread would pin the job's buffers

    def _report(self) -> None:
        self._report_due = False
        while self._finished:
            lowlevel.reschedule(*self._finished.popleft())
