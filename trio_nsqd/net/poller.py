"""Passing what arrives on streams to their handlers."""

import select
from collections.abc import Awaitable, Callable
from time import perf_counter, thread_time
from typing import Protocol

import attrs
import outcome
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from trio_nsqd.budget import Budget
from trio_nsqd.net.stream import PromptStream

_STREAMS_AT_ONCE = 256
_PROMPT, _MOST_SKIPPED = 100e-6, 255
_BUSY, _LOAD_WINDOW = 0.5, 0.02  # a share of a core, and the seconds over which it is measured
_LONG_READ = 2 << 10  # its commands may take long enough to be worth a look at the clock

Wait = Callable[[], Awaitable[None]]
Handler = Callable[[bytes], Wait | None]  # takes what arrived, and says if it must wait for something before more


class Turns(Protocol):
    """Whoever acts on what handlers have done, once for many reads."""

    def judge_load_by(self, is_busy: Callable[[], bool]) -> None: ...

    def begin(self) -> None: ...

    def is_long(self) -> bool: ...

    def end(self, saturated: bool) -> bool:
        """True if other tasks should run before the next turn."""

    def note_input(self) -> None:
        """A handler is about to run outside any turn."""


class Inlet:
    """Each stream's reader calls its handler itself. This serves any stream on any system."""

    def __init__(self, turns: Turns, budget: Budget) -> None:
        self._turns, self._budget = turns, budget

    async def serve(self, stream: PromptStream, handler: Handler) -> Wait | None:
        """Pass all that arrives to `handler`, until that must wait. None at the end of the stream."""
        while data := await stream.receive_some(self._budget.read_size):
            self._turns.note_input()
            if wait := handler(bytes(data)):
                return wait
        return None

    def forget(self, stream: PromptStream) -> None:
        """Call it before closing a stream that was served."""

    async def run(self) -> None:
        """The task that it needs, if any."""


class Selector(Protocol):
    """What the poller needs of epoll."""

    def add(self, fileno: int) -> None: ...

    def remove(self, fileno: int) -> None: ...

    def poll(self, timeout: float, most: int, /) -> list[tuple[int, int]]: ...

    def spin(self, most: int, /) -> list[tuple[int, int]]:
        """Poll for a moment, if that is likely to pay."""

    async def wait(self) -> None:
        """Until `poll` may find something."""

    def is_busy(self) -> bool:
        """Whether the event loop has lately worked for longer than it slept."""


class Epoll:
    """To sleep and be woken takes longer than a prompt client does to answer, so such a client is polled for a moment.

    Each time that is in vain, it is tried half as often.
    """

    def __init__(self) -> None:
        self._skip = self._penalty = 0
        self._busy, self._measured_at, self._worked = False, perf_counter(), thread_time()
        self._epoll = select.epoll()
        self.poll, self.close = self._epoll.poll, self._epoll.close

    def add(self, fileno: int) -> None:
        self._epoll.register(fileno, select.EPOLLIN)

    def remove(self, fileno: int) -> None:
        self._epoll.unregister(fileno)

    def spin(self, most: int) -> list[tuple[int, int]]:
        if self._skip:
            self._skip -= 1
            return []
        until = perf_counter() + _PROMPT
        while not (ready := self.poll(0, most)) and perf_counter() < until:
            pass
        self._penalty = self._penalty // 2 if ready else min(2 * self._penalty + 1, _MOST_SKIPPED)
        self._skip = 0 if ready else self._penalty
        return ready

    async def wait(self) -> None:
        await trio.lowlevel.wait_readable(self._epoll)

    def is_busy(self) -> bool:
        if (passed := (now := perf_counter()) - self._measured_at) > _LOAD_WINDOW:
            before, self._worked, self._measured_at = self._worked, thread_time(), now
            self._busy = self._worked - before > _BUSY * passed
        return self._busy


@attrs.frozen
class _Loan:
    receive: Callable[[int], bytes | None]
    handler: Handler
    reader: Task


class Poller(Inlet):
    """A parked reader lends its handler to one task, which runs it on each read. So a read wakes no task of its own.

    The reader still owns the connection: it is woken to wait, with any error, and at the end of the stream.
    """

    def __init__(self, turns: Turns, budget: Budget, selector: Selector) -> None:
        super().__init__(turns, budget)
        self._selector = selector
        turns.judge_load_by(selector.is_busy)
        self._loans: dict[int, _Loan] = {}
        self._armed: set[int] = set()
        self._woke_a_reader = False

    async def serve(self, stream: PromptStream, handler: Handler) -> Wait | None:
        fileno = stream.fileno()

        def abort(_: object) -> Abort:
            del self._loans[fileno]
            return Abort.SUCCEEDED

        if fileno in self._loans:
            raise trio.BusyResourceError("another task is already reading this stream")
        if fileno not in self._armed:
            self._selector.add(fileno)
            self._armed.add(fileno)
        self._loans[fileno] = _Loan(stream.receive_nowait, handler, current_task())
        wait: Wait | None = await wait_task_rescheduled(abort)
        return wait

    def forget(self, stream: PromptStream) -> None:
        self._disarm(stream.fileno())

    def _disarm(self, fileno: int) -> None:
        if fileno in self._armed:
            self._armed.remove(fileno)
            self._selector.remove(fileno)

    async def run(self) -> None:
        selector, turns = self._selector, self._turns
        while True:
            ready = selector.poll(0, _STREAMS_AT_ONCE)
            if not ready and (turns.end(False) or not (ready := selector.spin(_STREAMS_AT_ONCE))):
                await selector.wait()
            while ready:
                turns.begin()
                ready = self._read(ready)
                if turns.end(True) or self._woke_a_reader:
                    self._woke_a_reader = False
                    await trio.lowlevel.checkpoint()

    def _read(self, ready: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Returns those that it left for the next turn."""
        loans, budget, rest = self._loans, self._budget, iter(ready)
        for fileno, _ in rest:
            if not (loan := loans.get(fileno)):
                self._disarm(fileno)  # until its reader is back
                continue
            try:
                if data := loan.receive(budget.read_size):
                    if wait := loan.handler(data):
                        self._wake(fileno, outcome.Value(wait))
                elif data is not None:
                    self._wake(fileno, outcome.Value(None))
            except Exception as error:
                self._wake(fileno, outcome.Error(error))
            else:
                if data and len(data) > _LONG_READ and self._turns.is_long():
                    break
        return [*rest]

    def _wake(self, fileno: int, result: outcome.Outcome[Wait | None]) -> None:
        if loan := self._loans.pop(fileno, None):  # else its handler had it cancelled
            reschedule(loan.reader, result)
            self._woke_a_reader = True
