"""`wcnn.evaluate` and its metrics."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, recall_score, roc_auc_score

import wcnn
from wcnn.evaluation import tables
from wcnn.evaluation.metrics.accumulator import MetricsAccumulator
from wcnn.evaluation.metrics.classification import compute_auroc, compute_calibration_error

CLASS_BY_CODE = {".": "normal", "a": "a", "b": "b"}


def add_coded_run(accumulator, targets, window_labels, labels, alarms, flags):
    """Add a run with one character per row: `.` normal, `w` warming up, `?` unknown, `!` alarm or flag."""
    time = pd.date_range("2026-01-01", periods=len(targets), freq="2min")
    frame = pd.DataFrame({"time": time, "x": 0.5, "label": [CLASS_BY_CODE[code] for code in targets]})
    readings = {
        "status": [{".": "normal", "w": "warming_up", "?": "unknown"}.get(code, "fault") for code in labels],
        "label": [CLASS_BY_CODE.get(code) for code in labels],
        "window_label": [CLASS_BY_CODE.get(code) for code in window_labels],
        "confidence": [0.75 if code in CLASS_BY_CODE else np.nan for code in labels],
        "score": [{"!": 2, ".": 0.5}.get(code, np.nan) for code in flags],
        "alarm": [code == "!" for code in alarms],
    }
    accumulator.add_recording(wcnn.read(frame)[0], pd.DataFrame(readings))


def test_metrics_match_hand_computed_example():
    accumulator = MetricsAccumulator(["normal", "a", "b"], window=3, period=120)
    add_coded_run(
        accumulator, "......aaaaaaaa", "ww.a....baaaaa", "ww.a...?bbaaaa", "...!....!!!!!!", "ww.!...!.!!!!!"
    )
    add_coded_run(accumulator, "....aaaaaa", "ww........", "ww........", "..........", "ww........")
    metrics = accumulator.compute_metrics()
    fault = metrics["classes"]["a"]
    assert (fault["windows"], fault["window_fdr"], fault["online_fdr"]) == (10, 50, 40)
    assert (fault["detection_delay"], fault["diagnosis_delay"]) == (4, 8)
    assert (fault["missed_diagnosis"], fault["episodes"]) == (1, 2)
    assert fault["comparator"] == {"flagged": pytest.approx(100 * 6 / 14), "latency": 8, "missed": 1}
    assert metrics["normal_recall"] == pytest.approx(100 * 5 / 6)
    assert metrics["mean_window_fdr"] == pytest.approx((50 + 100 * 5 / 6) / 2)  # b is absent, not 0.
    assert (metrics["false_alarms"], metrics["false_alarms_per_week"]) == (1, pytest.approx(7 * 24 * 60 / 12))
    assert metrics["confusion"]["a"] == {"normal": 4, "a": 5, "b": 1}


def test_calibration_error():
    assert compute_calibration_error(np.repeat([0.9, 0.5], 10), np.arange(20) < 15) == pytest.approx(5)


def test_window_fdr_matches_scikit_learn(model, plant):
    frames = [plant.make_run(fault, 60) for fault in ("leak", "noise")]
    single_class_rows = np.r_[49:200, 249:500]
    targets = np.concatenate([frame["label"][single_class_rows] for frame in frames])
    predictions = np.concatenate(
        [model.predict(frame)["window_label"][single_class_rows] for frame in frames]
    )
    assert wcnn.evaluate(model, frames).mean_window_fdr == pytest.approx(
        100 * recall_score(targets, predictions, average="macro")
    )


@pytest.mark.parametrize("seed", range(5))
def test_auroc_with_ties_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(200) < 0.3
    scores = (rng.normal(size=200) + is_positive).round(seed % 3)
    assert compute_auroc(scores, is_positive) == pytest.approx(100 * roc_auc_score(is_positive, scores))
    assert compute_auroc(scores, np.ones(200, dtype=bool)) is None


def test_macro_metrics_match_scikit_learn_with_absent_and_untrained_classes(model, plant):
    frames = [plant.make_run(fault, 60) for fault in ("noise", "heat")]
    frames[0].loc[300:329, "label"] = "normal"  # too short for a window of its own
    frames[0].loc[450:, plant.tags] = np.nan
    rows = [np.r_[49:200, 249:300, 379:500], np.r_[49:200, 249:500]]
    targets = np.concatenate([frame["label"][index] for frame, index in zip(frames, rows)])
    probabilities = pd.concat([model.predict_proba(frame).loc[index] for frame, index in zip(frames, rows)])
    assert probabilities["normal"].isna().any()
    probabilities = probabilities.fillna(0).assign(heat=0.0)
    predictions = probabilities.idxmax(axis=1).where(probabilities.any(axis=1), "none")
    present = ["normal", "heat", "noise"]
    f1 = 100 * f1_score(targets, predictions, labels=present, average=None)
    auroc = [100 * roc_auc_score(targets == name, probabilities[name]) for name in present]

    report = wcnn.evaluate(model, frames)
    assert report.to_frame()["f1"].to_dict() == pytest.approx(dict(zip(present, f1)))
    assert report.to_frame()["auroc"].to_dict() == pytest.approx(dict(zip(present, auroc)))
    assert (report.macro_f1, report.macro_auroc) == pytest.approx((np.mean(f1), np.mean(auroc)))
    assert f"Macro F1: {np.mean(f1):.1f}%. Macro AUROC: {np.mean(auroc):.2f}%." in repr(report)


def test_undefined_macro_metrics_are_none_and_not_printed(model, detector, plant):
    assert wcnn.evaluate(model, plant.make_run(rows=100)).macro_auroc is None
    assert (detector_report := wcnn.evaluate(detector, plant.make_run("leak"))).macro_f1 is None
    assert "Macro" not in repr(detector_report)
    old_metrics = {key: value for key, value in model.summary["test"].items() if "macro" not in key}
    assert len(tables.format_metric_lines(old_metrics)) + 1 == len(
        tables.format_metric_lines(model.summary["test"])
    )


def test_missing_data_and_already_active_alarm_are_not_detections(model, plant):
    frame = plant.make_run("leak")
    frame.loc[200:, plant.tags] = np.nan
    assert wcnn.evaluate(model, frame).classes["leak"]["window_fdr"] == 0
    accumulator = MetricsAccumulator(["normal", "a"], window=3, period=120)
    add_coded_run(accumulator, "....aaaa", "ww.aaaaa", "ww.aaaaa", "...!!!!!", "ww......")
    fault = accumulator.compute_metrics()["classes"]["a"]
    assert (fault["detection_delay"], fault["alarm_at_onset"]) == (None, 1)


def test_evaluate_does_not_mutate_labels(model, plant):
    (recording,) = wcnn.read(plant.make_run("leak").replace("leak", "LEAK"))
    assert wcnn.evaluate(model, recording).classes["leak"]["window_fdr"] > 90
    assert set(recording.labels) == {"normal", "LEAK"}


def test_training_event_list_resolves_from_other_directory_and_raises_if_missing(plant, monkeypatch):
    frame = plant.make_run("leak", rows=3000, onset=2500).drop(columns="label")
    event_file = Path("events.csv").resolve()
    event_file.write_text(f"start,end,label\n{frame['time'][2500]},{frame['time'][2999]},leak\n")
    model = wcnn.train("detector", frame, {"data.events": "events.csv", "trainer.figures": False})
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert list(wcnn.evaluate(model, frame).classes) == ["normal", "leak"]
    event_file.unlink()
    with pytest.raises(wcnn.WcnnError, match=r"data\.events"):
        wcnn.evaluate(model, frame)
    assert list(wcnn.evaluate(model, frame, {"data.events": None}).classes) == ["normal"]


def test_event_list_of_other_period_leaves_data_unlabeled(detector, plant):
    Path("events.csv").write_text("start,end,label\n2025-01-01 00:00,2025-01-01 05:00,leak\n")
    model = detector.with_settings({"data.events": "events.csv"})
    output = repr(wcnn.evaluate(model, plant.make_run("leak").drop(columns="label")))
    assert "not evaluated" in output
    assert "False alarms" not in output


def test_alarm_table_keeps_tag_name_containing_separator(detector, plant):
    name = "Level (tank 4), left"
    model = replace(detector, tags=[name if tag == "LI-4" else tag for tag in detector.tags])
    frame = plant.make_run("leak").drop(columns="label").rename(columns={"LI-4": name})
    (_, first_alarm, *_), _ = wcnn.evaluate(model, frame).overview()
    assert re.fullmatch(re.escape(name) + r": [\d.]+ \(expected [\d.]+\)", first_alarm[-1])


def test_copies_and_overlapping_exports_count_once(detector, plant, caplog):
    frame = plant.make_run("leak")
    expected = wcnn.evaluate(detector, frame).measures
    for frames in ([frame.drop(columns="label"), frame], [frame[:300], frame[250:]], [frame, frame[100:400]]):
        assert wcnn.evaluate(detector, frames).measures == expected
    assert "copies of another recording" in caplog.text
    untimed = frame.drop(columns="time")
    assert len(wcnn.evaluate(detector, [untimed, untimed]).readings) == 1


def test_runs_with_common_lead_in_stay_whole(detector, plant):
    normal = plant.make_run()
    faulty = normal.copy()
    faulty.loc[200:, ["LI-4", "label"]] = faulty.loc[200:, ["LI-4"]].sub(10).assign(label="leak")
    assert list(map(len, wcnn.evaluate(detector, [normal, faulty]).readings)) == [500, 500]


def test_detector_report_opens_with_events_and_has_no_empty_column(detector, plant):
    report = wcnn.evaluate(detector, [plant.make_run("leak"), plant.make_run("leak", onset=300, seed=1)])
    table, lines = report.overview()
    delay = report.classes["leak"]["detection_delay"]
    assert lines[0] == f"Events caught: 2 of 2; mean delay {delay:.1f} min."
    assert lines[1].startswith("False alarms: 0")
    assert table[2][:3] == ["leak", "2 of 2", f"{delay:.1f}"]
    assert "-" not in table[1] + table[2]


def test_drifted_line_names_tag_and_remedy(detector, plant):
    frame = plant.make_run(rows=3000)
    frame["PI-3"] += np.linspace(0, 30, 3000)
    report = wcnn.evaluate(detector, frame)
    count = sum("PI-3" in tags for tags in report.readings[0].query("status == 'drifted'")["tags"])
    assert count == report.drifted_tags["PI-3"] > 0
    assert re.search(rf"Drifted .* on PI-3 \({count:,}\).*wcnn update", repr(report))


def test_imputation_is_logged_once_with_recordings_and_reason(detector, plant, caplog):
    frames = [plant.make_run(seed=seed, rows=1500) for seed in range(3)]
    for frame, value in zip(frames, [np.nan, np.nan, 87.0]):
        frame.loc[100:, "TI-2"] = value
    wcnn.evaluate(detector, frames)
    assert [message for message in caplog.messages if "imputing" in message] == [
        "Monitor, in frame 0, frame 1: imputing missing values of TI-2.",
        "Monitor, in frame 2: imputing frozen or out-of-range values of TI-2.",
    ]
