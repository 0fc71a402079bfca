// Requests to the daemon, and its refusals in plain words.

const PATIENCE_MS = 30_000;

// For a code that is not here, the daemon's own `detail` is shown.
const EXPLANATIONS = {
  CHANNEL_NOT_FOUND: "the channel no longer exists",
  DISK_FULL: "the daemon's disk is full",
  DRAINING: "the daemon is draining, and takes no new messages",
  MESSAGE_NOT_FOUND: "it is no longer there",
  MSG_TOO_BIG: "the message is larger than the daemon's --max-msg-size",
  PUB_FAILED: "the daemon could not write the message to its disk",
  TLS_REQUIRED: "the daemon requires HTTPS, so open this page on its HTTPS port",
  TOPIC_NOT_FOUND: "the topic no longer exists",
};

/** A request that did not succeed. Its message is a clause for the user; `status` is 0 if no answer came. */
export class Failure extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

function refusal(status, { message, detail }) {
  const unexplained = `the answer was ${message ? `${message}, with ` : ""}HTTP status ${status}`;
  return new Failure(EXPLANATIONS[message] ?? detail ?? unexplained, status);
}

async function request(method, path, query, { signal, ...options } = {}) {
  const limits = AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]);
  let response, answer;
  try {
    response = await fetch(`${path}?${new URLSearchParams(query)}`, { method, signal: limits, ...options });
    answer = response.headers.get("Content-Type")?.includes("json") ? await response.json() : {};
  } catch {
    const doubt = method === "POST" ? ". It may have acted all the same, so look before you try again" : "";
    throw new Failure(`the daemon did not answer${doubt}`);
  } finally {
    signal?.throwIfAborted(); // an answer that nobody wants any more is never returned
  }
  if (!response.ok) throw refusal(response.status, answer);
  return answer;
}

export const get = (path, query, options) => request("GET", path, query, options);
export const post = (path, query, options) => request("POST", path, query, options);

export function stats(query, options) {
  return get("stats", { format: "json", include_clients: false, include_mem: false, ...query }, options);
}

/** Makes a signal for each question in a series. Asking the next one withdraws the last, as does `outer`. */
export function newestOnly(outer) {
  let newest;
  return () => {
    newest?.abort();
    newest = new AbortController();
    return AbortSignal.any([outer, newest.signal]);
  };
}

/** What to tell the user about an error: nothing, if the question was withdrawn. A bug is thrown on. */
export function explain(error, attempt) {
  if (error.name === "AbortError") return "";
  if (error instanceof Failure) return `Could not ${attempt}: ${error.message}.`;
  throw error;
}
