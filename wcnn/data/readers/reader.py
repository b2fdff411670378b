"""`read`, the entry point through which every command and the Python API load data."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.labels import find_file_class, to_labels, unify_class_names
from wcnn.data.readers import tennessee_eastman
from wcnn.data.readers.event_files import parse_periods, read_events
from wcnn.data.readers.event_labeling import UNANNOTATED, apply_events, find_event_rows, find_period_rows
from wcnn.data.readers.merging import check_separate_files, merge_recordings, name_tags_after_files
from wcnn.data.readers.run_column import split_runs
from wcnn.data.readers.scientific_files import READERS, read_scientific_file
from wcnn.data.readers.table_files import SUFFIXES, Table, from_frame, read_table
from wcnn.data.readers.wide_format import finalize_recording, parse_table, to_recording
from wcnn.data.recording import Recording, WarningNote, format_names, make_natural_sort_key
from wcnn.errors import WcnnError
from wcnn.filesystem import require_existing_path

log = logging.getLogger(__name__)

Source: TypeAlias = str | Path | pd.DataFrame | Recording
Data: TypeAlias = Source | Sequence[Source]

_IGNORED_STEMS = ("readme", "license", "licence", "notes")


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any WcnnError in the block with `name`, such as a file's."""
    try:
        yield
    except WcnnError as error:
        raise WcnnError(f"{name}: {error}") from error.__cause__


def find_data_files(path: Path, settings: DataConfig) -> tuple[dict[str, Path], list[str]]:
    """Return the data files at `path` (a file or a directory) by name, and the names of unsupported files."""
    if not require_existing_path(path).is_dir():
        return {path.name: path}, []
    events = Path(settings.events).resolve() if settings.events else None
    files = {}
    for file in sorted(path.rglob("*"), key=lambda file: make_natural_sort_key(file.as_posix())):
        relative = file.relative_to(path)
        is_hidden = any(part.startswith((".", "~$")) for part in relative.parts)
        is_ignored = is_hidden or file.stem.lower() in _IGNORED_STEMS
        if file.is_file() and not is_ignored and file.resolve() != events:
            files[relative.as_posix()] = file
    tables = {name: file for name, file in files.items() if file.suffix.lower() in (*SUFFIXES, *READERS)}
    if not tables:
        raise WcnnError(f"{path} has no supported data file, such as a .csv. Pass a data directory or file.")
    return tables, [name for name in files if name not in tables]


def list_input_files(data: object, settings: DataConfig) -> list[Path]:
    """Return the absolute paths of the files that `read` opens for `data`, with `settings.events`."""
    paths = [Path(settings.events)] if settings.events else []
    for source in data if isinstance(data, list | tuple) else [data]:
        if isinstance(source, str | Path) and Path(source).expanduser().exists():
            paths += find_data_files(Path(source).expanduser(), settings)[0].values()
    return [path.expanduser().absolute() for path in paths]


def _to_te_recording(frame: pd.DataFrame, name: str, settings: DataConfig, known: Format | None) -> Recording:
    """Return one labeled Tennessee Eastman run as a recording with the published sample period."""
    settings = settings.model_copy(update={"label": ["label"]})
    recording = to_recording(from_frame(frame), name, settings, known=known)
    return replace(recording, period=tennessee_eastman.PERIOD)


def _read_source(
    source: Path | pd.DataFrame, name: str, settings: DataConfig, known: Format | None
) -> Iterator[Recording]:
    """Yield the recordings in one file or DataFrame. With `data.merge`, they are yet to be merged."""
    if settings.merge:  # `data.tags` has the names after the merge.
        settings = settings.model_copy(update={"tags": None})

    def convert_table(table: Table, name: str) -> Recording:
        recording = parse_table(table, name, settings, known, is_part=bool(settings.merge))
        return recording if settings.merge else finalize_recording(recording, settings)

    with prefix_errors(name):
        if not isinstance(source, Path):
            tables = {"": from_frame(source)}
        elif (classic := tennessee_eastman.read_classic_file(source, settings)) is not None:
            yield _to_te_recording(classic, name, settings, known)
            return
        else:
            tables = read_scientific_file(source, settings) or {
                "": read_table(source, settings, known, settings.header_row)
            }
        for table_suffix, table in tables.items():
            table_name = name + table_suffix
            rieth_runs = [
                replace(_to_te_recording(run, run_name, settings, known), is_test=is_test)
                for run_name, run, is_test in tennessee_eastman.split_rieth_runs(table.frame, table_name)
            ]
            yield from rieth_runs or (
                convert_table(run, table_name + suffix) for suffix, run in split_runs(table, settings)
            )


