"""What one seed changes in the process for as long as it runs: bounds, the scheduler and the log."""

import logging
from contextlib import ExitStack, contextmanager
from unittest import mock

import trio

from trio_nsqd import budget
from trio_nsqd.disk import health
from trio_nsqd.log import cache, journal, spiller
from trio_nsqd.log.log import Log
from trio_nsqd.logger import logger

# Each is tiny for a third of the seeds, so that a few hundred messages reach it.
_TINY = [
    [(cache, "CAPACITY", 1000)],
    [(spiller, "MOST_WEIGHT", 4000), (journal, "FILE_SIZE", 1000)],
    [(budget, "LIMIT", 2000), (budget, "SMALL", 200)],
]
# Calls that show that those bounds were reached.
_COUNTED = [
    (Log, "read_soon", "reads that were waited for", lambda log: True),
    (spiller.Spiller, "wait_for_room", "waits for journal space", lambda self: not self.has_room()),
    (budget.Claim, "wait", "waits for memory", lambda claim: claim.must_wait),
]


def _counting(method, tally, event, counts):
    def counted(self, *arguments):
        tally[event] += counts(self)
        return method(self, *arguments)

    return counted


class Tracebacks(logging.Handler):
    """A bug in a handler only ends its connection, which the model might not notice."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


@contextmanager
def surroundings(rng, tally):
    with ExitStack() as stack:
        for bounds in _TINY:
            for bound in bounds if rng.random() < 1 / 3 else ():
                stack.enter_context(mock.patch.object(*bound))
        for owner, name, event, counts in _COUNTED:
            stack.enter_context(mock.patch.object(owner, name, _counting(getattr(owner, name), tally, event, counts)))
        stack.enter_context(mock.patch.object(health, "_BALLAST_SIZE", 10_000))  # each crash copies it
        # Trio shuffles its tasks; these are the switches that pytest-trio uses to make that repeatable.
        trio._core._run._r.seed(rng.random())
        stack.enter_context(mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True))
        stack.enter_context(mock.patch.multiple(logger, handlers=[log := Tracebacks()], propagate=False))
        yield
    if log.errors:
        raise AssertionError(f"the daemon logged {log.errors[0]!r}") from log.errors[0]
