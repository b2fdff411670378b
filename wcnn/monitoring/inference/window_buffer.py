"""The buffer of recent rows from which windows are cut, with imputed values for failed sensors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.preprocessing.sensor_validation import ValidatedRows
from wcnn.monitoring.inference.whitening import Imputer
from wcnn.serialization import stored


class BufferedRows(NamedTuple):
    """New rows with their context.

    Attributes:
        rows: The new rows after the window - 1 before them, so that new row i's window starts at row i.
        features: The whitening's features of those rows, or None if the buffer computes none.
        imputed: New rows x tags: whether the row's window contains an imputed value of the tag.
        corrections: What was added to the window - 1 earlier rows when a sensor recovered, or None.
        is_complete: If true, the new rows are complete and their windows contain no imputed value.
    """

    rows: np.ndarray
    features: np.ndarray | None
    imputed: np.ndarray
    corrections: np.ndarray | None
    is_complete: bool


@dataclass(init=False)
class WindowBuffer:
    """Keeps the last window - 1 rows. It starts filled with the normal mean.

    Attributes:
        with_features: Whether to also return the whitening's features, which are cached for each row.
        failed_rows: For each tag, the number of latest consecutive rows in which its sensor had failed.
        measured_rows: Likewise for the rows in which it had not, up to `window`.
    """

    rows: np.ndarray = stored("recent-rows")
    failed_rows: np.ndarray = stored("dead-rows")
    measured_rows: np.ndarray = stored("real-rows")

    def __init__(self, window: int, imputer: Imputer, with_features: bool) -> None:
        mean = imputer.whitening.mean
        self.window = window
        self.imputer = imputer
        self.rows = np.tile(mean, (window - 1, 1))
        self.failed_rows = np.zeros(len(mean), dtype=np.int64)
        self.measured_rows = np.full(len(mean), window)
        self.with_features = with_features
        self._features: np.ndarray | None = None
        self._is_measured = False  # Whether no row is imputed. It is unknown until a state may be restored.

    def append(self, block: ValidatedRows) -> BufferedRows:
        """Add rows in which a sensor recovers only in the first, and which are all usable or all not.

        Failed sensors are imputed in usable rows, and forward-filled in others.
        """
        values, failed = block.values, block.is_failed
        is_complete = block.is_complete and self._is_measured
        context_rows = len(self.rows)
        rows = np.concatenate([self.rows, values])
        corrections = None
        imputed = failed
        if not is_complete and (np.count_nonzero(failed) or not self._is_measured):
            can_impute = block.is_usable[0]
            corrections = self._compute_recovery_ramps(values[0], failed[0])
            if corrections is not None:
                rows[:context_rows] += corrections
                self._features = None
            for row in context_rows + np.logical_or.reduce(failed, axis=1).nonzero()[0]:
                tags = failed[row - context_rows]
                rows[row, tags] = (
                    self.imputer.impute_last_row(rows[: row + 1], tags) if can_impute else rows[row - 1, tags]
                )
            measured_rows = count_consecutive_true(~failed, self.measured_rows)
            imputed = measured_rows < self.window
            self.measured_rows = np.minimum(measured_rows[-1], self.window)
            self.failed_rows = count_consecutive_true(failed, self.failed_rows)[-1]
            self._is_measured = self.measured_rows.min() >= self.window
        self.rows = rows[-context_rows:]
        features = self._compute_features(rows) if self.with_features else None
        return BufferedRows(rows, features, imputed, corrections, is_complete)

    def _compute_features(self, rows: np.ndarray) -> np.ndarray:
        whitening = self.imputer.whitening
        if self._features is None:
            features = whitening.compute_features(rows)
        else:
            new_features = whitening.compute_features(rows[len(self._features) :])
            features = np.concatenate([self._features, new_features])
        self._features = features[len(rows) - len(self.rows) :]
        return features

    def _compute_recovery_ramps(self, row: np.ndarray, failed: np.ndarray) -> np.ndarray | None:
        """Return a linear ramp for each recovered sensor that joins its imputed values to the new value.

        A step at the end of the failure would be detected as a fault.
        """
        failure_rows = self.failed_rows * ~failed
        if not np.count_nonzero(failure_rows):
            return None
        rows_ago = np.arange(len(self.rows), 0, -1)[:, None]
        return np.maximum(1 - rows_ago / (failure_rows + 1), 0) * (row - self.rows[-1])
