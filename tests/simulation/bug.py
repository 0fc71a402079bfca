"""An exception at a random line of the engine."""

import linecache
import sys
from contextlib import contextmanager

ENGINE = tuple(f"trio_nsqd.{package}." for package in ("broker", "channel", "log", "state", "disk"))
# The fuse is what is being tested. The scanner's own loop is restarted, and a mailbox is one connection's.
SPARED = ("Fuse.", "Scanner.", "Mailbox.__init__", "Mailbox.put")
# An exception from a trace function at one of these would skip the block's exit, which no real one can.
_BLOCKS = ("with ", "async with ", "try:", "finally:", "except")


class Bug(Exception):
    pass


class Planter:
    """It counts each line once, so that a rare line is as likely to be hit as a hot one."""

    def __init__(self, on_bug):
        self._on_bug, self._seen, self._wanted = on_bug, set(), 0
        self._other_tracer = sys.gettrace()

    def arm(self, lines):
        """Raise `Bug` at the next new line after that many, having passed it to `on_bug`."""
        self._seen, self._wanted = set(), lines + 1
        sys.settrace(self._enter)

    def disarm(self):
        self._wanted = 0
        sys.settrace(self._other_tracer)

    @contextmanager
    def paused(self):
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def _enter(self, frame, event, _):
        in_engine = frame.f_globals.get("__name__", "").startswith(ENGINE)
        return self._step if in_engine and not frame.f_code.co_qualname.startswith(SPARED) else None

    def _step(self, frame, event, _):
        if event == "line" and self._wanted and (place := (frame.f_code.co_filename, frame.f_lineno)) not in self._seen:
            self._seen.add(place)
            handling = sys.exception()  # a bug on top of a disk's fault may stop what makes that fault harmless
            if len(self._seen) >= self._wanted and not (
                handling or linecache.getline(*place).lstrip().startswith(_BLOCKS)
            ):
                self.disarm()
                self._on_bug(bug := Bug(f"planted in {frame.f_code.co_qualname}, line {frame.f_lineno}"))
                raise bug
        return self._step
