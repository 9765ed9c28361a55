import asyncio
import time

import pytest

from changeover.runtime.serving.stalls import Stalls


@pytest.mark.real_time
async def test_a_stall_is_measured_both_by_the_clock_and_by_the_cpu_that_it_used():
    stalls = Stalls()
    running = asyncio.create_task(stalls.run())
    await asyncio.sleep(0)
    until = time.thread_time() + 0.3
    while time.thread_time() < until:
        pass
    while not (found := [gauge.samples[0].value for gauge in stalls.collect()])[0]:
        await asyncio.sleep(0.01)
    running.cancel()
    assert found[0] >= 0.19
    assert found[1] >= 0.3
