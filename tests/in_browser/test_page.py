"""The page in Chromium, used as a person uses it, over real services."""

import os
import re
import signal
import socket

import pytest
from playwright.sync_api import expect

from changeover import api
from tests.end_to_end.deployment import until
from tests.in_browser.browser import sign_in, visit
from tests.in_browser.review import review
from tests.simulation.world import app_spec, read

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script>&amp;'


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def apply(deployment, name, build="1", **fields):
    fields = {"instances": 4, "sla": {"count": 3}, "bounce": {"max_surge": 0}, **fields}
    return deployment.client.apply(app_spec(name, build, **fields))


def deploy(deployment, name, build="1", **fields):
    deployment.client.wait_for_app(app := apply(deployment, name, build, **fields), 120)
    return app


def app_named(deployment, name):
    return deployment.client.bounce.GetApp(api.GetAppRequest(name=name)).app


def issue(deployment, name, role, **fields):
    request = api.IssueTokenRequest(name=name, role=role, **fields)
    return deployment.client.access.IssueToken(request).secret


def drains(deployment):
    return deployment.client.bounce.ListDrains(api.ListDrainsRequest()).drains


def audit(deployment, kind, service="bounce"):
    request = api.ListEventsRequest(filter={"audit": True})
    events = deployment.client.events[service].ListEvents(request).events
    return [event for event in events if event.type == f"audit.{kind}"]


def ask(page, verb):
    page.get_by_role("main").get_by_role("button", name=verb, exact=True).click()
    return page.get_by_role("dialog")


def confirm(page, verb):
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()


def do(page, verb):
    dialog = ask(page, verb)
    confirm(page, verb)
    expect(dialog).to_be_hidden()


def state(page):
    return page.locator(".title .badge")


def test_signing_in_keeps_the_token_from_scripts_and_urls(blank, deployment):
    urls = []
    blank.on("request", lambda request: urls.append(request.url))
    blank.goto(deployment.page)
    blank.get_by_label("Token").fill("a guess")
    blank.keyboard.press("Enter")
    expect(blank.get_by_role("alert")).to_contain_text("That token is wrong")
    review(blank, "sign-in")

    page = sign_in(blank, deployment.page, deployment.token)
    expect(page.get_by_text("capacity is up")).to_be_visible()
    within_reach = page.evaluate(
        "JSON.stringify([document.cookie, localStorage, sessionStorage, document.body.outerHTML])"
    )
    [cookie] = page.context.cookies()
    assert deployment.token not in f"{within_reach} {urls} {cookie}"
    assert cookie["value"] not in within_reach
    assert all(url.startswith(deployment.page) for url in urls)
    review(page, "overview-empty")

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert not page.context.cookies()


def test_a_bounce_moves_the_timeline_and_can_be_rolled_back(blank, deployment):
    old = deploy(deployment, "shop")
    page = sign_in(blank, deployment.page, issue(deployment, "oncall", api.ROLE_OPERATOR))
    expect(page.get_by_role("link", name="shop")).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.type("no such thing")
    expect(page.get_by_text("No app has that name")).to_be_visible()
    page.get_by_role("searchbox").fill("SHOP")
    page.get_by_role("link", name="shop").press("Enter")
    chart = page.get_by_role("slider")

    def shows(text):
        expect(chart).to_have_attribute("aria-valuetext", re.compile(f"{text}$"))

    shows(f"4 available, floor 3. 4 of {old.version}")
    new = deploy(deployment, "shop", "2")
    shows(f"4 available, floor 3. 4 of {new.version}")
    expect(chart.locator("polygon")).to_have_count(2)
    expect(page.locator(".verdict")).to_have_text(
        "The floor held. The closest it came was 3, against a floor of 3."
    )
    chart.press("ArrowLeft")
    shows(f"3 available, floor 3. 3 of {new.version}")

    dialog = ask(page, "Roll back")
    dialog.get_by_label("Reason").fill("checkout is slow")
    review(page, "roll-back")
    assert app_named(deployment, "shop").version == new.version
    confirm(page, "Roll back")
    shows(f"4 available, floor 3. 4 of {old.version}")
    expect(chart.locator(".KIND_ROLLBACK")).to_have_count(1)
    assert [event.token_name for event in audit(deployment, "RollBackApp")] == ["oncall"]
    for tab in ("History", "Events"):
        page.get_by_role("link", name=tab).click()
        expect(page.get_by_role("table")).to_contain_text("checkout is slow")
        review(page, f"app-{tab.lower()}")


def test_a_drain_shows_its_dry_run_first_and_can_be_undone(page, deployment):
    deploy(deployment, "search")
    host = deployment.client.tasks("search")[0].host
    visit(page, f"/hosts/{host}")
    dialog = ask(page, "Drain")
    expect(dialog).to_contain_text("It would finish")
    expect(dialog.get_by_role("list", name="Steps")).to_contain_text(f"stop search on {host}")
    review(page, "drain")
    assert not drains(deployment)

    confirm(page, "Drain")
    expect(state(page)).to_have_text("Drained")
    expect(page.get_by_text("It is empty.")).to_be_visible()
    assert not deployment.client.tasks(host=host)
    review(page, "host")
    visit(page, "/apps/search")
    expect(page.get_by_role("slider").locator(".KIND_DRAIN")).to_have_count(1)
    visit(page, "/hosts")
    review(page, "hosts")
    do(page, "Undrain")
    assert not drains(deployment)


