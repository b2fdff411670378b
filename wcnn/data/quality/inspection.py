"""Per-file and per-tag statistics of input data, for `wcnn inspect`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wcnn.config import NORMAL, DataConfig, ModelConfig
from wcnn.data.array_operations import find_true_spans
from wcnn.data.precision import to_shortest_decimal
from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.data.quality.exclusion_report import ExclusionReport, review_recordings
from wcnn.data.readers.reader import Data, read
from wcnn.data.recording import Recording, list_unique_tags
from wcnn.errors import WcnnError

MIN_FROZEN_ROWS = 20  # consecutive equal values
MAX_LABEL_LEVELS = 30  # A tag with more distinct values is a measurement.


def _get_column(recording: Recording, tag: str) -> np.ndarray:
    """Return a tag's values, as a view if its name matches exactly."""
    if tag in recording.tags:
        return recording.values[:, recording.tags.index(tag)]
    return recording.select([tag])[:, 0]


def is_label_leak(recordings: Sequence[Recording], tag: str) -> bool:
    """Return whether `tag` takes a few integer values that mark the faults, or their starts and ends.

    A running bit, which is 1 in normal operation and 0 in one fault class, is a measurement and no leak.
    """
    columns = []
    for recording in recordings:
        column = _get_column(recording, tag)
        if (column[np.isfinite(column)] % 1).any():
            return False
        columns.append(column)
    values = np.concatenate(columns)
    is_finite = np.isfinite(values)
    fault_masks = [recording.labels != NORMAL for recording in recordings]
    is_fault = np.concatenate(fault_masks)[is_finite]
    levels, codes = np.unique(values[is_finite], return_inverse=True)
    if not 2 <= len(levels) <= MAX_LABEL_LEVELS or is_fault.all() or not is_fault.any():
        return False
    normal_code = np.bincount(codes[~is_fault]).argmax()
    is_marked = codes != normal_code
    if levels.tolist() == [0, 1] and normal_code == 1:
        labels = np.concatenate([recording.labels for recording in recordings])[is_finite]
        if len(set(labels[is_marked & is_fault])) == 1:
            return False
    if is_marked[is_fault].mean() > 0.99 and is_marked[~is_fault].mean() < 0.001:
        return True
    edge_counts = [np.convolve(np.diff(mask, prepend=mask[0]), np.ones(3))[1:-1] for mask in fault_masks]
    is_near_edge = np.concatenate(edge_counts)[is_finite] > 0  # within one row of a fault's start or end
    return bool(is_near_edge[is_marked].mean() > 0.4 and is_marked.mean() < 0.05)


def _count_frozen_rows(column: np.ndarray) -> int:
    lengths = np.diff(find_true_spans(column[1:] == column[:-1])) + 1
    return int(lengths[lengths >= MIN_FROZEN_ROWS].sum())


def _describe_tag(recordings: Sequence[Recording], tag: str) -> dict[str, Any]:
    columns = [_get_column(recording, tag) for recording in recordings]
    values = np.concatenate(columns)
    finite = values[np.isfinite(values)]
    units = (recording.units[tag] for recording in recordings if tag in recording.units)
    return {
        "tag": tag,
        "unit": next(units, None),
        "min": to_shortest_decimal(finite.min()) if len(finite) else None,
        "max": to_shortest_decimal(finite.max()) if len(finite) else None,
        "missing": 1 - len(finite) / len(values),
        "frozen": sum(map(_count_frozen_rows, columns)) / len(values),
    }


def _describe_file(recording: Recording) -> dict[str, Any]:
    # An empty row is as absent as a skipped one. Gaps lie between the other rows' sample indices.
    indices = np.cumsum(recording.steps())
    steps = np.diff(np.r_[0, indices[np.isfinite(recording.values).any(axis=1)], indices[-1] + 1])
    return {
        "name": recording.name,
        "rows": len(recording),
        "start": None if recording.time is None else str(recording.time[0]),
        "end": None if recording.time is None else str(recording.time[-1]),
        "period_seconds": recording.period,
        "gaps": int((steps > 1).sum()),
        "rows_absent": int((steps - 1).sum()),
        "labels": dict(Counter(recording.labels)),
        "notes": {str(note): count for note, count in recording.notes.items() if count > 0},
    }


@dataclass(frozen=True)
class Inspection:
    """Parsed recordings, and the review of their normal rows, which is None if they have none."""

    recordings: list[Recording]
    tags: list[str]
    settings: DataConfig
    review: ExclusionReport | None

    @classmethod
    def read(cls, data: Data, settings: DataConfig) -> "Inspection":
        """Read and review a file, a directory, a DataFrame or a list of those."""
        recordings = read(data, settings)
        tags = list_unique_tags(recordings)
        StopRule(settings.stopped, tags)  # Raises if `data.stopped` names an unknown tag.
        try:
            review = review_recordings(recordings, tags, settings, ModelConfig().window)
        except WcnnError:  # No row is normal.
            review = None
        return cls(recordings, tags, settings, review)

    def to_dict(self) -> dict[str, Any]:
        """Return the result of `inspect`."""
        kinds = self.review.history.kinds if self.review else [None] * len(self.tags)
        return {
            "files": [_describe_file(recording) for recording in self.recordings],
            "tags": [
                _describe_tag(self.recordings, tag) | {"kind": kind} for tag, kind in zip(self.tags, kinds)
            ],
            "set_aside": self.review.list_periods() if self.review else [],
            "findings": self.review.format_diagnostics() if self.review else [],
            "warnings": [
                f"Column {tag} leaks the label. Exclude it with data.ignore."
                for tag in self.tags
                if is_label_leak(self.recordings, tag)
            ],
        }


def inspect(data: Data, settings: DataConfig | None = None) -> dict[str, Any]:
    """Return statistics of data as it is parsed.

    Args:
        data: A file, a directory, a DataFrame or a list of those.
        settings: The data settings.

    Returns:
        JSON values under `files`, `tags` and `warnings`, the normal periods that training would exclude under
        `set_aside`, and diagnostic messages under `findings`. A tag's `frozen` is the fraction of its rows in
        flat runs.
    """
    return Inspection.read(data, settings or DataConfig()).to_dict()
