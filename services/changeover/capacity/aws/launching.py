"""What a group launches, and how that is switched, for each of the three ways to say it.

An owner's template or configuration is never edited, since other groups may follow it. The group
is pointed at a copy, whose name is a hash of what it holds, and back again when the original
says what is wanted. Each copy names its original, so none of this needs a record of ours.
A mixed-instances policy belongs to its group alone, and is edited in place.
"""

import base64
import hashlib
import json
import re
from copy import deepcopy
from typing import Any

from changeover import api
from changeover.capacity.aws.clients import Clients
from changeover.capacity.cloud import ON_DEMAND, SPOT, CloudError, Launching, Market

Fields = dict[str, Any]

TAG = "changeover:group"

_COPY_OF = re.compile(r"changeover copy of (lt-\w+) (\S+)")
_COPY_NAME = re.compile(r"(.+)-changeover-[0-9a-f]{16}")
_LONGEST_NAME = 255


class UnswitchableError(CloudError):
    """Trying again will not help."""


def source_of(clients: Clients, group: Fields) -> "Source":
    if group.get("MixedInstancesPolicy"):
        return MixedPolicy(clients, group)
    return (Template if group.get("LaunchTemplate") else Configuration)(clients, group)


class MixedPolicy:
    """A group that launches by a mixed-instances policy."""

    def __init__(self, clients: Clients, group: Fields) -> None:
        self._clients = clients
        self._group = group
        self._policy = group["MixedInstancesPolicy"]

    def read(self) -> Launching:
        template, split = (
            self._policy["LaunchTemplate"],
            self._policy.get("InstancesDistribution", {}),
        )
        overrides = template.get("Overrides", [])
        types = [each["InstanceType"] for each in overrides if "InstanceType" in each]
        if not overrides:
            version = _version(self._clients, template["LaunchTemplateSpecification"])
            types = _types(version["LaunchTemplateData"])
        share = split.get("OnDemandPercentageAboveBaseCapacity", 100)
        return Launching(
            {0: SPOT, 100: ON_DEMAND}.get(share, api.MARKET_UNSPECIFIED),
            types,
            _number(split.get("SpotMaxPrice")),
            converts_itself=True,
            on_demand_base=split.get("OnDemandBaseCapacity", 0),
            split=share if 0 < share < 100 else None,
        )

    def templates(self) -> list[Fields]:
        holders = _template_holders(self._policy)
        return [_version(self._clients, each["LaunchTemplateSpecification"]) for each in holders]

    def switch(self, market: Market, max_price: float | None) -> None:
        self.set_mix(0 if market == SPOT else 100, max_price)

    def set_mix(self, share: int | None, max_price: float | None) -> None:
        policy = deepcopy(self._policy)
        for holder in _template_holders(policy):
            holder["LaunchTemplateSpecification"] = _reference(
                holder["LaunchTemplateSpecification"]
            )
        split = policy.setdefault("InstancesDistribution", {})
        if share is not None:
            split["OnDemandPercentageAboveBaseCapacity"] = share
        if max_price is not None:
            split["SpotMaxPrice"] = _text(max_price) if max_price else ""
        _update(self._clients, self._group, MixedInstancesPolicy=policy)


