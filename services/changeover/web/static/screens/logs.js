// Follows one task's log. It is read with the viewer's own token, and never shared.

import { h } from "../dom.js";
import { call, redraw, rows } from "../live.js";
import { callout, empty, loaded, pathTo, prose } from "../parts.js";
import { taskState } from "../states.js";
import { capital } from "../text.js";
import { bySlot } from "./lists.js";

const POLL_MS = 1500;
const MOST_CHARACTERS = 200_000;
const TERMINAL_COLOURS = /\x1b\[[0-9;]*[A-Za-z]/g;
let log = {};

export function logPanel(app, chosen) {
  const live = rows(`tasks/${app}`).filter((row) => row.id).sort(bySlot);
  const ended = rows(`ended-tasks/${app}`).filter((task) => !live.some(({ id }) => id === task.id));
  const tasks = [...live, ...ended.sort((a, b) => byEnd(b) - byEnd(a))];
  // The task that was first when the panel opened stays on show, though another takes its slot.
  const taskId = chosen ?? tasks.find(({ id }) => id === log.taskId)?.id ?? tasks[0]?.id;
  if (!taskId) return loaded(`tasks/${app}`, () => empty("There is no task to show the log of."));
  if (taskId !== log.taskId) log = { taskId, text: "", decoder: new TextDecoder(), readAt: 0, isAtEnd: true };
  if (Date.now() - log.readAt > POLL_MS) readMore(log);

  const option = (id, label) => h("option", { key: id, value: id }, label);
  const onchange = (event) => location.replace(pathTo("apps", app, "logs", event.target.value));
  const showChoice = (element) => element.value !== taskId && (element.value = taskId);
  const onscroll = ({ target }) => (log.isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 20);
  const drawn = (element) => log.isAtEnd && element.scrollTo(0, element.scrollHeight);
  return h("div.logs",
    h("label.field", "Task", h("select", { onchange, drawn: showChoice },
      !tasks.some(({ id }) => id === taskId) && option(taskId, taskId),
      tasks.map((task) => option(task.id, `${task.id} · ${taskState(task).label.toLowerCase()}`)))),
    log.error && callout("idle", prose(capital(log.error))),
    (log.text || !log.error) && h("pre", { tabindex: 0, role: "region", "aria-label": "Log", onscroll, drawn },
      log.text || (log.offset === undefined ? "Loading…" : "It has written nothing yet.")));
}

const byEnd = (task) => Date.parse(task.endTime);

async function readMore(reading) {
  reading.readAt = Infinity;
  try {
    const { data = "", nextOffset = "0" } = await call("ReadLog", { taskId: reading.taskId, offset: reading.offset });
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    const text = reading.text + reading.decoder.decode(bytes, { stream: true });
    Object.assign(reading, { text: text.replace(TERMINAL_COLOURS, "").slice(-MOST_CHARACTERS), offset: nextOffset, error: "" });
  } catch (error) {
    reading.error = error.message;
  }
  reading.readAt = Date.now();
  redraw();
}
