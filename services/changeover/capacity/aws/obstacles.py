"""Why a group is to be left alone, and what may take its hosts with no drain. Pure."""

from collections.abc import Iterable, Iterator, Sequence

from changeover.capacity.aws.launching import Fields

_ENDED_REFRESHES = ("Successful", "Failed", "Cancelled", "RollbackFailed", "RollbackSuccessful")


def of_group(group: Fields, suspended: Sequence[str]) -> Iterator[str]:
    policy = group.get("MixedInstancesPolicy", {})
    overrides = policy.get("LaunchTemplate", {}).get("Overrides", [])
    if group.get("Status"):
        yield "it is being deleted"
    if operator := group.get("Operator", {}).get("Principal"):
        yield f"only {operator} may change it"
    for tag in group.get("Tags", []):
        if tag["Key"] == "eks:nodegroup-name":
            yield f"EKS manages it, as the node group {tag.get('Value')}"
    for process in ("Launch", "Terminate"):
        if process in suspended:
            yield f"its {process} process is suspended"
    if group.get("DesiredCapacityType", "units") != "units" or any(
        each.get("WeightedCapacity", "1") != "1" for each in overrides
    ):
        yield "its size is not a count of instances, so one cannot be swapped for one"
    if group.get("WarmPoolConfiguration"):
        yield "it has a warm pool, which cannot hold spot instances"
    if policy.get("InstancesDistribution", {}).get("DistributionSegments"):
        yield "it has distribution segments, which switching it would remove"


def of_refreshes(refreshes: Iterable[Fields]) -> Iterator[str]:
    if any(each["Status"] not in _ENDED_REFRESHES for each in refreshes):
        yield "an instance refresh is under way, which replaces its hosts with no drain"


def of_templates(versions: Iterable[Fields]) -> Iterator[str]:
    for version in versions:
        name, data = version["LaunchTemplateName"], version["LaunchTemplateData"]
        if data.get("DisableApiTermination"):
            yield f"launch template {name} has termination protection, which spot cannot have"
        if data.get("HibernationOptions", {}).get("Configured"):
            yield f"launch template {name} has hibernation, so spot instances would not terminate"


def hazards_of(group: Fields) -> Iterator[str]:
    if group.get("CapacityRebalance"):
        yield "capacity rebalancing is on, so AWS may terminate a host before it has drained"
    if group.get("MaxInstanceLifetime"):
        yield "it has a maximum instance lifetime, at which AWS terminates a host with no drain"
