"""An API server in memory, for faults that a real one cannot be made to have on cue.

Whether Kubernetes really behaves like this is for tests/on_kubernetes to show.
"""

import asyncio
import contextlib
import copy
import json

import pytest

from changeover import api
from changeover.cluster.drivers.kubernetes import driver
from changeover.cluster.drivers.kubernetes.api_client import NO_ANSWER, ApiClient, ApiError
from tests.simulation.world import World

NAMESPACE = "changeover-apps"


def node(name, ready="True", **spec):
    allocatable = {"cpu": "4", "memory": "8Gi", "pods": "110", "ephemeral-storage": "100Gi"}
    status = {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": ready}]}
    return {"metadata": {"name": name}, "spec": spec, "status": status}


def foreign_pod(name, on, cpu="1", **metadata):
    containers = [{"name": "a", "resources": {"requests": {"cpu": cpu}}}]
    spec = {"nodeName": on, "containers": containers}
    return {"metadata": {"name": name, "namespace": "shop", **metadata}, "spec": spec}


def merge(target, patch):
    for key, value in patch.items():
        if key == "conditions":
            kept = {each["type"]: each for each in (*target.get(key, ()), *value)}
            target[key] = list(kept.values())
        elif isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class Pretend(ApiClient):
    def __init__(self):
        self.objects, self.calls = {}, []  # Objects are by kind, then name.
        self.is_up, self.page_size, self.oldest_version = True, 2, 0
        self.before = self.after = lambda method, path: None  # Either may raise.
        self.plays_kubelet = True
        self.logs = {}  # By pod and container.
        self.budgets = {}  # Why not to evict, by pod.
        self._events, self._changed = [], asyncio.Event()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    def all(self, kind):
        return self.objects.setdefault(kind, {})

    def called(self, method, part):
        return [path for each, path, _ in self.calls if each == method and part in path]

    def put(self, kind, found, event="MODIFIED"):
        metadata = found["metadata"]
        metadata["resourceVersion"] = str(len(self._events) + 1)
        metadata.setdefault("uid", f"uid-{len(self._events)}")
        self.all(kind)[metadata["name"]] = found
        self._events.append((kind, json.dumps({"type": event, "object": found}).encode()))
        self.wake_watches()

    def change(self, kind, name, **patch):
        if found := self.all(kind).get(name):
            merge(found, patch)
            self.put(kind, found)

    def remove(self, kind, name):
        if name in self.all(kind):
            self.put(kind, self.all(kind)[name], "DELETED")
            del self.all(kind)[name]

    def wake_watches(self):
        self._changed.set()
        self._changed.clear()

    def set_ready(self, name, containers_are_ready=True):
        if pod := self.all("pods").get(name):
            holds = {c["type"]: c["status"] for c in pod.get("status", {}).get("conditions", ())}
            is_ready = containers_are_ready and holds.get("changeover/serving") == "True"
            conditions = [
                {"type": "ContainersReady", "status": str(containers_are_ready)},
                {"type": "Ready", "status": str(is_ready)},
            ]
            self.change("pods", name, status={"phase": "Running", "conditions": conditions})

    def warn(self, pod, reason, message):
        about = {"kind": "Pod", "name": pod, "uid": self.all("pods")[pod]["metadata"]["uid"]}
        metadata = {"name": f"{pod}.{len(self._events)}", "namespace": NAMESPACE}
        event = {"involvedObject": about, "reason": reason, "message": message}
        self.put("events", {"metadata": metadata, "type": "Warning", **event})

    def publish(self, *pods):
        labels = {"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"}
        endpoints = [
            {"targetRef": {"name": name}, "conditions": {"serving": True}} for name in pods
        ]
        metadata = {"name": "web-1", "namespace": NAMESPACE, "labels": labels}
        self.put("endpointslices", {"metadata": metadata, "endpoints": endpoints})

    async def call(self, method, path, body=None, **query):
        await asyncio.sleep(0.001)
        self._arrive(method, path, query)
        result = copy.deepcopy(self._answer(method, *_parts(path), body=body, query=query))
        self.after(method, path)
        return result

    @contextlib.asynccontextmanager
    async def lines(self, path, **query):
        self._arrive("WATCH", path, query)
        kind, *rest = _parts(path)
        source = self._log(rest[0], query["container"]) if rest else self._follow(kind, query)
        async with contextlib.aclosing(source) as lines:
            yield lines

    async def _log(self, pod, container):
        if (pod, container) not in self.logs:
            raise ApiError(400, f"container {container} is waiting to start")
        yield b"2026-01-01T00:00:00Z " + self.logs[pod, container]

    def _arrive(self, method, path, query):
        if not self.is_up:
            raise ApiError(NO_ANSWER, "connection refused")
        self.calls.append((method, path, query))
        self.before(method, path)

    async def _follow(self, kind, query):
        position = int(query["resourceVersion"])
        if position < self.oldest_version:
            yield b'{"type": "ERROR", "object": {"code": 410, "message": "too old"}}'
        ends = asyncio.get_running_loop().time() + query["timeoutSeconds"]
        while self.is_up and asyncio.get_running_loop().time() < ends:
            for of_kind, line in self._events[position:]:
                position += 1
                if of_kind == kind:
                    yield line
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(ends + 0.001):
                    if position == len(self._events):
                        await self._changed.wait()

    def _answer(self, method, kind, name="", part="", *, body, query):
        found, later = self.all(kind), asyncio.get_running_loop().call_later
        if method == "GET" and not name:
            start = int(query.get("continue", 0))
            more = str(start + self.page_size) if start + self.page_size < len(found) else ""
            metadata = {"resourceVersion": str(len(self._events)), "continue": more}
            return {
                "items": [*found.values()][start : start + self.page_size],
                "metadata": metadata,
            }
        if method == "POST" and not name:
            name = body["metadata"]["name"]
            if name in found:
                raise ApiError(409, f"{name} already exists", "AlreadyExists")
            body["metadata"]["namespace"] = NAMESPACE
            self.put(kind, body)
        elif name not in found:
            raise ApiError(404, f"{name} not found")
        elif method == "PATCH":
            self.change(kind, name, **body)
        elif part == "eviction" and name in self.budgets:
            raise ApiError(429, self.budgets[name])
        elif part == "eviction" and body["deleteOptions"].get("dryRun"):
            return {}
        elif method == "DELETE" or part == "eviction":
            grace = {"deletionGracePeriodSeconds": (body or {}).get("gracePeriodSeconds")}
            self.change(kind, name, metadata={"deletionTimestamp": "now", **grace})
            later(0.5, self.remove, kind, name)
        if kind == "pods" and method in ("POST", "PATCH") and self.plays_kubelet:
            later(0.1, self.set_ready, name)
        return found[name]


def _parts(path):
    return path.partition("/v1/")[2].split("/")[2 if "/namespaces/" in path else 0 :]


class KubernetesWorld(World):
    def __init__(self, nodes=2, server=None, seed=0, twin=None, **settings):
        """`twin` names a second entry in the config for the same Kubernetes."""
        cluster = {"driver": "kubernetes", "kubernetes": {"default_image": "web", **settings}}
        clusters = [cluster, {**cluster, "name": twin}] if twin else [cluster]
        super().__init__(hosts=0, seed=seed, clusters=clusters)
        self.server = server or Pretend()
        for number in range(1, nodes + 1):
            self.server.put("nodes", node(f"n{number}"))

    def start(self, name):
        def remember(*arguments):
            self.driver = real(*arguments)
            return self.driver

        real = driver.KubernetesDriver
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver, "ApiClient", lambda _: self.server)
            patch.setattr(driver, "KubernetesDriver", remember)
            super().start(name)

    def pods(self):
        return sorted(self.server.all("pods"))

    async def task(self, task_id):
        return (await self.cluster.GetTask(api.GetTaskRequest(task_id=task_id))).task

    async def host(self, name):
        hosts = (await self.cluster.ListHosts(api.ListHostsRequest())).hosts
        return next((usage.host for usage in hosts if usage.host.name == name), None)
