"""No output replaces an input, a part of a model or another output."""

import shutil
from pathlib import Path

import pytest

import wcnn
from wcnn.networks.onnx.export import export

MODEL_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-2" / "cnn"
ONNX_PATH = f"model/{next(MODEL_DIRECTORY.glob('*.onnx')).name}"


@pytest.fixture(autouse=True)
def _create_inputs(tmp_path, plant):
    shutil.copytree(MODEL_DIRECTORY, tmp_path / "model")
    (tmp_path / "data").mkdir()
    for name in ("data/a.csv", "a.html"):
        plant.make_run("leak").drop(columns="label").to_csv(tmp_path / name, index=False)
    (tmp_path / "symlink.html").symlink_to("data/a.csv")
    (tmp_path / "hardlink.html").hardlink_to(tmp_path / "data/a.csv")
    (tmp_path / "log.csv").write_text("start,end,diagnosis,verdict\n2026-03-13 03:20,,leak,leak\n")
    (tmp_path / "config.yaml").write_text("base: plant\n")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "role"),
    [
        (f"export model {ONNX_PATH}", "a part of a model"),
        ("inspect a.html --report a.html", "an input"),
        ("inspect data --report symlink.html", "an input"),
        ("evaluate model data --report hardlink.html", "an input"),
        ("evaluate model data --alarms data/../data/a.csv", "an input"),
        ("evaluate model data --alarms log.csv --set data.events=log.csv", "an input"),
        ("evaluate model data --alarms new --report ./new", "another output"),
        ("monitor model data/a.csv --state new.csv --alarms new.csv", "another output"),
        ("monitor model data/a.csv --state .new.csv.journal --alarms new.csv", "another output"),
        ("monitor model data/a.csv --alarms data/a.csv", "an input"),
        ("monitor model - --state model/model.json", "a part of a model"),
        ("search config.yaml --data data --out config.yaml", "an input"),
        ("search plant --data data --out new.yaml --storage new.yaml", "another output"),
        ("compare plant --data data --out log.csv --set data.events=log.csv", "an input"),
        ("compare plant --set data.path=data --out data/a.csv", "an input"),
    ],
)
def test_command_rejects_conflicting_output_and_changes_no_file(cli, command, role):
    expected = read_files()
    result = cli(*command.split())
    assert result.code == 2
    assert f"is {role}, and would be replaced" in result.err
    assert read_files() == expected


def test_python_api_rejects_conflicting_outputs(history, plant):
    model = wcnn.load("model")
    report = wcnn.evaluate(model, ["data"], {"data.events": "log.csv"})
    shutil.copytree(history, "history")
    comparison = wcnn.compare("plant", "history", 1, trial=lambda _config, _corpus: {"loss": 1})
    expected = read_files()
    for write_output in (
        lambda: report.to_html("data/a.csv"),
        lambda: report.to_html("model/model.json"),
        lambda: report.save_alarms("log.csv"),
        lambda: comparison.save("history/run0.csv"),
        lambda: export(model, ONNX_PATH),
        lambda: wcnn.Monitor(model, "new.csv", alarms="new.csv"),
    ):
        with pytest.raises(wcnn.WcnnError, match="would be replaced"):
            write_output()
    assert read_files() == expected


def test_output_in_input_directory_replaces_previous_output(cli):
    for _ in range(2):
        assert cli("inspect", "data", "--report", "data/report.html").code == 0
        assert cli("export", "model", "model/cascade.onnx").code == 0
    assert wcnn.load("model").classes == ["normal", "leak", "noise"]
