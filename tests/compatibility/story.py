"""Takes a deployment into the middle of everything at once, and writes down what is then true."""

import asyncio
import dataclasses

from google.protobuf import json_format

from changeover import api
from changeover.capacity.cloud import ON_DEMAND
from tests.capacity.cloud import set_spot, settled, spot_world
from tests.capacity.steps import ONE_EACH, swap_in
from tests.simulation.world import app_spec
from tests.sla.scheduler import Scheduler

_OURS = {f"h{n}": {"pool": "default", "region": "west"} for n in range(1, 5)}
_OTHERS = {name: {"dedicated": "others"} for name in ("x1", "x2", "x3", "x4")}
_IN_THE_POOL = {"constraints": [["pool", "IS", "default"]]}


async def tell(release):
    """Returns each service's rows, and the story's end as plain data."""
    async with spot_world(_OURS | _OTHERS) as (world, cloud):
        await set_spot(world, enabled=False)
        await _deploy_files(world, release)
        await _drain_hosts(world)
        await _hold_permits(world)
        secrets = await _issue_tokens(world)
        await _leave_history(world)
        await _pause_a_rollout(world)
        await _begin_a_swap(world, cloud)
        await _begin_a_rollout(world)
        ending = {
            "seconds": asyncio.get_running_loop().time(),
            "secrets": secrets,
            "answers": await answers(world),
            "engine": _engine_facts(world.engine),
            "group": _group_facts(cloud.groups["workers"]),
        }
        return {name: dict(each.rows) for name, each in world.databases.items()}, ending


async def apply_files(world, release):
    apps = []
    for message in release.entries():
        if isinstance(message, api.Budget):
            await world.sla.SetBudget(api.SetBudgetRequest(budget=message))
        else:
            apps.append((await world.bounce.ApplyApp(api.ApplyAppRequest(spec=message))).app)
    return apps


async def _deploy_files(world, release):
    for app in await apply_files(world, release):
        await world.done(app)


