// Lines of recent history.

import { build, write } from "./dom.js";
import { count, duration, rate } from "./format.js";

/** Draws one figure of each point on each of the svg's polylines, to one scale. Returns that scale. */
export function draw(svg, history, figures) {
  const peak = Math.max(0, ...figures.flatMap((figure) => history.map((point) => point[figure] ?? 0)));
  const end = history.at(-1).time;
  const span = Math.max(end - history[0].time, 1000);
  figures.forEach((figure, index) => {
    const place = (point) => `${100 - (100 * (end - point.time)) / span},${100 - (100 * point[figure]) / (peak || 1)}`;
    const points = history.filter((point) => point[figure] !== undefined).map(place);
    svg.children[index].setAttribute("points", points.join(" "));
  });
  return { peak, seconds: span / 1000 };
}

/** A plot of the depth beside one of the rates. */
export function plots({ hasDone, note = "" }) {
  const parts = build("plots");
  parts.doneLabel.hidden = !hasDone;
  parts.note.textContent = note;
  return {
    element: parts.root,
    show(history, depth) {
      const depths = draw(parts.depthLines, history, ["depth"]);
      const rates = draw(parts.rateLines, history, ["in", "done"]);
      write(parts.depth, count(depth));
      write(parts.in, rate(history.at(-1).in) || "–");
      write(parts.done, rate(history.at(-1).done) || "–");
      write(parts.span, `last ${duration(Math.round(depths.seconds))}`);
      write(parts.depthPeak, `peak ${count(depths.peak)}`);
      write(parts.ratePeak, `peak ${rate(rates.peak)}`);
    },
  };
}
