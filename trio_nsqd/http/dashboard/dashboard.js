// Whatever comes from the daemon goes into the page as text, never as markup.

const POLL_MS = 1000;
const SAMPLES = 90;
const PAGE_SIZE = 50;
const LONGEST_BODY = 4000;

const $ = (id) => document.getElementById(id);
const rows = new Map(); // by key, so that a row keeps the focus while its figures change
const node = { history: [] };
let queues = new Map(); // by "topic" or "topic:channel", in the daemon's order
let page = 0;
let opened = "";

function make(tag, className = "", ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

function write(element, text, className = element.className) {
  if (element.textContent !== text) element.textContent = text;
  element.className = className;
}

// Figures

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const count = (n) => (n === undefined ? "" : n < 1e5 ? Math.round(n).toLocaleString("en") : compact.format(n));

function bytes(n) {
  const [size, unit] = [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"]].find(([size]) => n >= 2 * size) ?? [1, "B"];
  return `${count(n / size)} ${unit}`;
}

function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${(seconds / size).toFixed(seconds < 10 ? 1 : 0)} ${unit}`;
}

function sample(subject, time, depth, received, finished) {
  const last = subject.history.at(-1);
  const rate = (now, before) => (last && now !== undefined ? Math.max(now - before, 0) / (time - last.time) : undefined);
  subject.history.push({ time, depth, received, finished, in: rate(received, last?.received), done: rate(finished, last?.finished) });
  if (subject.history.length > SAMPLES) subject.history.shift();
}

// Plots

function lines(history, keys) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  const peak = Math.max(0, ...keys.flatMap((key) => history.map((point) => point[key] ?? 0)));
  const end = history.at(-1).time;
  const span = Math.max(end - history[0].time, 1);
  svg.setAttribute("viewBox", "0 -4 100 108");
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  for (const key of keys) {
    const known = history.filter((point) => point[key] !== undefined);
    const points = known.map((point) => `${100 - (100 * (end - point.time)) / span},${100 - (100 * point[key]) / (peak || 1)}`);
    svg.appendChild(document.createElementNS(svg.namespaceURI, "polyline")).setAttribute("points", points.join(" "));
  }
  return { svg, peak, span };
}

function plots(container, history, className) {
  const now = history.at(-1);
  const figure = (labels) => {
    const { svg, peak, span } = lines(history, Object.keys(labels));
    const caption = Object.entries(labels).map(([key, label]) => make("span", "", `${label} `, make("b", "", count(now[key] ?? 0))));
    const scale = make("small", "", make("span", "", `last ${age(span)}`), make("span", "", `peak ${count(peak)}`));
    return make("figure", className, make("figcaption", "", ...caption), svg, scale);
  };
  const rates = now.finished === undefined ? { in: "In/s" } : { in: "In/s", done: "Done/s" };
  container.replaceChildren(figure({ depth: "Depth" }), figure(rates));
}

// The daemon

async function api(method, path, query = {}, options = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, signal: AbortSignal.timeout(30000), ...options });
  const text = await response.text();
  const answer = text.startsWith("{") ? JSON.parse(text) : {};
  if (response.ok) return answer;
  const reason = answer.detail ?? answer.message ?? `status ${response.status}`;
  if (response.status === 401) $("secret").hidden = false;
  const lead = { 401: "Publishing needs an auth secret", 403: "The daemon does not allow this from here (403)" };
  throw new Error(`${lead[response.status] ?? "That failed"}: ${reason}.`);
}

function absorb(stats) {
  const time = performance.now() / 1000;
  const before = queues;
  const totals = [0, 0, 0];
  queues = new Map();
  for (const topic of stats.topics) {
    totals[1] += topic.message_count;
    for (const figures of [topic, ...topic.channels]) {
      const names = { topic: topic.topic_name, ...(figures !== topic && { channel: figures.channel_name }) };
      const key = Object.values(names).join(":");
      const queue = { key, names, figures, kind: names.channel ? "channel" : "topic", history: before.get(key)?.history ?? [] };
      sample(queue, time, figures.depth, figures.message_count, figures.finish_count);
      queues.set(key, queue);
      totals[0] += figures.depth;
      totals[2] += figures.finish_count ?? 0;
    }
  }
  sample(node, time, ...totals);
}

async function refresh() {
  let stats;
  try {
    stats = await api("GET", "stats", { format: "json", include_clients: false, include_mem: false });
  } catch {
    return write($("health"), "No answer from the daemon; figures are old", "pill bad");
  }
  const [health, tone] = stats.health !== "OK" ? [stats.health, "bad"] : stats.draining ? ["Draining", "warn"] : ["Healthy", "good"];
  const disk = `${bytes(stats.disk.used_bytes)} stored, ${bytes(stats.disk.free_bytes)} free`;
  write($("health"), health, `pill ${tone}`);
  write($("about"), `${location.host} · up ${age(Math.max(Date.now() / 1000 - stats.start_time, 0))} · ${disk}`);
  absorb(stats);
  plots($("node-plots"), node.history, "card");
  showTable();
  await showDetail();
}

async function poll() {
  const started = performance.now();
  if (!document.hidden || !node.history.length) await refresh();
  // With thousands of topics, a snapshot is real work for the daemon: ask less often.
  setTimeout(poll, Math.min(Math.max(POLL_MS, 20 * (performance.now() - started)), 5000));
}

// The table

function listed() {
  const filter = $("filter").value.trim().toLowerCase();
  const sort = $("sort").value;
  const groups = new Map();
  for (const queue of queues.values()) {
    if (!queue.key.toLowerCase().includes(filter)) continue;
    const topic = queue.names.topic;
    if (!groups.has(topic)) groups.set(topic, new Set([queues.get(topic)]));
    groups.get(topic).add(queue);
  }
  const ranked = [...groups.values()].map((group) => [[...group], Math.max(...[...group].map((queue) => queue.figures[sort] ?? 0))]);
  return ranked.sort((a, b) => b[1] - a[1]).flatMap(([group]) => group);
}

function rowFor(queue) {
  if (!rows.has(queue.key)) {
    const link = make("a", "", queue.names.channel ?? queue.names.topic);
    link.href = `#${encodeURIComponent(queue.key)}`;
    link.ariaLabel = `${queue.kind} ${queue.key}`;
    const cells = [...$("queues").tHead.rows[0].cells].map((heading) => make("td", heading.className));
    cells[0].append(link, make("span", "pill warn"));
    rows.set(queue.key, make("tr", "", ...cells));
  }
  const row = rows.get(queue.key);
  const { figures, history } = queue;
  const [name, depth, trend, received, done, oldest, flight, deferred, dead, consumers] = row.cells;
  row.className = queue.kind + (queue.key === opened ? " chosen" : "");
  write(name.lastChild, figures.paused ? "paused" : "");
  write(depth, count(figures.depth));
  trend.replaceChildren(lines(history, ["depth"]).svg);
  write(received, count(history.at(-1).in));
  write(done, count(history.at(-1).done));
  write(oldest, figures.depth ? age(figures.oldest_age_seconds) : "");
  write(flight, count(figures.in_flight_count));
  write(deferred, count(figures.deferred_count));
  write(dead, count(figures.dead_count), figures.dead_count ? "bad" : "");
  write(consumers, count(figures.client_count));
  return row;
}

