"""The smallest step that a detector detects on each tag, found by injecting steps into normal rows."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from wcnn.data.array_operations import count_consecutive_true
from wcnn.detectors.base import Detector, Scores, Tracker

STEP_SIZES = 2.0 ** np.arange(-3, 12.5, 0.5)  # The candidates, in the tag's standard deviations.
INSENSITIVE_STDS = 30  # A detector is insensitive on a tag if it misses a step of this many stds.
INJECTION_POINT_COUNT = 4
LEAD_ROWS = 300  # Scored before each step.
STEP_ROWS = 50  # A step must be detected within this many rows.
# The tags are stepped in groups. A wider plant has fewer groups, since each costs more to score.
MAX_GROUP_COUNT = 64
MIN_GROUP_COUNT = 16


class _InjectionPoint(NamedTuple):
    """The rows to which steps of one sign are added, and a tracker that has scored the rows before them."""

    tracker: Tracker
    rows: np.ndarray
    sign: int


def _score_rows(detector: Detector, tracker: Tracker, rows: np.ndarray) -> tuple[Scores, Tracker]:
    """Score `rows`, in which NaN is missing, with a copy of `tracker`. Return the scores and the copy."""
    tracker = deepcopy(tracker, {id(detector): detector})
    missing = np.isnan(rows)
    return tracker.update(np.where(missing, detector.nominal_values, rows.astype(float)), missing), tracker


def _find_injection_points(detector: Detector, runs: Sequence[np.ndarray]) -> list[_InjectionPoint]:
    """Return evenly spaced points at which the detector is in control, if any, with alternating signs."""
    candidates = []
    for run in runs:
        lead = max(min(LEAD_ROWS, len(run) - STEP_ROWS), detector.warm_up_rows)
        starts = range(lead, len(run) - STEP_ROWS + 1, STEP_ROWS)
        candidates += [(run[start - lead : start], run[start : start + STEP_ROWS]) for start in starts]
    points: list[_InjectionPoint] = []
    for group in np.array_split(np.arange(len(candidates)), INJECTION_POINT_COUNT):
        for before, rows in (candidates[index] for index in group[:: 1 + len(group) // 8]):  # up to 8 tries
            _, tracker = _score_rows(detector, detector.create_tracker(), before)
            scores, _ = _score_rows(detector, tracker, rows)
            if (scores.score <= 1).all():
                points.append(_InjectionPoint(tracker, rows.astype(float), sign=(-1) ** len(points)))
                break
    return points


def _detect_steps(
    detector: Detector, point: _InjectionPoint, tags: np.ndarray, steps: np.ndarray, on_delay: int
) -> np.ndarray:
    """Add `steps` to `tags` at once, and return whether each tag would raise an alarm."""
    rows = point.rows.copy()
    rows[:, tags] += point.sign * steps
    scores, _ = _score_rows(detector, point.tracker, rows)
    tag_scores = scores.score[:, None]
    if len(tags) > 1:
        contributions = scores.explain().contributions
        max_contributions = np.maximum(contributions.max(axis=1, keepdims=True), 1e-30)
        tag_scores = tag_scores * contributions[:, tags] / max_contributions
    return count_consecutive_true(tag_scores > 1).max(axis=0) >= min(on_delay, STEP_ROWS // 2)


def find_smallest_steps(
    detector: Detector, runs: Sequence[np.ndarray], stds: np.ndarray, on_delay: int
) -> np.ndarray | None:
    """Return each tag's smallest lasting step that alarms within `STEP_ROWS` at every injection point.

    `runs` are contiguous normal rows x tags, with NaN for a failed sensor. The tags' `stds` scale the
    candidate sizes, and `on_delay` consecutive flags raise an alarm. The steps are in plant units, with
    infinity where none is detected. The result is None if the detector is nowhere in control.
    """
    points = _find_injection_points(detector, runs)
    if not points:
        return None
    indices = np.empty(len(stds), dtype=int)
    group_count = min(len(stds), max(MAX_GROUP_COUNT**2 // len(stds), MIN_GROUP_COUNT))
    for group in range(group_count):
        tags = np.arange(group, len(stds), group_count)
        # A binary search of `STEP_SIZES`: index `low` is missed, and index `high` is detected.
        low = np.full(len(tags), -1)
        high = np.full(len(tags), len(STEP_SIZES))
        while (is_searching := high - low > 1).any():
            middle = np.minimum((low + high + 1) // 2, len(STEP_SIZES) - 1)
            steps = STEP_SIZES[middle] * stds[tags]
            is_detected = is_searching.copy()
            for point in points:
                if is_detected.any():
                    is_detected &= _detect_steps(detector, point, tags, steps, on_delay)
            high = np.where(is_detected, middle, high)
            low = np.where(is_searching & ~is_detected, middle, low)
        indices[tags] = high
    return np.where(indices < len(STEP_SIZES), STEP_SIZES.take(indices, mode="clip") * stds, np.inf)


def round_step_up(step: float) -> float | None:
    """Return `step` rounded up to two significant digits for a summary, or None if no step is detected."""
    if not 0 < step < np.inf:
        return None
    unit = 10 ** (np.floor(np.log10(step)) - 1)
    return float(f"{np.ceil(step / unit) * unit:.2g}")
