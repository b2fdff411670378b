"""Seeded property tests: a large fault always raises an alarm, and missing data never reads as normal."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import wcnn

FIXTURES = Path(__file__).parents[1] / "fixtures"
HISTORY_ROWS = 3000
LIVE_ROWS = 2500
PLANT_COUNT = 8
MISSING_PATTERNS = [
    "none",
    "dropout",
    "gap",
    "intermittent",
    "recurring gaps",
    "sparse",
    "other sensors failed",
]


@cache
def build_plant(seed):
    """Return a detector of a random plant, the plant's next rows, and each tag's standard deviation."""
    rng = np.random.default_rng(seed)
    shape = (HISTORY_ROWS + LIVE_ROWS, int(rng.choice([2, 4, 7, 14])))
    decay = rng.choice([0, 0.6, 0.9])
    factors = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.normal(size=(shape[0], 2)), axis=0)
    values = factors @ rng.normal(size=(2, shape[1])) + rng.uniform(0.1, 1, shape[1]) * rng.normal(size=shape)
    if seed % 2:
        values += lfilter([0.2], [1, -0.998], rng.normal(size=shape), axis=0)
    frame = pd.DataFrame(100 + values * 10 ** rng.uniform(-2, 1, shape[1])).add_prefix("T")
    history = frame[:HISTORY_ROWS]
    model = wcnn.train("detector", history, {"trainer.figures": False})
    assert model.detector.is_stationary == (seed % 2 == 0)
    return model, frame[HISTORY_ROWS:].reset_index(drop=True), history.std()


def add_missing_values(frame, pattern, tag, onset, rng):
    """Return a copy with missing values. A single dropout or gap covers `onset`."""
    rows = np.arange(len(frame))
    length = rng.integers(6, 150)
    period = rng.integers(25, 90)
    is_single = (rows >= onset - rng.integers(length)) & (rows < onset + length)
    is_recurring = rows % period >= period - rng.integers(6, 15)
    others = [column for column in frame.columns if column != tag]
    is_missing, columns = {
        "none": (rows < 0, [tag]),
        "dropout": (is_single, [tag]),
        "gap": (is_single, frame.columns),
        "intermittent": (is_recurring, [tag]),
        "recurring gaps": (is_recurring, frame.columns),
        "sparse": (rng.random(len(frame)) < 0.6, [tag]),
        "other sensors failed": (rows >= onset - 20, others),
    }[pattern]
    frame = frame.copy()
    frame.loc[is_missing, columns] = np.nan
    return frame


def add_large_fault(frame, tag, size, onset, ramp_rows):
    """Return a copy in which a tag's mean ramps by `size` and stays there."""
    progress = np.clip((np.arange(len(frame)) - onset + 1) / ramp_rows, 0, 1)
    return frame.assign(**{tag: frame[tag] + size * progress})


def assert_alarm_is_raised_and_kept(readings, is_stationary, end_of_ramp):
    assert readings["alarm"][: end_of_ramp + 250].any()
    assert readings["status"][readings["alarm"]].isin(["unknown", "fault"]).any()  # The alarm log needs one.
    if is_stationary:
        assert readings["alarm"][end_of_ramp + 250 :].all()


@pytest.mark.parametrize("pattern", MISSING_PATTERNS)
@pytest.mark.parametrize("seed", range(PLANT_COUNT))
def test_shift_of_20_std_raises_alarm(seed, pattern):
    model, live, std = build_plant(seed)
    rng = np.random.default_rng([seed, MISSING_PATTERNS.index(pattern)])
    for onset, ramp_rows in [
        (-1, 1),
        (rng.integers(10, 500), 1),
        (rng.integers(500), rng.integers(50, 1500)),
    ]:
        tag = rng.choice(model.tags)
        direction = np.sign(live[tag].mean() - model.guard.mean[model.tags.index(tag)])
        faulty = add_large_fault(live, tag, 20 * direction * std[tag], onset, ramp_rows)
        readings = model.predict(add_missing_values(faulty, pattern, tag, onset, rng))[max(onset, 0) :]
        assert_alarm_is_raised_and_kept(readings, model.detector.is_stationary, ramp_rows)
        assert tag in [tags[0] for tags in readings["tags"][readings["alarm"]] if tags]