function showTable() {
  const all = listed();
  page = Math.max(Math.min(page, Math.ceil(all.length / PAGE_SIZE) - 1), 0);
  const shown = all.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  const body = $("queues").tBodies[0];
  const wanted = shown.map(rowFor);
  if (wanted.length !== body.rows.length || wanted.some((row, index) => row !== body.rows[index])) {
    const focused = document.activeElement;
    body.replaceChildren(...wanted);
    if (body.contains(focused)) focused.focus({ preventScroll: true });
    for (const [key, row] of rows) if (!row.isConnected) rows.delete(key);
  }
  $("nothing").hidden = all.length > 0;
  write($("nothing"), queues.size ? "No name matches." : "No topics yet. Try: trio-nsqd pub greetings hello");
  $("pager").hidden = all.length <= PAGE_SIZE;
  write($("range"), `${count(page * PAGE_SIZE + 1)} to ${count(page * PAGE_SIZE + shown.length)} of ${count(all.length)}`);
}

// One topic or channel

function facts({ kind, figures: f }) {
  const oldest = ["Oldest waiting", f.depth ? age(f.oldest_age_seconds) : "none"];
  const dropped = Object.entries(f.dropped).map(([cause, n]) => [`Dropped: ${cause}`, count(n)]);
  if (kind === "topic") {
    const cap = f.max_bytes ? `${bytes(f.max_bytes)}, ${f.overflow}` : "none";
    const retain = f.retain_seconds ? age(f.retain_seconds) : "off";
    return [oldest, ["On disk", bytes(f.disk_bytes)], ["Refused", count(f.rejected_count)], ["Cap", cap], ["Retain", retain], ...dropped];
  }
  const counts = { "In flight": f.in_flight_count, Deferred: f.deferred_count, Dead: f.dead_count, Requeued: f.requeue_count, "Timed out": f.timeout_count };
  const settings = [["Max attempts", `${f.max_attempts || "no limit"}`], ["TTL", f.ttl_seconds ? age(f.ttl_seconds) : "none"]];
  return [oldest, ...Object.entries(counts).map(([label, n]) => [label, count(n)]), ...settings, ...dropped];
}

