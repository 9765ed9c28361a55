"""The folder that holds a deployment's token, state and addresses on this machine."""

import contextlib
import fcntl
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from changeover.runtime.wire import SERVICES


class SetupError(Exception):
    """Something about this machine keeps a service from starting."""


@dataclass(frozen=True)
class Registration:
    """Where a running process can be reached."""

    pid: int
    address: str = ""
    metrics: str = ""
    tls: dict[str, str] | None = None  # The files that a client on this machine needs.


def process_name(service: str, replica: int) -> str:
    return service if replica == 1 else f"{service}.{replica}"


@dataclass(frozen=True)
class Home:
    """The folder that CHANGEOVER_HOME names."""

    path: Path

    @classmethod
    def from_environment(cls) -> "Home":
        if chosen := os.environ.get("CHANGEOVER_HOME"):
            return cls(Path(chosen).expanduser().absolute())
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return cls(Path(state).absolute() / "changeover")

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    @property
    def up_config_file(self) -> Path:
        return self.path / "run" / "config.json"

    def folder(self, name: str) -> Path:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.path / name).mkdir(mode=0o700, exist_ok=True)
        return self.path / name

    def create_token(self, file: Path) -> None:
        """Unless there is one. Services that start together all end up with the same."""
        if file.exists():
            return
        with tempfile.NamedTemporaryFile("w", dir=self.folder("run")) as draft:  # Mode 0600.
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, file)

    @contextlib.contextmanager
    def register(self, name: str, registration: Registration) -> Iterator[None]:
        """Be the one process of this name here. The lock goes with the process, however it ends."""
        with (self.folder("run") / f"{name}.json").open("a") as file:
            for _ in range(20):  # `running` holds the lock for an instant when it looks.
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
            else:
                other = "`changeover up`" if name == "up" else f"{name} service"
                raise SetupError(f"another {other} is running on {self.path}")
            file.truncate(0)
            json.dump(asdict(registration), file)
            file.flush()
            yield

    def processes(self, service: str) -> list[str]:
        """The names of its replicas that have ever run here."""
        others = sorted(file.stem for file in self.path.glob(f"run/{service}.*.json"))
        return [service, *others]

    def running_services(self) -> list[str]:
        """The names of their processes, in port order."""
        return [name for each in SERVICES for name in self.processes(each) if self.running(name)]

    def last_registration(self, name: str) -> Registration | None:
        try:
            return Registration(**json.loads((self.path / "run" / f"{name}.json").read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def running(self, name: str) -> Registration | None:
        """Judged by the lock, never by a pid, which may have been reused."""
        try:
            with (self.path / "run" / f"{name}.json").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return self.last_registration(name)
        except FileNotFoundError:
            pass
        return None


def read_token(file: Path) -> str:
    try:
        return checked_token(file.read_text(encoding="utf-8-sig", errors="replace"), str(file))
    except FileNotFoundError:
        raise SetupError(f"there is no token at {file}; `changeover up` creates one") from None


def checked_token(text: str, source: str) -> str:
    token = text.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise SetupError(f"{source} must hold one line of ASCII: the token")
    return token
