"""Fitting the threshold of each tag's control charts to their out-of-fold peaks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wcnn.constants import DETECTOR_FIT
from wcnn.detectors.adaptive.out_of_fold import MaskedRows, get_valid_mask, replay_segments
from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual

# The charts whose peaks a short stationary history understates: it lacks the slow oscillations, and its
# regressions fit new rows worse than its folds.
_UNDERSTATED_CHARTS = [Chart.RELATION, Chart.CROSS_NOISE, Chart.TREND, Chart.CROSS_TREND, Chart.LEVEL]
_HUGE_THRESHOLD = 2.0**100  # No statistic reaches it, and a power of two divides without rounding.


def replay_in_control(folds: Sequence[Parameters], segments: Sequence[MaskedRows]) -> np.ndarray:
    """Return charts x rows x tags after each warm-up, as if no threshold were ever exceeded."""
    folds = [replace(fold, thresholds=np.full(fold.thresholds.shape, _HUGE_THRESHOLD)) for fold in folds]
    # The cap keeps the statistics finite in float32.
    return replay_segments(folds, segments, lambda charts: np.minimum(charts.ratios * _HUGE_THRESHOLD, 1e30))


def fit_thresholds(
    folds: Sequence[Parameters], segments: Sequence[MaskedRows], budget_rows: float
) -> np.ndarray:
    """Return charts x 1 x tags: thresholds that new normal data exceeds about once in `budget_rows` rows."""
    parameters, constants = folds[0], DETECTOR_FIT
    valid = get_valid_mask(parameters, segments)
    row_count = len(valid)
    peaks = _compute_peaks(replay_in_control(folds, segments), valid)
    thresholds = _select_second_peak(peaks)
    inflation = _estimate_inflation(peaks)
    # Gaussian peaks grow as sqrt(log(row count)), and those of a nonstationary plant grow faster.
    growth = np.log(max(budget_rows, 10)) / np.log(row_count / constants.segment_count)
    growth = max(growth, constants.min_budget_growth)
    stationary_power, nonstationary_power = constants.budget_powers
    values = np.concatenate([segment.values for segment in segments])
    if parameters.is_stationary:
        thresholds *= inflation * np.c_[list(constants.stationary_margins)] * growth**stationary_power
        thresholds[Chart.LEVEL, parameters.baseline_adapts] = np.inf
        group_size = max(np.diff(parameters.cross.edges))
        thresholds[_UNDERSTATED_CHARTS] *= max(constants.rows_per_tag * group_size / row_count, 1) ** 0.5
    else:
        # The ratio of std to noise is 1 for a stationary tag, and large for a nonstationary one.
        differences = np.concatenate([np.diff(segment.values, axis=0) for segment in segments])
        ratio = np.maximum(values.std(axis=0) / (differences.std(axis=0) / np.sqrt(2) + 1e-9), 1)
        power = np.where(parameters.tag_is_stationary, 1, constants.level_widening_power)
        thresholds[Chart.LEVEL] *= ratio**power
        inflation[Chart.LEVEL] = np.median(inflation)
        # Plant-wide upsets give the jump chart a Pareto tail, which a history shorter than the budget misses.
        inflation[Chart.JUMP] **= 1 + constants.jump_tail_gain * max(np.log(budget_rows / row_count), 0)
        thresholds *= inflation * np.c_[list(constants.nonstationary_margins)] * growth**nonstationary_power
    # A segment that is hardly longer than a slow chart's EWMA span understates its peaks.
    thresholds[Chart.SWING :] *= 1 + constants.short_segment_rows * constants.segment_count / row_count
    # With this cap, a step of several times the tag's full range alarms after any history.
    full_range = np.maximum(np.ptp(values, axis=0), 1) / parameters.typical_residuals[Residual.SMOOTHED, 0]
    max_threshold = full_range * (1 if parameters.is_stationary else constants.max_jump_ranges)
    thresholds[Chart.JUMP] = np.minimum(thresholds[Chart.JUMP], max_threshold)
    return thresholds[:, None]


def _compute_peaks(charts: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return segments x charts x tags. A segment with few valid values of a tag gets its highest peak."""
    masks = np.array_split(valid, DETECTOR_FIT.segment_count)
    segments = np.array_split(charts, len(masks), axis=1)
    peaks = [(segment * mask).max(axis=1) for segment, mask in zip(segments, masks)]
    is_usable = [mask.mean(axis=0, keepdims=True) > DETECTOR_FIT.min_segment_valid_fraction for mask in masks]
    return np.where(is_usable, peaks, np.max(peaks, axis=0)).astype(float)


def _select_second_peak(peaks: np.ndarray) -> np.ndarray:
    """Return the second highest of the segments' peaks, which one episode cannot set, with a floor."""
    return np.maximum(np.sort(peaks, axis=0)[-2], np.c_[list(DETECTOR_FIT.min_peaks)])


def _estimate_inflation(peaks: np.ndarray) -> np.ndarray:
    """Return charts x 1: the trimmed geometric mean of a segment's worst ratio to the others' second peak."""
    ratios = [
        (held_out / _select_second_peak(np.delete(peaks, index, axis=0))).max(axis=1)
        for index, held_out in enumerate(peaks)
    ]
    trimmed = np.sort(np.maximum(ratios, 1e-3), axis=0)[1:-1]
    return np.clip(np.exp(np.log(trimmed).mean(axis=0)), 1, DETECTOR_FIT.max_inflation)[:, None]
