"""The reader of event files: a user's list of faults, or an alarm log with operator annotations."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data import size_limits
from wcnn.data.parsing.column_roles import find_column
from wcnn.data.parsing.labels import find_blank_labels, normalize_cells, to_labels
from wcnn.data.parsing.numeric_timestamps import SECONDS_PER_DAY
from wcnn.data.parsing.timestamps import apply_timezone, parse_times
from wcnn.data.readers.event_labeling import UNANNOTATED
from wcnn.data.readers.table_files import read_table
from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError

_NO_FAULT = re.compile(r"(?i)(false[ _-]?(alarm|positive)|no[ _-]?fault|not a fault|nuisance|spurious|ok)\W*")
_WHOLE_MINUTE = re.compile(r"[^:]*\d:\d\d[^:]*")


def _is_bare_date(cell: object) -> bool:
    return isinstance(cell, str) and ":" not in cell and not cell[:6].isdigit()


def parse_periods(starts: pd.Series, ends: pd.Series, settings: DataConfig) -> pd.DataFrame:
    """Return the columns start and end, parsed from user-written cells. A bare end date includes its day."""
    cells = pd.concat([starts, ends], ignore_index=True)
    times, _ = parse_times(cells, settings)  # The known format of the data files does not apply to these.
    times = apply_timezone(times, settings)
    if times.isna().any():
        raise WcnnError(f"{cells[times.isna()].iloc[0]!r} is not a time. Write it as 2026-03-12 23:00.")
    periods = pd.DataFrame({"start": times[: len(starts)], "end": times[len(starts) :]})
    if isinstance(times, pd.DatetimeIndex):
        is_bare = np.array([_is_bare_date(end) for end in ends])
        periods["end"] += pd.to_timedelta(is_bare * (SECONDS_PER_DAY - 1), unit="s")
    is_reversed = periods["end"] < periods["start"]
    if is_reversed.any():
        start = periods["start"][is_reversed].iloc[0]
        raise WcnnError(f"the period from {start} ends before it starts. Correct it.")
    return periods


def _has_only_header(path: Path) -> bool:
    """Return whether the file has only a header, which `find_header` cannot detect without data rows."""
    with path.open("rb") as file:
        head = file.read(size_limits.MAX_LINE_BYTES).replace(b"\0", b"")
    lines = [line for line in head.splitlines() if line.strip(b' \t,;"')]
    return len(lines) == 1 and b"start" in lines[0].lower()


def _unescape_cells(column: pd.Series) -> pd.Series:
    """Return the cells as text, without the apostrophe with which the alarm log escapes formulas."""
    return pd.Series([text.removeprefix("'") for text in normalize_cells(column)], dtype=object)


def _parse_alarm_log(
    starts: pd.Series, ends: pd.Series, annotations: pd.Series, frame: pd.DataFrame, settings: DataConfig
) -> pd.DataFrame:
    """Return the events of an alarm log, sorted by start. `frame` may have the columns file and tags."""
    is_active = normalize_cells(ends) == ""
    ends = ends.astype(object).mask(is_active, starts)
    alarms = parse_periods(starts, ends, settings)
    # A spreadsheet saves times without their seconds, which would exclude an alarm's last rows.
    is_truncated = np.array([isinstance(end, str) and bool(_WHOLE_MINUTE.fullmatch(end)) for end in ends])
    if is_truncated.any():
        alarms["end"] += pd.to_timedelta(is_truncated * 59_999, unit="ms")

    annotations = _unescape_cells(annotations)
    # `unknown` is the monitor's diagnosis for an unclassified fault, so it is not an annotation.
    is_unknown = (annotations.map(normalize_name) == "unknown").to_numpy()
    is_unannotated = find_blank_labels(annotations.to_numpy()) | is_unknown
    annotations = annotations.mask(annotations.str.fullmatch(_NO_FAULT), NORMAL)
    alarms["label"] = np.where(is_unannotated, UNANNOTATED, to_labels(annotations, "", settings))
    for name in ("file", "tags"):
        column = find_column(frame.columns, [name])
        alarms[name] = _unescape_cells(frame[column]) if column else ""
    # An alarm that a killed monitor left active ends at the start of the next one.
    next_starts = alarms.sort_values("start").groupby("file")["start"].shift(-1)
    alarms["end"] = alarms["end"].mask(is_active, next_starts)
    return alarms.sort_values("start", kind="stable", ignore_index=True)


def read_events(path: Path, settings: DataConfig) -> pd.DataFrame:
    """Read a table with the columns start, end and label, or an alarm log.

    An alarm log has operator annotations in a verdict column instead of the labels. Its diagnosis column is
    the model's prediction, and is not read.

    Returns:
        The columns start, end and label. An alarm log also gives file and tags, which may be empty. There
        an active alarm has no end, and an alarm without an annotation has the label `UNANNOTATED`.
    """
    if _has_only_header(path):
        return pd.DataFrame(columns=["start", "end", "label"])
    text_columns = ["label", "verdict", "file", "tags"]
    table = read_table(path, settings.model_copy(update={"sheet": None, "label": text_columns}))
    frame = table.frame.dropna(how="all").reset_index(drop=True)
    start = find_column(frame.columns, ["start"])
    end = find_column(frame.columns, ["end"])
    label = find_column(frame.columns, ["verdict", "label"])
    if None in (start, end, label):
        raise WcnnError(
            f"it has the columns {format_names(frame.columns)}. Name them start, end and label (or verdict)."
        )
    starts, ends, labels = frame[start], frame[end], frame[label]
    if normalize_name(label) == "verdict":
        return _parse_alarm_log(starts, ends, labels, frame, settings)
    is_unlabeled = find_blank_labels(normalize_cells(labels))
    if is_unlabeled.any():
        raise WcnnError(f"the event at {starts[is_unlabeled].iloc[0]} has no label. Add one.")
    return parse_periods(starts, ends, settings).assign(label=to_labels(labels, "", settings))
