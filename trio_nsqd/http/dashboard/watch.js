// Keeps the snapshot fresh, and notices when the daemon stops answering.

import * as api from "./api.js";
import { Snapshot } from "./snapshot.js";

const SHORTEST_REST_MS = 1000;
const LONGEST_REST_MS = 5000;
const SILENCE_MS = 2000;

let listener;
let snapshot;
let lastLook = Promise.resolve();

/** Returns how long the daemon took to answer, or 0 if it failed to. */
async function look() {
  const started = performance.now();
  const alarm = setTimeout(listener.onSilence, SILENCE_MS);
  const answer = await api.stats().catch((failure) => failure);
  clearTimeout(alarm);
  if (answer instanceof api.Failure) {
    listener.onSilence(answer);
    return 0;
  }
  snapshot = new Snapshot(answer, performance.now(), snapshot);
  listener.onSnapshot(snapshot);
  return performance.now() - started;
}

/** Shows figures from after this call. Looks take turns, so an older answer never replaces a newer one. */
export function refresh() {
  lastLook = lastLook.then(look).catch(reportError);
  return lastLook;
}

export async function watch(onSnapshot, onSilence) {
  listener = { onSnapshot, onSilence };
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    const took = document.hidden && snapshot ? 0 : await refresh();
    // With thousands of topics a snapshot is real work for the daemon, so ask less often.
    const rest = Math.min(Math.max(SHORTEST_REST_MS, 5 * (took ?? 0)), LONGEST_REST_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}
