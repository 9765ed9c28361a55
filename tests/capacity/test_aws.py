"""The boto3 code, against moto."""

import base64
import json

import pytest

from changeover import api
from changeover.capacity.aws.cloud import AwsCloud
from changeover.capacity.cloud import ON_DEMAND, SPOT, CloudError, Life
from changeover.internal.v1.capacity_pb2 import CapacityConfig
from tests.capacity.aws import IMAGE, REGION, TYPE, ZONES, manual_json

pytestmark = pytest.mark.real_time

USER_DATA = b"\x1f\x8b gzipped, so not text \xff"
DISKS = [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 80, "VolumeType": "gp2"}}]


def cloud_of(aws, **fields):
    return AwsCloud(CapacityConfig(region=REGION, endpoint_url=aws.url, **fields), aws.clock)


async def failure_of(call):
    with pytest.raises(CloudError) as caught:
        await call
    return str(caught.value)


def template_data(aws):
    used = aws.group()["LaunchTemplate"]
    reply = aws.ec2.describe_launch_template_versions(
        LaunchTemplateId=used["LaunchTemplateId"], Versions=[used["Version"]]
    )
    data = reply["LaunchTemplateVersions"][0]["LaunchTemplateData"]
    # moto mixes a template's own tags in with these.
    tags = [t for t in data.pop("TagSpecifications", []) if t["ResourceType"] != "launch-template"]
    return data | ({"TagSpecifications": tags} if tags else {})


def templates(aws):
    found = aws.ec2.describe_launch_templates()["LaunchTemplates"]
    return {each["LaunchTemplateName"]: each["LatestVersionNumber"] for each in found}


def configurations(aws):
    found = aws.autoscaling.describe_launch_configurations()["LaunchConfigurations"]
    identity = ("LaunchConfigurationName", "LaunchConfigurationARN", "CreatedTime")
    return {each[identity[0]]: {k: each[k] for k in each if k not in identity} for each in found}


async def test_groups_and_instances_are_found_on_every_page(aws):
    tags = [{"Key": "spot", "Value": "yes"}, {"Key": "cluster", "Value": "main"}]
    aws.add_group("workers", 7, Tags=tags)
    aws.add_group("other", 1, Tags=[tags[0], {"Key": "cluster", "Value": "test"}])
    aws.add_group("empty", 0, Tags=tags)
    cloud = cloud_of(aws)
    assert await cloud.find_groups({"spot": "yes", "cluster": "main"}) == ["workers", "empty"]
    assert await cloud.describe("missing") is None
    assert (await cloud.describe("empty")).instances == []
    assert "ec2:DescribeInstances" not in dict(aws.calls)

    dead, standby, *_ = aws.instances()
    dead.stop()
    aws.autoscaling.enter_standby(
        AutoScalingGroupName="workers",
        InstanceIds=[standby.id],
        ShouldDecrementDesiredCapacity=True,
    )
    group = await cloud.describe("workers")
    lives = {instance.id: instance.life for instance in group.instances}
    assert (lives.pop(dead.id), lives.pop(standby.id)) == (Life.DEAD, Life.OUT)
    assert list(lives.values()) == [Life.RUNNING] * 5
    assert await cloud.groups_of([standby.id, "i-0123456789abcdef0"]) == ["workers"]
    assert {(i.market, i.type) for i in group.instances} == {(ON_DEMAND, TYPE)}
    assert {i.address for i in group.instances} == {each.private_ip for each in aws.instances()}


async def test_a_template_is_copied_whole_followed_and_never_changed(aws):
    original = aws.template(
        UserData=base64.b64encode(USER_DATA).decode(),
        BlockDeviceMappings=DISKS,
        KeyName="ops",
        MetadataOptions={"HttpTokens": "required"},
        TagSpecifications=[{"ResourceType": "instance", "Tags": [{"Key": "a", "Value": "b"}]}],
    )
    aws.add_group(LaunchTemplate=original, HealthCheckGracePeriod=77)
    cloud, data, before = cloud_of(aws), template_data(aws), aws.group()
    await cloud.switch("workers", SPOT, None)
    await cloud.switch("workers", SPOT, None)
    assert template_data(aws) == data | {"InstanceMarketOptions": {"MarketType": "spot"}}
    assert (len(templates(aws)), templates(aws)["workers"]) == (2, 1)
    assert not (await cloud.describe("workers")).launching.is_outdated

    aws.ec2.create_launch_template_version(
        LaunchTemplateId=original["LaunchTemplateId"], LaunchTemplateData=data | {"KeyName": "new"}
    )
    assert (await cloud.describe("workers")).launching.is_outdated
    await cloud.switch("workers", SPOT, 0.05)
    launching = (await cloud.describe("workers")).launching
    assert (launching.market, launching.max_price, launching.is_outdated) == (SPOT, 0.05, False)
    assert (template_data(aws)["KeyName"], len(templates(aws))) == ("new", 2)

    await cloud.switch("workers", ON_DEMAND, None)
    assert (aws.group(), templates(aws)) == (before, {"workers": 2})


