// The form that publishes one message.

import * as api from "./api.js";
import { onAction } from "./controls.js";
import { topicField } from "./create.js";
import { build } from "./dom.js";
import { bytes } from "./format.js";

// Both last only as long as the page.
const drafts = new Map(); // by topic
let secret; // undefined until the daemon has asked for one

/** A header's value is a string of bytes, and a secret may have any characters. */
function authorization(text) {
  return text ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(text))}` } : {};
}

/** Asks for a topic's name, unless `fixedTopic` gives it. */
export function publishForm(fixedTopic, onPublished) {
  const parts = build("publish");
  topicField(parts, fixedTopic);
  parts.bodyTitle.textContent = fixedTopic ? `Message for topic ${fixedTopic} and all its channels` : "Message";
  parts.body.value = drafts.get(fixedTopic) ?? "";
  parts.body.oninput = () => drafts.set(fixedTopic, parts.body.value);
  parts.secret.value = secret ?? "";
  parts.secret.oninput = () => (secret = parts.secret.value);
  parts.secretLabel.hidden = secret === undefined;

  function askForSecret(refusal) {
    secret ??= "";
    parts.secretLabel.hidden = false;
    parts.secret.focus();
    if (secret.trim()) return refusal;
    return new api.Failure("this daemon needs a secret. Type yours in the Auth secret field", refusal.status);
  }

  onAction(parts.root, () => `publish to topic ${parts.topic.value}`, async () => {
    const [topic, body] = [parts.topic.value, new TextEncoder().encode(parts.body.value)];
    try {
      await api.post("pub", { topic }, { body, headers: authorization(parts.secret.value) });
    } catch (failure) {
      throw failure.status === 401 ? askForSecret(failure) : failure;
    }
    onPublished?.();
    return `Published ${bytes(body.length)} to topic ${topic}.`;
  });
  return { element: parts.root };
}
