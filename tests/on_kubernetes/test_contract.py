import pytest

from tests.cluster.contract import Cluster, DriverContract
from tests.end_to_end.deployment import Deployment
from tests.on_kubernetes.cluster import NAMESPACE
from tests.on_kubernetes.kubelets import IMAGE


@pytest.fixture(scope="module")
def deployment(kubernetes, by_kubeconfig, tmp_path_factory):
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(kubernetes.folder / "volume"), "type": "DirectoryOrCreate"},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
    kubernetes.apply({**volume, "spec": spec})
    config = {"clusters": [by_kubeconfig], "offers": {"reservation_grace": "0s"}}
    with Deployment(tmp_path_factory.mktemp("contract"), config=config) as deployment:
        yield deployment
    kubernetes.kubectl("-n", NAMESPACE, "delete", "pods", "--all")


@pytest.fixture
def cluster(deployment):
    with Cluster(
        deployment.client, "kubernetes", image=IMAGE, kill_grace={"seconds": 1}
    ) as cluster:
        yield cluster


class TestContract(DriverContract):
    def test_a_volume_is_a_claim_that_keeps_its_data(self, cluster, kubernetes):
        claims = f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims"
        # The last test's goes with its reservation. Until then, it would take the disk back.
        kubernetes.until(lambda: not kubernetes.get(claims)["items"])
        kubernetes.kubectl("patch", "pv", "disk", "-p", '{"spec": {"claimRef": null}}')
        spec = {
            "command": "cat data/diary; echo $CHANGEOVER_TASK_ID >> data/diary; exec sleep 600",
            "volumes": [{"path": "data", "size_bytes": 2**20}],
        }
        first, second = cluster.kill(cluster.run(**spec).id), cluster.run(**spec)
        log = kubernetes.until(lambda: kubernetes.kubectl("-n", NAMESPACE, "logs", second.id))
        assert log.split() == [first.id]
        assert len(kubernetes.get(claims)["items"]) == 1
