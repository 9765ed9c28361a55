"""Variables in Prometheus queries. They stand only inside quoted strings, so they stay text."""

import re
from collections.abc import Collection, Mapping

import re2

from changeover.specs.text import suggestion
from changeover.specs.validation import Problems

_LONGEST_QUERY = 8192
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}|\$([A-Za-z_]\w*)")
# A comment; or a string, with the operator before it if that makes it a regular expression.
_TOKEN = re2.compile(r"""#[^\n]*|([=!]~\s*)?("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)""")


def check(query: str, known: Collection[str], field: str, problems: Problems) -> set[str]:
    """Returns the variables that it uses."""
    problems.require(query.strip(), field, "is required")
    problems.text(field, query, _LONGEST_QUERY)
    query = query[:_LONGEST_QUERY]
    for name in sorted(_variables_in(_TOKEN.sub(" ", query))):
        problems.add(field, f'${name} must be inside quotes, as in {{label="${name}"}}')
    used = {name for token in _TOKEN.finditer(query) for name in _variables_in(token[2] or "")}
    for name in sorted(used.difference(known)):
        hint = suggestion(name, known) or f"; there are {', '.join(known)}"
        problems.add(field, f"there is no variable ${name}{hint}")
    return used


def fill(query: str, values: Mapping[str, str]) -> str:
    """The values are names: of their characters, only a dot means anything, and only in a regex."""

    def fill_token(token: re.Match[str]) -> str:
        def value_of(variable: re.Match[str]) -> str:
            value = values[variable[1] or variable[2]]
            return value.replace(".", "[.]") if token[1] else value

        return _VARIABLE.sub(value_of, token[0]) if token[2] else token[0]

    return str(_TOKEN.sub(fill_token, query))


def _variables_in(text: str) -> set[str]:
    return {braced or bare for braced, bare in _VARIABLE.findall(text)}
