"""What an app may ask of HAProxy, and how its servers are kept in HAProxy's configuration."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from changeover.bounce.traffic.balancer import BalancerError
from changeover.bounce.traffic.haproxy_file import ServerFile
from changeover.yamlfiles.documents import FileError
from tests.simulation.world import app_spec

ONE = {"web.0123456789ab": "10.0.0.1:80 check"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("ssl; shutdown frontend web", "cannot hold 'ssl;'"),
        ("ssl # verify none", "cannot hold '#'"),
        ('crt "$HOME"', "cannot hold"),
        ("id 7", "`id` is for changeover to decide"),
        ("on-marked-down shutdown-sessions", "would cut the connections"),
        ("port {port1}", "none of the task's ports"),
    ],
)
def test_server_options_are_only_options(options, message):
    with pytest.raises(FileError, match=message):
        app_spec(haproxy_server_options=options)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_only_the_lines_under_the_marker_change(tmp_path, ending):
    lines = [
        b"# caf\xe9",
        b"backend web # ours",
        b"\t# changeover: servers of web",
        b"\tserver a :1",
    ]
    real, link = tmp_path / "real.cfg", tmp_path / "link.cfg"
    real.write_bytes(ending.join(lines))
    real.chmod(0o640)
    link.symlink_to(real)
    file = ServerFile(str(link), "web", "web")

    file.write(ONE)
    ours = b"\tserver web.0123456789ab 10.0.0.1:80 check"
    assert real.read_bytes() == ending.join([*lines[:3], ours, lines[3]])
    assert file.read() == ONE
    file.write({})
    assert real.read_bytes() == ending.join(lines)
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert (sorted(tmp_path.iterdir()), link.is_symlink()) == ([link, real], True)


@pytest.mark.parametrize(
    "text",
    [
        "backend web\n",
        "backend web\n  # changeover: servers of web2\n",
        "backend web\nbackend api\n  # changeover: servers of web\n",
        "frontend web\n  # changeover: servers of web\n",
    ],
)
def test_a_file_without_the_marker_in_the_backend_is_left_alone(tmp_path, text):
    (path := tmp_path / "a.cfg").write_text(text)
    with pytest.raises(BalancerError, match="needs the line `# changeover: servers of web`"):
        ServerFile(str(path), "web", "web").write(ONE)
    assert path.read_text() == text


def test_what_is_not_a_file_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for name, message in (("fifo", "not a configuration file"), ("none", "no such file")):
        with pytest.raises(BalancerError, match=message):
            ServerFile(str(tmp_path / name), "web", "web").read()


def test_apps_that_share_a_file_lose_none_of_each_others_lines(tmp_path):
    apps, path = [f"app{number}" for number in range(8)], tmp_path / "a.cfg"
    path.write_text("listen all\n" + "".join(f"# changeover: servers of {app}\n" for app in apps))
    files = {app: ServerFile(str(path), app, "all") for app in apps}
    with ThreadPoolExecutor(len(apps)) as threads:
        list(threads.map(lambda app: files[app].write({f"{app}.0123456789ab": ":1"}), apps))
    assert [list(files[app].read()) for app in apps] == [[f"{app}.0123456789ab"] for app in apps]
