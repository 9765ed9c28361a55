import json
from pathlib import Path

import pytest

from changeover import api
from changeover.appfiles.fitting import fit
from changeover.appfiles.loading import load
from changeover.appfiles.native import document_of
from changeover.appfiles.paasta import soa
from changeover.specs.variables import variables_of

DEPLOYED = {
    "deployments": {
        "west.main": {"docker_image": "shop:abc"},
        "prod.shop": {"docker_image": "shop:def"},
    },
    "controls": {"shop:west.main": {"desired_state": "start", "force_bounce": None}},
}
SYSTEM = {"cluster": "west", "docker_registry": "registry.example.com"}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PAASTA_SYSTEM_CONFIG_DIR", "system")
    for folder in ("soa/shop", "system"):
        (tmp_path / folder).mkdir(parents=True)

    def write(name, content):
        (tmp_path / "soa/shop" / name).write_text(
            content if isinstance(content, str) else json.dumps(content)
        )

    write("deployments.json", {"v2": DEPLOYED})
    write("../../system/all.json", SYSTEM)
    write("marathon-west.yaml", "main:")
    return write


def loaded(*names):
    return load(names or ["shop.main"], Path("soa"))


def app():
    [entry] = loaded().entries
    return document_of(entry.message)


def test_the_defaults_are_paastas(write):
    found = app()
    assert (found["name"], found["cluster"], found["image"]) == (
        "shop.main",
        "west",
        "registry.example.com/shop:abc",
    )
    assert found["resources"] == {"cpus": 0.25, "memory": "1GiB", "disk": "1GiB", "ports": 1}
    assert found["container"] == {"network": "bridge", "ports": [{"port": 8888}]}
    assert found["constraints"] == [["pool", "LIKE", "default"]]
    assert (found["drain"]["method"], found["backoff"]["initial"]) == ("noop", "10s")
    assert "health_check" not in found


def test_a_routed_instance_gets_its_namespaces_check_hacheck_and_check_haproxy(write):
    write("smartstack.yaml", {"api": {"proxy_port": 20001, "healthcheck_uri": "/ping"}})
    write("marathon-west.yaml", {"main": {"registrations": ["shop.api", "shop.other"]}})
    found = app()
    assert (found["health_check"]["http"], found["health_check"]["max_failures"]) == ("/ping", 30)
    assert found["drain"] == {
        "method": "hacheck",
        "delay": "1m",
        "deadline": "10m",
        "registrations": ["shop.api", "shop.other"],
        "check_haproxy": True,
        "haproxy_stats_port": 3212,
        "hacheck": {"port": 6666, "expiration": "10m"},
    }


def test_an_instance_overlays_its_templates_and_its_service(write):
    write(
        "service.yaml",
        "env: {A: 1.10, B: service}\nmonitoring: {team: one, tip: look}\ndescription: x",
    )
    write("monitoring.yaml", "{team: two, page: true, irc_channels: '#shop'}")
    write(
        "marathon-west.yaml",
        "_base: &base {cpus: 1, mem: 512M, instances: 3}\n"
        "main: {<<: *base, env: {B: no}, deploy_group: 'prod.{service}',\n"
        "  monitoring: {page: false},\n"
        "  bounce_margin_factor: 0.55, bounce_health_params: {min_task_uptime: 30}}",
    )
    found = app()
    assert (found["instances"], found["resources"]["memory"], found["backoff"]["initial"]) == (
        3,
        "512MiB",
        "4s",
    )
    assert (found["env"]["A"], found["env"]["B"], found["env"]["PAASTA_DOCKER_IMAGE"]) == (
        "1.10",
        "no",
        "shop:def",
    )
    assert found["monitoring"] == {
        "team": "two",
        "tip": "look",
        "page": False,
        "irc_channels": ["#shop"],
    }
    assert (found["bounce"]["margin_factor"], found["sla"]) == (0.55, {"min_uptime": "30s"})
    assert not loaded().entries[0].warnings


def test_constraints_are_calculated_unless_they_are_given(write):
    write("../../system/more.json", {"expected_slave_attributes": [{"region": r} for r in "aab"]})
    settings = {
        "extra_constraints": [["hostname", "MAX_PER", 2]],
        "deploy_blacklist": [["habitat", "old"]],
        "deploy_whitelist": ["region", ["a", "b"]],
        "pool": "batch",
    }
    write("marathon-west.yaml", {"main": settings})
    assert app()["constraints"] == [
        ["hostname", "MAX_PER", "2"],
        ["region", "GROUP_BY", "2"],
        ["habitat", "UNLIKE", "old"],
        ["region", "LIKE", "a|b"],
        ["pool", "LIKE", "batch"],
    ]
    write("marathon-west.yaml", {"main": {"constraints": []}})
    assert "constraints" not in app()


