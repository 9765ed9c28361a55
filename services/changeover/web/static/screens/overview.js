// Answers "is anything wrong, and what is it waiting for", and then lists every app.

import { freeze, undrain, unfreeze } from "../actions.js";
import { h } from "../dom.js";
import { rows, topic } from "../live.js";
import { badge, card, empty, feed, icon, link, loaded, meter, prose, search, table, version } from "../parts.js";
import { drainState, fromApp, fromGuarded, isLive, runState } from "../states.js";
import { byName, capital, counted, number, relative } from "../text.js";

const TOPICS = ["services", "clusters", "alerts", "apps", "guarded", "drains", "runs", "freezes"];
const NO_APPS = "No apps yet. Deploy one with `changeover apply FILE`, or guard a Kubernetes namespace with the label `changeover/guard=enabled`.";
const URGENCY = ["bad", "held", "busy", "idle", "good"];
const byUrgency = (a, b) => URGENCY.indexOf(a.tone) - URGENCY.indexOf(b.tone);

export function overviewScreen() {
  document.title = "Overview · changeover";
  const isLoaded = TOPICS.map(topic).every((each) => each.isLoaded);
  const apps = [...rows("apps").map(fromApp), ...rows("guarded").map(fromGuarded)];
  apps.sort((a, b) => byUrgency(a.state, b.state) || byName(a.name, b.name));
  const alerts = rows("alerts");
  const alerted = new Set(alerts.map((alert) => alert.app));
  const items = [
    ...outages(),
    ...alerts.map(alertItem),
    ...rows("freezes").map(freezeItem),
    ...rows("runs").filter((run) => !["STATE_FINISHED", "STATE_CANCELLED"].includes(run.state)).map(runItem),
    ...apps.filter(({ state, name }) => state.tone !== "good" && !(state.tone === "bad" && alerted.has(name))).map(appItem),
    ...rows("drains").map(drainItem),
  ];
  const wrong = items.filter((item) => item.tone === "bad");
  const underWay = items.filter((item) => item.tone !== "bad").sort(byUrgency);
  return [
    verdict(isLoaded, wrong, underWay, apps),
    wrong.length > 0 && card("Needs attention", null, feed("Needs attention", wrong)),
    underWay.length > 0 && card("Under way", null, feed("Under way", underWay, 6)),
    servicesStrip(),
    appsCard(apps),
  ];
}

function verdict(isLoaded, wrong, underWay, apps) {
  let [tone, title] = isLoaded ? ["good", "Nothing is wrong"] : ["idle", "Looking…"];
  if (wrong.length) [tone, title] = ["bad", `${counted(wrong.length, "thing")} need${wrong.length === 1 ? "s" : ""} attention`];
  const available = apps.reduce((sum, app) => sum + app.available, 0);
  const about = [counted(apps.length, "app"), `${counted(available, "task")} available`, underWay.length && `${number(underWay.length)} under way`];
  return h("div.heading",
    h("div.headline", { class: tone }, h("span.disc", icon(tone)), h("div", h("h1", { "aria-live": "polite" }, title), h("p.quiet", isLoaded && about.filter(Boolean).join(" · ")))),
    h("div.actions", !topic("freezes").rows.has("") && freeze()));
}

/** What cannot be read is not known to be well. */
function outages() {
  const down = rows("services").filter((service) => service.health !== "serving");
  const errors = new Set(TOPICS.map((name) => topic(name).error?.message).filter(Boolean));
  const isExplained = (message) => down.some(({ name }) => message.includes(`the ${name} service`));
  const stale = "What it knows is shown as it was last seen.";
  return [
    ...down.map(({ name, health }) => ({ title: h("strong", `The ${name} service is ${health}`), details: [stale] })),
    ...[...errors].filter((message) => !isExplained(message)).map((message) => ({ title: prose(capital(message)) })),
    ...rows("clusters").filter((cluster) => !cluster.connected || cluster.warning).map(({ name, connected, warning }) => ({
      title: h("strong", `Cluster ${name} ${connected ? "has a warning" : "is not connected"}`),
      details: [connected ? prose(warning) : "Nothing is launched or killed there until it is back."],
    })),
  ].map((item) => ({ tone: "bad", ...item }));
}

