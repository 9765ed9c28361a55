"""Runs the installed `demo --keep`, and finds every file of the page, and a history, on it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from tests.end_to_end.viewer import Viewer  # noqa: E402

STATIC = ROOT / "services" / "changeover" / "web" / "static"
command = [Path(sys.executable).with_name("changeover"), "demo", "--keep", "--json"]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
    try:
        said = ""
        while "Ctrl-C" not in said:
            said = demo.stderr.readline()
            assert said, "the demo ended"
            print(said, end="", flush=True)
        url = demo.stderr.readline().split()[-1].partition("#")[0]
        home = Path(demo.stderr.readline().partition("CHANGEOVER_HOME=")[2].split()[0])
        viewer = Viewer(url).sign_in((home / "token").read_text())
        for file in filter(Path.is_file, STATIC.rglob("*")):
            served = viewer.request("GET", f"/{file.relative_to(STATIC)}").read()
            assert served == file.read_bytes(), f"{file.name} was not installed"
        marks = {row.get("kind") for row in viewer.first("timeline/web")["rows"].values()}
        assert marks >= {"KIND_DEPLOY", "KIND_DRAIN", "KIND_ROLLBACK"}
    finally:
        demo.send_signal(signal.SIGTERM)
    print(json.loads(demo.communicate()[0]))
assert demo.returncode == 0
assert not home.exists()
