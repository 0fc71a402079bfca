// A queue's figures and settings, as a list.

import { make, showEach, write } from "./dom.js";
import { bytes, count, duration } from "./format.js";

function topicFacts(figures) {
  return {
    "On disk": bytes(figures.disk_bytes),
    Refused: count(figures.rejected_count),
    Cap: figures.max_bytes ? `${bytes(figures.max_bytes)}, ${figures.overflow}` : "none",
    Retain: figures.retain_seconds ? duration(figures.retain_seconds) : "off",
  };
}

function channelFacts(figures) {
  return {
    "In flight": count(figures.in_flight_count),
    Deferred: count(figures.deferred_count),
    Dead: count(figures.dead_count),
    Requeued: count(figures.requeue_count),
    "Timed out": count(figures.timeout_count),
    "Max attempts": figures.max_attempts ? count(figures.max_attempts) : "no limit",
    TTL: figures.ttl_seconds ? duration(figures.ttl_seconds) : "none",
  };
}

export function facts() {
  const element = make("dl");
  return {
    element,
    show({ queue, figures }) {
      const all = [
        ["Oldest waiting", figures.depth ? duration(figures.oldest_age_seconds) : "none"],
        ...Object.entries(queue.kind === "topic" ? topicFacts(figures) : channelFacts(figures)),
        ...Object.entries(figures.dropped).map(([cause, n]) => [`Dropped: ${cause.replaceAll("_", " ")}`, count(n)]),
      ];
      showEach(element, all, {
        key: ([label]) => label,
        create: ([label]) => make("div", "", make("dt", "", label), make("dd")),
        update: (fact, [, value]) => write(fact.lastChild, value),
      });
    },
  };
}