def test_stopping_scales_to_nothing_and_a_forced_bounce_changes_what_runs(write):
    before = app()
    controls = {"shop:west.main": {"desired_state": "stop", "force_bounce": "20300101"}}
    write("deployments.json", {"v2": {**DEPLOYED, "controls": controls}})
    assert (app()["instances"], app()["env"].keys() - before["env"].keys()) == (
        0,
        {"PAASTA_FORCE_BOUNCE"},
    )


def test_a_mistyped_desired_state_stops_it_as_in_paasta_but_not_silently(write):
    controls = {"shop:west.main": {"desired_state": "Start"}}
    write("deployments.json", {"v2": {**DEPLOYED, "controls": controls}})
    [entry] = loaded().entries
    assert entry.message.instances == 0
    assert "desired_state: 'Start' is not 'start', so no instance runs" in str(entry.warnings)


def test_every_setting_without_effect_is_named(write):
    write("marathon-west.yaml", "main:\n  max_instances: 4\n  min_instances: 2\n  cpu: 1")
    [entry] = loaded().entries
    assert entry.message.instances == 4
    assert [warning.removeprefix("soa/shop/marathon-west.yaml") for warning in entry.warnings] == [
        ":2: max_instances: there is no autoscaler, so the app runs this many",
        ":1: cpus: is not set, so it is 0.25; since 2020 PaaSTA gives 1",
        ":1: mem: is not set, so it is 1024; since 2020 PaaSTA gives 4096",
        ":3: min_instances: is ignored: there is no autoscaler",
        ":4: cpu: is unknown, and ignored; did you mean 'cpus'?",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cmd": "a", "args": ["b"]}, "args: cannot be set with a command"),
        (
            {"drain_method": "crashy_drain"},
            "'crashy_drain' is not one of noop, hacheck, http, haproxy",
        ),
        ({"drain_method": "http"}, "drain_method_params.drain: is required"),
        ({"host_port": 70000}, ":1: host_port: must be between 0 and 65535"),
        ({"max_instances": -1}, ":1: max_instances: must be between"),
        ({"healthcheck_mode": "cmd"}, "healthcheck_cmd: is required"),
        ({"env": {"KEY": "SECRET(key)"}}, "env.KEY: there is no secret store"),
        ({"registrations": ["shop.main/../x"]}, "must start with a letter or digit"),
        (
            {"drain_method": "haproxy", "drain_method_params": {"backend": "a; shutdown"}},
            "drain_method_params.backend",
        ),
    ],
)
def test_a_bad_instance_fails_alone_and_its_team_is_known(write, settings, message):
    write("monitoring.yaml", "team: search")
    write("marathon-west.yaml", {"main": settings, "canary": {}})
    found = loaded("shop", "shpo.main")
    bad, misspelt = found.failures
    assert (bad.name, bad.monitoring.team) == ("shop.main", "search")
    assert message in bad.message
    assert "no such service; did you mean 'shop'?" in misspelt.message
    assert found.undeployed == [
        "shop.canary is not deployed yet: soa/shop/deployments.json has no "
        "v2.deployments['west.canary']"
    ]


@pytest.mark.parametrize("name", ["soa", "soa/shop", "soa/shop/marathon-west.yaml", "shop.main"])
def test_the_format_is_recognised_from_a_root_a_service_a_file_or_a_name(write, name, monkeypatch):
    monkeypatch.setattr(soa, "DEFAULT_ROOT", Path("soa"))
    assert [entry.message.name for entry in load([name]).entries] == ["shop.main"]


SIZED = {"cpus": 0.5, "mem": 64}
REGIONS = {"expected_slave_attributes": [{"region": region} for region in "abc"]}


@pytest.mark.parametrize(
    ("system", "settings", "count"),
    [
        ({}, {"deploy_blacklist": [["region", "a"]]}, "2"),
        (
            {"deploy_blacklist": [["region", "b"]]},
            {"deploy_whitelist": ["region", ["a", "b"]]},
            "1",
        ),
    ],
)
def test_group_by_counts_only_where_the_instance_may_run(write, system, settings, count):
    write("../../system/more.json", REGIONS | system)
    write("marathon-west.yaml", {"main": settings})
    assert app()["constraints"][0] == ["region", "GROUP_BY", count]


