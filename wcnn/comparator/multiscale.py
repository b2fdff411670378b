"""The comparator: SFA on the lowest wavelet band, PCA on the others, and an SVDD over their statistics."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator

from wcnn.comparator.linear import PCAMonitor, Runs, SFAMonitor, validate_runs
from wcnn.comparator.packets import build_band_filters
from wcnn.comparator.svdd import SVDD
from wcnn.data.array_operations import find_three_consecutive, make_sliding_windows
from wcnn.data.running_moments import Moments, iterate_blocks
from wcnn.detectors.multiscale import Bands, MultiScaleDetector
from wcnn.errors import WcnnError

SVDD_ROWS = 4000  # The solver's time grows with the square of its rows, so they are sampled evenly.
CALIBRATION_ROWS = 50_000
MIN_SIMILARITY = 0.01  # Below this kernel similarity, the SVDD distance has almost saturated.


class MultiScaleMonitor(BaseEstimator):
    """The multi-scale detector. `fit` it to normal runs, then `calibrate` it on other normal runs.

    Until `calibrate` is called, the threshold is the sphere's radius. `detector_` is the fitted detector.

    Args:
        window: Rows in the moving window.
        step: Rows between training windows.
        wavelet: A PyWavelets name.
        level: The decomposition's depth, which gives 2 ** level bands.
        edge: How many of each band's newest coefficients are dropped.
        variance: The fraction of the variance that PCA's components must explain.
        fast_quantile: See `SFAMonitor`.
        nu: See `SVDD`.
        gamma: See `SVDD`.
        false_alarm_rate: The fraction of held-out normal rows that `calibrate` leaves above the threshold.
    """

    bands_: list[SFAMonitor | PCAMonitor]
    detector_: MultiScaleDetector

    def __init__(
        self,
        window: int = 60,
        step: int = 1,
        wavelet: str = "db4",
        level: int = 2,
        edge: int = 1,
        variance: float = 0.85,
        fast_quantile: float = 0.9,
        nu: float = 0.05,
        gamma: float = 0.005,
        false_alarm_rate: float = 0.01,
    ) -> None:
        self.window = window
        self.step = step
        self.wavelet = wavelet
        self.level = level
        self.edge = edge
        self.variance = variance
        self.fast_quantile = fast_quantile
        self.nu = nu
        self.gamma = gamma
        self.false_alarm_rate = false_alarm_rate

    @property
    def memory(self) -> int:
        """The number of earlier rows that a row's score needs."""
        return self.detector_.warm_up_rows

    def _sample_statistics(self, bands: Bands, runs: Sequence[np.ndarray], max_rows: int) -> np.ndarray:
        stride = max(self.step, math.ceil(sum(map(len, runs)) / max_rows))
        blocks = iterate_blocks(runs, bands.filter_length)
        statistics = [bands.compute_statistics(bands.compute_features(rows)[:, ::stride]) for rows in blocks]
        return np.vstack(statistics)

    def _trim_runs(self, X: Runs, filter_length: int) -> list[np.ndarray]:
        """Return the runs, trimmed so that their statistics begin after the first full window."""
        runs = [run[self.window - filter_length :] for run in validate_runs(X) if len(run) > self.window]
        if not runs:
            raise WcnnError(f"Too little normal data: no segment has over {self.window} rows. Add history.")
        return runs

    def _fit_bands(self, filters: np.ndarray, runs: Sequence[np.ndarray]) -> Bands:
        tag_moments = Moments(iterate_blocks(runs))
        mean, scale = tag_moments.mean, tag_moments.scale
        moments = [Moments() for _ in filters]
        changes = Moments()
        for block in iterate_blocks(runs, filters.shape[1]):
            coefficients = filters @ make_sliding_windows((block - mean) / scale, filters.shape[1])
            changes.add_rows(np.diff(coefficients[:, 0], axis=0)[:: self.step])
            for band, band_moments in enumerate(moments):
                band_moments.add_rows(coefficients[1 :: self.step, band])
        lowest = SFAMonitor(self.fast_quantile).fit_moments(moments[0], changes)
        self.bands_ = [lowest, *(PCAMonitor(self.variance).fit_moments(band) for band in moments[1:])]
        return Bands(
            mean,
            scale,
            filters,
            band_means=np.stack([band.mean_ for band in self.bands_]),
            projections=np.stack([band.projection_ for band in self.bands_]),
            weights=np.stack([band.weights_ for band in self.bands_]),
            slowness=lowest.slowness_,
        )

    def fit(self, X: Runs, y: None = None) -> Self:
        """Fit to one normal run (rows x tags) or a list of them. No window spans two runs."""
        filters = build_band_filters(self.window, self.wavelet, self.level, self.edge)
        runs = self._trim_runs(X, filters.shape[1])
        bands = self._fit_bands(filters, runs)
        statistics = self._sample_statistics(bands, runs, SVDD_ROWS)
        means, stds = statistics.mean(axis=0), statistics.std(axis=0)
        stds = np.where(stds > 1e-6, stds, 1.0)  # A constant statistic is not scaled.
        self._training_points = (statistics - means) / stds
        svdd = SVDD(self.nu, self.gamma).fit(self._training_points)
        self.detector_ = MultiScaleDetector(bands, means, stds, svdd.sphere_, svdd.radius_)
        return self

    def calibrate(self, X: Runs) -> Self:
        """Set the threshold so that `false_alarm_rate` of these held-out normal rows lie above it.

        Rows at which the kernel vanishes, such as a stop, are ignored as outliers: a threshold that
        covered them would cover every fault too.
        """
        detector = self.detector_
        runs = self._trim_runs(X, detector.warm_up_rows)
        statistics = self._sample_statistics(detector.bands, runs, CALIBRATION_ROWS)
        points = (statistics - detector.statistic_means) / detector.statistic_stds
        points = points[detector.sphere.compute_log_similarity(points) >= math.log(MIN_SIMILARITY)]
        if len(points):
            threshold = np.quantile(detector.sphere.compute_distances(points), 1 - self.false_alarm_rate)
            self.detector_ = replace(detector, threshold=max(float(threshold), 1e-9))  # a divisor, so not 0
        return self

    def tune(self, normal: Runs, faults: Sequence[tuple[np.ndarray, int]]) -> Self:
        """Select the nu and gamma with the lowest alarm latency, as the paper does.

        Args:
            normal: Held-out normal runs, for the threshold.
            faults: Validation runs, each with the row of its fault's onset.
        """
        candidates = []
        for nu, gamma in product((self.nu, 0.01, 0.2), (self.gamma, 0.001, 0.02, 0.1)):
            svdd = SVDD(nu, gamma).fit(self._training_points)
            self.detector_ = replace(self.detector_, sphere=svdd.sphere_, threshold=svdd.radius_)
            self.calibrate(normal)
            latency = sum(self._measure_latency(run, onset) for run, onset in faults)
            candidates.append((latency, self.detector_))
        _, self.detector_ = min(candidates, key=lambda candidate: candidate[0])
        return self

    def _measure_latency(self, run: np.ndarray, onset: int) -> int:
        flags = self.score_samples(run)[onset:] > 1
        first = find_three_consecutive(flags)
        return len(flags) if first is None else first

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return rows x statistics of one run, lowest band first, with NaN for the first `memory` rows."""
        bands = self.detector_.bands
        padding = np.full((min(len(X), self.memory), len(self.detector_.statistic_means)), np.nan)
        features = map(bands.compute_features, iterate_blocks([X], self.memory))
        return np.vstack([padding, *map(bands.compute_statistics, features)])

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        """Return each row's distance over the threshold: above 1 is abnormal. The first `memory` are NaN."""
        detector = self.detector_
        padding = np.full(min(len(X), self.memory), np.nan)
        features = map(detector.bands.compute_features, iterate_blocks([X], self.memory))
        return np.concatenate([padding, *map(detector.compute_relative_distance, features)])
