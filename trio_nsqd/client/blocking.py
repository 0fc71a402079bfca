"""Publishing from code that has no event loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Self, Unpack

from trio_nsqd.client.errors import Unavailable
from trio_nsqd.client.publish import Body, Publish, several
from trio_nsqd.client.sender import DEFAULT_TIMEOUT, Sender
from trio_nsqd.client.settings import Addresses, ConnectionOptions, Settings, listed


class _Worker:
    """A thread that runs one process's sender, from the first publish until it is stopped."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._lock = threading.RLock()  # the collector may call `stop` at any point
        self._thread = threading.Thread(target=self._run, name="trio-nsqd producer", daemon=True)
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._calls: asyncio.Queue[Publish | None] = asyncio.Queue()  # None stops it
        self._stopped = False

    def _run(self) -> None:
        try:
            with asyncio.Runner() as runner:
                self._loop.set_result(runner.get_loop())
                runner.run(self._serve())
        except BaseException as error:
            if self._loop.done():
                raise
            self._loop.set_exception(error)  # out of descriptors, say

    async def _serve(self) -> None:
        async with self._sender.running():
            while publish := await self._calls.get():
                self._sender.submit(publish)

    def submit(self, publish: Publish) -> None:
        with self._lock:
            if self._stopped:
                raise Unavailable("the producer is closed")
            if self._thread.ident is None:
                self._thread.start()
            self._loop.result().call_soon_threadsafe(self._calls.put_nowait, publish)

    def stop(self) -> None:
        with self._lock:
            if self._thread.is_alive() and not self._stopped:
                self._loop.result().call_soon_threadsafe(self._calls.put_nowait, None)
            self._stopped = True

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()


def _stop_own(workers: dict[int, _Worker]) -> None:
    if worker := workers.get(os.getpid()):
        worker.stop()


class BlockingProducer:
    """`Producer` for threads, with the same arguments, promises and errors. Make one, and share it.

    It starts a thread and connects at its first publish, and again in each process forked from this one.
    """

    def __init__(
        self, nsqd: Addresses, *, timeout: float = DEFAULT_TIMEOUT, **options: Unpack[ConnectionOptions]
    ) -> None:
        self._new_sender: Callable[[], Sender] = partial(Sender, listed(nsqd), timeout, Settings(**options))
        # By process. A child keeps its parent's worker untouched, since closing it would break the parent's socket.
        self._workers: dict[int, _Worker] = {}
        self._worker()  # which checks the arguments
        weakref.finalize(self, _stop_own, self._workers).atexit = False

    def _worker(self) -> _Worker:
        pid = os.getpid()
        return self._workers.get(pid) or self._workers.setdefault(pid, _Worker(self._new_sender()))

    def publish(self, topic: str, body: Body, *, delay: float = 0) -> None:
        """Publish one message, to be delivered after `delay` seconds."""
        self._publish(topic, [body], delay)

    def publish_many(self, topic: str, bodies: Iterable[Body]) -> None:
        """Publish all of `bodies` or none. Together they must fit the daemon's `--max-body-size`."""
        self._publish(topic, several(bodies), 0)

    def _publish(self, topic: str, bodies: list[Body], delay: float) -> None:
        settled = threading.Event()
        publish = Publish(topic, bodies, delay, settled.set)
        self._worker().submit(publish)
        settled.wait()
        publish.check()

    def close(self) -> None:
        """Wait for the publishes under way, and end the thread. A program may exit without this."""
        worker = self._worker()
        worker.stop()
        worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
