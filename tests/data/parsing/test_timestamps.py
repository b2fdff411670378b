"""Units of numeric times, zone abbreviations and durations, in files and feeds."""

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.timestamps import parse_duration
from wcnn.data.recording import to_seconds
from wcnn.data.streaming.timestamp_parser import TimestampParser

VALUES = np.random.default_rng(0).normal(size=24).round(2)


def read_times(cells, name="time", **settings):
    """Return a file's times, after checking that a feed with that file's format gives the same ones."""
    config = DataConfig(**settings)
    (recording,) = wcnn.read(pd.DataFrame({name: cells, "x": VALUES}), config)
    parser = TimestampParser(config, recording.format)
    np.testing.assert_allclose(
        [parser.parse(cell, name)[1] for cell in cells], to_seconds(recording.time), 0, 1e-6
    )
    return list(recording.time)


def to_datenum(times):
    """Return MATLAB's day numbers, which count from the year 0."""
    return [time.toordinal() + 366 + (time - time.normalize()) / pd.Timedelta("1D") for time in times]


@pytest.mark.parametrize("name", ["time", "datenum", "t"])
@pytest.mark.parametrize("period", ["250ms", "1min", "6h"])
def test_matlab_day_numbers_are_dates(name, period):
    times = pd.date_range("2026-03-13", periods=24, freq=period)
    assert read_times(to_datenum(times), name) == list(times)


@pytest.mark.parametrize(("unit", "offset"), [("matlab_days", 0), ("excel_days", 693_960)])
def test_whole_day_numbers_require_time_unit(unit, offset):
    days = pd.date_range("2026-03-13", periods=24)
    numbers = [number - offset for number in to_datenum(days)]
    with pytest.raises(WcnnError, match=rf"data\.time_unit to {unit} or s"):
        read_times(numbers)
    assert read_times(numbers, time_unit=unit) == read_times(numbers, "Date") == list(days)
    assert read_times(numbers, time_unit="s") == numbers


@pytest.mark.parametrize(
    ("name", "settings", "period"),
    [
        ("Time (days)", {}, 86_400),
        ("Zeit [min]", {"time": "Zeit [min]"}, 60),
        ("Hours", {"time": "Hours"}, 3600),
        ("time", {"time_unit": "ms"}, 0.001),
    ],
)
def test_elapsed_time_has_unit_of_name_or_setting(name, settings, period):
    assert read_times(range(24), name, **settings) == pytest.approx(period * np.arange(24))


def test_unit_row_applies_to_elapsed_time_in_file_and_later_feed(tmp_path):
    (tmp_path / "a.csv").write_text("Time,x\nmin,bar\n" + "".join(f"{i},{x}\n" for i, x in enumerate(VALUES)))
    (recording,) = wcnn.read("a.csv")
    assert recording.period == 60
    stored_format = Format.from_dict(recording.format.to_dict())
    assert TimestampParser(DataConfig(), stored_format).parse("3", "Time")[1] == 180


@pytest.mark.parametrize(
    ("zone", "start", "setting"),
    [
        ("America/New_York", "2026-01-13 05:00", "America/Chicago"),
        ("America/Chicago", "2025-11-02 04:00", "America/Chicago"),
        ("Asia/Shanghai", "2026-01-13 05:00", "Asia/Shanghai"),
    ],
)
def test_zone_abbreviation_is_utc_offset_under_timezone_setting(zone, start, setting):
    times = pd.date_range(start, periods=24, freq="15min", tz="UTC").tz_convert(zone)
    assert read_times(times.strftime("%d-%b-%y %I:%M:%S %p %Z"), timezone=setting) == list(times)


@pytest.mark.parametrize(
    ("zone", "start"),
    [("America/New_York", "2025-11-02"), ("Europe/Berlin", "2025-10-26"), ("Europe/London", "2026-03-29")],
)
def test_changing_abbreviation_needs_no_setting(zone, start):
    times = pd.date_range(start, periods=24, freq="15min", tz=zone)
    (recording,) = wcnn.read(pd.DataFrame({"time": times.strftime("%Y-%m-%d %H:%M %Z"), "x": VALUES}))
    assert list(recording.time) == list(times)


@pytest.mark.parametrize("text", ["1,5min", "1, 5min", "1 500ms", "5000000", "1e99h", "soon"])
def test_malformed_duration_is_rejected(text):
    with pytest.raises(WcnnError, match=r"data\.resample cannot be"):
        parse_duration(text, "data.resample")


def test_durations_are_parsed():
    texts = ["1.5min", "1 min", "1h 30min", "00:01:30", "1 days 00:00:01"]
    assert [parse_duration(text, "") for text in texts] == [90, 60, 5400, 90, 86_401]
