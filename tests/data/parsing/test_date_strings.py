"""A column and a feed parse textual timestamps to the times that were formatted."""

import pandas as pd
import pytest

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.timestamps import parse_times
from wcnn.data.streaming.timestamp_parser import TimestampParser

TIMES = pd.date_range("2026-10-13 10:40:07", periods=40, freq="47min 11s")


def parse_as_column_and_feed(texts):
    parser = TimestampParser(DataConfig(), Format())
    column, _ = parse_times(pd.Series(texts, dtype="str"), DataConfig())
    return [None if pd.isna(time) else time for time in column], [
        parser.parse(text, "t")[0] for text in texts
    ]


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y年%m月%d日 %H:%M:%S",
        "%Y%m%d %H:%M:%S",
        "%Y%m%dT%H%M%S",
        "%Y-%m-%d_%H-%M-%S",
        "%d.%m.%y %H:%M:%S",
        "%d.%m.%Y %H.%M.%S",
        "%d-%m-%Y %H:%M:%S:000",
        "%m/%d/%y %I:%M:%S%p",
        "%d%b%Y:%H:%M:%S",
        "%d-Okt-%y %H:%M:%S",
        "%A, %B %d, %Y %I:%M:%S %p",
        "%a %b %d %H:%M:%S CET %Y",
        "%H:%M:%S %d/%m/%Y",
    ],
)
def test_column_and_feed_parse_each_format(date_format):
    column, feed = parse_as_column_and_feed(TIMES.strftime(date_format))
    assert column == feed == list(TIMES)


@pytest.mark.parametrize(
    ("suffix", "utc_shift"),
    [
        (" GMT+0100", "-1h"),
        (" -03:30", "210min"),
        ("Z", "0h"),
        (",25 UTC", "250ms"),
        (".1234567Z", "123456us"),
    ],
)
def test_column_and_feed_apply_offsets_and_fractions(suffix, utc_shift):
    column, feed = parse_as_column_and_feed(TIMES.strftime(f"%d/%m/%Y %H:%M:%S{suffix}"))
    assert column == feed == list(TIMES.tz_localize("UTC") + pd.Timedelta(utc_shift))


@pytest.mark.parametrize("cell", ["", "n/a", "31/02/2026 10:00", "13/10/2026 10:61", "13/10/2026 11:00\nPM"])
def test_invalid_cell_affects_only_its_row(cell):
    texts = list(TIMES.strftime("%d/%m/%Y %H:%M:%S"))
    column, feed = parse_as_column_and_feed([*texts[:5], cell, *texts[5:]])
    assert column == feed == [*TIMES[:5], None, *TIMES[5:]]
