"""The ratios as an SVG bar chart, on a log scale around 1x."""

import itertools
import math
from html import escape

from .compare import MATCHES, times

WIDTH, LEFT, ROW = 900, 385, 19
LOW, HIGH = 0.1, 1000
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1b2330 } .title { font-weight: 700; font-size: 13px }
line { stroke: #d9dee5 } .even, .target { stroke: #1b2330 } .target { stroke-width: 2 }
.faster { fill: #1760d0 } .slower { fill: #d9730d }
"""


def _x(ratio):
    return round(LEFT + (WIDTH - LEFT - 30) * math.log(min(max(ratio, LOW), HIGH) / LOW) / math.log(HIGH / LOW), 1)


def draw(rows):
    parts, y = [], 34
    for key, group in itertools.groupby((row for row in rows if "ratio" in row), lambda row: row["match"]):
        y += ROW + 10
        parts.append(f'<text class="title" x="10" y="{y}">{escape(MATCHES[key].title)}</text>')
        for row in group:
            y += ROW
            start, end = sorted([_x(1), _x(row["ratio"])])
            kind, mark = "faster" if row["ratio"] >= 1 else "slower", _x(row["target"] or 1)
            parts += [
                f'<text x="{LEFT - 6}" y="{y}" text-anchor="end">{escape(row["title"])}</text>',
                f'<rect class="{kind}" x="{start}" y="{y - 11}" width="{end - start:.1f}" height="13"/>',
                f'<line class="target" x1="{mark}" x2="{mark}" y1="{y - 13}" y2="{y + 4}"/>' * bool(row["target"]),
                f'<text x="{max(end, mark) + 6}" y="{y}">{times(row["ratio"])}x</text>',
            ]
    grid = [
        f'<line class="{"even" * (ratio == 1)}" x1="{_x(ratio)}" x2="{_x(ratio)}" y1="44" y2="{y + 10}"/>'
        f'<text x="{_x(ratio)}" y="38" text-anchor="middle">{ratio}x</text>'
        for ratio in (0.1, 1, 10, 100, 1000)
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 20}" '
            f'viewBox="0 0 {WIDTH} {y + 20}">',
            f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
            '<text class="title" x="10" y="18">trio-nsqd as a multiple of nsqd. Right of 1x is better; '
            "a black tick is the target.</text>",
            *grid,
            *filter(None, parts),
            "</svg>\n",
        ]
    )
