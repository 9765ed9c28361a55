"""Puts the capacity service together. With no group to manage, every loop sleeps."""

from changeover.capacity.aws.cloud import AwsCloud
from changeover.capacity.cloud import Cloud
from changeover.capacity.errors import ErrorLog
from changeover.capacity.fleet import Fleet
from changeover.capacity.group_controller import Shared
from changeover.capacity.hosts import Hosts
from changeover.capacity.interruptions import Interruptions
from changeover.capacity.metrics import Metrics
from changeover.capacity.notices import Notices
from changeover.capacity.prices import Prices
from changeover.capacity.servicer import CapacityServicer
from changeover.capacity.settings import Settings
from changeover.runtime.auth.roles import OPERATORS
from changeover.runtime.auth.scopes import harmless
from changeover.runtime.definition import Service, ServiceDefinition
from changeover.runtime.environment import Environment
from changeover.v1.capacity_service_pb2 import DESCRIPTOR


def build(env: Environment, cloud: Cloud | None = None) -> Service:
    cloud = cloud or AwsCloud(env.config.capacity, env.clock)
    settings, errors, metrics = Settings(env), ErrorLog(env), Metrics(env.metrics)
    prices = Prices(env, cloud, errors)
    notices = Notices(env, cloud, settings, errors, metrics)
    shared = Shared(env, cloud, Hosts(env), settings, prices, notices, errors, metrics)
    fleet = Fleet(shared)
    interruptions = Interruptions(shared, fleet.find)
    metrics.groups = lambda: [controller.status for controller in [*fleet.controllers.values()]]
    return Service(
        {"CapacityService": CapacityServicer(shared, fleet)},
        [fleet.run, fleet.discover, fleet.trace_notices, notices.run, interruptions.run],
        lambda: True,
        scope_rules={
            **harmless("GetSpotSettings", "ListScalingGroups", "GetScalingGroup"),
            **harmless("ListCloudInstances", "GetCloudInstance", "ListInstancePrices"),
        },
    )


DEFINITION = ServiceDefinition(
    name="capacity",
    build=build,
    own_apis=[DESCRIPTOR.services_by_name["CapacityService"]],
    grants={"CapacityService": OPERATORS},
)
