"""Checkpoints, signals, and an output directory that is unwritable or already in use."""

import itertools
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import wcnn
from wcnn.signals import handle_signals
from wcnn.training import Fitter, PlantDataModule
from wcnn.training import train as train_module
from wcnn.training.trainer import checkpoints, factory
from wcnn.training.trainer.callbacks import SeedEachEpoch

CHECKPOINT = Path("saved/preliminary.ckpt")


@pytest.fixture(scope="module")
def data(plant):
    settings = {
        "model.preliminary.steps": 6,
        "model.preliminary.epochs": 5,
        "trainer.checkpoint_seconds": 1e6,
    }
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)


class StepRecorder(lightning.Callback):
    """Records each global step, and calls `action` at `step`."""

    def __init__(self, step=None, action=None):
        self.step = step
        self.action = action
        self.steps = []

    def on_train_batch_start(self, trainer, *_):
        self.steps.append(trainer.global_step)
        if trainer.global_step == self.step:
            self.action()


def train_stage(data, callback=None, checkpoint_directory=CHECKPOINT.parent):
    fitter = Fitter(checkpoints=checkpoint_directory, callbacks=[callback] if callback else [])
    return fitter.stage(data.for_stage("preliminary")).state_dict()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("name", "grace_seconds", "resume_step"), [("SIGTERM", 1e6, 12), ("SIGUSR1", 1e6, 12), ("SIGTERM", 0, 0)]
)
def test_signal_saves_checkpoint_and_exits_nonzero(data, monkeypatch, name, grace_seconds, resume_step):
    number = getattr(signal, name)
    handler = signal.getsignal(number)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(factory, "GRACE_SECONDS", grace_seconds)
    with pytest.raises(SystemExit) as exit_info:
        train_stage(data, StepRecorder(8, lambda: signal.raise_signal(number)))
    assert exit_info.value.code == 128 + number
    assert signal.getsignal(number) == handler
    resumed = StepRecorder()
    assert_identical(train_stage(data, resumed), train_stage(data, checkpoint_directory=None))
    assert resumed.steps == list(range(resume_step, 30))


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_batch_start"])
def test_ctrl_c_raises_keyboard_interrupt_and_keeps_sigint_handler(data, hook):
    interrupt = LambdaCallback(**{hook: lambda *_: signal.raise_signal(signal.SIGINT)})
    with handle_signals({signal.SIGINT: signal.default_int_handler}):
        with pytest.raises(KeyboardInterrupt):
            train_stage(data, interrupt)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_exits_cli_with_130(cli, history, plant, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SeedEachEpoch, "on_train_epoch_start", raise_interrupt)
    assert cli("train", "--data", history, *plant.options).code == 130


def test_early_stopped_stage_does_not_resume(data):
    settings = {"model.preliminary.patience": 1, "model.preliminary.epochs": 40}
    view = data.for_stage("preliminary", config=data.config.updated(settings))
    first, second = StepRecorder(), StepRecorder()
    assert_identical(train_stage(view, first), train_stage(view, second))
    assert 0 < len(first.steps) < 40 * 6
    assert second.steps == []


def test_checkpoints_are_saved_at_interval_and_last_epoch(data, monkeypatch):
    callback = StepRecorder()
    saved_after = []
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: len(callback.steps) * 1e5))
    monkeypatch.setattr(
        lightning.Trainer,
        "save_checkpoint",
        lambda trainer, *_, **__: saved_after.append(trainer.global_step),
    )
    train_stage(data, callback)
    assert saved_after == [12, 24, 30]


def test_failed_save_keeps_previous_checkpoint(data, monkeypatch):
    calls = itertools.count()
    save = torch.save

    def fail_second_save(checkpoint, file):
        if next(calls) == 1:
            file.write(b"PK")
            raise MemoryError
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", fail_second_save)
    with pytest.raises(MemoryError):
        train_stage(
            data.for_stage("preliminary", config=data.config.updated({"trainer.checkpoint_seconds": 0}))
        )
    assert list(CHECKPOINT.parent.iterdir()) == [CHECKPOINT]
    assert torch.load(CHECKPOINT)["global_step"] == 6


@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_corrupt_checkpoint_restarts_stage(data, caplog, size_fraction):
    expected = train_stage(data)
    finished = StepRecorder()
    assert_identical(train_stage(data, finished), expected)
    assert finished.steps == []
    os.truncate(CHECKPOINT, int(size_fraction * CHECKPOINT.stat().st_size))
    assert_identical(train_stage(data), expected)
    assert "is corrupt" in caplog.text


def test_slurm_hpc_checkpoint_is_ignored(data, monkeypatch):
    expected = train_stage(data, checkpoint_directory=None)
    Path("hpc_ckpt_1.ckpt").write_text("of another stage")
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert_identical(train_stage(data), expected)


@pytest.mark.parametrize("output_directory", ["file/model", "file/deeper/model", "x" * 300])
def test_unwritable_output_directory_is_rejected_before_training(cli, history, output_directory):
    Path("file").touch()
    result = cli("train", "--data", history, "--out", output_directory)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert "Cannot write" in result.err
    assert not Path("lightning_logs").exists()


def test_model_is_saved_to_logs_if_output_directory_appears_during_training(
    cli, plant, detector, monkeypatch
):
    plant.make_run(rows=2000).to_csv("normal.csv", index=False)
    monkeypatch.setattr(train_module, "_log_results", lambda *_: detector.save("m"))
    result = cli("train", "detector", "--data", "normal.csv", "--out", "m")
    fallback_directory = Path("lightning_logs/detector/version_0/model")
    assert result.code == 2
    assert f"model is in {fallback_directory}" in result.err
    assert wcnn.load(fallback_directory).summary != wcnn.load("m").summary == detector.summary
