"""The benchmark's command line."""

import argparse
import json
import resource
import shutil
import sys
import textwrap
from functools import partial
from pathlib import Path

import attrs

from . import chart, failures, library, peers, plumbing, scale, soak, tools
from .compare import Comparison
from .workloads import TABLES

_HELP = """\
WHAT is one of:
  ROW,ROW            rows or whole tables; with no WHAT, every table but "more"
  PEER,PEER:ROW,ROW  the same with only these peers, beside nsqd: sync (our defaults), write
                     (--ack=write), redis, strict (nsqd syncing each message)
  scale, scale:NAME,NAME
  soak, soak:SECONDS
  tools, tools:LINES
  clients            trio_nsqd.client beside pynsq
  plumbing           the parts that we wrote ourselves, beside Trio's or a library's
"""


def _parser():
    lists = {key: table.rows for key, table in TABLES.items()} | {"scale": scale.SCENARIOS}
    wrapper = textwrap.TextWrapper(initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
    listing = [wrapper.fill(f"{key}: {', '.join(names)}") for key, names in lists.items()]
    parser = argparse.ArgumentParser(
        "scripts/bench",
        description="Measure trio-nsqd. Run nothing else meanwhile.",
        epilog="\n".join([_HELP, "The tables and their rows:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("what", nargs="*", default=[""], metavar="WHAT")
    add("--runs", type=_positive(int), default=3, help="of each server, alternating (default 3)")
    add("--seconds", type=_positive(float), default=1.3, help="of load in a run, after its warm-up (default 1.3)")
    add("--other", type=_program, metavar="PROGRAM", help="another trio-nsqd, to compare as well")
    add("--profile", metavar="COMMAND", help="runs during our daemon's load, then gets SIGINT; {pid} is the daemon")
    add("--size", type=_positive(float), help="the one size for scale, such as 0.1 (default: a tenth, then whole)")
    add("--json", type=Path, help="also write every run's figures here")
    add("--chart", type=Path, help="also draw the ratios here, as SVG")
    return parser


def _positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError("it must be more than 0")
        return kind(text)

    return number


def _program(text):
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return path


def _names(text, known, what):
    names = text.split(",") if text else []
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"there is no {what} {unknown[0]!r}; choose from {', '.join(known)}")
    return names


def _tables(what, comparison, other):
    """A call for each table that has a row to measure."""
    peer_names, _, row_names = what.rpartition(":")
    known = [*TABLES, *(name for table in TABLES.values() for name in table.rows)]
    names = _names(row_names, known, "row") or [key for key, table in TABLES.items() if table.usual]
    chosen = peers.find([*(_names(peer_names, peers.NAMES, "peer") or peers.USUAL), "nsqd"], other)
    for key, table in TABLES.items():
        if rows := {name: work for name, work in table.rows.items() if name in names or key in names}:
            yield partial(comparison.print_table, table.title, rows, chosen)


def _plan(arguments, comparison):
    """The calls to make. A mistake in the arguments raises ValueError before any of them starts."""
    steps, used = [], set()
    for what in arguments.what:
        key, _, detail = what.partition(":")
        if key == "scale":
            names = _names(detail, scale.SCENARIOS, "scenario") or scale.SCENARIOS
            steps.append(partial(scale.report, names, [arguments.size] if arguments.size else [0.1, 1]))
            used |= {"size"}
        elif key == "soak":
            steps.append(partial(soak.report, float(detail or 600)))
        elif what == "clients":
            steps.append(partial(library.report, arguments.runs))
            used |= {"runs"}
        elif what == "plumbing":
            steps.append(partial(plumbing.report, arguments.runs))
            used |= {"runs"}
        elif key == "tools":
            steps.append(partial(tools.report, int(detail or tools.LINES), arguments.runs))
            used |= {"runs"}
        else:
            steps += _tables(what, comparison, arguments.other)
            used |= {"runs", "seconds", "other", "profile", "json", "chart"}
    for option, value in vars(arguments).items():
        if option not in {"what", *used} and value != _parser().get_default(option):
            raise ValueError(f"--{option} does not apply to {' '.join(arguments.what) or 'the tables'}")
    return steps


def main():
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    comparison = Comparison(arguments.runs, arguments.seconds, arguments.profile)
    try:
        steps = _plan(arguments, comparison)
    except ValueError as error:
        parser.error(str(error))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        for step in steps:
            step()
    finally:  # an interrupted run keeps what it has
        if arguments.json:
            arguments.json.write_text(json.dumps([attrs.asdict(row) for row in comparison.rows], indent=1))
        if arguments.chart:
            arguments.chart.write_text(chart.draw(comparison.rows))
    if failures.titles:
        sys.exit(f"These failed: {'; '.join(failures.titles)}")


main()
