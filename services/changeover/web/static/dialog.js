// Asks before an action, makes its call, and shows the API's refusal if there is one.

import { h, render } from "./dom.js";
import { call } from "./live.js";
import { button, callout, prose } from "./parts.js";

const NOTICE_MS = 5000;
const dialog = document.getElementById("dialog");
const notice = document.getElementById("notice");
let noticeTimer;
let current;

/**
 * `request` turns the form's values into the request of `method`. If there is a `preview`, the
 * action cannot be confirmed until what that resolves to is on show.
 */
export function confirm({ title, about, fields, preview, verb, isRisky, method, request, done }) {
  const asking = (current = { previewed: !preview, error: "", isBusy: false, ids: new Map() });
  const change = (changes) => {
    Object.assign(asking, changes);
    if (current === asking) draw();
  };

  async function submit(event) {
    event.preventDefault();
    if (asking.isBusy || !asking.previewed) return;
    const asked = request(Object.fromEntries(new FormData(event.target)));
    // A second try of the same request has the same id, so it cannot take effect twice.
    const same = JSON.stringify(asked);
    if (!asking.ids.has(same)) asking.ids.set(same, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    change({ isBusy: true, error: "" });
    try {
      await call(method, { ...asked, requestId: asking.ids.get(same) });
      if (current === asking) dialog.close();
      announce(done);
    } catch (error) {
      change({ isBusy: false, error: error.message });
      if (!dialog.open) announce(error.message);
    }
  }

  function draw() {
    const isWaiting = !asking.previewed && !asking.error;
    render(dialog,
      h("form", { onsubmit: submit },
        h("h2", { id: "dialog-title" }, title),
        h("p.quiet", about),
        preview && h("div.preview", asking.previewed, isWaiting && "Working out what would happen…"),
        fields,
        h("div", { role: "alert" }, asking.error && callout("bad", h("strong", "Not done. "), prose(asking.error))),
        h("div.actions",
          button("Cancel", () => dialog.close()),
          h("button", { class: isRisky ? "risky" : "primary", disabled: !asking.previewed, "aria-busy": String(asking.isBusy) }, verb))));
  }

  render(dialog);
  draw();
  dialog.showModal();
  preview?.().then((previewed) => change({ previewed }), (error) => change({ error: error.message }));
}

export const dismiss = () => dialog.open && dialog.close();

export const textField = (name, label) => h("label.field", label, h("input", { name, maxlength: 200, autocomplete: "off" }));
export const checkbox = (name, label) => h("label.check", h("input", { name, type: "checkbox" }), label);

export function choice(name, label, options) {
  return h("label.field", label, h("select", { name }, options.map(([value, text]) => h("option", { value }, text))));
}

function announce(text) {
  clearTimeout(noticeTimer);
  render(notice, h("p", text));
  noticeTimer = setTimeout(() => render(notice), NOTICE_MS);
}
