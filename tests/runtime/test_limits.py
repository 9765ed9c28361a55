"""The limits on an app that the manual states, at the limit and one past it."""

import pytest

from changeover.yamlfiles.documents import FileError
from tests.simulation.world import app_spec, read


@pytest.mark.parametrize(
    ("limit", "reader", "message"),
    [
        (100_000, lambda n: app_spec(instances=n), "instances: must be between 0 and 100000"),
        (128, lambda n: app_spec("a" * n), "name: must be at most 128"),
        (2**16, lambda n: app_spec(env={"A": "a" * n}), "must be at most 65536 bytes"),
        (4096, lambda n: app_spec(constraints=[["a", "LIKE", "a" * n]]), "at most 4096 bytes"),
        (32, lambda n: app_spec(constraints=[["a", "UNIQUE"]] * n), "must be at most 32"),
        (1000, lambda n: app_spec(dependencies=["a"] * n), "must be at most 1,000"),
        (3650, lambda n: app_spec(kill_grace=f"{n}d"), "must be at most ten years"),
    ],
)
def test_the_limit_is_allowed_and_one_more_is_refused(limit, reader, message):
    reader(limit)
    with pytest.raises(FileError, match=message):
        reader(limit + 1)


def test_a_short_regular_expression_that_compiles_to_a_huge_one_is_refused():
    with pytest.raises(FileError, match="pattern too large"):
        app_spec(constraints=[["a", "LIKE", r"\pL{1000}" * 5]])


def test_a_budget_names_only_so_many_apps():
    with pytest.raises(FileError, match="apps: must be at most 10,000"):
        read({"budget": "b", "apps": [f"a{n}" for n in range(10_001)]})
