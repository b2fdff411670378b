"""Searches: resuming, pruning, grids and shared storage."""

import os
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wcnn
from wcnn.training import Fitter
from wcnn.training.tuning.study import open_storage

LEARNING_RATE_SPACE = {"model.preliminary.learning_rate": {"low": 0.001, "high": 0.02, "log": True}}
GRID = {
    "model.preliminary.layers": ["Mix(4)", "Mix(6)-FC(8)"],
    "model.preliminary.kernel": [[3, 1], [2, 1], [4, 1]],
}


def write_config(plant, space, **search):
    fast_settings = {
        "model.preliminary.steps": 10,
        "model.preliminary.epochs": 2,
        "search.pruner": "none",
        "name": f"s{uuid.uuid4().hex}",
    }
    config = wcnn.load_config(
        settings=plant.settings
        | fast_settings
        | {"search": {"space": space, "stage": "preliminary"} | search}
    )
    Path("study.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    return config


def test_study_resumes_without_repeats_and_best_config_trains(cli, history, plant):
    config = write_config(
        plant, LEARNING_RATE_SPACE | {"model.secondary.wavelet.level": {"low": 1, "high": 3}}, stage="cascade"
    )
    wcnn.search("study.yaml", history, trials=2)
    result = cli("search", "study.yaml", "--data", history, "--trials", 4, "--out", "best.yaml")
    assert result.err.count("Trial ") == 2
    resumed = wcnn.search("study.yaml", history, trials=4)
    assert resumed.table["model.preliminary.learning_rate"].nunique() == 4
    assert resumed.table["value"].is_monotonic_decreasing
    assert wcnn.load_config("best.yaml").model == resumed.config.model != config.model
    assert (resumed.folder / "history.png").exists()
    assert not list(Path().rglob("*.ckpt"))
    assert all(
        EventAccumulator(str(resumed.folder / f"trial_{i}")).Reload().PluginTagToContent("hparams")
        for i in range(4)
    )
    trial_events = EventAccumulator(str(resumed.folder / "trial_0")).Reload()
    assert "preliminary/train_loss" in trial_events.Tags()["scalars"]
    assert cli("train", "best.yaml").code == 0
    with pytest.raises(wcnn.WcnnError, match="differs in the data"):
        wcnn.search("study.yaml", plant.make_history(6))


def test_divergence_or_out_of_memory_fails_only_that_trial(history, plant, monkeypatch):
    write_config(plant, {"model.preliminary.learning_rate": [1e30, 0.02, 0.01]}, sampler="grid")
    stage = Fitter.stage

    def fit_or_raise_out_of_memory(self, data):
        if data.settings.learning_rate == 0.02:
            raise torch.OutOfMemoryError("out of memory")
        return stage(self, data)

    monkeypatch.setattr(Fitter, "stage", fit_or_raise_out_of_memory)
    result = wcnn.search("study.yaml", history)
    assert result.table["state"].tolist() == ["complete", "fail", "fail"]
    assert result.config.model.preliminary.learning_rate == 0.01


@pytest.mark.parametrize(
    ("epoch_count", "stage", "expected_state"),
    [(3, "preliminary", "complete"), (4, "preliminary", "pruned"), (3, "cascade", "pruned")],
)
def test_trial_is_pruned_only_with_epochs_remaining(history, plant, epoch_count, stage, expected_state):
    settings = {"model.preliminary.epochs": epoch_count, "model.preliminary.patience": 9}
    config = write_config(plant, LEARNING_RATE_SPACE, stage=stage, pruner="median").updated(settings)
    study = wcnn.search(config, history, trials=1).study
    first = study.trials[0]
    perfect_trial = optuna.create_trial(
        value=101,
        intermediate_values=dict.fromkeys(range(4), 101),
        params=first.params,
        distributions=first.distributions,
    )
    study.add_trials([perfect_trial] * 5)
    result = wcnn.search(config, history, trials=7)
    row = result.table.set_index("trial").loc[6]
    assert row["state"] == expected_state
    assert np.isfinite(row["validation_fdr"]) == (expected_state == "complete")
    assert list(result.study.trials[6].intermediate_values) == [0, 1, 2]


def test_search_preserves_random_state_and_optuna_verbosity(history, plant):
    def get_global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return (
            torch.get_rng_state().tolist(),
            (numpy_state[1].tolist(), numpy_state[2]),
            random.getstate(),
            optuna.logging.get_verbosity(),
        )

    config = write_config(plant, LEARNING_RATE_SPACE, stage="cascade")
    expected = get_global_state()
    wcnn.search(config, history, trials=2)
    assert get_global_state() == expected


def test_resumed_grid_runs_each_missing_point_once(history, plant):
    config = write_config(plant, GRID, sampler="grid")
    study = wcnn.search(config, history, trials=2).study
    first = study.trials[0]
    interrupted_params = first.params | {"model.preliminary.kernel": "[4, 1]"}
    failed = optuna.trial.TrialState.FAIL
    study.add_trial(
        optuna.create_trial(state=failed, params=interrupted_params, distributions=first.distributions)
    )
    study.add_trial(optuna.create_trial(state=failed))
    table = wcnn.search(config, history).table
    assert table["state"].tolist() == ["complete"] * 6
    assert not table.duplicated(list(GRID)).any()


def test_cost_can_outweigh_accuracy(history, plant):
    space = {"model.secondary.layers": ["Mix(32)-Conv(32)", "Mix(2)"]}
    write_config(plant, space, sampler="grid", stage="secondary", cost_weight=100)
    assert wcnn.search("study.yaml", history).config.model.secondary.layers == "Mix(2)"


@pytest.mark.parametrize("kind", ["journal", "postgres"])
def test_shared_study_completes_after_worker_is_killed(history, plant, kind):
    storage = "study.journal" if kind == "journal" else os.environ.get("WCNN_TEST_POSTGRES")
    if not storage:
        pytest.skip("set WCNN_TEST_POSTGRES to the URL of a PostgreSQL database")
    config = write_config(plant, GRID, sampler="grid")
    program = (
        "from wcnn.training.tuning import database; from wcnn.cli import main; "
        "database.HEARTBEAT_INTERVAL_SECONDS = 1; database.GRACE_PERIOD_SECONDS = 5; main()"
    )
    command = [sys.executable, "-c", program, "search", "study.yaml", "--data", history, "--storage", storage]
    study = optuna.create_study(storage=open_storage(storage), study_name=config.name, direction="maximize")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as killed_worker:
        while killed_worker.poll() is None and not any(trial.params for trial in study.trials):
            time.sleep(0.02)
        killed_worker.kill()
    workers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    complete = [str(trial.params) for trial in study.trials if trial.state.name == "COMPLETE"]
    assert len(complete) == len(set(complete)) == 6
    assert "RUNNING" not in {trial.state.name for trial in study.trials}


def test_saved_config_omits_settings_that_training_adapts(history, plant):
    fast_settings = {"model.preliminary.steps": 10, "model.preliminary.epochs": 2}
    config = wcnn.load_config(
        settings=plant.settings
        | fast_settings
        | {"search.space": LEARNING_RATE_SPACE, "search.stage": "preliminary"}
    )
    result = wcnn.search(config, history, trials=1)
    for input_file in (history / "run0.csv", result.folder / "study.journal"):
        with pytest.raises(wcnn.WcnnError, match="is an input"):
            result.save(input_file)
    result.save("best.yaml")
    chosen = wcnn.load_config("best.yaml").chosen()
    assert "model.preliminary.epochs" in chosen
    assert "model.preliminary.shift" not in chosen
