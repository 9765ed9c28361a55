"""The folder that each release has under `releases/`, and what is in it."""

import gzip
import json
import os
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from changeover.appfiles.loading import load

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Release:
    """What a release promised and what it stored, as `record.py` wrote it down."""

    folder: Path

    def __str__(self):
        return self.folder.name

    def read(self, name):
        data = (self.folder / name).read_bytes()
        return gzip.decompress(data) if name.endswith(".gz") else data

    def write(self, name, data):
        packed = gzip.compress(data, mtime=0) if name.endswith(".gz") else data
        (self.folder / name).write_bytes(packed)

    def gone_from(self, name, today):
        """The lines of one of its lists that today's list lacks."""
        return sorted(set(self.read(name).decode().splitlines()) - today)

    def write_list(self, name, lines):
        self.write(name, "".join(f"{line}\n" for line in sorted(lines)).encode())

    def story(self):
        return json.loads(self.read("story.json.gz"))

    def entries(self):
        """The apps and budgets of the files that it deployed, as they read today."""
        files = self.folder / "files"
        with mock.patch.dict(os.environ, PAASTA_SYSTEM_CONFIG_DIR=str(files / "paasta")):
            own, paasta = load([str(files / "apps")]), load([], files / "soa")
        assert not paasta.failures
        return [entry.message for entry in (*own.entries, *paasta.entries)]


RELEASES = [Release(folder) for folder in sorted((HERE / "releases").iterdir())]
