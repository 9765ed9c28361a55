import json
import re

import pytest

from changeover import api
from changeover.appfiles.fitting import fit
from changeover.appfiles.loading import load
from changeover.appfiles.native import document_of
from changeover.cluster.drivers.kubernetes.manifests import pod_for
from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig
from changeover.specs.variables import variables_of
from changeover.yamlfiles.documents import FileError
from tests.simulation.world import World


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(definition):
        (tmp_path / "app.json").write_text(json.dumps(definition, indent=1))
        return load(["app.json"]).entries

    return read


@pytest.fixture
def entry(read):
    return lambda **fields: read({"id": "/a/web", "cmd": "serve", **fields})[0]


@pytest.fixture
def app(entry):
    return lambda **fields: document_of(entry(**fields).message)


def launched(entry):
    task = api.Task(id="t", version="0a1b2c3d", ports=[31004], reservation_id="r")
    return api.Assignment(task=task, spec=entry.message.task)


def test_the_defaults_are_marathons(app):
    found = app(healthChecks=[{}])
    assert (found["name"], found.get("instances"), found["env"]) == (
        "a.web",
        None,
        {"MARATHON_APP_ID": "/a/web"},
    )
    assert found["resources"] == {"cpus": 1, "memory": "128MiB", "ports": 1}
    assert found["health_check"] == {
        "http": "/",
        "interval": "1m",
        "timeout": "20s",
        "grace_period": "5m",
        "max_failures": 3,
    }
    assert (found["sla"], found["bounce"]["max_surge"]) == ({"percentage": 100}, "100%")


@pytest.mark.parametrize(
    ("fields", "ports"),
    [
        ({"ports": []}, {"ports": 0}),
        ({"ports": [0, 10001]}, {"ports": 2}),
        ({"ports": [0, 8080], "requirePorts": True}, {"ports": 0, "fixed_ports": [0, 8080]}),
        (
            {"portDefinitions": [{"port": 0}, {"name": "admin"}]},
            {"ports": 2, "port_names": ["", "admin"]},
        ),
        ({"container": {"docker": {"image": "i", "network": "BRIDGE"}}}, {"ports": 0}),
        (
            {
                "networks": [{"mode": "container/bridge"}],
                "container": {
                    "docker": {"image": "i"},
                    "portMappings": [{"containerPort": 80, "hostPort": 81}],
                },
            },
            {"ports": 0, "fixed_ports": [81]},
        ),
    ],
)
def test_ports(app, fields, ports):
    assert app(**fields)["resources"] == {"cpus": 1, "memory": "128MiB", **ports}


@pytest.mark.parametrize(
    ("keep", "over", "percentage", "surge"),
    [(0.57, 0.25, 57, 2), (0.5, 0, 50, 0), (1, 0, 100, 1), (0, 1, 0, "100%")],
)
def test_the_upgrade_strategy(app, keep, over, percentage, surge):
    found = app(
        instances=10, upgradeStrategy={"minimumHealthCapacity": keep, "maximumOverCapacity": over}
    )
    assert (found["sla"]["percentage"], found["bounce"]["max_surge"]) == (percentage, surge)


def test_what_runs_is_carried_over_whole(app):
    found = app(
        cmd=None,
        args=["--fast"],
        mem=0.5,
        gpus=1,
        constraints=[["hostname", "UNIQUE", ""], ["rack", "GROUP_BY", "3"]],
        fetch=[{"uri": "https://example.com/a.tgz", "extract": False}],
        healthChecks=[
            {"protocol": "COMMAND", "command": {"value": "true"}, "maxConsecutiveFailures": 0}
        ],
        container={
            "docker": {
                "image": "i",
                "privileged": True,
                "parameters": [{"key": "pid", "value": "host"}],
            },
            "volumes": [
                {"containerPath": "/etc/x", "hostPath": "/srv/x", "mode": "RO"},
                {"containerPath": "data", "persistent": {"size": 10}},
            ],
        },
    )
    assert (found["args"], found["fetch"]) == (["--fast"], [{"uri": "https://example.com/a.tgz"}])
    assert found["resources"] == {"cpus": 1, "memory": "512KiB", "ports": 1, "scalars": {"gpus": 1}}
    assert found["constraints"] == [["hostname", "UNIQUE"], ["rack", "GROUP_BY", "3"]]
    assert (found["health_check"]["command"], found["health_check"]["max_failures"]) == ("true", 0)
    assert found["container"] == {
        "network": "host",
        "mounts": [{"host_path": "/srv/x", "container_path": "/etc/x", "read_only": True}],
        "privileged": True,
        "parameters": ["pid=host"],
    }
    assert (found["volumes"], found["bounce"]["max_surge"]) == (
        [{"path": "data", "size": "10MiB"}],
        0,
    )


