"""Telemetry is off, and no message, log or file name holds a password."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

import wcnn
from wcnn.training.tuning.study import open_storage

# The child process exits instead of importing ONNX Runtime, so a failing test starts no telemetry.
REPORT_AT_IMPORT = """
import os, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Finder())
"""
MOCK_IMPORTED_FIRST = """
import sys
from unittest.mock import MagicMock

onnxruntime = sys.modules["onnxruntime"] = MagicMock()
import wcnn

wcnn.load
print(onnxruntime.disable_telemetry_events.call_count)
"""


def run_python(code):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    ).stdout


@pytest.mark.parametrize(
    "statement",
    ["from wcnn import load", "import wcnn.networks.onnx.export", "import wcnn.cli, onnxruntime"],
)
def test_telemetry_is_disabled_before_onnxruntime_is_imported(statement):
    assert run_python(REPORT_AT_IMPORT + statement) == "1\n"


def test_telemetry_events_are_disabled_if_onnxruntime_was_imported_first():
    assert run_python(MOCK_IMPORTED_FIRST) == "1\n"


@pytest.mark.parametrize(
    "storage",
    [
        "postgresql://user:hunter@tr0ub@127.0.0.1/db",
        "postgresql://user:hunter@tr0ub/x@127.0.0.1/db",
        "postgresql://user:hunter@tr0ub?x@127.0.0.1/db",
        "postgresql://user@127.0.0.1:1/db?password=hunter@tr0ub",
        "postgresql://user:hunter/db",
        "postgresql:/user:hunter@127.0.0.1/db",
        "postgresql:user:hunter@127.0.0.1/db",
        "postgresql//user:hunter@127.0.0.1/db",
        "user:hunter@127.0.0.1/db",
        "host=127.0.0.1 password=hunter",
        Path("postgresql://user:hunter@127.0.0.1/db"),
    ],
)
def test_malformed_database_url_is_rejected_without_password(storage, monkeypatch):
    monkeypatch.setattr(
        "wcnn.training.tuning.database.Database", lambda *_: pytest.fail("It tried to connect.")
    )
    with pytest.raises(wcnn.WcnnError, match="valid database URL") as error:
        wcnn.search("r22", storage=storage)
    report = "".join(traceback.format_exception(error.value))
    assert "hunter" not in report and "tr0ub" not in report
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "url", ["postgresql://user:a%40b@127.0.0.1/db", "postgresql://user%40server:a%2Fb@127.0.0.1:1/db"]
)
def test_percent_encoded_password_reaches_driver(url, monkeypatch):
    monkeypatch.setattr("wcnn.training.tuning.database.Database", lambda url, _: url)
    assert open_storage(url) == url.replace("postgresql", "postgresql+psycopg")


@pytest.mark.parametrize("storage", ["me@host.journal", "12:30/study.journal", "sqlite:///study.db"])
def test_paths_and_sqlite_urls_open(storage):
    assert open_storage(storage).get_all_studies() == []
    assert Path(storage.removeprefix("sqlite:///")).exists()


def test_url_passed_as_path_is_quoted_without_password(cli, saved_model_path):
    for arguments in (
        ["monitor", saved_model_path, "mqtt:/user:hunter@tr0ub@127.0.0.1/plant"],
        ["train", "--data", "postgresql://user:hunter@tr0ub@127.0.0.1/db"],
    ):
        result = cli(*arguments)
        assert result.code == 2
        assert "user:***@127.0.0.1" in result.err
