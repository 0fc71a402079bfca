"""Percentiles of the time from publish to FIN."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import trio

from trio_nsqd.broker.statistics import Latency, Percentile

if TYPE_CHECKING:
    from ddsketch import DDSketch


def _sketch() -> "DDSketch":
    from ddsketch import DDSketch

    return DDSketch(relative_accuracy=0.01)


class LatencyWindow:
    """As in nsqd, two halves take turns, so it covers between half of `window` and all of it."""

    def __init__(self, window: float) -> None:
        self._half = window / 2
        self._halves: dict[int, DDSketch] = {}

    def _current(self) -> int:
        current = int(trio.current_time() // self._half)
        if current not in self._halves:
            self._halves = {number: half for number, half in self._halves.items() if number == current - 1}
            self._halves[current] = _sketch()
        return current

    def add(self, timestamps: Iterable[tuple[int, int]], now: int) -> None:
        current = self._current()
        for timestamp, count in timestamps:
            self._halves[current].add(max(now - timestamp, 0), count)

    def sketches(self) -> Iterable["DDSketch"]:
        self._current()
        return self._halves.values()


def summarise(windows: Iterable[LatencyWindow | None], quantiles: Sequence[float]) -> Latency:
    sketches = [sketch for window in windows if window for sketch in window.sketches()]
    if not sketches:
        return Latency()
    total = _sketch()
    for sketch in sketches:
        total.merge(sketch)
    percentiles = [Percentile(quantile, int(total.get_quantile_value(quantile) or 0)) for quantile in quantiles]
    return Latency(int(total.count), percentiles)
