"""Tells the checker what the engine does and what the services store."""

from changeover import api
from tests.simulation.engine import Engine


class WitnessedEngine(Engine):
    def __init__(self, checker, *arguments):
        super().__init__(*arguments)
        self._checker = checker

    def add_host(self, name, cpus=8, **rest):
        self._checker.host_cpus[name] = cpus
        self._checker.host_zones[name] = rest.get("zone", name)
        super().add_host(name, cpus, **rest)

    def set_reachable(self, host, reachable):
        self._checker.host_is(host, reachable)
        super().set_reachable(host, reachable)
        for process in self.live(host=host):
            self._show(process)

    def change(self, process, *arguments, **options):
        super().change(process, *arguments, **options)
        self._show(process)

    def exit(self, process, status):
        if process.is_live:
            self._checker.one_offs.exited(process.task.id, status)
        super().exit(process, status)

    def _show(self, process):
        self._checker.saw(
            process.task.id,
            healthy=process.health == api.Task.HEALTH_HEALTHY,
            failing=process.health == api.Task.HEALTH_FAILING,
            ended=not process.is_live,
        )

    def _start(self, assignment):
        self._checker.launched(assignment.task, assignment.spec.env.get("BUILD"))
        super()._start(assignment)

    def _on_kill(self, kill):
        process = self.processes.get(kill.task_id)
        was_running = process and process.is_live and process.signalled_at is None
        super()._on_kill(kill)
        if was_running and process.signalled_at is not None:
            self._checker.signalled(kill.task_id)

    def _on_destroy(self, destroy):
        super()._on_destroy(destroy)
        if destroy.reservation.id not in self.reservations.get(destroy.host, {}):
            self._checker.destroyed(destroy.reservation.id)


def witness_writes(checker, service, database):
    write = database.write

    async def witnessed(changes):
        await write(changes)
        checker.stored(service, changes)

    database.write = witnessed
