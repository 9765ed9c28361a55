"""What the stand-in's leading master knows and does, apart from HTTP."""

import asyncio
import itertools
import json
import time
import uuid
from collections import Counter
from typing import NamedTuple

from tests.mesos import ledger
from tests.mesos.agent import Agent, Task, new_uuid

_BY_AGENT_STATE = {
    "registered": ("TASK_GONE", "Task is unknown to the agent"),
    "unreachable": ("TASK_UNREACHABLE", "Task is unreachable"),
    "gone": ("TASK_GONE_BY_OPERATOR", "Task is gone"),
}
_NEEDS_PARTITION_AWARE = ("TASK_DROPPED", "TASK_UNKNOWN", *(s for s, _ in _BY_AGENT_STATE.values()))


class Framework:
    def __init__(self, framework_id, info):
        self.id, self.info = framework_id, info
        self.role = info["roles"][0]
        self.is_known = True  # A new leader must hear of it first.
        self.stream = self.stream_id = self.expiry = None
        self.is_suppressed = False
        self.filters = []  # Each an agent, what is refused (None for inverse offers), and until.

    def send(self, kind, **body):
        if self.stream:
            self.stream.put_nowait({"type": kind, kind.lower(): body})

    def update(self, task_id, agent_id, state, reason, message, **fields):
        """The master's own updates have no uuid, and are not repeated."""
        is_aware = {"type": "PARTITION_AWARE"} in self.info["capabilities"]
        status = {
            "task_id": {"value": task_id},
            "state": "TASK_LOST" if state in _NEEDS_PARTITION_AWARE and not is_aware else state,
            "message": message,
            "source": "SOURCE_MASTER",
            "reason": f"REASON_{reason}",
            **({"agent_id": {"value": agent_id}} if agent_id else {}),
        }
        self.send("UPDATE", status=status | fields)


class Offer(NamedTuple):
    framework: Framework
    agent: Agent
    resources: Counter | None  # None in an inverse offer.


