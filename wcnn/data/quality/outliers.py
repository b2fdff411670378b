"""Robust detection of one tag's outliers, which must not influence its scale or its thresholds.

Distances are measured from the tag's core, the shortest interval that contains `CORE_FRACTION` of its values.
Unlike the mean and the standard deviation, the core is insensitive to the outliers themselves.
"""

from typing import NamedTuple

import numpy as np

from wcnn.data.array_operations import find_true_spans
from wcnn.data.preprocessing.sensor_ranges import STUCK_ROWS
from wcnn.data.quality.episodes import MAX_SAMPLE_SIZE, estimate_resolution

CORE_FRACTION = 0.6  # The core of a Gaussian is 1.7 standard deviations wide.
EXCURSION_DISTANCE = 1.5  # An excursion begins this many core widths outside the core (3.4 std),
OUTLIER_DISTANCE = 5.0  # and is an outlier candidate if it reaches this many (9 std).
MODE_FRACTION = 0.1  # A level that fills this fraction of the rows is an operating mode, unless it is a stop.
PARTITION_COUNT = 8  # An event in half of these equal partitions of the history is recurrent.
MIN_RANGE_ROWS = 50  # on each side of a change of the transmitter's range


class Excursions(NamedTuple):
    """Masks of one tag's distant values.

    Attributes:
        is_outlier: The values to exclude.
        is_stop_candidate: A stop, if enough other tags are candidates too.
        is_off: Distant and near zero.
        is_on_off_tag: Whether the tag repeatedly goes to zero and back, as a pump's flow does.
    """

    is_outlier: np.ndarray
    is_stop_candidate: np.ndarray
    is_off: np.ndarray
    is_on_off_tag: bool = False


def compute_recurrence(mask: np.ndarray) -> float:
    """Return the fraction of `PARTITION_COUNT` equal partitions of `mask` that have a true value."""
    return sum(partition.any() for partition in np.array_split(mask, PARTITION_COUNT)) / PARTITION_COUNT


def compute_core_distances(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each value's distance from the core in core widths, and the core's center."""
    ordered = np.sort(values[:: 1 + len(values) // MAX_SAMPLE_SIZE])
    count = int(CORE_FRACTION * len(ordered))
    start = int((ordered[count:] - ordered[: len(ordered) - count]).argmin())
    low, high = ordered[start], ordered[start + count]
    width = max(high - low, estimate_resolution(values), 1e-100)  # never 0
    return np.maximum(low - values, values - high) / width, (low + high) / 2


def find_excursions(values: np.ndarray) -> Excursions:
    """Classify the segments beyond `EXCURSION_DISTANCE` that reach `OUTLIER_DISTANCE`."""
    distances, center = compute_core_distances(values)
    is_outside = distances > EXCURSION_DISTANCE
    is_far = distances > OUTLIER_DISTANCE
    segment_ids = np.cumsum(~is_outside)
    mask = is_outside & np.isin(segment_ids, segment_ids[is_far])
    if not mask.any():
        return Excursions(mask, mask, mask)
    is_off = mask & (np.abs(values) < 0.2 * abs(center))
    is_recurrent = compute_recurrence(mask) >= 0.5
    has_heavy_tail = np.count_nonzero(is_outside & ~is_far) > np.count_nonzero(is_far)
    is_mode = mask.mean() > MODE_FRACTION
    is_stop_candidate = mask & (np.abs(values) < 0.6 * abs(center)) if is_mode else mask
    # One or two very distant episodes from which the tag returned are not an operating mode.
    is_episode = (
        len(find_true_spans(mask)) <= 2 and not mask[-1] and np.median(distances[mask]) > 4 * OUTLIER_DISTANCE
    )
    if is_episode or not (is_mode or (is_recurrent and has_heavy_tail)):
        return Excursions(mask, is_stop_candidate, is_off)
    if is_recurrent and is_off.mean() > MODE_FRACTION and not has_heavy_tail:
        return Excursions(np.zeros_like(mask), is_stop_candidate, is_off, is_on_off_tag=True)
    # Recurrent spikes and lasting levels are normal here. Only extreme values and zeros are outliers.
    low, high = np.quantile(values, [0.02, 0.98])
    is_outlier = np.maximum(low - values, values - high) > OUTLIER_DISTANCE * (high - low)
    if not has_heavy_tail and is_off.sum() > 0.8 * mask.sum():
        is_outlier |= is_off
    return Excursions(is_outlier, is_stop_candidate, is_off)


def find_stuck_rows(values: np.ndarray) -> np.ndarray:
    """Return the mask of a noisy tag's long constant runs, unless they are one recurrent idle value."""
    is_stuck = np.zeros(len(values), dtype=bool)
    is_repeat = np.diff(values) == 0
    runs = find_true_spans(is_repeat)
    for start, stop in runs[np.diff(runs)[:, 0] >= STUCK_ROWS]:
        is_stuck[start : stop + 1] = True
    is_noisy = np.count_nonzero(~is_repeat) > 0.8 * np.count_nonzero(~is_stuck)
    is_recurrent = len(find_true_spans(is_stuck)) >= PARTITION_COUNT / 2 and is_stuck.mean() > MODE_FRACTION
    has_idle_value = is_recurrent and np.ptp(values[is_stuck]) == 0
    return is_stuck & (is_noisy and not has_idle_value and not is_stuck.all())


def find_range_change(values: np.ndarray) -> int:
    """Return the index at which level and width changed by one factor, as after re-ranging, or else 0."""
    if len(values) < 4 * MIN_RANGE_ROWS:
        return 0
    log_magnitudes = np.log(np.abs(values) + 1e-30)
    cusum = np.abs(np.cumsum(log_magnitudes - log_magnitudes.mean()))
    index = MIN_RANGE_ROWS + int(cusum[MIN_RANGE_ROWS - 1 : -MIN_RANGE_ROWS].argmax())
    old_low, old_level, old_high = np.quantile(values[:index], [0.1, 0.5, 0.9])
    new_low, new_level, new_high = np.quantile(values[index:], [0.1, 0.5, 0.9])
    old_width, new_width = old_high - old_low, new_high - new_low
    if min(old_width, new_width) == 0:
        return 0
    log_width_ratio = np.log(new_width / old_width)
    if abs(old_level) < old_width / 2 and abs(new_level) < new_width / 2:
        return index if abs(log_width_ratio) > np.log(30) else 0  # Around zero, only the width changes.
    if old_level * new_level <= 0:
        return 0
    log_ratio = np.log(new_level / old_level)
    is_separated = abs(new_level - old_level) > 2 * max(old_width, new_width) and abs(log_ratio) > np.log(3)
    return index if is_separated and abs(log_ratio - log_width_ratio) < np.log(2) else 0
