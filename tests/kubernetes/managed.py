"""The pretend API server, with what a managed cluster adds: admission, a scheduler and disks.

Whether Kubernetes really behaves like this is for tests/on_kubernetes/test_room.py to show.
"""

import asyncio

from changeover.cluster.drivers.kubernetes.api_client import ApiError
from changeover.specs.pods import amounts_in, requests_of
from tests.kubernetes.pretend import NAMESPACE, KubernetesWorld, Pretend, node

ZONE = "topology.kubernetes.io/zone"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
QUOTA_LAG = 0.3  # From the end of a pod until its quota shows it.


def in_zone(zone):
    requirement = {"key": ZONE, "operator": "In", "values": [zone]}
    return {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}


def host_ports(pod):
    ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
    return {port["hostPort"] for port in ports if "hostPort" in port}


def cpus(pod, key="requests"):
    if key == "requests":
        return requests_of(pod["spec"])["cpus"]
    limits = (each.get("resources", {}).get(key, {}) for each in pod["spec"]["containers"])
    return sum(amounts_in(each).get("cpus", 0) for each in limits)


class Managed(Pretend):
    def __init__(self):
        super().__init__()
        self.mutate = lambda pod: None
        self.refuses = lambda node: ""  # A kubelet's other reason to turn a pod away.
        self.forbidden = set()  # Kinds that changeover has no right to.
        self.turned_away, self.over_quota = [], 0
        self._charged = {}  # By name: the pods that quota still counts.

    def add_node(self, name, zone="a"):
        found = node(name)
        found["metadata"]["labels"] = {ZONE: zone}
        self.put("nodes", found)
        self._schedule()

    def delete_node(self, name):
        self.remove("nodes", name)
        for pod in self.running(name):  # The garbage collector takes its time.
            asyncio.get_running_loop().call_later(40, self.remove, "pods", pod["metadata"]["name"])

    def set_quota(self, hard):
        metadata = {"name": "compute", "namespace": NAMESPACE}
        self.put("resourcequotas", {"metadata": metadata, "spec": {"hard": hard}})

    def add_claim(self, name, zone=None):
        """With no zone, it waits for its first consumer."""
        claim = {"metadata": {"name": name, "namespace": NAMESPACE}, "spec": {}}
        self.put("persistentvolumeclaims", claim)
        if zone:
            self._provision(claim, zone)

    def running(self, on):
        pods = (pod for pod in self.all("pods").values() if pod["spec"].get("nodeName") == on)
        return [pod for pod in pods if pod.get("status", {}).get("phase") != "Failed"]

    def placeholders(self):
        pods = self.all("pods").values()
        return [p for p in pods if "changeover/placeholder" in p["metadata"].get("labels", ())]

    def remove(self, kind, name):
        super().remove(kind, name)
        asyncio.get_running_loop().call_later(QUOTA_LAG, self._charged.pop, name, None)
        self._schedule()

    def set_ready(self, name, containers_are_ready=True):
        pod = self.all("pods").get(name)
        if pod and pod in self.running(pod["spec"].get("nodeName", "")) and self._can_mount(pod):
            super().set_ready(name, containers_are_ready)

    def _arrive(self, method, path, query):
        super()._arrive(method, path, query)
        if self.forbidden.intersection(path.split("/")):
            raise ApiError(403, "forbidden")

    def _answer(self, method, kind, name="", part="", *, body, query):
        is_new_pod = (method, kind, name) == ("POST", "pods", "")
        if (method, kind) == ("PATCH", "persistentvolumeclaims"):
            versions = (
                each["metadata"]["resourceVersion"] for each in (body, self.all(kind)[name])
            )
            if len(set(versions)) > 1:
                raise ApiError(409, "the object has been modified", "Conflict")
        if is_new_pod:
            self.mutate(body)
            self._charge(body)
            on = body["spec"].get("nodeName")
            if reason := on and (self.refuses(on) or self._misfit(body, on)):
                self.turned_away.append(on)
                body["status"] = {
                    "phase": "Failed",
                    "reason": reason,
                    "message": "Pod was rejected",
                }
        found = super()._answer(method, kind, name, part, body=body, query=query)
        if is_new_pod:
            self._schedule()
        elif method == "DELETE" and (body or {}).get("gracePeriodSeconds") == 0:
            self.remove(kind, name)
        elif kind == "persistentvolumeclaims" and method in ("POST", "PATCH"):
            selected = self.all("nodes")[found["metadata"]["annotations"][SELECTED_NODE]]
            zone = selected["metadata"]["labels"][ZONE]
            asyncio.get_running_loop().call_later(0.05, self._provision, found, zone)
        return found

    def _charge(self, pod):
        for name, quota in self.all("resourcequotas").items():
            for resource, hard in quota["spec"]["hard"].items():
                key = resource.partition(".")[0]
                asked, used = cpus(pod, key), sum(cpus(p, key) for p in self._charged.values())
                if used + asked > amounts_in({"cpu": hard})["cpus"]:
                    self.over_quota += 1
                    raise ApiError(
                        403,
                        f"forbidden: exceeded quota: {name}, requested: {resource}={asked}m, "
                        f"used: {resource}={used}m, limited: {resource}={hard}",
                    )
        self._charged[pod["metadata"]["name"]] = pod

    def _misfit(self, pod, on):
        if sum(map(cpus, [pod, *self.running(on)])) > 4000:
            return "OutOfcpu"
        return "NodePorts" if any(host_ports(pod) & host_ports(p) for p in self.running(on)) else ""

    def _schedule(self):
        """It knows of cpus and host ports, and nothing else."""
        for pod in self.running(None):
            if on := next((n for n in self.all("nodes") if not self._misfit(pod, n)), None):
                self.change("pods", pod["metadata"]["name"], spec={"nodeName": on})

    def _provision(self, claim, zone):
        name = claim["metadata"]["name"]
        spec = {"csi": {"driver": "disks"}, "nodeAffinity": {"required": in_zone(zone)}}
        self.put("persistentvolumes", {"metadata": {"name": name}, "spec": spec})
        self.change("persistentvolumeclaims", name, spec={"volumeName": name})

    def _can_mount(self, pod):
        zone = self.all("nodes")[pod["spec"]["nodeName"]]["metadata"]["labels"][ZONE]
        for volume in pod["spec"].get("volumes", ()):
            if claim := volume.get("persistentVolumeClaim"):
                disk = self.all("persistentvolumes").get(claim["claimName"])
                if disk is None or disk["spec"]["nodeAffinity"]["required"] != in_zone(zone):
                    return False
        return True


def managed(zones="aa", forbidden=(), **settings):
    """A world with a node of 4 cpus for each letter, in the zone of that name."""
    server = Managed()
    server.forbidden = set(forbidden)
    for number, zone in enumerate(zones, 1):
        server.add_node(f"n{number}", zone)
    return KubernetesWorld(nodes=0, server=server, **settings)
