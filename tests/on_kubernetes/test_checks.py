"""Several checks, readiness and a kill signal, as a real kubelet runs them."""

import json

from changeover import api
from tests.on_kubernetes.cluster import NAMESPACE

OFTEN = {"interval": "1s", "timeout": "2s", "max_failures": 1}


def test_an_unready_pod_is_kept_and_one_that_fails_a_health_check_is_replaced(site):
    site.deploy(
        "one",
        instances=1,
        command="touch alive ready; trap 'exit 7' QUIT; httpd -f -p $PORT & wait",
        working_dir="site",
        kill_signal="SIGQUIT",
        health_check=None,
        health_checks=[{"tcp": True, **OFTEN}, {"http": "/alive", **OFTEN}],
        readiness_checks=[{"http": "/ready", "headers": {"Host": "shop.test"}, **OFTEN}],
    )
    [name] = (pod["metadata"]["name"] for pod in site.pods())

    def inside(*command):
        site.kubectl("-n", NAMESPACE, "exec", name, "-c", "main", "--", *command)

    def task():
        return site.deployment.client.cluster.GetTask(api.GetTaskRequest(task_id=name)).task

    inside("rm", "/mnt/sandbox/site/ready")
    site.until(lambda: task().unready)
    assert not site.run("endpoints", "web").strip().endswith(":8080")
    inside("sleep", "6")  # Longer than a health check may fail for.
    assert (task().health, task().HasField("withdrawal")) == (api.Task.HEALTH_SUSPECT, False)
    inside("touch", "ready")
    site.until(lambda: task().health == api.Task.HEALTH_HEALTHY and not task().unready)

    inside("rm", "alive")
    site.until(lambda: name not in json.dumps(site.pods()) and task().end_reason)
    assert (task().withdrawal.cause, task().message) == (api.CAUSE_HEALTH, "exited with status 7")


def test_the_api_server_takes_a_grpc_check(site):
    site.apply("one", instances=1, health_check={"grpc": True, "grpc_service": "shop.Cart"})
    [pod] = site.until(site.pods)
    probe = pod["spec"]["containers"][0]["readinessProbe"]
    assert probe["grpc"] == {"port": 8080, "service": "shop.Cart"}