def test_a_groups_apps_come_in_the_order_of_their_dependencies(read):
    def app(name, *needs):
        return {"id": name, "cmd": "serve", "dependencies": needs}

    front = {
        "id": "front",
        "dependencies": ["../back"],
        "apps": [app("web", "cache"), app("cache")],
    }
    entries = read({"id": "/shop", "groups": [front, {"id": "/shop/back", "apps": [app("db")]}]})
    assert [(entry.message.name, entry.message.dependencies) for entry in entries] == [
        ("shop.back.db", []),
        ("shop.front.cache", ["shop.back"]),
        ("shop.front.web", ["shop.back", "shop.front.cache"]),
    ]


def test_what_marathon_returns_is_read_and_no_setting_vanishes_silently(read):
    definition = {
        "id": "web",
        "cmd": "serve",
        "instancs": 2,
        "labels": {"a": "b"},
        "ports": [10000],
    }
    [entry] = read(
        {"app": {**definition, "tasksRunning": 1, "version": "x", "storeUrls": [], "user": None}}
    )
    assert [re.sub(": (there|put).*", "", warning) for warning in entry.warnings] == [
        "app.json:9: ports: 10000 is ignored",
        "app.json:6: labels: is ignored",
        "app.json:5: instancs: is unknown, and ignored; did you mean 'instances'?",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"user": "nobody"}, ":4: user: tasks cannot be run as another user"),
        ({"env": {"A": {"secret": "s"}}}, ":5: env.A: there is no secret store"),
        ({"networks": [{"mode": "none"}]}, ":4: networks: the mode 'none' is not supported"),
        (
            {"container": {"volumes": [{"external": {"name": "v"}}]}},
            "external volumes are not supported",
        ),
        ({"mem": [1]}, ":4: mem: expected a single value"),
        ({"instances": "many"}, ":4: instances: expected a number"),
        ({"cpus": -1}, ":4: cpus: must be between"),
        ({"mem": -1}, ":4: mem: "),
        ({"id": "/a b"}, ":2: id: "),
        ({"cmd": None}, ":1: cmd: is required"),
        ({"ports": [70000], "requirePorts": True}, ":4: ports: must be between 0 and 65535"),
        ({"portDefinitions": [{"name": "a b"}]}, ":4: portDefinitions: 'a b' must"),
        ({"healthChecks": [{"intervalSeconds": 0}]}, ":6: healthChecks[0].intervalSeconds: must"),
        ({"healthChecks": [{}, {"portIndex": 4}]}, ":7: healthChecks[1].portIndex: is 4"),
        ({"constraints": [["a", "NEAR"]]}, "constraints[0].operator: 'NEAR' is not one of"),
        ({"taskKillGracePeriodSeconds": "soon"}, ":4: taskKillGracePeriodSeconds: "),
        ({"container": {"volumes": [{"persistent": {"size": 1}}]}}, "volumes[0].containerPath: "),
        ({"upgradeStrategy": {"minimumHealthCapacity": 2}}, ":4: upgradeStrategy: both capacities"),
    ],
)
def test_what_cannot_be_dropped_is_refused_with_its_line(app, fields, message):
    with pytest.raises(FileError, match=re.escape(message)):
        app(**fields)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"user": "root"}, ":4: user: is ignored"),
        ({"uris": ["http://a/1"], "fetch": [{"uri": "http://a/2"}]}, ":4: uris: is ignored"),
        ({"ports": [0, 0], "portDefinitions": [{"port": 0}]}, ":4: ports: is ignored"),
        ({"healthChecks": [{"command": {"value": "true"}}]}, "healthChecks[0].command: is ignored"),
    ],
)
def test_what_is_dropped_is_named(entry, fields, warning):
    [said] = entry(**fields).warnings
    assert warning in said


