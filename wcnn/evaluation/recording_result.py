"""One recording's evaluation result, with the row spans that its timeline shows, and the alarm log."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from wcnn.data.array_operations import find_true_spans
from wcnn.data.recording import Recording, to_seconds
from wcnn.evaluation.colors import NOT_SCORED
from wcnn.monitoring.alarm_log.alarm_events import find_alarms
from wcnn.monitoring.alarm_log.csv_table import COLUMNS, Row, format_alarm_row

_TOLERANCE_SECONDS = 1e-5  # Unix time as a float is exact only to about a microsecond.


def _group_spans_by_name(names: np.ndarray) -> dict[str, np.ndarray]:
    """Return each name's row spans. The rarest name is last, so that it is drawn on top and stays visible."""
    codes, unique_names = pd.factorize(names)
    spans_by_name = {name: find_true_spans(codes == code) for code, name in enumerate(unique_names)}
    return dict(sorted(spans_by_name.items(), key=lambda item: -np.diff(item[1]).sum()))


class RecordingResult:
    """A recording, the monitor's output (reading) for each of its rows, and the alarms in those readings."""

    def __init__(self, recording: Recording, readings: pd.DataFrame) -> None:
        self.recording = recording
        self.readings = readings
        self.alarms = find_alarms(readings)
        seconds = np.arange(len(recording)) if recording.time is None else to_seconds(recording.time)
        starts = seconds.searchsorted([alarm.start_seconds - _TOLERANCE_SECONDS for alarm in self.alarms])
        stops = seconds.searchsorted([alarm.last_seconds + _TOLERANCE_SECONDS for alarm in self.alarms])
        self.alarm_spans = np.column_stack([starts, stops])  # alarms x 2: start row and exclusive stop row

    def build_lanes(self) -> dict[str, dict[str, np.ndarray]]:
        """Return spans x 2 of start and stop rows: by timeline lane, then by those rows' class or status."""
        statuses = self.readings["status"].replace({"warming_up": NOT_SCORED, "no_data": NOT_SCORED})
        diagnoses = self.readings["label"].where(statuses != "drifted").fillna(statuses)
        lanes = {"label": _group_spans_by_name(self.recording.labels)} if self.recording.labelled else {}
        lanes["diagnosis"] = _group_spans_by_name(diagnoses.to_numpy())
        lanes["alarm"] = {"alarm": self.alarm_spans}
        return lanes


def build_alarm_rows(results: Sequence[RecordingResult]) -> list[Row]:
    """Return the rows of the alarm log. With several recordings, they have a `file` column."""
    rows = []
    name_counts = Counter[str]()
    for result in results:
        name = result.recording.name
        name_counts[name] += 1
        if name_counts[name] > 1:  # Files in different directories may have the same name.
            name += f" ({name_counts[name]})"
        rows += [format_alarm_row(alarm, name if len(results) > 1 else None) for alarm in result.alarms]
    return rows


def build_alarm_frame(results: Sequence[RecordingResult]) -> pd.DataFrame:
    """Return the alarm log as a DataFrame whose `start` and `end` have the type of the readings' times."""
    starts, ends = [], []
    for result in results:
        for alarm, (start, stop) in zip(result.alarms, result.alarm_spans):
            starts.append(result.readings["time"].iloc[start])
            ends.append(result.readings["time"].iloc[stop - 1] if alarm.ended else None)
    rows = build_alarm_rows(results)
    frame = pd.DataFrame(rows, columns=None if rows else COLUMNS)
    return frame.assign(start=starts, end=ends, confidence=pd.to_numeric(frame["confidence"]))
