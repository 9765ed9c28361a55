"""Every reader of files, with good files that have been spoiled. FUZZ_SEEDS asks for more."""

import contextlib
import gzip
import json
import os
import re
from pathlib import Path
from random import Random

import pytest
from ruamel.yaml import YAML

from changeover.appfiles.loading import load
from changeover.appfiles.native import document_of
from changeover.backup.archive import read_backup
from changeover.capacity.price_file import read_price_file
from changeover.internal.v1.backup_pb2 import Backup
from changeover.runtime.config.home import SetupError, read_token
from changeover.runtime.config.loading import complete_config, config_text, read_config
from changeover.runtime.config.tls import Tls
from changeover.specs.validation import InvalidInputError, Problems
from changeover.yamlfiles import documents
from changeover.yamlfiles.documents import FileError, parse_documents
from tests.end_to_end.certificates import Authority
from tests.end_to_end.deployment import ROOT
from tests.runtime.nonsense import TEXTS, damaged

ROUNDS = 120
SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "1")))
VALUES = [
    *TEXTS,
    *(None, True, 0, 1, -1, 0.5, 2**31, 2**64, 10**400, 1e300, "nan", "inf", "²", "9" * 5000),
    *("1e9d", "-1s", "99999999999GiB", "200%", "~nobody-here/x", "9-1", "[::1", "\ud800"),
    *([], {}, [[]], [None], [{}], {"": None}, {"a": {"b": []}}, ["a", "b", "c", "d"]),
]
PIECES = [
    b"&a ",
    b"*a",
    b"<<: ",
    b"!!binary ",
    b"!x ",
    b"? ",
    b"\t",
    b"\xff",
    b"\0",
    b"---\n",
    b'"\\U',
]

MARATHON = {
    "id": "/shop",
    "apps": [
        {
            "id": "db",
            "args": ["serve"],
            "ports": [0, 8080],
            "requirePorts": True,
            "container": {
                "volumes": [{"containerPath": "d", "mode": "RW", "persistent": {"size": 9}}]
            },
            "uris": ["file:///a.tgz"],
        },
        {
            "id": "web",
            "cmd": "serve",
            **{"instances": 3, "cpus": 0.5, "mem": 64, "disk": 1, "gpus": 0, "env": {"A": "b"}},
            **{"backoffSeconds": 1, "backoffFactor": 1.5, "maxLaunchDelaySeconds": 60},
            "taskKillGracePeriodSeconds": 5,
            "dependencies": ["db"],
            "labels": {"a": "b"},
            "constraints": [["hostname", "MAX_PER", "2"]],
            "fetch": [{"uri": "file:///a", "extract": True}],
            "upgradeStrategy": {"minimumHealthCapacity": 0.5, "maximumOverCapacity": 0.2},
            "healthChecks": [
                {"protocol": "HTTP", "path": "/", "portIndex": 0, "intervalSeconds": 5}
            ],
            "container": {
                "docker": {
                    **{"image": "i", "network": "BRIDGE", "privileged": False},
                    "portMappings": [{"containerPort": 80, "hostPort": 0, "name": "http"}],
                    "parameters": [{"key": "a", "value": "b"}],
                },
                "volumes": [{"containerPath": "/a", "hostPath": "/b", "mode": "RO"}],
            },
        },
    ],
}
PRICES = {"prices": {"m5.large": {"on_demand": 0.1, "spot": {"us-east-1a": 0.03}}}}
SOA = {
    "soa/shop/marathon-west.yaml": {
        "main": {
            **{"instances": 3, "cpus": 0.5, "mem": 64, "disk": 9, "cmd": "serve", "env": {"A": 1}},
            **{"bounce_method": "crossover", "bounce_margin_factor": 0.9, "pool": "default"},
            **{"drain_method": "hacheck", "drain_method_params": {"delay": 5}},
            **{
                "healthcheck_mode": "http",
                "healthcheck_uri": "/",
                "healthcheck_interval_seconds": 5,
            },
            **{"deploy_blacklist": [["region", "a"]], "deploy_whitelist": ["region", ["b"]]},
            **{"registrations": ["shop.main"], "deploy_group": "prod.shop"},
            "bounce_health_params": {"min_task_uptime": 5, "check_haproxy": True},
            "extra_constraints": [["rack", "GROUP_BY"]],
            "extra_volumes": [{"containerPath": "/a", "hostPath": "/b", "mode": "RO"}],
            "monitoring": {"team": "shop", "page": True},
        }
    },
    "soa/shop/service.yaml": {"description": "a shop", "env": {"B": "c"}},
    "soa/shop/smartstack.yaml": {
        "main": {"proxy_port": 20001, "discover": "region", "mode": "http"}
    },
    "soa/shop/monitoring.yaml": {"team": "shop", "runbook": "here", "realert_every": 5},
    "soa/shop/deployments.json": {
        "v2": {
            "deployments": {"prod.shop": {"docker_image": "shop:def"}},
            "controls": {"shop:west.main": {"desired_state": "start", "force_bounce": None}},
        }
    },
    "system/all.json": {"cluster": "west", "docker_registry": "registry.example.com"},
}


