"""The entry point. It imports only what was asked for: typer alone would add a third to the daemon's start."""

import gc
import io
import os
import platform
import sys
from functools import partial
from typing import NoReturn

from trio_nsqd.cli import flags
from trio_nsqd.cli.errors import ToolError, UsageError
from trio_nsqd.logger import printable
from trio_nsqd.options import StartupError
from trio_nsqd.version import NSQ_RELEASE, VERSION


def _run(arguments: list[str]) -> None:
    has_command = bool(arguments) and not arguments[0].startswith("-")
    if not has_command:
        arguments = flags.normalise(arguments)
    if has_command or arguments == ["--help"]:
        from trio_nsqd.cli import commands

        commands.run(arguments)
    elif arguments == ["--version"]:
        # Clients' test harnesses match the start of this line against nsqd's.
        print(f"nsqd v{NSQ_RELEASE}-compatible (built w/python{platform.python_version()}): trio-nsqd v{VERSION}")
    else:
        from trio_nsqd.cli.serve import serve

        sys.exit(serve(partial(flags.load, arguments)))


def _fail(reason: object, status: int) -> NoReturn:
    print(f"trio-nsqd: {printable(str(reason))}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a message body must not crash an ASCII terminal
    try:
        try:
            _run(sys.argv[1:])
        finally:
            gc.freeze()  # else collecting the imported modules at exit takes a tenth of a short command's time
            print(end="", flush=True)  # so that output which cannot be written fails here, and not in Python's exit
    except UsageError as error:
        _fail(error, 2)
    except (StartupError, ToolError) as error:
        _fail(error, 1)
    except OSError as error:  # most often the output is on a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else Python tries the unwritten part again as it exits
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            sys.exit(1)
        _fail(error, 1)
