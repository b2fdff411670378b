"""The open-set test: the Mahalanobis distance of an active fault from a Gaussian profile of its class.

A classifier keeps only what separates its own classes, so it gives an unseen fault a known label. A profile
keeps the mean and the variance of every tag and of its whitened residual.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.constants import DECISION
from wcnn.data.array_operations import compute_ewma
from wcnn.data.recording import find_constant_spans
from wcnn.monitoring.inference.whitening import Whitening
from wcnn.serialization import stored

_EPSILON = 1e-12  # The floor of a sum of squares before a logarithm or a division.


class OpenSetStatistic(IntEnum):
    """The columns of `ProfileDistance.update`. Distances are logarithms of mean squares."""

    SHORT_DISTANCE = 0  # Over the short span: a fault that resembles no class.
    LONG_DISTANCE = 1  # Over the long span: a constant fault whose every window fits a random one.
    BIAS_ADVANTAGE = 2  # The short distance minus that from normal operation with one biased sensor.


_STATISTIC_COUNT = len(OpenSetStatistic)


@lru_cache(maxsize=4)
def _build_averaging_matrix(row_count: int, length: int) -> np.ndarray:
    """Return windows x rows: each window's mean as a matrix product."""
    offsets = np.arange(row_count) - np.arange(row_count - length + 1)[:, None]
    return ((offsets >= 0) & (offsets < length)) / length


def compute_window_features(
    features: np.ndarray, starts: np.ndarray, length: int, variance_floor: float
) -> np.ndarray:
    """Return windows x 4n: the arcsinh of each of 2n whitening features' means, then their log variances.

    Each window has `length` rows from one of `starts`. `variance_floor` keeps a constant tag's log finite.
    """
    averaging = _build_averaging_matrix(len(features), length).take(starts, axis=0)
    features = features.astype(float)  # A small variance beside a large mean needs float64.
    means = averaging @ features
    variances = averaging @ np.square(features) - np.square(means)
    # Single precision is enough from here on, and several times as fast.
    levels = np.arcsinh(means, dtype=np.float32)
    log_variances = np.log(variances + variance_floor, dtype=np.float32)
    return np.concatenate([levels, log_variances], axis=1)


@dataclass(frozen=True)
class ClassProfiles:
    """A Gaussian over `compute_window_features` for each class, with precision I / variance - axes @ axes.T.

    Attributes:
        means: Classes x features. With `stds` it standardizes the features.
        axes: Classes x features x directions.
        variances: Each class's variance in the remaining directions.
        spans: The short and the long span of the EWMAs of an active fault's features.
    """

    means: np.ndarray = stored("description-means")
    stds: np.ndarray = stored("description-spreads")
    axes: np.ndarray = stored("principal-axes")
    variances: np.ndarray = stored("remaining-variance")
    spans: np.ndarray = stored("memory-rows")
    variance_floor: float = stored("variance-floor", DECISION.variance_floor)

    def compute_log_distances(self, offsets: np.ndarray, label: int) -> np.ndarray:
        """Return the log mean squared Mahalanobis distance of each row of `offsets` from a class's mean."""
        scaled = (offsets / self.stds[label]).astype(np.float32)
        projected = scaled @ self.axes[label]
        squares = np.vecdot(scaled, scaled) / self.variances[label] - np.vecdot(projected, projected)
        return np.log(np.maximum(squares, _EPSILON) / scaled.shape[1])

    def marginalize_tags(self, features: np.ndarray, label: int, imputed: np.ndarray) -> np.ndarray:
        """Replace the features that depend on `imputed` (rows x tags) by a class's conditional mean."""
        mean = self.means[label]
        scaled = (features - mean) / self.stds[label]
        for pattern in np.unique(imputed[imputed.any(axis=1)], axis=0):
            all_residuals = np.ones(len(pattern), dtype=bool)  # Each is computed from all of the tags.
            affected = np.concatenate([pattern, all_residuals, pattern, all_residuals])
            rows = (imputed == pattern).all(axis=1)
            axes = self.axes[label][affected].astype(float)
            projected = scaled[np.ix_(rows, ~affected)] @ self.axes[label][~affected]
            inner = np.eye(axes.shape[1]) / self.variances[label] - axes.T @ axes
            scaled[np.ix_(rows, affected)] = np.linalg.solve(inner, projected.T).T @ axes.T
        return np.where(imputed.any(axis=1, keepdims=True), mean + scaled * self.stds[label], features)


