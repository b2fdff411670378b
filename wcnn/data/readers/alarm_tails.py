"""Change-point detection of a logged alarm's tail: the rows between the end of its fault and its own end."""

import numpy as np

MAX_TAIL_ROWS = 150  # three default windows
DEFAULT_TAIL_ROWS = 80  # where the data shows no change point; at most half of the alarm
REFERENCE_ROWS = 100  # of normal data after the alarm, at most
_MIN_REFERENCE_ROWS = 10
_MAX_AUTOCORRELATION = 0.9
_VARIANCE_FLOOR = 0.1  # as a fraction of the reference rows' variance


def _compute_prefix_costs(values: np.ndarray, variance_floor: float) -> np.ndarray:
    """Return the Gaussian cost, n/2 * log(variance), of `values[:i]` for i from 0 on. NaN is skipped."""
    counts = np.cumsum(np.r_[0, np.isfinite(values)])
    means = np.nancumsum(np.r_[0, values]) / np.maximum(counts, 1)
    mean_squares = np.nancumsum(np.r_[0, values**2]) / np.maximum(counts, 1)
    return counts / 2 * np.log(mean_squares - means**2 + variance_floor)


def _compute_split_gains(alarm: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return one tag's log-likelihood ratio for a change after 0, 1, ... all rows of `alarm`.

    The rows after the change have the mean and variance of `reference`. The penalty of the Bayesian
    information criterion is subtracted, and negative gains are 0.
    """
    reference = reference[np.isfinite(reference)]
    values = np.r_[alarm, reference]
    if len(reference) < _MIN_REFERENCE_ROWS or not np.nanvar(values):
        return np.zeros(len(alarm) + 1)
    values = (values - reference.mean()) / np.nanstd(values)
    reference = values[len(alarm) :]
    variance = reference.var() + 1e-9  # nonzero even for a constant reference
    costs_before = _compute_prefix_costs(values, _VARIANCE_FLOOR * variance)
    costs_after = _compute_prefix_costs(values[::-1], _VARIANCE_FLOOR * variance)[::-1]
    gains = (costs_before[-1] - costs_before - costs_after)[: len(alarm) + 1]
    # The effective sample size of an AR(1) process.
    autocorrelation = np.clip(np.mean(reference[1:] * reference[:-1]) / variance, 0, _MAX_AUTOCORRELATION)
    independent_fraction = (1 - autocorrelation) / (1 + autocorrelation)
    return np.maximum(independent_fraction * gains - np.log(1 + independent_fraction * len(values)), 0)


def count_tail_rows(alarm: np.ndarray, reference: np.ndarray) -> int:
    """Return how many of an alarm's last rows lie after its fault. Its first row never does.

    `alarm` is rows x tags, for the tags that contributed to it. `reference` has the same tags in the normal
    rows that follow. With fewer than `_MIN_REFERENCE_ROWS` of those, the result is 0.
    """
    if len(reference) < _MIN_REFERENCE_ROWS:
        return 0
    columns = zip(alarm[-2 * MAX_TAIL_ROWS :].T.astype(float), reference.T.astype(float))
    gains = np.sum([_compute_split_gains(*pair) for pair in columns], axis=0)
    gains_by_tail = gains[:0:-1][: MAX_TAIL_ROWS + 1]
    if not gains_by_tail.any():
        return min(DEFAULT_TAIL_ROWS, len(alarm) // 2)
    return int(gains_by_tail.argmax())