def test_with_no_size_the_surge_is_a_share_of_whatever_it_is(app):
    assert app(upgradeStrategy={"maximumOverCapacity": 0.2})["bounce"]["max_surge"] == "20%"


@pytest.mark.parametrize(
    ("constraint", "layout"),
    [
        (["@hostname", "UNIQUE"], {"h1": 1, "h2": 1, "h3": 1}),
        (["@hostname", "UNLIKE", "h[12]"], {"h3": 3}),
        (["@zone", "LIKE", "z2"], {"h2": 3}),
        (["@region", "UNLIKE", "r[23]"], {"h1": 3}),
    ],
)
async def test_marathons_own_fields_constrain_placement(entry, constraint, layout):
    spec = entry(instances=3, constraints=[constraint]).message
    async with World({f"h{n}": {"zone": f"z{n}", "region": f"r{n}"} for n in (1, 2, 3)}) as world:
        await world.done((await world.bounce.ApplyApp(api.ApplyAppRequest(spec=spec))).app)
        assert world.engine.layout("a.web") == layout


def test_a_task_gets_marathons_variables_and_its_own_come_last(entry):
    docker = {"image": "web:1", "network": "BRIDGE", "portMappings": [{"containerPort": 8080}]}
    found = entry(env={"PORT": "8080"}, mem=512, container={"docker": docker})
    assert not found.warnings
    expected = {
        "PORT": "8080",
        "PORT0": "31004",
        "PORT_8080": "31004",
        "MARATHON_APP_ID": "/a/web",
        "MARATHON_APP_VERSION": "0a1b2c3d",
        "MARATHON_APP_DOCKER_IMAGE": "web:1",
        "MARATHON_APP_RESOURCE_CPUS": "1.0",
        "MARATHON_APP_RESOURCE_MEM": "512.0",
        "MARATHON_APP_RESOURCE_DISK": "0.0",
        "MARATHON_APP_RESOURCE_GPUS": "0",
    }
    assert variables_of(launched(found), "/sandbox").items() >= expected.items()


@pytest.mark.parametrize(
    "asking", [{"cmd": "serve $MARATHON_APP_LABEL_MY_TIER"}, {"env": {"MARATHON_APP_LABELS": ""}}]
)
def test_labels_become_variables_for_an_app_that_mentions_them(entry, asking):
    labels = {"my.-tier": "front", "team": "shop", "long": "x" * 512}
    found = entry(labels=labels, **asking)
    assert not found.warnings
    assert {k: v for k, v in found.message.task.env.items() if "LABEL" in k} == {
        "MARATHON_APP_LABELS": "MY_TIER TEAM",
        "MARATHON_APP_LABEL_MY_TIER": "front",
        "MARATHON_APP_LABEL_TEAM": "shop",
    }
    assert entry(labels=labels).message == entry().message


DISCOVERY = {"discovery": {"ports": [{"number": 8080, "name": "http", "protocol": "tcp"}]}}
IMAGE = {"docker": {"image": "web:1"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"ipAddress": DISCOVERY, "container": IMAGE},
        {
            "networks": [{"mode": "container"}],
            "container": {**IMAGE, "portMappings": [{"containerPort": 8080, "name": "http"}]},
        },
    ],
)
def test_an_address_of_its_own_becomes_mapped_ports(entry, fields):
    found = entry(healthChecks=[{"port": 8080}], **fields)
    [warning] = found.warnings
    assert "a task has an address of its own only on Kubernetes" in warning
    document = document_of(found.message)
    assert document["container"]["ports"] == [{"port": 8080, "protocol": "tcp"}]
    assert (document["env"]["PORT0"], document["env"]["PORT_HTTP"]) == ("8080", "8080")
    assert "port" not in document["health_check"]  # It probes the mapped one.


