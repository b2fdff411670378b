"""Parsing of live samples as timed values."""

import numpy as np
import pandas as pd
import pytest

from wcnn import WcnnError
from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.recording import to_seconds
from wcnn.data.streaming.wide_reader import SampleReader

TAGS = ["FI-1", "LI-4"]
VALID_SAMPLE = {"FI-1": 1.0, "LI-4": 2.0}


def create_reader(stored_format=None, **settings):
    return SampleReader(TAGS, DataConfig(**settings), stored_format or Format())


def read_times(cells, reader=None, key="time"):
    (block,) = (reader or create_reader()).read([VALID_SAMPLE | {key: cell} for cell in cells], strict=True)
    return block


def read_cells(cells, reader=None):
    (block,) = (reader or create_reader()).read([dict(zip(TAGS, row)) for row in cells], strict=True)
    return block.values


def test_untimed_samples_only_precede_first_timed_sample():
    untimed, timed = create_reader().read(
        [VALID_SAMPLE, {}, VALID_SAMPLE | {"time": "2026-03-13 08:00"}, VALID_SAMPLE], strict=True
    )
    assert untimed.times is None
    assert untimed.seconds is None
    assert untimed.values.dtype == np.float64
    np.testing.assert_array_equal(untimed.values, [[1, 2], [np.nan, np.nan]])
    assert timed.times == [pd.Timestamp("2026-03-13 08:00"), None]
    np.testing.assert_array_equal(timed.seconds, [timed.times[0].timestamp(), np.nan])
    assert create_reader().read([], strict=True) == []


def test_text_is_missing_and_sentinel_is_out_of_range():
    values = read_cells([["Bad", -9999], [None, "1e30"], [[1], " 5 %"]])
    np.testing.assert_array_equal(values, [[np.nan, np.inf], [np.nan, np.inf], [np.nan, 5]])


@pytest.mark.parametrize("convert", [float, str])
@pytest.mark.parametrize("restart", [None, 416, 417, 600])
def test_elapsed_time_stays_elapsed(convert, restart):
    seconds = 0.5 + 60 * np.arange(1300)
    reader = create_reader()
    if restart:
        reader.resume(seconds[restart - 1])
    block = read_times(map(convert, seconds[restart:]), reader)
    assert block.times == seconds[restart:].tolist()


def test_excel_days_starting_at_midnight_are_parsed():
    days = 46094 + np.arange(3) / 1440
    expected = list(pd.date_range("2026-03-13", periods=3, freq="min"))
    assert read_times(days, create_reader(Format(numeric_time="excel_days"))).times == expected
    assert read_times(days).times[1:] == expected[1:]


def test_spurious_first_time_does_not_fix_numeric_kind():
    times = pd.date_range("2026-03-13", periods=3, freq="min")
    assert read_times([0, *(1000 * to_seconds(times))]).times[1:] == list(times)


def test_invalid_time_does_not_affect_later_samples():
    cells = ["2026-03-13 08:00", np.inf, "9999-12-31T23:59:59-05:00", [1], "", "soon", "2026-03-13 08:01"]
    block = read_times(cells)
    assert block.times[1:-1] == [None] * 5
    assert block.seconds[-1] - block.seconds[0] == 60


def test_time_column_is_found_after_unparsable_first_cell():
    parts = create_reader().read(
        [VALID_SAMPLE | {"Zeit": cell} for cell in ("", "2026-03-13 08:00")], strict=True
    )
    assert parts[-1].times == [pd.Timestamp("2026-03-13 08:00")]


def test_time_in_note_leaves_feed_untimed():
    notes = [""] * 20 + ["12:30 pump started", ""]
    (block,) = create_reader().read([VALID_SAMPLE | {"note": note} for note in notes], strict=True)
    assert block.times is None


@pytest.mark.parametrize("date_order", [None, "dmy", "mdy"])
@pytest.mark.parametrize("layout", ["%m/%d/%Y %H:%M", "%d/%m/%Y %I:%M:%S %p", "%H:%M"])
def test_times_are_continuous_across_midnight(layout, date_order):
    times = pd.date_range("2026-03-03 23:00", periods=26 * 6, freq="10min")
    block = read_times(times.strftime(layout), create_reader(Format(date_order=date_order)))
    assert set(np.diff(block.seconds)) == {600}


def test_date_order_precedence():
    def parse_month(cells, reader):
        return read_times(cells, reader).times[-1].month

    stored_format = Format(date_order="dmy")
    assert parse_month(["03/04/2026 08:00"], create_reader(stored_format)) == 4
    assert parse_month(["03/04/2026 08:00"], create_reader(stored_format, date_order="mdy")) == 3
    assert parse_month(["02/28/2026 08:00", "03/04/2026 08:00"], create_reader(stored_format)) == 3
    with pytest.raises(WcnnError, match=r"data\.date_order"):
        parse_month(["03/04/2026 08:00"], create_reader())
    for format_, last, expected in [
        (None, "03-01", 3),
        (stored_format, "03-01", 4),
        (stored_format, "03-04 07:59", 3),
    ]:
        resumed = create_reader(format_)
        resumed.resume(pd.Timestamp(f"2026-{last}").timestamp())
        assert parse_month(["03/04/2026 08:00"], resumed) == expected


