"""Labeling of recordings from an event list, or from an alarm log with operator annotations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pandas as pd

from wcnn.config import NORMAL
from wcnn.data.array_operations import find_true_spans
from wcnn.data.readers.alarm_tails import REFERENCE_ROWS, count_tail_rows
from wcnn.data.recording import Recording, WarningNote, normalize_name
from wcnn.errors import WcnnError

UNANNOTATED = ""  # the label of an alarm without an operator annotation (the log's verdict column)
_MAX_UNMATCHED_EVENTS = 5  # Only the first unmatched events get an individual note.
_DROPPED_ROWS_NOTE = WarningNote("alarm rows dropped, without a verdict or after the fault")


def find_period_rows(recording: Recording, start: object, end: object, setting: str) -> slice:
    """Return the rows of a time-sorted recording from `start` to `end`, inclusive.

    A missing `end` means the last row. `setting` names the source of the period in error messages.
    """
    if recording.time is None:
        raise WcnnError(
            f"{setting} needs times, and {recording.name} has none. Name its column in data.time."
        )
    try:
        stop = len(recording) if pd.isna(end) else recording.time.searchsorted(end, side="right")
        return slice(recording.time.searchsorted(start), stop)
    except TypeError:
        raise WcnnError(
            f"The times in {setting} and in {recording.name} are of different kinds. "
            "Write both as dates, and set data.timezone if only one has an offset."
        ) from None


def _find_alarm_rows(
    recordings: Sequence[Recording], start: object, end: object, file: str
) -> dict[int, slice]:
    """Return a logged alarm's rows by recording index. A log of data without times has row numbers."""
    rows = {}
    for index, recording in enumerate(recordings):
        if recording.time is None and not isinstance(start, pd.Timestamp):
            recording = replace(recording, time=pd.RangeIndex(len(recording)))
        rows[index] = find_period_rows(recording, start, end, "data.events")
    names = [recording.name for recording in recordings]
    matches = [index for index, name in enumerate(names) if name == file]
    matches = matches or [index for index, name in enumerate(names) if PurePath(name).name == file]
    if not matches and (len(recordings) == 1 or isinstance(start, pd.Timestamp)):
        return rows
    if not file:
        raise WcnnError("The alarm log has no dates, so it fits one recording only. Add a column named file.")
    if not matches:
        return {}
    # Consecutive files are monitored as one, and logged under the first file's name.
    file_time = recordings[matches[0]].time
    if isinstance(file_time, pd.DatetimeIndex) and len(file_time):
        times = enumerate(recording.time for recording in recordings)
        matches += [i for i, time in times if time is not None and (time[:1] >= file_time[-1]).any()]
    return {index: rows[index] for index in matches}


def find_event_rows(recordings: Sequence[Recording], events: pd.DataFrame) -> list[dict[int, slice]]:
    """Return, for each of the `events` from `read_events`, its non-empty rows by recording index."""
    rows_by_event = []
    for event in events.itertuples(index=False):
        if "file" in events:
            rows = _find_alarm_rows(recordings, event.start, event.end, event.file)
        else:
            rows = {
                index: find_period_rows(recording, event.start, event.end, "data.events")
                for index, recording in enumerate(recordings)
            }
        rows_by_event.append({index: span for index, span in rows.items() if span.stop > span.start})
    return rows_by_event


def _check_overlap(recording: Recording, labels: np.ndarray, label: str, start: object) -> None:
    other_faults = {normalize_name(name) for name in pd.unique(labels)} - {NORMAL, normalize_name(label)}
    if other_faults:
        raise WcnnError(
            f"The event {label} at {start} overlaps {other_faults.pop()} in {recording.name}. "
            "A row has one label: shorten one of them."
        )


def _find_tail(recording: Recording, rows: slice, tags_cell: str) -> slice:
    """Return those of an alarm's `rows` that follow its fault. `recording` has all events' labels."""
    columns = [index for index, tag in enumerate(recording.tags) if f", {tag}: " in f", {tags_cell}"]
    is_normal = recording.labels[rows.stop : rows.stop + REFERENCE_ROWS] == NORMAL
    reference_stop = rows.stop + int(np.logical_and.accumulate(is_normal).sum())
    values = recording.values[rows.start : reference_stop, columns or slice(None)]
    tail_count = count_tail_rows(*np.split(values, [rows.stop - rows.start]))
    return slice(rows.stop - tail_count, rows.stop)


def label_event_rows(
    recordings: Sequence[Recording], events: pd.DataFrame, tail_label: str = UNANNOTATED
) -> list[Recording]:
    """Return copies of `recordings` in which the `events` from `read_events` label the rows they cover.

    An alarm without an annotation gets `UNANNOTATED`, and an alarm's rows after the end of its fault get
    `tail_label`. No row is dropped. The first copy's notes name the events that cover no row.
    """
    rows_by_event = find_event_rows(recordings, events)
    # If no event covers any row, the list describes another period, and does not label this one normal.
    has_labels = events.empty or any(rows_by_event)
    labeled = [
        replace(recording, labels=recording.labels.astype(object), labelled=recording.labelled or has_labels)
        for recording in recordings
    ]
    is_log = "file" in events
    for event, rows_by_recording in zip(events.itertuples(), rows_by_event):
        for index, rows in rows_by_recording.items():
            recording = recordings[index]
            labels = labeled[index].labels[rows]
            if not is_log:
                _check_overlap(recording, labels, event.label, event.start)
                labels[:] = event.label
            elif event.label == UNANNOTATED:
                labels[labels == NORMAL] = UNANNOTATED
            elif event.label != NORMAL:
                # Alarms overlap only where their times were rounded, so the later one takes precedence.
                _check_overlap(recording, recording.labels[rows], event.label, event.start)
                labels[:] = event.label
    for event, rows_by_recording in zip(events.itertuples(), rows_by_event):
        # A log row without tags was added by hand, and gives the fault's exact end.
        if is_log and event.tags and event.label not in (NORMAL, UNANNOTATED):
            for index, rows in rows_by_recording.items():
                tail = _find_tail(labeled[index], rows, event.tags)
                labeled[index].labels[tail][recordings[index].labels[tail] == NORMAL] = tail_label
    has_no_rows = np.array([not rows for rows in rows_by_event], dtype=bool)
    unmatched = events[has_no_rows & (events["label"] != UNANNOTATED)]
    notes = {"events that match no row": len(unmatched)}
    for event in unmatched[:_MAX_UNMATCHED_EVENTS].itertuples():
        notes[f"the event {event.label} at {event.start} matches no row"] = 1
    labeled[0] = labeled[0].with_notes(notes)
    return labeled


def apply_events(
    recordings: Sequence[Recording], events: pd.DataFrame, tail_label: str = UNANNOTATED
) -> list[Recording]:
    """Return `label_event_rows` without the `UNANNOTATED` rows, which are neither normal nor a fault.

    A recording without times is cut into segments at those rows, since nothing else would show the gap.
    """
    kept = []
    for recording in label_event_rows(recordings, events, tail_label):
        is_kept = recording.labels != UNANNOTATED
        if is_kept.all():
            kept.append(recording)
            continue
        segments = [recording[is_kept]]
        if recording.time is None and is_kept.any():
            segments = [recording[start:stop] for start, stop in find_true_spans(is_kept)]
        first, *others = segments
        kept.append(first.with_notes({_DROPPED_ROWS_NOTE: int((~is_kept).sum())}))
        kept += [replace(segment, notes=Counter()) for segment in others]
    if not any(map(len, kept)):
        raise WcnnError("Every row is in an alarm without a verdict. Enter normal or a fault's name there.")
    return kept
