"""`trio-nsqd COMMAND` in a process of its own, forked from one that has done the imports.

Importing is most of a short command's time, and the tests run hundreds. The docs' examples start commands afresh.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_OURS = [f"trio_nsqd.{name}" for name in ("cli.commands", "cli.main", "client", "daemon")]
_FORKS.set_forkserver_preload([*_OURS, "typer._adapters"])  # typer's slowest part, in the versions that have it


def _main(arguments, environ, stdin, stdout, stderr):
    from trio_nsqd.cli.main import main

    signal.alarm(60)
    os.environ.clear()
    os.environ.update(environ)
    os.dup2(stdin.fileno(), 0)
    for number, path in (1, stdout), (2, stderr):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv, sys.stdin = ["trio-nsqd", *arguments], os.fdopen(0)
    main()


def run(arguments, stdin):
    """Its status, output and errors. Its input is a pipe."""
    theirs, ours = _FORKS.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        with theirs:
            process = _FORKS.Process(target=_main, args=(arguments, dict(os.environ), theirs, *outputs))
            process.start()
        with ours, suppress(BrokenPipeError), open(ours.fileno(), "wb", closefd=False) as pipe:
            pipe.write(stdin)
        process.join()
        return process.exitcode, *(path.read_bytes() for path in outputs)
