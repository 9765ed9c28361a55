"""Debian's Chromium, headless, driven by Playwright."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.end_to_end.deployment import require

WIDE, NARROW = {"width": 1200, "height": 800}, {"width": 375, "height": 760}
PATIENCE_MS = 60_000

expect.set_options(timeout=PATIENCE_MS)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        with contextlib.closing(browser):
            yield browser


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").wait_for()
    return page


def settle(page):
    """Until it has been drawn again, and its chart has been fitted to the window."""
    page.evaluate(
        "async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }"
    )


def visit(page, path):
    """Go to a screen, as a link would, and wait until all of it has arrived."""
    page.evaluate("(path) => { location.hash = path }", path)
    settle(page)
    for word in ("Loading…", "Looking…"):
        page.get_by_text(word).last.wait_for(state="detached")
