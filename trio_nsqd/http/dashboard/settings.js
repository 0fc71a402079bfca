// The form for a queue's settings.

import { explain, newestOnly } from "./api.js";
import { onAction } from "./controls.js";
import { build, write } from "./dom.js";

export function settingsForm(queue, signal) {
  const parts = build(`${queue.kind}-settings`);
  const fields = [...parts.root.querySelectorAll("[name]")];
  const nextSignal = newestOnly(signal);
  let applied = {};

  // Sending a value that was not edited would fix it, where it now follows the daemon's default.
  const edited = () => fields.filter((field) => field.name in applied && field.value !== `${applied[field.name]}`);

  function fill(settings, except) {
    applied = settings;
    for (const field of fields) if (!except.includes(field)) field.value = settings[field.name];
    parts.fields.disabled = false;
  }

  onAction(parts.root, () => `change the settings of ${queue.label}`, async () => {
    const changes = edited().map((field) => [field.name, field.value.trim() || "default"]);
    if (!changes.length) return `No setting of ${queue.label} was changed.`;
    const settings = await queue.post("config", Object.fromEntries(changes));
    fill(settings, []);
    return `Set ${changes.map(([name]) => `${name} to ${settings[name]}`).join(" and ")} for ${queue.label}.`;
  });

  return {
    element: parts.root,
    async enter() {
      write(parts.problem, "");
      try {
        fill(await queue.get("config", {}, { signal: nextSignal() }), edited());
      } catch (error) {
        write(parts.problem, explain(error, "read the settings"));
      }
    },
  };
}
