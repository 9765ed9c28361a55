"""What no recording has. The expectations come from Mesos's protos, agent and executors."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover import api
from changeover.cluster.drivers.mesos import resources
from changeover.cluster.drivers.mesos.calls import tagged
from changeover.cluster.drivers.mesos.task_info import task_info
from changeover.runtime.config.loading import read_config
from changeover.yamlfiles.documents import FileError
from tests.end_to_end.deployment import ROOT
from tests.mesos.stories import unknown_fields
from tests.mesos.world import MesosWorld
from tests.simulation.world import failure, read

BRIDGED = {
    "image": "nginx:1",
    "resources": {"ports": 2},
    "container": {"network": "bridge", "ports": [{"port": 80}, {"protocol": "udp,tcp"}]},
}


def info_of(**fields):
    spec = read({"name": "web", **fields}).task
    task = api.Task(id="web.1", app="web", host="a1", address="10.0.0.1", ports=[31000, 31001])
    info = task_info(api.Assignment(task=task, spec=spec), "S0", [])
    launch = tagged("LAUNCH", {"task_infos": [info]})
    assert not unknown_fields(tagged("ACCEPT", {"operations": [launch]}))
    return info


@pytest.mark.parametrize(
    ("fields", "command"),
    [
        ({"command": "a 'b'"}, {"shell": True, "value": "a 'b'"}),
        ({"command": "a", "image": "i"}, {"shell": True, "value": "a"}),
        ({"args": ["a", "$b"]}, {"shell": False, "value": "a", "arguments": ["a", "$b"]}),
        ({"args": ["-v"], "image": "i"}, {"shell": False, "arguments": ["-v"]}),
        ({"image": "i"}, {"shell": False}),
        (
            {
                "image": "i",
                "fetch": [{"uri": "u"}, {"uri": "v", "extract": True, "output_file": "o"}],
            },
            {
                "shell": False,
                "uris": [
                    {"value": "u", "extract": False, "executable": False},
                    {"value": "v", "extract": True, "executable": False, "output_file": "o"},
                ],
            },
        ),
    ],
)
def test_commands(fields, command):
    found = info_of(**fields)["command"]
    del found["environment"]
    assert found == command


def test_variables_leave_the_sandbox_to_the_agent_and_reach_a_health_command():
    info = info_of(command="a", marathon_variables=True, health_check={"command": "b"})
    variables = {v["name"]: v["value"] for v in info["command"]["environment"]["variables"]}
    assert (variables["PORT"], variables["HOST"]) == ("31000", "10.0.0.1")
    assert "MESOS_SANDBOX" not in variables
    assert info["health_check"]["command"]["environment"] == info["command"]["environment"]


def test_docker_is_given_the_working_dir_and_the_kill_signal():
    info = info_of(image="nginx:1", working_dir="/srv", kill_signal="QUIT")
    assert info["container"]["docker"]["parameters"] == [
        {"key": "workdir", "value": "/srv"},
        {"key": "stop-signal", "value": "SIGQUIT"},
    ]


def test_a_container():
    mount = {"host_path": "/etc/a", "container_path": "/a", "read_only": True}
    more = {"mounts": [mount], "parameters": ["label=a=b"], "force_pull": True}
    assert info_of(**BRIDGED | {"container": BRIDGED["container"] | more})["container"] == {
        "type": "DOCKER",
        "docker": {
            "image": "nginx:1",
            "network": "BRIDGE",
            "port_mappings": [
                {"host_port": 31000, "container_port": 80, "protocol": "tcp"},
                {"host_port": 31001, "container_port": 31001, "protocol": "udp"},
                {"host_port": 31001, "container_port": 31001, "protocol": "tcp"},
            ],
            "privileged": False,
            "force_pull_image": True,
            "parameters": [{"key": "label", "value": "a=b"}],
        },
        "volumes": [{"host_path": "/etc/a", "container_path": "/a", "mode": "RO"}],
    }


@pytest.mark.parametrize(
    ("fields", "check", "probe"),
    [
        ({"image": "i"}, {"tcp": True}, {"port": 31000}),
        (BRIDGED, {"http": "/"}, {"port": 80, "path": "/"}),
        (BRIDGED, {"tcp": True, "port_index": 1}, {"port": 31001}),
        (BRIDGED, {"https": "/a", "port": 443}, {"port": 443, "path": "/a", "scheme": "https"}),
        (BRIDGED, {"command": "b"}, {"shell": True, "value": "b"}),
    ],
)
def test_a_probe_is_made_from_inside_the_container(fields, check, probe):
    found = info_of(**fields, health_check=check)["health_check"]
    assert found[found["type"].lower()] == probe


@settings(max_examples=50)
@given(st.integers(1, 2**30), st.lists(st.integers(1, 10**6), min_size=1, max_size=8))
def test_sizes_that_fit_by_our_count_fit_by_mesos_s(thousandths, shares):
    offered = [{"name": "mem", "type": "SCALAR", "scalar": {"value": thousandths / 1000}}]
    room = resources.capacity_of(offered).memory_bytes
    assert resources.scalars({"memory": room}) == offered
    asked = (resources.scalars({"memory": room * share // sum(shares)}) for share in shares)
    assert sum(round(r["scalar"]["value"] * 1000) for rs in asked for r in rs) <= thousandths


@settings(max_examples=50)
@given(*[st.sets(st.integers(1, 20))] * 2)
def test_port_ranges_behave_as_sets(one, other):
    def ports(numbers):
        return resources.total([api.Capacity(ports=[{"first": n, "last": n} for n in numbers])])

    assert resources.less(ports(one), ports(other)) == ports(one - other)
    assert resources.larger(ports(one), ports(other)) == ports(one | other)
    assert resources.smaller(ports(one), ports(other)) == ports(one & other)


@pytest.mark.parametrize(
    "mark",
    [
        {"revocable": {}},
        {"provider_id": {"value": "csi"}},
        {"disk": {"source": {"type": "MOUNT"}}},
        {"reservations": [{"type": "STATIC", "role": "en"}]},
        {"reservations": [{"type": "DYNAMIC", "role": "eng/web"}]},
    ],
)
def test_what_is_not_free(mark):
    disk = {"name": "disk", "type": "SCALAR", "scalar": {"value": 1}}
    parents = disk | {"reservations": [{"type": "STATIC", "role": "eng"}]}
    stock = resources.Stock.of([disk | mark, disk, parents], "eng/web")
    assert stock.capacity() == api.Capacity(disk_bytes=2 * 2**20)


async def test_attributes_and_gpus():
    world = MesosWorld(0, gpu_agents=True)
    world.add_agent("a1", gpus=2).attributes = [
        {"name": "rack", "type": "TEXT", "text": {"value": "a"}},
        {"name": "rack", "type": "TEXT", "text": {"value": "b"}},
        {"name": "level", "type": "SCALAR", "scalar": {"value": 1234567.25}},
        {"name": "slots", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 3}]}},
    ]
    async with world:
        await world.deploy(resources={"scalars": {"gpus": 1}})
        attributes = (await world.hosts())["a1"].attributes
        assert attributes == {"rack": "a,b", "level": "1234567.25", "slots": "[1-3]"}
        assert "GPU_RESOURCES" in str(world.calls("SUBSCRIBE"))


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"masters": []}, "masters: is required"),
        ({"masters": ["zk://zk:2181/mesos"]}, "not ZooKeeper"),
        ({"masters": ["master:5050"]}, "must be an http or https URL"),
        ({"masters": ["http://me:secret@master:5050"]}, "set a secret_file"),
        ({"role": "bad role"}, "must be a Mesos role"),
        ({"role": "eng/.."}, "must be a Mesos role"),
        ({"secret_file": "secret"}, "principal: is required"),
        ({"ca_file": "ca.pem"}, "needs https masters"),
        ({"failover_timeout": "0s"}, "must be at least 1m"),
    ],
)
def test_a_bad_config_is_refused(section, complaint, tmp_path):
    cluster = {"driver": "mesos", "mesos": {"masters": ["http://master:5050"], **section}}
    (tmp_path / "config.json").write_text(json.dumps({"clusters": [cluster]}))
    with pytest.raises(FileError, match=complaint):
        read_config(tmp_path / "config.json")


def test_the_example_and_the_manual_s_config_are_valid(tmp_path):
    manual = (ROOT / "docs/mesos.md").read_text().split("```yaml\n")[1].split("```")[0]
    (tmp_path / "config.yaml").write_text(manual)
    for file in (ROOT / "examples/mesos.yaml", tmp_path / "config.yaml"):
        assert read_config(file).clusters[0].mesos.masters


@pytest.mark.parametrize(
    ("download", "words"),
    [
        ({"uri": "http://files.example/it's.tgz"}, "no backslash or single quote"),
        ({"uri": "http://files.example"}, "a path after its host"),
        ({"uri": "http://files.example/"}, "a path after its host"),
        ({"uri": "file://etc/app.conf"}, "an absolute path"),
        ({"uri": "file:///etc/app.conf", "output_file": "/app.conf"}, "relative to the sandbox"),
    ],
)
async def test_what_the_fetcher_would_refuse_is_refused_at_apply(download, words):
    async with MesosWorld(1) as world:
        assert words in (await failure(world.apply(fetch=[download]))).message
        await world.apply(fetch=[{"uri": "file://localhost/etc/app.conf"}, {"uri": "/etc/hosts"}])
