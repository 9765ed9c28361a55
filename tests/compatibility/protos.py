"""The protos as descriptor sets, and what buf says has broken since one was recorded."""

import json
import subprocess

from tests.end_to_end.deployment import BIN, ROOT, require

# Programs depend on the API's names and files. Stored records depend only on their encoding.
RULES = {"changeover/v1": "FILE", "changeover/internal": "WIRE"}


def _buf(*arguments, cwd):
    program = BIN / "buf" if (BIN / "buf").exists() else require("buf")
    return subprocess.run([program, *arguments], cwd=cwd, capture_output=True, text=True)


def build_descriptors(file, root=ROOT):
    done = _buf("build", "--exclude-source-info", "--output", file, cwd=root)
    assert done.returncode == 0, done.stdout + done.stderr


def breaks(recorded, current):
    found = []
    for path, rules in RULES.items():
        config = json.dumps({"version": "v2", "breaking": {"use": [rules]}})
        flags = ("--against", recorded, "--path", path, "--config", config)
        done = _buf("breaking", current, *flags, cwd=current.parent)
        assert done.returncode in (0, 100), done.stderr  # 100 means that it found something.
        found += done.stdout.splitlines()
    return found
