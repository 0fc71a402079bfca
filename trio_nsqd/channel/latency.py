"""Percentiles of the time from publish to FIN."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from trio_nsqd.model.instant import Instant
from trio_nsqd.model.statistics import Latency, Percentile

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

    def _current(self, now: Instant) -> int:
        current = int(now.seconds // self._half)
        if current not in self._halves:
            self._halves = {number: half for number, half in self._halves.items() if number == current - 1}
            self._halves[current] = _sketch()
        return current

    def add(self, timestamps: Iterable[tuple[int, int]], now: Instant) -> None:
        current = self._current(now)
        for timestamp, count in timestamps:
            self._halves[current].add(max(now.wall_ns - timestamp, 0), count)

    def sketches(self, now: Instant) -> Iterable["DDSketch"]:
        self._current(now)
        return self._halves.values()


def summarise(windows: Iterable[LatencyWindow | None], quantiles: Sequence[float], now: Instant) -> Latency:
    sketches = [sketch for window in windows if window for sketch in window.sketches(now)]
    if not sketches:
        return Latency()
    total = _sketch()
    for sketch in sketches:
        total.merge(sketch)
    percentiles = [Percentile(quantile, int(total.get_quantile_value(quantile) or 0)) for quantile in quantiles]
    return Latency(int(total.count), percentiles)
