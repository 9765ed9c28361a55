// One app or guarded workload: its timeline, what it waits for, and its tasks, history and logs.

import { freeze, rolloutActions } from "../actions.js";
import { h } from "../dom.js";
import { now, rows, topic } from "../live.js";
import { ago, badge, blockerItems, card, empty, feed, figures, heading, link, loaded, pathTo, prose, table, tabs, version } from "../parts.js";
import { evidenceState, fromApp, fromGuarded, isLive, rolloutState } from "../states.js";
import { capital, length, number, relative, words } from "../text.js";
import { timelineCard } from "../timeline.js";
import { eventsTable, tasksTable } from "./lists.js";
import { logPanel } from "./logs.js";
import { alertItem, freezeItem } from "./overview.js";

const ABOVE = { href: "#/", label: "All apps" };

export function appScreen(name, tab = "tasks", taskId) {
  const [app, guarded] = [topic("apps").rows.get(name), topic("guarded").rows.get(name)];
  if (!app && !guarded) {
    const missing = () => loaded("guarded", () => empty("There is no such app. It may have been deleted."));
    return [heading(name, { above: ABOVE }), h("div.card", loaded("apps", missing))];
  }
  const shown = app ? fromApp(app) : fromGuarded(guarded);
  const freezes = rows("freezes").filter((each) => !each.app || each.app === name);
  const history = app ? rows(`history/${name}`, "rollout/").sort((a, b) => b.number - a.number) : [];
  const trouble = topic(app ? "apps" : "guarded").error;
  const notes = [
    trouble && { tone: "bad", title: prose(capital(trouble.message)), details: ["This is how the app was last seen."] },
    ...rows("alerts").filter((alert) => alert.app === name).map(alertItem),
    ...freezes.map(freezeItem),
    ...(guarded?.workload.warnings ?? []).map((warning) => ({ tone: "held", title: prose(warning) })),
  ].filter(Boolean);
  const panels = {
    tasks: () => tasksTable(`tasks/${name}`, "No task is running."),
    history: app && (() => historyTable(name, history)),
    events: () => eventsTable(`events/${name}`),
    logs: () => logPanel(name, taskId),
  };
  const offered = Object.keys(panels).filter((each) => panels[each]);
  const current = offered.includes(tab) ? tab : "tasks";
  return [
    heading(name, {
      above: ABOVE,
      status: shown.state,
      actions: [app && rolloutActions(app, freezes.length > 0, history), !freezes.some((each) => each.app) && freeze(name)],
    }),
    notes.length > 0 && h("div.card", { key: "notes" }, feed("Notes", notes)),
    app ? appFigures(shown) : guardedFigures(shown),
    timelineCard(name),
    h("div.columns",
      shown.blockers.length > 0 && card("Waiting for", null, feed("Waiting for", blockerItems(shown.blockers))),
      isLive(app?.rollout) && app.rollout.canary && canaryCard(app.rollout.canary),
      guarded?.moves && movesCard(guarded.moves)),
    h("section.card", { key: "details", "aria-label": "Details" },
      tabs("Details", capital(current), offered.map((each) => [capital(each), pathTo("apps", name, each)])),
      panels[current]()),
  ];
}

function appFigures({ app, available, size, floor, cluster }) {
  const { status = {}, rollout = {} } = app;
  const others = [[status.unhappy, "not ready"], [status.draining, "leaving"], [status.atRisk, "to move"]];
  const note = others.filter(([count]) => count).map(([count, what]) => `${number(count)} ${what}`).join(" · ");
  return figures(
    ["Available", `${number(available)} of ${number(size)}`, note || `on ${cluster}`],
    floorFigure(available, floor),
    ["Version", version(app.version), status.phase === "PHASE_STEADY" && !status.old ? "on every task" : `${number(status.new)} of ${number(size)} run it`],
    rollout.number && ["Latest rollout", rolloutState(rollout).label, rollout.endTime ? `ended ${relative(rollout.endTime)}` : `began ${relative(rollout.startTime)}`]);
}

function guardedFigures({ guarded: { workload }, available, size, floor, cluster }) {
  return figures(
    ["Available", `${number(available)} of ${number(size)}`, `on ${cluster}`],
    ["Floor", number(floor), workload.floorSource],
    ["Guarded", workload.kind, "Kubernetes runs it"],
    ["Moves", capital(words(workload.method)), workload.noSurgeReason]);
}

function floorFigure(available, floor) {
  const margin = available - floor;
  return ["Floor", number(floor), margin < 0 ? `${number(-margin)} short of it` : `${margin ? number(margin) : "none"} to spare`];
}

function canaryCard({ step = 1, stepCount, passed, holdStartTime, evidence = [], errors = {} }) {
  const stage = (at) => (passed || at < step ? "passed" : at === step ? "now" : "to come");
  const steps = Array.from({ length: stepCount }, (_, at) =>
    h("li", { class: stage(at + 1).replace(" ", "-") }, h("strong", `Step ${at + 1}`), ` · ${stage(at + 1)}`));
  const rate = (failed = 0, requests) => `${number(failed)} of ${number(requests)} requests failed`;
  const items = evidence.map((each) => {
    const { tone, label } = evidenceState(each);
    return { tone, title: [h("strong", `${label}: `), prose(each.message)] };
  });
  return card("Canary", !passed && h("span.quiet", holdStartTime ? `holding for ${length(now() - Date.parse(holdStartTime))}` : "starting"),
    h("ol.stages", { "aria-label": "Steps" }, steps),
    errors.canaryRequests && h("p.note", `Canary: ${rate(errors.canaryErrors, errors.canaryRequests)}. Stable: ${rate(errors.stableErrors, errors.stableRequests)}.`),
    items.length ? feed("Evidence", items) : h("p.note", "No check has given any evidence."));
}

function movesCard(moves) {
  return card("Moves", null, table("Moves", moves, (move) => move.taskId, {
    Task: (move) => move.taskId,
    Host: (move) => link("hosts", move.host),
    For: (move) => words(move.cause),
    Stage: (move) => words(move.stage),
  }));
}

function historyTable(name, history) {
  const runs = (each) => topic(`history/${name}`).rows.get(`version/${each}`)?.runs;
  return loaded(`history/${name}`, () => table("Rollouts", history, (rollout) => rollout.number, {
    Rollout: (rollout) => h("strong", `#${rollout.number}`),
    Outcome: (rollout) => h("div", badge(rolloutState(rollout)), rollout.reason && h("p.quiet", prose(rollout.reason))),
    Version: ({ toVersion, rollbackVersion }) => h("div",
      version(toVersion), rollbackVersion && [" back to ", version(rollbackVersion)],
      h("p.quiet.clipped", { title: runs(toVersion) }, runs(toVersion))),
    By: (rollout) => rollout.actor,
    Began: (rollout) => ago(rollout.startTime),
    Took: ({ startTime, endTime }) => endTime && length(Date.parse(endTime) - Date.parse(startTime)),
  }));
}
