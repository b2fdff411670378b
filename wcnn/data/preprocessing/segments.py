"""Contiguous training segments of a recording: short gaps are forward-filled, and long ones split it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from wcnn.config import NORMAL_INDEX
from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.preprocessing.sensor_validation import SensorValidator
from wcnn.data.preprocessing.shutdown_rule import StopRule
from wcnn.data.preprocessing.time_grid import GAP, GridRows, GridRule, TimeGrid
from wcnn.data.recording import Recording, to_seconds
from wcnn.data.row_operations import find_slices

_BLOCK_VALUES = 2**18  # validated at once, which bounds the temporary arrays


@dataclass
class Segment:
    """Evenly spaced rows with no missing value, and each row's class index.

    `sample_indices` has each row's latest sample in the recording, whose timestamps are `recording_time`.
    """

    values: np.ndarray
    classes: np.ndarray
    recording_name: str = ""
    recording_time: pd.Index | None = None
    sample_indices: np.ndarray | None = None

    def get_times(self) -> pd.Index:
        """Return each row's timestamp, or its index in the recording if that has no timestamps."""
        indices = np.arange(len(self)) if self.sample_indices is None else self.sample_indices
        return pd.Index(indices) if self.recording_time is None else self.recording_time[indices]

    def __len__(self) -> int:
        return len(self.values)


def count_rows_since_class_change(class_indices: np.ndarray) -> np.ndarray:
    """Return for each row the number of rows since the class last changed."""
    return count_consecutive_true(np.r_[False, class_indices[1:] == class_indices[:-1]])


def find_observable_rows(class_indices: np.ndarray, window_size: int) -> np.ndarray:
    """Return the mask of the rows at which the class has lasted long enough to be observable.

    Such a row ends `window_size` rows of one class, or is in the second half of a shorter fault.
    """
    rows_before = count_rows_since_class_change(class_indices)
    rows_after = count_rows_since_class_change(class_indices[::-1])[::-1]
    lengths = rows_before + 1 + rows_after
    is_short_fault = (class_indices != NORMAL_INDEX) & (lengths < window_size)
    return (rows_before >= window_size - 1) | (is_short_fault & (rows_before >= lengths // 2))


def align_to_grid(
    recording: Recording, tags: Sequence[str], window_size: int, max_fill_rows: int
) -> GridRows:
    """Return the `tags` of `recording` on the monitor's time grid. Off-period samples become gaps."""
    seconds = None if recording.time is None else to_seconds(recording.time)
    grid = TimeGrid(recording.period, window_size, max_fill_rows, GridRule())
    rows = grid.align_samples(recording.select(tags), seconds)
    if off_period := list(rows.off_period_rows):
        rows.values[off_period], rows.sample_indices[off_period] = np.nan, GAP
    return rows


def fill_missing(values: np.ndarray, max_fill_rows: int) -> np.ndarray:
    """Forward-fill rows x tags for up to `max_fill_rows` rows, as the monitor does. The rest are NaN."""
    if np.isfinite(values).all():
        return values
    validator = SensorValidator(np.full(values.shape[1], np.nan, dtype=values.dtype), max_fill_rows)
    filled = np.empty_like(values)
    block_size = max(1, _BLOCK_VALUES // values.shape[1])
    for start in range(0, len(values), block_size):
        validated = validator.validate_rows(values[start : start + block_size])
        filled[start : start + block_size] = np.where(validated.is_failed, np.nan, validated.values)
    return filled


def split_into_segments(
    recording: Recording,
    tags: Sequence[str],
    class_names: Sequence[str],
    window_size: int,
    max_fill_rows: int,
    stop_conditions: Sequence[str] = (),
) -> tuple[list[Segment], Counter[str]]:
    """Return the segments of a sorted recording, and counts of the values filled and the rows excluded.

    A label's index is its position in `class_names`, or -1. A missing value is forward-filled for up to
    `max_fill_rows` rows. Rows that match one of the `stop_conditions` (`data.stopped`) are excluded.
    """
    rows = align_to_grid(recording, tags, window_size, max_fill_rows)
    values = fill_missing(rows.values, max_fill_rows)
    is_gap = rows.sample_indices == GAP
    is_stopped = StopRule(stop_conditions, tags).find_stopped_rows(rows.values)
    is_usable = ~np.isnan(values).any(axis=1) & ~is_stopped
    long_gaps = [gap for gap in find_slices(is_gap) if gap.stop - gap.start > max_fill_rows]
    for gap in long_gaps:
        is_usable[gap] = False
    last_samples = np.maximum.accumulate(rows.sample_indices)
    targets = pd.Index(class_names).get_indexer(recording.labels).astype(np.int64)[last_samples]
    notes = {
        "missing values forward-filled": (~np.isfinite(rows.values))[is_usable].sum(),
        "rows excluded for values missing too long": (~is_gap & ~is_usable & ~is_stopped).sum(),
        "rows excluded in which the plant is stopped": (~is_gap & is_stopped).sum(),
        "rows excluded that do not fit the sample period": len(recording) - (~is_gap).sum(),
        "long gaps that split a recording": len(long_gaps),
    }
    segments = [
        Segment(values[span], targets[span], recording.name, recording.time, last_samples[span])
        for span in find_slices(is_usable)
    ]
    return segments, Counter({note: int(count) for note, count in notes.items()})
