"""Which apps each call is about, for tokens that are limited to some. Other calls are refused."""

from changeover import api
from changeover.bounce.one_offs.registry import OneOffs
from changeover.runtime.auth.scopes import Rules, about, harmless, secrets_named_by
from changeover.runtime.errors import not_found
from changeover.runtime.mirror import ClusterMirror


def scope_rules(mirror: ClusterMirror, one_offs: OneOffs) -> Rules:
    async def of_spec(request: api.ApplyAppRequest | api.PlanAppRequest) -> list[str]:
        """Under another app's name in a balancer, it could take or drain that app's traffic."""
        spec = request.spec
        in_balancers = filter(None, (spec.drain.haproxy.backend, *spec.drain.registrations))
        return [spec.name, *in_balancers, *secrets_named_by(spec.task)]

    async def of_task(request: api.ReplaceTaskRequest) -> list[str]:
        await mirror.reach()
        if request.task_id not in mirror.tasks:
            raise not_found("task", request.task_id)
        return [mirror.tasks[request.task_id].app]

    async def of_one_off(request: api.CancelOneOffRequest) -> list[str]:
        return [one_offs.named(request.id).one_off.app]

    return {
        "ApplyApp": of_spec,
        "PlanApp": of_spec,  # It would confirm a guess at a secret.
        "ReplaceTask": of_task,
        "CancelOneOff": of_one_off,
        **about("name", "ScaleApp", "RestartApp", "DeleteApp", "UndeleteApp", "StartOneOff"),
        **about("name", "SteerRollout", "RollBackApp", "PromoteCanary", "ReportDeployFailure"),
        **harmless("GetApp", "ListApps", "WatchApps", "WaitForApp", "ListRollouts", "Explain"),
        **harmless("GetOneOff", "ListOneOffs", "GetGuardedWorkload", "ListGuardedWorkloads"),
        **harmless("PlanDrain", "ListDrains", "WatchDrains", "PlanRun", "GetRun", "ListRuns"),
        **harmless("ListAlerts", "GetTimeline", "CategorizeTasks", "DecideBounce"),
    }
