"""The monitor's readings under faults, drift and stops, and the false-alarm budget."""

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.detectors.adaptive.estimator import AdaptiveMonitor

TAGS = [f"T{number}" for number in range(6)]
WEEK = 10_080


def assert_drifted_and_detects_step(case, tag):
    """Assert that the live data ends `drifted` on `tag`, and that an additional step alarms."""
    readings = case.model.predict(case.live)
    assert readings["alarm"].mean() < 0.05
    assert (readings["status"][-1000:] == "drifted").mean() > 0.9
    last = readings[readings["status"] == "drifted"].iloc[-1]
    assert (last["label"], last["alarm"], list(last["deviations"])) == ("normal", False, last["tags"])
    assert tag in last["tags"]
    case.live.loc[len(case.live) - 50 :, "T4"] += 5
    stepped = case.model.predict(case.live).iloc[-40]
    assert (stepped["alarm"], stepped["tags"][0]) == (True, "T4")


@pytest.mark.parametrize("is_nonstationary", [False, True])
def test_fouling_has_drifted_status(make_case, is_nonstationary):
    case = make_case(1, is_nonstationary, live_rows=4 * WEEK)
    case.train_model()
    case.live["T2"] += np.linspace(0, 10, len(case.live))
    assert_drifted_and_detects_step(case, "T2")


@pytest.mark.parametrize("is_nonstationary", [False, True])
def test_new_load_reaches_drifted_status(make_case, is_nonstationary):
    case = make_case(2, is_nonstationary, live_rows=3 * WEEK)
    case.train_model()
    case.live.loc[1000:] += (10 if is_nonstationary else 2.5) * case.loadings.sum(axis=0)
    assert_drifted_and_detects_step(case, TAGS[case.loadings.sum(axis=0).argmax()])


@pytest.mark.parametrize("is_nonstationary", [False, True])
def test_alarm_clears_after_drift_is_reversed(make_case, is_nonstationary):
    case = make_case(1, is_nonstationary, live_rows=3 * WEEK)
    case.train_model()
    case.live.loc[: 2 * WEEK - 1, "T2"] += np.linspace(0, 8, 2 * WEEK)
    readings = case.model.predict(case.live)[2 * WEEK + 600 :]
    assert readings["alarm"].mean() < 0.01
    assert is_nonstationary or set(readings["status"]) == {"normal"}


@pytest.mark.parametrize("offset", [1.0, 2.0, 6.0])
def test_initial_offset_keeps_alarm_active(make_case, offset):
    case = make_case()
    case.train_model()
    case.live["T2"] += offset
    assert case.model.predict(case.live)["alarm"][100:].all()


def test_trip_to_exact_zeros_alarms_and_is_not_missing_data(make_case):
    case = make_case()
    model = case.train_model().with_settings({"monitor.on_delay": 10})
    case.live.loc[500:] = 0
    readings = model.predict(case.live)[515:]
    assert (set(readings["status"]), readings["alarm"].all()) == ({"unknown"}, True)


def test_stop_ends_unless_all_stop_tags_are_missing(make_case, caplog):
    case = make_case()
    model = case.train_model()
    case.live.loc[1000:1099] = 0
    case.live.loc[1050:, "T1"] = np.nan
    assert (
        model.with_settings({"data.stopped": ["T0 < 5", "T1 < 5"]}).predict(case.live)["status"][2000]
        == "normal"
    )
    assert model.with_settings({"data.stopped": "T1 < 5"}).predict(case.live)["status"][2000] == "stopped"
    assert "the status remains stopped" in caplog.text


@pytest.mark.parametrize("step", [1.0, 3.0, -30.0])
def test_persistent_fault_on_stationary_plant_keeps_alarm_active(make_case, step):
    case = make_case(3, live_rows=3 * WEEK)
    case.train_model()
    case.live.loc[1000:, "T2"] += step
    case.live.loc[9000:9100] = np.nan
    assert case.model.predict(case.live)["alarm"][1050:].all()


def test_failed_sensor_is_ranked_first_with_expected_value(case):
    true_values = case.live["T2"].copy()
    case.live.loc[1000:, "T2"] = 0
    readings = case.train_model().predict(case.live)[1005:1200]
    assert readings["alarm"].all()
    assert {tags[0] for tags in readings["tags"]} == {"T2"}
    deviations = pd.DataFrame([row["T2"] for row in readings["deviations"]], index=readings.index)
    assert (deviations["value"] == 0).all()
    assert (deviations["expected"] - true_values[readings.index]).abs().max() < 3


def add_nightly_stops(frame):
    """Return `frame` with a stop of 200 rows in every 720, with ramps of ten rows."""
    return frame.mul(np.clip(np.abs(np.arange(len(frame)) % 720 - 360) / 10 - 10, 0, 1), axis=0)


def test_undeclared_stop_alarms_and_training_proposes_stop_rule(case):
    case.history = add_nightly_stops(case.history)
    case.train_model()
    proposal = case.messages.split('data.stopped="')[1].split('"')[0]
    stopped = StopRule([proposal], TAGS).find_stopped_rows(case.history.to_numpy())
    assert stopped[(case.history == 0).all(axis=1)].all()
    assert not stopped[(case.history > 45).all(axis=1)].any()
    case.live.loc[500:2500] = case.rng.normal(0, 0.01, (2001, 6))
    assert case.model.predict(case.live)["alarm"][503:2500].all()


