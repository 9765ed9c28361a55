// The chart of an app's available tasks, by version, against its floor.

import { h } from "./dom.js";
import { connection, now, redraw, rows } from "./live.js";
import { card, empty, icon, loaded, version } from "./parts.js";
import { clockTime, number, timeOfDay } from "./text.js";

const MINUTE = 60e3;
const DAY = 1440 * MINUTE;
const RANGES = { Latest: null, "5m": 5 * MINUTE, "1h": 60 * MINUTE, "6h": 360 * MINUTE, "24h": DAY };
const TIME_STEPS = [2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 28800].map((s) => s * 1000);
const MARKS = {
  KIND_DEPLOY: ["Deploy", "M0-5l5 9h-10z"],
  KIND_ROLLBACK: ["Rollback", "M-5 0l9-5v10z"],
  KIND_DRAIN: ["Drain", "M-4-4h8v8h-8z"],
  KIND_ALERT: ["Alert", "M0-6l6 6l-6 6l-6-6z"],
  gap: ["Not watched just before", "M0-4a4 4 0 1 0 .01 0z"],
};
// Each version has a texture as well as a colour.
const TEXTURES = ["", "M-2 2l4-4M0 8l8-8M6 10l4-4", "M2 2h.1M6 6h.1", "M-2 6l4 4M0 0l8 8M6-2l4 4", "M0 4h8", "M4 0v8"];
const MARGIN = { top: 30, bottom: 24 };
const view = { range: "Latest", width: 0, app: "", pointedAt: null };

export function timelineCard(app) {
  if (view.app !== app) Object.assign(view, { app, pointedAt: null });
  const choose = (range) => h("button", { type: "button", "aria-pressed": String(range === view.range), onclick: () => set({ range }) }, range);
  const ranges = h("div.segments", { role: "group", "aria-label": "Time range" }, Object.keys(RANGES).map(choose));
  return card("Available tasks", ranges, loaded(`timeline/${app}`, () => timeline(`timeline/${app}`)));
}

function set(changes) {
  Object.assign(view, changes);
  redraw();
}

function timeline(name) {
  const inOrder = (prefix) => rows(name, prefix).map((row) => ({ ...row, at: Date.parse(row.time), exact: exactly(row.time) }))
    .sort((a, b) => (a.exact < b.exact ? -1 : 1));
  const all = withDips(inOrder("point/"));
  if (!all.length) return empty("Nothing has been recorded yet.");
  const allMarks = inOrder("mark/");
  const present = Math.max(connection.lostAt ?? now(), all.at(-1).at);
  const [start, end] = RANGES[view.range] ? [present - RANGES[view.range], present] : latestBurst([...all, ...allMarks], present);
  const points = all.slice(Math.max(0, all.findLastIndex((point) => point.at <= start)));
  const gaps = points.filter((point) => point.followsGap).map(({ at }) => ({ at, kind: "gap", message: "" }));
  const marks = [...allMarks, ...gaps].filter((mark) => mark.at >= start && MARKS[mark.kind]);
  const known = versionsIn(all);
  const versions = versionsIn(points).map((each) => ({ name: each, style: known.indexOf(each) % TEXTURES.length }));
  const pointed = points.find((point) => point.exact === view.pointedAt);
  const measure = (element) => element.clientWidth !== view.width && set({ width: element.clientWidth });
  return h("div.timeline",
    h("div.summary", verdict(points), end < present && h("p.quiet", `No change since ${timeOfDay(all.at(-1).at)}`)),
    h("div.plot", { drawn: measure }, view.width > 0 && plot({ points, marks, versions, start, end, pointed })),
    legend(pointed ?? points.at(-1), !!pointed, versions, marks));
}

/** A text that sorts as the time does. A dip may be shorter than the millisecond that Date keeps. */
function exactly(timestamp) {
  const [seconds, fraction = ""] = timestamp.slice(0, -1).split(".");
  return seconds + fraction.padEnd(9, "0");
}

