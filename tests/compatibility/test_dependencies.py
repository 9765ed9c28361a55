"""A plain install declares what the product imports, and nothing more."""

import ast
import sys
from importlib import metadata

from tests.compatibility.dependencies import floors
from tests.end_to_end.deployment import ROOT

# botocore's version is boto3's to choose, and the type stubs are read only by mypy.
_UNDECLARED = ("changeover", "botocore", "types_boto3_")


def imported():
    for file in (ROOT / "services").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_the_imported_ones():
    providers = metadata.packages_distributions()
    declared = {name.lower() for name in floors()}
    used = set()
    for module in set(imported()) - sys.stdlib_module_names:
        if not module.startswith(_UNDECLARED):
            found = declared & {name.lower().replace("_", "-") for name in providers[module]}
            assert found, f"{module} is imported, and not declared"
            used |= found
    assert used == declared - {"tzdata"}  # zoneinfo reads it where the system has no zones.
