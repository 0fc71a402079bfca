// The form that creates a topic or a channel.

import { stats } from "./api.js";
import { onAction } from "./controls.js";
import { build } from "./dom.js";
import { Queue } from "./queue.js";
import { refresh } from "./watch.js";

/** Makes a field take the name of a topic or a channel, and nothing else. */
export function requireName(field) {
  field.oninput = () => {
    const isValid = /^([\w.-]+(#ephemeral)?)?$/.test(field.value) && field.value.length <= 64;
    field.setCustomValidity(isValid ? "" : "Use up to 64 of a-z, A-Z, 0-9, dot, dash and underscore.");
  };
}

/** Asks for a topic's name, unless `fixedTopic` gives it. */
export function topicField({ topic, topicLabel }, fixedTopic) {
  topic.value = fixedTopic;
  topicLabel.hidden = Boolean(fixedTopic);
  requireName(topic);
}

export function createForm(fixedTopic, signal) {
  const parts = build("create");
  const named = () => new Queue(parts.topic.value, parts.channel.value);
  topicField(parts, fixedTopic);
  requireName(parts.channel);
  parts.channel.required = Boolean(fixedTopic);
  parts.channelTitle.textContent = fixedTopic ? "New channel" : "Channel (optional)";

  onAction(parts.root, () => `create ${named().label}`, async () => {
    const queue = named();
    const existed = (await stats(queue.query)).topics?.length > 0;
    if (!existed) {
      if (queue.kind === "channel" && !fixedTopic) await queue.topic.post("create");
      await queue.post("create");
    }
    await refresh(); // or its panel would open by saying that it does not exist
    if (!signal.aborted) location.hash = queue.href;
    return existed ? `There already is a ${queue.label}.` : `Created ${queue.label}.`;
  });
  return { element: parts.root };
}
