"""Tokens, roles, the audit trail and secrets, with every service on virtual time."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import structlog

from changeover import api
from changeover.runtime import events
from changeover.runtime.auth.roles import ROLES
from changeover.runtime.errors import Code, ServiceError
from changeover.runtime.serving import dispatch
from changeover.runtime.wire import ACTOR_KEY, CALLER_KEY, SERVICES, bearer
from changeover.specs.redaction import REDACTED
from changeover.v1.bounce_service_pb2_grpc import BounceServiceStub
from changeover.v1.cluster_service_pb2_grpc import ClusterServiceStub
from changeover.v1.event_service_pb2_grpc import EventServiceStub
from changeover.v1.sla_service_pb2_grpc import SlaServiceStub
from tests.simulation.world import TOKEN, World, app_spec, failure

SECRET = "hunter2"


async def issue(world, name, role):
    request = api.IssueTokenRequest(name=name, role=ROLES[role])
    return (await world.access.IssueToken(request)).secret


def stubs(world, token, *metadata):
    def channel(service):
        return world.channel(service, bearer(token), *metadata)

    return SimpleNamespace(
        cluster=ClusterServiceStub(channel("cluster")),
        sla=SlaServiceStub(channel("sla")),
        bounce=BounceServiceStub(channel("bounce")),
        events={name: EventServiceStub(channel(name)) for name in SERVICES},
    )


async def open_to(world, token, writes=True):
    """The calls that get as far as reading the request."""
    found = set()
    for dispatcher in world.network.dispatchers.values():
        for path, method in dispatcher.methods.items():
            arguments = (path, b"\xff", [bearer(token)])
            call = (
                anext(dispatcher.stream(*arguments))
                if method.streams
                else dispatcher.call(*arguments)
            )
            code = (await failure(call)).code
            assert code in (Code.INVALID_ARGUMENT, Code.PERMISSION_DENIED)
            if code == Code.INVALID_ARGUMENT and method.writes == writes:
                found.add(method.name)
    return found


async def test_each_role_may_make_its_own_writes_and_only_the_gate_may_order_a_kill():
    async with World() as world:
        tokens = {role: await issue(world, f"a-{role}", role) for role in ROLES}
        tokens |= {name: world.token_of(name) for name in SERVICES}
        may = {name: await open_to(world, token) for name, token in tokens.items()}
        assert await open_to(world, TOKEN) == may["admin"]

        assert [name for name in may if "OrderTasks" in may[name]] == ["sla"]
        assert [name for name in may if "AcceptOffers" in may[name]] == ["offers"]
        assert [name for name in may if "IssueToken" in may[name]] == ["admin"]
        assert may["read-only"] == may["cluster"] == set()
        assert may["sla"] == {"OrderTasks", "SurveyHosts"}
        assert may["engine"] == {"AttachEngine", "ReportEngine"}
        assert {"PlaceTasks", "SetAppRecord", "KillTasks"} <= may["scheduler"] < may["operator"]
        assert (
            not {"ApplyApp", "SetFreeze", "DeleteBudget", "DestroyReservation"} & may["scheduler"]
        )
        assert not may["engine"] & may["operator"]

        methods = [m for d in world.network.dispatchers.values() for m in d.methods.values()]
        assert set().union(*may.values()) == {method.name for method in methods if method.writes}
        reads = {method.name for method in methods if not method.writes}
        hidden = reads - await open_to(world, tokens["read-only"], writes=False)
        assert hidden == {"ListTokens", "WatchTokens"}


async def test_no_one_can_pass_for_a_service_or_lock_one_out():
    async with World() as world:
        await world.deploy()
        order = {"task_id": (await world.tasks())[0].id, "action": "ACTION_KILL", "sequence": 2**62}
        posing = stubs(world, TOKEN, (CALLER_KEY, f"sla/{10**17}"), (ACTOR_KEY, "sla"))
        refusal = await failure(posing.cluster.OrderTasks(api.OrderTasksRequest(orders=[order])))
        assert "OrderTasks is for the sla service alone" in refusal.message
        assert (
            "services" in (await failure(posing.cluster.ListHosts(api.ListHostsRequest()))).message
        )
        assert "is reserved" in (await failure(issue(world, "sla", "admin"))).message

        reader = stubs(world, await issue(world, "r", "engine"), (CALLER_KEY, "theirs/9"))
        await reader.sla.GetFreeze(api.GetFreezeRequest())
        await stubs(world, TOKEN, (CALLER_KEY, "theirs/1")).sla.SetFreeze(api.SetFreezeRequest())
        assert not world.engine.kills("web")
        await world.deploy(build="2")


async def test_a_token_holds_everywhere_at_once_and_its_revocation_ends_its_watches():
    async with World() as world:
        secret = await issue(world, "board", "read-only")
        board = stubs(world, secret)
        watches = [stub.WatchEvents(api.WatchEventsRequest()) for stub in board.events.values()]
        for watch in watches:
            await anext(watch)
        assert secret.encode() not in b"".join(world.databases["cluster"].rows.values())
        await world.restart("cluster", "sla")
        watches[0], watches[2] = (
            board.events[s].WatchEvents(api.WatchEventsRequest()) for s in ("cluster", "sla")
        )
        for watch in watches:
            await anext(watch)

        await world.access.RevokeToken(api.RevokeTokenRequest(name="board"))
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True, reason="too late to hear"))

        async def read_out(watch):
            async for update in watch:
                assert not [event for event in update.events if "too late" in event.message]

        for watch, stub in zip(watches, board.events.values(), strict=True):
            assert (
                await failure(asyncio.wait_for(read_out(watch), 5))
            ).code == Code.UNAUTHENTICATED
            assert "revoked" in (await failure(stub.ListEvents(api.ListEventsRequest()))).message


async def test_a_service_that_may_have_missed_a_revocation_stops_trusting_named_tokens():
    async with World() as world:
        ci = stubs(world, await issue(world, "ci", "operator"))
        await ci.sla.GetFreeze(api.GetFreezeRequest())
        await world.kill("cluster")
        await asyncio.sleep(30)
        await ci.sla.GetFreeze(api.GetFreezeRequest())
        await asyncio.sleep(40)
        assert (await failure(ci.sla.GetFreeze(api.GetFreezeRequest()))).reason == "NO_TOKEN_LIST"
        await world.sla.GetFreeze(api.GetFreezeRequest())
        world.start("cluster")
        await ci.sla.GetFreeze(api.GetFreezeRequest())


async def test_a_repeated_issue_voids_the_lost_secret_and_another_cannot_take_the_name():
    async with World() as world:
        request = api.IssueTokenRequest(name="ci", role="ROLE_OPERATOR", request_id="1")
        lost, found = [(await world.access.IssueToken(request)).secret for _ in range(2)]
        await stubs(world, found).sla.GetFreeze(api.GetFreezeRequest())
        await failure(stubs(world, lost).sla.GetFreeze(api.GetFreezeRequest()))
        assert (await failure(issue(world, "ci", "admin"))).code == Code.ALREADY_EXISTS


async def test_the_audit_trail_has_each_change_under_its_tokens_name():
    async with World() as world:
        ci = stubs(world, await issue(world, "ci", "operator"), (ACTOR_KEY, "admin"))
        board = stubs(world, await issue(world, "board", "read-only"))
        await ci.bounce.ApplyApp(api.ApplyAppRequest(spec=app_spec(), validate_only=True))
        await ci.bounce.ApplyApp(api.ApplyAppRequest(spec=app_spec()))
        await ci.bounce.ScaleApp(api.ScaleAppRequest(name="web", instances=3))
        await failure(ci.bounce.ScaleApp(api.ScaleAppRequest(name="wed", instances=0)))
        await failure(board.bounce.DeleteApp(api.DeleteAppRequest(name="web")))
        await world.drain("h1")
        await world.drained("h1")
        await world.restart("bounce")

        trail = await world.events("bounce", audit=True)
        assert [(e.type, e.token_name, e.actor, e.app or e.host) for e in trail] == [
            ("audit.ApplyApp", "ci", "ci (admin)", "web"),
            ("audit.ScaleApp", "ci", "ci (admin)", "web"),
            ("audit.ScaleApp", "ci", "ci (admin)", "wed"),
            ("audit.failed", "ci", "ci (admin)", ""),
            ("audit.denied", "board", "board", ""),
            ("audit.DrainHosts", "admin", "tester", "h1"),
        ]
        assert trail[1].message == "name=web instances=3"
        assert (await world.events("bounce", "rollout.started"))[0].token_name == "ci"
        assert not await world.events("sla", audit=True)
        assert len(await world.events("cluster", "audit.IssueToken", audit=True)) == 2


async def test_a_flood_of_one_call_pushes_no_other_out_of_the_history(monkeypatch):
    monkeypatch.setattr(events, "KEPT_EVENTS", 20)
    async with World() as world:
        await world.sla.SetFreeze(api.SetFreezeRequest(frozen=True))
        for number in range(60):
            await world.sla.ReleasePermits(api.ReleasePermitsRequest(task_ids=[f"t{number}"]))
            if number == 30:
                await world.restart("sla")
        trail = await world.events("sla", audit=True)
        assert (trail[0].type, trail[-1].message) == ("audit.SetFreeze", "task_ids=t59")
        assert await world.events("sla", "sla.frozen")
        assert len(world.databases["sla"].read("event")) == 20


async def test_secrets_reach_the_task_and_operators_and_nothing_else():
    with structlog.testing.capture_logs() as logs:
        async with World() as world:
            await world.deploy(env={"PASSWORD": f"{SECRET}-old"})
            await world.deploy(env={"PASSWORD": SECRET})
            [task], spec = await world.tasks(), (await world.app()).spec
            assert spec.task.env["PASSWORD"] == world.engine.live()[0].env["PASSWORD"] == SECRET

            shown = []
            for role in ("read-only", "scheduler", "engine"):
                theirs = stubs(world, await issue(world, role, role))
                async with contextlib.aclosing(
                    theirs.bounce.WatchApps(api.WatchAppsRequest())
                ) as w:
                    shown.append(await anext(w))
                shown += [
                    await theirs.bounce.ListApps(api.ListAppsRequest()),
                    await theirs.bounce.ListRollouts(api.ListRolloutsRequest(name="web")),
                    await theirs.cluster.GetTask(api.GetTaskRequest(task_id=task.id)),
                ]
            assert all(REDACTED in str(reply) and "PASSWORD" in str(reply) for reply in shown)
            assert (await world.app()).spec == spec

            plan = await world.bounce.PlanApp(
                api.PlanAppRequest(spec=app_spec(env={"PASSWORD": f"{SECRET}-new"}))
            )
            assert [difference.field for difference in plan.differences] == ["env.PASSWORD"]
            spec.task.env["PASSWORD"] += "\0"
            refusal = await failure(world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec)))
            copied = await failure(
                world.bounce.ApplyApp(api.ApplyAppRequest(spec=shown[1].apps[0].spec))
            )
            assert "env[PASSWORD]: is a placeholder" in copied.message
            told = [await world.events(s, audit=a) for s in SERVICES for a in (False, True)]
    assert logs
    assert SECRET not in str([shown, plan, refusal.message, told, logs])


async def test_a_token_with_all_its_watches_open_can_still_call(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_OPEN_WATCHES", 1)
    async with World() as world:
        cluster = stubs(world, await issue(world, "watcher", "read-only")).cluster
        watch = cluster.WatchEndpoints(api.WatchEndpointsRequest(app="a"))
        await anext(watch)
        with pytest.raises(ServiceError, match="has 1 watches open"):
            await anext(cluster.WatchEndpoints(api.WatchEndpointsRequest(app="b")))
        assert (await cluster.ListHosts(api.ListHostsRequest())).hosts
        await watch.aclose()


async def test_a_token_has_only_so_many_calls_open_and_the_others_are_not_held_up(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_OPEN_CALLS", 3)
    async with World() as world:
        greedy = stubs(world, await issue(world, "greedy", "read-only")).cluster
        watches = [greedy.WatchEndpoints(api.WatchEndpointsRequest(app=app)) for app in "abc"]
        for watch in watches:
            await anext(watch)
        with pytest.raises(ServiceError, match="has 3 calls and watches open") as caught:
            await greedy.ListHosts(api.ListHostsRequest())
        assert caught.value.code == Code.RESOURCE_EXHAUSTED
        await world.deploy()
        await watches[0].aclose()
        await greedy.ListHosts(api.ListHostsRequest())
