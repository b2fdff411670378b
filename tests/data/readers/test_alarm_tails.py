"""An alarm that is annotated with a fault labels the fault's rows, and not the alarm's rows after them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import wcnn
from wcnn.config import DataConfig
from wcnn.data.readers.alarm_tails import DEFAULT_TAIL_ROWS, count_tail_rows

FAULTS = {
    "step": lambda row_count, _rng: np.full(row_count, 10.0),
    "huge step": lambda row_count, _rng: np.full(row_count, -1e6),
    "ramp": lambda row_count, _rng: np.linspace(0, 15, row_count),
    "noise": lambda row_count, rng: 20 * rng.normal(size=row_count),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("autocorrelation", [0, 0.9])
@pytest.mark.parametrize(("fault_rows", "tail_rows"), [(10, 100), (60, 40), (60, 0), (1000, 120)])
def test_tail_starts_at_fault_end(fault, autocorrelation, fault_rows, tail_rows):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(fault_rows + tail_rows + 100, 3))
    values = 2700 + lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=0)
    values[:fault_rows, 0] += FAULTS[fault](fault_rows, rng)
    values[3::17, :2] = np.nan
    values[:, 2] = 1
    assert count_tail_rows(values[:-100], values[-100:]) == pytest.approx(tail_rows, abs=2)


@pytest.mark.parametrize(
    ("alarm_rows", "reference_rows", "expected"), [(400, 100, DEFAULT_TAIL_ROWS), (61, 100, 30), (400, 3, 0)]
)
def test_tail_without_change_point_has_default_length(alarm_rows, reference_rows, expected):
    values = np.random.default_rng(0).normal(size=(alarm_rows + reference_rows, 2))
    assert count_tail_rows(values[:alarm_rows], values[alarm_rows:]) == expected


@pytest.mark.parametrize("step", [4, 400])
def test_annotated_alarm_labels_only_fault_rows(detector, plant, step):
    frame = plant.make_run(seed=3, rows=1000).drop(columns="label")
    is_fault = (frame.index >= 400) & (frame.index < 460)
    frame.loc[is_fault, "TI-5"] += step
    wcnn.evaluate(detector, frame).save_alarms("alarms.csv")
    log = pd.read_csv("alarms.csv", parse_dates=["start", "end"]).assign(verdict="heat")
    log.to_csv("alarms.csv", index=False)
    ((start, end),) = log[["start", "end"]].to_numpy()
    is_logged = frame["time"].between(start, end).to_numpy()
    assert (is_logged & ~is_fault).any()

    (recording,) = wcnn.read(frame, DataConfig(events="alarms.csv"))
    assert list(recording.time[recording.labels == "heat"]) == list(frame["time"][is_logged & is_fault])
    assert list(recording.time[recording.labels == "normal"]) == list(frame["time"][~is_logged])

    report = wcnn.evaluate(detector, frame, {"data.events": "alarms.csv"})
    assert list(report.recordings[0].labels == "heat") == list(is_logged & is_fault)
    assert report.false_alarms == 0


@pytest.mark.parametrize(("tags", "expected"), [("x: 9 (expected 0)", 50), ("", 100)])
def test_log_row_without_tags_has_no_tail(tags, expected):
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=300)})
    frame.loc[100:149, "x"] += 9
    Path("log.csv").write_text(f"start,end,tags,verdict\n100,199,{tags},leak\n")
    recordings = wcnn.read(frame, DataConfig(events="log.csv"))
    assert sum((recording.labels == "leak").sum() for recording in recordings) == expected
