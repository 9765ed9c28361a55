"""The pretend API server, with what guarding needs: admission, evictions, budgets and owners.

Whether Kubernetes really behaves like this is for tests/on_kubernetes to show.
"""

import asyncio
import contextlib
import math
from dataclasses import dataclass

from changeover.cluster.drivers.kubernetes import webhook
from changeover.cluster.drivers.kubernetes.api_client import ApiError
from tests.guard.manifests import NAMESPACE, controller_of, is_ready
from tests.kubernetes.pretend import Pretend

CHANGEOVER = "system:serviceaccount:changeover:changeover"
STOP_SECONDS = 0.5


@dataclass
class Removal:
    pod: dict
    user: str
    is_eviction: bool


class Server(Pretend):
    """All its objects are in one namespace."""

    def __init__(self):
        super().__init__()
        self.page_size = 500
        self.judge = None  # The webhook, while it listens.
        self.lag = lambda kind: 0  # How late a watch delivers each change.
        self.on_put, self.on_removal = [], []
        self.has_crd = True
        self._uids = 0
        self.label(True)
        for name in ("replicaset-controller", "statefulset-controller"):
            self.put("serviceaccounts", {"metadata": {"name": name}})

    def label(self, is_guarded):
        self.is_labelled = is_guarded
        labels = {"changeover/guard": "enabled"} if is_guarded else {}
        self.put("namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})

    def put(self, kind, found, event="MODIFIED"):
        self._uids += 1
        found["metadata"].setdefault("uid", f"{self._uids:08x}-0000")
        super().put(kind, found, event)
        for listener in self.on_put:
            listener(kind, found)

    def events(self, reason=None):
        return [e for e in self.all("events").values() if reason in (None, e["reason"])]

    def pods_of(self, app):
        pods = self.all("pods").values()
        return [pod for pod in pods if pod["metadata"].get("labels", {}).get("app") == app]

    # Removing pods

    def evict_as(self, user, name, options=None):
        self._admit(user, name, subResource="eviction", object={"deleteOptions": options})
        pod = self._pod(name, options)
        if is_ready(pod):
            self._consult_budgets(pod)
        self._stop(Removal(pod, user, is_eviction=True))

    def delete_as(self, user, name, options=None):
        pod = self._pod(name, options)
        if user.endswith("set-controller"):
            self._admit(user, name, operation="DELETE", oldObject=pod)
        self._stop(Removal(pod, user, is_eviction=False))

    def _pod(self, name, options):
        if name not in self.all("pods"):
            raise ApiError(404, f"{name} not found")
        pod = self.all("pods")[name]
        if options and options["preconditions"]["uid"] != pod["metadata"]["uid"]:
            raise ApiError(409, "the precondition failed", "Conflict")
        return pod

    def _admit(self, user, name, **request):
        if self.judge and self.is_labelled:
            request |= {"uid": "u", "namespace": NAMESPACE, "name": name}
            review = {"request": {**request, "userInfo": {"username": user}}}
            response = webhook.answer(review, self.judge)["response"]
            if not response["allowed"]:
                raise ApiError(429, response["status"]["message"])

    def _consult_budgets(self, pod):
        workloads = {**self.all("deployments"), **self.all("statefulsets")}
        for name, budget in self.all("poddisruptionbudgets").items():
            spec = budget["spec"]
            apps = spec["selector"]["matchExpressions"][0]["values"]
            if pod["metadata"]["labels"]["app"] not in apps:
                continue
            expected = sum(workloads[app]["spec"]["replicas"] for app in apps if app in workloads)
            limit = spec.get("minAvailable", spec.get("maxUnavailable"))
            if isinstance(limit, str):
                limit = math.ceil(int(limit[:-1]) * expected / 100)
            needed = limit if "minAvailable" in spec else expected - limit
            if sum(is_ready(each) for app in apps for each in self.pods_of(app)) <= needed:
                raise ApiError(429, f"The disruption budget {name} needs {needed} healthy pods")

    def _stop(self, removal):
        metadata = removal.pod["metadata"]
        if "deletionTimestamp" not in metadata:
            for listener in self.on_removal:
                listener(removal)
            self.change("pods", metadata["name"], metadata={"deletionTimestamp": "now"})
            asyncio.get_running_loop().call_later(
                STOP_SECONDS, self.remove, "pods", metadata["name"]
            )

    # changeover's calls

    def _answer(self, method, kind, name="", part="", *, body, query):
        if kind == "holds" and not self.has_crd:
            raise ApiError(404, "the server could not find the requested resource")
        if method == "GET" or kind == "nodes":
            return super()._answer(method, kind, name, part, body=body, query=query)
        if method == "POST" and kind in ("holds", "events"):
            if body["metadata"]["name"] in self.all(kind):
                raise ApiError(409, "it already exists", "AlreadyExists")
            body["metadata"]["namespace"] = NAMESPACE
            self.put(kind, body)
            return body
        if (method, kind) == ("DELETE", "holds"):
            self.remove(kind, name)
        elif (method, kind, part) == ("POST", "pods", "eviction"):
            self.evict_as(CHANGEOVER, name, body["deleteOptions"])
        elif (method, kind) == ("DELETE", "pods"):
            self.delete_as(CHANGEOVER, name, body)
        else:
            assert (method, kind, list(body)) == ("PATCH", "pods", ["metadata"]), "not allowed"
            self._patch(self._pod(name, None), dict(body["metadata"]))
        return {}

    def _patch(self, pod, patch):
        owners = {each["uid"]: each for each in pod["metadata"].get("ownerReferences", ())}
        for owner in patch.get("ownerReferences", ()):
            owners[owner["uid"]] = owners.get(owner["uid"], {}) | owner
        merged = [owner for owner in owners.values() if "$patch" not in owner]
        is_valid = sum(o["controller"] for o in merged) <= 1 and all("kind" in o for o in merged)
        if not is_valid or patch["uid"] != pod["metadata"]["uid"]:
            raise ApiError(422, "the pod is invalid")
        self.change("pods", pod["metadata"]["name"], metadata=patch | {"ownerReferences": merged})

    async def _follow(self, kind, query):
        async with contextlib.aclosing(super()._follow(kind, query)) as lines:
            async for line in lines:
                if lag := self.lag(kind):
                    await asyncio.sleep(lag)
                yield line

    def held_pods(self):
        return [p for p in self.all("pods").values() if controller_of(p).get("kind") == "Hold"]
