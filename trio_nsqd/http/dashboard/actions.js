// What can be done to a whole queue. A confirmation counts what is there now, and a result what really went.

import { confirm, onAction } from "./controls.js";
import { build, write } from "./dom.js";
import { counted } from "./format.js";
import { sum, unfinished } from "./queue.js";

async function empty(queue, signal) {
  const isTopic = queue.kind === "topic";
  const before = await queue.figures({}, { signal });
  const amount = isTopic ? before.depth : unfinished(before);
  const inChannels = isTopic ? sum(before.channels, unfinished) : 0;
  const staying = [
    inChannels ? ` Its channels keep their ${counted(inChannels, "message")}: empty each to drop those.` : "",
    before.dead_count ? ` It keeps its ${counted(before.dead_count, "dead letter")}.` : "",
  ].join("");
  const which = isTopic ? "of its own" : "waiting, deferred or in flight";
  if (!amount) return `Nothing was dropped: ${queue.label} has no messages ${which}.${staying}`;

  const consequence = `This drops ${counted(amount, "message")} ${which}, and any that arrive meanwhile.${staying}`;
  await confirm({ question: `Empty ${queue.label}?`, consequence, verb: "Empty" }, signal);
  await queue.post("empty");

  // The reply has no count, and losing sight of the daemon now does not make the action a failure.
  const after = await queue.figures().catch(() => undefined);
  const dropped = after && (after.dropped.emptied ?? 0) - (before.dropped.emptied ?? 0);
  return `Emptied ${queue.label}${after ? `, dropping ${counted(dropped, "message")}` : ""}.${staying}`;
}

async function remove(queue, signal) {
  const figures = await queue.figures({}, { signal });
  const channels = figures.channels ?? [figures];
  const losses = [
    ...(figures.channels ? [counted(channels.length, "channel")] : []),
    counted(sum(channels, unfinished) + (figures.channels ? figures.depth : 0), "message"),
    counted(sum(channels, (channel) => channel.dead_count), "dead letter"),
  ];
  const consumers = counted(sum(channels, (channel) => channel.client_count), "consumer");
  const consequence = `This deletes ${new Intl.ListFormat("en-GB").format(losses)}, and disconnects ${consumers}.`;
  await confirm({ question: `Delete ${queue.label}?`, consequence, verb: "Delete" }, signal);
  await queue.post("delete");
  if (!signal.aborted) location.hash = "";
  return `Deleted ${queue.label}.`;
}

async function requeueDead(queue) {
  const { count } = await queue.post("dead/requeue");
  return `Requeued ${counted(count, "dead letter")} in ${queue.label}.`;
}

async function discardDead(queue, signal) {
  const { dead_count } = await queue.figures({}, { signal });
  const consequence = `This drops ${counted(dead_count, "dead letter")}, and any that die meanwhile.`;
  await confirm({ question: `Discard the dead letters of ${queue.label}?`, consequence, verb: "Discard" }, signal);
  const { count } = await queue.post("dead/empty");
  return `Discarded ${counted(count, "dead letter")} from ${queue.label}.`;
}

export function actions({ queue, signal, onMessagesChanged }) {
  const parts = build("actions");
  let toggle; // "pause" or "unpause": whichever the button says

  onAction(parts.pause, () => `${toggle} ${queue.label}`, async () => {
    const verb = toggle;
    await queue.post(verb);
    return `${verb === "pause" ? "Paused" : "Unpaused"} ${queue.label}.`;
  });
  onAction(parts.delete, () => `delete ${queue.label}`, () => remove(queue, signal));
  for (const [button, attempt, work] of [
    [parts.empty, "empty", empty],
    [parts.requeueDead, "requeue the dead letters of", requeueDead],
    [parts.discardDead, "discard the dead letters of", discardDead],
  ]) {
    onAction(button, () => `${attempt} ${queue.label}`, async () => {
      const result = await work(queue, signal);
      onMessagesChanged();
      return result;
    });
  }

  return {
    element: parts.root,
    show({ figures }) {
      toggle = figures.paused ? "unpause" : "pause";
      write(parts.pause, figures.paused ? "Unpause" : "Pause");
      parts.deadLetters.hidden = !figures.dead_count;
      write(parts.deadCount, counted(figures.dead_count ?? 0, "dead letter"));
    },
  };
}
