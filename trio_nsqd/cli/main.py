"""The entry point, and the table of commands."""

import gc
import inspect
import io
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NoReturn

import typer

from trio_nsqd.cli import data, flags, operate, pub, stat, tail, transfer, unit
from trio_nsqd.cli.flags import UsageError
from trio_nsqd.cli.target import ToolError
from trio_nsqd.logger import printable
from trio_nsqd.options import StartupError
from trio_nsqd.version import NSQ_RELEASE, VERSION

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

COMMANDS: dict[str, Callable[..., None]] = {
    "pub": pub.pub,
    "cancel": pub.cancel,
    "tail": tail.tail,
    "stat": stat.stat,
    "peek": operate.peek,
    "dead": operate.dead,
    "discard": operate.discard,
    "seek": operate.seek,
    "dump": transfer.dump,
    "load": transfer.load,
    "move": transfer.move,
    "check": data.check,
    "export": data.export,
    "systemd": unit.systemd,
}


def root(
    context: typer.Context,
    config: Annotated[str | None, typer.Option(metavar="PATH", help="A config file, in nsqd's TOML.")] = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    **given: Any,
) -> None:
    """NSQ's message daemon. With no command, it serves.

    Flags take nsqd's names and spellings. Each can also be set in the --config file, or by a variable:
    --data-path is TRIO_NSQD_DATA_PATH. A flag beats a variable, which beats the file.
    """
    if version:
        # Clients' test harnesses match the start of this line against nsqd's.
        print(f"nsqd v{NSQ_RELEASE}-compatible (built w/python{platform.python_version()}): trio-nsqd v{VERSION}")
    elif context.invoked_subcommand is None:
        from trio_nsqd.cli.serve import serve

        raise typer.Exit(serve(partial(flags.load, given, config)))


def _run(arguments: list[str]) -> None:
    if arguments and arguments[0] in COMMANDS:
        app.callback()(lambda: None)
    else:
        arguments = flags.normalise(arguments)
        *own, _ = inspect.signature(root).parameters.values()
        root.__signature__ = inspect.Signature([*own, *flags.parameters()])  # type: ignore[attr-defined]
        app.callback(invoke_without_command=True)(root)
    for name, command in COMMANDS.items():
        app.command(name)(command)
    app(arguments, prog_name="trio-nsqd")


def _fail(reason: object, status: int) -> NoReturn:
    print(f"trio-nsqd: {printable(str(reason))}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    gc.freeze()  # else collecting the imported modules at exit takes a tenth of a short command's time
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a message body must not crash an ASCII terminal
    try:
        try:
            _run(sys.argv[1:])
        finally:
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
