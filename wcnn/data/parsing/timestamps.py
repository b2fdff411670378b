"""Parsing of time columns and durations, and conversion to the time zone in `data.timezone`."""

import re
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.date_strings import parse_timestamp_column
from wcnn.data.parsing.numbers import parse_number_column
from wcnn.data.parsing.numeric_timestamps import check_elapsed_seconds, find_numeric_time, parse_numeric_times
from wcnn.errors import WcnnError


def get_timezone(settings: DataConfig) -> ZoneInfo | None:
    """Return the zone that `data.timezone` names, or None if it is not set."""
    name = settings.timezone
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise WcnnError(f"data.timezone {name!r} is unknown. Write it as Europe/Berlin.") from None


def parse_duration(text: str, setting: str) -> float:
    """Return the seconds in a duration such as `5min`. `setting` is its name in the error message."""
    try:  # pandas ignores a comma or a space between digits, and reads a bare number as nanoseconds.
        seconds = 0 if re.search(r"\d[,\s]+\d|^[\d.]+$", text) else pd.Timedelta(text).total_seconds()
    except (ValueError, OverflowError):
        seconds = 0
    if not seconds >= 1e-3:  # Rejects NaT too.
        raise WcnnError(f"{setting} cannot be {text!r}. Write a duration such as 30s, 1.5min or 1h.")
    return float(seconds)


def _parse_with_date_format(column: pd.Series, date_format: str | None) -> pd.DatetimeIndex | None:
    """Return the cells parsed with `data.date_format`, or None if it is unset or matches half at most."""
    if not date_format:
        return None
    texts = column.astype("str").str.strip()
    try:
        times = pd.to_datetime(texts, format=date_format, errors="coerce", utc="%z" in date_format.lower())
    except (ValueError, re.error) as error:
        raise WcnnError(f"data.date_format cannot be used ({error}). Write it as %d/%m/%Y %H:%M.") from None
    return pd.DatetimeIndex(times).rename(None) if 2 * times.count() > texts.count() else None


def parse_times(
    column: pd.Series, settings: DataConfig, known: Format | None = None
) -> tuple[pd.Index, Format]:
    """Parse a column of dates, text or numbers. The caller then uses `apply_timezone`.

    The `known` format of earlier data decides what the settings and the column leave ambiguous.

    Returns:
        The times, and the format that they were read with. The times are dates, in UTC if they have an
        offset, or elapsed seconds where the column has small numbers. Unparsable cells are missing.
    """
    known = known or Format()
    column = column.reset_index(drop=True).infer_objects()
    if pd.api.types.is_datetime64_any_dtype(column):
        times = pd.DatetimeIndex(column).rename(None)
        return times if times.tz is None else times.tz_convert("UTC"), Format()
    if pd.api.types.is_timedelta64_dtype(column):
        return pd.Index(column.dt.total_seconds()), Format(numeric_time="elapsed")
    formatted = _parse_with_date_format(column, settings.date_format)
    if formatted is not None:
        return formatted, Format()
    if not pd.api.types.is_numeric_dtype(column):
        column = column.astype("str").str.strip()
        is_number = column.head(200).dropna().str.fullmatch(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")
        if not is_number.mean() > 0.5:
            times, order = parse_timestamp_column(
                column, settings.date_order, known.date_order, get_timezone(settings)
            )
            return times.rename(None), Format(date_order=order)
        column = column.str.replace(",", ".")
    numbers, _ = parse_number_column(column, ".")
    kind = settings.time_unit or find_numeric_time(numbers, str(column.name), known.numeric_time)
    if kind == "elapsed" and known.numeric_time != "elapsed":
        check_elapsed_seconds(numbers, str(column.name))
    return parse_numeric_times(numbers, str(column.name), kind), Format(numeric_time=kind)


def is_newest_first(time: pd.Index) -> bool:
    """Return whether backward steps in `time` outnumber forward ones by more than ten to one."""
    return bool((time[1:] < time[:-1]).sum() > 10 * (time[1:] > time[:-1]).sum())


def apply_timezone(time: pd.Index, settings: DataConfig) -> pd.Index:
    """Return `time` in the zone of `data.timezone`. Its order, as in the file, resolves a repeated hour."""
    timezone = get_timezone(settings)
    if timezone is None or not isinstance(time, pd.DatetimeIndex):
        return time
    if time.tz is not None:
        return time.tz_convert(timezone)
    if is_newest_first(time):
        return apply_timezone(time[::-1], settings)[::-1]
    is_dst = np.ones(len(time), dtype=bool)
    unambiguous = time.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    ambiguous_rows = np.flatnonzero(unambiguous.isna() & time.notna())
    years = time[ambiguous_rows].year
    for year in np.unique(years):
        # The hour that repeats when daylight saving time (DST) ends is standard time from the first backward
        # step. A table sorted by local time has no such step. There, each time's second row is standard time.
        rows = ambiguous_rows[years == year]
        is_backward = time[rows[1:]] < time[rows[:-1]]
        is_repeat = time[rows].duplicated()
        if is_backward.any():
            is_dst[rows[1:]] = np.cumsum(is_backward) == 0
        elif is_repeat.mean() >= 0.25:
            is_dst[rows] = ~is_repeat
    return time.tz_localize(timezone, ambiguous=is_dst, nonexistent="NaT")