def test_an_address_with_no_image_or_on_a_named_network(app, entry):
    assert app(ipAddress=DISCOVERY)["resources"]["fixed_ports"] == [8080]
    for network in ("HOST", "BRIDGE"):
        container = {"docker": {"image": "web:1", "network": network}}
        blank = {"groups": [], "labels": {}, "discovery": {"ports": []}}
        assert app(ipAddress=blank, container=container) == app(container=container)
    assert not entry(ipAddress={"networkName": "mesos-bridge"}, container=IMAGE).warnings


def test_a_relative_host_path_is_in_the_persistent_volume_or_the_sandbox(entry):
    volumes = [
        {"containerPath": "data", "persistent": {"size": 1000}},
        {"containerPath": "/var/lib/mysql", "hostPath": "data"},
        {"containerPath": "/logs", "hostPath": "./data/logs/"},
        {"containerPath": "/scratch", "hostPath": "database"},
    ]
    assignment = launched(entry(container={**IMAGE, "volumes": volumes}))
    pod = pod_for(assignment, KubernetesConfig())["spec"]
    kinds = {each.pop("name"): next(iter(each)) for each in pod["volumes"]}
    mounts = pod["containers"][0]["volumeMounts"]
    assert {m["mountPath"]: (kinds[m["name"]], m.get("subPath")) for m in mounts} == {
        "/mnt/sandbox": ("emptyDir", None),
        "/mnt/sandbox/data": ("persistentVolumeClaim", None),
        "/var/lib/mysql": ("persistentVolumeClaim", None),
        "/logs": ("persistentVolumeClaim", "logs"),
        "/scratch": ("emptyDir", "database"),
    }


NAMED_PORT = {"portDefinitions": [{"port": 0, "name": "http-api"}]}
CHECKS = {
    "healthChecks": [{"path": "/alive"}, {"protocol": "TCP"}],
    "readinessChecks": [{"path": "/ready"}],
    **NAMED_PORT,
}


def test_every_check_is_kept_and_readiness_is_apart_from_health(app):
    found = app(**CHECKS)
    probes = [(check.get("http"), check.get("tcp")) for check in found["health_checks"]]
    assert probes == [("/alive", None), (None, True)]
    [ready] = found["readiness_checks"]
    assert (ready["http"], ready["statuses"], ready["interval"]) == ("/ready", [200], "30s")


def test_a_lone_readiness_check_never_kills_and_keeps_unusual_statuses(app):
    found = app(readinessChecks=[{"httpStatusCodesForReady": [200, 418]}], **NAMED_PORT)
    check = found["health_check"]
    assert (check["max_failures"], check["statuses"]) == (0, [200, 418])
    assert "statuses" not in app(readinessChecks=[{}], **NAMED_PORT)["health_check"]


def test_a_cluster_that_runs_one_check_gets_the_first_and_the_rest_are_named(entry):
    found, cluster = entry(**CHECKS), api.Cluster(name="old")
    warnings = list(fit(found, found.message.task, cluster))
    assert [warning.partition(" ")[2] for warning in warnings] == [
        "readinessChecks: cluster old cannot honour it, so it is ignored",
        "healthChecks: cluster old cannot honour it, so only the first is used",
    ]
    assert found.message == entry(healthChecks=[{"path": "/alive"}], **NAMED_PORT).message

    found = entry(uris=["http://a/1"], **CHECKS)
    cluster.features.several_checks = cluster.features.readiness_checks = True
    [warning] = fit(found, task := found.message.task, cluster)
    assert "httpStatusCodesForReady: cluster old cannot honour it, so 200 to 399 pass" in warning
    assert (len(task.health_checks), task.readiness_checks[0].statuses) == (2, [])
    assert task.fetch  # Without it something else would run, so the server refuses it.
