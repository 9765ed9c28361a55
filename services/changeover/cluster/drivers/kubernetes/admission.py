"""What Kubernetes asks of a pod beyond what its task's spec says, for placement to allow for.

Webhooks and LimitRanges enlarge a pod only as it is made, so that is learnt from each version's
pods. A quota is read if we have the right, and otherwise learnt from its refusals.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from changeover import api
from changeover.cluster.drivers.kubernetes import names
from changeover.cluster.drivers.kubernetes.pod_status import Note, has_finished, was_turned_away
from changeover.runtime.clock import Clock
from changeover.specs.clusters import POD_SLOTS, version_key
from changeover.specs.pods import HOST_PORT, LIMITS, Json, amounts_in, limits_of, takes_of
from changeover.specs.resources import amounts_of
from changeover.specs.units import MINUTE

# What no running pod bears out is then forgotten, so that the next launch finds out afresh.
_REMEMBERED_FOR = MINUTE
_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: (\S+), limited: (\S+)")
_COUNTED = ("cpu", "memory", "ephemeral-storage", POD_SLOTS)
_OTHERS = ""  # In place of an app, for the pods in the namespace that are not tasks.


@dataclass
class _Version:
    """What has been learnt of one version of an app."""

    overhead: Counter[str] = field(default_factory=Counter)
    affinity: Json = field(default_factory=dict)
    refused_until: dict[str, int] = field(default_factory=dict)  # By node.
    pods: int = 0
    kept_until: int = 0  # If it has no pods.


@dataclass(frozen=True)
class _Charge:
    """What a pod counts for against the namespace's quotas."""

    app: str
    version: str
    amounts: Counter[str]


