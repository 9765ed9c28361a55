"""How canaries are written in an app file, and what is refused."""

import pytest

from changeover.appfiles.native import document_of
from changeover.specs import promql
from changeover.specs.redaction import redacted
from changeover.specs.tasks import version_of
from changeover.yamlfiles.documents import FileError
from tests.canaries.story import MANUAL
from tests.simulation.world import app_spec, read

URL = "http://user:secret@prometheus.example"


def query(text, **bounds):
    return {"checks": [{"prometheus": {"url": URL, "query": text}, **bounds}]}


def test_a_file_reads_back_the_same_makes_no_new_version_and_keeps_its_urls_secret():
    steps = [{"instances": 1, "hold": "5m"}, {"instances": "12.5%", "hold": "manual"}]
    spec = app_spec(canary={"steps": steps, **query("up", max=0.5)})
    assert document_of(spec)["canary"]["steps"] == steps
    assert read(document_of(spec)) == spec
    assert version_of(spec.task) == version_of(app_spec().task)
    assert "secret" not in str(redacted(spec))


@pytest.mark.parametrize(
    ("canary", "says"),
    [
        ({"steps": []}, "must be 1 to 20"),
        ({"steps": [{"instances": 0, "hold": "1m"}]}, "a count from 1"),
        ({"steps": [{"instances": "101%", "hold": "1m"}]}, "a share up to 100%"),
        ({"steps": [{"instances": 1}]}, "a duration, or `manual`"),
        ({"steps": [{"instance": 1}]}, "unknown key 'instance'"),
        ({"compare_errors": {"haproxy": True}}, "needs `drain.method: haproxy`"),
        ({"compare_errors": {"haproxy": False}}, "needs `haproxy: true` or `prometheus`"),
        (
            {"compare_errors": {"prometheus": {"url": URL, "requests": "a", "errors": "b"}}},
            "must pick one version",
        ),
        ({"checks": [{"http": "judge"}]}, "must be an http or https URL"),
        ({"checks": [{"http": URL, "max": 1}]}, "takes no min, max"),
        (query("up"), "needs `min` or `max`"),
        (query("up", min=2, max=1), "is above `max`"),
        (query("${app}_total", max=1), "must be inside quotes"),
        (query('up{v="$canary_versoin"}', max=1), "did you mean 'canary_version'"),
    ],
)
def test_what_is_refused(canary, says):
    with pytest.raises(FileError, match=says):
        app_spec(canary={"steps": [MANUAL], **canary})


def test_a_variable_is_text_even_in_a_regular_expression():
    text = """label_replace(up{a="$app", b=~ '${app}-.*'}, "c", "$1", "d", "(.*)") # "$other\""""
    filled = """label_replace(up{a="a.b", b=~ 'a[.]b-.*'}, "c", "$1", "d", "(.*)") # "$other\""""
    assert promql.fill(text, {"app": "a.b"}) == filled
