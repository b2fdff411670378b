"""Means and covariances accumulated block by block, so that memory use is independent of the row count."""

from collections.abc import Iterable, Iterator

import numpy as np

from wcnn.data.precision import is_constant

BLOCK_VALUES = 2**19


def iterate_blocks(runs: Iterable[np.ndarray], overlap: int = 0) -> Iterator[np.ndarray]:
    """Yield each run in float64 blocks of rows. Consecutive blocks have `overlap` rows in common."""
    for run in runs:
        block_rows = max(BLOCK_VALUES // run.shape[1], 256)
        for start in range(0, len(run) - overlap, block_rows):
            yield np.asarray(run[start : start + block_rows + overlap], dtype=float)


class Moments:
    """Running mean and covariance. Sums are relative to the first row, so a constant has a variance of 0."""

    def __init__(self, row_blocks: Iterable[np.ndarray] = ()) -> None:
        self.row_count = 0
        self._sum = 0.0
        self._products = 0.0
        for block in row_blocks:
            self.add_rows(block)

    def add_rows(self, rows: np.ndarray) -> None:
        """Add rows x columns to the sums."""
        if not self.row_count:
            self._origin = rows[0].copy()
        centered = rows - self._origin
        self.row_count += len(rows)
        self._sum += centered.sum(axis=0)
        self._products += centered.T @ centered

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sum / self.row_count

    @property
    def covariance(self) -> np.ndarray:
        return (self._products - np.outer(self._sum, self._sum) / self.row_count) / max(self.row_count - 1, 1)

    @property
    def scale(self) -> np.ndarray:
        """The standard deviations. A constant column gets 1e-3 * max(|mean|, 1), to keep changes finite."""
        std = np.sqrt(np.maximum(np.diag(self.covariance), 0))
        is_varying = (std > 1e-10) & ~is_constant(self.mean, self.mean + std)
        return np.where(is_varying, std, 1e-3 * np.maximum(np.abs(self.mean), 1))

    @property
    def correlation(self) -> np.ndarray:
        scale = self.scale
        return self.covariance / np.outer(scale, scale)
