// The form that moves a channel through its topic's messages. A dry run always comes first.

import { confirm, onAction } from "./controls.js";
import { build, write } from "./dom.js";
import { counted, duration } from "./format.js";

const SUGGESTED_AGO_MS = 10 * 60_000;

/** A time as a datetime-local field takes it. */
function localTime(milliseconds) {
  return new Date(milliseconds - new Date(milliseconds).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

export function replayForm({ queue, signal, onMessagesChanged }) {
  const parts = build("replay");
  parts.time.value = localTime(Date.now() - SUGGESTED_AGO_MS);
  parts.from.onchange = () => (parts.byTime.hidden = parts.byTime.disabled = parts.from.value !== "time");

  function target() {
    if (parts.from.value !== "time") return { to: parts.from.value };
    return { to: new Date(parts.time.value).toISOString(), skip: parts.skip.checked };
  }

  onAction(parts.root, () => `replay ${queue.label}`, async () => {
    const query = target();
    const plan = await queue.post("seek", { ...query, dry_run: true }, { signal });
    if (!plan.replayed && !plan.skipped) return `There is nothing to replay or skip in ${queue.label} from that point.`;

    const [again, dropped] = [counted(plan.replayed, "finished message"), counted(plan.skipped, "waiting message")];
    const consequence = `As of now, this would deliver ${again} again, and drop ${dropped}.`;
    const harmless = query.to !== "latest" && !query.skip;
    const verb = query.to === "latest" ? "Skip" : "Replay";
    const question = query.to === "latest" ? `Skip what is waiting in ${queue.label}?` : `Replay ${queue.label}?`;
    await confirm({ question, consequence, verb, harmless }, signal);
    const { replayed, skipped } = await queue.post("seek", query);
    onMessagesChanged();
    return `Replayed ${counted(replayed, "message")} and skipped ${counted(skipped, "message")} in ${queue.label}.`;
  });

  return {
    element: parts.root,
    show({ parent }) {
      const seconds = parent.figures.retain_seconds;
      const off = "The topic does not retain finished messages for replay. Turn that on in its settings.";
      write(parts.retention, seconds ? `The topic retains finished messages for ${duration(seconds)}.` : off);
    },
  };
}