class Admission:
    """The namespace's quotas, and each version's needs."""

    def __init__(self, clock: Clock, review_at: Callable[[int], None]) -> None:
        """`review_at` is told of each time from which `report` may give something new."""
        self._clock = clock
        self._review_at = review_at
        self._versions = defaultdict[str, _Version](_Version)
        self._charges: dict[str, _Charge] = {}  # By pod.
        self._used = defaultdict[str, Counter[str]](Counter)  # By app.
        self._hard: dict[str, dict[str, int]] = {}  # By quota.
        self._learnt: dict[tuple[str, str, str], tuple[api.Quota, int]] = {}  # And until when.

    def see_quota(self, name: str, found: Json | None) -> None:
        spec = found.get("spec", {}) if found else {}
        # One with a scope counts only some pods, so it is left to its refusals.
        is_scoped = spec.get("scopes") or spec.get("scopeSelector")
        given = {} if is_scoped else spec.get("hard", {})
        hard = _amounts({key: value for key, value in given.items() if _is_counted(key)})
        if hard != self._hard.pop(name, {}):
            self._learnt = {key: each for key, each in self._learnt.items() if key[0] != name}
            self._review_at(0)
        if hard:
            self._hard[name] = hard

    def see_pod(self, name: str, found: Json | None, note: Note | None) -> None:
        """Of any pod in the namespace but a placeholder. `note` is there if it is a task's."""
        charge = _charge_of(found, note) if found else None
        if found and note and charge:
            self._learn_from(found, note, charge, is_new=name not in self._charges)
        if found and has_finished(found):
            charge = None
        if charge != (before := self._charges.get(name)):
            if before:
                self._count(self._charges.pop(name), -1)
            if charge:
                self._count(self._charges.setdefault(name, charge), 1)

    def see_refusal(self, assignment: api.Assignment, message: str) -> None:
        if not (match := _EXCEEDED.search(message)):
            return
        task, own = assignment.task, amounts_of(assignment.spec.resources) | {POD_SLOTS: 1000}
        asked, used, hard = (_amounts(_pairs(text)) for text in match.groups()[1:])
        version = self._remember(version_key(task.app, task.version))
        for resource, amount in asked.items():
            if amount > own.get(resource, 0):
                version.overhead[resource] = amount - own.get(resource, 0)
            limit = self._used[task.app][resource] + hard[resource] - used[resource]
            quota = api.Quota(name=match[1], resource=resource, limit=limit, app=task.app)
            self._learnt[quota.name, resource, task.app] = quota, version.kept_until

    def see_affinity(self, task: api.Task, affinity: Json) -> None:
        """Of the claims in its pod template."""
        self._remember(version_key(task.app, task.version)).affinity = affinity

    def affinity_of(self, version: str) -> Json:
        return self._versions[version].affinity if version in self._versions else {}

    def overhead_of(self, version: str) -> Counter[str]:
        return self._versions[version].overhead if version in self._versions else Counter()

    def host_ports(self) -> set[str]:
        overheads = (version.overhead for version in self._versions.values())
        return {name for overhead in overheads for name in overhead if name.startswith(HOST_PORT)}

    def report(self) -> api.Admission:
        self._forget_what_is_old()
        report = api.Admission(quotas=[quota for quota, _ in self._learnt.values()])
        for name, hard in sorted(self._hard.items()):
            for resource, amount in sorted(hard.items()):
                limit = amount - self._used[_OTHERS][resource]
                report.quotas.add(name=name, resource=resource, limit=limit)
        limited = {quota.resource for quota in report.quotas}
        for key, version in self._versions.items():
            overhead = {
                name: amount
                for name, amount in version.overhead.items()
                if name in limited or not name.startswith(LIMITS)
            }
            if overhead or version.affinity or version.refused_until:
                needs = report.needs[key]
                needs.overhead.update(overhead)
                needs.affinity.update(version.affinity)
                needs.refused_hosts.extend(version.refused_until)
        return report

    def _learn_from(self, pod: Json, note: Note, charge: _Charge, is_new: bool) -> None:
        if was_turned_away(pod):
            version = self._remember(charge.version)
            version.refused_until[pod["spec"]["nodeName"]] = version.kept_until
        elif has_finished(pod) or not is_new:
            return
        overhead = charge.amounts - Counter({**note.amounts, POD_SLOTS: 1000})
        if overhead != self._versions[charge.version].overhead:
            self._remember(charge.version).overhead = overhead

    def _count(self, charge: _Charge, sign: int) -> None:
        used = self._used[charge.app]
        (used.update if sign > 0 else used.subtract)(charge.amounts)
        if not used[POD_SLOTS]:
            del self._used[charge.app]
        if charge.app == _OTHERS:
            self._review_at(0)
            return
        version = self._versions[charge.version]
        version.pods += sign
        if not version.pods:
            self._remember(charge.version)

    def _remember(self, key: str) -> _Version:
        self._versions[key].kept_until = self._clock() + _REMEMBERED_FOR
        self._review_at(0)
        return self._versions[key]

    def _forget_what_is_old(self) -> None:
        now = self._clock()
        self._learnt = {key: each for key, each in self._learnt.items() if each[1] > now}
        times = [until for _, until in self._learnt.values()]
        for key, version in list(self._versions.items()):
            version.refused_until = {n: at for n, at in version.refused_until.items() if at > now}
            times += [*version.refused_until.values(), version.kept_until]
            if not version.pods and version.kept_until <= now:
                del self._versions[key]
        if later := [time for time in times if time > now]:
            self._review_at(min(later))


def is_over_quota(refusal: str) -> bool:
    return "exceeded quota" in refusal


def _charge_of(pod: Json, note: Note | None) -> _Charge:
    amounts = takes_of(pod["spec"]) + limits_of(pod["spec"])
    amounts[POD_SLOTS] = 1000
    if note is None:
        return _Charge(_OTHERS, "", amounts)
    version = pod["metadata"]["labels"].get(names.VERSION_LABEL, "")
    return _Charge(note.app, version_key(note.app, version), amounts)


def _is_counted(resource: str) -> bool:
    """Whether it is something that running pods use up."""
    is_request = resource.startswith("requests.") and resource != "requests.storage"
    return is_request or resource.removeprefix(LIMITS) in _COUNTED


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in text.split(","))


def _amounts(quantities: Json) -> dict[str, int]:
    """A quota's resource list, under our names and in our units."""
    amounts: dict[str, int] = {}
    for resource, quantity in quantities.items():
        prefix = LIMITS if resource.startswith(LIMITS) else ""
        bare = resource.removeprefix(LIMITS).removeprefix("requests.").removeprefix("count/")
        amounts |= {prefix + name: n for name, n in amounts_in({bare: quantity}).items()}
    return amounts
