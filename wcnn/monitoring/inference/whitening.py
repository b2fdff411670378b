"""A vector autoregression of normal operation, which whitens the tags and imputes failed sensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wcnn.data.array_operations import make_sliding_windows
from wcnn.data.running_moments import Moments, iterate_blocks
from wcnn.serialization import stored

MAX_Z_SCORE = 1e6  # standard deviations; the squares of larger values are meaningless in float32
_IGNORED_TAG_SCALE = 1e60  # The standardized values underflow to 0 in float32.
_MIN_ROWS_PER_INPUT = 20  # The regression has lags * tags inputs. This and `_MAX_INPUTS` cap `lags`.
_MAX_INPUTS = 1500
_REGRESSION_RIDGE = 1e-6


@dataclass(frozen=True)
class Whitening:
    """Maps rows x n raw values to (rows - lags) x 2n features: standardized values z, whitened residuals e.

    e_t = W (z_t - A_1 z_{t-1} - ... - A_lags z_{t-lags}), with A and W fitted in closed form so that e
    is white with unit variance in normal operation. That is one (lags + 1) x n rectangular kernel.
    Small faults change variances and correlations, which are visible in e and not in z.
    It computes in float64, because whitening amplifies rounding errors.
    """

    mean: np.ndarray = stored("tag-means")
    scale: np.ndarray = stored("tag-scales")
    kernel: np.ndarray = stored("error-kernel")
    bias: np.ndarray = stored("error-bias")
    max_z_score: float = stored("largest-scaled-value", MAX_Z_SCORE)
    ridge: float = stored("estimate-ridge", 1.0)

    @cached_property
    def lags(self) -> int:
        return len(self.kernel) // len(self.mean) - 1

    @cached_property
    def display_scale(self) -> np.ndarray:
        """For each tag, the least power of 10 that resolves both integers and 0.1 standard deviations."""
        return 10 ** np.maximum(1 - np.floor(np.log10(self.scale)), 0)

    @classmethod
    def fit(cls, normal: Sequence[np.ndarray], lags: int, ignored: np.ndarray | None = None) -> "Whitening":
        """Fit the autoregression to normal operation.

        Args:
            normal: Contiguous segments of rows x tags.
            lags: The order of the autoregression. It is reduced if there are too few rows.
            ignored: A mask of the tags whose features are 0 for any input.
        """
        moments = Moments(iterate_blocks(normal))
        mean = moments.mean
        scale = moments.scale if ignored is None else np.where(ignored, _IGNORED_TAG_SCALE, moments.scale)
        tag_count = len(mean)
        lags = min(
            lags, moments.row_count // (_MIN_ROWS_PER_INPUT * tag_count), max(1, _MAX_INPUTS // tag_count)
        )
        input_count = lags * tag_count
        stride = max(1, moments.row_count // max(100_000, 50 * input_count))  # It bounds the fitting time.
        joint = Moments()
        for block in iterate_blocks(normal, lags):
            windows = make_sliding_windows((block - mean) / scale, lags + 1, stride)
            joint.add_rows(windows.reshape(len(windows), -1))
        covariance = joint.covariance
        past, present = slice(input_count), slice(input_count, None)
        gram = covariance[past, past] + _REGRESSION_RIDGE * np.eye(input_count)
        weights = np.linalg.solve(gram, covariance[past, present])
        kernel = _whiten_kernel(np.vstack([-weights, np.eye(tag_count)]), covariance, joint.row_count)
        return cls(mean, scale, kernel, -joint.mean @ kernel)

    def standardize_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return z, clipped to `max_z_score`."""
        return np.minimum(np.maximum((rows - self.mean) / self.scale, -self.max_z_score), self.max_z_score)

    def compute_features(self, rows: np.ndarray) -> np.ndarray:
        """Return z and e concatenated in float32, for each row after the first `lags`."""
        standardized = self.standardize_rows(rows)
        lagged = make_sliding_windows(standardized, self.lags + 1).reshape(-1, len(self.kernel))
        residuals = np.ascontiguousarray(lagged) @ self.kernel
        residuals += self.bias
        return np.concatenate([standardized[self.lags :], residuals], axis=1, dtype=np.float32)


def _whiten_kernel(kernel: np.ndarray, covariance: np.ndarray, row_count: int) -> np.ndarray:
    """Return kernel / std @ (correlation + ridge * I)^(-1/2): ZCA whitening keeps outputs near their tags."""
    residual_covariance = kernel.T @ covariance @ kernel
    std = np.sqrt(np.maximum(np.diag(residual_covariance), 0))
    std = np.where(std > 1e-9, np.maximum(std, 1e-3), 1.0)  # The gain is at most 1000, and 1 for a constant.
    correlation = residual_covariance / np.outer(std, std)
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    ridge = max(1e-3, 0.25 * len(std) / row_count)  # It grows with the eigenvalues' sampling error.
    return kernel / std @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + ridge)) @ eigenvectors.T


class Imputer:
    """Imputes failed sensors by the values that minimize the whitened residual, clipped to [low, high]."""

    def __init__(self, whitening: Whitening, low: np.ndarray, high: np.ndarray) -> None:
        self.whitening = whitening
        self.low = low
        self.high = high
        self._cached_mask = b""
        self._projection = np.empty(0)

    def impute_last_row(self, rows: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """Return the values of the tags in the mask `failed`, for the last of `rows`."""
        whitening = self.whitening
        if self._cached_mask != failed.tobytes():
            effects = whitening.kernel[-len(failed) :][failed]
            gram = effects @ effects.T + whitening.ridge * np.eye(len(effects))
            self._projection = np.linalg.solve(gram, effects)
            self._cached_mask = failed.tobytes()
        standardized = (rows[-whitening.lags - 1 :] - whitening.mean) / whitening.scale
        standardized[-1, failed] = 0
        residual = standardized.ravel() @ whitening.kernel + whitening.bias
        values = whitening.mean[failed] - whitening.scale[failed] * (self._projection @ residual)
        return np.clip(values, self.low[failed], self.high[failed])