async def test_a_spot_template_falls_back_even_once_its_original_is_deleted(aws):
    tags = [{"ResourceType": "spot-instances-request", "Tags": [{"Key": "a", "Value": "b"}]}]
    original = aws.template(InstanceMarketOptions={"MarketType": "spot"}, TagSpecifications=tags)
    aws.add_group(LaunchTemplate=original)
    cloud = cloud_of(aws)
    await cloud.switch("workers", ON_DEMAND, None)
    assert template_data(aws) == {"ImageId": IMAGE, "InstanceType": TYPE}
    aws.ec2.delete_launch_template(LaunchTemplateName="workers")
    await cloud.switch("workers", SPOT, None)
    assert (await cloud.describe("workers")).launching.market == SPOT
    [copy] = templates(aws)
    aws.ec2.delete_launch_template(LaunchTemplateName=copy)
    assert "does not exist" in (await cloud.describe("workers")).obstacle


async def test_a_template_that_only_has_the_right_name_is_not_used(aws):
    aws.add_group()
    cloud = cloud_of(aws)
    await cloud.switch("workers", SPOT, None)
    name = aws.group()["LaunchTemplate"]["LaunchTemplateName"]
    await cloud.switch("workers", ON_DEMAND, None)
    aws.template(name, InstanceMarketOptions={"MarketType": "spot"}, KeyName="theirs")
    assert "KeyName differs" in await failure_of(cloud.switch("workers", SPOT, None))
    assert aws.group()["LaunchTemplate"]["LaunchTemplateName"] == "workers"


async def test_a_mixed_policy_keeps_all_but_its_percentage(aws):
    overrides = [{"InstanceType": TYPE}, {"InstanceType": "m5a.large"}]
    split = {"OnDemandBaseCapacity": 1, "OnDemandPercentageAboveBaseCapacity": 50}
    policy = {
        "LaunchTemplate": {"LaunchTemplateSpecification": aws.template(), "Overrides": overrides},
        "InstancesDistribution": split | {"SpotAllocationStrategy": "price-capacity-optimized"},
    }
    aws.add_group(MixedInstancesPolicy=policy)
    cloud, expected = cloud_of(aws), aws.group()["MixedInstancesPolicy"]
    assert (await cloud.describe("workers")).launching.market == api.MARKET_UNSPECIFIED
    for market, share in ((SPOT, 0), (ON_DEMAND, 100)):
        await cloud.switch("workers", market, None)
        expected["InstancesDistribution"]["OnDemandPercentageAboveBaseCapacity"] = share
        assert aws.group()["MixedInstancesPolicy"] == expected
        launching = (await cloud.describe("workers")).launching
        assert (launching.market, launching.types) == (market, [TYPE, "m5a.large"])
    assert (launching.on_demand_base, launching.converts_itself) == (1, True)

    await cloud.switch("workers", SPOT, 0.25)
    await cloud.restore_mix("workers", None, 0.05)
    launching = (await cloud.describe("workers")).launching
    assert (launching.market, launching.split, launching.max_price) == (SPOT, None, 0.05)
    await cloud.restore_mix("workers", 50, 0)
    assert aws.calls[-1][1]["MixedInstancesPolicy.InstancesDistribution.SpotMaxPrice"] == ""
    await cloud.protect_new("workers", True)
    group = await cloud.describe("workers")
    assert (group.launching.split, group.launching.max_price, group.protects_all) == (
        50,
        None,
        True,
    )

    overrides[1]["WeightedCapacity"] = "2"
    aws.add_group("weighted", MixedInstancesPolicy=policy)
    assert "not a count of instances" in (await cloud.describe("weighted")).obstacle


