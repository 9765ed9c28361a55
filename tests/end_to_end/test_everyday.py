"""The commands of every day, run in this process against one deployment."""

import json
import os
import re
import shlex
import subprocess
from unittest import mock

import pytest

from changeover import api
from changeover.cli import main
from tests.end_to_end.deployment import BIN, Deployment, until


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    clusters = [
        {"driver": "sim", "hosts": 4, "host_prefix": "ip-10-20-30", "start_time": "10ms"},
        {"driver": "local", "hosts": 1},
    ]
    with Deployment(tmp_path_factory.mktemp("everyday"), config={"clusters": clusters}) as started:
        yield started


@pytest.fixture
def run(deployment, capsys):
    def run(command, status=0, **variables):
        with mock.patch.dict(os.environ, deployment.environment | variables, clear=True):
            found = main.run(shlex.split(command))
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


@pytest.fixture
def file(deployment):
    def write(name, **fields):
        return deployment.write(f"{name}.json", {"name": name, "command": "serve", **fields})

    return write


def test_scaling_by_a_number(run, file):
    run(f"apply {file('sized', instances=3)} --wait")
    assert run("scale sized +2") == "sized: scaling to 5\n"
    assert "sized: scaling to 4\n" in run("scale sized -1 --wait")
    assert "4-10 instances is not between 0 and" in run("scale sized -10", status=2)
    assert "expected a size" in run("scale sized --wiat", status=2)
    assert run("scale sized 0") == "sized: scaling to 0\n"


def test_exporting_and_comparing_versions(run, file, tmp_path):
    def version(key, memory):
        return file("shop", env={"KEY": key}, resources={"memory": memory})

    run(f"apply {version('old', '64MiB')} --wait")
    assert "env.KEY: changed (a secret)\n" in run(f"plan {version('new', '96MiB')}")
    assert "env.KEY: old -> new\n" in run(f"plan {version('new', '96MiB')} --show-secrets")
    run(f"apply {version('new', '96MiB')} --wait")

    (tmp_path / "live.yaml").write_text(run("export shop"))
    assert run(f"apply {tmp_path}/live.yaml") == "shop: unchanged\n"
    heading, *changes = run("diff shop").splitlines()
    assert changes == ["  env.KEY: changed (a secret)", "  resources.memory: 64MiB -> 96MiB"]
    old, new = re.fullmatch(r"shop: from (\w+) to (\w+)", heading).groups()
    assert "env.KEY: new -> old" in run(f"diff shop {new} {old} --show-secrets")
    assert f"did you mean '{old}'" in run(f"diff shop {old}x", status=2)
    run("rollback shop --wait")
    assert run("diff shop").startswith(f"shop: from {new} to {old}\n")

    assert "rollout.started" in run("events shop --since 1h")
    assert run("events shop --since 2100-01-01T00:00Z") == ""
    assert run("history shop --since 0s") == "no rollouts\n"
    assert run("history shop --since 1h") == run("history shop")


def test_a_rollout_that_will_not_move_says_so_at_once(run, file):
    run(f"apply {file('held')} --wait")
    run("freeze --app held --reason sale")
    assert "warning" not in run(f"apply {file('held')} {file('unheld')}")
    frozen = r"warning: the rollout of held waits, as \S+ froze removals of held .*\(sale\)"
    assert re.search(frozen, run(f"apply {file('held', command='serve anew')}"))
    assert re.search(frozen, run("restart held"))
    run("pause held")
    assert "`changeover resume held`" in run(f"apply {file('held', command='serve anew')}")
    pulsed = file("held", command="serve again", bounce={"pulse_timeout": "1h"})
    assert "`changeover pulse held`" in run(f"apply {pulsed}")
    run("unfreeze --app held")
    run("delete held --wait")


