// A queue is a topic or a channel. This is how one is named, in a request, in a link and in a sentence.

import * as api from "./api.js";
import { make } from "./dom.js";

export class Queue {
  constructor(topic, channel) {
    this.kind = channel ? "channel" : "topic";
    this.name = channel || topic;
    this.query = channel ? { topic, channel } : { topic };
    this.key = channel ? `${topic}:${channel}` : topic;
    this.label = channel ? `channel ${channel} of ${topic}` : `topic ${topic}`;
  }

  static fromKey(key) {
    return new Queue(...key.split(":"));
  }

  get topic() {
    return new Queue(this.query.topic);
  }

  get href() {
    return `#${encodeURIComponent(this.key)}`;
  }

  link() {
    return Object.assign(make("a", "", this.name), { href: this.href, ariaLabel: this.label });
  }

  get(verb, query, options) {
    return api.get(`${this.kind}/${verb}`, { ...this.query, ...query }, options);
  }

  post(verb, query, options) {
    return api.post(`${this.kind}/${verb}`, { ...this.query, ...query }, options);
  }

  /** Its part of /stats as of now, where the page's figures may be seconds old. */
  async figures(query, options) {
    const topic = (await api.stats({ ...this.query, ...query }, options)).topics?.[0];
    const figures = this.kind === "topic" ? topic : topic?.channels[0];
    if (!figures) throw new api.Failure(`the ${this.kind} no longer exists`, 404);
    return figures;
  }
}

/** How many messages a channel has yet to see finished, dead letters aside. */
export function unfinished(figures) {
  return figures.depth + figures.in_flight_count + figures.deferred_count;
}

export function sum(items, figure) {
  return items.reduce((total, item) => total + (figure(item) ?? 0), 0);
}
