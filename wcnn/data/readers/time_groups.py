"""Splitting of a wide table in which each tag, or each group of tags, has its own time column."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from wcnn.config import DataConfig
from wcnn.data.array_operations import find_true_spans
from wcnn.data.file_format import Format
from wcnn.data.parsing import column_roles
from wcnn.data.parsing.time_columns import extract_time_cells, has_dates_or_clocks
from wcnn.data.parsing.timestamps import parse_times
from wcnn.data.readers.table_files import Table
from wcnn.data.recording import normalize_name, to_seconds
from wcnn.errors import WcnnError

_ZONE_STEP_SECONDS = 1800


class TimeGroup(NamedTuple):
    """A time column with the columns to its right, and the settings that name that time column."""

    table: Table
    settings: DataConfig


def _is_time_column(frame: pd.DataFrame, index: int) -> bool:
    """Return whether a column has times. Numbers must rise, and be named like the first or next column."""
    column = frame.iloc[:, index]
    if not is_numeric_dtype(column):
        return has_dates_or_clocks(column)
    if not (is_numeric_dtype(frame.iloc[:, 0]) and column.dropna().is_monotonic_increasing):
        return False
    names = frame.columns[[0, index, index + 1]]
    first, own, following = (re.findall(r"[^\W\d_]+", normalize_name(name)) for name in names)
    return bool(column_roles.TIME_WORD.search(" ".join(own))) and (own == first or own[:1] == following[:1])


def _find_time_spans(frame: pd.DataFrame, settings: DataConfig) -> list[list[int]]:
    """Return the start and stop index of each time column, or date and clock pair, but the last column."""
    unassigned = set(column_roles.list_unassigned_columns(frame.columns, settings))
    is_time = np.zeros(frame.shape[1], dtype=bool)
    for index, (name, dtype) in enumerate(frame.dtypes[:-1].items()):
        may_be_time = not is_numeric_dtype(dtype) or re.search("(?i)time|stamp|date", str(name))
        is_time[index] = bool(may_be_time) and name in unassigned and _is_time_column(frame, index)
    spans = find_true_spans(is_time).tolist()
    if len(spans) < 2:
        return []
    # A date that repeats, such as that of the last calibration, is not a sample time.
    return [span for span in spans if frame.iloc[:, slice(*span)].dropna().duplicated().mean() < 0.5]


def _parse_seconds(group: TimeGroup, known: Format) -> pd.Series:
    time_cells = extract_time_cells(group.table.frame, group.settings)
    assert time_cells is not None
    return pd.Series(to_seconds(parse_times(time_cells[1], group.settings, known)[0]))


def split_time_groups(table: Table, settings: DataConfig, known: Format) -> list[TimeGroup]:
    """Return a group for each time column of `table`, or one group if all its tags have the same times.

    Raises:
        WcnnError: If the time columns differ by over a sample period, and `data.resample` is not set.
    """
    frame = column_roles.name_columns(table.frame)
    is_long = all(column_roles.find_long_columns(frame.columns, settings))
    spans = [] if is_long or settings.time == "none" else _find_time_spans(frame, settings)
    if len(spans) < 2:
        return [TimeGroup(table, settings)]
    later_time_indices = [index for span in spans[1:] for index in range(*span)]
    with_first_time = frame.iloc[:, np.setdiff1d(range(frame.shape[1]), later_time_indices)]
    column_roles.deduplicate_columns(with_first_time)  # Raises if two groups name their tags alike.
    edges = [0, *(start for start, _ in spans[1:]), frame.shape[1]]
    groups = []
    for (start, stop), (time_start, time_stop) in zip(pairwise(edges), spans):
        names = list(frame.columns[time_start:time_stop])
        group_table = replace(
            table, frame=frame.iloc[:, start:stop], notes=Counter() if start else table.notes
        )
        changes = {"time": settings.time if not start and settings.time else names[0], "tags": None}
        groups.append(TimeGroup(group_table, settings.model_copy(update=changes)))
    first_seconds = _parse_seconds(groups[0], known)
    tolerance = 0 if settings.resample else first_seconds.diff().abs().median()
    for group in groups[1:]:
        offsets = (_parse_seconds(group, known) - first_seconds).dropna()
        widths = {part.table.frame.notna().any().sum() for part in (group, groups[0])}
        if len(widths) > 1 and offsets.nunique() == 1 and not offsets.iloc[0] % _ZONE_STEP_SECONDS:
            continue  # The same times in another zone, and not a repeated layout.
        is_longer = group.table.frame.iloc[:, 0].count() > 1.1 * first_seconds.count() + 10
        if is_longer or (offsets.abs() > tolerance).mean() > 0.1:
            if settings.resample:
                return groups
            raise WcnnError(
                f"column {group.settings.time} has other times than the first time column. If the tags to "
                "its right have those, set data.resample to a period such as 1min; if not, set data.ignore."
            )
    return [TimeGroup(replace(table, frame=with_first_time), settings)]