async def _drain_hosts(world):
    """`legacy` and `stray` are apps of some other scheduler, which has registered neither."""
    for task_id, host in {"legacy.0": "x1", "legacy.1": "x3", "stray.0": "x2"}.items():
        world.engine.adopt(task_id, task_id.partition(".")[0], host)
    await asyncio.sleep(5)
    await world.drain("x1", fallback_policy={"percentage": 0})
    await world.drained("x1")
    await world.bounce.UndrainHosts(api.UndrainHostsRequest(hosts=["x1"]))
    await world.drain("x2", fallback_policy={"count": 1}, reason="held by its fallback policy")
    await world.drain("h4", reason="a new kernel", request_id="drain-h4")
    await world.drained("h4")
    next_year = {"seconds": world.now() // 10**9 + 365 * 86400}
    await world.bounce.ScheduleHosts(api.ScheduleHostsRequest(hosts=["h3"], start_time=next_year))


async def _hold_permits(world):
    scheduler = Scheduler(world)
    first, second, _ = await scheduler.run("theirs", 3, hosts=["x4"], count=2)
    assert (await scheduler.acquire(first))[0].allowed
    assert (await scheduler.kill(second))[0].state == api.Permit.STATE_WAITING


async def _issue_tokens(world):
    secrets = {}
    for name, role in {"viewer": "ROLE_READ_ONLY", "revoked": "ROLE_OPERATOR"}.items():
        request = api.IssueTokenRequest(name=name, role=role, request_id=f"issue-{name}")
        secrets[name] = (await world.access.IssueToken(request)).secret
    await world.access.RevokeToken(api.RevokeTokenRequest(name="revoked"))
    return secrets


async def _leave_history(world):
    """`veteran` has been restarted, scaled twice, and rolled back from a bad build."""
    await world.deploy("veteran", instances=2, **_IN_THE_POOL)
    restart = api.RestartAppRequest(name="veteran", request_id="restart-once")
    await world.done((await world.bounce.RestartApp(restart)).app)
    await world.bounce.ScaleApp(api.ScaleAppRequest(name="veteran", instances=3, request_id="to-3"))
    await world.done(await world.scale(2, "veteran"))
    await world.bounce.ApplyApp(api.ApplyAppRequest(spec=bad_build(), request_id="bad-build"))

    async def is_back():
        return (await world.app("veteran")).rollout.state == api.Rollout.STATE_ROLLED_BACK

    await world.until(is_back)
    await world.steady("veteran")


def bad_build():
    return app_spec("veteran", "bad", {"FAULT": "crash"}, instances=2, **_IN_THE_POOL)


async def _pause_a_rollout(world):
    await _roll_half_way(world, "paused", start=5)
    await world.steer("pause", "paused")


async def _begin_a_swap(world, cloud):
    cloud.add_group()
    in_the_cloud = [*ONE_EACH["constraints"], ["hostname", "LIKE", "ip-.*"]]
    await world.deploy("batch", **ONE_EACH | {"constraints": in_the_cloud}, drain={"delay": "5m"})
    await settled(world, ON_DEMAND)
    await set_spot(world, enabled=True)
    await swap_in(world, api.Swap.STATE_DRAINING)


async def _begin_a_rollout(world):
    await _roll_half_way(world, "rolling", start=20)


async def _roll_half_way(world, name, start):
    settings = {"instances": 4, "bounce": {"max_surge": 1}, **_IN_THE_POOL}
    await world.deploy(name, **settings)
    await world.apply(name, "2", env={"START": start}, **settings)
    await world.until(lambda: world.builds(name) == ["1", "1", "1", "2", "2"])
    await asyncio.sleep(start / 5)  # The newest task runs, and is not yet healthy.


# What is true


def plain(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


async def answers(world):
    """All that the API says of what is stored, by kind and then by name."""

    async def ask(stub, method, field, **fields):
        request = getattr(api, f"{method}Request")(**fields)
        return plain(await getattr(stub, method)(request)).get(field, [])

    def by(key, items, inside=None):
        return {item[key]: item for item in ([i[inside] for i in items] if inside else items)}

    apps = {app["spec"]["name"]: app for app in await ask(world.bounce, "ListApps", "apps")}
    found = {
        "apps": apps,
        "rollouts": {n: await ask(world.bounce, "ListRollouts", "rollouts", name=n) for n in apps},
        "versions": {n: await ask(world.bounce, "ListRollouts", "versions", name=n) for n in apps},
        "drains": by("host", await ask(world.bounce, "ListDrains", "drains")),
        "tasks": by("id", await ask(world.cluster, "ListTasks", "tasks")),
        "hosts": by("name", await ask(world.cluster, "ListHosts", "hosts"), "host"),
        "tokens": by("name", await ask(world.access, "ListTokens", "tokens")),
        "records": by("app", await ask(world.sla, "ListAppRecords", "records")),
        "permits": by("task_id", await ask(world.sla, "ListPermits", "permits")),
        "budgets": by("name", await ask(world.sla, "ListBudgets", "budgets"), "budget"),
        "claims": by("id", await ask(world.offers, "ListReservations", "reservations"), "claim"),
        "spot": await ask(world.capacity, "GetSpotSettings", "settings"),
        "swaps": {
            group["name"]: group.get("swaps", [])
            for group in await ask(world.capacity, "ListScalingGroups", "groups")
        },
        "events": {},
    }
    for service in world.databases:
        for event in (*await world.events(service), *await world.events(service, audit=True)):
            found["events"][f"{service} {event.time.ToNanoseconds()} {event.message}"] = event.type
    return found


def _engine_facts(engine):
    return {
        "hosts": [plain(host) for host in engine.hosts.values()],
        "reservations": {
            host: [plain(each) for each in held.values()]
            for host, held in engine.reservations.items()
        },
        "processes": [
            {"task": plain(each.task), "env": each.env, "is_serving": each.is_serving}
            for each in engine.live()
        ],
    }


def _group_facts(group):
    sizes = ("min_size", "desired", "max_size", "rebalances_zones")
    return {
        "settings": {name: getattr(group.spec, name) for name in sizes},
        "launching": dataclasses.asdict(group.spec.launching),
        "instances": [
            dataclasses.asdict(each) | {"life": each.life.name} for each in group.instances.values()
        ],
    }
