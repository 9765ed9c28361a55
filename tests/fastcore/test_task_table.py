import tracemalloc
from collections import Counter
from dataclasses import astuple
from random import Random

import pytest

from changeover import api
from changeover.fastcore import NEVER, Category, TaskFacts, TaskTable
from tests.fastcore.plain import PlainTable, Task

APPS, VERSIONS, HOSTS = ("a", "b"), ("1", "2"), ("h1", "h2", "h3")


def random_task(random):
    return Task(
        id=f"t{random.randrange(25)}",
        app=random.choice(APPS),
        version=random.choice(VERSIONS),
        host=random.choice(HOSTS),
        slot=random.randrange(8),
        created_at=random.randrange(4),
        healthy_since=random.choice([NEVER, *range(6)]),
        unreachable_since=random.choice([NEVER] * 8 + [1, 5]),
        flags=sum(1 << bit for bit in range(7) if random.random() < 0.15),
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_table_agrees_with_plain_python_after_every_change(seed):
    random, table, plain = Random(seed), TaskTable(), PlainTable()
    for _ in range(200):
        task, change = random_task(random), random.random()
        if change < 0.7:
            table.put(*astuple(task))
            plain.tasks[task.id] = task
        elif change < 0.9:
            table.remove(task.id)
            plain.tasks.pop(task.id, None)
        else:
            plain.draining_hosts ^= {task.host}
            table.set_host_draining(task.host, task.host in plain.draining_hosts)

        app, version, cutoff = task.app, task.version, random.randrange(-1, 7)
        tasks = [plain.tasks[task_id] for task_id in table.task_ids(app)]
        assert (len(table), len(tasks)) == (len(plain.tasks), len(plain.of(app)))
        available = [plain.is_available(task, cutoff) for task in tasks]
        assert [table.is_available(task.id, cutoff) for task in tasks] == available
        assert table.available(app, cutoff) == sum(available)
        assert table.next_warming(app, cutoff) == plain.next_warming(app, cutoff)
        assert table.categorize(app, cutoff) == [
            (plain.category(task, cutoff), task.healthy_since <= cutoff) for task in tasks
        ]
        assert table.unavailable_by_host(app, cutoff) == Counter(
            task.host for task in tasks if plain.category(task, cutoff) == Category.UNHAPPY
        )
        assert table.tally(app, version, cutoff) == plain.tally(app, version, cutoff)
        assert table.occupancy(app, version, ["t1"]) == plain.occupancy(app, version, ["t1"])
        assert table.count_by_version(app) == Counter(task.version for task in tasks)
        assert table.count_by_version(app, 3) == Counter(
            task.version for task in tasks if task.unreachable_since >= 3
        )
        question = (app, random.choice([version, None, "unknown"]), random.randrange(8), cutoff, 3)
        assert table.survey(*question) == plain.survey(*question)


def test_a_view_of_an_apps_tasks_is_left_alone_by_later_changes():
    def facts(task_id, slot):
        return TaskFacts(api.Task(id=task_id, app="a", slot=slot).SerializeToString())

    table, views = TaskTable(), []
    for change in (
        lambda: table.put_task(facts("x", 1)),
        lambda: table.put_task(facts("y", 2)),
        lambda: table.put_task(facts("x", 3)),
        lambda: table.remove("y"),
    ):
        change()
        views.append(table.tasks("a"))
    slots = [{name: task.slot for name, task in view.items()} for view in views]
    assert slots == [{"x": 1}, {"x": 1, "y": 2}, {"x": 3, "y": 2}, {"x": 3}]


def test_a_change_copies_nothing_once_the_views_have_gone():
    table = TaskTable()
    for number in range(2000):
        table.put_task(task := TaskFacts(api.Task(id=f"t{number}", app="a").SerializeToString()))
    assert len(table.tasks("a")) == 2000
    tracemalloc.start()
    table.put_task(task)
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most_bytes < 1000


def test_input_that_does_not_fit_is_an_error_and_changes_nothing():
    table = TaskTable()
    with pytest.raises(OverflowError):
        table.put("t", "a", "1", "h", 2**40, 0, 0, NEVER, 0)
    with pytest.raises(UnicodeEncodeError):
        table.put("\ud800", "a", "1", "h", 0, 0, 0, NEVER, 0)
    with pytest.raises(ValueError, match="negative"):
        table.survey("a", "1", -1, 0, 0)
    assert len(table) == 0
