// What the page knows: the latest /stats, with the recent history of each queue and of their total.

import { Queue, sum } from "./queue.js";

const POINTS = 90;
const CLOSEST_POINTS_MS = 900;
const RATE_OVER_MS = 2500; // clients answer in bursts, so over less time a steady rate would jump about

/** The history with one more point, which has the rates since a point that is old enough. */
function extended(history, time, { depth, message_count: received, finish_count: finished }) {
  const base = history.findLast((point) => time - point.time >= RATE_OVER_MS) ?? history[0];
  const point = { time, depth, received, finished };
  if (base && time - base.time >= CLOSEST_POINTS_MS) {
    const perSecond = (counter) => (1000 * Math.max(point[counter] - base[counter], 0)) / (time - base.time);
    point.in = perSecond("received");
    if (finished !== undefined) point.done = perSecond("finished");
  }
  return [...history.slice(1 - POINTS), point];
}

/** Each channel finishes its own copy of a message, so a publish comes "in" once for each channel. */
function total(topics, time) {
  const channels = topics.flatMap((topic) => topic.channels);
  const latest = ({ history }) => history.at(-1);
  return {
    time,
    depth: sum([...topics, ...channels], ({ figures }) => figures.depth),
    in: sum(topics, (topic) => (latest(topic).in ?? 0) * Math.max(topic.channels.length, 1)),
    done: sum(channels, (channel) => latest(channel).done),
  };
}

export class Snapshot {
  /** Each entry is { queue, figures, history }, with `channels` for a topic and `parent` for a channel. */
  entries = new Map();

  constructor(stats, time, before) {
    if (before?.stats.start_time !== stats.start_time) before = undefined; // counters start again with the daemon
    // The extra look that follows an action brings new figures, but no new point.
    const isPoint = !before || time - before.history.at(-1).time >= CLOSEST_POINTS_MS;
    const enter = (queue, figures, parent) => {
      const known = before?.entries.get(queue.key)?.history;
      const history = isPoint || !known ? extended(known ?? [], time, figures) : known;
      const entry = { queue, figures, history, parent };
      this.entries.set(queue.key, entry);
      return entry;
    };

    this.stats = stats;
    this.topics = stats.topics.map((figures) => {
      const topic = enter(new Queue(figures.topic_name), figures);
      const enterChannel = (channel) => enter(new Queue(figures.topic_name, channel.channel_name), channel, topic);
      topic.channels = figures.channels.map(enterChannel);
      return topic;
    });
    const now = total(this.topics, time);
    if (!before) this.history = [{ time, depth: now.depth }];
    else this.history = isPoint ? [...before.history.slice(1 - POINTS), now] : before.history;
    this.depth = now.depth;
    this.dead = sum([...this.entries.values()], ({ figures }) => figures.dead_count);
  }
}
