// Numbers, times and the API's names, as people read them.

import { now } from "./live.js";

const numbers = new Intl.NumberFormat("en");
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const calendar = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short" });

export const number = (value = 0) => numbers.format(value);
export const counted = (count = 0, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const capital = (text = "") => text.charAt(0).toUpperCase() + text.slice(1);
export const byName = new Intl.Collator("en", { numeric: true }).compare;

/** `STATE_ROLLED_BACK` becomes `rolled back`. */
export const words = (name = "") => name.split("_").slice(1).join(" ").toLowerCase();

/** Of a Duration, which arrives as `90.5s`. */
export const millisecondsOf = (duration = "0s") => parseFloat(duration) * 1000;

export function length(milliseconds) {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  const pair = (large, unit, small, smallUnit) =>
    `${Math.floor(large)}${unit}${Math.floor(small) ? ` ${Math.floor(small)}${smallUnit}` : ""}`;
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return pair(seconds / 60, "m", seconds % 60, "s");
  if (seconds < 86400) return pair(seconds / 3600, "h", (seconds % 3600) / 60, "m");
  return pair(seconds / 86400, "d", (seconds % 86400) / 3600, "h");
}

export function relative(timestamp) {
  const elapsed = now() - Date.parse(timestamp);
  return elapsed > -1000 ? `${length(elapsed).split(" ")[0]} ago` : `in ${length(-elapsed)}`;
}

/** In the viewer's own time zone, with the date unless that is today. */
export function timeOfDay(time) {
  const date = new Date(time);
  return (date.toDateString() === new Date(now()).toDateString() ? clock : calendar).format(date);
}

export const clockTime = (time) => clock.format(time);
export const gibibytes = (bytes) => `${number(Math.round(bytes / 2 ** 30 * 10) / 10)} GiB`;
export const dollars = (amount = 0) =>
  amount.toLocaleString("en", { style: "currency", currency: "USD", maximumFractionDigits: amount < 1 ? 3 : 2 });
