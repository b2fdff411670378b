"""Updates of a detector from new data alone. Each new model is evaluated on a run that it never saw."""

import numpy as np
import pytest

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.updating import update


@pytest.mark.parametrize(("tag", "size"), [("TI-2", 1.5), ("FI-6", -12)])
def test_update_after_recalibration_keeps_sensitivity(detector, helpers, tag, size):
    offsets = helpers.make_step(tag, size)
    new = update(detector, helpers.add_offsets(helpers.simulate_run(), offsets), assume_normal=True)
    assert new.summary["recalibrations"] == [
        {tag: {"gain": 1, "offset": pytest.approx(offsets.sum(), rel=0.05)}}
    ]
    unseen = helpers.simulate_run(2, 1000)
    assert not helpers.is_in_control(detector, helpers.add_offsets(unseen, offsets))
    scores = new.predict(helpers.add_offsets(unseen, offsets))["score"]
    np.testing.assert_allclose(scores, detector.predict(unseen)["score"], atol=0.1)
    assert helpers.is_in_control(new, helpers.add_offsets(unseen, offsets))


def test_new_unit_scales_smallest_step(detector, helpers):
    def convert_unit(frame):
        return frame.assign(**{"PI-3": frame["PI-3"] * 100})

    new = update(detector, convert_unit(helpers.simulate_run()), assume_normal=True)
    assert helpers.is_in_control(new, convert_unit(helpers.simulate_run(2, 1000)))
    assert 50 < new.summary["smallest_steps"]["PI-3"] / detector.summary["smallest_steps"]["PI-3"] < 150


def test_new_loads_are_added_to_old_ones(detector, helpers):
    second = update(
        detector, helpers.add_offsets(helpers.simulate_run(), 12 * helpers.load_offsets), assume_normal=True
    )
    third = update(
        second, helpers.add_offsets(helpers.simulate_run(3), 18 * helpers.load_offsets), assume_normal=True
    )
    for load in (0, 12, 18):
        unseen = helpers.add_offsets(helpers.simulate_run(2, 1000), load * helpers.load_offsets)
        assert helpers.is_in_control(third, unseen)
        assert helpers.is_step_detected(third, unseen)
    assert third.summary["updated_from"] == [
        compute_model_fingerprint(detector),
        compute_model_fingerprint(second),
    ]


@pytest.mark.parametrize(("load", "size"), [(6, 8), (12, 30)])
def test_alarm_at_new_load_ends_with_its_fault(detector, helpers, load, size):
    data = helpers.add_offsets(helpers.simulate_run(), load * helpers.load_offsets)
    new = update(detector, data, assume_normal=True)
    alarm = new.predict(helpers.add_offsets(data, helpers.make_step("TI-5", size), 1000, 1300))["alarm"]
    assert alarm[1010:1300].all()
    assert not alarm[1450:].any()


@pytest.mark.parametrize("value", [np.nan, 401.0])
def test_missing_or_frozen_tag_keeps_its_parameters(detector, helpers, value):
    offsets = helpers.make_step("TI-2", 8)
    data = helpers.add_offsets(helpers.simulate_run(), offsets).assign(**{"FI-6": value})
    new = update(detector, data, assume_normal=True)
    assert helpers.is_step_detected(new, helpers.add_offsets(helpers.simulate_run(2, 1000), offsets), "FI-6")
    assert new.ranges.max_flat_rows[5] == detector.ranges.max_flat_rows[5]


def test_recalibration_is_found_on_nonstationary_plant_if_data_has_its_step(nonstationary, helpers):
    old, data = nonstationary
    shifted = helpers.add_offsets(data, helpers.make_step("TI-2", 60), start=500)
    new = update(old, shifted[:2500], assume_normal=True)
    assert list(new.summary["recalibrations"][0]) == ["TI-2"]
    assert new.predict(shifted[2500:])["alarm"].sum() <= old.predict(data[2500:])["alarm"].sum()


def test_offset_from_first_row_is_new_level_on_nonstationary_plant(nonstationary, helpers):
    old, data = nonstationary
    shifted = helpers.add_offsets(data, helpers.make_step("TI-2", 60))
    new = update(old, shifted[:2500], assume_normal=True)
    assert new.summary["recalibrations"] == []
    before, after = old.predict(shifted[2500:]), new.predict(shifted[2500:])
    assert (before["status"] == "drifted").mean() > 0.8 > 0.3 > (after["status"] == "drifted").mean()
    assert after["alarm"].sum() <= old.predict(data[2500:])["alarm"].sum()
    assert new.summary["update"]["new"]["smallest_steps"] == new.summary["update"]["old"]["smallest_steps"]


@pytest.mark.parametrize(("is_stationary", "size"), [(True, 25), (False, 6), (False, 25)])
def test_seasonal_change_is_drift_and_old_level_stays_normal(
    detector, nonstationary, helpers, is_stationary, size
):
    old, data = (detector, helpers.simulate_run(rows=4000)) if is_stationary else nonstationary
    season = np.minimum(np.arange(len(data)) / 2500, 1) * size * old.guard.std[0]
    is_alarm = size > old.guard.constants.threshold
    new = update(old, data.assign(**{"FI-1": data["FI-1"] + season}), assume_normal=is_alarm)
    assert new.summary["recalibrations"] == []
    assert "Drift" in helpers.get_messages(new)
    assert new.predict(data)["alarm"].mean() <= old.predict(data)["alarm"].mean() + 0.01
    assert (new.guard.accepted_levels is not None) == is_alarm


def test_history_on_earlier_calibration_keeps_noisier_old_load(detector, helpers, plant):
    history = helpers.simulate_run(0, 6000)
    offsets = helpers.make_step("TI-2", 8)
    second = update(detector, helpers.add_offsets(helpers.simulate_run(), offsets), assume_normal=True)
    data = helpers.simulate_run(3)
    data[plant.tags] = (data[plant.tags] + history[plant.tags].mean()) / 2
    third = update(
        second, helpers.add_offsets(data, offsets + 12 * helpers.load_offsets), history, assume_normal=True
    )
    assert "on the history and the new rows" in helpers.get_messages(third)
    assert helpers.is_in_control(third, helpers.add_offsets(helpers.simulate_run(2, 1000), offsets))
    assert not helpers.is_in_control(third, helpers.simulate_run(2, 1000))


def test_monitor_continues_with_new_model(detector, helpers):
    data = helpers.add_offsets(helpers.simulate_run(), helpers.make_step("TI-2", 8))
    samples = data[:110].to_dict("records")
    with wcnn.Monitor(detector, "state") as monitor:
        assert [monitor.update(sample) for sample in samples[:70]][-1].alarm
    with wcnn.Monitor(update(detector, data, assume_normal=True), "state") as monitor:
        readings = [monitor.update(sample) for sample in samples[70:]]
    assert readings[0].alarm
    assert {reading.status for reading in readings} == {"normal"}
    assert not readings[-1].alarm