class Template:
    """A group that launches from a launch template."""

    def __init__(self, clients: Clients, group: Fields) -> None:
        self._clients = clients
        self._group = group
        self._name = group["AutoScalingGroupName"]
        self._current = self._original = _version(clients, group["LaunchTemplate"])
        self._origin = _reference(group["LaunchTemplate"])
        self._has_original = True
        copy_of = _COPY_OF.fullmatch(self._current.get("VersionDescription", ""))
        self._is_ours = bool(copy_of) and self._current["LaunchTemplateName"].startswith(
            self._prefix
        )
        if copy_of and self._is_ours:
            self._origin = {"LaunchTemplateId": copy_of[1], "Version": copy_of[2]}
            try:
                self._original = _version(clients, self._origin)
            except UnswitchableError:
                self._has_original = False

    def read(self) -> Launching:
        data = self._current["LaunchTemplateData"]
        market, max_price = _market_of(data)
        is_outdated = False
        if self._is_ours and self._has_original:
            is_outdated = self._current["LaunchTemplateName"] != self._copy(market, max_price)[0]
        return Launching(market, _types(data), max_price, is_outdated=is_outdated)

    def templates(self) -> list[Fields]:
        return [self._original]

    def switch(self, market: Market, max_price: float | None) -> None:
        own_market, own_price = _market_of(self._original["LaunchTemplateData"])
        if self._has_original and market == own_market and max_price in (None, own_price):
            target = self._origin
        else:
            target = self._create(*self._copy(market, max_price))
        _update(self._clients, self._group, LaunchTemplate=target)
        if self._is_ours and target["LaunchTemplateId"] != self._current["LaunchTemplateId"]:
            self._clients.ec2.delete_launch_template(
                LaunchTemplateId=self._current["LaunchTemplateId"]
            )

    @property
    def _prefix(self) -> str:
        return f"changeover-{_digest(self._name)}-"

    def _copy(self, market: Market, max_price: float | None) -> tuple[str, Fields]:
        data = _as_request(self._clients, self._original["LaunchTemplateData"])
        options = data.pop("InstanceMarketOptions", {})
        if market == SPOT:
            data["InstanceMarketOptions"] = options = {**options, "MarketType": "spot"}
            if max_price is not None:
                options.setdefault("SpotOptions", {})["MaxPrice"] = _text(max_price)
        else:  # EC2 refuses to tag a spot request where there is none.
            tags = data.pop("TagSpecifications", [])
            if tags := [each for each in tags if each["ResourceType"] != "spot-instances-request"]:
                data["TagSpecifications"] = tags
        return self._prefix + _digest([self._origin, data]), data

    def _create(self, name: str, data: Any) -> Fields:
        ec2, origin = self._clients.ec2, "{LaunchTemplateId} {Version}".format(**self._origin)
        try:
            ec2.create_launch_template(
                LaunchTemplateName=name,
                VersionDescription=f"changeover copy of {origin}",
                LaunchTemplateData=data,
                TagSpecifications=[
                    {"ResourceType": "launch-template", "Tags": [{"Key": TAG, "Value": self._name}]}
                ],
            )
        except ec2.exceptions.ClientError as error:
            if "AlreadyExists" not in error.response["Error"]["Code"]:
                raise
        made = _version(self._clients, {"LaunchTemplateName": name, "Version": "1"})
        _verify(
            f"launch template {name}", data, _as_request(self._clients, made["LaunchTemplateData"])
        )
        return {"LaunchTemplateId": made["LaunchTemplateId"], "Version": "1"}


class Configuration:
    """A group that launches from a launch configuration."""

    def __init__(self, clients: Clients, group: Fields) -> None:
        self._clients = clients
        self._group = group
        self._name = group["LaunchConfigurationName"]
        current = self._find(self._name)
        if current is None:
            raise UnswitchableError(f"its launch configuration, {self._name}, does not exist")
        self._current = current
        named = _COPY_NAME.fullmatch(self._name)
        origin = named[1] if named else self._name
        self._is_ours = self._name == self._copy_name(origin, current)
        self._origin = origin if self._is_ours else self._name

    def read(self) -> Launching:
        price = _number(self._current.get("SpotPrice"))
        market = ON_DEMAND if price is None else SPOT
        return Launching(market, _types(self._current), price, needs_max_price=True)

    def templates(self) -> list[Fields]:
        return []

    def switch(self, market: Market, max_price: float | None) -> None:
        wanted = {key: value for key, value in self._current.items() if key != "SpotPrice"}
        if market == SPOT:
            if max_price is None:
                raise CloudError("a launch configuration can ask for spot only with a price")
            wanted["SpotPrice"] = _text(max_price)
        target = self._origin
        if self._find(target) != wanted:
            target = self._create(wanted)
        _update(self._clients, self._group, LaunchConfigurationName=target)
        if self._is_ours and target != self._name:
            self._clients.autoscaling.delete_launch_configuration(
                LaunchConfigurationName=self._name
            )

    def _copy_name(self, origin: str, settings: Fields) -> str:
        """Configurations take no tags, so it is this name that shows one to be ours."""
        price = _number(settings.get("SpotPrice"))
        identity = [self._group["AutoScalingGroupName"], origin, settings["ImageId"], price]
        return f"{origin}-changeover-{_digest(identity)}"

    def _create(self, wanted: Fields) -> str:
        client, name = self._clients.autoscaling, self._copy_name(self._origin, wanted)
        if len(name) > _LONGEST_NAME:
            raise CloudError(f"the name of launch configuration {self._origin} is too long to copy")
        request: Any = {**wanted, "LaunchConfigurationName": name}
        if "UserData" in request:  # It is read encoded, and botocore encodes what it is given.
            request["UserData"] = base64.b64decode(request["UserData"])
        if self._find(name) is None:
            client.create_launch_configuration(**request)
        _verify(f"launch configuration {name}", wanted, self._find(name) or {})
        return name

    def _find(self, name: str) -> Fields | None:
        """Its settings, without the empty ones, which AWS gives but does not take."""
        reply = self._clients.autoscaling.describe_launch_configurations(
            LaunchConfigurationNames=[name]
        )
        identity = ("LaunchConfigurationName", "LaunchConfigurationARN", "CreatedTime")
        for found in reply["LaunchConfigurations"]:
            return {k: v for k, v in found.items() if k not in identity and v not in ("", [], {})}
        return None


