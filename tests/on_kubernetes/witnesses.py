"""What happened to an app, by the API server's word and by real requests."""

import contextlib
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.on_kubernetes.cluster import NAMESPACE, holds

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


def pods_of(app, pods, label="changeover/app"):
    return [pod for pod in pods if pod["metadata"].get("labels", {}).get(label) == app]


def is_serving(pod):
    return holds(pod, "Ready") and "deletionTimestamp" not in pod["metadata"]


class History:
    """Every change to the app's pods and EndpointSlices. Both are numbered by etcd's revisions."""

    def __init__(self, kubernetes, app, namespace=NAMESPACE, label="changeover/app"):
        self.app, self._kubernetes, self._label = app, kubernetes, label
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._slices = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        self.endpoints = []  # How many were ready, after each change.
        self.deletions = []  # Each pod as its deletion began, with all the others as they were.
        self.serving, self.live = [], []  # How many, after each change.
        self.pods, self.published = {}, {}  # Each pod as last seen; and addresses, by pod.
        self.deleted_at, self.unpublished_at = {}, {}

    def __enter__(self):
        self._watches = contextlib.ExitStack()
        self._now = self._watches.enter_context(
            self._kubernetes.watching(self._pods, self._see_pods)
        )
        self._watches.enter_context(self._kubernetes.watching(self._slices, self._see_slices))
        return self

    def __exit__(self, kind, *_):
        with self._watches:
            if kind is None:
                self._kubernetes.until(self._has_caught_up)

    def _has_caught_up(self):
        listed = {pod["metadata"]["name"] for pod in self._kubernetes.get(self._pods)["items"]}
        return listed == set(self._now) and set(self.published) <= listed

    def _see_pods(self, objects):
        pods = pods_of(self.app, objects.values(), self._label)
        self.serving.append(sum(map(is_serving, pods)))
        self.live.append(sum(pod["status"]["phase"] in ("Pending", "Running") for pod in pods))
        for pod in pods:
            metadata = pod["metadata"]
            before, self.pods[metadata["name"]] = self.pods.get(metadata["name"]), pod
            if "deletionTimestamp" in metadata and before and is_serving(before):
                self.deletions.append((pod, [other for other in pods if other is not pod]))
            if "deletionTimestamp" in metadata:
                self.deleted_at.setdefault(metadata["name"], int(metadata["resourceVersion"]))

    def _see_slices(self, objects):
        slices = [each for name, each in objects.items() if name.startswith(f"{self.app}-")]
        published = {
            endpoint["targetRef"]["name"]: f"{endpoint['addresses'][0]}:{each['ports'][0]['port']}"
            for each in slices
            if each["ports"]
            for endpoint in each["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        }
        for name in self.published.keys() - published.keys():
            self.unpublished_at[name] = max(int(s["metadata"]["resourceVersion"]) for s in slices)
        self.published = published
        self.endpoints.append(len(published))


@contextlib.contextmanager
def traffic(history):
    """Requests to whatever is published, as kube-proxy would send them. Yields the answers."""
    answers, is_over = Counter(), threading.Event()

    def send():
        while not is_over.wait(0.02):
            if not history.published:
                answers["failed: nothing is published"] += 1
            for name in list(history.published):
                if address := history.published.get(name):
                    answers[_fetch(address)] += 1

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield answers
        finally:
            is_over.set()
        sending.result()


def _fetch(address):
    try:
        with urllib.request.urlopen(f"http://{address}/", timeout=30) as response:
            return response.read().decode().strip()
    except OSError as error:
        return f"failed: {address}: {error}"
