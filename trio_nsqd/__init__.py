"""NSQ's message daemon, in Python on Trio."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trio_nsqd.daemon import Daemon, open_daemon
    from trio_nsqd.options import Options, StartupError

__all__ = ["Daemon", "Options", "StartupError", "open_daemon"]


def __getattr__(name: str) -> object:
    # pytest imports this package in every run to find the fixture, so it must cost nothing until used.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("trio_nsqd.daemon"), name)
