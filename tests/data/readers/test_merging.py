"""Tags that have their own files or their own time columns are joined on their times."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError
from wcnn.config import DataConfig

TAGS = ["flow", "head", "level.pv"]
TIMES = pd.date_range("2026-03-13 08:00", periods=40, freq="min")
CLEAN = pd.DataFrame(np.random.default_rng(0).normal(50, 2, (40, 3)).round(2), TIMES.rename("time"), TAGS)


def write_point_files(frame=CLEAN, column=None, directory="points"):
    Path(directory).mkdir(parents=True)
    for index, tag in enumerate(frame):
        name = tag if column else f"export{index}"
        frame[tag].dropna().rename(column or tag).to_csv(f"{directory}/{name}.csv")


def assert_clean(recording):
    assert recording.tags == TAGS
    assert list(recording.time) == list(TIMES)
    np.testing.assert_array_equal(recording.values, CLEAN)


@pytest.mark.parametrize("column", [None, "Value (°F)"])
def test_concurrent_files_require_merge_setting(column):
    write_point_files(column=column)
    with pytest.raises(WcnnError, match=r"data\.merge"):
        wcnn.read("points")
    assert_clean(*wcnn.read("points", DataConfig(merge=True)))
    assert len(wcnn.read("points", DataConfig(merge=False))) == 3


def test_merge_concatenates_overlapping_periods_and_selects_merged_names():
    write_point_files(CLEAN[:22], "Value", "points/january")
    write_point_files(CLEAN[20:], "Value", "points/february")
    assert_clean(*wcnn.read("points", DataConfig(merge=True)))
    assert wcnn.read("points", DataConfig(merge=True, ignore="head"))[0].tags == ["flow", "level.pv"]
    assert wcnn.read("points", DataConfig(merge=True, tags="HEAD"))[0].tags == ["head"]


def test_consecutive_files_copies_and_twin_units_need_no_setting():
    for frames in ([CLEAN[:21][["flow"]], CLEAN[20:][["flow"]]], [CLEAN[["flow"]]] * 2, [CLEAN, CLEAN + 1]):
        for name, frame in zip("ab", frames):
            frame.to_csv(f"{name}.csv")
        assert len(wcnn.read(".")) == 2


def test_merge_rejects_file_without_times():
    write_point_files()
    CLEAN[["flow"]].to_csv("points/untimed.csv", index=False)
    with pytest.raises(WcnnError, match=r"untimed\.csv has no times"):
        wcnn.read("points", DataConfig(merge=True))


def make_asynchronous_series(seed):
    rng = np.random.default_rng(seed)
    series = []
    for tag, count in zip(TAGS, (20, 70, 45)):
        seconds = np.sort(rng.choice(2400, count, replace=False))
        series.append(
            pd.Series(rng.normal(size=count).round(3), TIMES[0] + pd.to_timedelta(seconds, "s"), name=tag)
        )
    return series


def assert_forward_filled(recording, series):
    for values in series:
        expected = values.reindex(recording.time, method="ffill", tolerance=pd.Timedelta("5min"))
        np.testing.assert_array_equal(recording.select([values.name])[:, 0], expected)


def test_asynchronous_files_are_resampled():
    series = make_asynchronous_series(seed=0)
    write_point_files(pd.concat(series, axis=1, sort=True), "Value")
    with pytest.raises(WcnnError, match=r"data\.resample"):
        wcnn.read("points", DataConfig(merge=True))
    assert_forward_filled(*wcnn.read("points", DataConfig(merge=True, resample="1min")), series)


@pytest.mark.parametrize("time_name", ["{} Time", "Timestamp"])
@pytest.mark.parametrize("is_numeric", [False, True])
@pytest.mark.parametrize("tags", [None, TAGS])
def test_time_column_for_each_tag_requires_resample(time_name, is_numeric, tags):
    series = make_asynchronous_series(seed=1)
    pairs = []
    for values in series:
        index = values.index.as_unit("s").astype(int) if is_numeric else values.index
        pairs.append(values.set_axis(index.rename(time_name.format(values.name))).reset_index())
    pd.concat(pairs, axis=1).to_csv("a.csv", index=False)
    with pytest.raises(WcnnError, match=r"other times.*data\.resample"):
        wcnn.read("a.csv", DataConfig(tags=tags))
    (recording,) = wcnn.read("a.csv", DataConfig(tags=tags, resample="1min"))
    assert recording.tags == TAGS
    assert_forward_filled(recording, series)


def test_constant_offset_between_time_columns_is_ignored_only_for_another_zone():
    frame = CLEAN.reset_index()
    frame.insert(2, "second time", TIMES + pd.Timedelta("1h"))
    assert_clean(*wcnn.read(frame))
    frame.insert(2, "", np.nan)
    with pytest.raises(WcnnError, match="other times"):
        wcnn.read(frame.drop(columns="level.pv"))


def test_calibration_date_between_tags_is_not_time_column():
    frame = CLEAN.reset_index()
    frame.insert(2, "calibrated", "2025-01-20 09:30")
    assert_clean(*wcnn.read(frame, DataConfig(resample="1min")))
