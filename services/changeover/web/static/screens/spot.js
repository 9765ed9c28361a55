// What the managed cloud groups cost, what spot saves, and the swaps that are under way.

import { h } from "../dom.js";
import { rows, topic } from "../live.js";
import { badge, callout, card, empty, feed, figures, heading, link, loaded, meter, prose, table } from "../parts.js";
import { byName, counted, dollars, number, relative, words } from "../text.js";

const HOURS_A_MONTH = 730;

export function spotScreen() {
  const groups = rows("groups").sort((a, b) => byName(a.name, b.name));
  const { settings, errors = [] } = topic("spot").rows.get("") ?? {};
  let status;
  if (settings?.dryRun) status = { tone: "held", label: "Dry run" };
  else if (settings && groups.length && !settings.enabled) status = { tone: "idle", label: "Disabled" };
  const none = prose("No auto scaling group is managed. Name a region and groups under `capacity` in the config.");
  return [
    heading("Spot", { status, about: settings?.region && `Auto scaling groups in ${settings.region}` }),
    errors.map((error) => callout("bad", prose(error))),
    loaded("groups", () => (groups.length ? savings(groups) : h("div.card", empty(none)))),
  ];
}

function savings(groups) {
  const sum = (valueOf) => groups.reduce((total, group) => total + (valueOf(group) ?? 0), 0);
  const [price, onDemandPrice, saving] = ["price", "onDemandPrice", "saving"].map((name) => sum((group) => group.cost?.[name]));
  const [spot, onDemand] = [sum((group) => group.spotInstances), sum((group) => group.onDemandInstances)];
  const unpriced = sum((group) => group.unpricedInstances);
  const swaps = groups.flatMap(({ name, swaps: found = [] }) => found.map((swap) => swapItem(name, swap)));
  return [
    figures(
      ["Saved an hour", dollars(saving), onDemandPrice > 0 && `${Math.round((100 * saving) / onDemandPrice)}% of the on-demand price`],
      ["Saved a month", dollars(saving * HOURS_A_MONTH), "at today's prices"],
      ["Cost an hour", dollars(price), unpriced ? `without ${counted(unpriced, "unpriced instance")}` : `${dollars(onDemandPrice)} on demand`],
      ["On spot", `${number(spot)} of ${number(spot + onDemand)}`, "instances"]),
    swaps.length > 0 && card("Swaps", null, feed("Swaps", swaps)),
    card("Groups", null, table("Groups", groups, (group) => group.name, {
      Group: (group) => h("strong", group.name),
      State: (group) => h("div", badge(groupState(group)),
        [group.error, group.adviceReason, ...(group.notes ?? [])].filter(Boolean).map((text) => h("p.quiet", prose(text)))),
      "On spot": ({ spotInstances = 0, onDemandInstances = 0 }) => h("span.measured",
        meter(spotInstances + onDemandInstances, [[spotInstances, "main"]]), `${number(spotInstances)} of ${number(spotInstances + onDemandInstances)}`),
      "Cost an hour": ({ cost }) => (cost ? dollars(cost.price) : "–"),
      Saved: ({ cost }) => (cost ? dollars(cost.saving) : "–"),
    })),
  ];
}

function groupState({ error, settled }) {
  if (error) return { tone: "bad", label: "Failing" };
  return settled ? { tone: "good", label: "As advised" } : { tone: "busy", label: "Changing" };
}

function swapItem(group, { instanceId, host, state, reason, startTime, reclaimTime }) {
  return {
    tone: reclaimTime ? "bad" : "busy",
    title: [host ? link("hosts", host) : h("strong", instanceId), ` of ${group} · ${words(state)}`],
    details: [`Reason: ${words(reason)}.${reclaimTime ? ` The cloud takes it back ${relative(reclaimTime)}.` : ""}`],
    time: startTime,
  };
}
