"""Checks a screen in each width and colour scheme. With SCREENSHOTS=FOLDER, it keeps pictures."""

import os
from pathlib import Path

from axe_playwright_python.sync_playwright import Axe

from tests.in_browser.browser import NARROW, WIDE, settle

_LOOKS = [("wide", WIDE, "light"), ("narrow", NARROW, "dark")]
_OTHER_LOOKS = [("wide", WIDE, "dark"), ("narrow", NARROW, "light")]


def review(page, name):
    """axe finds nothing serious, and nothing sticks out of the window."""
    folder = os.environ.get("SCREENSHOTS")
    for width, viewport, scheme in _LOOKS:
        _take_on(page, viewport, scheme)
        found = Axe().run(page).response["violations"]
        serious = {
            each["id"]: [(node["html"], node["failureSummary"]) for node in each["nodes"]]
            for each in found
            if each["impact"] in ("serious", "critical")
        }
        assert not serious, f"{name}, {width} and {scheme}"
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], name
    if folder:
        for width, viewport, scheme in _LOOKS + _OTHER_LOOKS:
            _take_on(page, viewport, scheme)
            page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=True)
    _take_on(page, WIDE, "light")


def _take_on(page, viewport, scheme):
    page.set_viewport_size(viewport)
    page.emulate_media(color_scheme=scheme)
    settle(page)
