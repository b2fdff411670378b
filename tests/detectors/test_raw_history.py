"""Training on history with artifacts finds them, keeps false alarms rare, and still detects a step.

Each `add_` function modifies a case, and returns the (kind, tag) that training must exclude, if any.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.detectors.adaptive import estimator

TAGS = [f"T{number}" for number in range(6)]


def add_stop(case):
    start = case.rng.integers(7000)
    case.history.loc[start : start + case.rng.integers(10, 400), TAGS] = case.rng.uniform(0, 0.1)
    return "stop", None


def add_dropouts(case):
    for start in case.rng.integers(7000, size=case.rng.integers(1, 12)):
        case.history.loc[start : start + 5, "T1"] = 0
    return "dropout", "T1"


def add_upset(case):
    start = case.rng.integers(7000)
    case.history.loc[start : start + 99, "T1"] += case.rng.choice([-20, 40, 900]) * np.hanning(100)
    return "upset", "T1"


def add_range_change(case):
    case.history.loc[: case.rng.integers(1000, 6000), "T1"] /= 1000
    return "old range", "T1"


def add_stuck_period(case):
    start = case.rng.integers(5000)
    case.history.loc[start : start + case.rng.integers(200, 2000), "T1"] = 50.3
    return "stuck", "T1"


def add_long_nonzero_stop(case):
    start = case.rng.integers(4000)
    case.history.loc[start : start + 1400, TAGS] = 15 + 0.1 * case.history[TAGS]
    return "stop", None


def add_temporary_range_change(case):
    start = case.rng.integers(500, 4000)
    case.history.loc[start : start + 1000, "T1"] *= 1000
    return "upset", "T1"


def add_missing_period(case):
    start = case.rng.integers(6000)
    case.history.loc[start : start + 900, "T3"] = np.nan


def add_counters(case):
    case.add_tag("total", lambda rows: np.cumsum(case.rng.uniform(0, 2, len(rows))) % 4000)
    case.add_tag("hours", lambda rows: 1e4 + rows // 60 / 10)


def add_set_points(case):
    case.add_tag("late step", lambda rows: 50 + (rows >= 7100))
    case.add_tag("ramped", lambda rows: np.interp(rows, [2000, 2200, 5000, 5200], [3, 4, 4, 2]))
    case.add_tag("moves later", lambda rows: 20 + 0.01 * (rows >= 7700))


def add_on_off_tags(case):
    case.add_tag("running", lambda rows: rows // 430 % 3 > 0)
    case.add_tag("pump flow", lambda rows: (rows // 430 % 3 > 0) * case.rng.normal(30, 0.3, len(rows)))


ARTIFACTS = [
    add_stop,
    add_dropouts,
    add_upset,
    add_range_change,
    add_stuck_period,
    add_missing_period,
    add_counters,
    add_set_points,
    add_on_off_tags,
]
LONG_ARTIFACTS = [add_long_nonzero_stop, add_temporary_range_change]


def test_clean_history_has_no_exclusions(case):
    case.train_model()
    assert not case.set_aside
    assert ("was nonstationary" if case.is_nonstationary else "was stationary") in case.messages
    case.assert_detects_step_only()


@pytest.mark.parametrize("add_artifact", ARTIFACTS + LONG_ARTIFACTS)
def test_artifact_is_excluded_and_sensitivity_is_kept(case, add_artifact):
    expected = add_artifact(case)
    case.train_model()
    assert expected is None or expected in case.set_aside
    case.assert_detects_step_only()


@pytest.mark.parametrize("seed", range(12))
def test_mixed_artifacts_keep_sensitivity(make_case, seed):
    case = make_case(seed + 1, is_nonstationary=seed % 3 == 2)
    for index in case.rng.permutation(len(ARTIFACTS))[:4]:
        ARTIFACTS[index](case)
    case.train_model()
    case.assert_detects_step_only(step=10)


@pytest.mark.parametrize(("stride", "digits"), [(3, 3), (10, 2), (30, 2), (10, 9)])
@pytest.mark.parametrize("kind", ["interpolated", "held"])
def test_compressed_history_generalizes_to_raw_live_data(case, kind, stride, digits):
    case.history.loc[case.history.index % stride > 0] = np.nan
    case.history = case.history.interpolate() if kind == "interpolated" else case.history.ffill()
    case.history = case.history.round(digits)
    case.train_model()
    assert "Compressed by the historian" in case.messages
    assert case.is_nonstationary or (case.model.predict(case.live)["status"] == "drifted").mean() < 0.2
    case.assert_detects_step_only(step=15)


@pytest.mark.parametrize("change", ["level", "std around zero"])
def test_persistent_change_in_history_keeps_tag_sensitive(make_case, change):
    case = make_case()
    if change == "level":
        case.history.loc[:4000, "T1"] += 200
    else:
        case.history["T1"] -= 50
        case.live["T1"] -= 50
        case.history.loc[:3600, "T1"] *= 1000
    case.train_model()
    case.live.loc[1000:, "T1"] += 15
    alarm = case.model.predict(case.live)["alarm"]
    assert (alarm[:1000].any(), alarm[1000:1010].any()) == (False, True)


def test_tag_missing_in_declared_stops_is_kept(make_case):
    case = make_case()
    case.add_tag("run", lambda rows: (rows < 2000) | (rows > 4500))
    case.history.loc[2000:4500, "T1"] = np.nan
    case.train_model(data__stopped="run = 0")
    case.assert_detects_step_only()


def test_counters_are_reported_and_set_point_change_is_drifted(make_case):
    case = make_case()
    add_counters(case)
    add_set_points(case)
    readings = case.train_model().predict(case.live)
    assert "not watched: total, hours" in case.messages
    assert case.model.summary["smallest_steps"]["total"] is None
    assert readings["status"][600:].eq("drifted").all()
    assert readings["deviations"][600] == {"moves later": {"value": 20.01, "expected": 20}}


def test_artifacts_keep_networks_sensitive(plant):
    frames = plant.make_history()
    for frame in frames[:5]:
        frame.loc[100:105, "LI-4"] = 0
    for index, frame in enumerate(frames):
        frame["total"] = 1000.0 * index + np.cumsum(np.abs(frame["FI-1"])) / 1250
        frame["set point"] = 50.0
    model = wcnn.train("plant", frames, plant.settings)
    assert model.whitening.scale[model.tags.index("LI-4")] < 2.5
    fresh = plant.make_run("leak", 60).assign(**{"total": 1e5 + 1.1 * np.arange(500), "set point": 55.0})
    readings = model.predict(fresh)
    assert not readings["alarm"][:200].any()
    assert (readings["label"][230:] == "leak").all()


def test_stuck_tag_with_flicker_is_missing_despite_stuck_training_file(plant):
    frames = plant.make_history()
    frames[6]["FI-6"] = 400.0
    model = wcnn.train("plant", frames, plant.settings)
    frame = plant.make_run(seed=61)
    frame.loc[200:, "FI-6"] = 401 + 0.1 * np.random.default_rng(0).integers(-1, 2, 300)
    assert {tuple(tags) for tags in model.predict(frame)["missing"][260:]} == {("FI-6",)}


def test_reported_step_is_detected_and_one_tenth_is_not(make_case):
    case = make_case(5)
    steps = case.train_model().summary["smallest_steps"]
    for tag, step in steps.items():
        for factor, expected in ((1.5, True), (0.1, False)):
            frame = case.live[:600].copy()
            frame.loc[550:, tag] += factor * step
            assert case.model.predict(frame)["alarm"].any() == expected, (tag, factor)


def test_insensitive_detector_is_rejected(make_case, monkeypatch):
    fit_thresholds = estimator.fit_thresholds
    monkeypatch.setattr(estimator, "fit_thresholds", lambda *arguments: 1e4 * fit_thresholds(*arguments))
    with pytest.raises(wcnn.WcnnError, match="would be insensitive"):
        make_case().train_model()


def test_stop_in_history_keeps_comparator_sensitive(make_case):
    case = make_case()
    case.history.loc[6500:6529] = 0
    case.train_model("detector-paper")
    case.live.loc[2000:, "T1"] += 5
    assert case.model.predict(case.live)["alarm"][2030:].all()


@pytest.mark.parametrize("is_insensitive", [False, True])
def test_insensitive_format_1_model_warns_on_load(caplog, is_insensitive):
    directory = (
        Path(__file__).parents[1] / "fixtures" / "format-1" / ("blinded" if is_insensitive else "detector")
    )
    wcnn.load(wcnn.load(directory).save("new"))
    assert caplog.text.count("is insensitive") == 2 * is_insensitive


def test_inspect_lists_and_plots_excluded_periods(cli, make_case):
    case = make_case()
    case.history.loc[1000:1099] = 0
    case.history.loc[3000:3005, "T1"] = 0
    time = pd.date_range("2026-01-01", periods=7200, freq="min")
    case.history.rename(columns={"T1": "<b>$x$"}).assign(time=time).to_csv("a.csv", index=False)
    inspection = json.loads(cli("inspect", "a.csv", "--json", "--report", "r.html").out)
    assert [(row["kind"], row["tag"], row["start"], row["rows"]) for row in inspection["set_aside"]] == [
        ("stop", None, str(time[995]), 110),
        ("dropout", "<b>$x$", str(time[3000]), 6),
    ]
    page = Path("r.html").read_text()
    assert "&lt;b&gt;$x$" in page
    assert "<b>$x$" not in page
    assert page.count('<div class="trends">') == 1
    assert "data.stopped=" in cli("inspect", "a.csv").out


@pytest.mark.parametrize("row_count", [1, 3, 60])
def test_review_accepts_short_history(row_count):
    values = np.random.default_rng(0).normal(size=(row_count, 3))
    values[:, 1] = np.nan
    history = NormalHistory.from_raw_runs([values])
    np.testing.assert_array_equal(history.runs[0][:, 0], values[:, 0])
    assert not history.valid_masks[0][:, 1].any()


def test_recording_is_stop_near_zero_but_not_at_half_load():
    rng = np.random.default_rng(0)

    def get_excluded_kinds(level):
        means = (50, level, 50, 50, level, 50, 50, level, 50)
        runs = [mean + mean / 100 * rng.normal(size=(600, 4)) for mean in means]
        return {period.kind for period in NormalHistory.from_raw_runs(runs).exclusions}

    assert get_excluded_kinds(25) == set()
    assert get_excluded_kinds(1) == {"stop"}
