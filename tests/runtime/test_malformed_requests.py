"""Every call of every service, with requests that are wrong somehow. FUZZ_SEEDS asks for more."""

import asyncio
import contextlib
import json
import os
from collections import defaultdict
from random import Random

import pytest
from google.protobuf import json_format, message_factory
from google.protobuf.struct_pb2 import Value

from changeover import api
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.wire import ACTOR_KEY, CALLER_KEY, SERVICES, bearer
from tests.capacity.cloud import group_of, spot_world
from tests.runtime.nonsense import TEXTS, Nonsense
from tests.simulation.world import TOKEN, World, app_spec, definition_of, failure

ROUNDS = 25
RESPONSE_TYPES = {
    f"/{each.full_name}/{method.name}": message_factory.GetMessageClass(method.output_type)
    for service in SERVICES
    for each in definition_of(service).apis
    for method in each.methods
}


def overhear(dispatcher, nonsense):
    call = dispatcher.call

    async def overheard(path, payload, metadata):
        nonsense.learn(dispatcher.methods[path].request_type.FromString(payload))
        nonsense.learn(
            RESPONSE_TYPES[path].FromString(reply := await call(path, payload, metadata))
        )
        return reply

    dispatcher.call = overheard


async def live_a_little(world, nonsense):
    """So that there is something of every kind to name, and to copy."""
    for dispatcher in world.network.dispatchers.values():
        overhear(dispatcher, nonsense)
    spread = [["hostname", "MAX_PER", 2], ["hostname", "LIKE", "h.*"]]
    await world.deploy(instances=3, sla={"count": 2}, constraints=spread)
    await world.deploy("db", volumes=[{"path": "data", "size": "1MiB"}])
    await world.deploy(build="2", instances=3, sla={"percentage": 50}, drain={"delay": "1s"})
    await world.sla.SetBudget(api.SetBudgetRequest(budget={"name": "b", "apps": ["web", "db"]}))
    await world.drain("h3", deadline={"seconds": 60})
    await world.offers.ListOffers(api.ListOffersRequest())
    await world.offers.ListReservations(api.ListReservationsRequest())
    await world.tasks()
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "main"}]}}
    nonsense.learn(app_spec("pod", image="i", pod_template=template))
    for dispatcher in world.network.dispatchers.values():
        del dispatcher.call


async def find_a_group(world, cloud, nonsense):
    cloud.add_group(size=2)
    await asyncio.sleep(120)
    nonsense.learn(await group_of(world))
    nonsense.learn(api.GetScalingGroupRequest(name="workers"))
    nonsense.learn(await world.capacity.ListCloudInstances(api.ListCloudInstancesRequest()))


async def be_a_deaf_engine(world):
    while True:
        with contextlib.suppress(ServiceError):
            async for _ in world.cluster.AttachEngine(api.AttachEngineRequest(cluster="main")):
                pass
        await asyncio.sleep(0.001)


async def answer(world, service, path, payload):
    dispatcher = world.network.dispatchers[service]
    method = dispatcher.methods[path]
    metadata = [bearer(world.token_of("admin" if "admin" in method.roles else method.roles[0]))]
    waits = method.name == "WaitForApp"  # For as long as the app takes, by design.
    try:
        if method.streams:
            async with contextlib.aclosing(dispatcher.stream(path, payload, metadata)) as stream:
                reply = await anext(stream)
        else:
            deadline = 10 if waits else 600
            reply = await asyncio.wait_for(dispatcher.call(path, payload, metadata), deadline)
    except ServiceError as error:
        return error.to_status().code
    except TimeoutError:
        assert waits, (path, payload)
        return Code.DEADLINE_EXCEEDED
    json_format.MessageToDict(RESPONSE_TYPES[path].FromString(reply))  # As grpcurl and --json do.
    return Code.OK


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "1"))))
@pytest.mark.parametrize("service", SERVICES)
async def test_no_request_is_answered_with_an_internal_error_or_harms_a_service(service, seed):
    nonsense, codes = Nonsense(Random(f"{service} {seed}")), defaultdict(set)
    async with spot_world(3, seed=seed, makes_offers=seed % 2 == 1) as (world, cloud):
        if service == "capacity":
            await find_a_group(world, cloud, nonsense)
        await live_a_little(world, nonsense)
        if service == "cluster":  # The usual engine would object to being lied about.
            await world.kill("engine")
        listening = asyncio.create_task(
            be_a_deaf_engine(world) if service == "cluster" else asyncio.sleep(0)
        )
        for path, method in list(world.network.dispatchers[service].methods.items()) * ROUNDS:
            if method.name == "ScaleApp":  # Or the first deletion would end all the later calls.
                with contextlib.suppress(ServiceError):
                    await world.apply(build=str(len(world.network.calls)), instances=2)
            payload = nonsense.request(method.request_type)
            codes[method.name].add(code := await answer(world, service, path, payload))
            assert code not in (Code.INTERNAL, Code.UNKNOWN), (path, payload)
            await asyncio.sleep(0.005)
            await world.until(lambda: True)  # Raises whatever has ended a service's loops.

        await asyncio.sleep(10)
        await world.restart(*SERVICES)  # What they stored, they can start from.
        await asyncio.sleep(10)
        for name in SERVICES:
            for path, method in world.network.dispatchers[name].methods.items():
                if not method.writes:
                    assert await answer(world, name, path, b"") not in (Code.INTERNAL, Code.UNKNOWN)
            # PostgreSQL would refuse such a key for ever.
            assert not [k for _, k in world.databases[name].rows if "\0" in k or len(k) > 600]
        listening.cancel()

    # The requests were right enough to get somewhere, and wrong enough to be refused.
    assert sum(Code.OK in found for found in codes.values()) > len(codes) / 2
    assert sum(Code.INVALID_ARGUMENT in found for found in codes.values()) > len(codes) / 2


async def test_a_list_of_more_than_a_million_entries_is_refused_wherever_it_is():
    async with World() as world:
        request = api.SetBudgetRequest()
        request.budget.MergeFromString(api.Budget(apps=[""]).SerializeToString() * 1_000_001)
        refusal = await failure(world.sla.SetBudget(request))
        assert refusal.message.startswith("budget.apps: must have at most 1,000,000 entries")


@pytest.mark.parametrize("value", [{}, {"number_value": float("nan")}, "deep"])
async def test_a_pod_template_that_could_not_be_stored_or_printed_is_refused(value):
    spec = app_spec(image="i")
    if value == "deep":
        spec.task.pod_template["spec"] = json.loads('{"a":' * 25 + "1" + "}" * 25)
    else:
        spec.task.pod_template.fields["spec"].CopyFrom(Value(**value))
    async with World() as world:
        refusal = await failure(world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec)))
        assert "pod_template: must be JSON" in refusal.message


async def test_no_header_is_answered_with_an_internal_error():
    async with World() as world:
        path = "/changeover.v1.SlaService/SetFreeze"
        call = world.network.dispatchers["sla"].call
        for text in [*TEXTS, "%ff%00", "a/1/2", "a/" + "9" * 30]:
            assert (await failure(call(path, b"", [bearer(text)]))).code == Code.UNAUTHENTICATED
            refusal = await failure(call(path, b"", [bearer(TOKEN), (CALLER_KEY, text)]))
            assert refusal.code == Code.INVALID_ARGUMENT
            await call(path, b"", [bearer(TOKEN), (ACTOR_KEY, text)])