@dataclass(init=False)
class ProfileDistance:
    """Computes each `OpenSetStatistic` for the active fault.

    Attributes:
        averages: For each span, the EWMAs of the features and of 1. Both start from zero when a fault
            becomes active, so a new fault is near every profile.
        debiased: The short EWMA of the features' offset from normal, once a sensor bias is removed.
    """

    averages: np.ndarray = stored("running-means")
    debiased: np.ndarray = stored("debiased-offsets")

    def __init__(self, profiles: ClassProfiles, whitening: Whitening) -> None:
        tag_count = len(whitening.mean)
        self.profiles = profiles
        self._rates = 1 / profiles.spans[:, None]
        # Tags x residuals: the effect of a constant unit bias on each tag.
        self._bias_effects = whitening.kernel.reshape(-1, tag_count, tag_count).sum(axis=0)
        self._bias_energies = np.maximum(np.square(self._bias_effects).sum(axis=1), _EPSILON)
        self.reset()

    def reset(self) -> None:
        """Clear the EWMAs."""
        feature_count = self.profiles.means.shape[1]
        self.averages = np.zeros((len(self._rates), feature_count + 1))
        self.debiased = np.zeros(feature_count)

    def update(self, features: np.ndarray, labels: np.ndarray, imputed: np.ndarray | None) -> np.ndarray:
        """Return rows x statistics, given each row's window features, active class and any imputed tags.

        Normal rows get minus infinity.
        """
        statistics = np.empty((len(labels), _STATISTIC_COUNT))
        for start, stop in find_constant_spans(labels):
            rows = slice(start, stop)
            if (label := labels.item(start)) != NORMAL_INDEX:
                mask = None if imputed is None else imputed[rows]
                statistics[rows] = self._update_fault(features[rows], label, mask)
            else:
                statistics[rows] = -np.inf
                self.reset()
        return statistics

    def _update_fault(self, features: np.ndarray, label: int, imputed: np.ndarray | None) -> np.ndarray:
        profiles = self.profiles
        mean = profiles.means[label]
        debiased = self._remove_sensor_bias(features)
        if imputed is not None and np.count_nonzero(imputed):
            features = profiles.marginalize_tags(features, label, imputed)
            debiased = profiles.marginalize_tags(debiased, NORMAL_INDEX, imputed)
        rows = np.empty((len(features), 1, len(mean) + 1))
        rows[:, 0, :-1] = features
        rows[..., -1] = 1
        averages = compute_ewma(rows, self._rates, self.averages)
        self.averages = averages[-1]
        offsets = averages[..., :-1] - averages[..., -1:] * mean  # EWMA(features) - EWMA(1) * mean
        distances = profiles.compute_log_distances(offsets.reshape(-1, len(mean)), label)
        distances = distances.reshape(len(rows), -1)

        debiased = compute_ewma(debiased - profiles.means[NORMAL_INDEX], self._rates[0], self.debiased)
        self.debiased = debiased[-1]
        normal_distances = profiles.compute_log_distances(debiased, NORMAL_INDEX)
        advantages = distances[:, :1] - normal_distances[:, None]  # Index 0 is the short span.
        return np.concatenate([distances, advantages], axis=1)

    def _remove_sensor_bias(self, features: np.ndarray) -> np.ndarray:
        """Subtract from each window the bias on one tag that best explains its mean whitened residuals."""
        tag_count = len(self._bias_energies)
        means = np.sinh(features[:, : 2 * tag_count], dtype=float)
        biases = means[:, tag_count:] @ self._bias_effects.T / self._bias_energies
        tags = (np.square(biases) * self._bias_energies).argmax(axis=1)
        cells = (np.arange(len(tags)), tags)
        bias = biases[cells]
        means[cells] -= bias
        means[:, tag_count:] -= bias[:, None] * self._bias_effects.take(tags, axis=0)
        return np.concatenate([np.arcsinh(means), features[:, 2 * tag_count :]], axis=1)
