"""`wcnn.score`, and the metrics around gaps in the data."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, f1_score, recall_score

import wcnn
from wcnn.evaluation.metrics.accumulator import MetricsAccumulator
from wcnn.evaluation.scoring import score
from wcnn.monitoring.alarm_log.alarm_events import find_alarms


def make_random_runs(seed):
    """Return runs of 60 samples, of normal and three faults, with a third of the predictions random."""
    rng = np.random.default_rng(seed)
    runs = []
    for run in range(12):
        truth = (np.arange(60) >= rng.integers(0, 40)) * (run % 4)
        predicted = np.where(rng.random(60) < 0.33, rng.integers(0, 4, 60), truth)
        predicted[: rng.choice([0, 30, 45, 60])] = 0
        runs.append(pd.DataFrame({"run": f"run {run}", "truth": truth, "predicted": predicted}))
    return pd.concat(runs)  # The index is the sample index within the run.


@pytest.mark.parametrize("seed", range(5))
def test_rates_match_scikit_learn_and_delay_matches_definition(seed):
    rows = make_random_runs(seed)
    truth = rows["truth"]
    predicted = rows["predicted"]
    metrics = score(truth, predicted, runs=rows["run"], period="3min")

    matrix = 100 * confusion_matrix(truth, predicted, normalize="true")
    binary_matrix = 100 * confusion_matrix(truth > 0, predicted > 0, normalize="true")
    detected = rows[(truth > 0) & (predicted > 0)]
    assert metrics["mean_window_fdr"] == pytest.approx(100 * recall_score(truth, predicted, average="macro"))
    assert metrics["macro_f1"] == pytest.approx(100 * f1_score(truth, predicted, average="macro"))
    assert metrics["macro_auroc"] is None
    assert [row["tpr"] for row in metrics["classes"].values()] == pytest.approx(matrix.diagonal())
    assert [metrics["classes"][fault]["fpr"] for fault in "123"] == pytest.approx(matrix[0, 1:])
    assert [metrics["detection_fpr"], metrics["detection_tpr"]] == pytest.approx(binary_matrix[:, 1])
    assert metrics["cdr"] == pytest.approx(100 * (detected["truth"] == detected["predicted"]).mean())

    onsets = rows[truth > 0].reset_index().groupby("run")["index"].min()
    delays = detected.reset_index().groupby("run")["index"].min() - onsets
    assert metrics["add"] == pytest.approx(delays.mean())
    assert metrics["add_missed"] == delays.isna().sum()
    assert json.loads(json.dumps(metrics)) == metrics


def test_metrics_are_invariant_to_run_interleaving_and_label_spelling():
    rows = make_random_runs(0)
    expected = score(rows["truth"], rows["predicted"], runs=rows["run"], period=180)
    rows = rows.sort_index(kind="stable")
    times = pd.Timestamp("2026-03-29", tz="Europe/Berlin") + pd.to_timedelta(3 * rows.index, "min")
    predicted = rows["predicted"].astype(float).astype(object).replace({0: "Normal"})
    assert score(list(rows["truth"]), predicted, runs=rows["run"].astype("category"), times=times) == expected


def test_score_of_model_readings_matches_evaluate(model, plant):
    frames = [plant.make_run(fault, 60) for fault in ("normal", "leak", "noise", "heat")]
    expected = wcnn.evaluate(model, frames).measures
    truth = pd.concat(frames)["label"]
    readings = pd.concat([model.predict(frame).assign(run=run) for run, frame in enumerate(frames)])
    options = {"times": readings["time"], "runs": readings["run"], "window": model.window}

    window_metrics = score(truth, readings["window_label"], **options)
    for key in (
        "mean_window_fdr",
        "macro_f1",
        "normal_recall",
        "detection_tpr",
        "detection_fpr",
        "cdr",
        "add",
    ):
        assert window_metrics[key] == expected[key], key
    assert window_metrics.keys() == expected.keys()

    labels = readings["label"].mask(readings["status"] == "unknown", "unknown")
    online_metrics = score(
        truth, labels, alarms=readings["alarm"], confidence=readings["confidence"], **options
    )
    for key in ("mean_online_fdr", "false_alarms", "normal_hours", "normal_in_alarm", "calibration_error"):
        assert online_metrics[key] == expected[key], key
    for name, row in expected["classes"].items():
        for key in ("online_fdr", "detection_delay", "diagnosis_delay", "unknown_share"):
            assert online_metrics["classes"][name][key] == row[key], (name, key)


def test_missing_prediction_is_scored_as_wrong_after_warm_up():
    truth = ["ok"] * 6 + ["leak"] * 4
    predicted = [None, np.nan, "ok", None, "leak", "ok", None, "unknown", "leak", "leak"]
    metrics = score(truth, predicted, window=3, normal="ok")
    assert metrics["statuses"] == {"warming_up": 2, "no_data": 2, "normal": 2, "fault": 3, "unknown": 1}
    assert metrics["normal_recall"] == 50
    assert metrics["detection_fpr"] == pytest.approx(100 / 3)
    assert (metrics["detection_tpr"], metrics["add"]) == (75, 1)
    assert metrics["cdr"] == pytest.approx(200 / 3)


def test_detector_has_detection_rates_but_no_diagnosis_rates(detector, plant):
    report = wcnn.evaluate(detector, plant.make_run("heat"))
    is_flagged = report.readings[0]["status"][200:] == "unknown"
    assert report.detection_tpr == pytest.approx(100 * is_flagged.mean())
    assert report.add == is_flagged.argmax()
    assert (report.cdr, report.classes["heat"]["tpr"]) == (None, None)


def make_times_with_gap(before_count, after_count):
    """Return times in seconds, a minute apart, with a gap of 23 days between two groups of rows."""
    return 60 * np.r_[np.arange(before_count), 23 * 1440 + np.arange(after_count)]


def test_delays_and_windows_do_not_span_long_gap():
    truth = [0, 0, 1, 1, 1, 1, 1, 1]
    predicted = [0, 0, 0, 0, 0, 1, 1, 1]
    metrics = score(truth, predicted, times=make_times_with_gap(4, 4), window=2)
    assert metrics == score(truth, predicted, runs=[0] * 4 + [1] * 4, window=2)
    fault = metrics["classes"]["1"]
    assert (fault["detection_delay"], fault["missed_detection"], fault["windows"]) == (None, 1, 4)
    # The onset lies in the gap.
    truth = [0] * 4 + [1] * 4
    assert score(truth, truth, times=make_times_with_gap(4, 4))["comparator"]["latency"] is None


def test_short_gap_or_long_period_does_not_split_run():
    assert score([0, 1, 1], [0, 0, 1], times=[0, 60, 600])["classes"]["1"]["detection_delay"] == 9
    assert score([0, 1, 1], [0, 0, 1], times=[0, 7200, 14_400])["classes"]["1"]["detection_delay"] == 120


@pytest.mark.parametrize(("status", "expected_count"), [("unknown", 2), ("normal", 1)])
def test_alarm_active_through_long_gap_is_recounted_only_if_confirmed(status, expected_count):
    (recording,) = wcnn.read(pd.DataFrame({"time": make_times_with_gap(3, 4), "x": 0.5}))
    readings = pd.DataFrame({"status": ["normal", "unknown", "unknown", *["warming_up"] * 2, status, status]})
    readings = readings.assign(label=None, confidence=np.nan, score=1.0, alarm=readings.index > 0)
    accumulator = MetricsAccumulator(["normal"], window=3, period=60)
    accumulator.add_recording(recording, readings)
    assert accumulator.compute_metrics()["false_alarms"] == expected_count


@pytest.mark.parametrize("gap", ["absent rows", "empty rows"])
def test_false_alarm_count_around_gap_matches_alarm_list(detector, plant, gap):
    frame = plant.make_run("heat", rows=900).drop(columns="label")
    if gap == "absent rows":
        frame.loc[500:, "time"] += pd.Timedelta(days=23)
    else:
        frame.loc[400:600, plant.tags] = np.nan
    report = wcnn.evaluate(detector, frame)
    assert report.false_alarms == len(find_alarms(report.readings[0])) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predicted": [0, 1]}, "truth has 3 rows and predicted has 2"),
        ({"predicted": np.eye(3)}, "one value for each row"),
        ({"predicted": [0.1, 0.9, 0.8]}, "names or integers"),
        ({"truth": [0, None, 1]}, "truth has missing values"),
        ({"truth": [], "predicted": []}, "truth has 0 rows"),
        ({"alarms": ["no", "yes", "yes"]}, "True or False"),
        ({"confidence": [50, 90, 90]}, "from 0 to 1"),
        ({"times": [0, 60, 0]}, "must increase"),
        ({"times": ["1/2/26", "2/2/26", "3/2/26"]}, "dates or seconds"),
        ({"period": -1}, "period cannot be"),
    ],
)
def test_invalid_argument_error_names_argument(arguments, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        score(**{"truth": [0, 1, 1], "predicted": [0, 1, 1]} | arguments)


def test_disjoint_target_and_predicted_faults_warn(caplog):
    assert score(["normal", "idv1"], [0, 1])["cdr"] == 0
    assert "No predicted fault (1)" in caplog.text
