// Buttons and forms that fire once for each thing the user meant, and questions before what cannot be undone.

import { explain } from "./api.js";
import { build } from "./dom.js";
import { announce, clearNotices } from "./notices.js";
import { refresh } from "./watch.js";

const DOUBLE_PRESS_MS = 400;

/** A double click's second half, or a held key, may land on a button that has only just appeared. Ignore both. */
export function ignoreRepeats() {
  const ignore = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  const isOnButton = ({ target }) => target.closest("button:not([data-repeats])");
  const isHeldEnter = ({ repeat, key, target }) => repeat && key === "Enter" && !target.matches("textarea");
  addEventListener("click", (event) => event.detail > 1 && isOnButton(event) && ignore(event), true);
  addEventListener("keydown", (event) => isHeldEnter(event) && ignore(event), true);
}

/** Runs `work` when a button is pressed or a form is submitted, and ignores the control until that is over. */
export function onUse(control, work) {
  const isForm = control.matches("form");
  const button = isForm ? control.querySelector("button") : control;
  control.addEventListener(isForm ? "submit" : "click", async (event) => {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would drop the focus
    try {
      await Promise.all([work(), new Promise((resolve) => setTimeout(resolve, DOUBLE_PRESS_MS))]);
    } finally {
      button.ariaDisabled = null;
    }
  });
}

/**
 * Makes a control change something. `work` returns what to announce, and `attempt` the words after "Could not".
 * The control stays busy until the page shows the result, so it never acts on the figures from before.
 */
export function onAction(control, attempt, work) {
  onUse(control, async () => {
    const words = attempt();
    clearNotices();
    try {
      announce(await work(), "good");
    } catch (error) {
      announce(explain(error, words), "bad");
    }
    await refresh();
  });
}

/** Returns if the user agrees. If not, or if `signal` withdraws the question, it throws as a withdrawn request does. */
export async function confirm({ question, consequence, verb, harmless = false }, signal) {
  signal.throwIfAborted();
  const { root: dialog, ...parts } = build("confirmation");
  parts.question.textContent = question;
  parts.consequence.textContent = harmless ? consequence : `${consequence} This cannot be undone.`;
  parts.yes.textContent = verb;
  parts.yes.className = harmless ? "primary" : "primary danger";
  parts.yes.onclick = () => dialog.close("yes");
  parts.no.onclick = () => dialog.close();
  signal.addEventListener("abort", () => dialog.close());
  document.body.append(dialog);
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  dialog.remove();
  if (dialog.returnValue !== "yes") throw new DOMException("The user declined", "AbortError");
}
