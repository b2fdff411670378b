"""Detection and pivoting of long tables, which have one row per value: a time, a tag and the value."""

import re
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data import size_limits
from wcnn.data.parsing import column_roles
from wcnn.data.parsing.csv_dialect import is_number_or_time
from wcnn.data.parsing.labels import normalize_cells
from wcnn.data.parsing.numbers import parse_number_column
from wcnn.data.parsing.quality_flags import QualityParser, find_long_quality_column
from wcnn.data.parsing.tag_values import has_states, parse_tag_column
from wcnn.data.parsing.timestamps import apply_timezone
from wcnn.data.preprocessing import resampling
from wcnn.data.readers.merging import merge_series
from wcnn.data.recording import Recording, WarningNote, find_tags, format_names, normalize_name, to_seconds
from wcnn.errors import WcnnError


def _compute_numeric_fraction(column: pd.Series) -> float:
    """Return the fraction of up to 50 sampled non-empty cells that are numbers or times."""
    cells = column.iloc[:: len(column) // 50 + 1].dropna()
    return sum(is_number_or_time(str(cell)) for cell in cells) / max(len(cells), 1)


def _find_series_column(frame: pd.DataFrame, seconds: np.ndarray, names: list[str]) -> str | None:
    """Return the column among `names` whose few values alternate in time, as series names do, or None."""
    order = np.argsort(seconds, kind="stable")
    has_repeated_times = (np.diff(seconds[order]) == 0).mean() > 0.45
    ranks = {}
    for name in names:
        is_name = _compute_numeric_fraction(frame[name]) < 0.5 or re.search(r"(?i)tag|id$", name)
        if not is_name and not (has_repeated_times and name in names[:4]):
            continue
        codes, distinct = pd.factorize(frame[name])
        is_alternating = (np.diff(codes[order]) != 0).mean() > 0.15 and (codes >= 0).mean() > 0.9
        # A numeric column may be a quantized sensor, unless most times have each of its values exactly once.
        is_key = is_name or (
            len(distinct) * len(np.unique(seconds)) < 2 * len(frame)
            and pd.DataFrame({"time": seconds, "key": codes}).duplicated().mean() < 0.01
        )
        if is_alternating and is_key and 2 * len(distinct) <= len(frame):
            ranks[name] = (bool(is_name), len(distinct))
    return max(ranks, key=ranks.__getitem__, default=None)


def detect_long_columns(
    frame: pd.DataFrame, time: pd.Index | None, settings: DataConfig
) -> tuple[str, str] | None:
    """Return the tag column and the value column of a long table, or None for a wide table.

    `frame` excludes the time columns, which are parsed in `time`.

    Raises:
        WcnnError: If the rows belong to several series, and it is not clear that those are tags.
    """
    tag, value = column_roles.find_long_columns(frame.columns, settings)
    named_columns = (tag, value) if tag and value and time is not None else None
    if named_columns and (settings.tag_column or frame[tag].nunique() > 1):
        return named_columns
    if tag and settings.tag_column and time is None:
        raise WcnnError("a long table needs times, and it has none. Name their column in data.time.")
    has_model_tags = settings.tags and min(find_tags(settings.tags, list(frame.columns))) >= 0
    if time is None or len(time) < 4 or has_model_tags:
        return named_columns
    seconds = to_seconds(time)
    steps = np.diff(seconds[:10_000])
    # One series has even, monotonic time steps.
    is_one_series = (np.abs(steps - np.median(steps)) < 0.25 * np.abs(steps)).mean() > 0.7
    is_one_series &= time.is_monotonic_increasing or time.is_monotonic_decreasing
    names = column_roles.list_unassigned_columns(frame.columns, settings)
    measurements = (name for name in names if name != tag and _is_measurement(frame[name]))
    value_columns = [value] if value else list(islice(measurements, 3))
    if is_one_series and len(value_columns) > 1 and not settings.tag_column:
        return None
    quality = find_long_quality_column(names, settings)
    keys = [name for name in names if name not in (value, quality) and not has_states(frame[name], settings)]
    key = tag if settings.tag_column else _find_series_column(frame, seconds, keys)
    if key is None:
        return named_columns
    value_columns = [name for name in value_columns if name != key]
    if len(value_columns) == 1 and (not is_one_series or key == tag or value):
        return key, value_columns[0]
    raise WcnnError(
        f"column {key} seems to divide the rows among several series. If it names tags, set "
        "data.tag_column and data.value_column; if runs or machines, data.run; if neither, data.ignore."
    )


def _is_measurement(column: pd.Series) -> bool:
    """Return whether `column` may be the value column: it is numeric, not constant and not a counter."""
    name = str(column.name)
    if normalize_name(name) in column_roles.LONG_QUALITY_NAMES or _compute_numeric_fraction(column) < 0.2:
        return False
    numbers, _ = parse_number_column(column.iloc[:: len(column) // 5000 + 1].drop_duplicates(), ",")
    return len(numbers) > 1 and not column_roles.is_counter(name, numbers, is_leading=False)


def pivot_long_table(
    recording: Recording, frame: pd.DataFrame, tag_column: str, value_column: str, settings: DataConfig
) -> Recording:
    """Return a recording with a column per tag and a row per time, from the long table `frame`.

    `recording` has the table's format, and the time and the label of each of its rows. The result has no
    tags if no row has both a tag and a valid time.
    """
    quality = find_long_quality_column(frame.columns, settings)
    is_bad = QualityParser(settings).find_bad_rows(frame[quality]) if quality else np.zeros(len(frame), bool)
    tag_names = normalize_cells(frame[tag_column])
    codes, distinct = pd.factorize(tag_names)
    tag_keys = np.array([normalize_name(name) for name in distinct])[codes]
    groups = pd.Series(codes).groupby(tag_keys, sort=False).indices
    rows_by_tag = {tag_names[rows[0]].strip("\0"): rows for rows in groups.values()}
    untagged = rows_by_tag.pop("", ())
    tags = column_roles.select_tags(list(rows_by_tag), settings)
    size_limits.check_size("it", 0, len(tags))
    unit_column = column_roles.find_column(frame.columns, column_roles.LONG_UNIT_NAMES)
    first_rows = [rows_by_tag[tag][0] for tag in tags]
    units = zip(tags, normalize_cells(frame[unit_column].iloc[first_rows])) if unit_column else ()
    used = (tag_column, value_column, quality, unit_column)
    unassigned = column_roles.list_unassigned_columns(frame.columns, settings)
    unused = [name for name in unassigned if name not in used]
    unused_note = f"columns beside the tags in {tag_column} and the values in {value_column}"
    notes = {
        "cells of bad quality read as missing": int(is_bad.sum()),
        "rows without a tag dropped": len(untagged),
        WarningNote(f"{unused_note}: {format_names(unused)}"): len(unused),
    }
    recording = replace(recording, units={tag: unit for tag, unit in units if unit})
    recording = recording.with_notes(notes)

    series = []
    for tag in tags:
        rows = rows_by_tag[tag]
        cells = frame[value_column].iloc[rows]
        values, text_cell_count = parse_tag_column(cells, recording.format.decimal or ".", settings)
        tag_rows = replace(
            recording[rows],
            values=np.where(is_bad[rows], np.nan, values)[:, None],
            notes=Counter({"text cells read as missing": text_cell_count}),
        )
        tag_rows = replace(tag_rows, time=apply_timezone(tag_rows.time, settings))
        series.append(resampling.sort_by_time(tag_rows, settings))
        recording = recording.with_notes(series[-1].notes)
    if not any(map(len, series)):
        return recording
    return merge_series(replace(recording, tags=tags), series, settings)
