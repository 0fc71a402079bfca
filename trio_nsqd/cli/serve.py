"""Running the daemon as a process: signals, systemd, logging and limits."""

import gc
import platform
import resource
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import trio

from trio_nsqd.cli.errors import UsageError
from trio_nsqd.cli.flags import Warn
from trio_nsqd.daemon import Daemon, open_daemon
from trio_nsqd.integrations import systemd
from trio_nsqd.logger import log_to_stderr, logger
from trio_nsqd.options import Options, StartupError


def raise_descriptor_limit() -> None:
    """Allow as many open files as the system will, as Go does."""
    with suppress(ValueError, OSError):
        most = hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        if platform.system() == "Darwin":  # its hard limit is "unlimited", but the kernel has one of its own
            sysctl = subprocess.run(["/usr/sbin/sysctl", "-n", "kern.maxfilesperproc"], capture_output=True)
            most = min(hard, int(sysctl.stdout))
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def serve(load: Callable[[Warn], Options]) -> int:
    """Returns the exit status."""
    warnings: list[str] = []  # kept until the options have said how to log
    options = load(warnings.append)
    log_to_stderr(options.log_level, options.log_format, options.log_prefix)
    for warning in warnings:
        logger.warning(warning)
    raise_descriptor_limit()
    # A collection's pause grows with all that it must look at, and the hot paths make no cycles.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    sys.setswitchinterval(0.002)  # after each system call, the loop may wait this long for a thread to yield the GIL
    try:
        return trio.run(_Process(options, load).run)
    except Exception:
        logger.critical("stopped by a bug in trio-nsqd", exc_info=True)
        return 1


class _Process:
    def __init__(self, options: Options, load: Callable[[Warn], Options]) -> None:
        self._options, self._load = options, load
        self._daemon: Daemon | None = None
        self._running = trio.CancelScope()
        self._terminated = False

    async def run(self) -> int:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._handle, signals)
                nursery.start_soon(systemd.feed_watchdog)
                status = await self._serve()
                nursery.cancel_scope.cancel()
        return status

    async def _serve(self) -> int:
        try:
            sockets = systemd.passed_sockets()
            with self._running:
                async with open_daemon(self._options, sockets=sockets, progress=systemd.still_starting) as daemon:
                    self._daemon = daemon
                    self._ready()
                    await daemon.wait_drained(lambda left: systemd.notify(f"STATUS=Draining: {left} messages left"))
                    if sockets and not self._terminated:
                        await self._stay_drained()
                    self._stop("drained")
        except StartupError as error:
            logger.critical("%s", error)
            systemd.notify(f"STATUS={error}")
            return 1
        logger.info("stopped")
        return 0

    async def _stay_drained(self) -> None:
        """After an exit, systemd would start us again for the next client, and we would take publishes."""
        status = "Drained, and refusing publishes until the service and its socket units are stopped"
        logger.info(status.lower())
        systemd.notify(f"STATUS={status}")
        await trio.sleep_forever()

    def _ready(self) -> None:
        assert self._daemon
        addresses = filter(None, (self._daemon.tcp_address, self._daemon.http_address, self._daemon.https_address))
        systemd.notify("READY=1", f"STATUS=Serving on {', '.join(addresses)}")

    def _stop(self, reason: str) -> None:
        logger.info("stopping: %s", reason)
        systemd.notify("STOPPING=1", "STATUS=Stopping")
        self._running.cancel()

    async def _handle(self, signals: AsyncIterator[int]) -> None:
        async for number in signals:
            daemon = self._daemon
            if number == signal.SIGHUP:
                if daemon and not self._running.cancel_called:
                    self._reload(daemon)
            elif number == signal.SIGTERM and self._options.sigterm == "drain" and daemon and not daemon.draining:
                self._terminated = True
                systemd.notify("STOPPING=1")
                daemon.drain()
            else:
                self._stop(signal.Signals(number).name)

    def _reload(self, daemon: Daemon) -> None:
        if not daemon.draining:  # systemd has been told that we are stopping
            systemd.reloading()
        try:
            daemon.reload(self._load(logger.warning))
        except (UsageError, StartupError) as error:
            logger.error("not reloaded, so the old settings stay: %s", error)
        else:
            logger.info("reloaded certificates, log level, lookupd addresses and topics")
        if not daemon.draining:
            self._ready()
