"""A daemon in a thread of its own."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import trio

from trio_nsqd.daemon import Daemon, Options, open_daemon

T = TypeVar("T")


class DaemonThread:
    """It is serving once it has been made. Any thread may call it, even one that runs an event loop."""

    def __init__(self, options: Options) -> None:
        self._started: Future[Daemon] = Future()
        self._ended: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, args=[options], name="trio-nsqd", daemon=True)
        self._thread.start()
        self.daemon = self.result(self._started)

    def _run(self, options: Options) -> None:
        try:
            self._ended.set_result(trio.run(self._serve, options))
        except BaseException as error:
            self._ended.set_exception(error)

    async def _serve(self, options: Options) -> None:
        self._token = trio.lowlevel.current_trio_token()
        async with open_daemon(options) as daemon, trio.open_nursery() as self._calls:
            self._started.set_result(daemon)
            await trio.sleep_forever()

    def submit(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        """Start `function` on the daemon's event loop."""
        future: Future[T] = Future()

        async def call() -> None:
            try:
                future.set_result(await function())
            except Exception as error:
                future.set_exception(error)

        if not self._ended.done():
            self._token.run_sync_soon(self._calls.start_soon, call)
        return future

    def result(self, future: Future[T]) -> T:
        """Wait for `future`. If the daemon ends first, raise why."""
        wait([future, self._ended], return_when="FIRST_COMPLETED")
        if not future.done():
            raise self._ended.exception() or RuntimeError("the daemon has stopped")
        return future.result()

    def call(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return self.result(self.submit(call))

    def stop(self) -> None:
        """Stop cleanly. Raises what the daemon died of, if it did."""
        if not self._ended.done():
            self._token.run_sync_soon(self._calls.cancel_scope.cancel)
        self._thread.join()
        self._ended.result()
