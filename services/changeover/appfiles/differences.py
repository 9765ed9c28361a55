"""How two specs of an app differ, by the keys of its file."""

import re
from typing import Any

from changeover import api
from changeover.appfiles.native import document_of
from changeover.specs.redaction import REDACTED, redacted

# Limits, among settings that may otherwise hold anything.
_POD_LIMIT = re.compile(r"pod_template\.spec\.(\w+\[\d+\]\.)?resources\.(limits|requests)\..+")
_DOCKER_LIMIT = re.compile(r"(memory[a-z-]*|cpu[a-z-]*|shm-size|pids-limit|ulimit)=.*")
_OPENED_LISTS = ("pod_template.", "container.parameters")


def differences(
    before: api.AppSpec, after: api.AppSpec, show_secrets: bool = False
) -> list[api.Difference]:
    """They end up in the logs of pipelines, so they say that a secret changed, and not to what."""
    old, new = _flattened(document_of(before)), _flattened(document_of(after))
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    if not show_secrets:
        old, new = _without_secrets(old, before), _without_secrets(new, after)
    return [
        api.Difference(field=key, before=old.get(key, ""), after=new.get(key, ""))
        for key in changed
    ]


def _without_secrets(flat: dict[str, str], spec: api.AppSpec) -> dict[str, str]:
    public = _flattened(document_of(redacted(spec)))
    return {
        key: value if _is_a_limit(key, value) else public.get(key, REDACTED)
        for key, value in flat.items()
    }


def _is_a_limit(key: str, value: str) -> bool:
    if key.startswith("container.parameters["):
        return bool(_DOCKER_LIMIT.fullmatch(value))
    return bool(_POD_LIMIT.fullmatch(key))


def _flattened(value: Any, path: str = "") -> dict[str, str]:
    if isinstance(value, dict):
        parts = {f"{path}.{key}" if path else key: each for key, each in value.items()}
    elif isinstance(value, list) and path.startswith(_OPENED_LISTS):
        parts = {f"{path}[{index}]": each for index, each in enumerate(value)}
    else:
        return {path: str(value).lower() if isinstance(value, bool) else str(value)}
    if not parts and path.startswith(_OPENED_LISTS):  # `emptyDir: {}` says something.
        return {path: str(value)}
    return {key: text for at, each in parts.items() for key, text in _flattened(each, at).items()}