@pytest.mark.parametrize("seed", [0, 1])
def test_ramp_tracked_by_baselines_raises_alarm(seed):
    model, live, std = build_plant(seed)
    long_run = pd.concat([live, live[::-1]] * 6, ignore_index=True)
    faulty = add_large_fault(long_run, "T0", 22 * std["T0"], 0, len(long_run) - 500)
    readings = model.predict(faulty)[len(long_run) // 2 :]
    assert "T0" in [tags[0] for tags in readings["tags"][readings["alarm"]]]
    assert readings["status"].iloc[-1] == ("unknown" if model.detector.is_stationary else "drifted")


@pytest.mark.parametrize("pattern", MISSING_PATTERNS[1:])
@pytest.mark.parametrize("seed", range(0, PLANT_COUNT, 2))
def test_alarm_persists_through_missing_data_and_clears_after_fault(seed, pattern):
    model, live, std = build_plant(seed)
    rng = np.random.default_rng([seed, MISSING_PATTERNS.index(pattern)])
    tag = rng.choice(model.tags)
    faulty = live.copy()
    faulty.loc[200:1499, tag] += rng.uniform(4, 10) * std[tag]
    faulty[300:] = add_missing_values(faulty, pattern, tag, 700, rng)[300:]
    readings = model.predict(faulty)
    assert readings["alarm"][250:1500].all()
    assert not readings["status"][250:1500][faulty[tag].isna()].isin(["normal", "drifted"]).any()
    if pattern != "other sensors failed":
        assert readings["alarm"][1800:].mean() < 0.1


@pytest.mark.parametrize("pattern", MISSING_PATTERNS[1:5])
@pytest.mark.parametrize("seed", range(PLANT_COUNT))
def test_missing_normal_data_causes_no_persistent_alarm_or_warm_up(seed, pattern):
    model, live, _ = build_plant(seed)
    rng = np.random.default_rng([seed, MISSING_PATTERNS.index(pattern)])
    frame = add_missing_values(live, pattern, rng.choice(model.tags), 700, rng)
    readings = model.predict(frame)
    assert readings["alarm"].mean() < model.predict(live)["alarm"].mean() + 0.05
    assert (readings["status"] == "warming_up").sum() <= 2 * model.warm_up_rows
    for missing_tags, is_nan in zip(readings["missing"], frame.isna().to_numpy()):
        assert set(frame.columns[is_nan]) <= set(missing_tags)


@pytest.mark.parametrize("seed", range(PLANT_COUNT))
def test_restarts_during_missing_data_and_faults_preserve_readings(seed, assert_readings_equal):
    model, live, std = build_plant(seed)
    rng = np.random.default_rng(seed)
    tag = rng.choice(model.tags)
    faulty = add_large_fault(live[:350], tag, 25 * std[tag], 150, rng.integers(1, 100))
    frame = add_missing_values(faulty, MISSING_PATTERNS[1 + seed % 6], tag, 150, rng)
    boundaries = [0, *sorted(rng.integers(100, 300, size=5)), len(frame)]
    readings = []
    for start, stop in zip(boundaries, boundaries[1:]):
        with wcnn.Monitor(model, "state") as monitor:
            readings += map(monitor.update, frame[start:stop].to_dict("records"))
    assert_readings_equal(readings, model.predict(frame))


@pytest.mark.parametrize(
    "name",
    ["1/cnn", "1/detector", "1/paper", "2/cnn", "2/detector", "2/wandering-detector", "2/few-episodes"],
)
def test_stored_model_alarms_on_large_fault_with_any_missing_pattern(name, plant):
    model = wcnn.load(FIXTURES / f"format-{name}")
    rng = np.random.default_rng(list(name.encode()))
    live = plant.make_run(seed=70, rows=900)[plant.tags]
    for pattern in MISSING_PATTERNS:
        tag = rng.choice(plant.tags)
        std = model.guard.std[model.tags.index(tag)]
        ramp_rows = rng.choice([1, 300])
        frame = add_missing_values(
            add_large_fault(live, tag, 22 * std, 200, ramp_rows), pattern, tag, 200, rng
        )
        assert_alarm_is_raised_and_kept(model.predict(frame)[200:], model.detector.is_stationary, ramp_rows)


@pytest.mark.parametrize("pattern", ["intermittent", "recurring gaps"])
def test_recurring_missing_data_does_not_mask_trained_fault(model, plant, pattern):
    frame = plant.make_run("leak", 71, rows=700)[plant.tags]
    readings = model.predict(add_missing_values(frame, pattern, "FI-6", 0, np.random.default_rng(0)))[260:]
    assert readings["alarm"].all()
    assert set(readings["label"].dropna()) == {"leak"}


def test_step_after_constant_values_raises_alarm():
    model, live, std = build_plant(1)
    frame = live[:400].copy()
    frame.loc[200:208, "T0"] = frame["T0"][200]
    frame.loc[210:, "T0"] += 10 * std["T0"]
    assert model.predict(frame)["alarm"].argmax() == 211


@pytest.mark.parametrize("size", [50, 1000, 100_000])
def test_recurring_spikes_of_any_size_raise_alarm(size):
    model, live, std = build_plant(0)
    frame = live[:800].copy()
    frame.loc[500::10, "T1"] += size * std["T1"]
    assert model.predict(frame)["alarm"][520:].all()


@pytest.mark.parametrize("row_count", [1, 5])
def test_brief_stop_rule_match_does_not_clear_alarm(row_count):
    model, live, std = build_plant(0)
    frame = add_large_fault(live[:800], "T1", 6 * std["T1"], 200, 1)
    frame.loc[400 : 399 + row_count, "T0"] = 0
    readings = model.with_settings({"data.stopped": "T0 < 1"}).predict(frame)
    assert readings["alarm"][220:].all()
    assert set(readings["status"][400 + row_count :]) == {"unknown"}


@pytest.mark.parametrize(("columns", "row_count"), [("T0", 400), ("T0", 7), (slice(None), 7)])
def test_missing_values_do_not_confirm_stop(columns, row_count):
    model, live, std = build_plant(0)
    frame = add_large_fault(live[:800], "T1", 20 * std["T1"], 200, 1)
    frame.loc[400, "T0"] = 0
    frame.loc[401 : 400 + row_count, columns] = np.nan
    readings = model.with_settings({"data.stopped": "T0 < 1"}).predict(frame)
    assert readings["alarm"][220:].all()
    assert readings["status"].iloc[-1] == "unknown"


@pytest.mark.parametrize("interval", [3, 10])
def test_intermittent_stop_tag_confirms_stop(interval):
    model, live, _ = build_plant(0)
    frame = live[:600].copy()
    frame.loc[400:, "T0"] = np.where(np.arange(200) % interval, np.nan, 0)
    readings = model.with_settings({"data.stopped": "T0 < 1"}).predict(frame)
    assert set(readings["status"][400 + 5 * interval :]) == {"stopped"}


@pytest.mark.parametrize("size", [0, 20])
def test_large_fault_alarms_when_every_second_sample_is_lost(detector, plant, size):
    frame = plant.make_run(rows=700)[plant.tags]
    frame.iloc[400:, 0] += size * detector.guard.std[0]
    frame["time"] = pd.date_range("2026-03-01", periods=len(frame), freq="min")
    samples = frame.drop(range(301, 700, 2)).to_dict("records")
    monitor = wcnn.Monitor(detector)
    readings = [monitor.update(sample) for sample in samples][-100:]
    expected = ("unknown", True) if size else ("no_data", False)
    assert {(reading.status, reading.alarm) for reading in readings} == {expected}


def test_active_alarm_does_not_mask_later_fault_among_failed_sensors(detector, plant):
    first, second, *others = plant.tags
    frame = plant.make_run(rows=700)
    frame.loc[100:199, first] += 30 * detector.guard.std[0]
    frame.loc[200:, others] = np.nan
    frame.loc[500:, second] += 30 * detector.guard.std[1]
    readings = detector.predict(frame)
    assert readings["alarm"][120:].all()
    assert set(readings["status"][520:]) == {"unknown"}
    assert set(readings["tags"][520:].str[0]) == {second}
