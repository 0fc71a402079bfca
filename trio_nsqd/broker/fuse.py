"""A bug in the engine stops the daemon as if it were killed: memory can no longer be trusted, and the disk can."""

import traceback
from types import TracebackType

import trio

_ENGINE = tuple(f"trio_nsqd.{package}." for package in ("broker", "channel", "log", "state", "disk"))


class Fuse:
    """Tasks that call the broker on a client's behalf pass it what they catch, before any other task can run.

    As a context manager it does so for a block, and lets the exception carry on.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery  # that of all the engine's tasks
        self._scope = nursery.cancel_scope

    @property
    def blown(self) -> bool:
        return self._scope.cancel_called

    def blow(self, error: Exception) -> None:
        async def fail() -> None:
            raise error

        if not self.blown:
            self._nursery.start_soon(fail)
            self._scope.cancel()  # at once, so that no checkpoint begins

    def check(self, error: BaseException | None) -> None:
        """Blow if `error` came out of the engine. Its traceback tells, so no entry point can be forgotten."""
        if isinstance(error, Exception):
            modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__))
            if any(module.startswith(_ENGINE) for module in modules):
                self.blow(error)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.check(error)
