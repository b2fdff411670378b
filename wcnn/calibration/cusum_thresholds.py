"""Fitting CUSUM thresholds to a false-alarm budget, from the CUSUM's excursions in normal operation."""

import math
from dataclasses import replace

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.constants import CALIBRATION, DECISION
from wcnn.monitoring.inference.cusum import CusumRule


def _estimate_threshold(
    sums: np.ndarray, allowed_alarms: float, min_tail_scale: float, drift: float
) -> float:
    """Return the level that `allowed_alarms` excursions of one CUSUM are expected to exceed.

    The k highest peaks are modeled as u + Exponential(scale), giving u + scale * log(k / allowed_alarms).
    The result is at least the level that only `allowed_alarms` of the actual peaks exceed.
    """
    sums = np.r_[0, sums]
    peaks = np.sort(np.r_[np.maximum.reduceat(sums, np.flatnonzero(sums == 0)), 0])[::-1]  # descending
    tail_count = min(max(5, int(2 * allowed_alarms)), int(np.count_nonzero(peaks)))
    tail_start = peaks[tail_count]
    tail_scale = min_tail_scale
    if tail_count:  # The scale is estimated from few peaks, so one standard error is added.
        tail_scale = max(tail_scale, (peaks[:tail_count] - tail_start).mean() * (1 + tail_count**-0.5))
    extrapolated = tail_start + tail_scale * np.log(max(tail_count, 1) / allowed_alarms)
    empirical = peaks[min(int(allowed_alarms), len(peaks) - 1)] + drift
    return max(extrapolated, empirical)


def fit_cusum_thresholds(
    rule: CusumRule,
    log_probabilities: np.ndarray,
    allowed_alarms: float,
    window: int,
    min_tail_scale: float = CALIBRATION.min_tail_scale,
) -> CusumRule:
    """Return `rule` with thresholds at which held-out normal rows x classes expect `allowed_alarms` alarms.

    The faults divide that budget equally. An exponential tail is fitted to the highest peaks of each CUSUM
    and extrapolated. Its scale is at least `min_tail_scale`, since a short in-control period understates it.
    No threshold needs more than `window` rows of the maximum increment.
    """
    class_count = log_probabilities.shape[1]
    sums = rule.compute_sums(log_probabilities, NORMAL_INDEX, np.zeros(class_count))
    budget = allowed_alarms / (class_count - 1)
    _, *fault_sums = sums.T
    thresholds = [_estimate_threshold(column, budget, min_tail_scale, rule.drift) for column in fault_sums]
    low, high = DECISION.min_cusum_threshold, (rule.max_increment - rule.drift) * window
    return replace(rule, thresholds=np.clip([low, *thresholds], low, high))


def add_safety_margin(
    rule: CusumRule, log_probabilities: np.ndarray, targets: np.ndarray, allowed_alarms: float
) -> CusumRule:
    """Return a stricter `rule` if the normal rows are too few to verify their total budget, `allowed_alarms`.

    New runs differ from a few held-out ones, and the difference resembles a small fault. So each fault's
    onset cost is a fraction of its median log odds on held-out rows, and thresholds that normal data raised
    above the minimum are raised further. A clear fault is still labeled on its second sample.
    """
    # From 0, with enough normal data to verify the budget, to 1 with e**2 times less.
    shortfall = min(max(math.log(CALIBRATION.verification_intervals / allowed_alarms) / 2, 0), 1)
    log_odds = np.zeros(len(rule.thresholds))
    for fault in np.unique(targets[targets != NORMAL_INDEX]):
        rows = log_probabilities[targets == fault]
        log_odds[fault] = np.median(rows[:, fault] - rows[:, NORMAL_INDEX])
    onset_costs = shortfall * CALIBRATION.onset_cost_fraction * np.clip(log_odds, 0, rule.max_increment)
    excess = np.minimum(rule.thresholds - DECISION.min_cusum_threshold, DECISION.min_cusum_threshold)
    thresholds = rule.thresholds + CALIBRATION.threshold_inflation * shortfall * excess
    return replace(rule, thresholds=thresholds, onset_costs=onset_costs)
