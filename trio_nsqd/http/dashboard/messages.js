// Peeking at a queue's messages: a search, and its results a page at a time.

import { explain, newestOnly } from "./api.js";
import { onUse } from "./controls.js";
import { build, keepingFocus } from "./dom.js";
import { count, counted } from "./format.js";
import { messageItem } from "./message.js";

const PAGE_MESSAGES = 20;
const SEARCH_MS = 3000; // then it reports what it has, and offers to go on
const TOTALS = { ready: "depth", in_flight: "in_flight_count", deferred: "deferred_count", dead: "dead_count" };

/** A search's page may come back empty and still have a next, so ask until there is something worth showing. */
async function findPage(queue, query, after, signal) {
  const deadline = performance.now() + SEARCH_MS;
  for (;;) {
    const page = await queue.get("peek", { ...query, limit: PAGE_MESSAGES, ...(after && { after }) }, { signal });
    if (page.messages.length || !page.next || performance.now() > deadline) return page;
    after = page.next;
  }
}

function nothingFound(isSearch, state, figures) {
  if (figures.channels?.length && !figures.depth) {
    return "The topic has handed every message on. Peek in one of its channels.";
  }
  if (figures.channels || state === "any") return isSearch ? "No message matches." : "No messages.";
  const inState = state.replace("_", " ");
  return isSearch ? `No message that is ${inState} matches. Try the state “any”.` : `No message is ${inState}.`;
}

function summary(shown, hasMore, { id, contains, state = "ready" }, figures) {
  const isSearch = Boolean(id || contains);
  const total = figures[TOTALS[state]];
  if (!hasMore && !shown) return nothingFound(isSearch, state, figures);
  if (!hasMore) return `${counted(shown, "message")} ${isSearch ? "found" : "in all"}.`;
  if (isSearch) return `Found ${count(shown)} so far.`;
  return total > shown ? `Showing ${count(shown)} of ${count(total)}.` : `Showing the first ${count(shown)}.`;
}

/** The results of one search. They have their own elements, so they cannot appear as another search's. */
function results(queue, query, signal, panelSignal) {
  const parts = build("results");
  let next;
  async function showMore() {
    parts.summary.className = "quiet";
    parts.summary.textContent = "Looking…";
    try {
      const [page, figures] = await Promise.all([findPage(queue, query, next, signal), queue.figures({}, { signal })]);
      next = page.next;
      parts.list.append(...page.messages.map((message) => messageItem(message, queue, panelSignal)));
      parts.summary.textContent = summary(parts.list.children.length, next, query, figures);
      keepingFocus(() => (parts.more.hidden = !next));
    } catch (error) {
      parts.summary.className = "bad";
      parts.summary.textContent = explain(error, "peek");
    }
  }
  onUse(parts.more, showMore);
  showMore();
  return parts.root;
}

export function messageBrowser(queue, signal) {
  const parts = build("messages");
  const nextSignal = newestOnly(signal);
  let isFirstShow = true;
  let query;

  function reload() {
    if (query) keepingFocus(() => parts.results.replaceChildren(results(queue, query, nextSignal(), signal)));
  }

  parts.state.disabled = parts.stateLabel.hidden = queue.kind === "topic";
  parts.state.onchange = () => parts.search.requestSubmit();
  parts.search.onsubmit = (event) => {
    event.preventDefault();
    query = Object.fromEntries([...new FormData(parts.search)].filter(([, value]) => value));
    reload();
  };

  return {
    element: parts.root,
    reload,
    show({ figures }) {
      if (isFirstShow && figures.dead_count) parts.state.value = "dead";
      isFirstShow = false;
    },
  };
}
