"""The detector on public data, and its benchmark against the reference scorer that comes with that data."""

import runpy
from pathlib import Path

import pandas as pd
import pytest

import wcnn

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return runpy.run_path(str(SCRIPTS / "detection_benchmark.py"))


@pytest.mark.parametrize("name", ["skab", "sru", "water"])
def test_benchmark_matches_reference_scorer(get_public_data, benchmark_script, name):
    task = get_public_data("plants/detection") / name
    reference = runpy.run_path(str(get_public_data("../real_plants.py")))
    actual = benchmark_script["score_task"](task)
    expected = reference["detection"](task, reference["product"]("detector", "alarm"))
    assert {key: actual[key] for key in expected} == pytest.approx(expected)
    assert actual["loss"] < 35
    assert actual["in_alarm"] < 10


def test_replay_of_default_design_matches_monitor(get_public_data, benchmark_script):
    task = get_public_data("plants/detection") / "sru"
    replayed = benchmark_script["replay_task"](task, benchmark_script["fit_designs"])
    assert replayed["the default", 1.0] == pytest.approx(benchmark_script["score_task"](task))
    assert replayed["both", 1.0] != replayed["the default", 1.0]


def test_selection_ignores_task_and_its_related_task(benchmark_script):
    losses = pd.DataFrame({"skab": [0, 9], "skab_all": [0, 9], "sru": [2, 1]}, index=["first", "second"])
    choices = benchmark_script["select_leaving_out"](losses)
    assert choices == {"skab": "second", "skab_all": "second", "sru": "first"}


def test_detector_paper_preset_matches_comparator_metrics(get_public_data):
    directory = get_public_data("te_braatz")
    model = wcnn.train(
        "detector-paper", [directory / "d00.dat", directory / "d00_te.dat"], {"trainer.figures": False}
    )
    tests = [directory / f"d{fault:02d}_te.dat" for fault in range(1, 21) if fault not in (3, 9, 15)]
    metrics = wcnn.evaluate(model, tests).comparator
    assert metrics["latency"] == pytest.approx(36.9, abs=0.05)
    assert metrics["detection_rate"] == pytest.approx(97.6, abs=0.05)
    assert metrics["far"] < 2


def test_short_stationary_history_of_many_tags_has_few_false_alarms(get_public_data):
    directory = get_public_data("te_braatz")
    model = wcnn.train("detector", directory / "d00.dat", {"trainer.figures": False})
    assert wcnn.evaluate(model, directory / "d00_te.dat").measures["normal_in_alarm"] < 3
    assert wcnn.evaluate(model, directory / "d04_te.dat").comparator["detection_rate"] > 95
