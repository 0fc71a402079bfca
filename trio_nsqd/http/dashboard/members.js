// What hangs off a queue: a topic's channels, or a channel's consumers.

import { explain, newestOnly } from "./api.js";
import { createForm } from "./create.js";
import { build, make, partsOf, showEach, write } from "./dom.js";
import { count, counted } from "./format.js";
import { unfinished } from "./queue.js";

const MOST_LISTED = 50;

/** Returns a line about those that are not listed. */
function showSome(list, items, how, whenNone) {
  showEach(list, items.slice(0, MOST_LISTED), how);
  if (items.length > MOST_LISTED) return `And ${count(items.length - MOST_LISTED)} more.`;
  return items.length ? "" : whenNone;
}

const CHANNEL = {
  key: ({ queue }) => queue.key,
  create: ({ queue }) => make("li", "", queue.link(), make("div", "quiet")),
  update(item, { figures }) {
    write(item.lastChild, [
      counted(unfinished(figures), "message"),
      counted(figures.dead_count, "dead letter"),
      counted(figures.client_count, "consumer"),
    ].join(" · "));
  },
};

const CONSUMER = {
  key: (client) => client.key,
  create: () => build("consumer").root,
  update(item, client) {
    const parts = partsOf(item);
    write(parts.name, client.client_id);
    write(parts.address, client.remote_address);
    write(parts.agent, client.user_agent);
    write(parts.figures, [
      `RDY ${client.ready_count}`,
      `${count(client.in_flight_count)} in flight`,
      `${count(client.finish_count)} finished`,
      `${count(client.requeue_count)} requeued`,
    ].join(" · "));
  },
};

export function channelList(queue, signal) {
  const [list, rest] = [make("ul"), make("p", "quiet")];
  const none = "No channels yet. The topic keeps its messages for the first.";
  return {
    element: make("div", "", list, rest, createForm(queue.name, signal).element),
    show: ({ channels }) => write(rest, showSome(list, channels, CHANNEL, none)),
  };
}

export function consumerList(queue, signal) {
  const [list, rest] = [make("ul"), make("p", "quiet")];
  const nextSignal = newestOnly(signal);
  return {
    element: make("div", "", list, rest),
    async show() {
      try {
        const { clients } = await queue.figures({ include_clients: true }, { signal: nextSignal() });
        // A client has no unique name: those on a unix socket even share their address.
        const keyed = clients.map((client, index) => ({ ...client, key: `${index}` }));
        write(rest, showSome(list, keyed, CONSUMER, "No consumer is connected."));
      } catch (error) {
        write(rest, explain(error, "list the consumers") || rest.textContent);
      }
    },
  };
}
