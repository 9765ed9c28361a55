// The pieces that every screen is built from.

import { h } from "./dom.js";
import { redraw, topic } from "./live.js";
import { number, relative, timeOfDay } from "./text.js";

// A tone has a shape as well as a colour.
const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5z";
const SHAPES = {
  good: `${RING}M5.3 8.2l1.9 1.9l3.5-3.9`,
  busy: "M13.8 6.5a6 6 0 0 0-11-1.5M2.2 9.5a6 6 0 0 0 11 1.5M2.5 2v3.2h3.2M13.5 14v-3.2h-3.2",
  held: `${RING}M6.4 5.8v4.4M9.6 5.8v4.4`,
  bad: "M8 1.9l6.6 11.8H1.4zM8 6.4v3.1M8 11.6v.1",
  idle: `${RING}M5.5 8h5`,
};
const PAGE = 100;
const shownRows = new Map(); // By list: how many its viewer has asked for.
const searches = new Map();

export const pathTo = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const link = (kind, name) => h("a.name", { href: pathTo(kind, name) }, name);
export const version = (name) => (name ? h("code", name) : "–");
export const button = (label, onclick, kind) => h("button", { key: label, type: "button", class: kind, onclick }, label);
export const ago = (time) => time && h("time", { datetime: time, title: timeOfDay(time) }, relative(time));

export function icon(tone) {
  return h("svg.icon", { class: tone, viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: SHAPES[tone] }));
}

export function badge({ tone, label }) {
  return h("span.badge", { class: tone }, icon(tone), label);
}

/** A message from the API, in which backticks set commands apart. */
export function prose(message = "") {
  const parts = message.split("`");
  return parts.length % 2 ? parts.map((part, at) => (at % 2 ? h("code", part) : part)) : message;
}

export function heading(title, { above, status, about, actions }) {
  document.title = `${title} · changeover`;
  return h("div.heading",
    h("div",
      above && h("a.above", { href: above.href }, `‹ ${above.label}`),
      h("div.title", h("h1", title), status && badge(status)),
      about && h("p.quiet", about)),
    actions && h("div.actions", actions));
}

export function card(title, aside, ...content) {
  return h("section.card", { key: title }, h("header", h("h2", title), aside), content);
}

export const empty = (...text) => h("p.empty", text);

export function callout(tone, ...text) {
  return h("div.callout", { class: tone }, icon(tone), h("div", text));
}

/** What `draw` gives, once the topic has arrived; and the API's refusal, if there is one. */
export function loaded(name, draw) {
  const { isLoaded, error, rows } = topic(name);
  if (!isLoaded) return empty("Loading…");
  if (!error) return draw();
  return [callout("bad", prose(error.message), rows.size > 0 && ". This is what was last seen."), rows.size > 0 && draw()];
}

export function figures(...items) {
  return h("dl.figures", items.filter(Boolean).map(([label, value, note]) =>
    h("div", h("dt", label), h("dd", h("strong", value), note && h("span.quiet", note)))));
}

/** A bar of `parts`, each an amount and a class. It repeats numbers that stand beside it. */
export function meter(total, parts, tick) {
  const share = (amount) => `${total > 0 ? Math.min(100, (100 * amount) / total) : 0}%`;
  return h("span.meter", { "aria-hidden": "true" },
    h("span.track", parts.map(([amount, kind]) => amount > 0 && h("span", { class: kind, "--share": share(amount) }))),
    tick > 0 && h("span.tick", { "--share": share(tick) }));
}

/** The first of a long list's items, and a button for more. */
export function paged(name, items, size = PAGE) {
  const shown = shownRows.get(name) ?? size;
  const showMore = () => {
    shownRows.set(name, shown + Math.max(size, PAGE));
    redraw();
  };
  const more = items.length > shown &&
    h("p.more", h("span.quiet", `${number(shown)} of ${number(items.length)}`), button("Show more", showMore));
  return [items.slice(0, shown), more];
}

/** `columns` has, by title, the function that gives each item's cell. On a phone, rows stack. */
export function table(name, items, keyOf, columns) {
  const [shown, more] = paged(name, items);
  const titles = Object.keys(columns).filter((title) => columns[title]);
  const row = (item) =>
    h("tr", { key: keyOf(item) }, titles.map((title) => h("td", { "data-title": title }, columns[title](item))));
  return [
    h("table", { "aria-label": name },
      h("thead", h("tr", titles.map((title) => h("th", { scope: "col" }, title)))),
      h("tbody", shown.map(row))),
    more,
  ];
}

/** A search box, and a test of whether some texts hold every word that has been typed in it. */
export function search(label) {
  const typed = searches.get(label) ?? "";
  const wanted = typed.toLowerCase().split(/\s+/).filter(Boolean);
  const oninput = (event) => {
    searches.set(label, event.target.value);
    redraw();
  };
  const box = h("input.search", { type: "search", "aria-label": label, "aria-keyshortcuts": "/", placeholder: label, value: typed, oninput });
  const matches = (...texts) => wanted.every((word) => texts.some((text) => text?.toLowerCase().includes(word)));
  return [box, matches];
}

/** Each item has a `tone`, a `title`, and perhaps `details`, a `time` and `actions`. */
export function feed(name, items, size = 8) {
  const [shown, more] = paged(name, items, size);
  const entry = ({ key, tone, title, details = [], time, actions }) =>
    h("li", { key }, icon(tone),
      h("div.what", h("p", title), details.filter(Boolean).map((detail) => h("p.quiet", detail))),
      time && h("span.quiet.when", ago(time)),
      actions && h("div.actions", actions));
  return [h("ul.feed", shown.map(entry)), more];
}

export function blockerItems(blockers = []) {
  return blockers.map((blocker) => ({
    tone: blocker.stuck ? "bad" : "held",
    title: prose(blocker.message),
    details: [
      blocker.stuck && "Waiting will not help: someone has to change something.",
      blocker.untilTime && `Ends ${relative(blocker.untilTime)}.`,
    ],
  }));
}

export function tabs(label, current, choices) {
  return h("nav.tabs", { "aria-label": label }, choices.map(([title, href]) =>
    h("a", { href, "aria-current": title === current && "page" }, title)));
}
