"""The table of commands, and the help."""

import inspect
from collections import Counter
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

import attrs
import typer
from typer.core import TyperCommand, TyperOption

from trio_nsqd import values
from trio_nsqd.cli import data, operate, pub, stat, tail, transfer, unit
from trio_nsqd.cli.errors import UsageError
from trio_nsqd.options import FLAGS, Options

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


class _StrictCommand(TyperCommand):
    """It refuses what typer lets pass in silence: a value that a later one replaces, and an empty one.

    `dump --topic=a --topic=b` would leave `a` out of a backup, and `--tls-cert=$UNSET` would mean no TLS.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, order = self.make_parser(ctx).parse_args([*args])
        for option, times in Counter(order).items():
            if isinstance(option, TyperOption) and not option.is_flag:
                if times > 1 and not option.multiple:
                    raise UsageError(f"{option.opts[0]} is given more than once, but takes one value")
                if given[option.name or ""] == "":
                    raise UsageError(f"{option.opts[0]} is given an empty value")
        return super().parse_args(ctx, args)


def _daemon(
    config: Annotated[str | None, typer.Option(metavar="PATH", help="A config file, in nsqd's TOML.")] = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    **flags: Any,
) -> None:
    """NSQ's message daemon. With no command, it serves.

    Flags take nsqd's names and spellings. Each can also be set in the --config file, or by a variable:
    --data-path is TRIO_NSQD_DATA_PATH. A flag beats a variable, which beats the file.
    """


def _describe(name: str) -> Parameter:
    """One of the daemon's flags, for the help. Typer cannot read Go's spellings, so `flags` parses them."""
    flag, default = FLAGS[name], attrs.fields_dict(Options)[name].default
    help = flag.help + (" May be repeated." if flag.kind.repeats else "")
    if isinstance(default, float):
        help += f"  [default: {values.format_duration(default)}]"
    elif isinstance(default, int | str) and default != "":
        help += f"  [default: {str(default).lower()}]"
    option = typer.Option(f"--{flag.name}", help=help, metavar=flag.kind.metavar, show_default=False)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option])


def run(arguments: list[str]) -> None:
    """Run the command that `arguments` begin with, or show the help."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    if arguments[0] in COMMANDS:  # typer is slow to build a command, so it gets only the one that will run
        app.callback()(lambda: None)
        names = arguments[:1]
    else:
        *own, _ = inspect.signature(_daemon).parameters.values()
        _daemon.__signature__ = inspect.Signature([*own, *map(_describe, FLAGS)])  # type: ignore[attr-defined]
        app.callback(invoke_without_command=True)(_daemon)
        names = list(COMMANDS)
    for name in names:
        app.command(name, cls=_StrictCommand)(COMMANDS[name])
    app(arguments, prog_name="trio-nsqd")
