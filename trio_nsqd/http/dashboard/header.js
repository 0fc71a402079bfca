// The bar that stays at the top: whether the daemon is well, and how many dead letters it has.

import { partsOf, write } from "./dom.js";
import { bytes, counted, duration, sentence } from "./format.js";

const parts = partsOf(document.querySelector("header"));
let answeredAt;

function showHealth(state, tone, explanation = "") {
  write(parts.health, state);
  write(parts.problem, explanation);
  parts.root.dataset.tone = tone;
  document.title = `${tone === "good" ? "" : `${state} · `}trio-nsqd ${location.host}`;
}

export function showSnapshot({ stats, dead }) {
  const draining = stats.draining ? "The daemon refuses publishes, while it is drained or moved." : "";
  if (stats.health !== "OK") {
    const problem = sentence(stats.health.replace("NOK - ", ""));
    showHealth("Unhealthy", "bad", `${problem} ${draining || "Publishes fail until that is fixed."}`);
  } else if (draining) showHealth("Draining", "warn", draining);
  else showHealth("Healthy", "good");

  answeredAt = new Date();
  document.body.classList.remove("stale");
  write(parts.address, location.host);
  write(parts.uptime, `up ${duration(Math.max(Math.round(answeredAt / 1000 - stats.start_time), 0))}`);
  write(parts.disk, `${bytes(stats.disk.used_bytes)} stored, ${bytes(stats.disk.free_bytes)} free`);
  write(parts.dead, counted(dead, "dead letter"));
  parts.dead.hidden = false;
  parts.dead.classList.toggle("bad", dead > 0);
}

/** `failure` is missing while the request is only slow. */
export function showSilence(failure) {
  const cause = failure?.status ? sentence(failure.message) : "The daemon is stopped, stuck or out of reach.";
  const age = answeredAt ? ` These figures are from ${answeredAt.toLocaleTimeString()}.` : "";
  showHealth("Not answering", "bad", cause + age);
  document.body.classList.add("stale");
}

export function onDeadLettersClick(handler) {
  parts.dead.onclick = handler;
}