@pytest.mark.parametrize("hours_off", [8, 12, 17])
def test_proposed_stop_rule_handles_nightly_shutdowns(make_case, hours_off):
    """Flows fall to noise around zero, and temperatures to ambient."""
    case = make_case()
    for frame in (case.history, case.live):
        night = frame.index % 1440 < 60 * hours_off
        frame.loc[night] = case.rng.normal([0, 0, 0, 20, 20, 20], 0.05, (night.sum(), 6))
    case.train_model()
    assert case.set_aside == {("stop", None)}
    model = case.model.with_settings({"data.stopped": case.messages.split('"')[1]})
    assert not model.predict(case.live)["alarm"].any()
    case.live.loc[2700:, "T1"] += 5
    assert model.predict(case.live)["alarm"][2710:2880].all()


@pytest.mark.parametrize("ramps", [False, True])
def test_declared_stop_has_stopped_status_and_no_restart_alarm(case, assert_readings_equal, ramps):
    def add_stops(frame):
        return add_nightly_stops(frame) if ramps else frame.mul(np.abs(frame.index % 720 - 360) > 100, axis=0)

    case.history = add_stops(case.history)
    case.train_model(data__stopped=["T0 < 25", "T1 > 900"])
    live = add_stops(case.live)
    readings = case.model.predict(live)
    stopped = readings[live["T0"] < 25]
    assert set(stopped["status"]) == {"stopped"}
    assert stopped["label"].isna().all()
    assert not stopped["alarm"].any()
    running_down = (live.index % 720 >= 250) & (live.index % 720 < 260) & ramps
    assert not readings["alarm"][~running_down].any()
    assert (readings["status"][live.index % 720 < 200][100:] != "warming_up").all()
    assert wcnn.evaluate(case.model, live).statuses["stopped"] == len(stopped)
    restarted = [
        reading
        for part in (live[:300], live[300:480], live[480:800])
        for monitor in [wcnn.Monitor(case.model, "state")]
        for reading in map(monitor.update, part.to_dict("records"))
    ]
    assert_readings_equal(restarted, readings[:800])


def test_stop_clears_alarm_and_persistent_fault_raises_it_again(make_case):
    case = make_case()
    model = case.train_model().with_settings({"data.stopped": "T0 == 0"})
    case.live.loc[500:, "T2"] += 5
    case.live.loc[1000:1099] = 0
    case.live.loc[1050, "T0"] = np.nan
    readings = model.predict(case.live)
    assert readings["alarm"][510:1000].all()
    assert set(readings["status"][1000:1100]) == {"stopped"}
    assert not readings["alarm"][1000:1149].any()
    assert readings["alarm"][1400:].all()


@pytest.mark.parametrize(("setting", "message"), [("T0 low", "compare a tag"), ("T9 < 1", "names T9")])
def test_invalid_stop_setting_raises(make_case, setting, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        make_case().train_model(data__stopped=setting)


@pytest.mark.parametrize("is_nonstationary", [False, True])
def test_false_alarm_budget_is_met_and_sets_thresholds(make_case, is_nonstationary):
    case = make_case(4, is_nonstationary, live_rows=10 * WEEK)
    report = wcnn.evaluate(case.train_model(), case.live)
    assert report.false_alarms_per_week <= 1
    assert report.normal_in_alarm < 0.5
    assert "Too little data to show" in case.messages
    loose_report = wcnn.evaluate(case.train_model(monitor__false_alarms_per_week=100), case.live)
    assert report.false_alarms < loose_report.false_alarms <= 1000


def test_report_has_time_in_alarm_and_false_alarm_count(make_case):
    case = make_case()
    case.live.loc[200:, "T1"] += 5
    report = wcnn.evaluate(case.train_model(), case.live.assign(label="normal"))
    assert report.false_alarms == 1
    assert report.normal_in_alarm == pytest.approx(100 * 2800 / 2951, abs=0.2)
    assert f"{report.normal_in_alarm:.2f}% of normal time under an alarm" in repr(report)


@pytest.mark.parametrize("tag_count", [1, 6, 230])
def test_scores_are_independent_of_chunking(tag_count):
    rng = np.random.default_rng(tag_count)
    rows = rng.normal(size=(1600, tag_count)).cumsum(axis=0) * 0.05 + rng.normal(size=(1600, tag_count))
    detector = AdaptiveMonitor().fit([rows[:1000]]).detector_
    live = rows[1000:].copy()
    live[400:, -1] += 30
    missing = np.zeros(live.shape, dtype=bool)
    missing[100:150, 0] = True
    unchunked = detector.create_tracker().update(live, missing)
    tracker = detector.create_tracker()
    boundaries = np.unique(rng.integers(1, 600, 150))
    parts = [tracker.update(*part) for part in zip(np.split(live, boundaries), np.split(missing, boundaries))]
    np.testing.assert_allclose(np.concatenate([part.score for part in parts]), unchunked.score, atol=1e-9)
    expected = np.concatenate([part.explain().expected for part in parts])
    np.testing.assert_allclose(expected, unchunked.explain().expected, atol=1e-9)
    assert unchunked.score[402] > 1
    assert unchunked.explain().contributions[402].argmax() == tag_count - 1


@pytest.mark.parametrize("seed", range(3))
def test_displaced_holt_levels_are_reset(make_case, seed):
    case = make_case(seed)
    tracker = AdaptiveMonitor().fit([case.history.to_numpy()]).detector_.create_tracker()
    live = case.live.to_numpy()
    missing = np.zeros((1500, 6), dtype=bool)
    tracker.update(live[:1500], missing)
    tracker.charts.baselines.holt.level = np.array([0.9, -0.9, 0.9, -0.9, 0.9, -0.9])
    scores = tracker.update(live[1500:], missing).score
    assert scores[:100].max() > 2
    assert (scores[300:] > 1).mean() < 0.01
