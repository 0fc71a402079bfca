// Joins the pieces: the address says which panel is open, and each snapshot goes to all that show figures.

import { ignoreRepeats } from "./controls.js";
import { keepingFocus } from "./dom.js";
import * as header from "./header.js";
import * as overview from "./overview.js";
import { queuePanel, startPanel } from "./panels.js";
import { Queue } from "./queue.js";
import { watch } from "./watch.js";

const START_KEY = "/new"; // no topic can have this name

let snapshot;
let opened; // { key, panel, closing }

/**
 * A panel is built anew for each visit, and `closing` withdraws its questions when it goes.
 * So no answer, draft or confirmation can reach another queue's panel.
 */
function route() {
  const key = new URLSearchParams(`key=${location.hash.slice(1)}`).get("key");
  const before = opened;
  if (key === (before?.key ?? "")) return;
  before?.closing.abort();
  before?.panel.element.remove();
  opened = undefined;
  overview.choose(key);
  if (!key) return overview.focusRow(before.key);

  const closing = new AbortController();
  const panel = key === START_KEY ? startPanel(closing.signal) : queuePanel(Queue.fromKey(key), closing.signal);
  opened = { key, panel, closing };
  document.querySelector("main").append(panel.element);
  if (snapshot) panel.show(snapshot);
  panel.focus();
}

function closePanel() {
  location.hash = "";
  route(); // now, because on a narrow screen the table is hidden until then
}

function show(latest) {
  snapshot = latest;
  keepingFocus(() => {
    header.showSnapshot(snapshot);
    overview.showSnapshot(snapshot);
    opened?.panel.show(snapshot);
  });
}

function onKey(event) {
  if (document.querySelector("dialog") || event.ctrlKey || event.metaKey) return;
  if (event.key === "Escape" && opened) closePanel();
  if (event.key === "/" && !event.target.matches("textarea, input:not([type=radio], [type=checkbox])")) {
    event.preventDefault();
    if (!document.getElementById("overview").checkVisibility()) closePanel();
    overview.focusFilter();
  }
}

header.onDeadLettersClick(() => {
  closePanel();
  overview.listDeadLettersFirst();
});
addEventListener("hashchange", route);
addEventListener("keydown", onKey);
ignoreRepeats();
route();
watch(show, header.showSilence);
