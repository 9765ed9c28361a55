// The urgent actions, each as a button that asks first.

import { checkbox, choice, confirm, textField } from "./dialog.js";
import { h } from "./dom.js";
import { call, now } from "./live.js";
import { blockerItems, button, callout, feed, prose, version } from "./parts.js";
import { isAtCanary, isLive } from "./states.js";
import { counted, length, millisecondsOf, number, words } from "./text.js";

const MOST_STEPS = 40;
const reasonField = () => textField("reason", "Reason, for the record");
const action = (label, question, kind) => button(label, () => confirm({ verb: label, ...question }), kind);

export function rolloutActions(app, isFrozen, history) {
  const { rollout } = app;
  const { name } = app.spec;
  const steer = (verb) => ({
    method: "SteerRollout",
    request: ({ reason }) => ({ name, action: `ACTION_${verb}`, reason }),
  });
  return !app.deleting && [
    isLive(rollout) && rollout.state !== "STATE_PAUSED" && action("Pause", {
      title: `Pause the rollout of ${name}?`,
      about: "It stays where it is until it is resumed. Drains and the replacement of failed tasks go on.",
      fields: reasonField(),
      done: `The rollout of ${name} is paused.`,
      ...steer("PAUSE"),
    }),
    rollout?.state === "STATE_PAUSED" && action("Resume", {
      title: `Resume the rollout of ${name}?`,
      about: ["It goes on towards version ", version(app.version), "."],
      done: `The rollout of ${name} goes on.`,
      ...steer("RESUME"),
    }, "primary"),
    isAtCanary(rollout) && action("Promote", {
      title: `Promote the canary of ${name}?`,
      about: `This ends the hold of step ${rollout.canary.step} of ${rollout.canary.stepCount}, whatever the evidence so far.`,
      fields: rollout.canary.step < rollout.canary.stepCount && checkbox("all", "Skip the later steps too"),
      method: "PromoteCanary",
      request: ({ all }) => ({ name, all: !!all }),
      done: `The canary of ${name} is promoted.`,
    }, "primary"),
    rollBack(app, isFrozen, history),
  ];
}

/** It names its version, so that what is confirmed is what happens, whatever is deployed meanwhile. */
function rollBack(app, isFrozen, history) {
  const { name } = app.spec;
  const rolledOut = history.filter((each) => each.state === "STATE_ROLLED_FORWARD").map((each) => each.toVersion);
  const rejected = history.filter((each) => each.rollbackVersion).map((each) => each.toVersion);
  const versions = [...new Set([app.stableVersion, ...rolledOut])].filter((each) => each && each !== app.version);
  versions.sort((a, b) => rejected.includes(a) - rejected.includes(b));
  const describe = (each) => (rejected.includes(each) ? `${each} (was rolled back before)` : each);
  return versions.length > 0 && action("Roll back", {
    title: `Roll back ${name}?`,
    about: ["Version ", version(app.version), " leaves service as fast as the floor allows. Size and policy stay as they are."],
    fields: [
      choice("to", "Go back to", versions.map((each) => [each, describe(each)])),
      reasonField(),
      isFrozen && checkbox("despiteFreeze", "Pass the freeze, on record"),
    ],
    isRisky: true,
    method: "RollBackApp",
    request: ({ to, reason, despiteFreeze }) => ({ name, version: to, reason, despiteFreeze: !!despiteFreeze }),
    done: `Rolling back ${name}.`,
  });
}

export function drain(host) {
  return action("Drain", {
    title: `Drain ${host}?`,
    about: "It is closed to new tasks, and its tasks move within their floors. This is the dry run:",
    preview: async () => forecast((await call("PlanDrain", { hosts: [host] })).forecast ?? {}),
    fields: reasonField(),
    isRisky: true,
    method: "DrainHosts",
    request: ({ reason }) => ({ hosts: [host], reason }),
    done: `Draining ${host}.`,
  });
}

function forecast({ steps = [], finishes, blockers, estimate, caveats = [], omittedSteps = 0, evictions = [] }) {
  const unlisted = Math.max(0, steps.length - MOST_STEPS) + omittedSteps;
  const outcome = steps.length
    ? `It would finish in ${counted(steps.length + omittedSteps, "step")}, and about ${length(Math.max(1000, millisecondsOf(estimate)))}.`
    : "No task has to move.";
  const step = ({ action: verb, app, host, available }) =>
    h("li", h("strong", words(verb)), ` ${app} on ${host} `, h("span.quiet", `· ${number(available)} available`));
  return [
    finishes ? callout("good", outcome) : callout("bad", "It would not finish as things stand."),
    blockers && feed("Obstacles", blockerItems(blockers), Infinity),
    steps.length > 0 && h("ol.steps", { tabindex: 0, "aria-label": "Steps" }, steps.slice(0, MOST_STEPS).map(step)),
    unlisted > 0 && h("p.quiet", `And ${counted(unlisted, "more step")}.`),
    evictions.map(({ name, refusal, loss }) => h("p", `It would evict ${[name, refusal, loss].filter(Boolean).join(": ")}`)),
    caveats.map((caveat) => h("p.quiet", "Not foreseen: ", prose(caveat))),
  ];
}

export function undrain({ host, owner }) {
  return action("Undrain", {
    title: `Put ${host} back in service?`,
    about: ["It takes new tasks again. Those that have moved stay where they are.", owner && ` This ends a drain that belongs to ${owner.name}.`],
    method: "UndrainHosts",
    request: () => ({ hosts: [host] }),
    done: `${host} is back in service.`,
  });
}

/** Of one app, or with no name, of all. */
export function freeze(app = "") {
  const ends = [["", "When it is lifted"], [1, "In an hour"], [4, "In 4 hours"], [24, "In a day"]];
  const askedAt = now();
  return action(app ? "Freeze" : "Freeze all", {
    title: `Freeze ${app || "all apps"}?`,
    about: "No rollout begins, and no working task is removed for a deploy, a drain or a scale-down. Failed tasks are still replaced.",
    fields: [reasonField(), choice("hours", "It ends", ends)],
    isRisky: true,
    method: "SetFreeze",
    request: ({ reason, hours }) => ({ frozen: true, app, reason, untilTime: hours ? new Date(askedAt + hours * 3600e3) : null }),
    done: `Removals of ${app || "all apps"} are frozen.`,
  });
}

export function unfreeze({ app = "", actor, reason }) {
  return action("Unfreeze", {
    title: `Lift the freeze on ${app || "all apps"}?`,
    about: `It was set by ${actor}${reason ? ` (${reason})` : ""}. Whatever it holds up goes on at once.`,
    method: "SetFreeze",
    request: () => ({ frozen: false, app }),
    done: "The freeze is lifted.",
  });
}

export function runActions({ spec: { name }, state }) {
  const steer = (verb) => ({ method: "SteerRun", request: () => ({ run: name, action: `ACTION_${verb}` }) });
  return [
    state === "STATE_RUNNING" && action("Pause", {
      title: `Pause the run ${name}?`,
      about: "Hosts that have not been handed over are reopened. The others are seen through.",
      done: `The run ${name} is paused.`,
      ...steer("PAUSE"),
    }),
    ["STATE_PAUSED", "STATE_STOPPED"].includes(state) && action("Resume", {
      title: `Resume the run ${name}?`,
      about: "It goes on with the next host. Those that have failed stay closed.",
      done: `The run ${name} goes on.`,
      ...steer("RESUME"),
    }, "primary"),
  ];
}
