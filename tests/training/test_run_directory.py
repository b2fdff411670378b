"""The records in a run's directory."""

from importlib import metadata
from pathlib import Path

import yaml

import wcnn


def read_record(model, name):
    return yaml.safe_load(Path(model.config.trainer.logs, model.summary["logs"], name).read_text())


def test_run_records_package_versions_and_data_digest(model, history):
    record = read_record(model, "metadata.yaml")
    dataset = wcnn.load_corpus(model.config, history)
    assert record["data_digest"] == dataset.digest() != record["test_data_digest"] == dataset.digest(["test"])
    for name in ("torch", "lightning", "numpy"):
        assert record["packages"][name] == metadata.version(name)


def test_run_records_effective_lags(plant):
    runs = [plant.make_run("leak", seed, rows=300, onset=150) for seed in range(5)]
    model = wcnn.train(
        "plant", runs, plant.settings | {"model.hard": [], "model.preliminary.steps": 2}, test=False
    )
    assert model.whitening.lags < model.config.model.lags
    assert read_record(model, "config.yaml")["model"]["lags"] == model.whitening.lags
    assert read_record(model, "hparams.yaml")["lags"] == model.whitening.lags


def test_search_trial_writes_run_records(plant):
    runs = [plant.make_run("leak", seed, rows=300, onset=150) for seed in range(5)]
    space = {"model.preliminary.dropout": [0.1]}
    settings = {"model.hard": [], "model.preliminary.steps": 2, "search.space": space}
    wcnn.search("plant", runs, plant.settings | settings, trials=1)
    directory = Path("lightning_logs/plant-search/trial_0")
    assert yaml.safe_load((directory / "hparams.yaml").read_text())["lags"] < 6
    assert "optuna" in yaml.safe_load((directory / "metadata.yaml").read_text())["packages"]


def test_log_directory_expands_tilde(plant, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    wcnn.train("detector", plant.make_run(rows=2000), {"trainer.logs": "~/logs", "trainer.figures": False})
    assert (tmp_path / "home/logs/detector/version_0/config.yaml").exists()
    assert not Path("~").exists()