class Mesos:
    def __init__(self, executor, clock=time.time_ns, master_id=None):
        self.executor, self.clock = executor, clock
        self.leader = None
        self.agents, self.frameworks, self.removed_frameworks = [], {}, set()
        self.launched = []  # Every task that ever was.
        self.forbidden_roles, self.forbidden_operations = set(), set()
        self.volume_destroyed = lambda persistence_id: None
        self.elect(None, master_id)

    def elect(self, leader, master_id=None):
        """A new leader has only the registry: it waits for agents and frameworks to return."""
        self.leader, self.id = leader, master_id or str(uuid.uuid4())
        self.offers, self._numbers = {}, {}
        for framework in self.frameworks.values():
            self.disconnect(framework, times_out=False)
            framework.is_known = False
        for agent in self.agents:
            agent.state = "recovered" if agent.state == "registered" else agent.state

    def _new_id(self, form):
        return f"{self.id}-{form.format(next(self._numbers.setdefault(form, itertools.count())))}"

    def tasks(self, framework=None, states=("registered",)):
        tasks = (task for agent in self.agents if agent.state in states for task in agent.tasks)
        return [task for task in tasks if framework in (None, task.framework)]

    # Offers

    async def keep_allocating(self, interval):
        while True:
            await asyncio.sleep(interval)
            self.allocate()

    def allocate(self):
        for framework in (f for f in self.frameworks.values() if f.stream):
            framework.filters = [each for each in framework.filters if each[2] > self.clock()]
            agents = [agent for agent in self.agents if agent.state == "registered"]
            if offers := list(filter(None, (self._offer(framework, a) for a in agents))):
                framework.send("OFFERS", offers=offers)
            if offers := list(filter(None, (self._inverse_offer(framework, a) for a in agents))):
                framework.send("INVERSE_OFFERS", inverse_offers=offers)

    def _offer(self, framework, agent):
        if framework.is_suppressed or agent.is_deactivated or not agent.is_connected:
            return None
        offered = (o.resources for o in self.offers.values() if o.agent is agent and o.resources)
        free = ledger.usable_by(agent.total - sum(offered, agent.used), framework.role)
        refused = any(a is agent and what and free <= what for a, what, _ in framework.filters)
        if refused or not any(kind.name in ("cpus", "mem") for kind in free):
            return None
        return self._describe(Offer(framework, agent, free)) | {
            "hostname": agent.hostname,
            "resources": ledger.render(free, framework.role),
            "attributes": agent.attributes,
            "allocation_info": {"role": framework.role},
        }

    def _inverse_offer(self, framework, agent):
        inverse = Offer(framework, agent, None)
        if not agent.unavailability or inverse in self.offers.values():
            return None
        holders = [t.framework for t in agent.tasks if not t.has_ended]
        holders += [offer.framework for offer in self.offers.values() if offer.agent is agent]
        refused = any(a is agent and what is None for a, what, _ in framework.filters)
        return self._describe(inverse) if framework in holders and not refused else None

    def _describe(self, offer):
        self.offers[offer_id := self._new_id("O{}")] = offer
        window = offer.agent.unavailability
        return {
            "id": {"value": offer_id},
            "framework_id": {"value": offer.framework.id},
            "agent_id": {"value": offer.agent.id},
            "url": offer.agent.url,
            **({"unavailability": window} if window else {}),
        }

    def rescind(self, offer_id):
        offer = self.offers.pop(offer_id)
        if offer.resources:
            offer.framework.send("RESCIND", offer_id={"value": offer_id})
        else:
            offer.framework.send("RESCIND_INVERSE_OFFER", inverse_offer_id={"value": offer_id})

    def _rescind_all_on(self, agent):
        for offer_id in [name for name, offer in self.offers.items() if offer.agent is agent]:
            self.rescind(offer_id)

    def _refuse(self, offer, call):
        seconds = call.get("filters", {}).get("refuse_seconds", 5)
        offer.framework.filters.append((offer.agent, offer.resources, self.clock() + seconds * 1e9))

    # Agents

    def add_agent(self, hostname, total, port=5051, attributes=()):
        self.agents.append(Agent(self._new_id("S{}"), hostname, total, port, attributes))
        return self.agents[-1]

    def disconnect_agent(self, agent):
        """Frameworks hear nothing of it, and the master answers for its tasks as before."""
        agent.is_connected = False
        self._rescind_all_on(agent)

    def lose_agent(self, agent, state="unreachable"):
        update = {
            "unreachable": ("TASK_UNREACHABLE", "AGENT_REMOVED", "health check timed out"),
            "gone": (
                "TASK_GONE_BY_OPERATOR",
                "AGENT_REMOVED_BY_OPERATOR",
                "Agent has been marked gone",
            ),
            "down": (
                "TASK_LOST",
                "AGENT_REMOVED",
                f"Agent {agent.hostname} removed: Operator initiated 'Machine DOWN'",
            ),
        }[state]
        for task in list(agent.tasks):
            task.framework.update(task.id, agent.id, *update)
            if state != "unreachable":
                task.discard()
        self._rescind_all_on(agent)
        if agent.state == "registered":
            for framework in self.frameworks.values():
                framework.send("FAILURE", agent_id={"value": agent.id})
        agent.state = state

    def return_agent(self, agent):
        agent.is_connected = True
        was_unreachable, agent.state = agent.state == "unreachable", "registered"
        for task in agent.tasks:
            if was_unreachable:
                why = {
                    "reason": "AGENT_REREGISTERED",
                    "message": "Unreachable agent re-reregistered",
                }
                task.framework.update(task.id, agent.id, **why, **task.summary())
            task.forward()

    def schedule(self, windows):
        for agent in self.agents:
            machine = {"hostname": agent.hostname, "ip": "127.0.0.1"}
            ours = [w["unavailability"] for w in windows if machine in w["machine_ids"]]
            agent.unavailability = ours[0] if ours else None
            self._rescind_all_on(agent)
            for framework in self.frameworks.values():
                framework.filters = [each for each in framework.filters if each[0] is not agent]

    # Frameworks

    def objection(self, info):
        """Why a subscription gets an ERROR, or nothing."""
        known = self.frameworks.get(info.get("id", {}).get("value"))
        if {"type": "MULTI_ROLE"} not in info["capabilities"]:
            return (
                "'FrameworkInfo.roles' must not be set when the framework is not MULTI_ROLE capable"
            )
        if " " in (role := info["roles"][0]):
            return (
                f"'FrameworkInfo.roles' contains invalid role: Role component '{role}' is invalid "
                "because it contains backspace or whitespace"
            )
        if role in self.forbidden_roles:
            return f"Not authorized to register framework  with roles {{ {role} }}"
        if info.get("id", {}).get("value") in self.removed_frameworks:
            return "Framework has been removed"
        if known and known.info.get("principal") != info.get("principal"):
            return "Changing framework's principal is not allowed."
        return None

    def subscribe(self, call, stream):
        info = call["framework_info"]
        framework_id = info["id"]["value"] if "id" in info else self._new_id("{:04}")
        framework = self.frameworks.setdefault(framework_id, Framework(framework_id, info))
        framework.send("ERROR", message="Framework failed over")
        self.disconnect(framework, times_out=False)
        framework.stream, framework.stream_id = stream, str(uuid.uuid4())
        framework.is_known, framework.filters = True, []
        framework.is_suppressed = framework.role in call.get("suppressed_roles", [])
        framework.send(
            "SUBSCRIBED", framework_id={"value": framework_id}, heartbeat_interval_seconds=15.0
        )
        for task in self.tasks(framework):
            task.forward()
        return framework

    def disconnect(self, framework, times_out=True):
        if framework.stream:
            framework.stream.put_nowait(None)
        if framework.expiry:
            framework.expiry.cancel()
        framework.stream = None
        self.offers = {k: o for k, o in self.offers.items() if o.framework is not framework}
        if times_out:
            timeout = framework.info.get("failover_timeout", 0)
            framework.expiry = asyncio.get_running_loop().call_later(
                timeout, self.on_teardown, framework, {}
            )

    # Calls

    def on_teardown(self, framework, _):
        self.disconnect(framework, times_out=False)
        for task in self.tasks(framework, ("registered", "recovered", "unreachable")):
            task.discard()
        self.removed_frameworks.add(self.frameworks.pop(framework.id).id)

    def on_suppress(self, framework, _):
        framework.is_suppressed = True

    def on_revive(self, framework, _):
        framework.is_suppressed, framework.filters = False, []

    def on_decline(self, _, call):
        for offer_id in call.get("offer_ids", call.get("inverse_offer_ids", [])):
            if offer := self.offers.pop(offer_id["value"], None):
                self._refuse(offer, call)

    on_accept_inverse_offers = on_decline_inverse_offers = on_decline

    def on_acknowledge(self, framework, call):
        if task := self._task(framework, call):
            task.acknowledge(call["uuid"])

    def on_acknowledge_operation_status(self, *_):
        pass

    def on_kill(self, framework, call):
        if not (task := self._task(framework, call)):
            self.on_reconcile(framework, {"tasks": [call]})
        elif call.get("agent_id", {}).get("value") in (None, task.agent.id):
            task.executor.kill()

    def on_reconcile(self, framework, call):
        states = {agent.id: agent.state for agent in self.agents}
        everything = [{"task_id": {"value": task.id}} for task in self.tasks(framework)]
        for asked in call.get("tasks") or everything:
            agent_id = asked.get("agent_id", {}).get("value")
            if task := self._task(framework, asked):
                agent_id, answer, words = task.agent.id, task.summary(), "Latest task state"
            elif "recovered" in ([states.get(agent_id)] if agent_id else states.values()):
                continue
            else:
                unknown = "TASK_UNKNOWN", "Task is unknown"
                state, words = _BY_AGENT_STATE.get(states.get(agent_id), unknown)
                answer = {"state": state}
            why = {"reason": "RECONCILIATION", "message": f"Reconciliation: {words}"}
            framework.update(asked["task_id"]["value"], agent_id, **why, **answer)

    def _task(self, framework, named):
        return next((t for t in self.tasks(framework) if t.id == named["task_id"]["value"]), None)

    def on_accept(self, framework, call):
        offers = [self.offers.pop(each["value"], None) for each in call["offer_ids"]]
        if None in offers or len({offer.agent for offer in offers}) > 1:
            for operation in call["operations"]:
                _tell_outcome(framework, operation, "Operation attempted with invalid offers")
                for info in operation.get("launch", {}).get("task_infos", []):
                    why = "INVALID_OFFERS", "Task launched with invalid offers"
                    framework.update(*_names(info), "TASK_DROPPED", *why)
            return
        agent, left = offers[0].agent, sum((offer.resources for offer in offers), Counter())
        for operation in call["operations"]:
            if operation["type"] == "LAUNCH":
                for info in operation["launch"]["task_infos"]:
                    self._launch(framework, agent, info, left)
            else:
                failure = self._convert(framework, agent, operation, left)
                _tell_outcome(framework, operation, failure, agent)
        self._refuse(Offer(framework, agent, +left), call)

    def _launch(self, framework, agent, info, left):
        task_id, needed = info["task_id"]["value"], ledger.parse(info["resources"])
        objections = {
            f"'{task_id}' contains invalid characters": "/" in task_id,
            f"Task has duplicate ID: {task_id}": self._task(framework, info),
            "Task uses invalid agent": info["agent_id"]["value"] != agent.id,
            "Task uses no resources": not needed,
            "Total resources": not needed <= left,
        }
        if message := next((words for words, holds in objections.items() if holds), None):
            framework.update(*_names(info), "TASK_ERROR", "TASK_INVALID", message)
        else:
            left.subtract(needed)
            self.launched.append(Task(self, framework, agent, info))

    def _convert(self, framework, agent, operation, left):
        """Returns why not, or nothing."""
        kind = operation["type"]
        [resources] = operation[kind.lower()].values()
        marked = ledger.parse(resources)
        is_reservation = kind.endswith("RESERVE")
        plain = ledger.without(
            marked, **({"reservations": "[]"} if is_reservation else {"disk": "{}"})
        )
        before, after = (plain, marked) if kind in ("RESERVE", "CREATE") else (marked, plain)
        principals = {json.loads(each.reservations)[-1].get("principal") for each in marked}
        if kind in self.forbidden_operations:
            return f"Not authorized to {kind.lower()} resources"
        stacks = [json.loads(each.reservations) for each in marked]
        if is_reservation and any(stack[-1]["type"] != "DYNAMIC" for stack in stacks):
            return "is not dynamically reserved"
        if any(len({layer["role"] for layer in stack}) < len(stack) for stack in stacks):
            return "Invalid refined reservation"
        if kind == "RESERVE" and principals != {framework.info.get("principal")}:
            return "A reserve operation was attempted by"
        if not before <= left or (is_reservation and ledger.volumes(marked)):
            return "does not contain"
        for holder in (left, agent.total):
            holder -= before
            holder += after
        for persistence_id in ledger.volumes(marked) if kind == "DESTROY" else ():
            self.volume_destroyed(persistence_id)
        return None


def _names(info):
    return info["task_id"]["value"], info["agent_id"]["value"]


def _tell_outcome(framework, operation, failure, agent=None):
    if "id" in operation:
        status = {"state": "OPERATION_ERROR", "message": failure}
        if not failure:
            names = {"uuid": {"value": new_uuid()}, "agent_id": {"value": agent.id}}
            status = {"state": "OPERATION_FINISHED", **names}
        framework.send(
            "UPDATE_OPERATION_STATUS", status={"operation_id": operation["id"], **status}
        )
