"""Scoring with the comparator, the multi-scale baseline detector that `wcnn.comparator` explains and fits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from wcnn.data.array_operations import make_sliding_windows
from wcnn.detectors.base import Detector, Explanation, Scores, Tracker
from wcnn.serialization import stored


@dataclass(frozen=True)
class Sphere:
    """A support vector data description (SVDD) with the Gaussian kernel K, whose weights a sum to 1.

    A point's similarity is sum_i a_i K(x_i, x), and its squared distance from the center is
    1 - 2 similarity + a'Ka. `center_squared_norm` is a'Ka.
    """

    gamma: float = stored("kernel-gamma")
    support_vectors: np.ndarray = stored("support-vectors")
    weights: np.ndarray = stored("support-weights")
    center_squared_norm: float = stored("squared-norm-of-centre")

    @cached_property
    def _exponent_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The parts of -gamma |x - x_i|^2 that depend on x_i: a slope in x, and a constant."""
        vectors = self.support_vectors
        return np.ascontiguousarray(2 * self.gamma * vectors.T), self.gamma * np.vecdot(vectors, vectors)

    def compute_log_similarity(self, points: np.ndarray) -> np.ndarray:
        """Return the logarithm of each point's similarity, which is finite at any distance."""
        slopes, constants = self._exponent_terms
        exponents = points @ slopes - constants
        max_exponents = np.maximum.reduce(exponents, axis=1)
        exponents -= max_exponents[:, None]
        np.maximum(exponents, -700, out=exponents)  # This avoids exp's slow path for underflow.
        log_sums = np.log(np.exp(exponents) @ self.weights) + max_exponents
        return log_sums - self.gamma * np.vecdot(points, points)

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return each point's distance from the center. It saturates where the kernel vanishes."""
        similarity = np.exp(self.compute_log_similarity(points))
        return np.sqrt(np.maximum(1 + self.center_squared_norm - 2 * similarity, 0))


@dataclass(frozen=True)
class Bands:
    """The linear models of the wavelet bands: T2, Te2, S2 and Se2 on the lowest, T2 and SPE on the others.

    `wcnn.comparator.SFAMonitor` and `PCAMonitor` define these statistics. SPE is squared prediction error.

    Attributes:
        mean: Each tag's mean. With `scale` it standardizes the rows.
        filters: Bands x taps: the wavelet packet decomposition.
        band_means: Bands x tags.
        projections: Bands x tags x features: slow features for the lowest band, components for the others.
        weights: Bands x features x 2: each squared feature's weight in the band's two statistics.
        slowness: Each slow feature's mean squared change.
    """

    mean: np.ndarray = stored("tag-means")
    scale: np.ndarray = stored("tag-scales")
    filters: np.ndarray = stored("packet-filters")
    band_means: np.ndarray = stored("band-means")
    projections: np.ndarray = stored("band-projections")
    weights: np.ndarray = stored("statistic-weights")
    slowness: np.ndarray = stored("feature-slowness")

    @property
    def filter_length(self) -> int:
        """The number of earlier rows that a row's statistics need."""
        return self.filters.shape[1]

    def compute_features(self, rows: np.ndarray) -> np.ndarray:
        """Return (bands + 1) x rows x features, after the first `filter_length` rows.

        The second entry holds the changes of the slow features.
        """
        windows = make_sliding_windows((rows - self.mean) / self.scale, self.filter_length)
        coefficients = (self.filters @ windows - self.band_means).transpose(1, 0, 2)
        features = coefficients @ self.projections
        changes = features[:1, 1:] - features[:1, :-1]
        return np.concatenate([features[:1, 1:], changes, features[1:, 1:]])

    @cached_property
    def _feature_weights(self) -> np.ndarray:
        """`weights`, with an entry for the changes, each divided by its feature's slowness."""
        return np.insert(self.weights, 1, self.weights[0] / self.slowness[:, None], axis=0)

    def compute_statistics(self, features: np.ndarray) -> np.ndarray:
        """Return rows x statistics, lowest band first."""
        pairs = np.square(features) @ self._feature_weights
        return pairs.transpose(1, 0, 2).reshape(features.shape[1], -1)

    def compute_contributions(self, features: np.ndarray, statistic_stds: np.ndarray) -> np.ndarray:
        """Return rows x tags: reconstruction-based contributions, summed over the standardized statistics.

        (Mx)_i^2 / M_ii is the decrease of the statistic x'Mx if tag i alone is corrected.
        """
        total = np.zeros(features.shape[1:])
        for group, projection in enumerate([self.projections[0], *self.projections]):
            for column, weights in enumerate(self._feature_weights[group].T):
                gradient = (features[group] * weights) @ projection.T
                curvature = np.maximum(np.square(projection) @ weights, 1e-12)
                total += np.square(gradient) / curvature / statistic_stds[2 * group + column]
        return total


@dataclass(frozen=True)
class MultiScaleDetector(Detector):
    """Standardizes the bands' statistics, and combines them with an SVDD.

    Attributes:
        threshold: The distance from the sphere's center beyond which a row is abnormal.
    """

    kind: ClassVar[str] = "multi-scale"
    meets_budget: ClassVar[bool] = False

    bands: Bands = stored("bands")
    statistic_means: np.ndarray = stored("statistic-means")
    statistic_stds: np.ndarray = stored("statistic-spreads")
    sphere: Sphere = stored("svdd")
    threshold: float = stored("distance-limit")

    @property
    def warm_up_rows(self) -> int:
        return self.bands.filter_length

    @property
    def nominal_values(self) -> np.ndarray:
        return self.bands.mean

    def create_tracker(self) -> "MultiScaleTracker":
        return MultiScaleTracker(self)

    def _standardize_statistics(self, features: np.ndarray) -> np.ndarray:
        return (self.bands.compute_statistics(features) - self.statistic_means) / self.statistic_stds

    def compute_relative_distance(self, features: np.ndarray) -> np.ndarray:
        """Return the paper's score of each row of `features`: its SVDD distance over `threshold`."""
        return self.sphere.compute_distances(self._standardize_statistics(features)) / self.threshold

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        """Return an unbounded score that exceeds 1 on the same rows as `compute_relative_distance`."""
        log_similarity = self.sphere.compute_log_similarity(self._standardize_statistics(features))
        similarity_threshold = (1 + self.sphere.center_squared_norm - self.threshold**2) / 2
        return np.sqrt(np.maximum(log_similarity / math.log(similarity_threshold), 0))


@dataclass(init=False)
class MultiScaleTracker(Tracker):
    """Buffers the earlier rows that the filters need."""

    recent: np.ndarray = stored("recent-rows")

    def __init__(self, detector: MultiScaleDetector) -> None:
        self.detector = detector
        self.recent = np.tile(detector.bands.mean, (detector.warm_up_rows, 1))

    def update(self, rows: np.ndarray, missing: np.ndarray) -> Scores:
        detector = self.detector
        joined = np.concatenate([self.recent, rows])
        self.recent = joined[len(rows) :]
        features = detector.bands.compute_features(joined)

        def explain() -> Explanation:
            contributions = detector.bands.compute_contributions(features, detector.statistic_stds)
            return Explanation(contributions, np.broadcast_to(detector.nominal_values, contributions.shape))

        return Scores(detector.compute_scores(features), explain)

    def correct_recent_rows(self, corrections: np.ndarray) -> None:
        corrections = corrections[-len(self.recent) :]
        self.recent = self.recent + np.pad(corrections, [(len(self.recent) - len(corrections), 0), (0, 0)])

    def begin_start_up(self) -> None:
        """Do nothing: the warm-up that follows replaces every buffered row."""
