// Takes a token, which goes to the server once and is kept nowhere in the browser.

import { h } from "../dom.js";
import { connection, redraw, signIn } from "../live.js";
import { callout, prose } from "../parts.js";
import { capital } from "../text.js";

async function onsubmit(event) {
  event.preventDefault();
  const token = event.target.elements.token.value;
  event.target.reset();
  try {
    await signIn(token);
  } catch (error) {
    connection.ending = error.code === "UNAUTHENTICATED" ? "that token is wrong, or has been revoked" : error.message;
    redraw();
  }
}

export function signInScreen() {
  document.title = "Sign in · changeover";
  return h("main.sign-in", { key: "sign-in" },
    h("form.card", { onsubmit },
      h("img", { src: "icon.svg", alt: "", width: 44, height: 44 }),
      h("h1", "Sign in to changeover"),
      h("p.quiet", prose("`changeover token` prints the admin's token. What you may change depends on the token's role.")),
      h("label.field", "Token", h("input", { id: "token", type: "password", required: true, autofocus: true, autocomplete: "off" })),
      h("div", { role: "alert" }, connection.ending && callout("bad", `${capital(connection.ending)}.`)),
      h("button.primary", "Sign in")));
}
