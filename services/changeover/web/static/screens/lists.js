// The tables of tasks and of events, which apps and hosts both have.

import { h } from "../dom.js";
import { rows } from "../live.js";
import { ago, badge, empty, link, loaded, pathTo, prose, table, version } from "../parts.js";
import { taskState } from "../states.js";
import { byName, number, timeOfDay } from "../text.js";

export const bySlot = (a, b) => byName(a.app, b.app) || (a.slot ?? 0) - (b.slot ?? 0) || byName(a.createTime, b.createTime);

export function tasksTable(name, ifNone) {
  const isOfHost = name.startsWith("host-");
  const tasks = rows(name).filter((row) => row.id).sort(bySlot);
  const hasVersions = tasks.some((task) => task.version); // Guarded pods have neither that nor a slot.
  return loaded(name, () => (!tasks.length ? empty(ifNone) : [
    table("Tasks", tasks, (task) => task.id, {
      Task: (task) => h("a.id", { href: pathTo("apps", task.app, "logs", task.id), title: "Its log" }, task.id),
      State: (task) => h("div", badge(taskState(task)), task.message && h("p.quiet", task.message)),
      Slot: hasVersions && ((task) => task.version && number(task.slot)),
      Version: hasVersions && ((task) => task.version && version(task.version)),
      App: isOfHost && ((task) => link("apps", task.app)),
      Host: !isOfHost && ((task) => link("hosts", task.host)),
      Started: (task) => ago(task.createTime),
    }),
    truncation(name, tasks, !isOfHost && `changeover status ${tasks[0].app}`),
  ]));
}

export function truncation(name, shown, command) {
  return rows(name).some((row) => row.more) && h("p.note", `These are the first ${number(shown.length)}. `,
    command && prose(`\`${command}\` lists them all.`));
}

export function eventsTable(name) {
  const events = rows(name).sort((a, b) => Date.parse(b.time) - Date.parse(a.time) || b.sequence - a.sequence);
  return loaded(name, () => (!events.length ? empty("Nothing has happened here lately.") :
    table("Events", events, (event) => `${event.service}/${event.sequence}`, {
      Time: (event) => h("time", { datetime: event.time }, timeOfDay(event.time)),
      Type: (event) => h("code", event.type),
      Message: (event) => h("span.long", prose(event.message)),
      By: (event) => event.actor,
    })));
}