function consumer(client) {
  const figures = `RDY ${client.ready_count} · ${count(client.in_flight_count)} in flight · ${count(client.finish_count)} finished · ${count(client.requeue_count)} requeued`;
  const name = make("b", "", make("bdi", "", client.client_id));
  return make("li", "", name, ` ${client.remote_address} `, make("bdi", "quiet", client.user_agent), make("div", "quiet", figures));
}

async function showDetail() {
  const queue = queues.get(opened);
  $("detail").hidden = !queue;
  document.querySelector("main").className = queue ? "split" : "";
  if (!queue) return;
  const { kind, figures, names } = queue;
  write($("title"), kind === "topic" ? `Topic ${names.topic}` : `Channel ${names.channel} of ${names.topic}`);
  write($("pause"), figures.paused ? "Unpause" : "Pause");
  $("dead-part").hidden = !figures.dead_count;
  $("state").hidden = $("consumers-part").hidden = kind === "topic";
  plots($("queue-plots"), queue.history, "");
  $("facts").replaceChildren(...facts(queue).map(([label, value]) => make("div", "", make("dt", "", label), make("dd", "", value))));
  if (kind === "channel") {
    const stats = await api("GET", "stats", { format: "json", include_mem: false, ...names }).catch(() => null);
    const clients = stats?.topics?.[0]?.channels[0].clients;
    if (!clients || opened !== queue.key) return;
    const rest = clients.length > PAGE_SIZE ? `and ${count(clients.length - PAGE_SIZE)} more` : clients.length ? "" : "None connected.";
    $("consumers").replaceChildren(...clients.slice(0, PAGE_SIZE).map(consumer), ...(rest ? [make("li", "quiet", rest)] : []));
  }
}

function open() {
  const before = opened;
  opened = new URLSearchParams(`key=${location.hash.slice(1)}`).get("key");
  for (const id of ["messages", "consumers", "notice"]) $(id).replaceChildren();
  $("state").value = queues.get(opened)?.figures.dead_count ? "dead" : "ready";
  showTable();
  showDetail();
  (queues.has(opened) ? $("title") : (rows.get(before)?.querySelector("a") ?? $("filter"))).focus();
}

