"""The benchmark's command line."""

import argparse
import json
import sys
from pathlib import Path

from . import chart, compare, scale, soak, tools
from .servers import nsq_program
from .workloads import WORKLOADS

REPORTS = {"scale": scale, "soak": soak, "tools": tools}


def main():
    parser = argparse.ArgumentParser("scripts/bench", description="Measure trio-nsqd. Run nothing else meanwhile.")
    parser.add_argument(
        "what",
        nargs="*",
        default=list(compare.MATCHES),
        help=f"any of {', '.join(compare.MATCHES)} (the default: all these); one workload of one, as in write:mpub; "
        "or scale, scale:NAME, soak or tools",
    )
    parser.add_argument("--runs", type=int, default=5, help="of each daemon, alternating (default 5)")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("--chart", type=Path, help="also draw the ratios here, as SVG")
    arguments = parser.parse_args()
    if not nsq_program("nsqd"):
        print("no nsqd in $NSQ_BIN or on PATH, so there are no ratios", file=sys.stderr)

    rows = []
    for what in arguments.what:
        key, _, names = what.partition(":")
        if key in REPORTS:
            REPORTS[key].report(names, arguments.runs)
            continue
        if key not in compare.MATCHES or not set(filter(None, names.split(","))) <= set(WORKLOADS):
            parser.error(f"unknown {what!r}; the workloads are {', '.join(WORKLOADS)}")
        print(f"\n### {compare.MATCHES[key].title}\n\n{compare.header(key)}")
        for name in names.split(",") if names else compare.MATCHES[key].targets:
            rows.append(compare.measure(key, name, arguments.runs))
            print(compare.table_line(rows[-1]), flush=True)
            if "note" in rows[-1]:
                print(f"\n{rows[-1]['note']}")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    if arguments.chart:
        arguments.chart.write_text(chart.draw([row for row in rows if "floor" not in row["match"]]))


main()
