"""Agents as hosts.

A host's capacity is what we could use of its agent: what is free, and what we hold already. The
operator API tells it outright. Offers show only a part, so without that API it is the most that
has lately been seen. Where it must err it errs high, since too much room only makes a bounce wait
for an offer, while too little makes it stop tasks first.

An agent is silent while the master lists it but has no connection to it. Mesos tells frameworks
nothing of that for minutes, and goes on calling its tasks healthy.
"""

import asyncio
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.mesos.calls import Json
from changeover.cluster.drivers.mesos.resources import Stock, larger, less, smaller
from changeover.internal.v1.mesos_pb2 import MesosAgent, MesosConfig
from changeover.runtime.environment import Environment
from changeover.specs.addresses import is_host
from changeover.specs.predicates import copy_of
from changeover.specs.units import DAY, SECOND, format_time, nanos, timestamp

_DEFAULT_PORT = 5051
_KEEP_UNREACHABLE = DAY
_TIME_TO_REPEAT = 15 * SECOND
# How long it may be silent and not yet unreachable. Its tasks may well be serving: they outlive
# a restart of their agent, and every agent is silent for a while after an election.
_TIME_TO_RECONNECT = 10 * SECOND
_TIME_TO_FIND_A_NEW_LEADER = 30 * SECOND


@dataclass
class _Agent:
    record: MesosAgent
    reported: MesosAgent | None = None
    whole: api.Capacity | None = None  # If the operator API has told.
    is_withheld: bool = False  # Mesos will make no offer of it.
    is_leaving: bool = False  # Its maintenance is near.
    doubted_at: int = 0  # When Mesos last took back its word on that maintenance.
    silence: str = ""  # Why it is silent, if it is.
    unreachable_at: int = 0  # Should that silence last.
    peak: api.Capacity = field(default_factory=api.Capacity)  # Since estimates were last aged.


@dataclass
class Changes:
    hosts: list[api.Host] = field(default_factory=list)
    leaving_or_staying: list[str] = field(default_factory=list)  # By agent id.
    any_returned: bool = False
    fallen_silent: list[str] = field(default_factory=list)
    heard_again: list[str] = field(default_factory=list)


