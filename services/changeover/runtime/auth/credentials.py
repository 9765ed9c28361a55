"""The tokens that come from files: the admin's, and one for each service."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from changeover.internal.v1.config_pb2 import Config, ServiceConfig
from changeover.runtime.auth.roles import ADMIN, Identity
from changeover.runtime.config.home import Home, SetupError, read_token
from changeover.runtime.config.loading import service_config
from changeover.runtime.wire import SERVICES


@dataclass(frozen=True)
class Credentials:
    """One service's own token, and the tokens that it accepts without asking."""

    token: str = field(repr=False)  # What this service shows to its peers.
    known: Mapping[str, Identity]  # By digest.

    @classmethod
    def of(cls, service: str, config: Config, home: Home) -> "Credentials":
        """Tokens that the config says nothing of are kept in the home, and made if missing."""

        def token_of(name: str, settings: Config | ServiceConfig) -> str:
            if settings.token_file:
                return read_token(Path(settings.token_file))
            file = home.token_file if name == ADMIN else home.folder("credentials") / name
            home.create_token(file)
            return read_token(file)

        known: dict[str, Identity] = {}
        for name in (ADMIN, *SERVICES):
            settings = config if name == ADMIN else service_config(config, name)
            digest = settings.token_sha256 or digest_of(token_of(name, settings))
            if digest in known:
                raise SetupError(f"{known[digest].name} and {name} must not share a token")
            known[digest] = Identity(name, name)
        token = token_of(service, service_config(config, service))
        if digest_of(token) not in known or known[digest_of(token)].name != service:
            raise SetupError(f"services.{service}.token_sha256 is not that of its token_file")
        return cls(token, known)


def digest_of(token: str) -> str:
    """Tokens are long and random, so a quick hash hides them as well as a slow one."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