def test_a_read_only_token_can_neither_roll_back_nor_drain(blank, deployment):
    deploy(deployment, "ledger")
    new = deploy(deployment, "ledger", "2")
    page = sign_in(blank, deployment.page, issue(deployment, "board", api.ROLE_READ_ONLY))
    for path, verb in (("/apps/ledger", "Roll back"), ("/hosts/host-1", "Drain")):
        visit(page, path)
        dialog = ask(page, verb)
        confirm(page, verb)
        expect(dialog.get_by_role("alert")).to_contain_text("'board' has the role read-only")
        page.keyboard.press("Escape")
    assert app_named(deployment, "ledger").version == new.version
    assert not drains(deployment)

    deployment.client.access.RevokeToken(api.RevokeTokenRequest(name="board"))
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_canary_can_be_frozen_paused_resumed_and_promoted(page, deployment, closed_port):
    deploy(deployment, "feed")
    steps = [{"instances": 1, "hold": "manual"}, {"instances": 2, "hold": "manual"}]
    checks = [{"http": f"http://127.0.0.1:{closed_port}/verdict"}]
    new = apply(
        deployment, "feed", "2", canary={"steps": steps, "checks": checks, "interval": "1s"}
    )
    visit(page, "/apps/feed")
    expect(page.get_by_text("holding for")).to_be_visible()
    expect(page.get_by_text("Undecided:")).to_be_visible()
    do(page, "Pause")
    expect(state(page)).to_have_text("Paused")
    do(page, "Resume")
    expect(state(page)).to_have_text("Canary")
    review(page, "app-canary")

    budget = read({"budget": "front", "apps": ["feed"], "max_unavailable": 2})
    deployment.client.sla.SetBudget(api.SetBudgetRequest(budget=budget))
    do(page, "Freeze")
    request = api.ReplaceTaskRequest(task_id=deployment.client.tasks("feed")[0].id)
    deployment.client.bounce.ReplaceTask(request)
    visit(page, "/gate")
    expect(page.get_by_role("table", name="Permits")).to_contain_text("froze removals of feed")
    expect(page.get_by_role("table", name="Budgets")).to_contain_text("front")
    review(page, "gate")
    do(page, "Unfreeze")

    visit(page, "/apps/feed")
    ask(page, "Promote").get_by_label("Skip the later steps").check()
    confirm(page, "Promote")
    expect(state(page)).to_have_text("Steady")
    assert app_named(deployment, "feed").stable_version == new.version


def test_names_reasons_and_logs_that_are_full_of_markup_stay_text(page, deployment):
    client = deployment.client
    command = 'printf "%s\\n" "$SAY"; exec sleep 600'
    fields = {"command": command, "env": {"SAY": MARKUP}, "health_check": {"command": "true"}}
    deploy(deployment, "echo", cluster="here", instances=1, sla={}, bounce={}, **fields)
    monitoring = {"team": MARKUP, "runbook": "javascript:alert(3)"}
    client.bounce.ReportDeployFailure(
        api.ReportDeployFailureRequest(name="echo", message=MARKUP, monitoring=monitoring)
    )
    client.sla.SetFreeze(api.SetFreezeRequest(frozen=True, app="echo", reason=MARKUP))

    def shows_as_text(locator):
        expect(locator).to_contain_text(MARKUP)
        assert not page.locator("main :is(img, script, [href^=javascript])").count()

    expect(page.get_by_role("heading", level=1)).to_have_text("1 thing needs attention")
    shows_as_text(page.get_by_role("listitem").filter(has_text="alert: deploy failed"))
    shows_as_text(page.get_by_role("listitem").filter(has_text="frozen by"))
    review(page, "overview")
    visit(page, "/apps/echo/logs")
    shows_as_text(page.get_by_role("region", name="Log"))
    review(page, "app-logs")
    page.evaluate("(name) => { location.hash = `/apps/${encodeURIComponent(name)}` }", MARKUP)
    shows_as_text(page.get_by_role("heading", level=1))


def test_a_limited_token_is_shown_the_refusal_of_another_apps_log(blank, deployment):
    deploy(deployment, "payroll")
    token = issue(deployment, "shop-ci", api.ROLE_OPERATOR, apps=["shop"])
    visit(sign_in(blank, deployment.page, token), "/apps/payroll/logs")
    expect(blank.locator(".logs .callout")).to_contain_text("'shop-ci'")


def test_a_run_shows_its_progress_and_can_be_paused(page, deployment):
    maintenance = deployment.client.maintenance
    spec = api.RunSpec(name="kernel", hosts=["host-5", "host-6"], reason="a new kernel")
    maintenance.StartRun(api.StartRunRequest(run_spec=spec))
    taken = until(lambda: maintenance.TakeHost(api.TakeHostRequest(run="kernel")).host.host)
    maintenance.FinishHost(api.FinishHostRequest(run="kernel", host=taken))
    page.get_by_role("link", name="kernel").click()
    expect(page.locator(".figures")).to_contain_text("1 of 2")
    review(page, "run")
    do(page, "Pause")
    expect(state(page)).to_have_text("Paused")
    maintenance.SteerRun(api.SteerRunRequest(run="kernel", action="ACTION_CANCEL"))
    until(lambda: not drains(deployment))


def test_it_says_when_it_has_lost_its_server_or_a_service_and_recovers(page, deployment):
    expect(page.get_by_text("bounce is up")).to_be_visible()
    deployment.up.send_signal(signal.SIGSTOP)  # It serves the page, and restarts what dies.
    try:
        os.kill(deployment.home.running("bounce").pid, signal.SIGKILL)
        expect(page.get_by_text("Connection lost.")).to_be_visible()
        review(page, "lost")
    finally:
        deployment.up.send_signal(signal.SIGCONT)
    expect(page.get_by_text("Connection lost.")).to_be_hidden()
    deploy(deployment, "afterwards")
    expect(page.get_by_role("row", name="afterwards")).to_contain_text("4 of 4")
