"""Concurrent trials, in processes and in threads: reproducible, and resumable after a signal."""

import os
import signal
import sys
import time
from pathlib import Path

import optuna
import pytest
import torch
from torch import nn

import wcnn
from wcnn.training import Fitter, PreliminaryModule, scheduler
from wcnn.training.tuning.study import open_storage

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs fork"),
    pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning"),
]

DATA = Path(__file__).parents[2] / "fixtures" / "model-format-1.csv"
STAGE = {"layers": "Mix(4)", "steps": 2, "epochs": 4, "batch_size": 8, "validation_windows": 30}
SETTINGS = {
    "model.preliminary": STAGE,
    "search.stage": "preliminary",
    "search.space": {"model.preliminary.learning_rate": {"low": 0.001, "high": 0.1, "log": True}},
}


@pytest.fixture(autouse=True)
def _skip_plots(monkeypatch):
    monkeypatch.setattr("wcnn.training.tuning.search.save_plots", lambda *_: None)


@pytest.fixture(params=["processes", "threads"])
def mode(request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(scheduler, "uses_threads", lambda device: request.param == "threads")


def run_search(storage, trials, settings=None):
    return wcnn.search("plant", DATA, SETTINGS | (settings or {}), trials=trials, storage=storage)


def test_study_does_not_depend_on_timing(mode, monkeypatch):
    def list_trials(storage):
        trials = run_search(storage, 5).study.trials
        return [(trial.state.name, trial.params, trial.intermediate_values) for trial in trials]

    expected = list_trials("first.journal")
    assert {state for state, *_ in expected} == {"COMPLETE", "PRUNED"}

    def delay_first_trial(module):
        time.sleep(1 if module.logger.version == "trial_0" else 0)

    monkeypatch.setattr(PreliminaryModule, "on_train_start", delay_first_trial)
    assert list_trials("second.journal") == expected


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_signal_requeues_all_running_trials(mode, monkeypatch, number, error):
    process_id = os.getpid()

    def signal_from_second_trial(module):
        if module.logger.version == "trial_1":
            os.kill(process_id, number)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(PreliminaryModule, "on_train_start", signal_from_second_trial)
        run_search("endless.journal", 9, {"model.preliminary.steps": 10_000})
    study = optuna.load_study(study_name="plant", storage=open_storage("endless.journal"))
    assert [(trial.state.name, len(trial.params)) for trial in study.trials] == [("WAITING", 1)] * 2


def test_class_in_main_module_is_searched_in_a_database(mode, monkeypatch):
    class Net(nn.Sequential):
        def __init__(self, rows, columns, classes):
            super().__init__(nn.Flatten(), nn.Linear(rows * columns, classes))

    monkeypatch.setattr(sys.modules["__main__"], "Net", Net, raising=False)
    settings = {
        "model.preliminary.network": "__main__.Net",
        "search.parallel_trials": 2,
        "search.pruner": "none",
    }
    assert run_search("sqlite:///study.db", 2, settings).table["state"].tolist() == ["complete"] * 2


def test_trials_share_first_stage_that_space_does_not_vary(plant, monkeypatch):
    stages = []
    fit_stage = Fitter.stage
    monkeypatch.setattr(
        Fitter, "stage", lambda self, data: stages.append(data.stage) or fit_stage(self, data)
    )
    search = {"space": {"model.secondary.dropout": [0.1, 0.2]}, "sampler": "grid"}
    settings = {
        "model.preliminary": STAGE,
        "model.secondary": STAGE,
        "model.hard": ["noise"],
        "search": search,
    }
    trials = wcnn.search("plant", plant.make_history(), settings).study.trials
    assert stages == ["preliminary", "secondary", "secondary"]
    assert [len(trial.intermediate_values) for trial in trials] == [4, 4]


def test_worker_that_cannot_open_the_study_does_not_block_the_others(mode, monkeypatch):
    search_module = sys.modules[wcnn.search.__module__]
    register_worker = search_module.LogicalClock.register_worker

    def register_and_break(clock, index):
        if index == 0:
            monkeypatch.setattr(search_module, "load_study", lambda *_: 1 / 0)
        return register_worker(clock, index)

    monkeypatch.setattr(search_module.LogicalClock, "register_worker", register_and_break)
    with pytest.raises(ZeroDivisionError):
        run_search("study.journal", 2)


def test_config_saved_among_the_logs_has_no_secret():
    result = run_search("study.journal", 1)
    logger = {"class_path": "lightning.pytorch.loggers.CometLogger", "init_args": {"api_key": "hunter2"}}
    result.config = result.config.updated({"trainer.logger": [logger]})
    assert "hunter2" not in result.save(result.folder / "best.yaml").read_text()
    assert "hunter2" in result.save("best.yaml").read_text()
