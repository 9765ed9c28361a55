"""Takes the README's picture: a real bounce, with a drain in the middle, on simulated hosts."""

import sys
import time

from changeover import api
from tests.benchmarks.results import deployed
from tests.end_to_end.deployment import until
from tests.in_browser.browser import chromium, sign_in, visit
from tests.simulation.world import app_spec

CLUSTER = {"name": "main", "driver": "sim", "hosts": 9, "zones": list("abc")}
CHECKOUT = {"instances": 20, "sla": {"count": 17, "min_uptime": "1s"}, "bounce": {"max_surge": 0}}


def main(file):
    with deployed(config={"clusters": [CLUSTER]}) as deployment, chromium() as browser:
        client = deployment.client
        page = browser.new_page(viewport={"width": 1100, "height": 900}, device_scale_factor=1.5)
        sign_in(page, deployment.page, deployment.token)

        def wait_for_new_tasks(count):
            request = api.GetAppRequest(name="checkout")
            until(lambda: (s := client.bounce.GetApp(request).app.status).old and s.new >= count)

        client.wait_for_app(client.apply(app_spec("checkout", **CHECKOUT)))
        visit(page, "/apps/checkout")
        time.sleep(2)
        client.apply(app_spec("checkout", "2", **CHECKOUT))
        wait_for_new_tasks(6)
        client.bounce.DrainHosts(api.DrainHostsRequest(hosts=["host-2"], reason="a new kernel"))
        wait_for_new_tasks(14)
        chart = page.locator(".timeline").bounding_box()
        bottom = chart["y"] + chart["height"] + 14
        page.screenshot(path=file, clip={"x": 0, "y": 0, "width": 1100, "height": bottom})


main(sys.argv[1])