@pytest.mark.parametrize(("instances", "is_unique"), [(3, True), (4, False)])
def test_a_small_instance_gets_a_host_for_each_task(write, instances, is_unique):
    write("../../system/more.json", {"auto_hostname_unique_size": 3})
    write("marathon-west.yaml", {"main": {"instances": instances}})
    assert (["hostname", "UNIQUE"] in app()["constraints"]) == is_unique


def test_an_instances_mount_replaces_the_systems(write):
    srv, etc = ({"hostPath": p, "containerPath": p, "mode": "RO"} for p in ("/srv", "/etc"))
    write("../../system/more.json", {"volumes": [srv, etc]})
    own = srv | {"hostPath": "/srv/", "mode": "RW"}
    write("marathon-west.yaml", {"main": {"extra_volumes": [own]}})
    mounts = [(m["container_path"], "read_only" in m) for m in app()["container"]["mounts"]]
    assert mounts == [("/srv", False), ("/etc", True)]


def test_the_registrys_credentials_are_fetched_where_the_cluster_can(write):
    write("../../system/more.json", {"dockercfg_location": "file:///etc/docker.tar.gz"})
    [entry] = loaded().entries
    task = entry.message.task
    assert not list(fit(entry, task, api.Cluster(name="mesos", runs_images=True)))
    assert [download.uri for download in task.fetch] == ["file:///etc/docker.tar.gz"]
    [warning] = fit(entry, task, api.Cluster(name="k", runs_images=True, features={"pods": True}))
    assert warning.startswith("system/more.json:1: dockercfg_location: cluster k cannot honour it")
    assert not task.fetch


def test_a_task_gets_paastas_variables(write):
    groups = {"west.main": {"docker_image": "services-shop:paasta-0123456789abcdef"}}
    write("deployments.json", {"v2": DEPLOYED | {"deployments": groups}})
    write("marathon-west.yaml", {"main": SIZED})
    assignment = api.Assignment(spec=loaded().entries[0].message.task)
    expected = {
        "PAASTA_PORT": "8888",
        "PAASTA_GIT_SHA": "01234567",
        "PAASTA_RESOURCE_CPUS": "0.5",
        "PAASTA_RESOURCE_MEM": "64",
        "PAASTA_RESOURCE_DISK": "1024",
    }
    assert variables_of(assignment, "/sandbox").items() >= expected.items()


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"constraints": [], "pool": "batch"}, "pool: is ignored, since `constraints` is set"),
        ({"bounce_method": "brutal", "bounce_margin_factor": 0.5}, "only crossover has a margin"),
        ({"deploy_whitelist": ["region", ["z"]]}, "deploy_whitelist: leaves no host"),
    ],
)
def test_a_setting_that_another_overrules_is_named(write, settings, warning):
    write("../../system/more.json", REGIONS)
    write("marathon-west.yaml", {"main": SIZED | settings})
    [said] = loaded().entries[0].warnings
    assert warning in said


@pytest.mark.parametrize("file", ["kubernetes-west.yaml", "eks-west.yaml"])
def test_an_instance_on_kubernetes_has_the_defaults_of_its_time(write, file):
    Path("soa/shop/marathon-west.yaml").unlink()
    write("../../system/more.json", REGIONS | {"dockercfg_location": "file:///a"})
    lifecycle = {"termination_grace_period_seconds": 45}
    write(file, {"main": {"cmd": ["serve", "a b"], "lifecycle": lifecycle}})
    for name in ("soa", "soa/shop", f"soa/shop/{file}"):
        [entry] = load([name]).entries
        assert (document_of(entry.message), entry.warnings) == (app(), [])
    found = app()
    assert (found["command"], found["kill_grace"]) == ("exec serve 'a b'", "45s")
    assert (found["resources"]["cpus"], found["resources"]["memory"]) == (1, "4GiB")
    assert (found["bounce"]["margin_factor"], "fetch" in found) == (0.95, False)
    assert found["constraints"] == [["pool", "LIKE", "default"]]

    write(file, {"main": {"persistent_volumes": [{"size": 1}]}})
    assert "persistent_volumes: is not translated" in loaded().failures[0].message


def test_an_instance_in_both_files_is_marathons_unless_the_other_is_named(write):
    write("marathon-west.yaml", {"main": SIZED | {"instances": 2}})
    write("kubernetes-west.yaml", {"main": {"instances": 3}})
    [entry] = loaded().entries
    assert entry.message.instances == 2
    assert entry.warnings == [
        "soa/shop/kubernetes-west.yaml:1: main: is ignored: soa/shop/marathon-west.yaml defines it"
    ]
    assert load(["soa/shop/kubernetes-west.yaml"]).entries[0].message.instances == 3
