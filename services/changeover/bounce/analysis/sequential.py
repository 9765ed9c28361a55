"""A sequential test of whether a canary fails more of its requests than the stable version. Pure.

If both fail alike, each new error falls on the canary with the canary's share of that look's
requests, whatever the error rate is and however it moves. If the canary's rate is r times the
other's, the chance is larger by a known amount. The ratio of the two likelihoods, averaged over
several r, is a martingale with a mean of 1 for a good canary. So by Ville's inequality it ever
reaches 100 with a chance of at most 1%, however often it is looked at.
"""

import math
from typing import NamedTuple

from changeover import api
from changeover.specs.predicates import copy_of

_TIMES_WORSE = (2, 4, 8, 16, 64, 256)
_FAILING_RATIO = 100
# A canary that looks worse, though not yet beyond doubt, has to show more requests to pass.
_SUSPECT_RATIO, _SUSPECT_REQUESTS_FACTOR = 3, 10


class Traffic(NamedTuple):
    """One version's requests over some time, and how many of them failed."""

    requests: float = 0
    errors: float = 0

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(self.requests + other.requests, self.errors + other.errors)


class Look(NamedTuple):
    """What each version met between two readings of one source."""

    canary: Traffic = Traffic()
    stable: Traffic = Traffic()

    def plus(self, other: "Look") -> "Look":
        return Look(self.canary.plus(other.canary), self.stable.plus(other.stable))

    @property
    def has_both(self) -> bool:
        return bool(self.canary.requests and self.stable.requests)


def add(counts: api.ErrorCounts, look: Look) -> api.ErrorCounts:
    """A look in which only one side had requests compares nothing, and is not counted."""
    counts = copy_of(counts)
    if not look.has_both:
        return counts
    canary, stable = (Traffic(each.requests, min(each.errors, each.requests)) for each in look)
    share = canary.requests / (canary.requests + stable.requests)
    before = counts.log_ratios or [0.0] * len(_TIMES_WORSE)
    counts.log_ratios[:] = [
        so_far
        + canary.errors * math.log(r)
        - (canary.errors + stable.errors) * math.log1p(share * (r - 1))
        for so_far, r in zip(before, _TIMES_WORSE, strict=True)
    ]
    counts.canary_requests += canary.requests
    counts.canary_errors += canary.errors
    counts.stable_requests += stable.requests
    counts.stable_errors += stable.errors
    return counts


def totals(counts: api.ErrorCounts) -> Look:
    return Look(
        Traffic(counts.canary_requests, counts.canary_errors),
        Traffic(counts.stable_requests, counts.stable_errors),
    )


def is_worse(counts: api.ErrorCounts) -> bool:
    return _reaches(counts, _FAILING_RATIO)


def is_still_worse(before: api.ErrorCounts, now: api.ErrorCounts) -> bool:
    """For a source that reads each task at a different moment, as Prometheus does.

    An outage may then show on the canary a look earlier. So the canary's earlier errors must also
    stand out against the stable version's later ones.
    """
    staggered = Look(totals(before).canary, totals(now).stable)
    return is_worse(now) and is_worse(add(api.ErrorCounts(), staggered))


def judge(counts: api.ErrorCounts, min_requests: int, has_failed: bool) -> api.Evidence:
    canary, stable = totals(counts)
    numbers = f"the canary failed {_described(canary)}, and the stable version {_described(stable)}"
    is_suspect = _reaches(counts, _SUSPECT_RATIO)
    if has_failed:
        return api.Evidence(result=api.Evidence.RESULT_FAILED, message=numbers)
    if min(canary.requests, stable.requests) < min_requests:
        doubt = f"too little traffic, as each version needs {min_requests} requests"
    elif is_worse(counts) or (
        is_suspect and canary.requests < _SUSPECT_REQUESTS_FACTOR * min_requests
    ):
        doubt = "the canary may be worse, and more requests will tell"
    else:
        return api.Evidence(result=api.Evidence.RESULT_PASSING, message=numbers)
    return api.Evidence(result=api.Evidence.RESULT_UNDECIDED, message=f"{doubt}: {numbers}")


def _reaches(counts: api.ErrorCounts, ratio: float) -> bool:
    most = math.log(ratio * len(_TIMES_WORSE))  # One term of this size is enough by itself.
    total = sum(math.exp(min(each, most + 1)) for each in counts.log_ratios)
    return total >= ratio * len(_TIMES_WORSE)


def _described(traffic: Traffic) -> str:
    rate = f" ({traffic.errors / traffic.requests:.1%})" if traffic.requests else ""
    return f"{traffic.errors:.0f} of {traffic.requests:.0f} requests{rate}"