/** A new or growing app is under its floor without having fallen there. That is no dip. */
function withDips(found) {
  let before;
  return found.map((given) => {
    const point = { available: 0, floor: 0, size: 0, availableByVersion: {}, ...given };
    const isUnder = point.available < point.floor;
    point.isDip = isUnder && !!before && (before.isDip || point.available < before.available);
    point.isGrowing = isUnder && !point.isDip;
    return (before = point);
  });
}

/** The start and end of the last burst of changes, so that a short bounce fills the chart even hours later. */
function latestBurst(changes, present) {
  const times = changes.map((each) => each.at).sort((a, b) => b - a);
  if (times[0] < present - DAY) return [present - DAY, present];
  const first = times.find((time, at) => !(time - times[at + 1] < 10 * MINUTE));
  const end = Math.min(present, times[0] + Math.max(20e3, (times[0] - first) / 3));
  return [Math.max(present - DAY, end - Math.max(10e3, (end - first) * 1.04)), end];
}

function versionsIn(points) {
  return [...new Set(points.flatMap((point) => Object.keys(point.availableByVersion).sort()))];
}

function verdict(points) {
  const settled = points.filter((point) => !point.isGrowing);
  if (!settled.length) return h("p.verdict", icon("held"), "It has not reached its floor in this time.");
  const low = settled.reduce((a, b) => (b.available - b.floor < a.available - a.floor ? b : a));
  const numbers = `${number(low.available)}, against a floor of ${number(low.floor)}`;
  return low.isDip
    ? h("p.verdict", icon("bad"), h("span", h("strong", "It fell below its floor"), ` at ${timeOfDay(low.at)}: to ${numbers}.`))
    : h("p.verdict", icon("good"), h("span", h("strong", "The floor held."), ` The closest it came was ${numbers}.`));
}

function plot({ points, marks, versions, start, end, pointed }) {
  const { width } = view;
  const height = width < 560 ? 210 : 270;
  const most = Math.max(1, ...points.flatMap((point) => [point.available, point.floor, point.size]));
  const step = roundStep(most / 5);
  const top = (Math.floor(most / step) + 1) * step;
  const left = 12 + 7 * number(top).length;
  const { floor } = points.at(-1);
  // It stands beside the plot, where it can hide no dip.
  const floorLabel = width < 560 ? "floor" : `floor ${number(floor)}`;
  const labelWidth = 12 + 6.2 * floorLabel.length;
  const [right, bottom] = [width - labelWidth - 4, height - MARGIN.bottom];
  const x = (time) => +(left + (Math.max(0, time - start) / (end - start)) * (right - left)).toFixed(1);
  const y = (count) => +(bottom - (count / top) * (bottom - MARGIN.top)).toFixed(1);
  const endOf = (at) => x(points[at + 1]?.at ?? end);
  const corners = (valueOf) => points.flatMap((point, at) => [`${x(point.at)},${y(valueOf(point))}`, `${endOf(at)},${y(valueOf(point))}`]);
  const upTo = (count) => (point) => versions.slice(0, count).reduce((sum, { name }) => sum + (point.availableByVersion[name] ?? 0), 0);
  const area = ({ style }, at) =>
    h("polygon", { fill: `url(#version-${style})`, points: [...corners(upTo(at + 1)), ...corners(upTo(at)).reverse()].join(" ") });
  // At least a few pixels wide, however short it was.
  const dip = (point, at) => point.isDip &&
    h("rect.dip", { x: x(point.at) - 1.5, width: endOf(at) - x(point.at) + 3, y: y(point.floor), height: y(point.available) - y(point.floor) });
  const timeStep = TIME_STEPS.find((each) => (end - start) / each <= (right - left) / 90) ?? TIME_STEPS.at(-1);
  const offset = new Date(end).getTimezoneOffset() * MINUTE;
  const times = multiples(timeStep, start - offset, end - offset).map((time) => time + offset);
  const current = pointed ? points.indexOf(pointed) : points.length - 1;
  const pointAt = (point) => set({ pointedAt: point?.exact ?? null });

  function onpointermove(event) {
    const place = event.clientX - event.currentTarget.getBoundingClientRect().left;
    const nearDip = points.find((point) => point.isDip && Math.abs(x(point.at) - place) < 5);
    pointAt(nearDip ?? points.findLast((point) => x(point.at) <= place) ?? points[0]);
  }

  function onkeydown(event) {
    const next = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: points.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    pointAt(points[Math.max(0, next)]);
  }

  const slider = {
    role: "slider", tabindex: 0, "aria-label": "Available tasks over time. The arrow keys step through the changes.",
    "aria-valuemin": 0, "aria-valuemax": points.length - 1, "aria-valuenow": current, "aria-valuetext": spoken(points[current]),
    onpointermove, onpointerdown: onpointermove, onkeydown, onblur: () => pointAt(null),
    onpointerleave: (event) => event.pointerType === "mouse" && pointAt(null),
  };
  return h("div", slider, h("svg", { width, height, "aria-hidden": "true" },
    h("defs", TEXTURES.map(pattern)),
    h("g", multiples(step, 0, top).map((count) => [
      h("path.grid", { d: `M${left} ${y(count)}H${right}` }),
      h("text", { x: left - 8, y: y(count) + 4, "text-anchor": "end" }, number(count)),
    ])),
    h("g", times.filter((time) => x(time) > 28 && x(time) < right).map((time) =>
      h("text", { x: x(time), y: height - 6, "text-anchor": "middle" }, clockTime(time).slice(0, timeStep < MINUTE ? 8 : 5)))),
    h("g.areas", versions.map(area)),
    h("polyline.total", { points: corners((point) => point.available).join(" ") }),
    h("g", points.map(dip)),
    h("polyline.floor", { points: corners((point) => point.floor).join(" ") }),
    h("g", marks.map((mark) => h("g.mark", { class: mark.kind, transform: `translate(${x(mark.at)} 12)` },
      h("title", `${timeOfDay(mark.at)} ${MARKS[mark.kind][0]}: ${mark.message}`),
      h("path.stem", { d: `M0 8V${bottom - 12}` }),
      h("path.glyph", { d: MARKS[mark.kind][1] })))),
    h("g.floor-label", { transform: `translate(${right + 3} ${y(floor)})` },
      h("rect", { y: -10, width: labelWidth, height: 20, rx: 10 }),
      h("text", { x: labelWidth / 2, y: 4, "text-anchor": "middle" }, floorLabel)),
    pointed && h("g.cursor",
      h("path", { d: `M${x(pointed.at)} ${MARGIN.top}V${bottom}` }),
      h("circle", { cx: x(pointed.at), cy: y(pointed.available), r: 4 }))));
}

