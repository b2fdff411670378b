"""Splitting of a table that contains several runs, so that each becomes a recording."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.parsing import column_roles
from wcnn.data.parsing.labels import normalize_cells
from wcnn.data.parsing.time_columns import find_time_columns
from wcnn.data.readers.table_files import Table
from wcnn.data.recording import WarningNote

_RUN = re.compile(r"(?:simulation)?[ _]?run[ _.-]?(?P<suffix>id|no|nr|number|index)?", re.IGNORECASE)
_KEY_COLUMNS = 4  # A run's number and its sample counter are among the first columns.
_MIN_RUN_ROWS = 100  # A counter that resets sooner may be the minute of the hour.


def _find_changes(column: pd.Series) -> np.ndarray:
    """Return a mask of the rows whose cell differs from the previous non-empty one."""
    codes, _ = pd.factorize(column.ffill().bfill())
    return np.diff(codes, prepend=codes[0]) != 0


def _find_counter_resets(frame: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows at which an otherwise increasing column resets to its minimum."""
    for _, column in frame.iloc[:, :_KEY_COLUMNS].select_dtypes("number", exclude="timedelta").items():
        if not (column.head(1000).diff() > 0).mean() > 0.8:
            continue
        steps = column.ffill().diff()
        is_decrease = steps < 0
        if is_decrease.any() and (column[is_decrease] == column.min()).all():
            return is_decrease.to_numpy(dtype=bool, na_value=False)
    return np.zeros(len(frame), dtype=bool)


def _find_run_column(frame: pd.DataFrame, resets: np.ndarray, settings: DataConfig) -> str | None:
    """Return the column in `data.run`, or one whose name or values show that it numbers runs, or None."""
    if settings.run:
        return column_roles.find_configured_column(frame.columns, "run", settings)
    has_long_runs = resets.any() and len(frame) >= _MIN_RUN_ROWS * (resets.sum() + 1)
    for index, name in enumerate(frame.columns):
        match = _RUN.fullmatch(name)
        may_be_key = match or (has_long_runs and index < _KEY_COLUMNS)
        if not (may_be_key and column_roles.list_unassigned_columns([name], settings)):
            continue
        changes = _find_changes(frame[name])
        if match is None:
            date_columns = find_time_columns(frame.select_dtypes(exclude="number"), DataConfig())
            is_run = (changes == resets).all() and not date_columns
        else:
            is_binary = frame[name].isin([0, 1]).all()  # A pump's running bit may be called "run" too.
            has_blocks = changes.sum() < min(frame[name].nunique(), len(frame) / 10) and not is_binary
            is_run = match["suffix"] or has_blocks or (changes.any() and resets[changes].all())
        if is_run:
            return name
    return None


def split_runs(table: Table, settings: DataConfig) -> Iterator[tuple[str, Table]]:
    """Yield each run's name suffix and rows. A table without a run column is yielded with an empty suffix."""
    named_frame = column_roles.name_columns(table.frame)
    frame = named_frame.loc[:, ~named_frame.columns.duplicated()]
    resets = _find_counter_resets(frame)
    name = _find_run_column(frame, resets, settings) if len(frame) else None
    if name is None:
        yield "", table
        return
    runs = pd.Series(normalize_cells(frame[name].ffill().bfill()))
    if resets[_find_changes(runs)].all():  # Run numbers may restart for each fault.
        repeats = pd.Series(resets).groupby(runs).cumsum()
        repeats -= repeats.groupby(runs).transform("first")
        runs = runs.where(repeats == 0, runs + "." + (repeats + 1).astype("str"))
    notes = table.notes.copy()
    notes[WarningNote(f"column {name} splits the table into runs")] = runs.nunique()
    for run, rows in named_frame.drop(columns=name).groupby(runs, sort=False):
        yield f"#{name}={run}", replace(table, frame=rows.reset_index(drop=True), notes=notes)
        notes = Counter()
