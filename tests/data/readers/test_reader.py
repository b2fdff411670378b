"""Each layout of the same samples reads as the clean file, or raises an error that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data import size_limits
from wcnn.data.readers.reader import log_notes

TAGS = ["FI-101", "TI-102", "PI-103", "LI-104"]
CLEAN = pd.DataFrame(
    (np.random.default_rng(0).normal(size=(120, 4)) + np.array([1250, 87, 1, 53])).round(2), columns=TAGS
)
CLEAN.insert(0, "time", pd.date_range("2026-03-12 23:00", periods=120, freq="min"))
SECONDS = (CLEAN["time"] - pd.Timestamp(0)).dt.total_seconds()


def to_csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def read_recording(content, name="a.csv", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (recording,) = wcnn.read(name, DataConfig(**settings))
    return recording


def assert_clean(recording):
    assert sorted(recording.tags) == sorted(TAGS)
    np.testing.assert_array_equal(recording.select(TAGS), CLEAN[TAGS].to_numpy(float))
    assert list(recording.time) == list(CLEAN["time"])
    assert recording.period == 60


HEADER, BODY = to_csv().split("\n", 1)
LONG = CLEAN.melt("time", var_name="NAME", value_name="VALUE").rename(columns={"time": "TS"})
SPLIT = CLEAN.assign(
    Date=CLEAN["time"].dt.strftime("%m/%d/%Y"), Time=CLEAN["time"].dt.strftime("%I:%M:%S %p")
)
EUROPEAN = to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", lineterminator="\r\n")
LAYOUTS = {
    "european": EUROPEAN.replace("time", "Zeit (Prüfstand)").encode("cp1252"),
    "tabs in UTF-16": to_csv(sep="\t").encode("utf-16"),
    "byte order mark": to_csv().encode("utf-8-sig"),
    "title and units": f"Trend export,,,,\n,,,,\n{HEADER}\n,kg/h,°C,MPa,%\n{BODY}",
    "title with a date": f"Exported,2026-04-01\n\n{to_csv()}",
    "long": to_csv(LONG[["NAME", "TS", "VALUE"]], date_format="%d-%b-%y %H:%M:%S").upper(),
    "date and time": to_csv(SPLIT[["Date", "Time", *TAGS]]),
    "trailing comma": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "saved index": to_csv(index=True),
    "named counter": to_csv(CLEAN.assign(Row=range(1, 121))),
    "concatenated with overlap": to_csv(CLEAN[:70]) + to_csv(CLEAN[60:]),
    "newest first": to_csv(CLEAN[::-1]),
    "shuffled": to_csv(CLEAN.sample(frac=1, random_state=0)),
    "empty rows": to_csv().replace("\n", "\n\n,,,,\n"),
    "footer": to_csv() + "\nEnd of report\n",
    "spaces": to_csv().replace(",", " , "),
    "grouped digits": to_csv(CLEAN.assign(**{"FI-101": CLEAN["FI-101"].map("{:,.2f}".format)})),
    "repeated column": to_csv(CLEAN[["time", *TAGS, "TI-102"]]),
    "epoch seconds": to_csv(CLEAN.assign(time=SECONDS.astype(int))),
    "epoch milliseconds": to_csv(CLEAN.assign(time=SECONDS.astype(int) * 1000)),
    "excel days": to_csv(CLEAN.assign(time=(SECONDS / 86400 + 25569).round(7))),
    "month names": to_csv(date_format="%b %d, %Y %H:%M"),
    "year first": to_csv(date_format="%Y/%m/%d %H:%M"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_as_clean_file(layout):
    assert_clean(read_recording(LAYOUTS[layout]))


def test_excel_parquet_and_frames_read_as_clean_file():
    CLEAN.to_excel("a.xlsx", index=False, startrow=2)
    CLEAN.set_index("time").to_parquet("a.parquet")
    for recording in wcnn.read(["a.xlsx", "a.parquet", CLEAN, CLEAN.set_index("time").rename_axis(None)]):
        assert_clean(recording)


def test_units_are_kept():
    assert read_recording(LAYOUTS["title and units"]).units == dict(zip(TAGS, ["kg/h", "°C", "MPa", "%"]))


def test_text_and_sentinels_are_missing_and_counted():
    frame = CLEAN.astype(dict.fromkeys(TAGS, object))
    for row, cell in enumerate(["Bad Input", "[-11059] No Good Data", "1.#QNAN", "-1.18e42", "-9999"]):
        frame.loc[row, TAGS[row % 4]] = cell
    recording = read_recording(to_csv(frame))
    assert recording.tags == TAGS
    assert np.argwhere(~np.isfinite(recording.values)).tolist() == [[i, i % 4] for i in range(5)]
    assert sum(recording.notes.values()) == 5


def test_row_with_too_many_cells_is_dropped_and_counted():
    recording = read_recording(
        to_csv().replace("23:05:00,", "23:05:00,7,").replace("23:09:00,", "23:09:00,7,7,7,")
    )
    assert (len(recording), recording.notes["rows with too many cells dropped"]) == (118, 2)


def test_ambiguous_dates_require_date_order():
    text = to_csv(CLEAN[:30]).replace("2026-03-12", "03/04/2026")
    with pytest.raises(WcnnError, match=r"a\.csv.*03/04/2026.*data\.date_order"):
        read_recording(text)
    assert [read_recording(text, date_order=order).time[0].month for order in ("dmy", "mdy")] == [4, 3]
    assert read_recording(to_csv(), date_order="dmy").time[0].month == 3


def test_ambiguous_comma_requires_decimal_setting():
    text = "time;a\n" + "".join(f"2026-01-01 00:0{i};1,25{i}\n" for i in range(5))
    with pytest.raises(WcnnError, match=r"data\.decimal"):
        read_recording(text)
    assert [read_recording(text, decimal=mark).values[0, 0] for mark in ",."] == [1.25, 1250]


@pytest.mark.parametrize("day", ["2026-10-25", "2026-03-29"])
def test_dst_transitions_are_resolved_by_timezone(day):
    expected_times = pd.date_range(f"{day} 01:30", periods=120, freq="min", tz="Europe/Berlin")
    text = to_csv(CLEAN.assign(time=expected_times.tz_localize(None)))
    assert list(read_recording(text, timezone="Europe/Berlin").time) == list(expected_times)
    assert list(read_recording(to_csv(CLEAN.assign(time=expected_times))).time) == list(expected_times)
    if day.endswith("25"):
        with pytest.raises(WcnnError, match=r"data\.timezone"):
            read_recording(text)


def test_label_spellings_are_normalized():
    cells = ["Normal", "normal ", "", "0", "0.0", "1", "1.0", "None", "NA", "Leak", "leak "]
    labels = read_recording(to_csv(CLEAN[:11].assign(Label=cells))).labels
    assert labels.tolist() == ["normal"] * 5 + ["1", "1", "None", "NA", "Leak", "Leak"]


def test_events_label_rows_and_exclude_drops_rows():
    Path("events.csv").write_text(
        "Start;End;Label\n13.03.2026 00:10;13.03.2026 00:39;fouling\n01.01.2020;02.01.2020;old\n"
    )
    recording = read_recording(to_csv(), events="events.csv")
    assert np.flatnonzero(recording.labels == "fouling").tolist() == list(range(70, 100))
    assert recording.notes["events that match no row"] == 1
    assert len(wcnn.read(".", DataConfig(events="events.csv"))) == 1
    assert len(read_recording(to_csv(), exclude=[("2026-03-12 23:10", "2026-03-12")])) == 70


def test_mixed_quality_flags_require_good_quality():
    text = to_csv(LONG.assign(Quality=np.where(LONG.index == 5, 0, 192)))
    with pytest.raises(WcnnError, match=r"data\.good_quality"):
        read_recording(text)
    assert np.argwhere(np.isnan(read_recording(text, good_quality=[192]).values)).tolist() == [[5, 0]]
    wide = read_recording(
        to_csv(CLEAN.assign(**{"TI-102.Quality": ["Good"] * 119 + ["Bad"]})), good_quality="good"
    )
    assert (wide.tags, np.argwhere(np.isnan(wide.values)).tolist()) == (TAGS, [[119, 1]])


@pytest.mark.parametrize("seed", range(3))
def test_asynchronous_tags_are_resampled_causally(seed):
    rng = np.random.default_rng(seed)
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(
        np.sort(rng.choice(7200, 150, replace=False)), unit="s"
    )
    frame = pd.DataFrame(
        {"time": times, "tag": rng.choice(["a", "b", "c"], 150), "value": rng.integers(99, size=150)}
    )
    with pytest.raises(WcnnError, match=r"data\.resample"):
        read_recording(to_csv(frame))
    recording = read_recording(to_csv(frame), resample="1min", max_age="4min")
    for tag, tag_rows in frame.groupby("tag"):
        grid = pd.DataFrame({"time": recording.time.as_unit(tag_rows["time"].dt.unit)})
        expected = pd.merge_asof(grid, tag_rows, on="time", tolerance=pd.Timedelta("4min"))["value"]
        np.testing.assert_array_equal(recording.select([tag])[:, 0], expected)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "no rows"),
        (HEADER, "a.csv", "no rows"),
        (BODY, "a.csv", "no header"),
        (to_csv().replace("TI-102", "FI-101"), "a.csv", "two columns are named FI-101"),
        ("x" * (size_limits.MAX_LINE_BYTES + 5), "a.csv", "longer than the limit"),
        (",".join(f"t{i}" for i in range(6000)) + "\n" + "1," * 5999 + "1\n", "a.csv", "limit is 5,000"),
        ("not parquet", "a.parquet", "cannot be read"),
        ("not a workbook", "a.xlsx", "cannot be read"),
    ],
    ids=range(8),
)
def test_invalid_file_error_names_file_and_cause(content, name, message):
    with pytest.raises(WcnnError, match=f"{name}.*{message}"):
        read_recording(content, name)


def test_oversized_grid_is_rejected_before_allocation():
    with pytest.raises(WcnnError, match="limit"):
        read_recording("time,a\n2000-01-01 00:00,1\n2026-01-01 00:00,2\n", resample="1s", max_age="10000D")


def test_inspect_reports_tags_gaps_and_label_leakage():
    frame = CLEAN.assign(label=["normal"] * 60 + ["leak"] * 60, trip=[0] * 60 + [1] * 60).drop(range(10, 14))
    frame.loc[20:48, "PI-103"], frame.loc[50:78, "TI-102"] = 1.5, np.nan
    inspection = wcnn.inspect(frame)
    tags = {tag["tag"]: tag for tag in inspection["tags"]}
    assert (tags["PI-103"]["frozen"], tags["TI-102"]["missing"]) == (0.25, 0.25)
    assert [inspection["files"][0][key] for key in ("gaps", "rows_absent", "labels")] == [
        1,
        4,
        {"normal": 56, "leak": 60},
    ]
    assert len(inspection["warnings"]) == 1
    assert "trip" in inspection["warnings"][0]


@pytest.mark.parametrize("dropped_columns", [[], ["time"]])
def test_inspect_counts_empty_rows_as_gap(dropped_columns):
    frame = CLEAN.copy()
    frame.loc[[*range(30, 50), 70], TAGS] = np.nan
    (file,) = wcnn.inspect(frame.drop(columns=dropped_columns))["files"]
    assert (file["gaps"], file["rows_absent"]) == (2, 21)


def test_public_datasets_load_unmodified(get_public_data):
    (plant,) = wcnn.read(get_public_data("bibmon_plant"))
    assert (len(plant.tags), plant.period, plant.notes["text cells read as missing"]) == (108, 300, 498)
    rig = wcnn.read(get_public_data("skab"), DataConfig(label=["anomaly", "changepoint"]))
    assert {(len(run.tags), run.period) for run in rig} == {(8, 1)}


def test_classic_te_files_have_published_onsets(get_public_data):
    runs = {run.name: run for run in wcnn.read(get_public_data("te_braatz"))}
    assert runs["d00.dat"].values.shape == (500, 52)
    assert set(runs["d00_te.dat"].labels) == {"normal"}
    assert set(runs["d04.dat"].labels) == {"idv4"}
    # IDV4 moves the reactor cooling water valve on its first row.
    assert (
        (runs["d04_te.dat"].labels == "idv4").argmax()
        == (runs["d04_te.dat"].select(["xmv_10"]) > 44).argmax()
        == 160
    )


@pytest.mark.parametrize(("sample_count", "onset"), [(500, 20), (960, 160)])
def test_rieth_tables_split_into_runs(sample_count, onset):
    index = pd.MultiIndex.from_product(
        [[0, 4], [1, 2], range(1, sample_count + 1)], names=["faultNumber", "simulationRun", "sample"]
    )
    runs = wcnn.read(
        pd.DataFrame({"xmeas_1": np.random.default_rng(0).random(len(index))}, index).reset_index()
    )
    assert [(run.tags, run.period, int((run.labels == "normal").sum())) for run in runs] == [
        (["xmeas_1"], 180, normal_count) for normal_count in (sample_count, sample_count, onset, onset)
    ]


def test_tags_with_numeric_prefix_are_not_dates():
    tags = ["10FIC101", "21-FIC-101", "10-20-101", "21-MAR-101"]
    assert read_recording(f"time,{','.join(tags)}\n,kg/h,C,kPa,%\n{BODY}").tags == tags


def test_compact_dates_and_elapsed_time_are_parsed():
    for date_format in ("%Y%m%d%H%M", "%Y%m%d%H%M%S"):
        assert_clean(read_recording(to_csv(date_format=date_format)))
    for name, start, step in [("Time (min)", 0, 1), ("time_h", 0, 1 / 60), ("time", 30000.5, 60)]:
        recording = read_recording(to_csv(CLEAN[TAGS].assign(**{name: start + step * CLEAN.index})))
        assert (recording.tags, recording.period) == (TAGS, 60)


def test_changed_header_and_unclosed_quote_are_rejected():
    with pytest.raises(WcnnError, match="header changes at data row 61"):
        read_recording(to_csv(CLEAN[:60]) + to_csv(CLEAN[60:][["time", *TAGS[::-1]]]))
    text_with_notes = to_csv(CLEAN.assign(note=["pump" if row in (20, 90) else "" for row in CLEAN.index]))
    with pytest.raises(WcnnError, match=r"quote .* data row 21"):
        read_recording(text_with_notes.replace("pump", '"pump'))
    assert_clean(read_recording(text_with_notes.replace("pump", '"pump off,\nthen on"')))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_encoding_is_detected_from_end_of_large_file(encoding):
    text = "a,label\n" + "1.5,normal\n" * 250_000 + "2.5,Störung\n"
    assert read_recording(text.encode(encoding)).labels[-1] == "Störung"


def test_note_log_level_depends_on_note_type(caplog):
    frame = CLEAN.assign(note="pump").iloc[[0, *range(120)]]
    (recording,) = wcnn.read(frame)
    with caplog.at_level("INFO"):
        log_notes([recording.with_notes({"columns renamed": 1})])
    assert {record.getMessage(): record.levelname for record in caplog.records} == {
        "Reading: column note has no numbers and is not a tag (1)": "WARNING",
        "Reading: repeated rows dropped (1)": "INFO",
        "Reading: columns renamed (1)": "INFO",
    }
