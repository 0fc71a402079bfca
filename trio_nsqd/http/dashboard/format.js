// Figures, as people read them.

const exact = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const SIZES = [[2 ** 40, "TB"], [2 ** 30, "GB"], [2 ** 20, "MB"], [2 ** 10, "KB"]]; // as the daemon's settings count
const SPANS = [[86400, "d"], [3600, "h"], [60, "min"]];

/** A count short enough for a table, or nothing for a figure that a queue does not have. */
export function count(number) {
  if (number === undefined) return "";
  return number < 1e5 ? exact.format(Math.round(number)) : compact.format(number);
}

export function rate(perSecond) {
  return perSecond > 0 && perSecond < 0.95 ? perSecond.toFixed(1) : count(perSecond);
}

/** An exact count with its noun: "1 message", "1,200 messages". */
export function counted(number, noun) {
  return `${exact.format(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function bytes(number) {
  const [size, unit] = SIZES.find(([size]) => number >= size) ?? [1, "B"];
  return `${Number((number / size).toFixed(number < 10 * size ? 1 : 0))} ${unit}`;
}

export function duration(seconds) {
  const [size, unit] = SPANS.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(seconds < 10 ? 1 : 0))} ${unit}`;
}

export function moment(nanoseconds) {
  return new Date(nanoseconds / 1e6).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

export function sentence(text) {
  return text[0].toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
}
