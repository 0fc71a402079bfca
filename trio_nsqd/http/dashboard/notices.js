// The results of actions. They outlive the panel that they came from, so each names what it is about.

import { build, keepingFocus } from "./dom.js";

const GOOD_NEWS_MS = 10_000;

const board = document.getElementById("notices");

/** `tone` is "good", which goes by itself, or "bad", which stays until the next action. */
export function announce(text, tone) {
  if (!text) return;
  const notice = build("notice");
  const remove = () => keepingFocus(() => notice.root.remove());
  notice.root.classList.add(tone);
  notice.text.textContent = text;
  notice.dismiss.onclick = remove;
  board.append(notice.root);
  if (tone === "good") setTimeout(remove, GOOD_NEWS_MS);
}

export function clearNotices() {
  board.replaceChildren();
}
