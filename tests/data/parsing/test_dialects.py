"""A table in any CSV dialect round-trips, and a corrupted file gives a clear error."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError

NAMES = ["TI-101", "Flow (m³/h)", "21-FIC-10", "Kühler", "N7:10", "p", "Level, tank 2", "4711", "PI_3.PV"]
UNITS = ["°C", "m3/h", "bar", "%", "kPa", "Deg C", "rpm"]
TIME_FORMATS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S.%f",
    "%Y/%m/%d %H:%M",
    "%Y年%m月%d日 %H:%M",
    "%Y%m%d %H:%M:%S",
    "%Y%m%dT%H%M%S",
    "%Y%m%d%H%M%S",
    "%d.%m.%y %H:%M",
    "%d.%m.%Y %H.%M.%S",
    "%d %m %Y %H:%M",
    "%d/%m/%Y, %H:%M:%S",
    "%d-%m-%Y %H:%M:%S:000",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%y %I:%M%p",
    "%d-%b-%y %H:%M:%S",
    "%d%b%Y:%H:%M:%S",
    "%A, %B %d, %Y %I:%M %p",
    "%a %b %d %H:%M:%S CET %Y",
    "%H:%M:%S %d/%m/%Y",
    ("%d/%m/%Y", "%H:%M:%S"),
    ("%d/%m/%Y", "%H.%M.%S"),
    ("%Y%m%d", "%H:%M"),
    "epoch",
    None,
]
TITLES = [
    [],
    [["Trend export"], []],
    [["Site", "North"], ["Exported", "2026-04-01 10:00"], ["Samples", "40"], []],
    [["TOA5", "Skid", "CR300", "4471", "Std.10", "CPU:skid", "20911", "Min1", "x", "y", "z", "w", "v", "u"]],
]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def generate_csv(seed):
    """Return a random CSV file's bytes, and its tags, units, values and times."""
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(20, 60))
    tags = ["TI-1", "FI-2", *rng.permutation(NAMES)[: rng.integers(6)].tolist()]
    values = rng.normal(rng.choice([-5, 80, 1250], len(tags)), 3, (row_count, len(tags))).round(2)
    values[rng.integers(1, row_count), 1] = np.nan
    times = pd.date_range(
        f"2026-{rng.integers(1, 13)}-{rng.integers(13, 28)} 23:40", periods=row_count, freq="min"
    )
    separator, decimal = choose_item(rng, [",.", ";,", ";.", "\t,", "\t.", "|.", "|,"])
    blank = choose_item(rng, ["", "Bad", "NaN", "#N/A"])
    table = {
        tag: [blank if np.isnan(value) else str(value).replace(".", decimal) for value in column]
        for tag, column in zip(tags, values.T)
    }
    time_format = TIME_FORMATS[seed % len(TIME_FORMATS)]
    if isinstance(time_format, tuple):
        table = {"Date": times.strftime(time_format[0]), "Time": times.strftime(time_format[1])} | table
    elif time_format == "epoch":
        table = {
            choose_item(rng, ["t_stamp", "epoch", "x"]): times.as_unit(choose_item(rng, ["s", "ms"])).asi8
        } | table
    elif time_format:
        table = {choose_item(rng, ["time", "Zeit", ""]): times.strftime(time_format)} | table
    if time_format and time_format != "epoch" and rng.random() < 0.3:
        table = {choose_item(rng, ["index", "Nr", "n"]): np.arange(row_count) * rng.integers(1, 4)} | table
    units = {tag: choose_item(rng, UNITS) for tag in tags} if rng.random() < 0.5 else {}
    body = list(zip(*table.values()))
    if time_format and rng.random() < 0.2:
        body.reverse()
    head = [
        *choose_item(rng, TITLES),
        list(table),
        *([[units.get(name, "") for name in table]] if units else []),
    ]
    file = io.StringIO()
    quoting = choose_item(rng, [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    line_ending = choose_item(rng, ["\n", "\r\n", "\r"])
    csv.writer(file, delimiter=separator, quoting=quoting, lineterminator=line_ending).writerows(head + body)
    encoding = choose_item(
        rng, ["utf-8", "utf-8-sig", "utf-16", "utf-8" if "年" in file.getvalue() else "cp1252"]
    )
    return file.getvalue().encode(encoding), tags, units, values, times if time_format else None


@pytest.mark.parametrize("seed", range(4 * len(TIME_FORMATS)))
def test_random_dialect_round_trips(seed):
    content, tags, units, values, times = generate_csv(seed)
    Path("a.csv").write_bytes(content)
    (recording,) = wcnn.read("a.csv")
    assert (recording.tags, recording.units) == (tags, units)
    np.testing.assert_array_equal(recording.values, values)
    assert recording.time is None if times is None else list(recording.time) == list(times)


def corrupt_bytes(content, rng):
    content = bytearray(content)
    replacements = [
        b'"',
        b"\0",
        b"\n",
        b"\r",
        b",",
        b";",
        b"\xff",
        b"1e999",
        b"-",
        b":",
        b"9" * 30,
        b"time",
        b"run",
        b"",
    ]
    for _ in range(rng.integers(1, 6)):
        start = rng.integers(1 + min(len(content), choose_item(rng, [100, 400, 10_000])))
        content[start : start + choose_item(rng, [0, 1, 5, 60, 5000])] = choose_item(rng, replacements)
    return bytes(content)


@pytest.mark.parametrize("seed", range(60))
def test_corrupted_file_is_read_or_raises_wcnn_error(seed):
    Path("a.csv").write_bytes(corrupt_bytes(generate_csv(seed)[0], np.random.default_rng(seed)))
    try:
        recordings = wcnn.read("a.csv")
    except WcnnError as error:
        assert str(error).startswith(("a.csv: ", "The data has no rows"))
    else:
        assert all(
            recording.values.shape == (len(recording.labels), len(recording.tags)) for recording in recordings
        )