function message({ id, timestamp, attempts, due, body_base64 }) {
  const body = Uint8Array.from(atob(body_base64), (character) => character.charCodeAt(0));
  const time = (ns) => new Date(ns / 1e6).toLocaleString();
  const about = [id, time(timestamp), `${attempts} attempts`, bytes(body.length), ...(due ? [`due ${time(due)}`] : [])];
  const text = new TextDecoder().decode(body.subarray(0, LONGEST_BODY)) + (body.length > LONGEST_BODY ? "…" : "");
  return make("li", "", make("small", "quiet", about.join(" · ")), make("pre", "", text));
}

function confirmed(question, verb) {
  write($("question"), `${question} This cannot be undone.`);
  write($("yes"), verb);
  $("confirm").returnValue = "";
  $("confirm").showModal();
  return new Promise((resolve) => ($("confirm").onclose = () => resolve($("confirm").returnValue === "yes")));
}

// Each action returns what to tell the operator.
const actions = {
  async pause({ kind, names, figures }) {
    await api("POST", `${kind}/${figures.paused ? "unpause" : "pause"}`, names);
    return figures.paused ? "Unpaused." : "Paused.";
  },
  async requeue({ names }) {
    const answer = await api("POST", "channel/dead/requeue", names);
    $("messages").replaceChildren();
    return `Requeued ${count(answer.count)}.`;
  },
  async discard({ key, names }) {
    if (!(await confirmed(`Discard the dead letters of ${key}?`, "Discard"))) return "";
    const answer = await api("POST", "channel/dead/empty", names);
    $("messages").replaceChildren();
    return `Discarded ${count(answer.count)}.`;
  },
  async empty({ key, kind, names }) {
    const what = kind === "topic" ? "that no channel has been given yet" : "that is waiting, deferred or in flight";
    if (!(await confirmed(`Drop every message of ${kind} ${key} ${what}?`, "Empty"))) return "";
    await api("POST", `${kind}/empty`, names);
    $("messages").replaceChildren();
    return "Emptied.";
  },
  async delete({ key, kind, names }) {
    if (!(await confirmed(`Delete ${kind} ${key} with all its ${kind === "topic" ? "channels and " : ""}messages?`, "Delete"))) return "";
    await api("POST", `${kind}/delete`, names);
    location.hash = "";
    return "";
  },
  async peek({ kind, names }) {
    const { messages } = await api("GET", `${kind}/peek`, { ...names, state: $("state").value, limit: 20 });
    $("messages").replaceChildren(...(messages.length ? messages.map(message) : [make("li", "quiet", "None.")]));
    return "";
  },
  async publish({ names }) {
    const headers = $("secret").value ? { Authorization: `Bearer ${$("secret").value}` } : {};
    await api("POST", "pub", { topic: names.topic }, { body: $("body").value, headers });
    return `Published to ${names.topic}.`;
  },
};

for (const [id, action] of Object.entries(actions)) {
  $(id).addEventListener($(id).tagName === "FORM" ? "submit" : "click", async (event) => {
    event.preventDefault();
    try {
      write($("notice"), await action(queues.get(opened)), "good");
    } catch (error) {
      write($("notice"), error.message, "bad");
    }
    if ($("notice").textContent) $("notice").scrollIntoView({ block: "nearest" });
    await refresh();
  });
}

function turnTo(number) {
  page = number;
  showTable();
}

$("yes").onclick = () => $("confirm").close("yes");
$("no").onclick = () => $("confirm").close();
$("close").onclick = () => (location.hash = "");
$("filter").oninput = $("sort").onchange = () => turnTo(0);
$("previous").onclick = () => turnTo(page - 1);
$("next").onclick = () => turnTo(page + 1);
addEventListener("hashchange", open);
addEventListener("keydown", (event) => {
  if ($("confirm").open) return;
  if (event.key === "Escape" && opened) location.hash = "";
  if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    $("filter").focus();
  }
});

await poll();
if (location.hash) open();
