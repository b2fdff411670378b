"""The command line: output, user errors and import cost."""

import io
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import wcnn
from wcnn.cli import main
from wcnn.cli.output import print_smallest_steps


def test_train_prints_metrics_and_does_not_overwrite_model(cli, history, plant):
    results = [cli("train", "--data", history, *plant.options) for _ in range(2)]
    assert [result.out.splitlines()[-2] for result in results] == [
        "Model: models/plant",
        "Model: models/plant-2",
    ]
    indices = [results[0].out.index(text) for text in ("Events caught", "Window FDR", "Smallest step")]
    assert indices == sorted(indices)
    assert Path(results[0].out.split("Logs:")[1].strip(), "config.yaml").exists()
    assert "another model" in cli("train", "--data", history, "--out", "models/plant").err
    assert json.loads(cli("evaluate", "models/plant", history, "--json").out)["mean_window_fdr"] > 95


def test_step_table_lists_least_sensitive_tags(capsys):
    steps = {f"tag{index}": 1.0 for index in range(50)} | {"unwatched": None}
    print_smallest_steps(steps, {"tag0": "bar"}, {tag: 1.0 + index for index, tag in enumerate(steps)})
    lines = capsys.readouterr().out.strip().splitlines()
    assert [line.split() for line in lines[2:4]] == [["unwatched", "none"], ["tag0", "1", "bar"]]
    assert len(lines) == 15


def test_inspect(cli, history):
    assert re.search(r"LI-4 +- +\d\d\.\d\d? +\d\d\.\d\d? ", cli("inspect", history).out)
    assert json.loads(cli("inspect", history / "run7.csv", "--json").out)["files"][0]["labels"] == {
        "normal": 200,
        "leak": 300,
    }


def test_commands_escape_characters_that_stdout_cannot_encode(plant, monkeypatch):
    def run_command(*arguments):
        stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
        monkeypatch.setattr(sys, "stdout", stdout)
        with pytest.raises(SystemExit) as exit_info:
            main(arguments)
        assert exit_info.value.code == 0
        return stdout.buffer.getvalue()

    normal = plant.make_run(rows=4000)
    for name, frame in {
        "a.csv": normal[:2000],
        "b.csv": plant.make_run("leak"),
        "c.csv": normal[2000:],
    }.items():
        frame.drop(columns="label").rename(columns={"LI-4": "ΔP-1"}).to_csv(name, index=False)
    escaped = rb"\u0394P-1"
    assert escaped in run_command(
        "train", "detector", "--data=a.csv", "--out=m", "--set=trainer.figures=false"
    )
    assert escaped in run_command("evaluate", "m", "b.csv")
    assert escaped in run_command("monitor", "m", "b.csv")
    assert escaped in run_command("update", "m", "c.csv", "--out=new")


USER_ERRORS = [
    (["train"], "--data"),
    (["train", "r23"], "neither a YAML config nor a preset"),
    (["train", "--data", "absent"], "absent does not exist"),
    (["train", "r22", "--set", "sede=1"], "Did you mean seed"),
    (["train", "r22", "--set", "seed"], "KEY=VALUE"),
    (["search", "plant"], "--data"),
    (["evaluate", ".", "."], "not a model"),
    (["monitor", "absent", "-"], "absent does not exist"),
    (["export", ".", "m.onnx"], "not a model"),
    (["simulate", "te", "runs", "--faults", "29"], "1 to 28"),
    (["inspect", "."], "has no supported data file"),
]


@pytest.mark.parametrize(("arguments", "message"), USER_ERRORS)
def test_user_error_prints_one_line_to_stderr(cli, arguments, message):
    result = cli(*arguments)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_output_does_not_replace_file_of_other_type(cli, saved_model_path, history):
    data = history / "run0.csv"
    assert cli("evaluate", saved_model_path, data, "--report", data).code == 2
    assert cli("export", saved_model_path, data).code == 2
    assert data.read_text().startswith("time,")


def test_monitor_error_names_tag_missing_from_header(cli, saved_model_path):
    result = cli("monitor", saved_model_path, "-", stdin=b"time,FI-1,TI-2,PI-3,LI-4,TI-5\n")
    assert result.code == 2
    assert "FI-6" in result.err


def test_help_and_user_errors_import_neither_torch_nor_lightning():
    script = f"""
import contextlib, sys
from wcnn.cli import main
for arguments in {[["--help"], ["train", "--help"], *(arguments for arguments, _ in USER_ERRORS)]}:
    with contextlib.suppress(SystemExit):
        main(arguments)
print("imported:", sorted({{"torch", "lightning"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith("imported: []\n")


def test_version_is_printed_and_workbook_alarm_log_is_rejected(cli, saved_model_path, history):
    assert cli("--version").out == f"wcnn {metadata.version('wcnn')}\n"
    result = cli("monitor", saved_model_path, history / "run0.csv", "--alarms", "log.xlsx")
    assert (result.code, Path("log.xlsx").exists()) == (2, False)


def test_python_api_explains_argument_of_wrong_type(saved_model_path, plant):
    with pytest.raises(wcnn.WcnnError, match=r"wcnn\.load"):
        wcnn.Monitor(saved_model_path)
    with pytest.raises(wcnn.WcnnError, match="preset first"):
        wcnn.train(plant.make_run())


def test_inspect_suggests_unrecognized_label_column(cli, plant):
    plant.make_run().drop(columns="label").assign(anomaly=[0, 0, 1, 1] * 125).to_csv("run.csv", index=False)
    assert "data.label" in cli("inspect", "run.csv").out