export function alertItem({ name, app, host, run, cluster, message, startTime, monitoring: { team, runbook = "" } = {} }) {
  const subject = (run && link("runs", run)) || (app && link("apps", app)) || (host && link("hosts", host)) || h("strong", cluster);
  const what = name.replace("Changeover", "").replace(/\B[A-Z]/g, " $&").toLowerCase();
  const runbookLink = /^https?:\/\//i.test(runbook) && h("a.button", { href: runbook, rel: "noreferrer", target: "_blank" }, "Runbook");
  return { tone: "bad", title: [subject, ` · alert: ${what}`, team && ` · for ${team}`], details: [prose(message)], time: startTime, actions: runbookLink };
}

export function freezeItem(frozen) {
  const { app, actor, reason, time, untilTime } = frozen;
  return {
    key: `freeze/${app}`,
    tone: "held",
    title: [app ? link("apps", app) : h("strong", "All apps"), ` · frozen by ${actor}`, untilTime && `, ends ${relative(untilTime)}`],
    details: [reason],
    time,
    actions: unfreeze(frozen),
  };
}

const titled = (kind, name, state, more) => [link(kind, name), ` · ${state.label.toLowerCase()}`, more && `, ${more}`];
const waitingFor = (blockers) => blockers?.[0] && prose(blockers[0].message);

function appItem({ name, state, blockers, app, available, size }) {
  const isRolling = isLive(app?.rollout) && state.tone !== "bad";
  const progress = isRolling ? `${number(app.status?.new)} of ${number(size)} done` : `${number(available)} of ${number(size)} available`;
  return {
    key: `app/${name}`,
    tone: state.tone,
    title: titled("apps", name, state, progress),
    details: [waitingFor(blockers) || (state.tone === "bad" && prose(app?.rollout?.reason))],
    time: isRolling && app.rollout.startTime,
  };
}

function drainItem(drain) {
  const state = drainState(drain);
  return {
    key: `drain/${drain.host}`,
    tone: state.tone,
    title: titled("hosts", drain.host, state, drain.tasksLeft && `${counted(drain.tasksLeft, "task")} left`),
    details: [waitingFor(drain.blockers) || drain.reason],
    time: drain.startTime,
    actions: !drain.owner && undrain(drain),
  };
}

export function runItem(run) {
  const state = runState(run);
  return {
    key: `run/${run.spec.name}`,
    tone: state.tone,
    title: ["Maintenance run ", titled("runs", run.spec.name, state, `${number(run.hostsDone)} of ${counted(run.hostsTotal, "host")} done`)],
    details: [waitingFor(run.blockers) || run.spec.reason],
    time: run.startTime,
  };
}

function servicesStrip() {
  const chip = (isWell, label, trouble) =>
    h("li", icon(isWell ? "good" : "bad"), label, h("span", { class: isWell && "unseen" }, isWell ? " is up" : ` is ${trouble}`));
  return h("div.strip",
    h("div", h("span.quiet", "Services"), h("ul", rows("services").map(({ name, health }) => chip(health === "serving", name, health)))),
    h("div", h("span.quiet", "Clusters"), h("ul", rows("clusters").map(({ name, driver, connected }) =>
      chip(connected, name === driver ? name : `${name} (${driver})`, "not connected")))));
}

function appsCard(apps) {
  const [box, matches] = search("Search apps");
  const found = apps.filter(({ name, state, cluster, app, guarded }) => matches(name, state.label, cluster, app?.version, guarded && "guarded"));
  if (!apps.length) return card("Apps", null, loaded("apps", () => empty(prose(NO_APPS))));
  if (!found.length) return card("Apps", box, empty("No app has that name, state, cluster or version."));
  return card("Apps", box, table("Apps", found, (each) => `${each.name} ${!each.app}`, {
    App: ({ name }) => link("apps", name),
    State: ({ state }) => badge(state),
    Available: availability,
    Floor: ({ floor }) => number(floor),
    Version: ({ app, guarded }) => (app ? version(app.version) : `guarded ${guarded.workload.kind}`),
    Cluster: rows("clusters").length > 1 && (({ cluster }) => cluster),
  }));
}

function availability({ available, size, floor, app }) {
  const old = app?.status?.old ?? 0;
  return h("span.measured",
    meter(Math.max(size, available), [[available - old, available < floor ? "bad" : "main"], [old, "old"]], floor),
    `${number(available)} of ${number(size)}`);
}
