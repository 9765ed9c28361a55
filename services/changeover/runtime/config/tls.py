"""Certificates for both ends of a connection, and the guard against listening without any."""

import contextlib
import ipaddress
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from changeover.internal.v1.config_pb2 import Config, ReplicaConfig, TlsConfig
from changeover.runtime.config.home import SetupError
from changeover.specs.addresses import split_address


@dataclass(frozen=True)
class Tls:
    """PEM files. A client needs a certificate and key only where TLS is mutual."""

    ca_file: str
    certificate_file: str = ""
    key_file: str = ""

    @classmethod
    def of(cls, config: Config) -> "Tls | None":
        """As a client of the services that the config describes."""
        if not config.HasField("tls"):
            return None
        own = (config.tls.certificate_file, config.tls.key_file) if config.tls.mutual else ()
        return cls(config.tls.ca_file, *own)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        _context(ssl.PROTOCOL_TLS_CLIENT, self)  # gRPC would not say what is wrong with them.
        files = (self.ca_file, self.key_file, self.certificate_file)
        return grpc.ssl_channel_credentials(*(_read(file) if file else None for file in files))


def server_credentials(config: Config) -> grpc.ServerCredentials:
    tls = config.tls
    return grpc.ssl_server_credentials(
        [(_read(tls.key_file), _read(tls.certificate_file))],
        root_certificates=_read(tls.ca_file) if tls.mutual else None,
        require_client_auth=tls.mutual,
    )


def is_loopback(address: str) -> bool:
    """No name is looked up: what it resolves to today may change tomorrow."""
    host = address.rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(config: Config, replica: ReplicaConfig, allow_plaintext: bool) -> None:
    """Before anything listens. Raises SetupError."""
    if tls := Tls.of(config):
        _rehearse(config, tls, replica.address)
    elif not allow_plaintext:
        check_loopback(replica.listen)
        check_loopback(replica.metrics)


def check_loopback(address: str) -> None:
    if not is_loopback(address):
        raise SetupError(
            f"{address} is beyond loopback, where tokens and secrets would travel in the "
            "clear; set `tls` in the config, or pass --allow-plaintext"
        )


def https_context(tls: TlsConfig) -> ssl.SSLContext:
    """For a server that is not gRPC's. Raises SetupError."""
    files = Tls(tls.ca_file or tls.certificate_file, tls.certificate_file, tls.key_file)
    context = _context(ssl.PROTOCOL_TLS_SERVER, files)
    context.verify_mode = ssl.CERT_REQUIRED if tls.mutual else ssl.CERT_NONE
    return context


def _rehearse(config: Config, as_client: Tls, address: str) -> None:
    """A handshake with ourselves, in memory, finds whatever our peers would object to."""
    tls, server = config.tls, https_context(config.tls)
    up, down, host = ssl.MemoryBIO(), ssl.MemoryBIO(), split_address(address)[0].strip("[]")
    try:
        ends = (
            _context(ssl.PROTOCOL_TLS_CLIENT, as_client).wrap_bio(down, up, server_hostname=host),
            server.wrap_bio(up, down, server_side=True),
        )
        for end in 3 * ends:
            with contextlib.suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except (ssl.SSLError, ValueError) as error:
        why = getattr(error, "verify_message", None) or error
        raise SetupError(f"{tls.certificate_file} will not do for {address}: {why}") from None


def _context(protocol: int, tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    try:
        context.load_verify_locations(cadata=_read(tls.ca_file).decode("ascii", "ignore") or " ")
    except ssl.SSLError:
        raise SetupError(f"{tls.ca_file} holds no PEM certificate") from None
    if bool(tls.certificate_file) != bool(tls.key_file):
        raise SetupError("a TLS certificate and its key must be given together")
    if tls.certificate_file:
        try:
            context.load_cert_chain(tls.certificate_file, tls.key_file, password=b"")
        except OSError as error:
            why = "" if isinstance(error, ssl.SSLError) else f" ({error.strerror})"
            raise SetupError(
                f"{tls.certificate_file} and {tls.key_file} are not a PEM certificate and its "
                f"unencrypted key{why}"
            ) from None
    return context


def _read(file: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}") from None
