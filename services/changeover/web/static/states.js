// How things stand, each as a tone and a word. JSON leaves out zeroes, so they are put back here.

import { capital, words } from "./text.js";

const state = (tone, label) => ({ tone, label });
const LIVE = ["STATE_ACTIVE", "STATE_PAUSED", "STATE_AWAITING_PULSE"];

export const isLive = (rollout) => LIVE.includes(rollout?.state);
export const isAtCanary = (rollout) => isLive(rollout) && !!rollout.canary && !rollout.canary.passed && !rollout.rollbackVersion;

/** An app of ours, in the shape that it shares with a guarded workload. */
export function fromApp(app) {
  const { available = 0, floor = 0, blockers = [] } = app.status ?? {};
  const { name, instances: size = 0, cluster } = app.spec;
  return { name, size, cluster, available, floor, blockers, app, state: appState(app, available, floor) };
}

export function fromGuarded(guarded) {
  const { available = 0, floor = 0, blockers = [], moves = [] } = guarded;
  const { app: name, size = 0, cluster } = guarded.workload;
  let standing = state("good", "Steady");
  if (guarded.nameIsTaken) standing = state("bad", "Not guarded");
  else if (blockers.some((blocker) => blocker.stuck)) standing = state("bad", "Stuck");
  else if (available < floor) standing = state("bad", "Below floor");
  else if (moves.length) standing = state("busy", "Moving");
  else if (available < size) standing = state("busy", "Short");
  return { name, size, cluster, available, floor, blockers, guarded, state: standing };
}

function appState({ status = {}, rollout = {}, deleting, stableVersion }, available, floor) {
  if (status.phase === "PHASE_STUCK") return state("bad", "Stuck");
  if (deleting) return state("busy", "Deleting");
  // An app's first deploy begins at nothing, which is no cause for alarm.
  if (available < floor && (stableVersion || !isLive(rollout))) return state("bad", "Below floor");
  if (isLive(rollout) || rollout.state === "STATE_FAILED") return rolloutState(rollout);
  return status.phase === "PHASE_STEADY" ? state("good", "Steady") : state("busy", "Changing");
}

export function rolloutState(rollout) {
  if (rollout.state === "STATE_ACTIVE") {
    if (rollout.rollbackVersion) return state("busy", "Rolling back");
    return state("busy", isAtCanary(rollout) ? "Canary" : "Rolling out");
  }
  if (rollout.state === "STATE_ROLLED_FORWARD") return state("good", "Rolled out");
  if (rollout.state === "STATE_FAILED") return state("bad", "Rollout failed");
  return named(rollout.state, { held: ["paused", "awaiting pulse", "rolled back", "aborted"] }, "idle");
}

export function drainState(drain) {
  if (drain.blockers?.some((blocker) => blocker.stuck)) return state("bad", "Drain stuck");
  return named(drain.state, { busy: ["draining"], idle: ["drained"] }, "held");
}

export function hostState(host, drain) {
  if (host.unreachable) return state("bad", "Unreachable");
  if (drain) return drainState(drain);
  return host.cordoned ? state("held", "Cordoned") : state("good", "In service");
}

export function runState(run) {
  if (run.stuck) return state("bad", "Stuck");
  return named(run.state, { busy: ["running"], held: ["paused"], bad: ["stopped"], good: ["finished"] }, "idle");
}

export const runHostState = (host) => named(host.state, { idle: ["pending"], good: ["done"], bad: ["failed"], held: ["ready"] }, "busy");
export const evidenceState = (evidence) => named(evidence.result, { good: ["passing"], bad: ["failed"] }, "held");

export function permitState(permit) {
  return permit.abandoned ? state("bad", "Abandoned") : named(permit.state, { held: ["waiting"], idle: ["ended"] }, "busy");
}

export function taskState(task) {
  if (task.state === "STATE_ENDED") return named(task.endReason?.replace("END_", ""), { bad: ["exited"] }, "idle");
  if (task.state === "STATE_UNREACHABLE") return state("bad", "Unreachable");
  if (task.withdrawal) return state("held", task.killTime ? "Stopping" : "Withdrawn");
  if (task.state === "STATE_STARTING" || task.health === "HEALTH_UNKNOWN") return state("busy", "Starting");
  if (task.routing === "ROUTING_NOT_ROUTED" && task.health === "HEALTH_HEALTHY") return state("busy", "Not routed");
  return named(task.health, { good: ["healthy"], bad: ["failing"] }, "held");
}

function named(value, wordsByTone, otherwise) {
  const word = words(value);
  const tone = Object.keys(wordsByTone).find((each) => wordsByTone[each].includes(word));
  return state(tone ?? otherwise, capital(word));
}
