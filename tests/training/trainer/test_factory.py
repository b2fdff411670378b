"""The messages and the progress bar of a stage's Trainer."""

import logging
import sys

import pytest

from wcnn.training import Fitter, PlantDataModule


@pytest.fixture(scope="module")
def data(plant):
    settings = {"model.preliminary.steps": 4, "model.preliminary.epochs": 2, "trainer.progress": True}
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)


@pytest.mark.parametrize("name", ["lightning.pytorch", "lightning.fabric"])
def test_training_restores_lightning_log_level(data, caplog, name):
    with caplog.at_level(logging.INFO, name):
        Fitter().stage(data)
        assert logging.getLogger(name).level == logging.INFO


def test_tty_gets_progress_bar_on_stderr(data, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Fitter().stage(data)
    output = capsys.readouterr()
    assert output.out == ""
    assert "4/4" in output.err and "preliminary/val_fdr=" in output.err


def test_pipe_gets_one_log_line_per_epoch(data, capsys, caplog):
    with caplog.at_level(logging.INFO, "wcnn"):
        Fitter().stage(data)
    assert capsys.readouterr() == ("", "")
    assert [message.rpartition(" ")[0] for message in caplog.messages] == [
        f"Epoch {epoch} of 2: preliminary/val_fdr" for epoch in (1, 2)
    ]
