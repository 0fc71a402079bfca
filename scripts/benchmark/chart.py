"""The ratios to nsqd as an SVG bar chart, on a log scale around 1x."""

import itertools
import math
import statistics
from html import escape

from .compare import short

WIDTH, LEFT, BAR = 900, 440, 12
GRID = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20)
BARS = {"sync": "defaults", "write": "--ack=write"}
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1b2330 } .title { font-weight: 700; font-size: 13px }
.ratio { font-size: 11px } line { stroke: #d9dee5 } .even { stroke: #1b2330 }
.sync { fill: #1760d0 } .write { fill: #d9730d }
"""


def _x(ratio):
    low, high = GRID[0], GRID[-1]
    return round(LEFT + (WIDTH - LEFT - 45) * math.log(min(max(ratio, low), high) / low) / math.log(high / low), 1)


def _bars(row, y):
    for index, peer in enumerate(BARS):
        if ratios := row.ratios(peer, "nsqd"):
            ratio, top = statistics.median(ratios), y + index * BAR
            start, end = sorted([_x(1), _x(ratio)])
            yield f'<rect class="{peer}" x="{start}" y="{top}" width="{end - start:.1f}" height="{BAR - 1}"/>'
            yield f'<text class="ratio" x="{end + 5:.1f}" y="{top + 10}">{short(ratio)}x</text>'


def draw(rows):
    parts, y = [], 46
    rows = [row for row in rows if any(row.ratios(peer, "nsqd") for peer in BARS)]
    for table, group in itertools.groupby(rows, lambda row: row.table):
        parts.append(f'<text class="title" x="10" y="{y + 20}">{escape(table)}</text>')
        y += 28
        for row in group:
            parts.append(f'<text x="{LEFT - 6}" y="{y + 16}" text-anchor="end">{escape(row.work.title)}</text>')
            parts += _bars(row, y)
            y += 2 * BAR + 7
    grid = [
        f'<line class="{"even" * (ratio == 1)}" x1="{_x(ratio)}" x2="{_x(ratio)}" y1="48" y2="{y}"/>'
        f'<text x="{_x(ratio)}" y="42" text-anchor="middle">{ratio}x</text>'
        for ratio in GRID
    ]
    legend = [
        f'<rect class="{peer}" x="{x}" y="30" width="11" height="11"/><text x="{x + 16}" y="40">{title}</text>'
        for x, (peer, title) in zip((10, 95), BARS.items(), strict=True)
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 10}" '
            f'viewBox="0 0 {WIDTH} {y + 10}">',
            f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
            '<text class="title" x="10" y="18">trio-nsqd as a multiple of nsqd. Right of 1x is faster.</text>',
            *legend,
            *grid,
            *parts,
            "</svg>\n",
        ]
    )
