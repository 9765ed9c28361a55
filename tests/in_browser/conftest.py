"""One browser and one simulated deployment serve all these tests. Each has apps of its own."""

import pytest

from tests.end_to_end.deployment import Deployment
from tests.in_browser.browser import PATIENCE_MS, WIDE, chromium, sign_in

pytest.register_assert_rewrite("tests.in_browser.review")


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    cluster = {"driver": "sim", "hosts": 6, "zones": list("abc"), "start_time": "200ms"}
    for_logs = {"name": "here", "driver": "local", "hosts": 1, "host_prefix": "local"}
    config = {"clusters": [{"name": "main", "host_prefix": "host", **cluster}, for_logs]}
    with Deployment(tmp_path_factory.mktemp("page"), config=config) as started:
        yield started


@pytest.fixture(scope="session")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def blank(browser):
    """A new browser profile. An exception or a breach of the page's policy fails the test."""
    context, faults = browser.new_context(viewport=WIDE), []
    context.set_default_timeout(PATIENCE_MS)
    page = context.new_page()
    page.on("pageerror", faults.append)
    page.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
    yield page
    context.close()
    assert not faults


@pytest.fixture
def page(blank, deployment):
    return sign_in(blank, deployment.page, deployment.token)
