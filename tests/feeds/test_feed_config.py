"""Parsing of URLs and feed configs. These tests open no connection."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from wcnn import WcnnError
from wcnn.feeds.address import Address
from wcnn.feeds.config import FeedConfig, load_feed_config

PASSWORD = "tr0ub4dor"
DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "url",
    [
        f"mqtt://plant:{PASSWORD}@127.0.0.1",
        f"mqtt://plant:{PASSWORD}/x@127.0.0.1",
        f"mqtt://127.0.0.1:{PASSWORD}",
        f"opc.tcp://127.0.0.1?password={PASSWORD}",
        f"http://{PASSWORD}@127.0.0.1",
        "mqtt://",
    ],
)
def test_invalid_url_is_rejected_without_quoting_it(url):
    with pytest.raises(WcnnError) as error:
        Address.parse(url)
    assert PASSWORD not in str(error.value)


def test_url_parsing_gives_port_username_and_topic():
    address = Address.parse("mqtts://op%40site@[::1]/plant/unit 1/#")
    assert (address.server, address.username, address.topic) == (
        ("mqtts", "::1", 8883),
        "op@site",
        "plant/unit 1",
    )
    with pytest.raises(WcnnError, match="wildcard"):
        assert Address.parse("mqtt://127.0.0.1/+/unit").topic


def test_plaintext_password_to_remote_host_requires_insecure():
    for host in ("localhost", "127.0.0.1", "[::1]"):
        Address.parse(f"mqtt://{host}").check_plaintext_login(insecure=False, remedy="")
    remote = Address.parse("mqtt://broker.invalid")
    remote.check_plaintext_login(insecure=True, remedy="")
    with pytest.raises(WcnnError, match="unencrypted"):
        remote.check_plaintext_login(insecure=False, remedy="")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"password: {PASSWORD}", "must not contain a password"),
        (f"publish: {{password: {PASSWORD}}}", "must not contain a password"),
        (f"publish: {{password:{PASSWORD}}}", "unknown key"),
        (f"wait: 1s\npassword: '{PASSWORD}", "not valid YAML at line 2"),
        (f"insecure: {PASSWORD}", "insecure is invalid"),
        (PASSWORD, "content is invalid"),
        (f"password_env: {PASSWORD}", "is not set"),
        (f"password_file: {PASSWORD}", "readable UTF-8 file"),
    ],
)
def test_invalid_config_is_rejected_without_quoting_it(text, message):
    Path("feed.yaml").write_text(text)
    with pytest.raises(WcnnError, match=message) as error:
        load_feed_config("feed.yaml").read_password("WCNN_MQTT_PASSWORD")
    assert PASSWORD not in str(error.value)


def test_paths_are_relative_to_config_directory():
    Path("etc").mkdir()
    Path("etc/feed.yaml").write_text("publish: {password_file: secret}")
    Path("etc/secret").write_text(f"{PASSWORD}\r\n")
    assert load_feed_config("etc/feed.yaml").publish.read_password("") == PASSWORD


def test_tag_mapping_matches_names_and_rejects_reversed_mapping():
    assert FeedConfig(tags={"ti-1": "a", "other": "b"}).get_tag_mapping(["TI-1", "PI-2"]) == {"TI-1": "a"}
    with pytest.raises(WcnnError, match="TAG: topic"):
        FeedConfig(tags={"a": "TI-1"}).get_tag_mapping(["TI-1"])


def test_manual_documents_every_setting():
    manual = (DOCS / "feeds.md").read_text()
    first_cells = " ".join(line.split("|")[1] for line in manual.splitlines() if line.startswith("|"))
    assert [name for name in FeedConfig.model_fields if f"`{name}`" not in first_cells] == []


@pytest.mark.parametrize("page", ["feeds.md", "service.md"])
def test_manual_configs_load(page):
    (text,) = re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert load_feed_config(yaml.safe_load(text)).username == "wcnn"


@pytest.mark.skipif(shutil.which("systemd-analyze") is None, reason="needs systemd")
def test_systemd_accepts_documented_unit():
    (unit,) = re.findall(r"```ini\n(.*?)```", (DOCS / "service.md").read_text(), re.DOTALL)
    Path("wcnn.service").write_text(unit.replace("/opt/wcnn/plant/bin/wcnn", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", "./wcnn.service"], capture_output=True, text=True)
    assert result.returncode == 0
    assert "wcnn.service" not in result.stderr
