"""Each release's state on PostgreSQL, in the schema that the release itself made there."""

import subprocess

import pytest

from tests.compatibility.promises import *  # noqa: F403
from tests.compatibility.release import RELEASES
from tests.compatibility.upgrade import config_for, postgres_program

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=str)


@pytest.fixture
def empty(url, tmp_path):
    return config_for(url, tmp_path)


@pytest.fixture
def stored(release, url, empty):
    command = [postgres_program("psql"), "--quiet", "--set=ON_ERROR_STOP=1", url]
    subprocess.run(command, input=release.read("postgresql.sql.gz"), check=True)
    return empty