function pattern(texture, style) {
  return h("pattern", { id: `version-${style}`, class: `version-${style}`, width: 8, height: 8, patternUnits: "userSpaceOnUse" },
    h("rect", { width: 8, height: 8 }), texture && h("path", { d: texture }));
}

function spoken(point) {
  const versions = Object.entries(point.availableByVersion).filter(([name]) => name).map(([name, count]) => `${count} of ${name}`);
  return `${timeOfDay(point.at)}: ${point.available} available, floor ${point.floor}. ${versions.join(", ")}`;
}

/** It doubles as the readout of the moment that is pointed at. */
function legend(point, isPointed, versions, marks) {
  const swatch = (...shape) => h("svg", { width: 14, height: 14, viewBox: "-7 -7 14 14", "aria-hidden": "true" }, shape);
  const kinds = Object.keys(MARKS).filter((kind) => marks.some((mark) => mark.kind === kind));
  return h("div.legend",
    h("ul",
      h("li", h("span.quiet", isPointed ? timeOfDay(point.at) : "Now"), h("strong", `${number(point.available)} available`)),
      versions.map(({ name, style }) => name && h("li", { key: name },
        swatch(h("rect.swatch", { x: -6.5, y: -6.5, width: 13, height: 13, rx: 3, fill: `url(#version-${style})` })),
        version(name), h("strong", number(point.availableByVersion[name]))))),
    kinds.length > 0 && h("ul.quiet", kinds.map((kind) =>
      h("li.mark", { class: kind }, swatch(h("path.glyph", { d: MARKS[kind][1] })), MARKS[kind][0]))));
}

/** The least of 1, 2, 5, 10, 20 and so on that is no smaller. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
}
