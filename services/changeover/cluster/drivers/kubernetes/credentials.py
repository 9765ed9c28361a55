"""Where the API server is, and how to prove who we are: from a kubeconfig, or from our own pod."""

import asyncio
import json
import os
import socket
import ssl
from base64 import b64encode
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from lightkube.config.client_adapter import verify_cluster
from lightkube.config.kubeconfig import KubeConfig, SingleConfig
from lightkube.config.models import User, UserExec
from ruamel.yaml import YAML

from changeover.internal.v1.kubernetes_pb2 import KubernetesConfig

_PLUGIN_SECONDS = 60
_IMPERSONATION = {"as", "as-uid", "as-groups", "as-user-extra"}


class CredentialsError(Exception):
    pass


@dataclass(frozen=True)
class Credentials:
    url: str
    tls: ssl.SSLContext
    headers: dict[str, str]


async def load_credentials(config: KubernetesConfig) -> Credentials:
    """Read afresh each time, since tokens and certificates are rotated."""
    try:
        chosen = _chosen(config)
        user = chosen.user or User()
        tls = verify_cluster(chosen.cluster, user, chosen.abs_file)
        # Python 3.13 turns this on, and then refuses the authority of an older EKS cluster.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        authorization = await _authorization(chosen, user)
    except CredentialsError:
        raise
    except Exception as error:  # A bad file can raise almost anything in the library.
        # Only the first line: a parser goes on to quote the file, secrets and all.
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise CredentialsError(f"the credentials cannot be read ({problem})") from None
    headers = {"Authorization": authorization} if authorization else {}
    return Credentials(chosen.cluster.server.rstrip("/"), tls, headers)


def _chosen(config: KubernetesConfig) -> SingleConfig:
    # Never ~/.kube/config unasked: its current context is whatever someone last worked on.
    if file := config.kubeconfig_file or os.environ.get("KUBECONFIG"):
        chosen = KubeConfig.from_file(file).get(config.context or None)
    elif "KUBERNETES_SERVICE_HOST" in os.environ:
        chosen = KubeConfig.from_service_account().get()
    else:
        chosen = None
    if chosen is None:
        raise CredentialsError("outside a pod, set `kubernetes.kubeconfig_file` or KUBECONFIG")
    if chosen.fname and file:
        _refuse_impersonation(chosen.fname, chosen.context.user)
    return chosen


def _refuse_impersonation(file: Path, user: str | None) -> None:
    """The library drops these keys, which would leave us with more rights than were meant."""
    for entry in YAML(typ="safe").load(file).get("users") or ():
        if entry["name"] == user and (keys := _IMPERSONATION & entry["user"].keys()):
            raise CredentialsError(f"`{min(keys)}` is not supported; use that user's credentials")


async def _authorization(chosen: SingleConfig, user: User) -> str:
    if user.token_file:
        return f"Bearer {Path(chosen.abs_file(user.token_file)).read_text().strip()}"
    if user.token:
        return f"Bearer {user.token}"
    if user.exec:
        return f"Bearer {await _token_from(user.exec)}"
    if user.username:
        return f"Basic {b64encode(f'{user.username}:{user.password}'.encode()).decode()}"
    if user.auth_provider:
        raise CredentialsError("`auth-provider` is not supported; use an `exec` plugin")
    return ""


async def _token_from(plugin: UserExec) -> str:
    asked = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential"}
    environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps({**asked, "spec": {"interactive": False}})
    process = await asyncio.create_subprocess_exec(
        plugin.command, *plugin.args or (), env=environment, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    )
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), _PLUGIN_SECONDS)
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise CredentialsError(f"{plugin.command} failed: {complaint.decode().strip()[-300:]}")
    return str(json.loads(output)["status"]["token"])


def own_pod() -> tuple[str, str] | None:
    """Its namespace and name, if this process runs in one."""
    try:
        namespace = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
    except OSError:
        return None
    return namespace.strip(), socket.gethostname()
