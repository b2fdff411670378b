"""Each tag's in-control level: Holt's linear trend, updated only while the plant is in control."""

from dataclasses import dataclass

import numpy as np

from wcnn.detectors.adaptive.parameters import Chart, Parameters, Residual
from wcnn.serialization import stored


@dataclass(init=False)
class HoltLevel:
    """Each watched tag's level and trend, in training standard deviations from its training mean.

    Attributes:
        trend: The change of `level` in a block.
        in_control_blocks: Consecutive blocks in control.
        new_load_blocks: Out-of-control blocks that matched a new load, minus those that did not.
    """

    level: np.ndarray = stored("levels")
    trend: np.ndarray = stored("trends")
    in_control_blocks: int = stored("in-control-blocks")
    new_load_blocks: int = stored("new-load-blocks")

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.level = np.zeros(len(parameters.watched))
        self.trend = np.zeros(len(parameters.watched))
        self.in_control_blocks = parameters.constants.in_control_blocks
        self.new_load_blocks = 0

    def update(self, mean: np.ndarray, is_scored: np.ndarray, peak_score: float) -> None:
        """Advance by one block, given each tag's mean over it and its highest score.

        `is_scored` marks the tags that were scored in it, from which the others' changes are predicted.
        """
        constants = self.parameters.constants
        max_score = constants.max_drift_score if self.parameters.is_stationary else 1
        self.in_control_blocks = self.in_control_blocks + 1 if peak_score <= max_score else 0
        is_in_control = self.in_control_blocks > constants.in_control_blocks
        if not is_in_control:
            self._undo_drift(mean, is_scored)
        errors = (mean - self.level) * is_scored

        if is_in_control:  # Tracking: the levels follow drift, such as fouling or a season.
            gain = constants.block_rows / constants.holt_span
            self.new_load_blocks = 0
            self.trend = self.trend + gain**2 / 4 * errors  # Critical damping: a constant drift has no lag.
        else:  # Coasting on the damped trend, so that a fault does not move them, unless a new load lasts.
            is_new_load = self._is_new_load(errors)
            self.new_load_blocks = max(self.new_load_blocks + (1 if is_new_load else -1), 0)
            has_lasted = is_new_load and self.new_load_blocks > constants.new_load_blocks
            gain = constants.block_rows / constants.baseline_span if has_lasted else 0.0
            self.trend = self.trend * constants.trend_damping
        self.trend = self.parameters.impute_changes(self.trend, is_scored)
        self.level = self.level + self.trend + gain * self.parameters.impute_changes(errors, is_scored)

    def _is_new_load(self, errors: np.ndarray) -> bool:
        """Return whether many tags have moved by less than a trip, as the relation regression predicts."""
        constants = self.parameters.constants
        sizes = np.abs(errors)
        max_size = sizes.max()
        tolerance = constants.new_load_residual_fraction * max_size
        if not 1 < max_size < constants.trip_distance:
            return False
        if np.count_nonzero(sizes > tolerance) < max(3, constants.plant_wide_fraction * len(sizes)):
            return False
        return bool(np.abs(self.parameters.relation.apply(errors[None, None])).max() < tolerance)

    def _undo_drift(self, mean: np.ndarray, is_scored: np.ndarray) -> None:
        """Move levels toward the training means where the tags have moved there, as after a cleaning."""
        if is_scored.any() and self._is_training_mean_better(mean):
            has_returned = np.ones(len(mean), dtype=bool)
            remaining = np.zeros(len(mean))
        else:
            has_returned = is_scored & (np.abs(mean) < np.abs(mean - self.level)) & (np.abs(self.level) > 1)
            if not np.count_nonzero(has_returned):
                return
            remaining = np.clip(mean, np.minimum(self.level, 0), np.maximum(self.level, 0))
            remaining[np.abs(remaining) < self.parameters.constants.return_tolerance] = 0
        self.level = np.where(has_returned, remaining, self.level)
        self.trend = np.where(has_returned, 0, self.trend)

    def _is_training_mean_better(self, mean: np.ndarray) -> bool:
        """Return whether the relations are satisfied about the training means and not about the levels.

        Levels that a brief fault displaced would otherwise keep the plant out of control, and so never move.
        """
        parameters = self.parameters
        if not parameters.is_stationary or (np.abs(mean) > parameters.thresholds[Chart.LEVEL, 0]).any():
            return False

        def compute_max_residual(level: np.ndarray | float) -> float:
            offsets = np.where(parameters.baseline_adapts, 0, mean - level)
            residuals = parameters.relation.apply(offsets[None, None])
            return float(np.abs(residuals / parameters.typical_residuals[Residual.RELATION]).max())

        tolerance = parameters.constants.relation_tolerance
        return compute_max_residual(0) < tolerance < compute_max_residual(self.level) / 2
