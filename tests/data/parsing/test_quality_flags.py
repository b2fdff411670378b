"""Files and feeds classify quality flags identically."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.streaming.long_reader import Value, ValueReader
from wcnn.data.streaming.wide_reader import SampleReader


def create_value_reader(settings):
    return ValueReader(["a"], settings, Format(), SampleReader(["a"], settings).timestamps)


@pytest.mark.parametrize(
    ("good_quality", "flags", "expected_good"),
    [
        (["false"], ["false", "true", "FALSE "], [True, False, True]),
        (["false"], [False, True, False], [True, False, True]),
        ([192], [192.0, 0.0, np.nan], [True, False, False]),
        ([192.0], ["192", "192,0", "1920"], [True, True, False]),
        ([0], [0, 192, None], [True, False, False]),
        ([0], ["Good", "OK", "Bad"], [True, True, False]),
        (None, [192.0] * 3, [True] * 3),
        (None, [None] * 3, [True] * 3),
    ],
)
def test_files_frames_and_feeds_mask_same_values(good_quality, flags, expected_good):
    settings = DataConfig(good_quality=good_quality)
    times = pd.date_range("2026-03-13", periods=3, freq="min")
    long = pd.DataFrame({"time": times, "tag": "a", "value": [1.5, 0.5, 2.5], "quality": flags})
    wide = long.drop(columns="tag").set_axis(["time", "a", "a.quality"], axis=1)
    expected = np.where(expected_good, long["value"], np.nan)
    for frame in (long, wide):
        frame.to_csv("a.csv", index=False)
        for recording in wcnn.read([Path("a.csv"), frame], settings):
            np.testing.assert_array_equal(recording.values[:, 0], expected)
    values = create_value_reader(settings).read(long.to_dict("records"))
    np.testing.assert_array_equal([item.value for item in values], expected)
    if good_quality:  # A wide feed requires the setting.
        (part,) = SampleReader(["a"], settings).read(wide.to_dict("records"))
        np.testing.assert_array_equal(part.values[:, 0], expected)


def test_feed_without_setting_accepts_default_flags_and_warns_of_unknown_flags(caplog):
    flags = ["Good", "ok", True, 192, 192.0, None, "Bad", 0]
    values = create_value_reader(DataConfig()).read([Value("a", 1, i, flag) for i, flag in enumerate(flags)])
    np.testing.assert_array_equal([item.value for item in values], [1] * 6 + [np.nan] * 2)
    assert caplog.text.count("data.good_quality") == 1


def test_long_file_uses_default_quality_column_when_setting_is_wide_pattern():
    frame = pd.DataFrame({"time": [0, 1], "tag": "a", "value": [1.5, 2.5], "quality": [192, 0]})
    (recording,) = wcnn.read(frame, DataConfig(quality="{tag}.Q", good_quality=[192]))
    np.testing.assert_array_equal(recording.values[:, 0], [1.5, np.nan])
