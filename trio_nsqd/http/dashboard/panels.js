// The panel beside the table: one topic or channel, or the forms that start a new one.

import { actions } from "./actions.js";
import { createForm } from "./create.js";
import { build, make, write } from "./dom.js";
import { facts } from "./facts.js";
import { channelList, consumerList } from "./members.js";
import { messageBrowser } from "./messages.js";
import { plots } from "./plots.js";
import { publishForm } from "./publish.js";
import { replayForm } from "./replay.js";
import { settingsForm } from "./settings.js";

/**
 * Shows one pane at a time. A pane has an `element`, and may have `show(entry)` for each new snapshot and `enter()`.
 * The tabs are radio buttons, which the arrow keys already work.
 */
function tabs(panes) {
  const bar = Object.assign(make("div", "tabs"), { role: "radiogroup", ariaLabel: "Section" });
  let current, latest;
  const choose = (chosen) => {
    current = chosen;
    for (const pane of Object.values(panes)) pane.element.hidden = pane !== current;
    current.enter?.();
    if (latest) current.show?.(latest);
  };
  for (const [name, pane] of Object.entries(panes)) {
    const radio = Object.assign(make("input"), { type: "radio", name: "tab", checked: !bar.children.length });
    radio.onchange = () => choose(pane);
    bar.append(make("label", "", radio, name));
  }
  choose(Object.values(panes)[0]);
  return {
    element: make("div", "", bar, ...Object.values(panes).map((pane) => pane.element)),
    show(entry) {
      latest = entry;
      current.show?.(entry);
    },
  };
}

function frame(...title) {
  const parts = build("panel");
  parts.title.append(...title);
  parts.close.onclick = () => (location.hash = "");
  return { parts, element: parts.root, focus: () => parts.title.focus() };
}

export function startPanel(signal) {
  const { parts, ...panel } = frame("Create or publish");
  parts.content.append(tabs({ Create: createForm("", signal), Publish: publishForm("") }).element);
  return { ...panel, show() {} };
}

function pauseWarning({ queue, figures, parent }) {
  const own = queue.kind === "topic" ? "it keeps new messages from its channels" : "it delivers nothing";
  return [
    figures.paused ? `This ${queue.kind} is paused: ${own}.` : "",
    parent?.figures.paused ? "Its topic is paused, so no new messages reach this channel." : "",
  ].join(" ").trim();
}

export function queuePanel(queue, signal) {
  const isTopic = queue.kind === "topic";
  const title = isTopic ? [`Topic ${queue.name}`] : [`Channel ${queue.name} of `, queue.topic.link()];
  const { parts, ...panel } = frame(...title);
  const messages = messageBrowser(queue, signal);
  const context = { queue, signal, onMessagesChanged: messages.reload };
  const sections = tabs({
    Messages: messages,
    ...(isTopic ? { Channels: channelList(queue, signal) } : { Consumers: consumerList(queue, signal) }),
    Publish: publishForm(queue.query.topic, messages.reload),
    ...(isTopic ? {} : { Replay: replayForm(context) }),
    Settings: settingsForm(queue, signal),
  });
  const history = plots({ hasDone: !isTopic });
  const warning = make("p", "note warn");
  const [buttons, figures] = [actions(context), facts()];
  parts.content.append(buttons.element, warning, history.element, figures.element, sections.element);
  parts.content.hidden = true;

  return {
    ...panel,
    show(snapshot) {
      const entry = snapshot.entries.get(queue.key);
      parts.content.hidden = !entry;
      write(parts.missing, entry ? "" : `This ${queue.kind} does not exist. It may have been deleted.`);
      if (!entry) return;
      write(warning, pauseWarning(entry));
      history.show(entry.history, entry.figures.depth);
      for (const part of [buttons, figures, sections]) part.show(entry);
    },
  };
}
