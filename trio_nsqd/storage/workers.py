"""Threads for blocking disk calls."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import outcome
from trio import lowlevel

T = TypeVar("T")


class Workers:
    """`trio.to_thread.run_sync` without its limiter and context copying, which cost as much as a fast sync."""

    def __init__(self, limit: int) -> None:
        self._spare = limit
        self._waiting: deque[Callable[[], None]] = deque()

    async def run(self, job: Callable[[], T]) -> T:
        await lowlevel.checkpoint_if_cancelled()
        token, task = lowlevel.current_trio_token(), lowlevel.current_task()
        start = partial(lowlevel.start_thread_soon, job, lambda result: token.run_sync_soon(self._finish, task, result))
        if self._spare:
            start()
            self._spare -= 1
        else:
            self._waiting.append(start)
        result: T = await lowlevel.wait_task_rescheduled(lambda _: lowlevel.Abort.FAILED)
        return result

    def _finish(self, task: lowlevel.Task, result: outcome.Outcome[Any]) -> None:
        lowlevel.reschedule(task, result)
        if self._waiting:
            self._waiting.popleft()()
        else:
            self._spare += 1
