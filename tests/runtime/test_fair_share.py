"""No user of a shared limit can take all of it."""

import asyncio
from collections import Counter

from changeover.runtime.fair_share import FairShare


async def test_each_user_leaves_room_for_the_next_and_no_slot_is_lost():
    slots, holding = FairShare(16), Counter()

    async def hold(user):
        async with slots.slot(user):
            holding[user] += 1
            await asyncio.Event().wait()

    for _ in range(2):  # The second time, after both holders and waiters were cancelled.
        holding.clear()
        holders = [asyncio.create_task(hold(user)) for user in "abc" for _ in range(100)]
        await asyncio.sleep(1)
        assert holding == {"a": 8, "b": 4, "c": 2}
        for holder in holders:
            holder.cancel()
        await asyncio.wait(holders)
