"""The ensemble's inputs: exponentially weighted moving averages (EWMAs) and variances of each tag."""

from dataclasses import dataclass

import numpy as np

from wcnn.data.array_operations import compute_ewma
from wcnn.serialization import stored

FEATURES_PER_TAG = 14
_VALUE, _RESIDUAL, _WHITENED, _DIFFERENCE = range(4)  # The signals. The last has a variance, but no mean.
_VARIANCE_SPANS = slice(1, 3)  # short and long


@dataclass(frozen=True)
class EwmaRule:
    """The parameters of `EwmaFeatures`.

    Each tag has three signals: its standardized value, its residual given the other tags in the same row, and
    its whitened residual. The second is invariant to a load change, which moves the tags together.

    Attributes:
        residual_matrix: Tags x tags, from standardized values to residuals with unit variance when normal.
        noise: Each tag's median absolute difference between rows, in standardized units.
        spans: The four EWMA spans in rows: very short, short, long and very long.
        skipped_rows: The rows to skip after a gap, since their whitened residuals depend on rows before it.
        variance_floors: Added to the variances of the three signals and the differences, for the logarithm.
        residual_gain: Scales the means of residuals, which are small, before the arcsinh.
    """

    residual_matrix: np.ndarray = stored("residual-matrix")
    noise: np.ndarray = stored("usual-steps")
    spans: np.ndarray = stored("memory-rows")
    skipped_rows: int = stored("unsettled-rows")
    variance_floors: np.ndarray = stored("variance-floors")
    residual_gain: float = stored("error-gain", 3.0)


@dataclass(init=False)
class EwmaFeatures:
    """Computes the features incrementally, from the rows since the last gap."""

    means: np.ndarray = stored("running-means")
    squares: np.ndarray = stored("running-squares")
    last_values: np.ndarray = stored("last-scaled-values")
    row_count: int = stored("rows-since-break")

    def __init__(self, rule: EwmaRule) -> None:
        self.rule = rule
        self._rates = 1 / rule.spans[:, None, None]
        self.reset()

    def reset(self) -> None:
        """Clear the averages, because the next row does not follow the previous one."""
        tag_count = len(self.rule.noise)
        self.means = np.zeros((4, 3, tag_count))  # spans x signals x tags
        self.squares = np.zeros((2, 4, tag_count))  # `_VARIANCE_SPANS` x signals x tags
        self.last_values = np.zeros(tag_count)
        self.row_count = 0

    def update(self, inputs: np.ndarray) -> np.ndarray:
        """Return the features of at most `BLOCK_ROWS` rows of `Whitening.compute_features`.

        The result is rows x (`FEATURES_PER_TAG` * tags) in float32, grouped by feature. Skipped rows are 0.
        """
        tag_count = len(self.rule.noise)
        values = inputs[:, :tag_count].astype(float)
        whitened = inputs[:, tag_count:].astype(float)
        differences = values - np.concatenate([self.last_values[None], values[:-1]])
        counts = self.row_count - self.rule.skipped_rows + np.arange(1, len(values) + 1)
        self.last_values = values[-1].copy()
        self.row_count += len(values)

        features = np.zeros((len(values), FEATURES_PER_TAG * tag_count), dtype=np.float32)
        is_used = counts > 0
        if is_used[-1]:
            signals = np.stack([values, values @ self.rule.residual_matrix, whitened], axis=1)
            means, variances = self._update_moments(signals[is_used], differences[is_used], counts[is_used])
            features[is_used] = self._compute_features(means, variances)
        return features

    def _update_moments(
        self, signals: np.ndarray, differences: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and the variances after each row, each as rows x spans x signals x tags."""
        bias_correction = 1 - (1 - self._rates) ** counts[:, None, None, None]  # The EWMAs start from zero.
        sums = compute_ewma(signals[:, None], self._rates, self.means)
        self.means = sums[-1].copy()
        means = sums / bias_correction

        deviations = np.empty((len(signals), *self.squares.shape))
        noise, variance_means = self.rule.noise, means[:, _VARIANCE_SPANS]
        deviations[:, :, _VALUE] = (signals[:, None, _VALUE] - variance_means[:, :, _VALUE]) / noise
        deviations[:, :, _RESIDUAL] = signals[:, None, _RESIDUAL] - variance_means[:, :, _RESIDUAL]
        deviations[:, :, _WHITENED] = signals[:, None, _WHITENED]
        deviations[:, :, _DIFFERENCE] = (differences / noise)[:, None]
        squares = compute_ewma(np.square(deviations), self._rates[_VARIANCE_SPANS], self.squares)
        self.squares = squares[-1].copy()
        return means, squares / bias_correction[:, _VARIANCE_SPANS]

    def _compute_features(self, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Return the arcsinh of seven means and trends, then seven log variances."""
        rule = self.rule
        very_short, short, long, very_long = means.transpose(1, 2, 0, 3)
        trend = (very_short[_VALUE] - short[_VALUE]) / rule.noise
        drift = rule.residual_gain * (long[_RESIDUAL] - very_long[_RESIDUAL])
        residuals = [very_short[_RESIDUAL], short[_RESIDUAL]]
        whitened = [rule.residual_gain * very_short[_WHITENED], rule.residual_gain * short[_WHITENED]]
        levels = np.concatenate([short[_VALUE], *residuals, *whitened, trend, drift], axis=1)
        log_variances = np.log(variances + rule.variance_floors[:, None])
        short_variances = log_variances[:, 0].reshape(len(means), -1)
        long_variances = log_variances[:, 1, :_DIFFERENCE].reshape(len(means), -1)
        return np.concatenate([np.arcsinh(levels), short_variances, long_variances], axis=1)
