"""No number of watchers or tasks uses up what a bounce needs. `make bench` has larger sizes."""

from tests.end_to_end.crowds import ROOMY, bounce
from tests.end_to_end.deployment import Deployment, until


def test_a_bounce_keeps_its_floor_with_more_descriptors_open_than_select_can_take(tmp_path):
    with Deployment(tmp_path, descriptors="1024:") as deployment:
        outcome = bounce(deployment, 4, watchers=1100)
        assert (outcome.lowest, outcome.refusals) == (4, [])

        deployment.run("apply", deployment.write("a.json", {"name": "a", "command": "ulimit -n"}))
        log, *_ = until(lambda: list(deployment.home.path.glob("clusters/*/tasks/a.*/log.0")))
        assert until(log.read_text) == "1024\n"


def test_watchers_past_a_hard_limit_are_refused_and_the_bounce_goes_on(tmp_path):
    with Deployment(tmp_path, descriptors="128:128") as deployment:
        cluster = deployment.home.running("cluster").pid
        outcome = bounce(deployment, 4, watchers=150)
        assert outcome.lowest == 4
        assert "half of this service's 128 file descriptors are in use" in outcome.refusals[0]
        assert deployment.client.tasks(show_ended=True)
        assert deployment.home.running("cluster").pid == cluster


def test_there_can_be_more_tasks_than_descriptors(tmp_path):
    with Deployment(tmp_path, config=ROOMY, descriptors="96:96") as deployment:
        assert bounce(deployment, 100).lowest == 100
