"""The RPCs of GuardService."""

from changeover import api
from changeover.bounce.guard.statuses import GuardStatuses
from changeover.runtime.errors import not_found
from changeover.runtime.rpc.paging import page


class GuardServicer:
    def __init__(self, statuses: GuardStatuses) -> None:
        self._by_app = statuses.by_app

    async def ListGuardedWorkloads(
        self, request: api.ListGuardedWorkloadsRequest
    ) -> api.ListGuardedWorkloadsResponse:
        workloads, token = page(self._by_app, request, self._by_app.__getitem__)
        return api.ListGuardedWorkloadsResponse(workloads=workloads, next_page_token=token)

    async def GetGuardedWorkload(
        self, request: api.GetGuardedWorkloadRequest
    ) -> api.GetGuardedWorkloadResponse:
        if request.app not in self._by_app:
            raise not_found("guarded workload", request.app, self._by_app)
        return api.GetGuardedWorkloadResponse(status=self._by_app[request.app])
