"""Our drains, as other people's pods see them: a cordon, then evictions within their budgets."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from http import HTTPStatus

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.api_client import NO_ANSWER, ApiClient, ApiError
from changeover.cluster.drivers.kubernetes.credentials import own_pod
from changeover.cluster.drivers.kubernetes.informer import Key
from changeover.cluster.drivers.kubernetes.nodes import Node, Nodes, Tenant
from changeover.cluster.drivers.kubernetes.workers import Workers
from changeover.runtime.environment import Environment
from changeover.specs.units import SECOND

_NODES_AT_ONCE = 8
_ASK_AGAIN = 2 * SECOND
_NAMED_WORKLOADS = 20
_DRY_RUNS_AT_ONCE = 16
_PREVIEW_SECONDS = 4


@dataclass
class _Evacuation:
    """How the drain of one node is going."""

    evicts_protected: bool = False
    cordon_refusal: str = ""
    refusals: dict[Key, str] = field(default_factory=dict)
    # These are of pods' uids.
    at_cordon: set[str] | None = None  # Those that were there when the node was closed.
    settled: set[str] = field(default_factory=set)  # Evicted, or left alone, and recorded as such.


class Evacuator:
    """Cordons each draining node, and evicts the pods on it that are not tasks."""

    def __init__(
        self,
        env: Environment,
        server: ApiClient,
        nodes: Nodes,
        identity: str,
        on_progress: Callable[[str], None],
        is_guarded: Callable[[Key], bool],
    ) -> None:
        """`identity` marks our cordons, so that we never lift anyone else's."""
        self._is_guarded = is_guarded
        self.workers = Workers(env, _NODES_AT_ONCE, self._step)
        self._events = env.events
        self._server = server
        self._nodes = nodes
        self._identity = identity
        self._own_pod = own_pod()
        self._on_progress = on_progress
        self._is_told = False  # Until we are, nothing is closed or reopened.
        self._wanted: dict[str, _Evacuation] = {}

    def want(self, hosts: Collection[str], evict_protected_on: Collection[str]) -> None:
        self._is_told = True
        self._wanted = {name: self._wanted.get(name) or _Evacuation() for name in hosts}
        insistent = set(evict_protected_on)
        for name, evacuation in self._wanted.items():
            evacuation.evicts_protected = name in insistent
            self._on_progress(name)
        for name in self._nodes.by_name:
            self.review(name)

    def forget_wishes(self) -> None:
        self._is_told = False

    def review(self, name: str) -> None:
        node = self._nodes.by_name.get(name)
        if node and (self._is_wanted(name) or node.cordoned_by == self._identity):
            self.workers.queue.soon(name)

    def progress(self, name: str) -> api.Evacuation | None:
        if not self._is_wanted(name):
            return None
        if name in self._nodes.by_name and not self._nodes.by_name[name].is_cordoned:
            refusal = self._wanted[name].cordon_refusal
            return api.Evacuation(refusal=refusal) if refusal else None
        evacuation, left = self._wanted[name], self._tenants(name)
        left = {key: each for key, each in left.items() if not _has_returned(each, evacuation)}
        refusals = evacuation.refusals
        named = sorted(left, key=lambda key: key not in refusals)[:_NAMED_WORKLOADS]
        workloads = [
            api.Workload(name="/".join(key), refusal=refusals.get(key, "")) for key in named
        ]
        return api.Evacuation(remaining=len(left), workloads=workloads)

    async def preview(self, request: api.PreviewEvictionsRequest) -> api.PreviewEvictionsResponse:
        """The API server judges each eviction as it would a real one, budgets and all."""
        response, turns = api.PreviewEvictionsResponse(), asyncio.Semaphore(_DRY_RUNS_AT_ONCE)
        insistent, unanswered = set(request.evict_protected_on), dict[Key, str]()

        async def try_out(key: Key, tenant: Tenant, workload: api.Workload) -> None:
            async with turns:
                try:
                    await self._server.evict(*key, tenant.uid, dry_run=True)
                except ApiError as error:
                    if error.code == NO_ANSWER:
                        return
                    workload.refusal = _refusal_in(error)
            del unanswered[key]

        trials = []
        for host in request.hosts:
            evacuation = self._wanted.get(host) or _Evacuation()
            for key, tenant in self._tenants(host).items():
                if self._is_guarded(key) or tenant.is_leaving or _has_returned(tenant, evacuation):
                    continue
                workload = response.workloads.add(host=host, name="/".join(key), loss=tenant.loss)
                workload.refusal = self._objection(key, tenant, host in insistent)
                if not workload.refusal:
                    unanswered[key] = host
                    trials.append(try_out(key, tenant, workload))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*trials), _PREVIEW_SECONDS)
        response.unchecked_hosts.extend(dict.fromkeys(unanswered.values()))
        return response

    def _is_wanted(self, name: str) -> bool:
        return self._is_told and name in self._wanted

    def _tenants(self, name: str) -> dict[Key, Tenant]:
        return self._nodes.to_evict(name) if name in self._nodes.by_name else {}

    def _objection(self, key: Key, tenant: Tenant, evicts_protected: bool) -> str:
        if key == self._own_pod:  # It could be left waiting behind its own cordon.
            return "changeover runs in it; `kubectl delete pod` moves it"
        if tenant.protection and not evicts_protected:
            return f"it has {tenant.protection}; a drain or run with `--evict-protected` evicts it"
        return ""

    async def _step(self, name: str) -> None:
        node = self._nodes.by_name.get(name)
        if node is None or not self._is_told:
            return
        if name not in self._wanted:
            if node.cordoned_by == self._identity:
                await self._set_cordon(name, node, False)
        elif node.is_cordoned:
            await self._evict_from(name, self._wanted[name])
        else:
            await self._close(name, node, self._wanted[name])

    async def _close(self, name: str, node: Node, evacuation: _Evacuation) -> None:
        try:
            await self._set_cordon(name, node, True)
        except ApiError as error:
            if error.is_refusal:
                evacuation.cordon_refusal = str(error)
                self._on_progress(name)
            raise
        if evacuation.at_cordon is not None:
            message = f"{name} was uncordoned during its drain, and is cordoned again"
            way_out = f"`changeover undrain {name}` puts it back in service"
            self._events.record("host.cordoned_again", f"{message}; {way_out}", host=name)
        evacuation.cordon_refusal, evacuation.at_cordon = "", None

    async def _set_cordon(self, name: str, node: Node, closed: bool) -> None:
        # The version makes sure that nobody else has cordoned it since we looked.
        metadata = {
            "resourceVersion": node.version,
            "annotations": {names.CORDON_ANNOTATION: self._identity if closed else None},
        }
        patch = {"metadata": metadata, "spec": {"unschedulable": closed}}
        await self._server.call("PATCH", f"/api/v1/nodes/{name}", patch)

    async def _evict_from(self, name: str, evacuation: _Evacuation) -> None:
        refusals, tenants = {}, self._nodes.to_evict(name)
        if evacuation.at_cordon is None:
            evacuation.at_cordon = {tenant.uid for tenant in tenants.values()}
        for key, tenant in tenants.items():
            if not self._is_wanted(name):
                return
            # The guard moves its own, whether or not its webhook is heard.
            if self._is_guarded(key) or tenant.is_leaving or tenant.uid in evacuation.settled:
                continue
            if _has_returned(tenant, evacuation):
                evacuation.settled.add(tenant.uid)
                message = f"{'/'.join(key)} tolerates the cordon of {name}, and came after it"
                self._events.record("workload.left", f"{message}; it is not evicted", host=name)
                continue
            objection = self._objection(key, tenant, evacuation.evicts_protected)
            if refusal := objection or await self._evict(key, tenant):
                refusals[key] = refusal
            else:
                evacuation.settled.add(tenant.uid)
        evacuation.refusals = refusals
        self._on_progress(name)
        if refusals or any(map(self._is_guarded, tenants)):
            self.workers.queue.after(name, _ASK_AGAIN)

    async def _evict(self, key: Key, tenant: Tenant) -> str:
        try:
            await self._server.evict(*key, tenant.uid)
        except ApiError as error:
            return _refusal_in(error)
        message = f"{'/'.join(key)} was evicted from {tenant.node}"
        message += f"; {tenant.loss}" if tenant.loss else ""
        self._events.record("workload.evicted", message, host=tenant.node)
        return ""


def _has_returned(tenant: Tenant, evacuation: _Evacuation) -> bool:
    """Evicting such a pod would only bring another."""
    at_cordon = evacuation.at_cordon
    return tenant.tolerates_cordon and at_cordon is not None and tenant.uid not in at_cordon


def _refusal_in(error: ApiError) -> str:
    return "" if error.code == HTTPStatus.NOT_FOUND else str(error)
