"""What every driver must do, seen through the running services."""

import itertools
import os
import signal

from changeover import api
from tests.end_to_end.deployment import until

Task = api.Task
numbers = itertools.count()


class Cluster:
    def __init__(self, client, name, failing_name=None, **spec):
        """`spec` is what every task needs there, such as an image."""
        self.client, self.name, self.app = client, name, f"app{next(numbers)}"
        self.failing_name, self._spec = failing_name or name, spec

    def __enter__(self):
        until(self.hosts)
        return self

    def __exit__(self, *_):
        for task in self.client.tasks(self.app):
            self.kill(task.id)

    def hosts(self):
        return self.client.cluster.ListHosts(api.ListHostsRequest(cluster=self.name)).hosts

    def free_cpus(self):
        return sum(usage.free.cpus for usage in self.hosts())

    def place(self, task_id, command="exec sleep 600", **spec):
        group = api.TaskGroup(
            app=self.app,
            app_uid="uid",
            owner="contract",
            cluster=self.name,
            spec=api.TaskSpec(command=command, resources={"cpus": 1}, **self._spec, **spec),
            tasks=[{"id": task_id}],
        )
        request = api.PlaceTasksRequest(groups=[group])
        return until(lambda: self.client.offers.PlaceTasks(request).groups[0].placed)[0]

    def run(self, **spec):
        return self.healthy(self.place(f"{self.app}.{next(numbers)}", **spec).task_id)

    def once(self, task_id, condition):
        def look():
            task = self.client.cluster.GetTask(api.GetTaskRequest(task_id=task_id)).task
            return condition(task) and task

        return until(look)

    def healthy(self, task_id):
        return self.once(task_id, lambda task: task.health == Task.HEALTH_HEALTHY)

    def ended(self, task_id):
        return self.once(task_id, lambda task: task.state == Task.STATE_ENDED)

    def kill(self, task_id):
        removal = api.Removal(task_id=task_id, force={"reason": "the contract"})
        apps = [api.AppRemovals(app=self.app, removals=[removal])]
        self.client.sla.KillTasks(api.KillTasksRequest(holder="contract", apps=apps))
        return self.ended(task_id)


class DriverContract:
    """Subclass it beside the fixtures `deployment` (with no reservation grace) and `cluster`."""

    def test_a_task_runs_once_and_holds_its_resources_until_it_is_killed(self, cluster):
        free = cluster.free_cpus()
        task = cluster.run()
        assert (task.state, len(task.ports), cluster.free_cpus()) == (
            Task.STATE_RUNNING,
            1,
            free - 1,
        )
        assert cluster.place(task.id).host == task.host
        assert cluster.free_cpus() == free - 1

        assert cluster.kill(task.id).end_reason == Task.END_REASON_KILLED
        assert cluster.free_cpus() == free

    def test_a_task_that_is_killed_while_it_starts_ends(self, cluster):
        placed = cluster.place(f"{cluster.app}.early")
        assert cluster.kill(placed.task_id).end_reason == Task.END_REASON_KILLED

    def test_a_task_that_fails_is_reported_as_exited(self, cluster):
        cluster.name = cluster.failing_name
        placed = cluster.place(f"{cluster.app}.bad", command="exit 3")
        assert cluster.ended(placed.task_id).end_reason == Task.END_REASON_EXITED

    def test_a_task_outlives_the_cluster_service_and_can_be_killed_afterwards(
        self, cluster, deployment
    ):
        task = cluster.run()
        # A read can show what is not yet on disk. A write is answered only once all of that is.
        cluster.client.cluster.MarkTraffic(api.MarkTrafficRequest())
        before = deployment.home.running("cluster").pid
        os.kill(before, signal.SIGKILL)
        until(lambda: (now := deployment.home.running("cluster")) and now.pid != before)

        assert cluster.healthy(task.id).healthy_time == task.healthy_time
        assert cluster.kill(task.id).end_reason == Task.END_REASON_KILLED

    def test_a_reservation_outlives_its_task_and_goes_when_it_is_released(self, cluster):
        free, volumes = cluster.free_cpus(), [{"path": "data", "size_bytes": 2**20}]
        first = cluster.kill(cluster.run(volumes=volumes).id)
        second = cluster.kill(cluster.run(volumes=volumes).id)
        assert (second.host, second.reservation_id) == (first.host, first.reservation_id)
        assert cluster.free_cpus() == free - 1

        cluster.client.offers.ReleaseClaims(
            api.ReleaseClaimsRequest(app=cluster.app, app_uid="uid")
        )
        until(lambda: cluster.free_cpus() == free)
