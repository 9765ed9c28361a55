// One maintenance run: how far it is, what it waits for, and each host's part.

import { runActions } from "../actions.js";
import { h } from "../dom.js";
import { rows, topic } from "../live.js";
import { ago, badge, blockerItems, card, feed, figures, heading, link, loaded, meter, prose, table } from "../parts.js";
import { runHostState, runState } from "../states.js";
import { length, millisecondsOf, number, relative } from "../text.js";

const ORDER = ["bad", "busy", "held", "idle", "good"];

export function runScreen(name) {
  const above = { href: "#/hosts", label: "All hosts" };
  const run = topic(`run/${name}`).rows.get("");
  const about = run && [`A maintenance run that ${run.actor} began ${relative(run.startTime)}`, run.spec.reason, ...(run.spec.windows ?? [])];
  return [
    heading(name, { above, status: run && runState(run), about: about?.filter(Boolean).join(" · "), actions: run && runActions(run) }),
    loaded(`run/${name}`, () => progress(run, rows(`run/${name}`, "host/"))),
  ];
}

function progress({ hostsTotal, hostsDone = 0, hostsFailed = 0, hostTime, timeLeft, blockers, spec }, hosts) {
  const rank = (host) => ORDER.indexOf(runHostState(host).tone);
  hosts.sort((a, b) => rank(a) - rank(b) || (a.position ?? 0) - (b.position ?? 0));
  const underWay = hosts.filter((host) => ["busy", "held"].includes(runHostState(host).tone)).length;
  return [
    figures(
      ["Done", `${number(hostsDone)} of ${number(hostsTotal)}`, meter(hostsTotal, [[hostsDone, "main"], [underWay, "old"], [hostsFailed, "bad"]])],
      ["Under way", number(underWay), spec.oneAtATime && `one ${spec.oneAtATime} at a time`],
      ["Failed", number(hostsFailed), `it stops at ${number(spec.maxFailures || 1)}`],
      ["Time left", timeLeft ? length(millisecondsOf(timeLeft)) : "–", hostTime && `about ${length(millisecondsOf(hostTime))} a host`]),
    blockers && card("Waiting for", null, feed("Waiting for", blockerItems(blockers))),
    card("Hosts", null, table("Hosts", hosts, (host) => host.host, {
      Host: (host) => link("hosts", host.host),
      State: (host) => h("div", badge(runHostState(host)), host.message && h("p.quiet", prose(host.message))),
      Since: (host) => ago(host.stateTime),
      Runner: ({ handover }) => handover && [handover.runner, handover.silent && " (silent)"],
    })),
  ];
}
