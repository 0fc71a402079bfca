"""trio-nsqd beside nsqd: alternating runs, and the median of their ratios."""

import os
import statistics
import sys
import tempfile
import time

import attrs

from .servers import OURS, nsq_program
from .workloads import WORKLOADS, run

_LEAST = [sys.executable, "-m", "benchmark.least"]
_STRICT_COUNT = 6400  # nsqd needs minutes for the full count when it syncs each message


@attrs.frozen
class Match:
    title: str
    ours: tuple
    theirs: tuple
    targets: dict  # by workload; None where there is none
    program: list = OURS


_SHAPES = dict.fromkeys(["odd", "small", "rdy20", "shared", "many", "mixed", "tracked", "kilobytes"], 1.5)

MATCHES = {
    "write": Match(
        "--ack=write, against nsqd's defaults",
        ("--ack=write",),
        (),
        {"mpub": 4, "pipelined": 5, "drain": 5, "drain-singles": 2, "through": 2, "channels": 3}
        | {
            "configured": None,
            "tls": 1.5,
            "snappy": 1.5,
            "deflate": 1.5,
            "auth": None,
            "requeue": 1,
            "deferred": 1,
            "producers": 1,
        }
        | {"rdy1": 0.8, "large": 0.7, "http": 0.7, "http-auth": None, "http-mpub": None, "lone": 0.6, "latency": 50},
    ),
    "timer": Match(
        "--ack=write, against nsqd with --output-buffer-timeout=5ms",
        ("--ack=write",),
        ("--output-buffer-timeout=5ms",),
        {"latency": None},
    ),
    "sync": Match(
        "Our defaults (--ack=sync), against nsqd's defaults",
        (),
        (),
        {"mpub": 1.5, "pipelined": 2, "through": 0.8, "channels": 2}
        | dict.fromkeys(["producers", "large", "http", "lone", "latency"]),
    ),
    "strict": Match(
        "Our defaults, against nsqd with --mem-queue-size=0 --sync-every=1",
        (),
        ("--mem-queue-size=0", "--sync-every=1"),
        {"mpub": 200, "producers": 25, "topics": 2, "lone": 1.5},
    ),
    "shapes": Match(
        "Other shapes: --ack=write, against nsqd's defaults", ("--ack=write",), (), _SHAPES | {"pipelined-through": 1}
    ),
}
_TARGETS = MATCHES["write"].targets | _SHAPES
MATCHES["floor"] = Match(
    "The least broker, with a write before each OK, against nsqd's defaults",
    ("--ack=write",),
    (),
    {
        name: _TARGETS[name]
        for name in ["through", "tls", "snappy", "producers", "rdy1", "large", "small", "rdy20", "many", "kilobytes"]
    },
    _LEAST,
)
MATCHES["strict-floor"] = attrs.evolve(
    MATCHES["strict"],
    title="The least broker, with a sync before each OK",
    ours=("--ack=sync",),
    targets={"lone": None},
    program=_LEAST,
)


def bare_sync_rate(count=5000):
    """Appends of one message's size a second, each followed by fdatasync, where the daemons keep their data."""
    with tempfile.TemporaryFile(buffering=0) as file:
        started = time.perf_counter()
        for _ in range(count):
            file.write(bytes(234))
            os.fdatasync(file.fileno())
        return count / (time.perf_counter() - started)


def measure(key, name, runs):
    """One row. Without nsqd it has our figures alone."""
    match, work, nsqd = MATCHES[key], WORKLOADS[name], nsq_program("nsqd")
    their_work = attrs.evolve(work, count=_STRICT_COUNT) if "strict" in key else work
    ours, theirs, bare = [], [], []
    sides = [lambda: ours.append(run(work, [*match.program, *match.ours], True))]
    if nsqd:
        sides.append(lambda: theirs.append(run(their_work, [nsqd, *match.theirs], False)))
    if "strict" in key and name == "lone":
        sides.append(lambda: bare.append(bare_sync_rate()))
    for turn in range(runs):
        for side in sides[:: -1 if turn % 2 else 1]:
            side()

    def medians(results):
        return {field: statistics.median(getattr(r, field) for r in results) for field in attrs.asdict(results[0])}

    row = {"match": key, "name": name, "title": work.title, "target": match.targets.get(name), "ours": medians(ours)}
    if theirs:
        ratios = [
            (mine.value / peer.value) ** (-1 if work.rate else 1) for mine, peer in zip(ours, theirs, strict=True)
        ]
        row |= {"theirs": medians(theirs), "ratio": statistics.median(ratios), "range": (min(ratios), max(ratios))}
    if bare:
        share = statistics.median(mine.value / rate for mine, rate in zip(ours, bare, strict=True))
        row["note"] = (
            f"A bare write-and-sync loop made {statistics.median(bare):,.0f} a second; this is {share:.0%} of it."
        )
    return row


def header(key):
    name = "Least" if MATCHES[key].program is _LEAST else "trio-nsqd"
    return (
        f"| Work | {name} | nsqd | Ratio (range) | Target | CPU µs/msg | Peak MB | Generator busy |\n"
        "|---|--:|--:|--:|--:|--:|--:|--:|"
    )


def times(ratio):
    return f"{ratio:.0f}" if ratio >= 20 else f"{ratio:.1f}" if ratio >= 3 else f"{ratio:.2f}"


def table_line(row):
    """Paired figures are ours, then nsqd's."""
    sides = [row[side] for side in ("ours", "theirs") if side in row]
    timed = WORKLOADS[row["name"]].rate
    values = [f"{s['value']:.2f} ms" if timed else f"{s['value'] / 1000:,.{int(s['value'] < 1e5)}f}k" for s in sides]
    ratio = target = "-"
    if "ratio" in row:
        ratio = f"**{times(row['ratio'])}x** ({'-'.join(map(times, row['range']))})"
        if row["target"]:
            target = f"{row['target']}x" + " missed" * (row["ratio"] < row["target"])
    pairs = [
        " / ".join(format(s[f], spec) for s in sides)
        for f, spec in (("cpu", ".2f"), ("memory", ".0f"), ("busy", ".0%"))
    ]
    return f"| {' | '.join([row['title'], *[*values, '-'][:2], ratio, target, *pairs])} |"
