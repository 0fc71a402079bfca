// The totals, and the table of every topic and channel.

import { build, partsOf, showEach, write } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { draw, plots } from "./plots.js";

const PAGE_ROWS = 50;

const parts = partsOf(document.getElementById("overview"));
const totals = plots({ hasDone: true, note: "all channels" });
let snapshot;
let chosenKey;
let page = 0;

/** The topics that match, each followed by its channels that do. A topic ranks as high as its highest channel. */
function listed() {
  const filter = parts.filter.value.trim().toLowerCase();
  const matches = ({ queue }) => queue.key.toLowerCase().includes(filter);
  const rank = ({ figures }) => figures[parts.sort.value] ?? 0; // by name all tie, which keeps the daemon's order
  return snapshot.topics
    .map((topic) => [topic, ...topic.channels.filter(matches).sort((a, b) => rank(b) - rank(a))])
    .filter((group) => group.some(matches))
    .map((group) => ({ group, highest: Math.max(...group.slice(0, 2).map(rank)) }))
    .sort((a, b) => b.highest - a.highest)
    .flatMap(({ group }) => group);
}

function createRow({ queue }) {
  const row = build("row");
  row.root.className = queue.kind;
  row.state.before(queue.link());
  return row.root;
}

function updateRow(element, { queue, figures, history, parent }) {
  const row = partsOf(element);
  element.classList.toggle("chosen", queue.key === chosenKey);
  row.dead.classList.toggle("bad", figures.dead_count > 0);
  draw(row.trend, history, ["depth"]);
  write(row.state, figures.paused ? "paused" : parent?.figures.paused ? "topic paused" : "");
  write(row.depth, count(figures.depth));
  write(row.in, rate(history.at(-1).in));
  write(row.done, rate(history.at(-1).done));
  write(row.oldest, figures.depth ? duration(figures.oldest_age_seconds) : "");
  write(row.inFlight, count(figures.in_flight_count));
  write(row.deferred, count(figures.deferred_count));
  write(row.dead, count(figures.dead_count));
  write(row.consumers, count(figures.client_count));
}

function turnTo(wanted) {
  if (!snapshot) return;
  const all = listed();
  const lastPage = Math.max(Math.ceil(all.length / PAGE_ROWS) - 1, 0);
  page = Math.max(Math.min(wanted, lastPage), 0);
  const start = page * PAGE_ROWS;
  const shown = all.slice(start, start + PAGE_ROWS);
  const heading = shown[0]?.parent ? [shown[0].parent] : []; // a page may begin among a topic's channels
  showEach(parts.rows, [...heading, ...shown], { key: ({ queue }) => queue.key, create: createRow, update: updateRow });

  parts.welcome.hidden = snapshot.topics.length > 0;
  parts.listing.hidden = snapshot.topics.length === 0;
  parts.noMatch.hidden = all.length > 0;
  parts.pager.hidden = lastPage === 0;
  parts.previous.ariaDisabled = page === 0;
  parts.next.ariaDisabled = page === lastPage;
  write(parts.range, `${count(start + 1)} to ${count(start + shown.length)} of ${count(all.length)}`);
}

export function showSnapshot(latest) {
  snapshot = latest;
  totals.show(snapshot.history, snapshot.depth);
  turnTo(page);
}

export function choose(key) {
  chosenKey = key;
  turnTo(page);
}

/** Puts the focus on that row, or on the table if there is none. */
export function focusRow(key) {
  const row = [...parts.rows.children].find((each) => each.dataset.key === key);
  (row?.querySelector("a") ?? parts.root).focus();
}

export function focusFilter() {
  parts.filter.focus();
}

export function listDeadLettersFirst() {
  parts.filter.value = "";
  parts.sort.value = "dead_count";
  turnTo(0);
}

parts.root.prepend(totals.element);
parts.example.textContent = `curl -d hello '${new URL("pub?topic=greetings", location)}'`;
parts.filter.oninput = parts.sort.onchange = () => turnTo(0);
parts.previous.onclick = () => turnTo(page - 1);
parts.next.onclick = () => turnTo(page + 1);