class Agents:
    """What is known of each agent."""

    def __init__(self, env: Environment, cluster: str, config: MesosConfig) -> None:
        self._env = env
        self._config = config
        self._kind = f"mesos_agent/{cluster}"
        self._by_name = {
            name: _Agent(record, peak=copy_of(record.host.capacity))
            for name, record in env.store.load(self._kind, MesosAgent).items()
        }
        self._by_id = {agent.record.id: agent for agent in self._by_name.values()}
        self._by_place = {(a.record.hostname, a.record.port): a for a in self._by_name.values()}
        self._touched = dict.fromkeys(self._by_name)
        self._come_or_gone: set[str] = set()  # Since a survey was asked for.
        self._reported_silent: set[str] = set()

    def names(self) -> set[str]:
        return set(self._by_name)

    def name_of(self, agent_id: str) -> str:
        return self._by_id[agent_id].record.host.name if agent_id in self._by_id else ""

    def id_of(self, name: str) -> str:
        return self._by_name[name].record.id if name in self._by_name else ""

    def any_is_due_for_maintenance(self) -> bool:
        hosts = (agent.record.host for agent in self._by_name.values())
        return any(host.HasField("unavailable_time") and not host.unreachable for host in hosts)

    def is_reachable(self, agent_id: str) -> bool:
        return agent_id in self._by_id and not self._by_id[agent_id].record.host.unreachable

    def silence_of(self, agent_id: str) -> str:
        return self._by_id[agent_id].silence if agent_id in self._by_id else ""

    def is_leaving(self, agent_id: str) -> bool:
        return agent_id in self._by_id and self._by_id[agent_id].is_leaving

    def take_changes(self) -> Changes:
        """Store the hosts that have changed, and say how they have."""
        changes = Changes()
        for name in self._touched:
            agent = self._by_name[name]
            host, before = agent.record.host, agent.reported
            leaves_at = nanos(host.unavailable_time) - nanos(self._config.vacate_before)
            is_leaving = host.HasField("unavailable_time") and leaves_at <= self._env.clock()
            if is_leaving != agent.is_leaving:
                agent.is_leaving = is_leaving
                changes.leaving_or_staying.append(agent.record.id)
            if agent.silence and name not in self._reported_silent:
                self._reported_silent.add(name)
                changes.fallen_silent.append(agent.record.id)
            elif not agent.silence and name in self._reported_silent:
                self._reported_silent.remove(name)
                changes.heard_again.append(agent.record.id)
            host.cordoned = (agent.is_withheld and not host.unreachable) or is_leaving
            if agent.record != before:
                agent.reported = copy_of(agent.record)
                self._env.store.put(self._kind, name, agent.reported)
                changes.hosts.append(host)
                if before and before.host.unreachable and not host.unreachable:
                    changes.any_returned = True
        self._touched = {}
        return changes

    # From events

    def offered(self, offer: Json, visible: api.Capacity) -> None:
        """`visible` is all that is on offer there, and all that our tasks hold."""
        agent_id, address = offer["agent_id"]["value"], offer.get("url", {}).get("address", {})
        agent = self._meet(agent_id, offer, address.get("port"), address.get("ip", ""))
        self._come_or_gone.add(agent.record.host.name)
        self._set_reachable(agent, True)
        agent.peak, agent.is_withheld = larger(agent.peak, visible), False
        self._set_capacity(agent, larger(agent.record.host.capacity, visible))
        self.schedule(agent_id, offer.get("unavailability"))

    def set_reachable(self, agent_id: str, reachable: bool) -> None:
        if agent := self._by_id.get(agent_id):
            self._come_or_gone.add(agent.record.host.name)
            self._set_reachable(agent, reachable)

    def schedule(self, agent_id: str, window: Json | None) -> None:
        if not (agent := self._by_id.get(agent_id)):
            return
        agent.doubted_at = 0
        host, start = self._touch(agent).host, window["start"]["nanoseconds"] if window else 0
        length = window.get("duration", {}).get("nanoseconds") if window else 0
        if length is not None and start + length < self._env.clock():
            host.ClearField("unavailable_time")
        elif not host.HasField("unavailable_time") or nanos(host.unavailable_time) != start:
            host.unavailable_time.CopyFrom(timestamp(start))
            message = f"Mesos has {host.name} due for maintenance at {format_time(start)}"
            self._env.events.record("host.maintenance_due", message, host=host.name)

    def doubt_schedule(self, agent_id: str) -> None:
        """An inverse offer goes when it times out too, and is then soon made again."""
        if agent := self._by_id.get(agent_id):
            agent.doubted_at = self._env.clock()

    # From the operator API

    def begin_survey(self) -> None:
        self._come_or_gone.clear()

    async def surveyed(
        self, answer: Json, master: Json, ours: Callable[[str], api.Capacity]
    ) -> None:
        """`ours` gives what our tasks use on an agent. Events since the survey began outrank it."""
        unlisted = set(self._by_name)
        # Those that a new leader still waits for.
        unlisted -= {self.name_of(i["id"]["value"]) for i in answer.get("recovered_agents", [])}
        for place, listed in _latest_by_place(answer.get("agents", [])).items():
            await asyncio.sleep(0)  # Thousands of agents take seconds.
            agent_id = listed["agent_info"]["id"]["value"]
            known = self._by_id.get(agent_id) or self._by_place.get(place)
            if known and known.record.host.name in self._come_or_gone:
                if known.record.id != agent_id or known.record.host.unreachable:
                    continue
            elif not known and not self._will_be_offered(listed, master):
                continue
            ip = listed.get("pid", "").partition("@")[2].rpartition(":")[0]
            agent = self._meet(agent_id, listed["agent_info"], place[1], ip)
            unlisted.discard(agent.record.host.name)
            self._measure(agent, listed, master, ours(agent_id))
        for name in sorted(unlisted - self._come_or_gone):
            self._set_reachable(self._by_name[name], False)
        self.note_silences(answer)

    def note_silences(self, answer: Json) -> None:
        """The quick part of a survey: which of the known agents the master is in touch with."""
        for listed in answer.get("agents", []):
            agent = self._by_id.get(listed["agent_info"]["id"]["value"])
            if agent is None or agent.record.host.name in self._come_or_gone:
                continue
            # An operator's DEACTIVATE_AGENT makes it inactive too, whether or not it lives.
            if listed["active"] or listed.get("deactivated"):
                self._set_reachable(agent, True)
            else:
                self._note_silence(
                    agent, "has lost its connection to the master", _TIME_TO_RECONNECT
                )
        for info in answer.get("recovered_agents", []):
            agent = self._by_id.get(info["id"]["value"])
            if agent and agent.record.host.name not in self._come_or_gone:
                self._note_silence(
                    agent, "has not joined the new master", _TIME_TO_FIND_A_NEW_LEADER
                )
        self._give_up_on_the_long_silent()

    def _give_up_on_the_long_silent(self) -> None:
        reachable = [agent for agent in self._by_name.values() if not agent.record.host.unreachable]
        silent = [agent for agent in reachable if agent.silence]
        # When most are silent, the fault is likelier the master's, and the endpoints must stay.
        if 2 * len(silent) > len(reachable):
            return
        for agent in silent:
            if agent.unreachable_at <= self._env.clock():
                name = agent.record.host.name
                self._mark(agent, reachable=False)
                self._env.events.record("host.silent", f"{name}: {agent.silence}", host=name)

    def forget_silences(self) -> None:
        """With no surveys, nothing would tell us that they are over."""
        for agent in self._by_name.values():
            if agent.silence:
                self._set_reachable(agent, True)

    def _note_silence(self, agent: _Agent, why: str, patience: int) -> None:
        if not agent.silence:
            agent.silence, agent.unreachable_at = f"its agent {why}", self._env.clock() + patience
            self._touch(agent)

    def _measure(self, agent: _Agent, listed: Json, master: Json, ours: api.Capacity) -> None:
        role = self._config.role
        agent.whole = Stock.of(listed.get("total_resources", []), role).capacity()
        allocated = Stock.of(listed.get("allocated_resources", []), role).free_capacity()
        agent.peak = less(agent.whole, less(allocated, ours))
        agent.record.host.capacity.CopyFrom(agent.peak)
        agent.is_withheld = listed.get("deactivated") or not self._will_be_offered(listed, master)

    def _will_be_offered(self, listed: Json, master: Json) -> bool:
        """Mesos keeps agents with GPUs, and those of other regions, for frameworks that ask."""
        has_gpus = any(each["name"] == "gpus" for each in listed.get("total_resources", []))
        region = _domain(listed["agent_info"]).get("region")
        is_near = region in (None, _domain(master).get("region"))
        return is_near and (self._config.gpu_agents or not has_gpus)

    # With time

    def review_schedules(self) -> None:
        for agent in self._by_name.values():
            if 0 < agent.doubted_at < self._env.clock() - _TIME_TO_REPEAT:
                self.schedule(agent.record.id, None)
            elif agent.record.host.HasField("unavailable_time"):
                self._touch(agent)

    def age_estimates(self, visible: Callable[[str], api.Capacity]) -> None:
        """Give up room that has not been seen since the last time: someone else has it."""
        for agent in self._by_name.values():
            now = visible(agent.record.id)
            agent.whole, agent.is_withheld = None, False
            self._set_capacity(agent, larger(agent.peak, now))
            agent.peak = now

    def remove_long_lost(self, with_tasks: Collection[str]) -> list[str]:
        removed = []
        for name, agent in list(self._by_name.items()):
            record = agent.record
            lost_for = self._env.clock() - nanos(record.unreachable_time)
            if record.host.unreachable and lost_for > _KEEP_UNREACHABLE and name not in with_tasks:
                del self._by_name[name], self._by_place[record.hostname, record.port]
                self._by_id.pop(record.id, None)
                self._touched.pop(name, None)
                self._reported_silent.discard(name)
                self._env.store.delete(self._kind, name)
                removed.append(name)
        return removed

    def _meet(self, agent_id: str, info: Json, port: int | None, ip: str) -> _Agent:
        place = info["hostname"], port or _DEFAULT_PORT
        agent = self._by_id.get(agent_id) or self._by_place.get(place) or self._add(*place)
        record = self._touch(agent)
        if record.id != agent_id:
            self._by_id.pop(record.id, None)
            self._by_id[agent_id], record.id = agent, agent_id
            agent.whole, agent.peak = None, api.Capacity()
            record.host.ClearField("capacity")
        record.host.address = next(filter(is_host, (ip, info["hostname"])), record.host.name)
        record.host.attributes.clear()
        record.host.attributes.update(_domain(info) | _attributes(info))
        return agent

    def _add(self, hostname: str, port: int) -> _Agent:
        name = re.sub(r"[^A-Za-z0-9._-]", "-", hostname).lstrip("._-")[:240] or "agent"
        while name in self._by_name:  # A second agent on one machine.
            name = f"{name}-{port}"
        agent = _Agent(MesosAgent(hostname=hostname, port=port, host=api.Host(name=name)))
        self._by_name[name] = self._by_place[hostname, port] = agent
        return agent

    def _touch(self, agent: _Agent) -> MesosAgent:
        self._touched[agent.record.host.name] = None
        return agent.record

    def _set_capacity(self, agent: _Agent, capacity: api.Capacity) -> None:
        # A task's resources can be offered again before its end is told, and so be seen twice.
        capacity = capacity if agent.whole is None else smaller(agent.whole, capacity)
        self._touch(agent).host.capacity.CopyFrom(capacity)

    def _set_reachable(self, agent: _Agent, reachable: bool) -> None:
        """On the master's word, which ends any silence."""
        if agent.silence:
            agent.silence = ""
            self._touch(agent)
        self._mark(agent, reachable)

    def _mark(self, agent: _Agent, reachable: bool) -> None:
        if agent.record.host.unreachable != reachable:
            return
        record = self._touch(agent)
        record.host.unreachable = not reachable
        record.unreachable_time.CopyFrom(timestamp(self._env.clock()))
        if reachable:
            record.ClearField("unreachable_time")


