"""Workloads and budgets as people write them, for pretend and real clusters alike."""

NAMESPACE = "shop"


def workload(kind, name, replicas, sla=None, pod=None, namespace=NAMESPACE, **spec):
    metadata = {"name": name, "namespace": namespace}
    if sla is not None:
        metadata["annotations"] = {"changeover/sla": sla}
    template = {"metadata": {"labels": {"app": name, "version": "1"}}, "spec": pod or {}}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, **spec}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": metadata,
        "spec": {**spec, "template": template},
    }


def deployment(name="web", replicas=1, **rest):
    return workload("Deployment", name, replicas, **rest)


def stateful_set(name="db", replicas=3, **rest):
    return workload("StatefulSet", name, replicas, **rest)


def budget(name="web", apps=None, namespace=NAMESPACE, **limit):
    among = {"key": "app", "operator": "In", "values": apps or [name]}
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"selector": {"matchExpressions": [among]}, **limit},
    }


def claim(name, mode):
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"accessModes": [mode]},
    }


def controller_of(found):
    owners = found["metadata"].get("ownerReferences", ())
    return next((owner for owner in owners if owner.get("controller")), {})


def is_ready(pod):
    conditions = pod.get("status", {}).get("conditions", ())
    is_up = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return is_up and "deletionTimestamp" not in pod["metadata"]
