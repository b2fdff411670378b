from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import lfilter

import wcnn
from wcnn.calibration import Fold, calibrate_model
from wcnn.calibration.cusum_thresholds import fit_cusum_thresholds
from wcnn.calibration.held_out_predictions import HeldOutPredictions
from wcnn.monitoring.inference.cusum import Cusum, CusumRule
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.serialization import pack_fields


@pytest.mark.parametrize("budget", [0.5, 5])
def test_fitted_thresholds_meet_budget_on_new_data(budget):
    def simulate_normal_logits(row_count, seed):
        noise = lfilter([0.5], [1, -0.95], np.random.default_rng(seed).normal(size=(row_count, 5)), axis=0)
        return noise + np.array([3, 0, 0, 0, 0])

    held_out = simulate_normal_logits(20_000, 0)
    cusum = Cusum(fit_cusum_thresholds(CusumRule.create_uncalibrated(5), held_out, budget, window=50))
    chunks = np.split(simulate_normal_logits(400_000, 1), 400)
    labels = np.concatenate([cusum.update(chunk)[0] for chunk in chunks])
    alarm_count = np.sum((labels[1:] > 0) & (labels[:-1] == 0)) / 20
    assert budget / 30 < alarm_count < budget * 1.2


def test_loaded_model_calibrates_from_recordings_without_mutation(saved_model_path, history):
    model = wcnn.load(saved_model_path)
    before = compute_model_fingerprint(model)
    validation = wcnn.load_corpus(model.config, history).recordings["validation"]
    np.testing.assert_equal(
        pack_fields(calibrate_model([Fold(model, validation)]).parameters), pack_fields(model.calibration)
    )
    other = calibrate_model([Fold(model, wcnn.read(history))])
    assert (
        compute_model_fingerprint(replace(model, calibration=other.parameters))
        != before
        == compute_model_fingerprint(model)
    )


def test_held_out_predictions_match_monitor_labels(model, plant):
    frame = plant.make_run("leak", 3).drop(range(300, 320))
    frame.loc[100:140, "FI-6"] = np.nan
    held_out = HeldOutPredictions([Fold(model, wcnn.read(frame))])
    labels = [
        diagnosis.update_labels(labeled.batch, labeled.probabilities).labels
        for diagnosis, labeled in held_out.iterate_diagnoses(model.calibration)
    ]
    expected = model.predict(frame).dropna(subset="window_label")["label"].fillna("normal")
    assert [model.classes[label] for label in np.concatenate(labels)] == expected.tolist()


def test_recordings_without_normal_operation_are_rejected(model, plant):
    with pytest.raises(wcnn.WcnnError, match="no full window of normal"):
        calibrate_model([Fold(model, wcnn.read(plant.make_run("leak", onset=0)))])