@pytest.mark.parametrize("restart", [None, 60, 100])
def test_repeated_daylight_saving_hour_is_resolved(restart):
    times = pd.date_range("2026-10-25 01:30", periods=180, freq="min", tz="Europe/Berlin")
    reader = create_reader(timezone="Europe/Berlin")
    if restart:
        reader.resume(times[restart - 1].timestamp())
    cells = list(times[restart:].tz_localize(None))
    cells[-40] = pd.Timestamp("1999-01-01")
    seconds = read_times(cells, reader).seconds
    np.testing.assert_array_equal(np.delete(seconds, -40), np.delete(to_seconds(times[restart:]), -40))


@pytest.mark.parametrize("minutes", [1, 30, 60])
def test_duplicate_in_first_daylight_saving_fold_stays_duplicate(minutes):
    times = pd.date_range(
        "2026-10-25 01:00", periods=300 // minutes, freq=f"{minutes}min", tz="Europe/Berlin"
    )
    if minutes == 1:  # With a longer period, a duplicate cannot be distinguished from the second fold.
        times = times.insert(71, times[70]).insert(80, times[75])
    reader = SampleReader(TAGS, DataConfig(timezone="Europe/Berlin"), period=60 * minutes)
    assert read_times(times.tz_localize(None), reader).times == list(times)


@pytest.mark.parametrize("row", [0, 10, 60])
def test_single_inconsistent_cell_does_not_change_decimal_mark(row):
    cells = [["1250.5", "87.125"]] * 80
    cells[row] = ["1250,5", "Bad"]
    assert np.delete(read_cells(cells), row, axis=0).tolist() == [[1250.5, 87.125]] * 79


def test_ambiguous_comma_is_missing_until_decimal_mark_is_known(caplog):
    cells = [["1,250", "7"], ["1,250", "7,5"], ["1,250", "1.250"]]
    np.testing.assert_array_equal(read_cells(cells), [[np.nan, 7], [1.25, 7.5], [1.25, 1250]])
    assert "data.decimal" in caplog.text
    assert read_cells(cells[:1], create_reader(Format(decimal=",")))[0, 0] == 1.25
    assert read_cells(cells[:1], create_reader(Format(decimal=","), decimal="."))[0, 0] == 1250


@pytest.mark.parametrize("decimal", [".", ","])
def test_batch_equals_samples_read_individually(decimal):
    plain = [
        f"{value!r}".replace(".", decimal) for value in np.random.default_rng(0).normal(size=500).tolist()
    ]
    for unusual in [
        "1.250",
        "1,250",
        ".5",
        "1 250",
        "+1",
        " 2",
        "1e3",
        "inf",
        "0x1F",
        "true",
        "",
        None,
        3.5,
        [1],
    ]:
        cells = [[cell, cell] for cell in plain]
        cells[150][0] = unusual
        reader = create_reader()
        expected = np.concatenate([read_cells([row], reader) for row in cells])
        np.testing.assert_array_equal(read_cells(cells), expected)


def test_quality_flags_need_setting_and_mask_bad_values():
    flagged = [VALID_SAMPLE | {"LI-4.quality": flag} for flag in (192, "0")]
    with pytest.raises(WcnnError, match=r"data\.good_quality"):
        create_reader().read(flagged, strict=False)
    (block,) = create_reader(good_quality=[192]).read(flagged, strict=True)
    np.testing.assert_array_equal(block.values, [[1, 2], [1, np.nan]])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("key", ["LI_4", "level"])
def test_wrong_name_in_first_sample_raises(key, strict):
    reader = create_reader()
    for _ in range(2):
        with pytest.raises(WcnnError, match=f"LI-4.*{key}"):
            reader.read([{}, {"FI-1": 1, key: 2}], strict)


def test_absent_tag_is_missing():
    known_cells = {"time": 0, "Label": "x", "LI-4.quality": 192, "note": "", "": 3}
    (block,) = create_reader(ignore="note").read([{"FI-1": 1} | known_cells], strict=True)
    np.testing.assert_array_equal(block.values, [[1, np.nan]])


@pytest.mark.parametrize("resumed", [True, False])
def test_seen_tag_raises_only_if_misspelled(resumed):
    reader = create_reader()
    if resumed:
        reader.resume(None)
    else:
        reader.read([VALID_SAMPLE], strict=True)
    (block,) = reader.read([{"FI-1": 1, "level": 2}], strict=True)
    assert np.isnan(block.values[0, 1])
    with pytest.raises(WcnnError, match="LI-4"):
        reader.read([{"FI-1": 1, "li 4": 2}], strict=True)


def test_running_feed_warns_once_of_wrong_name(caplog):
    (block,) = create_reader().read([VALID_SAMPLE] + [{"FI-1": 1, "LI_4": 2}] * 3, strict=False)
    assert np.isnan(block.values[1:, 1]).all()
    assert caplog.text.count("LI_4") == 1
