"""The long run, which `scripts/simulate` starts."""

import argparse
import itertools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from .run import simulate


def outcome(seed, steps):
    try:
        return simulate(seed, steps)
    except Exception as error:
        print(f"seed {seed} failed: {error!r}", flush=True)
        return Counter(failures=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/simulate")
    parser.add_argument("seeds", type=int, nargs="?", default=2000)
    parser.add_argument("first_seed", type=int, nargs="?", default=1000)
    parser.add_argument("steps", type=int, nargs="?", default=400)
    parser.add_argument("--workers", type=int, help="one for each core, unless given")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    with ProcessPoolExecutor(given.workers) as pool:
        total = sum(pool.map(outcome, seeds, itertools.repeat(given.steps)), Counter())
    failures = total.pop("failures", 0)
    for what, count in sorted(total.items()):
        print(f"{count:>11,} {what}")
    print(f"{given.seeds} seeds, {failures} failed")
    sys.exit(failures > 0)
