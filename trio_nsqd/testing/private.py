"""What the `nsqd` fixture gives a test."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import anyio.to_thread
import attrs
import sniffio
import trio

from trio_nsqd.client import ConnectionOptions, open_producer
from trio_nsqd.options import Options
from trio_nsqd.testing.received import received
from trio_nsqd.testing.thread import DaemonThread


def _in_event_loop() -> bool:
    try:
        return bool(sniffio.current_async_library())
    except sniffio.AsyncLibraryNotFoundError:
        return False


class PrivateDaemon:
    """A daemon for one test. Its methods are plain calls in any test, but an async test awaits `wait_drained`."""

    def __init__(self, options: Options) -> None:
        self._start(options)

    def _start(self, options: Options) -> None:
        self._thread = DaemonThread(options)
        daemon = self._thread.daemon
        self.tcp_address, self.http_address = daemon.tcp_address, daemon.http_address
        self.https_address = daemon.https_address
        bound = {name: getattr(daemon, name) for name in ("tcp_address", "http_address", "https_address")}
        self._options = attrs.evolve(options, **{name: address for name, address in bound.items() if address})

    def close(self) -> None:
        self._thread.stop()

    def restart(self, **changes: Any) -> None:
        """Stop cleanly, and start again with the same addresses and data, and any changes to the options."""
        options = attrs.evolve(self._options, **changes)
        self._thread.stop()
        self._start(options)

    def publish(self, topic: str, *bodies: bytes, delay: float = 0, **options: Unpack[ConnectionOptions]) -> None:
        """Publish each of `bodies` in turn. Raises as the client does."""

        async def publish() -> None:
            once: ConnectionOptions = {"fail_fast": True, **options}
            async with open_producer(self.tcp_address, **once) as producer:
                for body in bodies:
                    await producer.publish(topic, body, delay=delay)

        self._thread.result(self._thread.submit(publish))

    def received(self, topic: str, **options: Unpack[ConnectionOptions]) -> list[bytes]:
        """The bodies published to `topic` so far, in order, be they waiting, deferred or finished."""
        return self._thread.result(
            self._thread.submit(partial(received, self.tcp_address, self.http_address, topic, options))
        )

    def reload(self, options: Options) -> None:
        """Take new certificates, log level, lookupd addresses and topics. On StartupError, nothing has changed."""
        self._thread.call(partial(self._thread.daemon.reload, options))

    def drain(self) -> None:
        """Refuse publishes from now on."""
        self._thread.call(self._thread.daemon.drain)

    @property
    def draining(self) -> bool:
        return self._thread.call(lambda: self._thread.daemon.draining)

    def wait_drained(self, report: Callable[[int], None] = lambda unfinished: None, *, timeout: float = 30) -> Any:
        """Wait until a drain has been asked for and nothing is unfinished, or raise TimeoutError.

        In an async test it returns an awaitable, since the test's own consumers may have to run meanwhile.
        """
        thread = self._thread

        async def wait() -> None:
            with trio.move_on_after(timeout):
                return await thread.daemon.wait_drained(report)
            cause = "messages are unfinished" if thread.daemon.draining else "no drain was asked for"
            raise TimeoutError(f"not drained after {timeout:g} s: {cause}")

        def block() -> None:
            thread.result(thread.submit(wait))

        return anyio.to_thread.run_sync(block, abandon_on_cancel=True) if _in_event_loop() else block()
