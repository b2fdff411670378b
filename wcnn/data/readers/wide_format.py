"""Conversion of a `Table` to a `Recording`: wide (a column per tag) here, long in `long_format`."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data import size_limits
from wcnn.data.file_format import Format
from wcnn.data.parsing import column_roles
from wcnn.data.parsing.labels import EMPTY_LABEL_COLUMN, find_blank_labels, normalize_cells, to_labels
from wcnn.data.parsing.numbers import DecimalMarkVote
from wcnn.data.parsing.numeric_timestamps import find_time_unit
from wcnn.data.parsing.quality_flags import QualityParser, find_quality_columns, find_undeclared_flags
from wcnn.data.parsing.tag_values import parse_tag_column, wrap_angles
from wcnn.data.parsing.time_columns import extract_time_cells
from wcnn.data.parsing.timestamps import apply_timezone, parse_times
from wcnn.data.preprocessing import resampling
from wcnn.data.readers.filler_rows import drop_filler_rows, drop_footer
from wcnn.data.readers.long_format import detect_long_columns, pivot_long_table
from wcnn.data.readers.merging import merge_recordings
from wcnn.data.readers.table_files import Table
from wcnn.data.readers.time_groups import split_time_groups
from wcnn.data.recording import Recording, WarningNote, find_tags, normalize_name, to_seconds
from wcnn.errors import WcnnError

_MAX_STATES = 8  # A text column with more distinct cells is not a state.
_LABEL_WORDS = ("anomaly", "attack", "class", "event", "failure", "fault", "labels", "target")


def _add_labels(recording: Recording, frame: pd.DataFrame, settings: DataConfig) -> Recording:
    column = column_roles.find_column(frame.columns, settings.label[:1])
    if column is None:
        return recording
    codes, cells = pd.factorize(frame[column], use_na_sentinel=False)
    labels = to_labels(pd.Series(cells), recording.name, settings)[codes]
    recording = replace(recording, labels=labels, labelled=True)
    is_blank = find_blank_labels(normalize_cells(pd.Series(cells)))[codes]
    note = EMPTY_LABEL_COLUMN if is_blank.all() else "blank labels read as normal"
    return recording.with_notes({note: int(is_blank.sum())})


def _add_times(
    recording: Recording, frame: pd.DataFrame, settings: DataConfig, known: Format, keep_all_rows: bool
) -> tuple[Recording, list[str]]:
    """Return `recording` with the times and time format of `frame`, and the names of the time columns."""
    joined = extract_time_cells(frame, settings)
    if joined is None:
        return recording, []
    names, cells = joined
    if unit := find_time_unit(recording.units.get(names[0], "")):
        known = replace(known, numeric_time=unit)
    time, time_format = parse_times(cells, settings, known)
    if isinstance(time, pd.DatetimeIndex):  # Databases write the year 1 or 9999 for a missing time.
        naive_time = time.tz_localize(None)
        time = time.where((naive_time > "1700") & (naive_time < "2200"))
    unparsed = cells[time.isna()]
    # A few unparsable times, as in a footer, are dropped and counted. Many are an error.
    if not keep_all_rows and (2 * len(unparsed) > len(time) or unparsed.count() > max(10, len(time) / 10)):
        example = str(next(iter(unparsed.dropna()), ""))[:60]
        raise WcnnError(
            f"column {names[0]} has {example!r}, which cannot be read as a time. Set data.date_format to "
            "its format, such as %d/%m/%Y %H:%M, or name the right column, or two, in data.time."
        )
    is_undated = isinstance(time, pd.DatetimeIndex) and (time[:1].year == 1970).any()
    notes = {"times with no date, shown from 1970-01-01": len(time) if is_undated else 0}
    return replace(recording, time=time, format=time_format).with_notes(notes), names


def _add_wide_values(
    recording: Recording, frame: pd.DataFrame, leading: list[str], settings: DataConfig
) -> Recording:
    """Return `recording` with a tag for each numeric column. The `leading` columns may be a row index."""
    quality = find_quality_columns(list(frame.columns), settings.quality)
    if settings.quality and not quality:
        raise WcnnError(f"no column matches {settings.quality}. Correct data.quality.")
    bad_rows = {name: QualityParser(settings).find_bad_rows(frame[name]) for name in set(quality.values())}
    names = [name for name in frame.columns if name not in bad_rows]
    notes = Counter[str]()
    for name, message in find_undeclared_flags(frame[names], settings).items():
        if message and settings.tags is None:
            raise WcnnError(f"{message}.")
        notes[WarningNote(message) if message else f"column {name} has only good quality flags"] += 1
        names.remove(name)
    names = column_roles.select_tags(names, settings)
    size_limits.check_columns(len(frame), len(names))
    values = np.empty((len(names), len(frame)))
    tags: list[str] = []
    for name in names:
        if pd.api.types.is_datetime64_any_dtype(frame[name].dtype):
            column, text_cell_count = np.full(len(frame), np.nan), len(frame)
        else:
            column, text_cell_count = parse_tag_column(frame[name], recording.format.decimal or ".", settings)
        if settings.tags is None:
            if (text_cell_count or name.startswith("Unnamed: ")) and np.isnan(column).all():
                if text_cell_count:
                    is_state = 1 < frame[name].nunique() <= _MAX_STATES
                    remedy = "; data.states maps its words to numbers" if is_state else ""
                    notes[WarningNote(f"column {name} has no numbers and is not a tag{remedy}")] += 1
                continue
            if len(names) > 1 and column_roles.is_counter(name, column, name in leading):
                notes[WarningNote(f"column {name} counts the rows or the time and is not a tag")] += 1
                continue
            if normalize_name(name) in _LABEL_WORDS and not recording.labelled:
                note = f"column {name} is a tag; if it marks the faults, name it in data.label"
                notes[WarningNote(note)] += 1
            if name.startswith("Unnamed: "):
                notes[WarningNote(f"column {name} is a tag without a name; check data.header_row")] += 1
        notes["text cells read as missing"] += text_cell_count
        if name in quality:
            is_bad = bad_rows[quality[name]]
            notes["cells of bad quality read as missing"] += int(is_bad.sum())
            column = np.where(is_bad, np.nan, column)
        values[len(tags)] = column
        tags.append(name)
    size_limits.check_size("it", len(frame), len(tags))
    return replace(recording, tags=tags, values=values[: len(tags)].T).with_notes(notes)


def _parse_group(
    table: Table, name: str, settings: DataConfig, known: Format, keep_all_rows: bool, is_part: bool
) -> Recording:
    """Return `parse_table` of a table whose tags share one time column."""
    if table.frame.empty and not (keep_all_rows and table.frame.shape[1]):
        raise WcnnError("it has no rows. Export a header and one row per sample.")
    frame = column_roles.deduplicate_columns(table.frame)
    notes = table.notes.copy()
    notes["repeated columns dropped"] += table.frame.shape[1] - frame.shape[1]
    if not keep_all_rows:
        frame = drop_footer(frame)
        notes["footer rows dropped"] += len(table.frame) - len(frame)
        frame, filler_notes = drop_filler_rows(frame, settings)
        notes.update(filler_notes)
    recording = Recording(
        name,
        tags=[],
        values=np.empty((len(frame), 0)),
        labels=np.array([NORMAL], dtype=object).repeat(len(frame)),  # `full` would copy the string.
        units=table.units,
        notes=notes,
    )
    recording = _add_labels(recording, frame, settings)
    recording, time_names = _add_times(recording, frame, settings, known, keep_all_rows)
    leading = list(frame.columns[: frame.columns.get_loc(time_names[0]) if time_names else 1][:3])
    frame = frame.drop(columns=time_names)
    decimal = settings.decimal or table.format.decimal
    if decimal is None:
        sample = frame[column_roles.list_text_columns(frame)].iloc[:: max(1, len(frame) // 200)]
        decimal = DecimalMarkVote(sample.to_numpy().ravel()).get_mark(known.decimal)
    file_format = replace(recording.format, decimal=decimal, encoding=table.format.encoding)
    recording = replace(recording, format=file_format)

    tag_and_value = detect_long_columns(frame, recording.time, settings)
    if tag_and_value:
        return pivot_long_table(recording, frame, *tag_and_value, settings)
    recording = _add_wide_values(recording, frame, leading, settings)
    if recording.time is not None:
        recording = replace(recording, time=apply_timezone(recording.time, settings))
        recording = recording if keep_all_rows else resampling.sort_by_time(recording, settings)
    if settings.resample and len(recording) and not (keep_all_rows or is_part):
        recording = resampling.resample_recording(recording, settings)
    return recording


def parse_table(
    table: Table,
    name: str,
    settings: DataConfig,
    known: Format | None = None,
    *,
    keep_all_rows: bool = False,
    is_part: bool = False,
) -> Recording:
    """Return `to_recording` before `finalize_recording`. One that `is_part` of a merge is not resampled."""
    known = known or Format()
    groups = split_time_groups(table, settings, known)
    if len(groups) == 1:
        return _parse_group(groups[0].table, name, settings, known, keep_all_rows, is_part)
    if keep_all_rows:
        raise WcnnError("its tags have their own time columns. Pass wcnn.read(frame, ...)[0].to_frame().")
    parts = []
    for group_table, group_settings in groups:
        group_table = replace(group_table, frame=group_table.frame.dropna(how="all").reset_index(drop=True))
        parts.append(
            _parse_group(group_table, name, group_settings, known, keep_all_rows=False, is_part=True)
        )
    return merge_recordings(parts, name, settings)


def finalize_recording(recording: Recording, settings: DataConfig, keep_all_rows: bool = False) -> Recording:
    """Return `recording` with its angles wrapped and its sample period, after checking tags and sampling."""
    if not recording.tags:
        raise WcnnError(
            "it has no column of plain numbers. Export one for each tag, or set data.separator, "
            "or map its words to numbers in data.states."
        )
    for index, center in zip(find_tags(list(settings.angles), recording.tags), settings.angles.values()):
        if index >= 0:
            recording.values[:, index] = wrap_angles(recording.values[:, index], center)
    out_of_range_count = int(np.isinf(recording.values).sum())
    recording = recording.with_notes({"sentinels or out-of-range values read as missing": out_of_range_count})
    if recording.time is not None:
        seconds = to_seconds(recording.time)
        period = resampling.estimate_sample_period(np.sort(seconds) if keep_all_rows else seconds)
        recording = replace(recording, period=period)
        if not keep_all_rows:
            resampling.check_regular_sampling(recording)
    return recording


def to_recording(
    table: Table, name: str, settings: DataConfig, *, keep_all_rows: bool = False, known: Format | None = None
) -> Recording:
    """Identify a table's times, labels and tags, and return them as a recording with the format used.

    `table` is not modified. With `keep_all_rows`, a wide table's rows are neither dropped nor sorted. The
    `known` format of earlier data decides what the settings and the table leave ambiguous.
    """
    recording = parse_table(table, name, settings, known, keep_all_rows=keep_all_rows)
    return finalize_recording(recording, settings, keep_all_rows)
