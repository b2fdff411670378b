"""Updates that train networks or the multi-scale detector, and updates of stored models."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.updating import update

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINER_SETTINGS = {"trainer.figures": False, "trainer.progress": False, "trainer.accelerator": "cpu"}


def compute_named_fraction(model, frame, name):
    readings = model.predict(frame)[260:]
    return (readings["alarm"] & (readings["label"] == name)).mean()


def test_error_says_when_history_is_required(model, helpers, plant):
    data = helpers.add_offsets(helpers.simulate_run(), helpers.make_step("TI-5", 8), 1000, 1300)
    settings = helpers.write_log(data, (1001, 1310, "heat"))
    with pytest.raises(wcnn.WcnnError, match=r"new fault \(heat\).*leak, noise.*--history"):
        update(model, data, settings=settings)
    with pytest.raises(wcnn.WcnnError, match="no episode of noise"):
        update(model, data, [plant.make_run(), plant.make_run("leak")], settings)
    offsets = helpers.make_step("LI-4", -5) + 2 * helpers.stds * [1, -1, 1, 0, 0, -1]
    with pytest.raises(wcnn.WcnnError, match=r"diagnose the new normal rows as leak.*--history"):
        update(model, helpers.add_offsets(helpers.simulate_run(), offsets).assign(label="normal"))


def test_new_fault_is_added_to_old_ones_after_recalibration(model, helpers, plant, history):
    offsets = helpers.make_step("FI-1", 10)
    data = helpers.add_offsets(helpers.simulate_run(rows=3000), offsets)
    starts = (600, 1200, 1800)
    for start in starts:
        data = helpers.add_offsets(data, helpers.make_step("TI-5", 8), start, start + 250)
    settings = helpers.write_log(data, *((start + 1, start + 250, "heat") for start in starts))
    new = update(model, data, history, settings | TRAINER_SETTINGS | {"split.folds": 2}, assume_normal=True)
    assert new.classes == ["normal", "heat", "leak", "noise"]
    for fault in new.classes[1:]:
        assert (
            compute_named_fraction(new, helpers.add_offsets(plant.make_run(fault, 20), offsets), fault) > 0.8
        )
    metrics = new.summary["update"]
    assert (metrics["faults"], metrics["old"]["named"], metrics["new"]["named"]) == (1, 0, 1)
    assert [item["reason"] == "trained on" for item in metrics["annotations"]] == [True, True, False]
    assert "Still named, in the history's episodes: leak, noise." in new.summary["findings"]


def test_detector_learns_fault_name_and_then_keeps_it(detector, helpers, plant):
    data = helpers.add_offsets(helpers.simulate_run(), helpers.make_step("TI-5", 5), 800, 1200)
    settings = helpers.write_log(data, (801, 1200, "heat"))
    assert update(detector, data, settings=settings | {"model.cnn": False}).classes == ["normal"]
    update(detector, data, settings=settings | plant.settings | {"model.hard": []}).save("new")
    new = wcnn.load("new")
    assert (
        compute_named_fraction(
            new, helpers.add_offsets(plant.make_run(seed=20), helpers.make_step("TI-5", 5), 200), "heat"
        )
        > 0.8
    )
    assert set(new.summary["class_findings"]) <= set(new.summary["findings"])
    assert not any("budget" in message for message in new.summary["findings"])
    for fault in ("normal", "heat", "leak"):
        frame = plant.make_run(fault, 21)
        assert new.predict(frame)["alarm"].equals(detector.predict(frame)["alarm"])

    # These networks raise no alarm, so thresholds that accept a transient on TI-5 would hide the fault.
    data = helpers.add_offsets(helpers.simulate_run(4), helpers.make_step("TI-5", 6), 800, 950)
    with pytest.raises(wcnn.WcnnError, match="of the rows of heat"):
        update(new, data, settings=helpers.write_log(data, (801, 1050, "normal")))


def simulate_normal_rows(model, row_count):
    """Return rows from a stored model's own linear model of normal operation."""
    whitening = model.whitening
    tag_count = len(model.tags)
    past, present = whitening.kernel[:-tag_count], np.linalg.inv(whitening.kernel[-tag_count:])
    scaled = [np.zeros(tag_count)] * whitening.lags
    for residual in np.random.default_rng(0).normal(size=(row_count, tag_count)):
        scaled.append((residual - whitening.bias - np.ravel(scaled[-whitening.lags :]) @ past) @ present)
    return pd.DataFrame(whitening.mean + whitening.scale * scaled[-row_count:], columns=model.tags)


def test_format_1_detector_is_fitted_again():
    old = wcnn.load(FIXTURES / "format-1" / "detector")
    data = simulate_normal_rows(old, 3000)
    data[old.tags[1]] += 10 * old.whitening.scale[1]
    new = update(old, data[:2400], settings=TRAINER_SETTINGS, assume_normal=True)
    assert old.predict(data[2400:])["alarm"].mean() > 0.8 > 0.05 > new.predict(data[2400:])["alarm"].mean()
    assert new.summary["updated_from"] == [*old.former_fingerprints, compute_model_fingerprint(old)]


@pytest.mark.parametrize("name", ["format-1/cnn", "format-2/cnn"])
def test_stored_model_with_faults_is_updated_or_requires_history(name):
    old = wcnn.load(FIXTURES / name)
    data = simulate_normal_rows(old, 2000)
    data[old.tags[1]] += 10 * old.whitening.scale[1]
    if old.detector.kind == "adaptive":
        assert update(old, data[:1500].assign(label="normal")).predict(data[1500:])["alarm"].mean() < 0.05
    else:
        with pytest.raises(wcnn.WcnnError, match="--history"):
            update(old, data)
