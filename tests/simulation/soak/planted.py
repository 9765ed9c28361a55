"""Faults to plant in the product, each with the rule that the checker should then find broken."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from changeover.bounce import service as bounce_service
from changeover.bounce.alerts import conditions
from changeover.bounce.apps import before_rollout, canary_steps, rollouts
from changeover.bounce.one_offs import step as one_off_step
from changeover.bounce.planning import snapshot
from changeover.bounce.traffic import sync
from changeover.offers.claims import Claims
from changeover.runtime.storage.store import Store
from changeover.sla import assessment, rules
from changeover.sla.approvals import Approvals
from changeover.sla.executor import Executor
from changeover.sla.gate import Gate
from changeover.sla.ledger import Ledger
from tests.simulation.soak import operator
from tests.simulation.soak.faults import Faults


class Fault(NamedTuple):
    plant: Callable
    breaks: str
    hint: int  # A seed that has shown it.


FAULTS = []


def breaks(rule, hint=0):
    return lambda plant: FAULTS.append(Fault(plant, rule, hint))


def only_apps(patch, are_wanted):
    """So that a fault which needs a rare kind of app shows within a few seeds."""
    draw = operator.draw_terms

    def draw_a_wanted_one(random, stateful):
        while not are_wanted((drawn := draw(random, stateful))[0]):
            pass
        return drawn

    patch.setattr(operator, "draw_terms", draw_a_wanted_one)


def only_actions(patch, *names):
    """Likewise, for one that needs a rare order of requests."""

    def do_one_of_them(self):
        return getattr(self, self._random.choice(names))(self._random.choice(list(self.intents)))

    patch.setattr(operator.Operator, "do_something", do_one_of_them)


@breaks("floor broken")
def a_permit_is_not_counted(patch):
    only_apps(patch, lambda terms: terms.surge == 0)
    patch.setattr(Ledger, "flags_of", lambda *_: 0)
    patch.setattr(rules.AppAvailability, "spend", lambda *_: None)


@breaks("floor broken")
def the_gate_ignores_min_uptime(patch):
    only_apps(patch, lambda terms: terms.min_uptime and terms.surge == 0)
    patch.setattr(assessment, "cutoff", lambda _, now: now)


@breaks("budget overspent")
def a_shared_budget_is_not_consulted(patch):
    patch.setattr(rules, "_budget", lambda *_: None)


@breaks("killed before its drain delay")
def a_kill_does_not_wait_for_traffic(patch):
    patch.setattr(Executor, "_reason_to_wait", lambda *_: None)


@breaks("launched before it was stored")
def nothing_waits_for_the_disk(patch):
    async def at_once(_):
        await asyncio.sleep(0.0001)  # Less than a write takes.

    patch.setattr(Store, "commit", at_once)
    patch.setattr(Store, "settle", at_once)


@breaks("surge exceeded")
def max_surge_is_off_by_one(patch):
    surge_of = snapshot.surge_of
    patch.setattr(snapshot, "surge_of", lambda spec: surge_of(spec) + 1)


@breaks("started without its data")
def a_slot_forgets_its_claim(patch):
    patch.setattr(Claims, "held_by", lambda *_: {})


@breaks("touched what is not ours")
def a_name_is_taken_for_ownership(patch):
    patch.setattr(bounce_service, "flags_of", lambda *_: 0)
    patch.setattr(Ledger, "is_stranger", lambda *_: False)


@breaks("short in two zones")
def the_zone_rule_is_not_consulted(patch):
    only_apps(patch, lambda terms: terms.one_zone_at_a_time and terms.surge == 0)
    patch.setattr(rules, "_zone", lambda *_: None)


@breaks("coordinator asked too soon")
def a_coordinator_is_asked_before_its_last_yes_shows(patch):
    only_apps(patch, lambda terms: terms.has_coordinator)
    patch.setattr(Approvals, "_approved_and_live", lambda *_: None)


@breaks("killed while it got traffic", hint=2)
def a_kill_does_not_wait_for_the_balancer(patch):
    only_apps(patch, lambda terms: terms.has_balancer)
    patch.setattr(
        sync, "_mark", lambda task, routing, _, mark=sync._mark: mark(task, routing, True)
    )


@breaks("going back was held")
def a_rollback_can_be_paused(patch):
    only_actions(patch, "apply", "_roll_back", "_steer")
    patch.setattr(rollouts, "is_going_back", lambda _: False)


@breaks("rejected version started")
def there_is_never_a_good_version_to_start_instead(patch):
    only_actions(patch, "_apply_bad", "_steer", "_scale")
    patch.setattr(rollouts, "last_good_version", lambda _: "")


@breaks("began in a freeze")
def a_rollout_does_not_look_for_a_freeze(patch):
    only_actions(patch, "apply", "_freeze")
    patch.setattr(snapshot, "replaces_a_good_version", lambda _: False)


@breaks("silent in trouble")
def an_app_raises_no_alert(patch):
    patch.setattr(conditions, "of_app", lambda *_: ())


@breaks("more canaries than the step", hint=3)
def a_step_starts_one_canary_too_many(patch):
    canaries_in = snapshot.canaries_in
    patch.setattr(snapshot, "canaries_in", lambda *arguments: canaries_in(*arguments) + 1)


@breaks("promoted unearned", hint=11)
def a_hold_ends_whatever_the_judge_says(patch):
    patch.setattr(canary_steps, "is_judged", lambda _: False)


@breaks("started unprepared", hint=3)
def a_rollout_does_not_wait_for_its_command(patch):
    patch.setattr(before_rollout, "is_awaited", lambda _: False)


@breaks("run twice", hint=23)
def a_one_off_that_failed_is_launched_again(patch):
    patch.setattr(one_off_step, "was_turned_away", lambda task: task and task.record().exit_status)


@breaks("floor broken", hint=13)
def the_gate_does_not_have_hosts_surveyed(patch):
    only_actions(patch, "apply")
    patch.setattr(Faults, "strike", lambda faults: faults._start(faults._lose_host()))

    async def at_once(_):
        pass

    patch.setattr(Gate, "survey_hosts", at_once)
