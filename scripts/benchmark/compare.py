"""Servers side by side: alternating runs, and Markdown tables of their medians."""

import statistics
from functools import partial

import attrs

from . import failures, trial

_DURABLE = ("redis", "strict")  # the peers that make the promise of our defaults


@attrs.frozen
class Row:
    table: str
    name: str
    work: object
    results: dict  # by the peer's name, one for each run

    def values(self, peer, field=None):
        return [getattr(result, field or self.work.figure) for result in self.results[peer]]

    def ratios(self, peer, baseline):
        """One for each run, if this is a row of rates and both took part."""
        if self.work.figure != "rate" or not {peer, baseline} <= self.results.keys():
            return []
        return [mine / theirs for mine, theirs in zip(self.values(peer), self.values(baseline), strict=True)]


class Comparison:
    def __init__(self, runs, seconds, profiler):
        self._runs, self._seconds, self._profiler = runs, seconds, profiler
        self._measured = {}
        self.rows = []

    def print_table(self, title, workloads, peers):
        peers = [peer for peer in peers if any(map(peer.can_do, workloads.values()))]
        columns = _columns(next(iter(workloads.values())).figure, peers)
        print(f"\n### {title}\n\n| Work | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}", flush=True)
        for name, work in workloads.items():
            with failures.reported(work.title):
                row = Row(title, name, work, self._measure(work, tuple(peer for peer in peers if peer.can_do(work))))
                self.rows.append(row)
                print(f"| {work.title} | {' | '.join(cell(row) for cell in columns.values())} |", flush=True)

    def _measure(self, work, peers):
        if (work, peers) not in self._measured:
            results = {peer.name: [] for peer in peers}
            for turn in range(self._runs):
                for peer in peers[:: -1 if turn % 2 else 1]:
                    profiler = self._profiler if peer.name in ("sync", "write") else None
                    results[peer.name].append(trial.run(work, peer, self._seconds, profiler))
            self._measured[work, peers] = results
        return self._measured[work, peers]


def _columns(figure, peers):
    """Each column's heading, and the function that makes its cell from a row."""
    names = [peer.name for peer in peers]
    columns = {peer.title: partial(_figure_cell, peer) for peer in peers}
    if figure == "rate":
        for peer in peers:
            if peer.name in _DURABLE and "sync" in names:
                columns[f"Defaults ÷ {peer.title}"] = lambda row, name=peer.name: (
                    _ratio(row.ratios("sync", name)) or "-"
                )
        columns["CPU µs a message"] = partial(_each, names, lambda r: r.cpu_share / r.rate * 1e6, ".3g")
    if figure == "p99":
        columns["Thousands a second"] = partial(_each, names, lambda r: r.rate / 1000, ".3g")
    columns["Peak MB"] = partial(_each, names, lambda r: r.memory, ".0f")
    if figure != "cpu_share":
        columns["Generator's CPU"] = partial(_each, names, lambda r: r.generator_share, ".0%")
    return columns


def _figure_cell(peer, row):
    if peer.name not in row.results:
        return "-"
    values = row.values(peer.name)
    median = statistics.median(values)
    if row.work.figure == "p99":
        return f"{short(median)} ms{_range(values)}"
    if row.work.figure == "cpu_share":
        return f"{median:.2%}"
    ratio = _ratio(row.ratios(peer.name, "nsqd")) if peer.kind == "trio-nsqd" else ""
    return f"{median / 1000:,.{int(median < 1e5)}f}k" + f", {ratio}" * bool(ratio)


def _each(names, value, spec, row):
    """One figure for each peer, in the order of their columns."""
    results = [row.results[name] for name in names if name in row.results]
    return " / ".join(format(statistics.median(map(value, runs)), spec) for runs in results)


def _ratio(ratios):
    return f"**{short(statistics.median(ratios))}x**{_range(ratios)}" if ratios else ""


def _range(values):
    return f" ({short(min(values))}-{short(max(values))})" if len(values) > 1 else ""


def short(number):
    return f"{number:.0f}" if number >= 20 else f"{number:.1f}" if number >= 3 else f"{number:.2f}"
