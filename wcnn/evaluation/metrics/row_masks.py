"""The boolean row masks from which the metrics are counted, and the splitting of a recording at long gaps."""

import numpy as np
import pandas as pd

from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.preprocessing.segments import count_rows_since_class_change
from wcnn.data.recording import Recording, find_constant_spans, to_seconds
from wcnn.monitoring.alarm_log.alarm_events import ABNORMAL_STATUSES, LONG_GAP_SECONDS

_SCORED_STATUSES = ("normal", "drifted", *ABNORMAL_STATUSES)
_MAX_FILLED_PERIODS = 6.5  # By default, the monitor forward-fills up to five missing samples.
DEFAULT_PERIOD_SECONDS = 60  # for data that has neither times nor a period


def compute_row_minutes(recording: Recording) -> np.ndarray:
    """Return each row's time in minutes. Without times or a period, rows are one minute apart."""
    if recording.time is not None:
        return to_seconds(recording.time) / 60
    return np.arange(len(recording)) * (recording.period or DEFAULT_PERIOD_SECONDS) / 60


def find_single_class_windows(classes: np.ndarray, window: int) -> np.ndarray:
    """Return a mask of the rows that end a window whose `window` rows all have the same class."""
    return count_rows_since_class_change(classes) >= window - 1


def find_rising_edges(is_alarm: np.ndarray) -> np.ndarray:
    """Return a mask of the rows at which `is_alarm` becomes true."""
    return np.diff(is_alarm, prepend=False) & is_alarm


def _find_long_gap_ends(recording: Recording, has_data: np.ndarray) -> np.ndarray:
    """Return a mask of the first row with data after each long gap, in which the plant's state is unknown."""
    is_gap_end = np.zeros(len(recording), dtype=bool)
    if recording.time is not None:
        rows = np.flatnonzero(has_data)
        max_step = max(LONG_GAP_SECONDS, _MAX_FILLED_PERIODS * (recording.period or 0))
        is_gap_end[rows[1:]] = np.diff(to_seconds(recording.time)[rows]) > max_step
    return is_gap_end


def split_at_long_gaps(recording: Recording) -> list[slice]:
    """Return the row ranges between long gaps. No window, episode or delay spans such a gap."""
    is_gap_end = _find_long_gap_ends(recording, np.ones(len(recording), dtype=bool))
    return [slice(start, stop) for start, stop in find_constant_spans(np.cumsum(is_gap_end))]


def compute_row_masks(recording: Recording, readings: pd.DataFrame, window: int) -> dict[str, np.ndarray]:
    """Return named row masks of a labeled recording, given its readings and the window length in samples."""
    status = readings["status"].to_numpy()
    is_alarm = readings["alarm"].to_numpy()
    is_scored = readings["status"].isin(_SCORED_STATUSES).to_numpy()
    is_flagged = readings["status"].isin(ABNORMAL_STATUSES).to_numpy()
    is_correct = readings["label"].to_numpy() == recording.labels

    # A window without data is scored as a miss. During a warm-up or a stop there is no window.
    has_window = (status != "warming_up") & (status != "stopped")
    is_single_class = has_window.copy()
    for rows in split_at_long_gaps(recording):
        is_single_class[rows] &= find_single_class_windows(recording.labels[rows], window)

    # An alarm that stayed active through a long gap is stale until an abnormal reading confirms it.
    is_gap_end = _find_long_gap_ends(recording, status != "no_data")
    starts_before_gap = count_consecutive_true(is_alarm & ~is_flagged) > count_consecutive_true(~is_gap_end)
    is_stale = starts_before_gap & np.logical_or.accumulate(is_gap_end)
    is_active = is_alarm & ~is_stale
    return {
        "scored": is_scored,
        "correct": is_correct,
        "has_window": has_window,
        "single_class_window": is_single_class,
        "correct_single_class_window": is_correct & is_single_class,
        "flagged": is_flagged,
        "alarm": is_active,
        "raised": find_rising_edges(is_active) | (is_active & is_gap_end),
        "scored_alarm": is_alarm & is_scored,
        "unknown_alarm": is_alarm & (status == "unknown"),
    }
