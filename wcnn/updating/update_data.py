"""Reading the inputs of an update: the new data with its labels and annotations, and the training history."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from wcnn.config import NORMAL, DataConfig
from wcnn.data.parsing.labels import EMPTY_LABEL_COLUMN, unify_class_names
from wcnn.data.preprocessing.cleaning import drop_overlaps
from wcnn.data.preprocessing.concatenation import join_contiguous
from wcnn.data.readers.event_files import read_events
from wcnn.data.readers.event_labeling import UNANNOTATED, apply_events, find_event_rows, label_event_rows
from wcnn.data.readers.reader import Data, find_data_files, log_notes, prefix_errors, read
from wcnn.data.recording import Recording, to_seconds
from wcnn.filesystem import require_existing_path
from wcnn.monitoring.inference import pipeline
from wcnn.monitoring.inference.batch_prediction import check_compatibility, get_data_config, predict_recording
from wcnn.monitoring.model import Model


class Annotation(NamedTuple):
    """An event or a logged alarm that has a label, and the indices of the rows that it covers."""

    start: str
    label: str
    rows: np.ndarray


@dataclass(frozen=True)
class UpdateData:
    """The new data. Masks, slices and indices count rows through all of its recordings.

    Attributes:
        recordings: In time order, with the model's tags. An unannotated logged alarm is `UNANNOTATED`.
        is_labeled_normal: The rows that a label column declares normal.
        assume_normal: Whether the user states that all rows without another label are normal.
    """

    recordings: list[Recording]
    annotations: list[Annotation]
    is_labeled_normal: np.ndarray
    assume_normal: bool

    @cached_property
    def values(self) -> np.ndarray:
        return np.concatenate([recording.values for recording in self.recordings])

    @cached_property
    def labels(self) -> np.ndarray:
        return np.concatenate([recording.labels for recording in self.recordings])

    @cached_property
    def edges(self) -> np.ndarray:
        """The index of each recording's first row, and then the row count."""
        return np.cumsum([0, *map(len, self.recordings)])

    def split_by_recording(self, array: np.ndarray) -> list[np.ndarray]:
        """Split an array over all rows into one view for each recording."""
        return np.split(array, self.edges[1:-1])

    def format_row(self, row: int) -> str:
        """Return a row's time, or its index within its recording."""
        index = int(self.edges.searchsorted(row, side="right")) - 1
        recording = self.recordings[index]
        row -= int(self.edges[index])
        return f"row {row} of {recording.name}" if recording.time is None else str(recording.time[row])


def replay_data(model: Model, recordings: Sequence[Recording]) -> pd.DataFrame:
    """Return a reading for each row, from a monitor that restarts on each recording and logs no warnings."""
    log_level = pipeline.log.level
    pipeline.log.setLevel(logging.ERROR)
    try:
        return pd.concat([predict_recording(model, recording) for recording in recordings], ignore_index=True)
    finally:
        pipeline.log.setLevel(log_level)


def _read_event_list(model: Model, path: str) -> pd.DataFrame:
    with prefix_errors(Path(path).name):
        return read_events(require_existing_path(Path(path)), model.config.data)


def _read_recordings(model: Model, data: Data, event_lists: Sequence[str]) -> list[Recording]:
    """Read the model's tags from `data`. Event lists in its directory are skipped."""
    if isinstance(data, str | Path):
        directory = Path(data).expanduser().resolve()
        skipped = {Path(path).expanduser().resolve() for path in event_lists}
        if any(directory in path.parents for path in skipped):
            files = find_data_files(directory, DataConfig())[0].values()
            data = [file for file in files if file.resolve() not in skipped]
    settings = get_data_config(model, with_labels=True).model_copy(update={"events": None})
    runs = read(data, settings, model.format)
    for run in runs:
        check_compatibility(model, run)
    # An empty label column declares nothing, so it must not overrule an alarm.
    runs = [replace(run, labelled=False) if EMPTY_LABEL_COLUMN in run.notes else run for run in runs]
    log_notes(runs)
    return [replace(run, tags=model.tags, values=run.select(model.tags), notes=Counter()) for run in runs]


def _join_in_time_order(model: Model, recordings: Sequence[Recording]) -> list[Recording]:
    joined = join_contiguous(drop_overlaps(recordings, model.window), model.config.data)
    if all(isinstance(recording.time, pd.DatetimeIndex) for recording in joined):
        joined.sort(key=lambda recording: to_seconds(recording.time)[0])
    return joined


def read_update_data(model: Model, data: Data, event_lists: Sequence[str], assume_normal: bool) -> UpdateData:
    """Read `data` with the model's settings, and label it from the paths in `event_lists`."""
    recordings = _join_in_time_order(model, _read_recordings(model, data, event_lists))
    is_labeled_normal = np.concatenate([(run.labels == NORMAL) & run.labelled for run in recordings])
    edges = np.cumsum([0, *map(len, recordings)])
    annotations = []
    for path in event_lists:
        events = _read_event_list(model, path)
        annotated = events[events["label"] != UNANNOTATED]
        recordings = label_event_rows(recordings, annotated if assume_normal else events)
        for event, slices in zip(annotated.itertuples(), find_event_rows(recordings, annotated)):
            indices = [edges[index] + np.arange(rows.start, rows.stop) for index, rows in slices.items()]
            row_indices = np.hstack([np.empty(0, dtype=int), *indices])
            annotations.append(Annotation(str(event.start), event.label, row_indices))
    recordings = unify_class_names(recordings, model.classes)
    return UpdateData(recordings, annotations, is_labeled_normal, assume_normal)


def read_history(
    model: Model, history: Data, event_lists: Sequence[str], data: UpdateData
) -> list[Recording]:
    """Read the training history, without the rows that `data` has too: some of those are held out."""
    recordings = _read_recordings(model, history, event_lists)
    for path in event_lists:
        events = _read_event_list(model, path)
        # A log of row indices or elapsed times does not apply to other files.
        if "file" not in events or pd.api.types.is_datetime64_any_dtype(events["start"]):
            labeled = apply_events(recordings, events)
            recordings = [replace(recording, notes=Counter()) for recording in labeled if len(recording)]
    distinct = drop_overlaps([*data.recordings, *recordings], model.window)
    return _join_in_time_order(model, distinct[len(data.recordings) :])
