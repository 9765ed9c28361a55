"""Finds a deployment: where its services listen, its token, and its certificates."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.config.home import Home, SetupError, checked_token, read_token
from changeover.runtime.config.loading import addresses_of, complete_config, read_config
from changeover.runtime.config.tls import Tls
from changeover.runtime.wire import SERVICES, addresses_from
from changeover.specs.validation import Problems, invalid


@dataclass(frozen=True)
class Location:
    """All that a client needs to reach one deployment."""

    addresses: dict[str, str]
    token: str = field(repr=False)
    tls: Tls | None


def locate(
    address: str | None = None,
    config_file: Path | None = None,
    token_file: Path | None = None,
    tls: Tls | None = None,
) -> Location:
    """Each argument falls back on its CHANGEOVER_ variable, and then on CHANGEOVER_HOME."""
    config_file = config_file or _path_in("CHANGEOVER_CONFIG")
    config = read_config(config_file)
    addresses, tls = find_services(address, config if config_file else None, tls)
    if not token_file and (token := os.environ.get("CHANGEOVER_TOKEN")):
        return Location(addresses, checked_token(token, "CHANGEOVER_TOKEN"), tls)
    usual = Path(config.token_file or Home.from_environment().token_file)
    return Location(
        addresses, read_token(token_file or _path_in("CHANGEOVER_TOKEN_FILE") or usual), tls
    )


def find_services(
    address: str | None, written: Config | None, tls: Tls | None
) -> tuple[dict[str, str], Tls | None]:
    """As `locate`, for a client that needs no token."""
    home = Home.from_environment()
    address = address or os.environ.get("CHANGEOVER_ADDRESS")
    config = read_config(None) if written is None else written
    complete_config(config, Problems())
    addresses, usual_tls = {name: addresses_of(config, name) for name in SERVICES}, Tls.of(config)
    if address:
        try:
            addresses = addresses_from(address)
        except ValueError as error:
            raise invalid("address", str(error)) from None
    elif written is None:
        if not home.running("up") and not home.running_services():
            raise SetupError(
                f"changeover is not running on {home.path}; start it with `changeover up`, "
                "or point to a deployment with --address"
            )
        for name in SERVICES:
            # One that is being restarted will come back where it was.
            running = list(filter(None, map(home.running, home.processes(name))))
            if found := running or list(filter(None, [home.last_registration(name)])):
                addresses[name] = ",".join(each.address for each in found)
            if running and running[0].tls:
                usual_tls = Tls(**running[0].tls)
    return addresses, _overridden(usual_tls, tls or Tls(""))


def _overridden(usual: Tls | None, given: Tls) -> Tls | None:
    chosen = {
        name: file
        for name, argument in vars(given).items()
        if (file := argument or os.environ.get(f"CHANGEOVER_TLS_{name.upper()}"))
    }
    if chosen and not (usual or "ca_file" in chosen):
        raise invalid("tls", "needs the certificate of an authority to trust: see --tls-ca-file")
    return replace(usual or Tls(""), **chosen) if chosen else usual


def _path_in(variable: str) -> Path | None:
    return Path(value) if (value := os.environ.get(variable)) else None
