"""The shipped files, the manual's examples, and the webhook's door."""

import asyncio
import re
import ssl
import subprocess
from types import SimpleNamespace

import aiohttp
import pytest
import structlog
from ruamel.yaml import YAML

from changeover.appfiles.native import read_entry
from changeover.cluster.drivers.kubernetes import webhook
from changeover.internal.v1.kubernetes_pb2 import EvictionWebhookConfig
from changeover.runtime.config.loading import read_config
from changeover.yamlfiles.documents import FileError, parse_documents
from tests.end_to_end.deployment import ROOT, free_port


def settings_in(text, folder):
    (folder / "config.yaml").write_text(text)
    return read_config(folder / "config.yaml").clusters[0].kubernetes


def test_the_shipped_config_and_the_manuals_examples_are_valid(tmp_path):
    shipped, *_ = YAML(typ="safe").load_all(ROOT / "examples/kubernetes/changeover.yaml")
    assert settings_in(shipped["data"]["config.yaml"], tmp_path).webhook.listen == "0.0.0.0:10250"

    manual = (ROOT / "docs/kubernetes.md").read_text()
    config, app = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert settings_in(config, tmp_path).webhook.key_file == str(tmp_path / "tls.key")
    assert read_entry(*parse_documents(app.encode(), "manual")).message.task.secret_env


def test_the_image_can_use_postgresql():
    assert "'/source[postgresql]'" in (ROOT / "examples/kubernetes/Dockerfile").read_text()


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ("{namespace: a/b}", "namespace: must be"),
        ("{webhook: {listen: '7443'}}", "expected HOST:PORT"),
        ("{webhook: {certificate_file: a}}", "key_file: is required"),
    ],
)
def test_a_bad_setting_is_refused(section, complaint, tmp_path):
    with pytest.raises(FileError, match=complaint):
        settings_in(f"clusters: [{{driver: kubernetes, kubernetes: {section}}}]", tmp_path)


@pytest.mark.real_time
async def test_the_webhook_hears_only_clients_that_it_trusts_and_only_reviews(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout key -out certificate"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    certificate, key = str(tmp_path / "certificate"), str(tmp_path / "key")
    config = EvictionWebhookConfig(
        listen=f"127.0.0.1:{free_port()}",
        certificate_file=certificate,
        key_file=key,
        client_ca_file=certificate,
    )
    stranger, friend = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    friend.load_cert_chain(certificate, key)

    async def status(tls, body):
        url = f"https://{config.listen}{webhook.PATH}"
        try:
            async with aiohttp.ClientSession() as http, http.post(url, json=body, ssl=tls) as reply:
                return reply.status
        except aiohttp.ClientError:
            return None

    env, review = SimpleNamespace(log=structlog.get_logger()), {"request": {"uid": "u"}}
    serving = asyncio.create_task(webhook.serve(env, config, {webhook.PATH: lambda _: ""}))
    async with asyncio.timeout(60):
        while await status(friend, review) != 200:
            await asyncio.sleep(0.01)
    assert [await status(friend, body) for body in ([], {"request": 1})] == [400, 400]
    assert await status(stranger, review) is None
    serving.cancel()
    await asyncio.wait([serving])
