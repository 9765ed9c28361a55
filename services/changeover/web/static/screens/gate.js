// The SLA gate: its freezes, its shared budgets, and the permits that it has granted or holds back.

import { freeze } from "../actions.js";
import { h } from "../dom.js";
import { rows, topic } from "../live.js";
import { ago, badge, card, empty, feed, heading, link, loaded, meter, prose, table } from "../parts.js";
import { permitState } from "../states.js";
import { byName, number, words } from "../text.js";
import { truncation } from "./lists.js";
import { freezeItem } from "./overview.js";

const MOST_NAMES = 6;

export function gateScreen() {
  const freezes = rows("freezes");
  return [
    heading("Gate", { about: "Every task leaves service through here, whatever the reason.", actions: !topic("freezes").rows.has("") && freeze() }),
    card("Freezes", null, loaded("freezes", () => (freezes.length ? feed("Freezes", freezes.map(freezeItem)) : empty("Nothing is frozen.")))),
    card("Budgets", null, loaded("budgets", budgets)),
    card("Permits", null, loaded("permits", permits)),
  ];
}

function budgets() {
  const found = rows("budgets").sort((a, b) => byName(a.budget.name, b.budget.name));
  if (!found.length) return empty("There are no budgets. One limits how far several apps together may fall short of their sizes.");
  return table("Budgets", found, ({ budget }) => budget.name, {
    Budget: ({ budget }) => h("strong", budget.name),
    State: ({ budget: { maxUnavailable = 0 }, unavailable = 0 }) =>
      badge(unavailable < maxUnavailable ? { tone: "good", label: "Open" } : { tone: "held", label: "Spent" }),
    Unavailable: ({ budget: { maxUnavailable = 0 }, unavailable = 0 }) =>
      h("span.measured", meter(maxUnavailable, [[unavailable, "main"]]), `${number(unavailable)} of ${number(maxUnavailable)}`),
    Apps: ({ budget: { apps = [] } }) => h("span.long",
      apps.slice(0, MOST_NAMES).map((app, at) => [at > 0 && ", ", link("apps", app)]),
      apps.length > MOST_NAMES && ` and ${number(apps.length - MOST_NAMES)} more`),
  });
}

function permits() {
  const found = rows("permits").filter((row) => row.taskId).sort((a, b) => byName(a.taskId, b.taskId));
  if (!found.length) return empty("No task is leaving service, and none is waiting to.");
  return [
    table("Permits", found, (permit) => permit.taskId, {
      Task: (permit) => h("span.id", permit.taskId),
      State: (permit) => h("div", badge(permitState(permit)), permit.blocker && h("p.quiet", prose(permit.blocker.message))),
      App: (permit) => link("apps", permit.app),
      Host: (permit) => permit.host && link("hosts", permit.host),
      For: ({ cause, force }) => [words(cause), force && `, forced: ${force.reason}`],
      Holder: (permit) => permit.holder,
      Asked: (permit) => ago(permit.requestTime),
    }),
    truncation("permits", found, "changeover permits"),
  ];
}
