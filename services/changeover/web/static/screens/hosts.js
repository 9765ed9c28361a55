// Every host by zone, with its load and its maintenance state; and one host with its tasks.

import { drain, undrain } from "../actions.js";
import { h } from "../dom.js";
import { rows, topic } from "../live.js";
import { badge, blockerItems, card, empty, feed, figures, heading, link, loaded, meter, search, table } from "../parts.js";
import { hostState } from "../states.js";
import { byName, counted, gibibytes, number, relative } from "../text.js";
import { eventsTable, tasksTable } from "./lists.js";
import { runItem } from "./overview.js";

const percent = ([used, total]) => `${total > 0 ? Math.round((100 * used) / total) : 0}%`;
const load = (amounts) => h("span.measured", meter(amounts[1], [[amounts[0], "main"]]), percent(amounts));

function described(host) {
  const drained = topic("drains").rows.get(host.name);
  return { ...host, drained, state: hostState(host, drained) };
}

function actionsOn({ name, drained }) {
  return [(!drained || drained.state === "STATE_SCHEDULED") && drain(name), drained && undrain(drained)];
}

export function hostsScreen() {
  const hosts = rows("hosts").map(described);
  const runs = rows("runs").sort((a, b) => Date.parse(b.startTime) - Date.parse(a.startTime));
  const [box, matches] = search("Search hosts");
  const hasClusters = hosts.some((host) => host.cluster !== hosts[0].cluster);
  const zoneOf = ({ zone, cluster }) => `${hasClusters ? `${cluster} · ` : ""}${zone ? `Zone ${zone}` : "No zone"}`;
  const zones = Map.groupBy(hosts.filter((host) => matches(host.name, host.zone, host.cluster, host.state.label)), zoneOf);
  const out = hosts.filter((host) => host.state.tone !== "good").length;
  return [
    heading("Hosts", { about: `${counted(hosts.length, "host")} · ${out ? `${number(out)} not in full service` : "all in service"}`, actions: box }),
    runs.length > 0 && card("Maintenance runs", null, feed("Maintenance runs", runs.map(runItem), 3)),
    loaded("hosts", () => {
      if (!hosts.length) return h("div.card", empty("No cluster has reported a host yet."));
      if (!zones.size) return h("div.card", empty("No host has that name, zone, cluster or state."));
      return [...zones.keys()].sort(byName).map((zone) => zoneCard(zone, zones.get(zone)));
    }),
  ];
}

function zoneCard(zone, hosts) {
  const isUsual = (host) => host.state.tone === "good";
  // In a long list, those that are out of service must not be left off the end.
  hosts.sort((a, b) => (hosts.length > 100 && isUsual(a) - isUsual(b)) || byName(a.name, b.name));
  const tasks = hosts.reduce((sum, host) => sum + host.tasks, 0);
  return card(zone, h("span.quiet", `${counted(hosts.length, "host")} · ${counted(tasks, "task")}`),
    h("div.even", table(zone, hosts, (host) => host.name, {
      Host: (host) => link("hosts", host.name),
      State: (host) => badge(host.state),
      Tasks: (host) => number(host.tasks),
      CPU: (host) => load(host.cpus),
      Memory: (host) => load(host.memory),
      Action: (host) => h("div.actions", actionsOn(host)),
    })));
}

export function hostScreen(name) {
  const above = { href: "#/hosts", label: "All hosts" };
  const found = topic("hosts").rows.get(name);
  if (!found) {
    const drained = topic("drains").rows.get(name);
    return [
      heading(name, { above, actions: drained && undrain(drained) }),
      h("div.card", loaded("hosts", () => empty("There is no such host. It may have left its cluster."))),
    ];
  }
  const host = described(found);
  const { drained, cpus, memory } = host;
  const about = drained && [`Asked for by ${drained.actor}`, drained.reason, drained.deadlineTime && `forced ${relative(drained.deadlineTime)}`];
  return [
    heading(name, { above, status: host.state, about: about?.filter(Boolean).join(" · "), actions: actionsOn(host) }),
    figures(
      ["Tasks", number(host.tasks), `on ${host.cluster}`],
      ["CPU", percent(cpus), `${number(cpus[0])} of ${number(cpus[1])} taken`],
      ["Memory", percent(memory), `${gibibytes(memory[0])} of ${gibibytes(memory[1])} taken`],
      ["Zone", host.zone || "None"]),
    drained?.blockers && card("Waiting for", null, feed("Waiting for", blockerItems(drained.blockers))),
    card("Tasks", null, tasksTable(`host-tasks/${name}`, "It is empty.")),
    card("Events", null, eventsTable(`host-events/${name}`)),
  ];
}
