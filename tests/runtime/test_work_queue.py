from changeover.runtime.work_queue import WorkQueue


async def test_news_does_not_wait_behind_a_sweep_and_the_sweep_misses_nothing():
    queue, names = WorkQueue(lambda: 0), [f"app-{number}" for number in range(1000)]
    queue.sweep(names)
    taken = await queue.due(100)
    queue.soon("news")
    taken += await queue.due(100)
    assert "news" in taken

    for _ in range(20):
        queue.soon("news")
        taken += await queue.due(100)
    assert [name for name in taken if name != "news"] == names
