"""Event lists, alarm logs as event lists, and labels that mean an empty cell."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.config import DataConfig
from wcnn.data.readers.event_files import read_events
from wcnn.data.readers.event_labeling import UNANNOTATED, apply_events, label_event_rows

LOG = """start,end,diagnosis,confidence,tags,verdict,id
2026-03-13T08:02:00,2026-03-13T08:03:30,leak,0.910,"TI-11: 81.5 (expected 80.1), PI-12: 3 (expected 2)",,A1
2026-03-13T08:06:00,2026-03-13T08:07:30,leak,0.950,TI-11: 81.5 (expected 80.1),Normal,A2
2026-03-13T08:10:00,2026-03-13T08:11:30,unknown,,,'=ölverlust,A3
2026-03-13T08:14:00,2026-03-13T08:15:30,unknown,,,unknown,A4
2026-03-13T08:18:00,,'=leak,0.500,TI-11: 81.5 (expected 80.1),fouling,A5
"""
EXPECTED = np.repeat(
    ["normal", UNANNOTATED, *["normal"] * 3, "=ölverlust", "normal", UNANNOTATED, "normal", "fouling"], 4
).tolist()


def make_frame(row_count=40, start="2026-03-13 08:00"):
    values = np.random.default_rng(0).normal(80, size=row_count)
    return pd.DataFrame({"time": pd.date_range(start, periods=row_count, freq="30s"), "TI-11": values})


def write_and_read_events(text):
    Path("events.csv").write_text(text)
    return read_events(Path("events.csv"), DataConfig())


def compute_labels(data, events):
    return [list(recording.labels) for recording in label_event_rows(wcnn.read(data), events)]


def test_labels_come_from_verdict_column_not_diagnosis():
    assert compute_labels(make_frame(), write_and_read_events(LOG)) == [EXPECTED]


@pytest.mark.parametrize(
    ("date_format", "options"),
    [
        ("%d.%m.%Y %H:%M", {"sep": ";", "decimal": ",", "encoding": "cp1252"}),
        ("%m/%d/%Y %I:%M %p", {"encoding": "utf-8-sig"}),
        ("%Y-%m-%d %H:%M:%S", {"sep": "\t", "encoding": "utf-16"}),
        (None, {}),
    ],
)
def test_log_resaved_by_spreadsheet_gives_same_labels(date_format, options):
    Path("log.csv").write_text(LOG, encoding="utf-8")
    table = pd.read_csv("log.csv", parse_dates=["start", "end"])[::-1].assign(comment="seen")
    path = Path("saved.csv" if date_format else "saved.xlsx")
    if date_format:
        table.to_csv(path, index=False, date_format=date_format, lineterminator="\r\n", **options)
    else:
        table.to_excel(path, index=False)
    assert compute_labels(make_frame(), read_events(path, DataConfig())) == [EXPECTED]


def test_unannotated_alarm_rows_are_dropped():
    data = make_frame()
    (recording,) = apply_events(wcnn.read(data), write_and_read_events(LOG))
    assert list(recording.time) == list(data["time"][np.array(EXPECTED) != UNANNOTATED])
    assert recording.notes["alarm rows dropped, without a verdict or after the fault"] == 8

    segments = apply_events(
        wcnn.read(data[["TI-11"]]), write_and_read_events("start,end,verdict\n10,14,\n30,,leak\n")
    )
    assert [list(segment.labels) for segment in segments] == [
        ["normal"] * 10,
        ["normal"] * 15 + ["leak"] * 10,
    ]
    with pytest.raises(wcnn.WcnnError, match="without a verdict"):
        apply_events(wcnn.read(data), write_and_read_events("start,end,verdict\n2026-03-13 08:00,,\n"))


def test_alarm_without_end_ends_at_next_alarm():
    events = write_and_read_events(
        "start,end,verdict\n2026-03-13T08:01:00,,leak\n2026-03-13T08:02:00,2026-03-13T08:02:30,heat\n"
    )
    assert compute_labels(make_frame(8), events) == [
        ["normal"] * 2 + ["leak"] * 2 + ["heat"] * 2 + ["normal"] * 2
    ]


def test_file_column_selects_named_file_and_its_continuations():
    Path("data").mkdir()
    make_frame(4).to_csv("data/a.csv", index=False)
    make_frame(4).to_csv("data/b.csv", index=False)
    make_frame(4, "2026-03-13 08:02").to_csv("data/c.csv", index=False)
    events = write_and_read_events(
        "start,end,file,verdict\n2026-03-13T08:01:30,2026-03-13T08:02:00,b.csv,leak\n"
    )
    assert compute_labels("data", events) == [
        ["normal"] * 4,
        ["normal"] * 3 + ["leak"],
        ["leak"] + ["normal"] * 3,
    ]
    with pytest.raises(wcnn.WcnnError, match="one recording only"):
        compute_labels([make_frame()[["TI-11"]]] * 2, write_and_read_events("start,end,verdict\n1,2,leak\n"))


@pytest.mark.parametrize("header", ["start,end,label\n", "Start;End;Label\r\n;;\r\n", LOG.splitlines()[0]])
def test_header_only_file_has_no_events(header):
    assert compute_labels(make_frame(), write_and_read_events(header)) == [["normal"] * 40]


def test_unmatched_events_are_listed_in_notes():
    write_and_read_events(
        "start,end,label\n2026-03-13 08:05,2026-03-13 08:09,leak\n2025-03-13 08:15,2025-03-13 08:19,fouling\n"
    )
    (recording,) = wcnn.read(make_frame(), DataConfig(events="events.csv"))
    assert [note for note in recording.notes if "matches" in note] == [
        "the event fouling at 2025-03-13 08:15:00 matches no row"
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.0", "nan", "1.0"], ["normal", "normal", "1"]),
        (["2", "#N/A", "NULL"], ["2", "normal", "normal"]),
        (["leak", "NaN", "None"], ["leak", "normal", "None"]),
    ],
)
def test_null_markers_in_label_column_are_normal(cells, expected):
    make_frame(3).assign(label=cells).to_csv("data.csv", index=False)
    assert list(wcnn.read("data.csv")[0].labels) == expected


def test_train_and_evaluate_accept_alarm_log_as_events(detector, plant, cli):
    data = plant.make_run(rows=3000).drop(columns="label")
    for start in (1000, 2000):
        data.loc[start : start + 99, "TI-5"] += 3
    data.to_csv("data.csv", index=False)
    assert cli("evaluate", detector.save("model"), "data.csv", "--alarms", "alarms.csv").code == 0
    log = pd.read_csv("alarms.csv", parse_dates=["start"], dtype={"verdict": str})
    log.loc[log["start"].between(*data["time"][[1000, 1010]]), "verdict"] = "heat"
    log.to_csv("alarms.csv", index=False)
    settings = {"data.events": "alarms.csv"}
    report = wcnn.evaluate(detector, "data.csv", settings)
    assert list(report.classes) == ["normal", "heat"]
    assert report.classes["heat"]["episodes"] == 1
    assert not report.recordings[0].time.isin(data["time"][2005:2100]).any()
    trained = wcnn.train("detector", "data.csv", settings | {"trainer.figures": False})
    assert trained.predict(data)["alarm"][2005:2100].all()