def _merge_sources(parts: Sequence[Recording], data: Data, settings: DataConfig) -> Recording:
    """Return the `parts` that were read from `data` as one recording, named after its directory."""
    name = Path(data).expanduser().resolve().name if isinstance(data, str | Path) else parts[0].name
    with prefix_errors(name):
        return finalize_recording(merge_recordings(name_tags_after_files(parts), name, settings), settings)


def _apply_file_classes(
    recordings: Sequence[Recording], events: pd.DataFrame | None, settings: DataConfig
) -> list[Recording]:
    """Give the class in `data.classes` to all rows of each recording without a label column or an event."""
    is_label_misspelled = settings.label != ["label"] and not any(run.labelled for run in recordings)
    if is_label_misspelled and settings.tags is None:  # Training reports that.
        return list(recordings)
    event_rows = [] if events is None else find_event_rows(recordings, events)
    indices_with_events = {index for rows in event_rows for index in rows}
    labeled = []
    for index, recording in enumerate(recordings):
        file_class = find_file_class(recording.name, settings)
        if file_class and not recording.labelled and index not in indices_with_events:
            labels = to_labels(pd.Series([file_class]), recording.name, settings).repeat(len(recording))
            note = "rows without a label column, labeled by data.classes"
            recording = replace(recording, labels=labels, labelled=True).with_notes({note: len(recording)})
        labeled.append(recording)
    return labeled


def _drop_periods(recording: Recording, periods: pd.DataFrame) -> Recording:
    is_excluded = np.zeros(len(recording), dtype=bool)
    for start, end in periods.itertuples(index=False):
        is_excluded[find_period_rows(recording, start, end, "data.exclude")] = True
    note = WarningNote("rows dropped in the periods of data.exclude")
    return recording[~is_excluded].with_notes({note: int(is_excluded.sum())})


def read(
    data: Data,
    settings: DataConfig | None = None,
    known: Format | None = None,
    *,
    tail_label: str = UNANNOTATED,
) -> list[Recording]:
    """Read files or DataFrames as recordings.

    Args:
        data: A file, a directory, a DataFrame, a recording, or a list of those. None of them is modified.
        settings: The data settings.
        known: The format of earlier data, such as a model's. It decides only what the settings and
            the data itself leave ambiguous.
        tail_label: The label of the rows of an alarm in `settings.events` after the end of its fault. By
            default they are dropped.

    Returns:
        A recording for each file, frame or run that has rows.

    Raises:
        WcnnError: If the data cannot be read, or is ambiguous. The message names the remedy.
    """
    settings = settings or DataConfig()
    events = None
    if settings.events:
        path = require_existing_path(Path(settings.events))
        with prefix_errors(path.name):
            events = read_events(path, settings)
    sources = data if isinstance(data, list | tuple) else [data]
    recordings: list[Recording] = []
    file_recordings: list[Recording] = []
    for i, source in enumerate(sources):
        if isinstance(source, Recording):
            recordings.append(source)
        elif isinstance(source, pd.DataFrame):
            recordings += _read_source(source, f"frame {i}", settings, known)
        elif isinstance(source, str | Path):
            files, unsupported = find_data_files(Path(source).expanduser(), settings)
            first_index = len(recordings)
            for name, file in files.items():
                recordings += _read_source(file, name, settings, known)
            file_recordings += recordings[first_index:]
            note = WarningNote(f"unsupported files in the directory, not read: {format_names(unsupported)}")
            recordings[-1] = recordings[-1].with_notes({note: len(unsupported)} if unsupported else {})
        else:
            raise WcnnError(f"Data cannot be a {type(source).__name__}. Pass a path or a DataFrame.")
    if settings.merge and not all(isinstance(source, Recording) for source in sources):
        recordings = [_merge_sources(recordings, data, settings)]
    elif settings.merge is None and settings.tags is None:
        check_separate_files(file_recordings)
    if settings.exclude:
        starts, ends = map(pd.Series, zip(*settings.exclude))
        with prefix_errors("data.exclude"):
            periods = parse_periods(starts, ends, settings)
        recordings = [_drop_periods(recording, periods) for recording in recordings]
    if not any(map(len, recordings)):
        raise WcnnError("The data has no rows. Pass at least one recording, and check data.exclude.")
    if settings.classes:
        recordings = _apply_file_classes(recordings, events, settings)
    if events is not None:
        recordings = apply_events(recordings, events, tail_label)
    return [recording for recording in unify_class_names(recordings) if len(recording)]


def log_notes(recordings: Sequence[Recording]) -> None:
    """Log the totals of the `recordings`' notes: what reading dropped, forward-filled or changed."""
    totals = Counter[str]()
    for recording in recordings:
        totals += recording.notes
    for note, count in totals.items():
        level = logging.WARNING if isinstance(note, WarningNote) else logging.INFO
        log.log(level, "Reading: %s (%s)", note, f"{count:,}")
