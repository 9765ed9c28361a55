"""`floors` prints the lowest versions allowed, as pip constraints. `check` tries what is installed.

It runs in an environment that has none of the test libraries.
"""

import importlib
import pkgutil
import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"

# botocore drops whatever its models lack, so a safeguard that reads one of these would see nothing.
_AWS_FIELDS = [
    ("autoscaling", "InstancesDistribution", "DistributionSegments"),
    ("autoscaling", "AutoScalingGroup", "Operator"),
    ("ec2", "ResponseLaunchTemplateData", "SecondaryInterfaces"),
]


def floors():
    """By name, for a plain install and for PostgreSQL."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    found = {}
    for each in (*project["dependencies"], *project["optional-dependencies"]["postgresql"]):
        parts = re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)(?:,.*)?", each)
        assert parts, f"{each} has no floor"
        found[parts[1]] = parts[2]
    return found


def check():
    """What the demo does not reach: the other drivers, PostgreSQL and AWS."""
    import botocore.session

    import changeover

    for module in pkgutil.walk_packages(changeover.__path__, "changeover."):
        if not module.name.endswith(("__main__", "migrations.env")):  # These run when imported.
            importlib.import_module(module.name)
    for service, shape, field in _AWS_FIELDS:
        model = botocore.session.get_session().get_service_model(service)
        assert field in model.shape_for(shape).members, f"boto3 does not know {shape}.{field}"


if __name__ == "__main__":
    if sys.argv[1] == "floors":
        print("\n".join(f"{name}=={version}" for name, version in floors().items()))
    else:
        check()
