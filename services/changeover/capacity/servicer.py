"""The capacity service's calls."""

from changeover import api
from changeover.capacity.cloud import CloudError
from changeover.capacity.fleet import Fleet
from changeover.capacity.group_controller import GroupController, Shared
from changeover.runtime.config.capacity import check_group_name
from changeover.runtime.errors import Code, ServiceError, not_found, refused
from changeover.runtime.rpc.paging import page
from changeover.runtime.serving.dispatch import actor
from changeover.specs.predicates import copy_of
from changeover.specs.validation import Problems

_MOST_GROUPS_AT_ONCE = 50


class CapacityServicer:
    def __init__(self, shared: Shared, fleet: Fleet) -> None:
        self._shared = shared
        self._settings = shared.settings
        self._fleet = fleet

    async def GetSpotSettings(self, _: api.GetSpotSettingsRequest) -> api.GetSpotSettingsResponse:
        errors = [f"{work}: {error}" for work, error in self._shared.errors.others.items()]
        return api.GetSpotSettingsResponse(settings=self._settings.described(), errors=errors)

    async def UpdateSpotSettings(
        self, request: api.UpdateSpotSettingsRequest
    ) -> api.UpdateSpotSettingsResponse:
        with Problems() as problems:
            problems.require(
                len(request.add_groups) <= _MOST_GROUPS_AT_ONCE,
                "add_groups",
                f"must name at most {_MOST_GROUPS_AT_ONCE} groups",
            )
            for index, name in enumerate(request.add_groups[:_MOST_GROUPS_AT_ONCE]):
                field = f"add_groups[{index}]"
                check_group_name(field, name, problems)
                problems.require(name not in request.remove_groups, field, "is also to be removed")
        known = self._settings.described()
        for name in request.remove_groups:
            if name not in known.groups and name not in known.removed_groups:
                raise not_found("managed group", name, known.groups)
        for name in request.add_groups:
            await self._require_in_cloud(name, known.region)
        self._settings.update(request, actor.get())
        return api.UpdateSpotSettingsResponse(settings=self._settings.described())

    async def ListScalingGroups(
        self, request: api.ListScalingGroupsRequest
    ) -> api.ListScalingGroupsResponse:
        groups, token = page(self._fleet.controllers, request, self._group)
        return api.ListScalingGroupsResponse(groups=groups, next_page_token=token)

    async def GetScalingGroup(
        self, request: api.GetScalingGroupRequest
    ) -> api.GetScalingGroupResponse:
        return api.GetScalingGroupResponse(group=self._group(request.name))

    async def ListCloudInstances(
        self, request: api.ListCloudInstancesRequest
    ) -> api.ListCloudInstancesResponse:
        controllers = (
            [self._controller(request.group)] if request.group else self._fleet.controllers.values()
        )
        found = {
            name: each for controller in controllers for name, each in controller.instances.items()
        }
        instances, token = page(found, request, found.__getitem__)
        return api.ListCloudInstancesResponse(instances=instances, next_page_token=token)

    async def GetCloudInstance(
        self, request: api.GetCloudInstanceRequest
    ) -> api.GetCloudInstanceResponse:
        for controller in self._fleet.controllers.values():
            if request.id in controller.instances:
                instance = copy_of(controller.instances[request.id])
                instance.samples.extend(controller.history.instances[request.id].samples)
                return api.GetCloudInstanceResponse(instance=instance)
        raise not_found("managed instance", request.id)

    async def ListInstancePrices(
        self, request: api.ListInstancePricesRequest
    ) -> api.ListInstancePricesResponse:
        known = self._shared.prices.current(self._shared.prices.needed)
        prices, token = page(known, request, known.__getitem__)
        return api.ListInstancePricesResponse(prices=prices, next_page_token=token)

    def _controller(self, name: str) -> GroupController:
        if name not in self._fleet.controllers:
            raise not_found("managed group", name, self._fleet.controllers)
        return self._fleet.controllers[name]

    def _group(self, name: str) -> api.ScalingGroup:
        group = copy_of(self._controller(name).status)
        group.error = self._shared.errors.of_groups.get(name, "")
        if not self._settings.manages(name):
            group.notes.insert(0, "it was removed, and is being put back as it was")
        return group

    async def _require_in_cloud(self, name: str, region: str) -> None:
        if not region:
            raise refused("NO_REGION", "set capacity.region in the config file, and restart")
        try:
            group = await self._shared.cloud.describe(name)
        except CloudError as error:
            raise refused("CLOUD_FAILED", f"cannot look for group {name!r}: {error}") from None
        if group is None:
            message = f"there is no auto scaling group {name!r} in {region}"
            raise ServiceError(Code.NOT_FOUND, message)
