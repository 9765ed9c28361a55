import re

import pytest

from changeover.internal.v1.config_pb2 import Config
from changeover.runtime.auth.credentials import Credentials, digest_of
from changeover.runtime.config.home import Home, SetupError
from changeover.runtime.config.loading import (
    complete_config,
    config_text,
    read_config,
    service_config,
)
from changeover.runtime.wire import SERVICES
from changeover.specs.validation import Problems
from changeover.yamlfiles.documents import FileError, parse_documents
from tests.end_to_end.deployment import ROOT


def test_the_documented_config_is_valid_and_is_handed_to_the_services_unchanged(tmp_path):
    [text] = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.DOTALL
    )
    (tmp_path / "given.yaml").write_text(text)
    config = read_config(tmp_path / "given.yaml")
    complete_config(config, Problems())
    (tmp_path / "handed.json").write_text(config_text(config))
    assert read_config(tmp_path / "handed.json") == config
    assert config.token_file == str(tmp_path / "token")


def test_a_service_that_has_the_others_digests_needs_no_secret_but_its_own(tmp_path):
    config, home = (
        Config(token_file="elsewhere", token_sha256=digest_of("admin's")),
        Home(tmp_path / "home"),
    )
    for name in SERVICES:
        service_config(config, name).token_file = str(tmp_path / name)
        service_config(config, name).token_sha256 = digest_of(f"{name}'s")
    (tmp_path / "sla").write_text("sla's\n")
    credentials = Credentials.of("sla", config, home)
    assert (credentials.token, credentials.known[digest_of("bounce's")].role) == ("sla's", "bounce")
    assert not home.path.exists()

    (tmp_path / "bounce").write_text("sla's\n")
    with pytest.raises(SetupError, match="token_sha256 is not that of its token_file"):
        Credentials.of("bounce", config, home)
    config.token_sha256 = digest_of("sla's")
    with pytest.raises(SetupError, match="admin and sla must not share a token"):
        Credentials.of("sla", config, home)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("offers:\n  hodl: 5s", ":2: offers.hodl: unknown key; did you mean 'hold'?"),
        ("services:\n  sla: {address: 7402}", ":2: services.sla.address: expected HOST:PORT"),
        ("clusters:\n- driver: sim\n- driver: sim", ":3: clusters[1].name: is used by another"),
        ("store: mysql://here", ":1: store: must be sqlite:///FILE or postgresql://"),
        ("tls:\n  key_file: k", ":1: tls.certificate_file: is required"),
        (
            "services:\n  sla:\n    replicas: [{address: 'a:1'}, {address: 'b:1'}]",
            ":3: services.sla.replicas: need a PostgreSQL store",
        ),
        ("clusters:\n- name: a", ":2: clusters[0].driver: must be one of local, external, sim"),
    ],
)
def test_a_mistake_is_given_its_line(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(FileError, match=re.escape(message)):
        read_config(tmp_path / "config.yaml")


@pytest.mark.parametrize(
    ("text", "hint"),
    [("a:\xa01\nb: 2", "non-breaking space"), ("a: 1\n// a note\nb: 2", "starts with #")],
)
def test_what_breaks_a_file_unseen_is_named(text, hint):
    with pytest.raises(FileError, match=hint):
        parse_documents(text.encode(), "file")