def test_status_has_drains_and_others_apps_and_every_table_fits(run, file, deployment):
    client, name = deployment.client, "checkout-service.production-main"
    volume = {"volumes": [{"path": "data", "size": "1MiB"}]}
    run(f"apply {file(name, instances=4, constraints=[['hostname', 'UNIQUE']], **volume)} --wait")
    group = {"app": "jobs", "owner": "cron", "spec": {"command": "x"}, "tasks": [{"id": "jobs.a"}]}
    client.offers.PlaceTasks(api.PlaceTasksRequest(groups=[group]))
    assert "jobs: run by cron, with no SLA record" in run("status jobs")
    record = api.AppRecord(app="jobs", owner="cron", size=1)
    client.sla.SetAppRecord(api.SetAppRecordRequest(record=record))
    run("drain ip-10-20-30-1 ip-10-20-30-2 --max-parallel 1")

    until(lambda: re.search(r"^ip-10-20-30-1 .* is pinned", run("status"), re.M))
    until(lambda: re.search(r"^jobs +cron +1/1", run("status"), re.M))
    assert "queued: ip-10-20-30-2" in run("status")
    assert re.search(r"ip-10-20-30-2 +sim +queued", run("hosts"))
    assert len(json.loads(run("status --json"))["drains"]) == 2
    for command in f"status;status {name};history {name};hosts;offers;reservations".split(";"):
        assert max(map(len, run(command, COLUMNS="80").splitlines())) <= 80, command
    assert max(map(len, run(f"explain {name}", COLUMNS="80").splitlines())) <= 80
    run("undrain ip-10-20-30-1 ip-10-20-30-2")


def test_a_piped_wait_names_a_failing_check_before_it_ends(run, file, deployment):
    check = {"command": "exit 7", "interval": "100ms"}
    sick = file("sick", cluster="local", command="exec sleep 600", health_check=check)
    command = [BIN / "changeover", "apply", sick, "--wait"]
    with subprocess.Popen(command, env=deployment.environment, stdout=subprocess.PIPE) as waiter:
        assert any(re.search(rb"to become available \(.*7", line) for line in waiter.stdout)
        waiter.terminate()
    explained = run("explain sick")
    assert "  waiting for 1 task" in explained
    assert "waiting: waiting" not in explained
    run("delete sick --wait")


def test_status_can_be_watched(run, file, deployment):
    run(f"apply {file('watched')} --wait")
    command = [BIN / "changeover", "status", "watched", "--watch", "--json"]
    with subprocess.Popen(command, env=deployment.environment, stdout=subprocess.PIPE) as watcher:
        sizes = (json.loads(line)["app"]["spec"]["instances"] for line in watcher.stdout)
        assert next(sizes) == 1
        run("scale watched 2")
        assert 2 in sizes
        watcher.terminate()


def test_bash_completes_apps_and_hosts_and_leaves_files_to_itself(run, file, deployment):
    run(f"apply {file('tabbed')} --wait")
    script = run("completion bash")

    def offered(line, **variables):
        words = f"COMP_WORDS=(changeover {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))"
        tab = f'_changeover_completion {BIN}/changeover; echo "${{COMPREPLY[@]}}"'
        done = subprocess.run(
            ["bash", "-c", f'{script}\ncompopt() {{ echo "$2"; }}\n{words}\n{tab}'],
            env=deployment.environment | variables,
            capture_output=True,
            text=True,
        )
        assert not done.stderr
        return done.stdout.split()

    assert offered("rol") == ["rollback"]
    # It offers nothing, rather than wait long for a busy machine.
    assert until(lambda: offered("scale tab")) == ["tabbed"]
    hosts = until(lambda: offered("drain ip-10-20-30-2 ip"))
    assert hosts == [f"ip-10-20-30-{n}" for n in (1, 3, 4)]
    assert offered("apply tab") == ["default"]  # The shell's own completion.
    assert offered("scale tab", CHANGEOVER_TOKEN="wrong") == []


def test_a_teams_token(run, file):
    mine = file("team-a", cluster="local", command="echo hello; exec sleep 600")
    run(f"apply {file('other', env={'KEY': 'hush'})} --wait")
    token = {"CHANGEOVER_TOKEN": run("tokens issue a --role operator --app 'team-*'").strip()}
    assert "team-*" in run("tokens")
    run(f"apply {mine} --wait", **token)
    until(lambda: "hello" in run("logs team-a", **token))
    assert "once" in run("run team-a -- echo once", **token)
    for command in ("status", "hosts", "events", "history other", "export", "diff other"):
        assert "hush" not in run(f"{command} --json", **token)
    for command in ("scale other 0", "logs other", "freeze", "drain ip-10-20-30-1"):
        assert "is limited to team-*" in run(command, status=1, **token)
