"""Auto Scaling, EC2, the Pricing API and SQS, as a Cloud."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from changeover import api
from changeover.capacity.aws import obstacles
from changeover.capacity.aws.clients import (
    LONG_POLL_SECONDS,
    Clients,
    in_thread,
    translating_errors,
)
from changeover.capacity.aws.launching import (
    Fields,
    MixedPolicy,
    Source,
    UnswitchableError,
    source_of,
)
from changeover.capacity.cloud import (
    ON_DEMAND,
    SPOT,
    CloudError,
    Group,
    Instance,
    Launching,
    Life,
    Market,
    Message,
)
from changeover.internal.v1.capacity_pb2 import CapacityConfig
from changeover.runtime.clock import Clock
from changeover.specs.units import HOUR, SECOND

T = TypeVar("T")

_GROUP_TAG = "aws:autoscaling:groupName"
_REBALANCING = "AZRebalance"
_MOST_FILTER_VALUES = 200
_MOST_TO_PROTECT = 50
_RECENT_ACTIVITIES = 20
_STOPPED = ("shutting-down", "terminated", "stopping", "stopped")
_OUT = ("Terminat", "Detach", "EnteringStandby", "Standby", "Warmed")
_ON_DEMAND_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "licenseModel": "No License required",
    "marketoption": "OnDemand",
}


class AwsCloud:
    """The Cloud of one AWS region."""

    def __init__(
        self,
        config: CapacityConfig,
        clock: Clock,
        run: Callable[[Callable[[], Any]], Awaitable[Any]] = in_thread,
    ) -> None:
        self._config = config
        self._clock = clock
        self._run = run
        self._aws = Clients(config)

    async def find_groups(self, tags: Mapping[str, str]) -> list[str]:
        def find() -> list[str]:
            filters: Any = [{"Name": "tag-key", "Values": [key]} for key in tags]
            pages = self._aws.autoscaling.get_paginator("describe_auto_scaling_groups")
            return [
                group["AutoScalingGroupName"]
                for page in pages.paginate(Filters=filters)
                for group in page["AutoScalingGroups"]
                if tags.items() <= {t["Key"]: t.get("Value", "") for t in group["Tags"]}.items()
            ]

        return await self._call(find) if tags else []

    async def groups_of(self, instances: Sequence[str]) -> list[str]:
        found = await self._call(partial(self._details, instances))
        tags = (tag for instance in found.values() for tag in instance.get("Tags", []))
        return sorted({tag["Value"] for tag in tags if tag["Key"] == _GROUP_TAG})

    async def describe(self, group: str) -> Group | None:
        return await self._call(partial(self._describe, group))

    async def launch_failure(self, group: str) -> str:
        def find() -> str:
            reply = self._aws.autoscaling.describe_scaling_activities(
                AutoScalingGroupName=group, MaxRecords=_RECENT_ACTIVITIES
            )
            launches = [
                a for a in reply["Activities"] if a.get("Description", "").startswith("Launch")
            ]
            latest = max(launches, key=lambda activity: activity["StartTime"], default=None)
            if latest and latest["StatusCode"] in ("Failed", "Cancelled"):
                return latest.get("StatusMessage", latest["StatusCode"])
            return ""

        return await self._call(find)

    async def switch(self, group: str, market: Market, max_price: float | None) -> None:
        await self._call(lambda: self._source(group).switch(market, max_price))

    async def restore_mix(self, group: str, split: int | None, max_price: float | None) -> None:
        def restore() -> None:
            if isinstance(source := self._source(group), MixedPolicy):
                source.set_mix(split, max_price)

        await self._call(restore)

    async def resize(self, group: str, desired: int | None, max_size: int | None) -> None:
        sizes: Any = {"DesiredCapacity": desired, "MaxSize": max_size}
        sizes = {key: size for key, size in sizes.items() if size is not None}
        await self._call(
            lambda: self._aws.autoscaling.update_auto_scaling_group(
                AutoScalingGroupName=group, **sizes
            )
        )

    async def terminate(self, instance: str, shrink: bool) -> None:
        await self._call(
            lambda: self._aws.autoscaling_once.terminate_instance_in_auto_scaling_group(
                InstanceId=instance, ShouldDecrementDesiredCapacity=shrink
            )
        )

    async def protect(self, group: str, instances: Sequence[str], protected: bool) -> None:
        def protect() -> None:
            for batch in _batches(instances, _MOST_TO_PROTECT):
                self._aws.autoscaling.set_instance_protection(
                    AutoScalingGroupName=group, InstanceIds=batch, ProtectedFromScaleIn=protected
                )

        await self._call(protect)

    async def protect_new(self, group: str, protected: bool) -> None:
        await self._call(
            lambda: self._aws.autoscaling.update_auto_scaling_group(
                AutoScalingGroupName=group, NewInstancesProtectedFromScaleIn=protected
            )
        )

    async def set_rebalancing(self, group: str, allowed: bool) -> None:
        def change() -> None:
            client = self._aws.autoscaling
            call = client.resume_processes if allowed else client.suspend_processes
            call(AutoScalingGroupName=group, ScalingProcesses=[_REBALANCING])

        await self._call(change)

    async def on_demand_price(self, instance_type: str) -> float | None:
        def find() -> float | None:
            terms = {
                **_ON_DEMAND_LINUX,
                "regionCode": self._config.region,
                "instanceType": instance_type,
            }
            filters: Any = [
                {"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in terms.items()
            ]
            pages = self._aws.pricing.get_paginator("get_products")
            prices = [
                float(dimension["pricePerUnit"].get("USD", 0))
                for page in pages.paginate(ServiceCode="AmazonEC2", Filters=filters)
                for product in page["PriceList"]
                for term in json.loads(product)["terms"].get("OnDemand", {}).values()
                for dimension in term["priceDimensions"].values()
                if dimension["unit"] == "Hrs"
            ]
            # Should there be several, the lowest is the one that flatters spot least.
            return min(filter(None, prices), default=None)

        return await self._call(find)

    async def spot_prices(self, instance_type: str) -> dict[str, float]:
        since = datetime.fromtimestamp((self._clock() - HOUR) // SECOND, UTC)

        def find() -> dict[str, float]:
            # The price that was in force at the start is included, however old it is.
            types: Any = [instance_type]
            pages = self._aws.ec2.get_paginator("describe_spot_price_history").paginate(
                InstanceTypes=types, ProductDescriptions=["Linux/UNIX"], StartTime=since
            )
            quotes = [quote for page in pages for quote in page["SpotPriceHistory"]]
            quotes.sort(key=lambda quote: quote["Timestamp"])
            return {quote["AvailabilityZone"]: float(quote["SpotPrice"]) for quote in quotes}

        return await self._call(find)

    async def receive(self) -> list[Message]:
        reply = await self._call(
            lambda: self._aws.sqs.receive_message(
                QueueUrl=self._config.notices.queue_url,
                MaxNumberOfMessages=10,
                WaitTimeSeconds=LONG_POLL_SECONDS,
                VisibilityTimeout=10,  # After a crash, a notice is of use only if it is back soon.
            )
        )
        return [Message(each["ReceiptHandle"], each["Body"]) for each in reply.get("Messages", [])]

    async def acknowledge(self, receipts: Sequence[str]) -> None:
        entries: Any = [{"Id": str(n), "ReceiptHandle": each} for n, each in enumerate(receipts)]
        reply = await self._call(
            lambda: self._aws.sqs.delete_message_batch(
                QueueUrl=self._config.notices.queue_url, Entries=entries
            )
        )
        for failure in reply.get("Failed", []):
            raise CloudError(f"DeleteMessageBatch failed with {failure['Code']}")

    async def _call(self, work: Callable[[], T]) -> T:
        result: T = await self._run(partial(translating_errors, work))
        return result

    def _source(self, group: str) -> Source:
        found = self._find(group)
        if found is None:
            raise CloudError("it has been deleted")
        return source_of(self._aws, found)

    def _find(self, name: str) -> Fields | None:
        pages = self._aws.autoscaling.get_paginator("describe_auto_scaling_groups")
        for page in pages.paginate(AutoScalingGroupNames=[name]):
            for group in page["AutoScalingGroups"]:
                if group["AutoScalingGroupName"] == name:
                    return dict(group)
        return None

    def _describe(self, name: str) -> Group | None:
        found = self._find(name)
        if found is None:
            return None
        members = found.get("Instances", [])
        details = self._details([member["InstanceId"] for member in members])
        instances = [self._instance(each, details.get(each["InstanceId"])) for each in members]
        suspended = [each["ProcessName"] for each in found.get("SuspendedProcesses", [])]
        in_the_way, hazards = (
            [*obstacles.of_group(found, suspended)],
            [*obstacles.hazards_of(found)],
        )
        launching = Launching()
        try:
            source = source_of(self._aws, found)
            launching = source.read()
            in_the_way += obstacles.of_templates(source.templates())
        except UnswitchableError as error:  # Its interrupted hosts must still be drained.
            in_the_way.append(str(error))
        if (refreshes := self._refreshes(name)) is None:
            hazards.append("allow autoscaling:DescribeInstanceRefreshes, or a refresh goes unseen")
        in_the_way += obstacles.of_refreshes(refreshes or [])
        if not launching.types:  # They are chosen by their attributes.
            launching = replace(launching, types=sorted({i.type for i in instances if i.type}))
        return Group(
            name,
            found["MinSize"],
            found["DesiredCapacity"],
            found["MaxSize"],
            found["AvailabilityZones"],
            instances,
            launching,
            rebalances_zones=_REBALANCING not in suspended,
            protects_all=found.get("NewInstancesProtectedFromScaleIn", False),
            obstacle=next(iter(in_the_way), ""),
            hazards=hazards,
        )

    def _refreshes(self, name: str) -> list[Any] | None:
        """The latest. None if that is not allowed, as it need not be for an earlier release."""
        client = self._aws.autoscaling
        try:
            reply = client.describe_instance_refreshes(AutoScalingGroupName=name)
        except client.exceptions.ClientError as error:
            if not error.response["Error"]["Code"].startswith("AccessDenied"):
                raise
            return None
        return list(reply["InstanceRefreshes"])

    def _details(self, ids: Sequence[str]) -> dict[str, Any]:
        """A filter lets an id be unknown. With no id there is no call: it would list them all."""
        pages = self._aws.ec2.get_paginator("describe_instances")
        return {
            instance["InstanceId"]: instance
            for batch in _batches(ids, _MOST_FILTER_VALUES)
            for page in pages.paginate(Filters=[{"Name": "instance-id", "Values": batch}])
            for reservation in page["Reservations"]
            for instance in reservation["Instances"]
        }

    def _instance(self, member: Fields, details: Fields | None) -> Instance:
        state = member["LifecycleState"]
        life = Life.RUNNING if state == "InService" and details else Life.PENDING
        if state.startswith(_OUT):
            life = Life.OUT
        elif details and details["State"]["Name"] in _STOPPED:
            life = Life.DEAD
        market = SPOT if details and details.get("InstanceLifecycle") == "spot" else ON_DEMAND
        details = details or {}  # EC2 may not list one that has only just been launched.
        return Instance(
            member["InstanceId"],
            details.get("InstanceType") or member.get("InstanceType", ""),
            member["AvailabilityZone"],
            market if details else api.MARKET_UNSPECIFIED,
            life,
            int(details["LaunchTime"].timestamp()) * SECOND if details else self._clock(),
            details.get("PrivateDnsName", ""),
            details.get("PrivateIpAddress", ""),
            member.get("ProtectedFromScaleIn", False),
        )


def _batches(items: Sequence[str], size: int) -> Iterator[list[str]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))
