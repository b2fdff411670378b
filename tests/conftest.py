"""Shared fixtures: a small synthetic plant, models trained on it, and an in-process CLI runner."""

import io
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

import wcnn
from wcnn.cli import main

TAGS = ["FI-1", "TI-2", "PI-3", "LI-4", "TI-5", "FI-6"]
FAULTS = ["leak", "noise"]
TINY_SETTINGS = {
    "model.preliminary.layers": "Mix(12)-Conv(8)-FC(24)",
    "model.preliminary.steps": 50,
    "model.preliminary.epochs": 3,
    "model.preliminary.batch_size": 32,
    "model.preliminary.validation_windows": 300,
    "model.secondary.layers": "Mix(6)-FC(12)",
    "model.secondary.steps": 30,
    "model.secondary.epochs": 2,
    "model.secondary.batch_size": 32,
    "model.secondary.validation_windows": 300,
    "model.hard": ["noise"],
    "split.cross_validate": False,
    "trainer.accelerator": "cpu",
    "trainer.figures": False,
    "trainer.progress": False,
}
# With one core, trials, folds and seeds run in the test's process, where mocks can observe them.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job starts with SIGINT ignored, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def make_run(fault="normal", seed=0, rows=500, onset=200):
    """Return one run of six tags, driven by two slow factors.

    From row `onset`, `leak` lowers LI-4, `noise` adds noise to PI-3, and `heat` raises TI-5.
    """
    rng = np.random.default_rng([seed, *fault.encode()])
    factors = lfilter([0.44], [1, -0.9], rng.normal(size=(rows + 50, 2)), axis=0)[50:]
    values = factors @ np.array([[1, 0.8, 0, 0.5, 0.7, 1], [0, 0.5, 1, -0.8, 0.6, -0.3]])
    values += 0.3 * rng.normal(size=values.shape)
    is_faulty = np.arange(rows) >= onset
    values[:, 3] -= 5 * is_faulty * (fault == "leak")
    values[:, 2] += 2 * rng.normal(size=rows) * is_faulty * (fault == "noise")
    values[:, 4] += 8 * is_faulty * (fault == "heat")
    frame = pd.DataFrame(
        (values * [12, 0.5, 4, 2, 0.4, 8] + [1250, 87, 2700, 53, 61, 400]).round(3), columns=TAGS
    )
    frame.insert(0, "time", pd.date_range("2026-03-13", periods=rows, freq="min"))
    return frame.assign(label=np.where(is_faulty, fault, "normal"))


def make_history(runs=5):
    return [make_run(fault, seed) for fault in ["normal", *FAULTS] for seed in range(runs)]


@pytest.fixture(scope="session")
def plant():
    """The synthetic plant's tags, data generators and training settings."""
    options = [f"--set={key}={value}" for key, value in TINY_SETTINGS.items()]
    return SimpleNamespace(
        tags=TAGS, make_run=make_run, make_history=make_history, settings=TINY_SETTINGS, options=options
    )


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WCNN_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def history(tmp_path_factory):
    directory = tmp_path_factory.mktemp("history")
    for i, frame in enumerate(make_history()):
        frame.to_csv(directory / f"run{i}.csv", index=False)
    return directory


@pytest.fixture(scope="session")
def model(history, tmp_path_factory):
    logs = {"trainer.logs": str(tmp_path_factory.mktemp("logs"))}
    return wcnn.train("plant", history, TINY_SETTINGS | logs)


@pytest.fixture(scope="session")
def detector(tmp_path_factory):
    logs = {"trainer.logs": str(tmp_path_factory.mktemp("logs")), "trainer.figures": False}
    return wcnn.train("detector", make_run(rows=6000).drop(columns="label"), logs)


@pytest.fixture(scope="session")
def saved_model_path(model, tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("saved") / "model")


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function that runs the CLI in-process, and returns its `code`, `out` and `err`."""

    def run_cli(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return SimpleNamespace(code=exit_info.value.code, **capsys.readouterr()._asdict())

    return run_cli


@pytest.fixture(scope="session")
def get_public_data():
    """A function that returns a directory under $WCNN_DATA, or skips the test if it is absent."""

    def get_directory(name):
        path = Path(os.environ.get("WCNN_DATA", "absent"), name)
        if not path.exists():
            pytest.skip(f"set WCNN_DATA to a directory that holds {name}/")
        return path

    return get_directory


@pytest.fixture(scope="session")
def assert_readings_equal():
    """A function that asserts two sets of readings are equal, up to rounding in the numbers."""

    def assert_equal(left, right):
        left, right = (pd.DataFrame(readings).reset_index(drop=True) for readings in (left, right))
        assert list(left.columns) == list(right.columns)
        for name in left.columns:
            actual, expected = left[name], right[name]
            if name in ("confidence", "score"):
                np.testing.assert_allclose(
                    actual.astype(float), expected.astype(float), atol=1e-5, err_msg=name
                )
            elif name == "deviations":
                assert list(map(list, actual)) == list(map(list, expected))
                numbers = [
                    [list(pair.values()) for row in column for pair in row.values()]
                    for column in (actual, expected)
                ]
                np.testing.assert_allclose(*numbers, rtol=1e-5)
            else:
                values = [
                    column.astype(object).where(column.notna(), None).tolist()
                    for column in (actual, expected)
                ]
                assert values[0] == values[1], name

    return assert_equal
