"""What `plan` and `diff` show of a change, and the words of other systems in a file."""

import pytest

from changeover import api
from changeover.appfiles.differences import differences
from changeover.specs.redaction import REDACTED
from changeover.yamlfiles.documents import FileError
from tests.simulation.world import app_spec


def spec_with(memory, password):
    sidecar = {
        "resources": {"limits": {"memory": memory}},
        "env": [{"name": "KEY", "value": password}],
    }
    task = {
        "env": {"KEY": password},
        "pod_template": {"spec": {"containers": [sidecar]}},
        "container": {"parameters": [f"memory-swap={memory}", f"env=KEY={password}"]},
    }
    return api.AppSpec(task=task)


def test_limits_are_shown_and_the_secrets_beside_them_only_on_request():
    before, after = spec_with("64m", "old"), spec_with("128m", "new")
    assert {each.field: each.after for each in differences(before, after)} == {
        "env.KEY": REDACTED,
        "container.parameters[0]": "memory-swap=128m",
        "container.parameters[1]": REDACTED,
        "pod_template.spec.containers[0].resources.limits.memory": "128m",
        "pod_template.spec.containers[0].env[0].value": REDACTED,
    }
    assert REDACTED not in str(differences(before, after, show_secrets=True))


def test_cpus_may_be_written_in_thousandths():
    assert app_spec(resources={"cpus": "10m"}) == app_spec(resources={"cpus": 0.01})


@pytest.mark.parametrize(
    ("theirs", "ours"), [("replicas", "instances"), ("mem", "resources.memory")]
)
def test_another_systems_key_is_answered_with_ours(theirs, ours):
    with pytest.raises(FileError, match=f"{theirs}: unknown key; did you mean '{ours}'"):
        app_spec(**{theirs: 3})
