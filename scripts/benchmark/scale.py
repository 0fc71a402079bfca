"""Runs the scenarios, and prints their figures at each size side by side."""

from . import costs, crowds, failures, keys, restarts, sizes

SCENARIOS = {
    scenario.__name__.replace("_", "-"): scenario
    for module in (sizes, costs, crowds, restarts, keys)
    for scenario in module.SCENARIOS
}


def report(names, shares):
    headings = [{0.1: "A tenth", 1: "Whole"}.get(share, f"{share:g} times") for share in shares]
    print(f"\n### Scale\n\n| Scenario | Figure | {' | '.join(headings)} |\n|---|---|{'--:|' * len(shares)}", flush=True)
    for name in names:
        title = SCENARIOS[name].__doc__.rstrip(".")
        with failures.reported(title):
            _print_figures(title, [SCENARIOS[name](share) for share in shares])


def _print_figures(title, columns):
    for figure in columns[0]:
        cells = (f"{column[figure]:,.{(column[figure] < 10) + (column[figure] < 1)}f}" for column in columns)
        print(f"| {title} | {figure} | {' | '.join(cells)} |", flush=True)
        title = ""