Source = MixedPolicy | Template | Configuration


def _update(clients: Clients, group: Fields, **fields: Any) -> None:
    clients.autoscaling.update_auto_scaling_group(
        AutoScalingGroupName=group["AutoScalingGroupName"], **fields
    )


def _template_holders(policy: Fields) -> list[Fields]:
    template = policy["LaunchTemplate"]
    holders = (template, *template.get("Overrides", []))
    return [holder for holder in holders if "LaunchTemplateSpecification" in holder]


def _reference(template: Fields) -> Fields:
    """AWS gives both a template's id and its name, but takes only one."""
    key = "LaunchTemplateId" if template.get("LaunchTemplateId") else "LaunchTemplateName"
    return {key: template[key], "Version": template.get("Version") or "$Default"}


def _version(clients: Clients, template: Fields) -> Fields:
    reference = _reference(template)
    versions = [reference.pop("Version")]
    try:
        reply = clients.ec2.describe_launch_template_versions(Versions=versions, **reference)
    except clients.ec2.exceptions.ClientError as error:
        if "NotFound" not in error.response["Error"]["Code"]:
            raise
        name = " ".join([*reference.values(), *versions])
        raise UnswitchableError(f"launch template {name} does not exist") from None
    return dict(reply["LaunchTemplateVersions"][0])


def _market_of(data: Fields) -> tuple[Market, float | None]:
    options = data.get("InstanceMarketOptions", {})
    if options.get("MarketType", "spot") != "spot":
        raise UnswitchableError(f"its template asks for a {options['MarketType']}")
    if not options.get("MarketType"):
        return ON_DEMAND, None
    return SPOT, _number(options.get("SpotOptions", {}).get("MaxPrice"))


def _as_request(clients: Clients, data: Fields) -> Fields:
    """A template's settings, less its own tags, and the few that can be read but not written."""

    def writable(value: Any, shape: Any) -> Any:
        if shape.type_name == "structure":
            return {
                k: writable(v, shape.members[k]) for k, v in value.items() if k in shape.members
            }
        return [writable(v, shape.member) for v in value] if shape.type_name == "list" else value

    shape = clients.ec2.meta.service_model.shape_for("RequestLaunchTemplateData")
    request: Fields = writable(data, shape)
    tags = request.get("TagSpecifications", [])
    request["TagSpecifications"] = [t for t in tags if t.get("ResourceType") != "launch-template"]
    return {key: value for key, value in request.items() if value not in ([], {})}


def _verify(what: str, wanted: Fields, found: Fields) -> None:
    """Having the right name proves nothing: anyone could have made it."""
    differing = [
        key for key in sorted({*wanted, *found}) if not _agree(wanted.get(key), found.get(key))
    ]
    if differing:
        raise CloudError(f"{what} is not a true copy: {', '.join(differing)} differs; delete it")


def _agree(wanted: Any, found: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(found, dict):  # AWS may fill in defaults.
        return all(_agree(value, found.get(key)) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(found, list):
        return len(wanted) == len(found) and all(any(_agree(w, f) for f in found) for w in wanted)
    if isinstance(wanted, str) and re.fullmatch(r"[0-9]+\.[0-9]+", f"{wanted}"):
        return wanted.rstrip("0") == str(found).rstrip("0")  # It may pad a price with zeros.
    return bool(wanted == found or not (wanted or found))


def _types(settings: Fields) -> list[str]:
    return [settings["InstanceType"]] if settings.get("InstanceType") else []


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _number(text: str | None) -> float | None:
    return float(text) if text else None


def _text(price: float) -> str:
    return repr(float(price))
