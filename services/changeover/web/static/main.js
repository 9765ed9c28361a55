// The frame around every screen, and the choice of screen by the address's fragment.

import { dismiss } from "./dialog.js";
import { h, render } from "./dom.js";
import { connection, isSignedIn, rows, signOut, start } from "./live.js";
import { badge, button, callout, empty, heading } from "./parts.js";
import { appScreen } from "./screens/app.js";
import { gateScreen } from "./screens/gate.js";
import { hostScreen, hostsScreen } from "./screens/hosts.js";
import { overviewScreen } from "./screens/overview.js";
import { runScreen } from "./screens/runs.js";
import { signInScreen } from "./screens/sign-in.js";
import { spotScreen } from "./screens/spot.js";
import { timeOfDay } from "./text.js";

const page = document.getElementById("page");
let shownPlace;

function draw() {
  if (!isSignedIn()) {
    dismiss();
    render(page, signInScreen());
    return;
  }
  const [kind = "", name, ...rest] = path();
  const [section, screen] = route(kind, name, rest);
  const place = `${kind}/${name}`;
  const { lostAt } = connection;
  const focusMain = () => page.querySelector("main").focus({ preventScroll: true });
  render(page,
    h("header.bar", button("Skip to content", focusMain, "skip"), bar(section)),
    h("div.lost", { role: "alert" }, lostAt !== null &&
      callout("bad", h("strong", "Connection lost. "), `This is how things stood at ${timeOfDay(lostAt)}. Trying again…`)),
    h("main", { key: place, tabindex: -1 }, screen));
  if (shownPlace && place !== shownPlace) {
    scrollTo(0, 0);
    focusMain();
  }
  shownPlace = place;
}

function path() {
  try {
    const parts = location.hash.split("/").slice(1).filter(Boolean).map(decodeURIComponent);
    return parts.some((part) => /\p{C}|[^\S ]/u.test(part) || part.length > 300) ? ["?"] : parts;
  } catch {
    return ["?"];
  }
}

function route(kind, name, rest) {
  if (kind === "apps" && name) return ["Overview", appScreen(name, ...rest)];
  if (kind === "runs" && name) return ["Hosts", runScreen(name)];
  if (kind === "hosts") return ["Hosts", name ? hostScreen(name) : hostsScreen()];
  if (kind === "gate") return ["Gate", gateScreen()];
  if (kind === "spot") return ["Spot", spotScreen()];
  if (kind === "" || kind === "apps") return ["Overview", overviewScreen()];
  return ["", [heading("No such page", {}), empty(h("a", { href: "#/" }, "Go to the overview"))]];
}

function bar(current) {
  const sections = { Overview: "#/", Hosts: "#/hosts", Gate: "#/gate" };
  if (current === "Spot" || rows("groups").length) sections.Spot = "#/spot";
  const link = ([title, href]) => h("a", { href, "aria-current": title === current && "page" }, title);
  return h("div.inside",
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }), "changeover"),
    h("nav.tabs", { "aria-label": "Sections" }, Object.entries(sections).map(link)),
    h("div.actions", badge(freshness()), button("Sign out", signOut, "plain")));
}

function freshness() {
  if (connection.lostAt !== null) return { tone: "bad", label: "Offline" };
  const isWhole = rows("services").every((service) => service.health === "serving");
  return isWhole ? { tone: "good", label: "Live" } : { tone: "bad", label: "Service down" };
}

addEventListener("keydown", (event) => {
  const box = page.querySelector("input.search");
  if (event.key === "/" && box && !event.target.closest("input, select, dialog")) {
    event.preventDefault();
    box.focus();
  }
});

start(draw);
