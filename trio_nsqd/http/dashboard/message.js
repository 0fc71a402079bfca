// One message in a list, with what can be done to it.

import { download, fromBase64, render } from "./body.js";
import { confirm, onAction } from "./controls.js";
import { build, keepingFocus } from "./dom.js";
import { bytes, counted, moment } from "./format.js";

function showBody(parts, id, body) {
  const { binary, start, whole } = render(body);
  parts.body.textContent = start;
  parts.body.classList.toggle("binary", binary);
  parts.save.onclick = () => download(body, `${id}.${binary ? "bin" : "txt"}`);
  parts.expand.hidden = !whole;
  parts.expand.onclick = () => {
    const isWhole = parts.body.classList.toggle("whole");
    parts.body.textContent = isWhole ? whole() : start;
    parts.expand.textContent = isWhole ? "Show less" : "Show all";
  };
}

function offerActions(parts, { id, state }, queue, signal) {
  // The item stays where it is, so that the next one's buttons do not slide under the pointer.
  const settle = (outcome) => keepingFocus(() => {
    parts.requeue.hidden = parts.discard.hidden = true;
    parts.state.textContent = outcome;
    parts.state.className = "pill good";
  });

  parts.requeue.hidden = state !== "dead";
  onAction(parts.requeue, () => `requeue message ${id} in ${queue.label}`, async () => {
    await queue.post("dead/requeue", { id });
    settle("requeued");
    return `Requeued message ${id} in ${queue.label}.`;
  });

  parts.discard.hidden = queue.kind === "topic" || state === "retained";
  onAction(parts.discard, () => `discard message ${id} from ${queue.label}`, async () => {
    const caveat = state === "in_flight" ? ", though a consumer has it now" : "";
    const consequence = `This drops it from ${queue.label}${caveat}.`;
    await confirm({ question: `Discard message ${id}?`, consequence, verb: "Discard" }, signal);
    await queue.post(state === "dead" ? "dead/empty" : "discard", { id }); // spares one that was requeued meanwhile
    settle("discarded");
    return `Discarded message ${id} from ${queue.label}.`;
  });
}

export function messageItem(message, queue, signal) {
  const { id, state, timestamp, attempts, due } = message;
  const parts = build("message");
  const body = fromBase64(message.body_base64);
  const about = [moment(timestamp), counted(attempts, "attempt"), bytes(body.length)];
  if (due) about.push(`${state === "in_flight" ? "times out" : "due"} ${moment(due)}`);
  parts.id.textContent = id;
  parts.state.textContent = state.replace("_", " ");
  parts.state.classList.add(state === "dead" ? "bad" : "quiet");
  parts.about.textContent = about.join(" · ");
  showBody(parts, id, body);
  offerActions(parts, message, queue, signal);
  return parts.root;
}