def from_the_manual(is_readable):
    """Its examples name nearly every key, and gain each new one."""
    found = []
    for page in sorted((ROOT / "docs").glob("*.md")):
        for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
            Path("example.yaml").write_text(text)
            with contextlib.suppress(FileError):
                is_readable(Path("example.yaml"))
                found += YAML(typ="safe", pure=True).load_all(text)
    assert found
    return found


def spoiled(random, document):
    document = json.loads(json.dumps(document))
    places, pending = [], [document]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] * isinstance(parent[key], dict | list)
    parent, key = random.choice(places)
    other, other_key = random.choice(places)
    value = json.loads(json.dumps(random.choice([*VALUES, *[other[other_key]] * 8])))
    renames = isinstance(parent, dict) and random.random() < 0.1
    parent[random.choice([*TEXTS, str(other_key)]) if renames else key] = value
    data = json.dumps(document, indent=1).encode()
    if random.random() < 0.2:
        at = random.randrange(len(data))
        data = random.choice([damaged(random, data), data[:at] + random.choice(PIECES) + data[at:]])
    return data


def read_apps(file):
    for entry in load([str(file)]).entries:
        json.dumps(document_of(entry.message))


def read_settings(file):
    complete_config(config := read_config(file), Problems())
    config_text(config)


def read_prices(file):
    read_price_file(str(file))


def outcomes(read, file, versions):
    """Anything but a refusal that the command knows how to print is raised."""
    found = set()
    for data in versions:
        file.write_bytes(data)
        try:
            read(file)
            found.add("read")
        except (FileError, InvalidInputError, SetupError):
            found.add("refused")
    return found


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PAASTA_SYSTEM_CONFIG_DIR", "system")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["app", "marathon", "config", "prices"])
def test_a_spoiled_file_is_read_or_refused(kind, seed):
    random, read = (
        Random(seed),
        {"config": read_settings, "prices": read_prices}.get(kind, read_apps),
    )
    good = {"marathon": [MARATHON], "prices": [PRICES]}.get(kind) or from_the_manual(read)
    versions = (spoiled(random, random.choice(good)) for _ in range(ROUNDS))
    assert outcomes(read, Path("file.yaml"), versions) == {"read", "refused"}


@pytest.mark.parametrize("seed", SEEDS)
def test_spoiled_soa_configs_are_read_or_refused(seed):
    def read(_):
        loaded = load(["shop"], Path("soa"))
        if loaded.failures:
            raise SetupError(loaded.failures[0].message)
        json.dumps([document_of(entry.message) for entry in loaded.entries])

    random, found = Random(seed), set()
    for name, document in SOA.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(json.dumps(document))
    read(None)
    for name, document in SOA.items():
        rounds = ROUNDS // 2 if "marathon" in name else ROUNDS // 10
        found |= outcomes(read, Path(name), (spoiled(random, document) for _ in range(rounds)))
        Path(name).write_text(json.dumps(document))
    assert found == {"read", "refused"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_token_certificate_or_backup_is_read_or_refused(seed, tmp_path):
    backup = Backup(format="2", records=[{"service": "sla", "kind": "a", "body": b"b"}])
    ours = Authority(tmp_path, "ca").issue("client")
    random = Random(seed)
    for read, good in (
        (read_token, b"0123456789abcdef\n"),
        (read_backup, gzip.compress(backup.SerializeToString(), mtime=0)),
        (lambda file: Tls(str(file)).channel_credentials(), Path(ours.ca_file).read_bytes()),
        (
            lambda file: Tls(ours.ca_file, ours.certificate_file, str(file)).channel_credentials(),
            Path(ours.key_file).read_bytes(),
        ),
    ):
        versions = [good, b"", *(damaged(random, good) for _ in range(ROUNDS // 4))]
        assert outcomes(read, Path("file"), versions) == {"read", "refused"}


def alias_bomb():
    lines = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12)]
    return "\n".join(["l0: &l0 ha", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "#" * (4 * 2**20 + 1), "is larger than 4 MiB"),
        (lambda: "[" * 52 + "]" * 52, "is nested deeper than 50 levels"),
        (lambda: "[" * 100_000, "is nested deeper than 50 levels"),
        (lambda: "&self [*self]", "is nested deeper than 50 levels"),
        (alias_bomb, "expands to more than 20,000 values"),
        (lambda: f"a: &a {'x' * 2**16}\nb: [{'*a,' * 1000}]", "expands to more than 32 MiB"),
    ],
)
def test_a_file_past_a_limit_is_refused(text, message, monkeypatch):
    monkeypatch.setattr(documents, "MAX_VALUES", 20_000)
    with pytest.raises(FileError, match=message):
        parse_documents(text().encode(), "file")


@pytest.mark.parametrize(
    "value", ["!hunter2", "*hunter2", "!hunter2!x y", '"hunter2', "a: hunter2"]
)
def test_a_password_that_is_not_valid_yaml_is_not_quoted_in_the_error(value):
    with pytest.raises(FileError) as caught:
        parse_documents(f"env:\n  PASSWORD: {value}\n".encode(), "file")
    assert "hunter2" not in str(caught.value)