def _latest_by_place(agents: list[Json]) -> dict[tuple[str, int], Json]:
    """An agent that comes back under a new id is listed twice, until the old one times out."""

    def freshness(listed: Json) -> tuple[bool, int]:
        return listed["active"], listed.get("registered_time", {}).get("nanoseconds", 0)

    return {
        (listed["agent_info"]["hostname"], listed["agent_info"].get("port", _DEFAULT_PORT)): listed
        for listed in sorted(agents, key=freshness)
    }


def _domain(info: Json) -> dict[str, str]:
    domain = info.get("domain", {}).get("fault_domain", {})
    return {level: domain[level]["name"] for level in ("region", "zone") if level in domain}


def _attributes(info: Json) -> dict[str, str]:
    """As they were written on the agent's command line. Several values are joined by commas."""
    values: dict[str, list[str]] = {}
    for attribute in info.get("attributes", []):
        texts = values.setdefault(attribute["name"], [])
        if "text" in attribute:
            texts.append(attribute["text"]["value"])
        if "scalar" in attribute:  # Such as `zone:1`.
            texts.append(f"{attribute['scalar']['value']:.15g}")
        if spans := attribute.get("ranges", {}).get("range"):
            texts.append(f"[{','.join('{begin}-{end}'.format(**span) for span in spans)}]")
        texts += attribute.get("set", {}).get("item", [])
    return {name: ",".join(texts) for name, texts in values.items()}
