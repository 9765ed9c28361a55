"""The web page over 1,000 apps and 100,000 tasks: how soon it is drawn, and what viewers cost."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from changeover import api
from changeover.load.fleet import Fleet
from tests.benchmarks.results import Figure, Row, seconds_for, simulated
from tests.benchmarks.scale import PATIENCE, processes, template
from tests.end_to_end.viewer import Viewer

HOSTS, APPS, INSTANCES = 10_000, 1000, 100
UNWATCHED_SECONDS = 15  # By then the server has let go of every topic.


def look_in_a_browser(deployment, app):
    """The seconds to draw the overview, first and again; and the topics that each screen reads."""
    from tests.in_browser.browser import chromium, visit  # Only this benchmark needs Playwright.

    with chromium() as browser:
        page, asked = browser.new_page(), []
        page.on("request", lambda each: each.url.endswith("/watch") and asked.append(each))
        page.goto(deployment.page)
        page.get_by_label("Token").fill(deployment.token)

        def draw_after(step):
            step()
            page.wait_for_function(
                """(text) => document.querySelector('h1')?.textContent === 'Nothing is wrong'
                && document.querySelector('main').textContent.includes(text)""",
                arg=f"{APPS:,} apps · {APPS * INSTANCES:,} tasks",
            )

        first = seconds_for(lambda: draw_after(lambda: page.keyboard.press("Enter")))
        again = seconds_for(lambda: draw_after(page.reload))
        topics = {}
        for path in ("/", "/gate", "/hosts", f"/apps/{app}"):
            visit(page, path)
            topics[path] = asked[-1].post_data_json["topics"]
    return first, again, topics


def screens_of(topics, apps):
    """Fifty: most on the overview, twenty on an app each, and a few on the hosts and the gate."""
    of_an_app = topics[f"/apps/{apps[0]}"]
    of_apps = [[topic.replace(apps[0], app) for topic in of_an_app] for app in apps[:20]]
    return 24 * [topics["/"]] + of_apps + 3 * [topics["/hosts"], topics["/gate"]]


@contextlib.contextmanager
def watching(viewers, screens):
    is_over = threading.Event()

    def watch(viewer, topics):
        assert any(is_over.is_set() for _ in viewer.watch(*topics)), "a viewer was cut off"

    with ThreadPoolExecutor(len(viewers)) as pool:
        outcomes = pool.map(watch, viewers, screens)
        try:
            yield
        finally:
            is_over.set()
        list(outcomes)


def cpu_for_a_bounce(deployment, fleet):
    """Of the five services, and of `up`, which serves the page."""

    def spent():
        page, *services = (sum(each.cpu_times()[:2]) for each in processes(deployment))
        return sum(services), page

    before = spent()
    seconds = fleet.deploy(PATIENCE)
    services, page = (now - then for now, then in zip(spent(), before, strict=True))
    print(
        f"  a bounce in {seconds:.0f} s: services {services:.1f} s, page {page:.1f} s", flush=True
    )
    return services, page


def viewer_with_a_token(deployment, number):
    role = api.ROLE_READ_ONLY if number % 2 else api.ROLE_OPERATOR
    request = api.IssueTokenRequest(name=f"viewer-{number}", role=role)
    return Viewer(deployment.page).sign_in(deployment.client.access.IssueToken(request).secret)


def page(runs):
    first, again, alone, viewed = [], [], [], []
    with simulated(HOSTS) as deployment:
        fleet = Fleet(deployment.client, template(INSTANCES), APPS)  # It goes with the deployment.
        fleet.deploy(PATIENCE)
        viewers = [viewer_with_a_token(deployment, number) for number in range(50)]
        for _ in range(runs):
            time.sleep(UNWATCHED_SECONDS)
            alone.append(cpu_for_a_bounce(deployment, fleet))
            cold, warm, topics = look_in_a_browser(deployment, fleet.names[0])
            print(f"  the overview in {cold:.2f} s, and again in {warm:.2f} s", flush=True)
            first.append(cold)
            again.append(warm)
            with watching(viewers, screens_of(topics, fleet.names)):
                viewed.append(cpu_for_a_bounce(deployment, fleet))
    work = "Sign in and draw the overview of 1,000 apps and 100,000 tasks, as the only viewer"
    yield Row(work, Figure(first, "s"), at_most=1)
    yield Row("… load it again", Figure(again, "s"), at_most=1)
    ours, other = (Figure([services for services, _ in each], "s") for each in (viewed, alone))
    work = "The services' cpu time in a bounce of them all, with 50 viewers"
    yield Row(work, ours, at_most=1.1, other=other, other_is="with none")
    yield Row("… that of the page's server", Figure([page for _, page in viewed], "s"))
