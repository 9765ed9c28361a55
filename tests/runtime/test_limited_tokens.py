"""Tokens that are limited to some apps, against every RPC of every service."""

import contextlib

import pytest

from changeover import api
from changeover.runtime.auth.roles import ROLES
from changeover.runtime.auth.scopes import Scope
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.wire import SERVICES, bearer
from changeover.specs.redaction import REDACTED
from tests.simulation.world import TOKEN, World, app_spec, failure

OURS, THEIRS = "shop-web", "bank"
VOLUME = {"volumes": [{"path": "data", "size": "1MiB"}]}


class Caller:
    """Makes any call, by its name, with one token."""

    def __init__(self, world, token):
        self._metadata = [bearer(token)]
        self.routes = [
            (dispatcher, path, method)
            for dispatcher in world.network.dispatchers.values()
            for path, method in dispatcher.methods.items()
        ]

    async def __call__(self, rpc, **fields):
        route = next(route for route in self.routes if route[2].name == rpc)
        return getattr(api, f"{rpc}Response").FromString(await self.send(route, fields))

    async def send(self, route, fields):
        dispatcher, path, method = route
        arguments = (path, method.request_type(**fields).SerializeToString(), self._metadata)
        if not method.streams:
            return await dispatcher.call(*arguments)
        async with contextlib.aclosing(dispatcher.stream(*arguments)) as messages:
            return await anext(messages)

    async def is_denied(self, rpc, **fields):
        try:
            await self(rpc, **fields)
        except ServiceError as error:
            return error.code == Code.PERMISSION_DENIED
        return False


async def limited(world, role="operator", apps=("shop-*",)):
    request = api.IssueTokenRequest(name=f"shop-{role}", role=ROLES[role], apps=apps)
    return Caller(world, (await world.access.IssueToken(request)).secret)


async def furnish(world, app):
    """Gives an app one of everything, and returns a request about it for each call that has one."""
    admin = Caller(world, TOKEN)
    uid = (await world.deploy(app, env={"PASSWORD": f"secret-of-{app}"}, **VOLUME)).uid
    [task] = await world.tasks(app)
    one_off = (await admin("StartOneOff", name=app, command=f"echo secret-of-{app}")).one_off
    await world.until(lambda: world.tasks(f"{app}.one-off"))
    budget = {"name": f"of-{app}", "apps": [app], "max_unavailable": 1}
    await admin("SetBudget", budget=budget)
    removals = [{"app": app, "removals": [{"task_id": task.id}]}]
    assert (await admin("AcquirePermits", holder="x", apps=removals)).verdicts[0].allowed
    spec = app_spec(app, "2", **VOLUME)
    group = {"app": app, "owner": "x", "spec": app_spec().task, "tasks": [{"id": f"{app}.new"}]}
    by_name = "ScaleApp RestartApp SteerRollout RollBackApp PromoteCanary ReportDeployFailure"
    return {
        "ReadLog": {"task_id": task.id},
        "PlanApp": {"spec": spec},
        "MarkTraffic": {"marks": [{"task_id": task.id, "drained": True}]},
        "RenumberTasks": {"slots": {task.id: 0}},
        "ReleasePermits": {"task_ids": [task.id]},
        "AcquirePermits": {"holder": "x", "apps": removals},
        "KillTasks": {"holder": "x", "apps": removals},
        "ReplaceTask": {"task_id": task.id},
        "SetAppRecord": {"record": {"app": app, "owner": "bounce", "size": 1}},
        "DeleteAppRecord": {"app": app, "owner": "bounce"},
        "SetFreeze": {"app": app, "frozen": True},
        "SetBudget": {"budget": budget},
        "DeleteBudget": {"name": budget["name"]},
        "BanOffer": {"offer_id": "any", "group": {"app": app, "version": "1"}},
        "PlaceTasks": {"groups": [group]},
        "LaunchOnOffer": {"offer_id": "any", "group": group},
        "ReserveSlots": {"group": group},
        "DestroyReservation": {"reservation_id": task.reservation_id},
        "ReleaseClaims": {"app": app, "app_uid": uid},
        "RestoreClaims": {"app": app, "app_uid": uid},
        "StartOneOff": {"name": app, "command": "true"},
        "CancelOneOff": {"id": one_off.id},
        "ApplyApp": {"spec": spec},
        **{rpc: {"name": app} for rpc in (*by_name.split(), "DeleteApp", "UndeleteApp")},
    }


async def test_every_write_is_refused_unless_it_is_about_the_tokens_own_apps():
    async with World() as world:
        theirs, ours = await furnish(world, THEIRS), await furnish(world, OURS)
        shop = await limited(world)

        writes = {method.name for _, _, method in shop.routes if method.writes}
        open_to_it = [rpc for rpc in writes - set(ours) if not await shop.is_denied(rpc)]
        assert open_to_it == ["RequestOffers"]
        assert [rpc for rpc in theirs if not await shop.is_denied(rpc, **theirs[rpc])] == []
        trail = [event for name in SERVICES for event in await world.events(name, audit=True)]
        recorded = {event.type for event in trail if event.token_name == "shop-operator"}
        assert recorded == {"audit.denied", "audit.RequestOffers"}

        assert [rpc for rpc in ours if await shop.is_denied(rpc, **ours[rpc])] == []


async def test_every_read_has_been_given_a_rule():
    async with World() as world:
        shop = await limited(world)
        reads = {method.name for _, _, method in shop.routes if not method.writes}
        closed = {rpc for rpc in reads if await shop.is_denied(rpc)}
        assert closed == {"ListTokens", "WatchTokens", "PlanApp"}  # The last, for naming no app.


