"""Models and states that released versions wrote. Never regenerate these fixtures: users have such files."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

import wcnn
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint

FIXTURES = Path(__file__).parent / "fixtures"
INCOMPLETE_FEED = pd.read_csv(FIXTURES / "format-1" / "feed.csv")
CLEAN_FEED = pd.read_csv(FIXTURES / "format-2" / "clean-feed.csv")
SAMPLES_IN_STATE = 240
# In this row a tag is constant by chance. Two models then stopped scoring it, which hid faults.
FIRST_FLAT_ROW = 1007
FLAT_SENSITIVE_MODELS = ["2/wandering-detector", "2/few-episodes"]
MODELS = ["1/cnn", "1/detector", "1/paper", "2/cnn", "2/detector", *FLAT_SENSITIVE_MODELS]


@cache
def load_stored_model(name):
    return wcnn.load(FIXTURES / f"format-{name}")


def read_recorded_readings(name):
    readings = pd.read_parquet(FIXTURES / f"format-{name}-readings.parquet")
    readings = readings.assign(tags=readings["tags"].map(list), missing=readings["missing"].map(list))
    if "deviations" in readings:
        readings["deviations"] = readings["deviations"].map(json.loads)
    return readings


def resume_from_state(model_name, state_name, feed):
    """Return the readings up to row 700, with a second restart from the current format."""
    state = shutil.copy(FIXTURES / f"format-{state_name}.state", "state")
    model = wcnn.load(load_stored_model(model_name).save("new"))
    readings = []
    for part in (feed[SAMPLES_IN_STATE:300], feed[300:700]):
        monitor = wcnn.Monitor(model, state)
        readings += [monitor.update(sample) for sample in part.to_dict("records")]
    assert readings[0].alarm
    return pd.DataFrame(readings)


@pytest.mark.parametrize("name", MODELS)
def test_stored_model_keeps_readings_on_clean_data_before_and_after_saving(assert_readings_equal, name):
    model = load_stored_model(name)
    rows = slice(FIRST_FLAT_ROW if name in FLAT_SENSITIVE_MODELS else None)
    expected = read_recorded_readings(f"{name}-clean")[rows]
    assert_readings_equal(model.predict(CLEAN_FEED)[rows][expected.columns], expected)
    assert_readings_equal(wcnn.load(model.save("new")).predict(CLEAN_FEED)[rows][expected.columns], expected)


@pytest.mark.parametrize("name", MODELS[:4])
def test_stored_model_keeps_window_labels_and_missing_tags_with_missing_data(assert_readings_equal, name):
    columns = ["window_label", "missing"]
    assert_readings_equal(
        load_stored_model(name).predict(INCOMPLETE_FEED)[columns], read_recorded_readings(name)[columns]
    )


def test_only_format_1_stores_markers_and_saving_keeps_fingerprint():
    markers = {"detection/score-saturates", "class-profiles/regresses-dead-tags", "alarm-tags/ranked-by"}
    assert not markers & set(load_stored_model("2/cnn").learned())
    model = load_stored_model("1/cnn")
    reloaded = wcnn.load(model.save("new"))
    assert markers <= set(reloaded.learned())
    assert compute_model_fingerprint(reloaded) == compute_model_fingerprint(model)


def test_oldest_fixture_keeps_readings(assert_readings_equal):
    expected = pd.read_json(FIXTURES / "model-format-1.jsonl", lines=True).drop(columns="time")
    readings = wcnn.load(FIXTURES / "model-format-1").predict(FIXTURES / "model-format-1.csv")
    assert_readings_equal(readings[expected.columns], expected)


@pytest.mark.parametrize(
    ("model_name", "state_name"), [*((name, name) for name in MODELS[4:]), ("1/cnn", "2/format-1-cnn")]
)
def test_stored_state_resumes_during_alarm(assert_readings_equal, model_name, state_name):
    expected = read_recorded_readings(f"{model_name}-clean")[SAMPLES_IN_STATE:700]
    assert_readings_equal(resume_from_state(model_name, state_name, CLEAN_FEED)[expected.columns], expected)


@pytest.mark.parametrize("name", ["1/cnn", "1/detector", "2/cnn"])
def test_stored_state_resumes_during_alarm_with_missing_data(assert_readings_equal, name):
    columns = ["status", "label", "window_label", "alarm", "missing"]
    rows = slice(230)  # Until the fault ends. Format 2 kept a false alarm after that.
    expected = read_recorded_readings(name)[SAMPLES_IN_STATE:]
    assert_readings_equal(
        resume_from_state(name, name, INCOMPLETE_FEED)[columns][rows], expected[columns][rows]
    )


def test_format_1_state_is_rejected_by_other_model():
    state = shutil.copy(FIXTURES / "format-1" / "cnn.state", "state")
    with pytest.raises(wcnn.WcnnError, match="another model"):
        wcnn.Monitor(load_stored_model("1/detector"), state)


def test_format_2_state_transfers_alarm_to_other_model():
    state = shutil.copy(FIXTURES / "format-2" / "few-episodes.state", "state")
    monitor = wcnn.Monitor(load_stored_model("2/detector"), state, move=True)
    readings = [monitor.update(sample) for sample in CLEAN_FEED[SAMPLES_IN_STATE:300].to_dict("records")]
    assert {(reading.status, reading.alarm) for reading in readings} == {("unknown", True)}


@pytest.mark.parametrize(("constant", "factor"), [("drift", 2), ("hysteresis", 0.5), ("max_increment", 0.5)])
def test_recorded_readings_detect_changed_cusum_constant(constant, factor):
    model = load_stored_model("1/cnn")
    rule = model.calibration.label_cusum
    rule = replace(rule, **{constant: factor * getattr(rule, constant)})
    changed = replace(model, calibration=replace(model.calibration, label_cusum=rule))
    assert (changed.predict(CLEAN_FEED)["status"] != read_recorded_readings("1/cnn-clean")["status"]).any()