async def test_a_launch_configuration_is_copied_whole_and_only_the_copy_is_deleted(aws):
    name = "shared-changeover-0123456789abcdef"  # It only looks like one of ours.
    aws.autoscaling.create_launch_configuration(
        LaunchConfigurationName=name,
        ImageId=IMAGE,
        InstanceType=TYPE,
        UserData=USER_DATA,
        KeyName="ops",
        BlockDeviceMappings=DISKS,
        MetadataOptions={"HttpTokens": "required"},
        EbsOptimized=True,
    )
    aws.add_group(LaunchConfigurationName=name)
    cloud, before = cloud_of(aws), configurations(aws)
    for price in (0.1, 0.1, 0.12):
        await cloud.switch("workers", SPOT, price)
        copy = aws.group()["LaunchConfigurationName"]
        assert configurations(aws) == before | {copy: before[name] | {"SpotPrice": str(price)}}
        launching = (await cloud.describe("workers")).launching
        assert (launching.market, launching.max_price) == (SPOT, price)
    await cloud.switch("workers", ON_DEMAND, None)
    assert (aws.group()["LaunchConfigurationName"], configurations(aws)) == (name, before)


async def test_prices_are_the_newest_and_only_for_shared_linux(aws):
    first, second = ZONES
    aws.quotes = [(TYPE, first, "0.05", 9), (TYPE, first, "0.04", 1), (TYPE, first, "0.06", 30)]
    aws.quotes += [(TYPE, second, "0.07", 600), ("c5.large", second, "0.01", 0)]
    cloud = cloud_of(aws)
    assert await cloud.spot_prices(TYPE) == {first: 0.04, second: 0.07}
    assert await cloud.on_demand_price(TYPE) == 0.1
    assert await cloud.on_demand_price("c5.large") is None


async def test_throttling_is_retried_and_other_errors_say_what_failed(aws, monkeypatch):
    waits = []
    monkeypatch.setattr("botocore.endpoint.time", type("Time", (), {"sleep": waits.append}))
    cloud = cloud_of(aws)
    aws.refusals = ["Throttling"] * 2
    assert (await cloud.describe("workers"), len(waits)) == (None, 2)
    aws.refusals = ["Throttling"] * 3
    assert "failed with Throttling" in await failure_of(cloud.describe("workers"))
    aws.refusals = ["AccessDenied"]
    with pytest.raises(CloudError, match="DescribeAutoScalingGroups failed with AccessDenied"):
        await cloud.find_groups({"spot": "yes"})
    assert "nobody" in await failure_of(cloud_of(aws, profile="nobody").describe("workers"))


async def test_a_termination_is_sent_once(aws):
    aws.add_group(size=1, MinSize=0, DesiredCapacity=1)
    aws.refusals = ["RequestTimeout"]
    assert "RequestTimeout" in await failure_of(cloud_of(aws).terminate(aws.launched[0].id, True))
    assert (len(aws.calls), aws.group()["DesiredCapacity"]) == (1, 1)


async def test_a_group_that_another_is_changing_or_that_cannot_run_on_spot_says_so(aws):
    cloud = cloud_of(aws)

    async def obstacle(name="workers"):
        return (await cloud.describe(name)).obstacle

    aws.add_group()
    aws.refreshes = ["Successful", "Cancelled"]
    assert not await obstacle()
    for status in ("Pending", "InProgress", "Baking", "Cancelling", "RollbackInProgress"):
        aws.refreshes = [status, "Successful"]
        assert "instance refresh" in await obstacle()
    aws.denied.add("autoscaling:DescribeInstanceRefreshes")  # As by an earlier release's policy.
    group = await cloud.describe("workers")
    assert not group.obstacle
    assert "autoscaling:DescribeInstanceRefreshes" in group.hazards[0]

    aws.add_group("eks", Tags=[{"Key": "eks:nodegroup-name", "Value": "blue"}])
    assert "EKS manages it, as the node group blue" in await obstacle("eks")
    aws.add_group("locked", LaunchTemplate=aws.template("locked", DisableApiTermination=True))
    assert "termination protection" in await obstacle("locked")
    sleepy = aws.template("sleepy", HibernationOptions={"Configured": True})
    template = {
        "LaunchTemplateSpecification": aws.template("plain"),
        "Overrides": [{"InstanceType": TYPE, "LaunchTemplateSpecification": sleepy}],
    }
    aws.add_group("sleepy", MixedInstancesPolicy={"LaunchTemplate": template})
    group = await cloud.describe("sleepy")
    assert "hibernation" in group.obstacle
    assert group.launching.converts_itself

    aws.describe_as(aws.group() | {"Operator": {"Principal": "ecs.amazonaws.com"}})
    assert "only ecs.amazonaws.com may change it" in await obstacle()


def test_the_manuals_policy_allows_no_write_on_every_resource():
    for statement in manual_json("Statement")["Statement"]:
        is_reading = all(":Describe" in each or ":Get" in each for each in statement["Action"])
        assert is_reading or '"*"' not in json.dumps(statement["Resource"])