async def test_no_read_shows_another_apps_secrets_and_an_operator_sees_its_own():
    async with World() as world:
        await furnish(world, THEIRS)
        await furnish(world, OURS)
        tasks, one_offs = await world.tasks(), await Caller(world, TOKEN)("ListOneOffs")
        values = {
            "name": (OURS, THEIRS),
            "app": (OURS, THEIRS),
            "task_id": [task.id for task in tasks],
            "id": [each.id for each in one_offs.one_offs],
        }

        async def calls_that_tell(caller):
            told = {OURS: set(), THEIRS: set()}
            for route in caller.routes:
                if (method := route[2]).writes:
                    continue
                fields = values.keys() & method.request_type.DESCRIPTOR.fields_by_name.keys()
                requests = [{field: value} for field in fields for value in values[field]]
                for request in ({}, *requests):
                    with contextlib.suppress(ServiceError):
                        reply = await caller.send(route, request)
                        for app, calls in told.items():
                            calls.update([method.name] * (f"secret-of-{app}".encode() in reply))
            return told

        # So that both apps are steady, and WaitForApp answers.
        await world.sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=values["task_id"]))
        to_the_admin = await calls_that_tell(Caller(world, TOKEN))
        assert {"GetTask", "WatchApps", "ListRollouts", "GetOneOff"} <= to_the_admin[THEIRS]
        to_the_shop = await calls_that_tell(await limited(world))
        assert to_the_shop == {OURS: to_the_admin[OURS], THEIRS: set()}
        for role in ("read-only", "scheduler"):
            assert await calls_that_tell(await limited(world, role)) == {OURS: set(), THEIRS: set()}


async def test_another_app_cannot_be_reached_through_ones_own():
    async with World() as world:
        theirs, ours = await furnish(world, THEIRS), await furnish(world, OURS)
        shop = await limited(world)
        their_task = theirs["ReadLog"]["task_id"]

        both = ours["KillTasks"]["apps"] + theirs["KillTasks"]["apps"]
        assert await shop.is_denied("KillTasks", holder="x", apps=both)
        mislabelled = [{"app": OURS, "removals": [{"task_id": their_task}]}]
        refusal = await failure(shop("KillTasks", holder="x", apps=mislabelled))
        assert f"belongs to {THEIRS}" in refusal.message
        group = ours["ReserveSlots"]["group"] | {"tasks": [{"id": their_task}]}
        assert await shop.is_denied("PlaceTasks", groups=[group])

        for name, apps in ((f"of-{THEIRS}", [OURS]), (f"of-{OURS}", [OURS, THEIRS])):
            assert await shop.is_denied("SetBudget", budget={"name": name, "apps": apps})
        refusal = await failure(shop("SetFreeze", frozen=True))
        assert refusal.message == (
            "the token 'shop-operator' is limited to shop-*, and this SetFreeze is about more "
            "than those"
        )
        assert await shop.is_denied("SetFreeze", frozen=False)

        def borrowing(name):
            pods = (
                {"volumes": [{"secret": {"secretName": name}}]},
                {"volumes": [{"projected": {"sources": [{"secret": {"name": name}}]}}]},
                {"containers": [{"envFrom": [{"secretRef": {"name": name}}]}]},
                {"containers": [{"env": [{"valueFrom": {"secretKeyRef": {"name": name}}}]}]},
            )
            yield from ({"task": {"pod_template": {"spec": pod}}} for pod in pods)
            yield {"task": {"secret_env": {"A": {"secret": name, "key": "a"}}}}
            yield {"drain": {"haproxy": {"backend": name}}}
            yield {"drain": {"registrations": [name]}}

        for name in (THEIRS, "shop-keys"):
            for fields in borrowing(name):
                is_denied = await shop.is_denied("ApplyApp", spec={"name": OURS, **fields})
                assert is_denied == (name == THEIRS), fields


async def test_the_limit_outlives_a_restart_and_never_widens_a_role():
    async with World() as world:
        await world.deploy(THEIRS, env={"PASSWORD": "secret"})
        request = api.IssueTokenRequest(name="a", role="ROLE_OPERATOR", apps=[OURS], request_id="1")
        secret = (await world.access.IssueToken(request)).secret
        await world.restart(*SERVICES)
        await world.steady(THEIRS)
        shop = Caller(world, secret)
        assert await shop.is_denied("ScaleApp", name=THEIRS, instances=0)
        assert (await shop("GetApp", name=THEIRS)).app.spec.task.env["PASSWORD"] == REDACTED
        await world.done((await shop("ApplyApp", spec=app_spec(OURS))).app)
        assert await (await limited(world, "read-only")).is_denied("RestartApp", name=OURS)

        del request.apps[:]
        assert (await failure(world.access.IssueToken(request))).reason == "REQUEST_ID_REUSED"
        for role, apps in (("admin", ["a"]), ("engine", ["a"]), ("operator", [""])):
            assert (await failure(limited(world, role, apps))).code == Code.INVALID_ARGUMENT
        assert "apps[0]" in (await failure(limited(world, apps=["a,b"]))).message


@pytest.mark.parametrize(
    ("pattern", "name", "is_covered"),
    [
        ("shop", "shop", True),
        ("shop", "shopping", False),
        ("shop", "Shop", False),
        ("shop.*", "shop.web", True),
        ("shop.*", "shop-web", False),
        ("*-staging", "web-staging", True),
        ("shop", "shop.one-off", True),
        ("shop.*", "shop.one-off", False),
        ("*", "", False),
    ],
)
def test_patterns(pattern, name, is_covered):
    assert Scope([pattern]).covers(name) == is_covered
