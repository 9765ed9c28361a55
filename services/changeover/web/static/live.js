// The page's link to its server: signing in, calls, and one stream of the topics that are on show.

const KEY = "changeover-session-key";
const SILENCE_MS = 8000;
const LONGEST_RETRY_MS = 4000;

const topics = new Map();
let wanted = new Set();
let stream = { names: "", abort: new AbortController() };
let clockSkew = 0;
let heardAt = Date.now();
let draw = () => {};
let isDrawDue = false;

/** Since when the server has been out of reach, or null; and why a session ended, if one did. */
export const connection = { lostAt: null, ending: "" };

export const isSignedIn = () => localStorage.getItem(KEY) !== null;
export const now = () => Date.now() + clockSkew;

/** A topic's `rows` by key, and its `error`. Asking for one while drawing subscribes to it. */
export function topic(name) {
  wanted.add(name);
  if (!topics.has(name)) topics.set(name, { rows: new Map(), error: null, isLoaded: false });
  return topics.get(name);
}

/** The rows whose keys start with the prefix, as a list. */
export function rows(name, prefix = "") {
  const found = [];
  for (const [key, row] of topic(name).rows) if (key.startsWith(prefix)) found.push(row);
  return found;
}

export function start(drawPage) {
  draw = drawPage;
  for (const event of ["hashchange", "resize", "storage"]) addEventListener(event, redraw);
  // A browser allows few connections to one host, so a hidden tab gives its stream up.
  document.addEventListener("visibilitychange", () => (document.hidden ? follow([]) : redraw()));
  setInterval(redraw, 1000);
  redraw();
}

export function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    wanted = new Set();
    draw();
    follow([...wanted].sort());
  });
}

export async function signIn(token) {
  const { key } = await (await post("sign-in", { token })).json();
  localStorage.setItem(KEY, key);
  connection.ending = "";
  redraw();
}

export async function signOut() {
  await post("sign-out", {}).catch(() => {}); // Without its key, the session is of no use anyway.
  forgetSession("");
}

export async function call(method, request) {
  return (await post(`call/${method}`, request)).json();
}

function forgetSession(why) {
  localStorage.removeItem(KEY);
  topics.clear();
  Object.assign(connection, { lostAt: null, ending: why });
  redraw();
}

async function post(path, body, signal) {
  const key = localStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", "Changeover-Session-Key": key ?? "" };
  let response;
  try {
    response = await fetch(`api/${path}`, { method: "POST", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new Error("the page's server cannot be reached");
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({ message: `HTTP status ${response.status}` }));
  if (response.status === 401 && key !== null && key === localStorage.getItem(KEY)) {
    forgetSession(refusal.message);
  }
  throw Object.assign(new Error(refusal.message), { code: refusal.code });
}

async function follow(names) {
  if (JSON.stringify(names) === stream.names) return;
  stream.abort.abort();
  stream = { names: JSON.stringify(names), abort: new AbortController() };
  if (!names.length) return;
  for (const name of topics.keys()) if (!names.includes(name)) topics.delete(name);
  const { signal } = stream.abort;
  for (let wait = 250; !signal.aborted; wait = Math.min(2 * wait, LONGEST_RETRY_MS)) {
    await read(names, signal, () => (wait = 250)).catch(() => {});
    if (signal.aborted) return;
    if (isSignedIn()) connection.lostAt ??= heardAt;
    redraw();
    await new Promise((resolve) => setTimeout(resolve, wait));
  }
}

async function read(names, signal, onNews) {
  const silence = new AbortController();
  let timer;
  const expectMore = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(), SILENCE_MS);
  };
  expectMore();
  const response = await post("watch", { topics: names }, AbortSignal.any([signal, silence.signal]));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk; !(chunk = await reader.read()).done && !signal.aborted; ) {
    const lines = chunk.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines) take(JSON.parse(line));
    expectMore();
    onNews();
  }
}

function take(message) {
  const skew = message.now - Date.now();
  if (Math.abs(skew - clockSkew) > 1000) clockSkew = skew; // Less than that is only delay.
  heardAt = now();
  connection.lostAt = null;
  for (const news of message.news) {
    const known = topics.get(news.topic);
    if (!known) continue;
    if (news.whole) known.rows.clear();
    for (const [key, row] of Object.entries(news.rows)) {
      if (row === null) known.rows.delete(key);
      else known.rows.set(key, row);
    }
    Object.assign(known, { error: news.error, isLoaded: true });
  }
  redraw();
}
