"""PCA and slow feature analysis (SFA) as anomaly detectors, with their theoretical control limits."""

from typing import Self

import numpy as np
from scipy import stats
from sklearn.base import BaseEstimator

from wcnn.data.running_moments import Moments, iterate_blocks
from wcnn.errors import WcnnError

# Directions in which normal data does not vary (constant or duplicated tags) get this variance: they add
# nothing to a statistic while the relation holds, and dominate it when it breaks.
MIN_VARIANCE = 1e-8
WHITE_NOISE_SLOWNESS = 2.0  # the mean squared change of independent samples with unit variance
SLOWNESS_TOLERANCE = 1e-9  # relative: a feature that equals the threshold up to rounding error is slow

Runs = np.ndarray | list[np.ndarray]


def validate_runs(X: Runs) -> list[np.ndarray]:
    """Return one run (rows x tags) or several as a list, or raise if a value is not finite."""
    runs = [np.asarray(run) for run in (X if isinstance(X, list) else [X])]
    if not runs or any(run.ndim != 2 or not np.isfinite(run).all() for run in runs):
        raise WcnnError("The comparator needs rows x tags without missing values. Fill or drop the gaps.")
    return runs


def _compute_eigenbasis(moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and eigenvectors of the correlation matrix, largest first."""
    tag_count = len(moments.mean) if moments.row_count else 0
    if moments.row_count < 2 * tag_count + 2:
        raise WcnnError(
            f"Too little normal data: {moments.row_count} training rows for {tag_count} tags, which require "
            f"{2 * tag_count + 2}. Add normal history, or choose fewer tags with data.tags."
        )
    eigenvalues, eigenvectors = np.linalg.eigh(moments.correlation)
    if eigenvalues[-1] <= MIN_VARIANCE:
        raise WcnnError("No tag varies in the normal training data. Export a period in which the plant ran.")
    return np.maximum(eigenvalues[::-1], 0), eigenvectors[:, ::-1]


class PCAMonitor(BaseEstimator):
    """Hotelling's T2 on the leading principal components, and the squared prediction error (SPE) on the rest.

    Args:
        variance: The fraction of the standardized data's variance that the leading components must explain.
        confidence: The fraction of normal rows below each theoretical control limit.
    """

    def __init__(self, variance: float = 0.85, confidence: float = 0.99) -> None:
        self.variance = variance
        self.confidence = confidence

    def fit(self, X: Runs, y: None = None) -> Self:
        """Fit to one normal run (rows x tags) or a list of them."""
        return self.fit_moments(Moments(iterate_blocks(validate_runs(X))))

    def fit_moments(self, moments: Moments) -> Self:
        """Fit to the mean and covariance of normal rows."""
        eigenvalues, eigenvectors = _compute_eigenbasis(moments)
        k = int(np.searchsorted(np.cumsum(eigenvalues), self.variance * eigenvalues.sum())) + 1
        is_kept = np.arange(len(eigenvalues)) < k
        self.mean_ = moments.mean
        self.projection_ = eigenvectors / moments.scale[:, None]
        self.weights_ = np.stack([is_kept / np.maximum(eigenvalues, MIN_VARIANCE), ~is_kept], axis=1)
        # Hotelling's limit for k components from n rows, and Box's weighted chi-squared approximation.
        n = moments.row_count
        t2_limit = k * (n * n - 1) / (n * (n - k)) * stats.f.ppf(self.confidence, k, n - k)
        theta_1 = max(eigenvalues[k:].sum(), MIN_VARIANCE)
        theta_2 = max(np.square(eigenvalues[k:]).sum(), MIN_VARIANCE**2)
        spe_limit = theta_2 / theta_1 * stats.chi2.ppf(self.confidence, theta_1**2 / theta_2)
        self.limits_ = np.array([t2_limit, spe_limit])
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return T2 and SPE of each row."""
        return np.square((X - self.mean_) @ self.projection_) @ self.weights_

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        """Return each row's larger ratio of statistic to limit: above 1 is abnormal."""
        return (self.transform(X) / self.limits_).max(axis=1)


class SFAMonitor(BaseEstimator):
    """Slow feature analysis after Shang et al. (2015).

    The features s = Wx have unit variance, are uncorrelated, and are ordered by slowness, the mean
    square of their step-to-step change. T2 and Te2 sum the squares of the slow and the fast features;
    S2 and Se2 sum their squared changes, each over its slowness. A feature is fast if it is faster than
    the `fast_quantile` of the standardized inputs.

    Args:
        fast_quantile: The quantile that separates slow and fast features.
        confidence: The fraction of normal rows below each theoretical control limit.
    """

    def __init__(self, fast_quantile: float = 0.9, confidence: float = 0.99) -> None:
        self.fast_quantile = fast_quantile
        self.confidence = confidence

    def fit(self, X: Runs, y: None = None) -> Self:
        """Fit to one normal run (rows x tags) or a list of them."""
        runs = validate_runs(X)
        changes = Moments(np.diff(block, axis=0) for block in iterate_blocks(runs, overlap=1))
        return self.fit_moments(Moments(iterate_blocks(runs)), changes)

    def fit_moments(self, moments: Moments, changes: Moments) -> Self:
        """Fit to the moments of normal rows, and of their step-to-step changes."""
        eigenvalues, eigenvectors = _compute_eigenbasis(moments)
        scale = moments.scale
        has_variance = eigenvalues > MIN_VARIANCE
        change_moments = changes.covariance + np.outer(changes.mean, changes.mean)
        change_moments /= np.outer(scale, scale)
        whitening = eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_VARIANCE))
        varying, constant = whitening[:, has_variance], whitening[:, ~has_variance]
        slowness, rotation = np.linalg.eigh(varying.T @ change_moments @ varying)
        self.mean_ = moments.mean
        self.projection_ = np.hstack([varying @ rotation, constant]) / scale[:, None]
        # The directions without variance come last, and are fast features.
        self.slowness_ = np.full(len(eigenvalues), WHITE_NOISE_SLOWNESS)
        self.slowness_[has_variance] = np.maximum(slowness, MIN_VARIANCE)
        input_slowness = np.diag(change_moments)[np.diag(change_moments) > 0]
        max_slowness = np.quantile(input_slowness, self.fast_quantile) * (1 + SLOWNESS_TOLERANCE)
        is_slow = has_variance & (self.slowness_ <= max_slowness)
        self.weights_ = np.stack([is_slow, ~is_slow], axis=1).astype(float)
        # Shang's limits for the levels and the changes of m features from n rows.
        m, n = np.maximum([is_slow.sum(), (has_variance & ~is_slow).sum()], 1), moments.row_count
        factor = m * (n * n - 2 * n) / ((n - 1) * (n - m - 1))
        change_limits = factor * stats.f.ppf(self.confidence, m, n - m - 1)
        self.limits_ = np.r_[stats.chi2.ppf(self.confidence, m), change_limits]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return T2, Te2, S2 and Se2 of each row of one run. The first row has no change."""
        features = (X - self.mean_) @ self.projection_
        changes = np.diff(features, axis=0, prepend=features[:1])
        return np.concatenate([features**2 @ self.weights_, (changes**2 / self.slowness_) @ self.weights_], 1)

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        """Return each row's largest ratio of statistic to limit: above 1 is abnormal."""
        return (self.transform(X) / self.limits_).max(axis=1)
