"""Writes the reference of error reasons."""

from changeover.runtime.reasons import REASONS
from tests.manual.markdown import opening, page, table

INTRODUCTION = """\
A failed call has a gRPC status code, a message for people, and a `google.rpc.ErrorInfo` in the
domain `changeover`. Its `reason` is one of these, and never changes its meaning. An error from gRPC
itself has no `ErrorInfo`: take the code's name as its reason. [The API](../api.md#conventions) says
which calls are safe to repeat, and has [a client that reads a reason](../api.md#node)."""


def render():
    blocks = opening("Error reasons", "services/changeover/runtime/reasons.py", INTRODUCTION)
    for subject, reasons in REASONS.items():
        rows = [(f"`{r.name}`", f"`{r.code.name}`", r.meaning, r.remedy) for r in reasons]
        blocks += [f"## {subject}", table(("Reason", "Code", "Means", "What to do"), rows)]
    return page(blocks)
