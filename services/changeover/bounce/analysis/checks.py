"""What a check's answer says of a canary. Pure."""

import math
from collections.abc import Collection

from changeover import api

Evidence = api.Evidence

_USUAL_MAX_FAILURES = 3
_RESULTS = {
    "pass": Evidence.RESULT_PASSING,
    "wait": Evidence.RESULT_UNDECIDED,
    "fail": Evidence.RESULT_FAILED,
}


def of_values(check: api.CanaryCheck, values: Collection[float], failures: int) -> Evidence:
    """`failures` is how many looks in a row were out of bounds before this one."""
    numbers = [value for value in values if not math.isnan(value)]
    if numbers and check.HasField("max") and max(numbers) > check.max:
        breach = f"{max(numbers):g} is above {check.max:g}"
    elif numbers and check.HasField("min") and min(numbers) < check.min:
        breach = f"{min(numbers):g} is below {check.min:g}"
    elif not numbers or len(numbers) < len(values):
        return undecided("the query gave NaN" if values else "the query has no data", failures)
    else:
        nearest = max(numbers) if check.HasField("max") else min(numbers)
        return Evidence(result=Evidence.RESULT_PASSING, message=f"{nearest:g} is within bounds")
    failures, most = failures + 1, check.max_failures or _USUAL_MAX_FAILURES
    return Evidence(
        result=Evidence.RESULT_FAILED if failures >= most else Evidence.RESULT_UNDECIDED,
        message=f"{breach} ({failures} of {most} looks in a row)",
        failures=failures,
    )


def of_verdict(verdict: str, message: str) -> Evidence:
    because = f": {message[:300]}" if message else ""
    return Evidence(result=_RESULTS[verdict], message=f"the judge says {verdict}{because}")


def undecided(why: str, failures: int = 0) -> Evidence:
    return Evidence(result=Evidence.RESULT_UNDECIDED, message=why, failures=failures)
