"""An `async def` test runs on virtual time, unless it is marked `real_time`."""

import asyncio
import inspect
import os

import async_solipsism
import pytest
from hypothesis import HealthCheck, settings

# Commands fit their output to it even in a pipe, and pytest's workers are started with it set.
os.environ.pop("COLUMNS", None)

pytest.register_assert_rewrite(
    "tests.cluster.contract", "tests.compatibility.promises", "tests.simulation"
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_time: needs real sockets or processes")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    real = pyfuncitem.get_closest_marker("real_time")
    with asyncio.Runner(loop_factory=None if real else async_solipsism.EventLoop) as runner:
        runner.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in wanted}))
    return True
