"""Detection of the header, time columns and layout, and the remedies that its error messages name."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data import size_limits

TAGS = ["TI-11", "PI-12"]
VALUES = np.random.default_rng(0).normal([80, 3], 0.7, (40, 2)).round(2)
TIMES = pd.date_range("2026-10-13 23:40", periods=40, freq="min")
UNTIMED = pd.DataFrame(VALUES, columns=TAGS)
CLEAN = UNTIMED.set_axis(TIMES.rename("time")).reset_index()
LONG = CLEAN.melt("time", var_name="entity", value_name="state")
DST_END_TIMES = pd.date_range("2026-10-24 22:00", periods=40, freq="10min", tz="UTC").tz_convert(
    "Europe/Berlin"
)


def to_csv(frame=CLEAN, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def read_recordings(content, name="a.csv", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wcnn.read(name, DataConfig(**settings))


def read_recording(content, name="a.csv", **settings):
    (recording,) = read_recordings(content, name, **settings)
    return recording


def assert_values(recording, tags=TAGS):
    assert recording.tags == tags
    np.testing.assert_array_equal(recording.values, VALUES)


BODY = to_csv(header=False)
SECONDS = TIMES.as_unit("s").asi8
LAYOUTS = {
    "German months": to_csv(date_format="%d-Okt-%y %H:%M"),
    "French months beside a clock": to_csv(
        UNTIMED.assign(Jour=TIMES.strftime("%d oct. %Y"), Heure=TIMES.strftime("%H:%M"))
    ),
    "Polish months beside a clock": to_csv(
        UNTIMED.assign(D=TIMES.strftime("%d-paź-%y"), G=TIMES.strftime("%H:%M"))
    ),
    "midnight as 24:00": to_csv(date_format="%d/%m/%Y %H:%M").replace("14/10/2026 00:00", "13/10/2026 24:00"),
    "calendar columns": to_csv(
        UNTIMED.assign(
            **{name.title(): getattr(TIMES, name) for name in ("year", "month", "day", "hour", "minute")}
        )
    ),
    "short calendar columns": to_csv(
        UNTIMED.assign(YY=26, MM=TIMES.month, DD=TIMES.day, hh=TIMES.hour, mm=TIMES.minute)
    ),
    "a date and a clock in digits": to_csv(
        UNTIMED.assign(Date=TIMES.strftime("%Y%m%d"), Time=TIMES.strftime("%H%M"))
    ),
    "a day number and a day fraction": to_csv(
        UNTIMED.assign(Date=SECONDS // 86400 + 25569, Time=SECONDS % 86400 / 86400)
    ),
    "a clock with dashes": to_csv(date_format="%Y-%m-%d_%H-%M-%S"),
    "the export's time in each row": to_csv(CLEAN.assign(a="2026-11-01 09:00")[["a", "time", *TAGS]]).replace(
        "time", "b"
    ),
    "degrees in the cells": to_csv(CLEAN.assign(**{"TI-11": [f"{value} °C" for value in VALUES[:, 0]]})),
    "a tick count at the end": to_csv(CLEAN.assign(ticks=np.arange(40) * 1000 + np.arange(40) % 3)),
    "a row of Value below the names": f"Tag,TI-11,PI-12\nTimestamp,Value,Value\n{BODY}",
    "long beside a constant name": to_csv(LONG.assign(name="plant").rename(columns={"state": "value"})),
    "a time for each tag": to_csv(CLEAN.assign(again=TIMES)[["time", "TI-11", "again", "PI-12"]]),
    "years that mean no time": to_csv() + "0001-01-01 00:00:00,1,2\n9999-12-31 00:00:00,1,2\n",
    "epoch at the end": to_csv(UNTIMED.assign(acquired=SECONDS * 1000)),
    "epoch beside dates": to_csv(CLEAN.assign(t_stamp=SECONDS)),
    "filtered index": to_csv(CLEAN.set_axis(np.arange(40) ** 2).rename_axis("n"), index=True),
    "groups above the header": f",North skid,North skid\n{to_csv()}",
    "descriptions below the header": f"Zeit,TI-11,PI-12\nLocal time,Reactor outlet,Feed header\n{BODY}",
    "a preamble with numbers": f"Channels,2,\nSamples,40,40\nDelta_X,1.0,1.0\nEnd,,\n{to_csv()}",
    "a table in the preamble": f"From,Height,Width,Depth\n2020-01-01 00:00:00,1,2,3\n\n{to_csv()}",
    "a separator hint": "sep=;\n" + to_csv(sep=";"),
    "a note on two lines": f'"Exported by\nnight shift"\n{to_csv()}',
    "spaces under a comment sign": "# " + to_csv(sep=" ", date_format="%Y-%m-%dT%H:%M"),
    "long under other names": to_csv(LONG),
    "long with extra columns": to_csv(
        LONG.assign(Validity=1, Time_ms=np.tile(SECONDS, 2) / 86.4).sort_values("time", kind="stable")
    ),
    "a rarely changing status beside the tags": to_csv(CLEAN.assign(mode=["auto"] * 30 + ["manual"] * 10)),
    "an alternating status beside the tags": to_csv(CLEAN.assign(wind=["N", "NE"] * 20)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_as_clean_table(layout):
    recording = read_recording(LAYOUTS[layout])
    assert_values(recording)
    assert list(recording.time) == list(TIMES)


@pytest.mark.parametrize("formats", [["%Y%m%d%H"], ["%Y%m%d", "%H"], ["%Y/%m/%d", "%H%M UTC"]])
def test_numeric_hours_are_detected_under_any_column_name(formats):
    hours = pd.date_range("2025-01-19", periods=40, freq="h")
    times = pd.DataFrame({f"Zeit {i}": hours.strftime(format_) for i, format_ in enumerate(formats)})
    recording = read_recording(to_csv(pd.concat([times, UNTIMED], axis=1)))
    assert_values(recording)
    assert list(recording.time.tz_localize(None)) == list(hours)


def test_missing_value_marker_may_equal_column_name():
    frame = CLEAN.assign(MM=1.5).astype(object)
    frame.iloc[7, 1:] = "MM"
    assert np.isnan(read_recording(to_csv(frame)).values).all(axis=1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("suffix", ["+01:00 Berlin", "+01:00[Europe/Berlin]", " GMT+0100", " +01"])
def test_utc_offset_applies_despite_trailing_text(suffix):
    recording = read_recording(to_csv(date_format=f"%Y-%m-%dT%H:%M:%S{suffix}"))
    assert list(recording.time) == list(TIMES.tz_localize("UTC") - pd.Timedelta("1h"))


@pytest.mark.parametrize("order", ["written", "newest first", "sorted", "one duplicate row"])
def test_repeated_dst_hour_is_resolved_in_any_row_order(order):
    frame = CLEAN.assign(time=DST_END_TIMES.tz_localize(None))
    frame = {
        "written": frame,
        "newest first": frame[::-1],
        "sorted": frame.sort_values("time", kind="stable"),
        "one duplicate row": frame.iloc[[*range(14), *range(13, 40)]],
    }[order]
    recording = read_recording(to_csv(frame), timezone="Europe/Berlin")
    assert_values(recording)
    assert list(recording.time) == list(DST_END_TIMES)


TWO_MACHINES = to_csv(
    pd.concat([CLEAN.assign(skid="A"), CLEAN.assign(skid="B", **{"TI-11": VALUES[:, 0] + 1})])
)
TO_THE_HOUR = to_csv(date_format="%Y-%m-%d %H:00")
LONG_WITH_LIMIT = to_csv(LONG.assign(threshold=np.arange(80) % 7 + 0.5))
ONE_TAG = to_csv(CLEAN[["time", "TI-11"]].assign(wind=["N", "NE"] * 20))
# A rejected file, the settings that its error message names, and the shape of the values under those.
REMEDIES = [
    (to_csv(date_format="%j/%Y %Hh%M"), {"date_format": "%j/%Y %Hh%M"}, (40, 2)),
    (to_csv(date_format="%d.%m. %H:%M"), {"date_format": "%d.%m. %H:%M"}, (40, 2)),
    (to_csv(date_format="%y/%m/%d %H:%M"), {"date_order": "ymd"}, (40, 2)),
    (to_csv(CLEAN[:9], date_format="03 04 %Y %H:%M"), {"date_order": "dmy"}, (9, 2)),
    (to_csv(UNTIMED.assign(time="soon", t=range(0, 80, 2))), {"time": "t"}, (40, 2)),
    (BODY, {"header_row": 0}, (40, 2)),
    ("Trial by night shift\n\n" + to_csv(UNTIMED, sep=" ", header=False), {"header_row": 0}, (40, 2)),
    ("Night shift\n\n" + to_csv(UNTIMED, sep=" ", header=False), {"header_row": 0}, (40, 2)),
    ("101,102\n" + to_csv(UNTIMED, header=False), {"header_row": 1}, (40, 2)),
    (f"Area,North 1,South 2\nZeit,TI-11,PI-12\n{BODY}", {"header_row": 2}, (40, 2)),
    (
        f"Zeit,TI-11,TI-11\n,inlet,inlet\n{BODY}".replace(",inlet,inlet", ",(1),(2)"),
        {"header_row": 2},
        (40, 2),
    ),
    ("note\n" * 300 + to_csv(), {"header_row": 301}, (40, 2)),
    (to_csv(UNTIMED[["TI-11"]], sep=";", decimal=","), {"separator": ";"}, (40, 1)),
    (to_csv(sep="^", date_format="%Y-%m-%d %H:%M:%S"), {"separator": "^"}, (40, 2)),
    (to_csv().encode("utf-16-le"), {"encoding": "utf-16-le"}, (40, 2)),
    (("°\n" * 60 + to_csv()).encode() + b"\xb0", {"encoding": "latin-1"}, (40, 2)),
    (LONG_WITH_LIMIT, {"tag_column": "entity", "value_column": "state"}, (40, 2)),
    (to_csv(CLEAN.assign(own=TIMES[::-1])[["time", "TI-11", "own", "PI-12"]]), {"ignore": "own"}, (40, 2)),
    (
        to_csv(UNTIMED.assign(time="286/2026", at=TIMES.strftime("%Mm"))),
        {"time": ["time", "at"], "date_format": "%j/%Y %Mm"},
        (40, 2),
    ),
    (f"Zeit,TI-11,TI-11\n{BODY}", {"header_row": 0}, (40, 2)),
    (
        to_csv(date_format="%Y-%m-%d %I:%M %p").replace("AM", "fm").replace("PM", "em"),
        {"time": "none"},
        (40, 2),
    ),
    (to_csv(CLEAN.assign(**{"TI-11.Quality": "{down}"})), {"good_quality": "{ok}"}, (40, 2)),
    (TWO_MACHINES, {"run": "skid"}, (40, 2)),
    (ONE_TAG, {"ignore": "wind"}, (40, 1)),
    (TO_THE_HOUR, {"resample": "1h"}, (2, 2)),
    (TO_THE_HOUR, {"time": "none"}, (40, 2)),
    (to_csv(pd.concat([CLEAN, CLEAN.assign(**{"TI-11": 1})])), {"time": "none"}, (80, 2)),
    (to_csv(CLEAN.assign(time=DST_END_TIMES.tz_localize(None))), {"timezone": "Europe/Berlin"}, (40, 2)),
    (
        to_csv(LONG.assign(time=LONG["time"] + pd.to_timedelta(LONG.index // 40 * 20, "s"))),
        {"resample": "1min"},
        (40, 2),
    ),
    (to_csv(CLEAN.assign(time=np.cumsum([1, 2, 2, 2] * 10))), {"resample": "2s"}, (35, 2)),
    (to_csv(CLEAN.assign(**{"TI-11.Quality": "Comm Fail"})), {"good_quality": "Good"}, (40, 2)),
]


@pytest.mark.parametrize(("content", "settings", "expected_shape"), REMEDIES, ids=range(len(REMEDIES)))
def test_settings_named_in_error_make_file_readable(content, settings, expected_shape):
    with pytest.raises(WcnnError) as error_info:
        read_recording(content)
    assert set(settings) <= set(re.findall(r"data\.(\w+)", str(error_info.value)))
    assert {recording.values.shape for recording in read_recordings(content, **settings)} == {expected_shape}


def test_error_omits_timezone_when_set_or_irrelevant():
    concatenated = to_csv(pd.concat([CLEAN, CLEAN.assign(**{"TI-11": 1})]))
    for content, settings in [
        (TO_THE_HOUR, {}),
        (concatenated, {}),
        (concatenated, {"timezone": "Europe/Berlin"}),
    ]:
        with pytest.raises(WcnnError) as error_info:
            read_recording(content, **settings)
        assert "timezone" not in str(error_info.value)


def test_date_format_and_year_first_order_parse_times():
    assert list(read_recording(to_csv(date_format="%j/%Y %Hh%M"), date_format="%j/%Y %Hh%M").time) == list(
        TIMES
    )
    assert list(read_recording(to_csv(date_format="%y/%m/%d %H:%M"), date_order="ymd").time) == list(TIMES)
    with pytest.raises(WcnnError, match=r"data\.date_format cannot be used"):
        read_recording(to_csv(), date_format="%Q")


def test_model_settings_also_read_clean_table():
    settings = {
        "run": "skid",
        "tag_column": "entity",
        "value_column": "state",
        "date_format": "%j",
        "tags": TAGS,
    }
    assert_values(read_recording(to_csv(), **settings))


def test_unparsable_date_raises_and_bare_clock_is_noted():
    with pytest.raises(WcnnError, match="13-Xyz-26 23:40"):
        read_recording(to_csv(date_format="%d-Xyz-%y %H:%M"))
    assert (
        read_recording(to_csv(date_format="%H:%M")).notes["times with no date, shown from 1970-01-01"] == 40
    )


def test_toa5_units_come_from_unit_row():
    head = (
        '"TOA5","Skid","CR300","4471","Std.10","CPU:a","209","Min1"\n"TIMESTAMP","RECORD","TI-11","PI-12"\n'
    )
    rows = to_csv(CLEAN.reset_index()[["time", "index", *TAGS]], header=False)
    recording = read_recording(f'{head}"TS","RN","Deg C","L/min"\n"","","Avg","Avg"\n{rows}', "a.dat")
    assert_values(recording)
    assert [recording.units[tag] for tag in TAGS] == ["Deg C", "L/min"]


def test_evenly_spaced_first_column_is_dropped_and_totalizer_is_kept():
    frame = pd.concat([pd.Series(np.arange(40) / 4, name="t"), UNTIMED], axis=1)
    recording = read_recording(to_csv(frame.assign(total=VALUES[:, 0].cumsum())))
    assert recording.tags == [*TAGS, "total"]
    assert recording.notes["column t counts the rows or the time and is not a tag"] == 1


def test_period_is_shorter_step_when_samples_are_skipped():
    steps = np.random.default_rng(0).permutation([1] * 18 + [2] * 22)
    assert read_recording(to_csv(CLEAN.assign(time=steps.cumsum()))).period == 1


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("TI-11 °C", "cp1252"), ("m³/h", "cp1252"), ("反应器温度", "gb18030"), ("Δ−", "utf-8")],
)
def test_header_encoding_is_detected_and_legacy_encoding_is_noted(name, encoding):
    recording = read_recording(to_csv().replace("TI-11", name).encode(encoding))
    assert_values(recording, [name, "PI-12"])
    assert any("data.encoding" in note for note in recording.notes) == (encoding != "utf-8")


def test_negative_number_notations_are_parsed():
    cells = ["-1,5", "(1,5)", "1,5-", "−1,5", "–1,5", "-  1,5", "－１,５"]
    recording = read_recording("a;b\n" + "".join(f"7;{cell}\n" for cell in cells))
    assert recording.values[:, 1].tolist() == [-1.5] * 7


def test_outlier_timestamp_does_not_inflate_resampling_grid():
    recording = read_recording(
        to_csv().replace("2026-10-13 23:45", "1826-10-13 23:45"), resample="1s", max_age="1min"
    )
    assert len(recording) < 42 * 60


def test_empty_row_is_missing_sample_only_without_times():
    recording = read_recording("a,b,label\n,,\n1,2,\n3,5,leak\n,,\n\n4,7,leak\n" + ",,\n" * 50)
    assert np.isnan(recording.values).all(axis=1).tolist() == [True, False, False, True, False]
    assert recording.labels.tolist() == ["normal", "normal", "leak", "leak", "leak"]
    assert_values(read_recording(to_csv().replace("\n", "\n,,\n")))


@pytest.mark.parametrize("footer", ["End of report\n", ",\n,\nExported by J. Smith,\nPage 1 of 1,\n"])
def test_footer_is_dropped_without_times(footer):
    recording = read_recording("a,b\n1.5,2\n3.5,5\n2.5,7\n" + footer)
    assert recording.values.tolist() == [[1.5, 2], [3.5, 5], [2.5, 7]]


def test_tag_limit_excludes_time_and_label_columns(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_TAGS", 2)
    assert_values(read_recording(to_csv(CLEAN.assign(label="normal"), index=True)))
    with pytest.raises(WcnnError, match="has 3 tags and the limit is 2"):
        read_recording(to_csv(CLEAN.assign(more=VALUES[::-1, 0])))


def test_unsupported_file_in_directory_is_noted_and_readable_by_path(caplog):
    for name in ("a.csv", "c.log", "README.md"):
        Path(name).write_text(to_csv())
    (file,) = wcnn.inspect(".")["files"]
    assert list(file["notes"]) == ["unsupported files in the directory, not read: c.log"]
    assert_values(*wcnn.read("c.log"))


@pytest.mark.parametrize("column_count", [51, 52, 53])
def test_classic_te_file_requires_52_or_53_columns(column_count):
    np.savetxt("d01_te.dat", np.random.default_rng(0).normal(size=(200, column_count)))
    if column_count == 51:
        with pytest.raises(WcnnError, match=r"data\.header_row"):
            wcnn.read("d01_te.dat")
        assert wcnn.read("d01_te.dat", DataConfig(header_row=0))[0].values.shape == (200, 51)
    else:
        (run,) = wcnn.read("d01_te.dat")
        assert (run.tags[-1], int((run.labels == "idv1").sum())) == (f"xmv_{column_count - 41}", 40)


@pytest.mark.parametrize("frame", [UNTIMED, UNTIMED.assign(time=TIMES.strftime("%Y-%m-%dT%H:%M"))])
def test_space_separated_rows_may_have_decimal_commas(frame):
    assert_values(read_recording(to_csv(frame, sep=" ", decimal=",")))


@pytest.mark.parametrize("settings_rows", ["Port;851\nScale;1\nUnit;bar\n\n", "Unit;bar\nGain;2\n"])
@pytest.mark.parametrize("footer", ["", "Total;120\nMean;3\n"])
def test_rows_of_settings_and_totals_are_not_samples(settings_rows, footer):
    body = to_csv(UNTIMED, sep=";", header=False)
    recording = read_recording(f"TI-11;PI-12\n{settings_rows}{body}{footer}")
    assert_values(recording)
    assert recording.units["PI-12"] == "bar"


@pytest.mark.parametrize("markers", [["NaN"], ["#DIV/0!"], ["Bad Input"] * 2])
def test_first_and_last_samples_may_start_with_missing_value(markers):
    rows = "".join(f"{marker},3.5,leak\n" for marker in markers)
    body = to_csv(UNTIMED.assign(label="leak"), header=False)
    recording = read_recording(f"TI-11,PI-12,label\n{rows}{body}{rows}")
    assert len(recording) == 40 + 2 * len(markers)


@pytest.mark.parametrize(("width", "suffix"), [(2, ".csv"), (3, ".csv"), (5, ".csv"), (3, ".xlsx")])
def test_second_table_requires_header_row(width, suffix):
    channels = pd.DataFrame(np.random.default_rng(0).random((210, width))).add_prefix("limit ")
    text = f"[Channels]\n{to_csv(channels)}\n[Samples]\n{to_csv()}"
    Path("a.csv").write_text(text)
    pd.Series(text.splitlines()).str.split(",", expand=True).to_excel("a.xlsx", header=False, index=False)
    with pytest.raises(WcnnError, match=r"rows 2 and 215\. Set data\.header_row"):
        wcnn.read(f"a{suffix}")
    assert_values(*wcnn.read(f"a{suffix}", DataConfig(header_row=215)))
    assert wcnn.read(f"a{suffix}", DataConfig(header_row=2))[0].values.shape == (210, width)


def test_second_table_needs_no_empty_row_above_it():
    with pytest.raises(WcnnError, match="rows 1 and 242"):
        read_recording(to_csv(pd.concat([UNTIMED] * 6)) + to_csv())


def test_untimed_table_below_timed_samples_is_skipped_and_repeated_title_is_not_table():
    statistics = "Tag,Min,Max\n" + "".join(f"tag {i},1,2\n" for i in range(15))
    recording = read_recording(f"{to_csv()}\nStatistics\n{statistics}")
    assert_values(recording)
    assert recording.notes["further tables below the samples, not read"] == 1
    assert_values(read_recording(f"Report\n{to_csv(CLEAN[:20])}\nReport\n{to_csv(CLEAN[20:])}"))


def test_stacked_header_rows_are_joined():
    frame = CLEAN.assign(a=VALUES[::-1, 0], b=VALUES[::-1, 1], label="leak")
    text = f",P1,,P2,,\ntime,Flow,Head,Flow,Head,label\n{to_csv(frame, header=False)}"
    with pytest.raises(WcnnError, match=r"data\.header_row .* such as \[1, 2\]"):
        read_recording(text)
    recording = read_recording(text, header_row=[1, 2])
    assert (recording.tags, set(recording.labels)) == (["P1 Flow", "P1 Head", "P2 Flow", "P2 Head"], {"leak"})


@pytest.mark.parametrize(("good", "bad"), [("Good", "Bad"), (192, 0)])
@pytest.mark.parametrize("names", [["Status"], ["TI-11.Status", "PI-12.Status"], ["Status", "Status"]])
def test_status_column_requires_quality_settings(good, bad, names):
    frame = CLEAN.copy()
    for index, name in enumerate(names):
        frame.insert(
            2 + 2 * index, name, np.where(frame.index == 5 + index, bad, good), allow_duplicates=True
        )
    with pytest.raises(WcnnError, match=r"data\.quality to '(.*)'.*data\.good_quality") as error_info:
        read_recording(to_csv(frame))
    recording = read_recording(to_csv(frame), quality=str(error_info.value).split("'")[1], good_quality=good)
    assert recording.tags == TAGS
    assert np.argwhere(np.isnan(recording.values)).tolist() == [[5, 0], [4 + len(names), 1]]


def test_any_flags_beside_value_column_require_quality_settings():
    text = to_csv(pd.DataFrame({"time": TIMES, "Value": VALUES[:, 0], "Quality": [0, 0, 0, 1] * 10}))
    with pytest.raises(WcnnError, match=r"data\.quality to 'Quality'"):
        read_recording(text)
    assert np.isnan(read_recording(text, quality="Quality", good_quality=0).values).sum() == 10


def test_status_column_without_flags_is_tag_and_good_flags_are_not():
    frame = CLEAN.assign(Status=[2] * 30 + [3] * 10, Quality=192, **{"Pump status": "ON"})
    assert read_recording(to_csv(frame)).tags == [*TAGS, "Status", "Pump status"]


def test_durations_and_periods_are_times_and_nested_columns_are_not_tags():
    durations = pd.to_timedelta(np.arange(40), "h")
    nested = {"spectrum": [[1.5, i] for i in range(40)], "origin": [{"id": i} for i in range(40)]}
    UNTIMED.assign(Elapsed=durations, **nested).to_parquet("a.parquet")
    frames = [UNTIMED.set_axis(durations), UNTIMED.set_axis(pd.period_range("2026", periods=40, freq="h"))]
    for recording in wcnn.read(["a.parquet", *frames]):
        assert_values(recording)
        assert recording.period == 3600


def test_classes_label_whole_file_without_label_column_or_event():
    for name, frame in {
        "leak": CLEAN,
        "run": CLEAN.assign(label=[0] * 30 + [1] * 10),
        "other": CLEAN,
    }.items():
        frame.to_csv(f"{name}.csv", index=False)
    Path("events.csv").write_text(f"start,end,label\n{TIMES[0]},{TIMES[4]},leak\n")

    def count_leak_rows(name, **settings):
        config = DataConfig(classes={"leak*": "leak", "run*": "leak"}, **settings)
        return int((wcnn.read(f"{name}.csv", config)[0].labels == "leak").sum())

    assert list(map(count_leak_rows, ["leak", "run", "other"])) == [40, 10, 0]
    assert count_leak_rows("leak", events="events.csv") == 5
    assert count_leak_rows("leak", label="misspelled") == 0
