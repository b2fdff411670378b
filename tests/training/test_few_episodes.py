"""Diagnosis from few, short or dissimilar episodes, and with a failed sensor."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import wcnn
from wcnn.calibration.prior_adjustment import merge_into_normal
from wcnn.data.preprocessing.sensor_validation import ValidatedRows
from wcnn.monitoring.inference.whitening import Imputer
from wcnn.monitoring.inference.window_buffer import WindowBuffer
from wcnn.training import PlantDataModule
from wcnn.training.hard_faults import find_by_discriminant
from wcnn.training.trainer.callbacks import SeedEachEpoch


@pytest.fixture(scope="module")
def settings(plant, tmp_path_factory):
    logs = str(tmp_path_factory.mktemp("logs"))
    return plant.settings | {"split.cross_validate": "auto", "split.folds": 2, "trainer.logs": logs}


@pytest.fixture(scope="module")
def single_episode_runs(plant):
    return [plant.make_run(fault, rows=800, onset=400) for fault in ("normal", "leak", "noise")]


@pytest.fixture(scope="module")
def fold_model(single_episode_runs, settings):
    return wcnn.train("plant", single_episode_runs, settings)


def test_single_episode_model_classifies_new_runs_with_capped_confidence(fold_model, plant):
    report = wcnn.evaluate(
        fold_model, [plant.make_run(fault, seed) for fault in fold_model.classes for seed in (20, 21)]
    )
    assert report.mean_online_fdr > 95
    assert report.false_alarms == 0
    readings = pd.concat(report.readings)
    assert readings["confidence"][readings["status"] == "fault"].max() == 0.75
    assert report.classes["leak"]["diagnosis_delay"] < 15


def test_summary_has_out_of_fold_and_ensemble_metrics(fold_model):
    summary = fold_model.summary
    assert "test" not in summary
    assert summary["episodes"] == {"leak": 1, "noise": 1}
    assert summary["out_of_fold"]["mean_online_fdr"] > 90
    assert summary["members"]["cascade"]["fdr"] > 90
    assert sum(member["share"] for member in summary["members"].values()) == pytest.approx(1)
    assert any("Only one episode" in message for message in summary["findings"])


def test_messages_state_confidence_cap_only_with_ensemble(fold_model, single_episode_runs, settings, plant):
    assert "at most 0.75" in " ".join(fold_model.summary["findings"])
    model = wcnn.train("plant", single_episode_runs, settings | {"model.members": False, "model.hard": []})
    (message,) = (message for message in model.summary["findings"] if "Only one episode" in message)
    assert "at most" not in message
    assert model.predict(plant.make_run("leak", 20))["confidence"][300:].max() > 0.75


@pytest.mark.parametrize("size", [3, 15])
def test_scaled_fault_keeps_label(fold_model, plant, size):
    frame = plant.make_run("normal", 5)
    frame.loc[200:, "LI-4"] -= size  # The training fault has size 5.
    assert (fold_model.predict(frame)["label"][250:] == "leak").mean() > 0.95


def test_unseen_fault_is_unknown(fold_model, plant):
    assert (fold_model.predict(plant.make_run("heat", 5))["status"][250:] == "unknown").mean() > 0.85


def test_confidence_decreases_with_profile_distance(fold_model, plant):
    def compute_median_confidence(temperature_offset):
        frame = plant.make_run("leak", 5)
        frame.loc[200:, "TI-5"] += temperature_offset
        infinite_thresholds = replace(fold_model.calibration, open_set_thresholds=np.full((3, 3), np.inf))
        return (
            replace(fold_model, calibration=infinite_thresholds).predict(frame)["confidence"][300:].median()
        )

    assert compute_median_confidence(1.5) < 0.6 * compute_median_confidence(0)


def test_detector_flag_lowers_normal_probability(fold_model):
    uniform = np.log(np.full((3, 3), 1 / 3))
    probabilities = np.exp(fold_model.calibration.combiner.apply_flag_bias(uniform, np.array([0.9, 1.2, 4])))
    np.testing.assert_allclose(probabilities, [[1 / 3] * 3, [1 / 101, 50 / 101, 50 / 101], [1 / 3] * 3])


def test_saved_ensemble_gives_batch_readings_across_restart(fold_model, plant, assert_readings_equal):
    frame = plant.make_run("leak", 7, rows=330).drop(columns="label").drop(range(60, 75))
    frame.loc[150:260, "FI-6"] = np.nan
    model = wcnn.load(fold_model.save("model"))
    readings = []
    for part in (frame[:200], frame[200:]):
        monitor = wcnn.Monitor(model, "state")
        readings += [dict(monitor.update(sample)) for sample in part.to_dict("records")]
    assert_readings_equal(readings, fold_model.predict(frame))
    assert readings[-1]["label"] == "leak"


def test_reading_lists_faults_hidden_by_failed_sensor(model, plant):
    def predict_with_failed_sensor(fault, failed_tag):
        frame = plant.make_run(fault, 9)
        frame.loc[100:, failed_tag] = np.nan
        return model.predict(frame)[260:]

    readings = predict_with_failed_sensor("normal", "LI-4")
    assert set(readings["status"]) == {"normal"}
    assert set(readings["undetectable"].map(tuple)) == {("leak",)}
    assert not readings["alarm"].any()
    assert set(predict_with_failed_sensor("noise", "LI-4")["label"]) == {"noise"}
    assert set(predict_with_failed_sensor("normal", "FI-6")["undetectable"].map(tuple)) == {()}


def test_window_label_depends_only_on_window(fold_model, plant):
    frame = plant.make_run("noise", 8)
    changed = frame.copy()
    changed.loc[:149, "LI-4"] -= 10
    assert fold_model.predict(frame)["window_label"][199:].equals(
        fold_model.predict(changed)["window_label"][199:]
    )


def test_interrupted_fold_resumes_and_excludes_test_files(
    fold_model, single_episode_runs, settings, monkeypatch
):
    original_hook = SeedEachEpoch.on_train_epoch_start
    epochs = []

    def interrupt_epoch(self, trainer, module):
        epochs.append(trainer.current_epoch)
        if len(epochs) == 7:
            raise MemoryError
        original_hook(self, trainer, module)

    monkeypatch.setattr(SeedEachEpoch, "on_train_epoch_start", interrupt_epoch)
    test_run = single_episode_runs[1].assign(**{"LI-4": 3 * single_episode_runs[1]["LI-4"]})
    arguments = ("plant", [*single_episode_runs, test_run], settings | {"split.test_files": "frame 3"})
    with pytest.raises(MemoryError):
        wcnn.train(*arguments)
    resumed = wcnn.train(*arguments)
    assert len(epochs) == 3 * (3 + 2) + 1
    np.testing.assert_equal(resumed.learned(), fold_model.learned())
    assert "test" in resumed.summary


def make_run_with_short_faults(plant, seed):
    frame = plant.make_run("normal", seed, rows=2400)
    frame["running"] = 1
    for number, start in enumerate(range(200, 2300, 200)):
        rows = slice(start, start + 19)
        if number % 2:
            frame.loc[rows, "LI-4"] -= 10
        else:
            frame.loc[rows, "running"] = 0
        frame.loc[rows, "label"] = "leak" if number % 2 else "trip"
    return frame


def test_short_episodes_and_binary_tag_trip_are_diagnosed(plant, cli):
    make_run_with_short_faults(plant, 0).to_csv("history.csv", index=False)
    options = [option for option in plant.options if "hard" not in option and "split" not in option]
    result = cli("train", "--data", "history.csv", "--out", "model", *options, "--set=split.folds=2")
    assert "Out of fold" in result.out
    assert "Too short" not in result.out
    assert "held-out" not in result.out + result.err
    report = wcnn.evaluate(wcnn.load("model"), make_run_with_short_faults(plant, 1))
    assert [report.classes[name]["missed_diagnosis"] for name in ("leak", "trip")] == [0, 0]
    assert report.classes["normal"]["online_fdr"] > 90


def test_class_is_merged_only_if_all_episodes_resemble_normal():
    rng = np.random.default_rng(0)
    targets = np.repeat([0, 1, 1, 1, 1], 200)
    episodes = np.repeat(range(5), 200)
    logits = rng.normal(size=(1000, 2))
    energies = np.ones(1000)

    def is_merged(logits, energies):
        probabilities = torch.tensor(logits).softmax(1).numpy()
        return merge_into_normal(probabilities, targets, episodes, energies)[1, 1] == 0

    assert is_merged(logits, energies)
    assert not is_merged(logits + np.outer(episodes == 1, [0, 5]), energies)
    assert not is_merged(logits, energies + 9 * targets)


def test_discriminant_finds_similar_faults(plant):
    frames = plant.make_history() + [
        plant.make_run("leak", seed).replace({"leak": "twin"}) for seed in range(5, 10)
    ]
    data = PlantDataModule(data=frames, settings=plant.settings)
    assert [data.corpus.classes[index] for index in find_by_discriminant([data])] == ["leak", "twin"]


def test_sensor_dropout_matches_monitor_imputation(plant):
    data = PlantDataModule(data=plant.make_history(), settings=plant.settings)
    whitening = data.front.whitening()
    buffer = WindowBuffer(50, Imputer(whitening, np.full(6, -np.inf), np.full(6, np.inf)), with_features=True)
    values = data.corpus.segments["train"][0].values[:400].astype(float)
    is_failed = np.outer(np.arange(400) >= 10, np.arange(6) == 3)
    all_rows = np.ones(400, dtype=bool)
    block = ValidatedRows(values, is_failed, is_failed, is_failed, is_usable=all_rows, is_scorable=all_rows)
    expected = buffer.append(block).features[-44:]

    windows = data.windows("train").get_batch(np.array([350]))
    assert np.abs(windows[0].numpy() - expected).max() > 1
    data.dead_tags("train").drop_tags(windows, torch.tensor([350]), torch.tensor([3]))
    np.testing.assert_allclose(windows[0], expected, atol=1e-3)


def test_model_trains_on_200_normal_rows_and_runs_that_begin_in_their_fault(plant, settings):
    normal = [plant.make_run("normal", seed, rows=100) for seed in range(2)]
    faulty = [
        plant.make_run(fault, seed, rows=300, onset=0) for fault in ("leak", "noise") for seed in range(2)
    ]
    model = wcnn.train("plant", normal + faulty, settings | {"model.hard": []})
    report = wcnn.evaluate(model, [plant.make_run(fault, 20, onset=0) for fault in model.classes])
    assert min(report.classes[name]["online_fdr"] for name in model.classes) > 85
