"""Detection of missing, out-of-range and frozen values, shared by training, files and feeds."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from wcnn.data.array_operations import count_consecutive_true, fill_forward
from wcnn.data.precision import is_constant
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.serialization import stored


class ValidatedRows(NamedTuple):
    """Forward-filled rows and their validity masks.

    Attributes:
        values: Rows x tags, with the last valid value in place of each invalid one.
        is_missing: Rows x tags: missing, out of range or frozen.
        is_failed: Rows x tags: missing for too long to forward-fill.
        is_unreliable: Rows x tags that a detector must not score: failed or, for a tag that always changed
            in training, filled for over one row or flat for longer than in training.
        is_usable: The rows that may enter a window.
        is_scorable: The rows that may be scored.
        is_complete: If true, no value is missing or unreliable and every row may be scored.
    """

    values: np.ndarray
    is_missing: np.ndarray
    is_failed: np.ndarray
    is_unreliable: np.ndarray
    is_usable: np.ndarray
    is_scorable: np.ndarray
    is_complete: bool = False

    def slice_rows(self, start: int, stop: int) -> "ValidatedRows":
        """Return the rows from `start` to `stop`."""
        values, missing, failed, unreliable, usable, scorable = (column[start:stop] for column in self[:-1])
        return ValidatedRows(values, missing, failed, unreliable, usable, scorable, self.is_complete)

    def describe_imputation(self, raw_values: np.ndarray, row_mask: np.ndarray, tags: list[str]) -> list[str]:
        """Return a message for each reason why `tags` have failed in the usable rows of `row_mask`."""
        is_imputed = self.is_failed & (row_mask & self.is_usable)[:, None]
        is_absent = np.isnan(raw_values)
        masks = {"missing": is_imputed & is_absent, "frozen or out-of-range": is_imputed & ~is_absent}
        return [
            f"imputing {reason} values of {', '.join(compress(tags, mask.any(axis=0)))}"
            for reason, mask in masks.items()
            if mask.any()
        ]


@dataclass(init=False)
class SensorValidator:
    """Forward-fills missing values, and detects out-of-range values, frozen tags and failed sensors.

    Args:
        initial_values: Each tag's value until its first valid one.
        max_fill_rows: The number of rows for which a value is forward-filled.
        ranges: None during training, where only missing values are detected and no sensor may fail.
    """

    last_values: np.ndarray = stored("last-values")
    missing_row_counts: np.ndarray = stored("rows-lacking")
    flat_row_counts: np.ndarray = stored("rows-flat")
    flat_values: np.ndarray = stored("values-when-last-moving")
    rows_since_spike: np.ndarray = stored("rows-since-spike")

    def __init__(
        self, initial_values: np.ndarray, max_fill_rows: int, ranges: SensorRanges | None = None
    ) -> None:
        tag_count = len(initial_values)
        self.max_fill_rows = max_fill_rows
        self.ranges = ranges
        self.last_values = initial_values.copy()
        self.missing_row_counts = np.full(tag_count, max_fill_rows)
        self.flat_row_counts = np.zeros(tag_count + 1, dtype=np.int64)
        self.flat_values = initial_values.copy()
        self.rows_since_spike = np.full(tag_count, 0 if ranges is None else ranges.spike_interval)
        self._max_failed_count = 0
        self._max_missing_count = tag_count * (1 if ranges is None else ranges.max_missing_fraction)
        if ranges is None:
            return
        if tag_count >= ranges.min_tags_to_impute:
            self._max_failed_count = max(1, tag_count // ranges.tags_per_failed_sensor)
        low, high = ranges.low.astype(float), ranges.high.astype(float)
        self._center = (low + high) / 2
        spike_distance = (ranges.spike_factor + 0.5) * (high - low)  # from the center
        self._spike_distance = np.where(is_constant(low, high), np.inf, spike_distance)
        magnitude = np.maximum(np.abs(low), np.abs(high))
        self._max_distance = np.maximum(ranges.out_of_range_factor * magnitude, ranges.min_out_of_range)
        self._plausible_distance = np.minimum(self._spike_distance, self._max_distance)
        frozen_rows = np.maximum(ranges.frozen_factor * ranges.max_flat_rows[:-1], ranges.min_frozen_rows)
        stalled_rows = ranges.stalled_factor * ranges.max_flat_rows[-1]
        # As in `max_flat_rows`, the last entry of these two arrays applies to entire rows.
        self._frozen_rows = np.append(frozen_rows, stalled_rows) + max_fill_rows + 1
        self._long_flat_rows = self._frozen_rows.copy()
        self._long_flat_rows[:-1] = np.where(
            ranges.flat_tolerance > 0, ranges.max_flat_rows[:-1] + 1, self._frozen_rows[:-1]
        )

    def validate_rows(self, values: np.ndarray) -> ValidatedRows:
        """Validate the next rows x tags, in which NaN is a missing value and infinity an out-of-range one."""
        is_complete = self._are_plausible(values)
        if is_complete:
            is_out_of_range = is_missing = is_failed = np.zeros(values.shape, dtype=bool)
            missing_rows = np.zeros((1, values.shape[1]), dtype=np.int64)
            self.rows_since_spike = self.rows_since_spike + len(values)
        else:
            is_out_of_range = self._find_out_of_range(values)
            is_missing = is_out_of_range | np.isnan(values)
            missing_rows = count_consecutive_true(is_missing, self.missing_row_counts)
            if np.count_nonzero(is_missing):
                values = fill_forward(values, missing_rows, self.last_values)
            is_failed = missing_rows > self.max_fill_rows
        is_unreliable = is_failed
        if self.ranges is not None and (flat_masks := self._find_flat(values, self.ranges)) is not None:
            is_frozen, is_long_flat = flat_masks
            is_failed = is_failed | is_frozen
            is_unreliable = is_failed | is_long_flat
            is_missing = is_missing | is_failed
            is_complete = is_complete and not np.count_nonzero(is_unreliable)
        self.last_values = values[-1].copy()
        self.missing_row_counts = missing_rows[-1]
        if is_complete or not np.count_nonzero(is_missing):
            is_usable = is_scorable = ~is_missing[:, 0]  # all true
        else:
            if self.ranges is not None:
                is_unreliable = is_unreliable | ((missing_rows > 1) & (self.ranges.flat_tolerance > 0))
            is_usable = is_failed.sum(axis=1) <= self._max_failed_count
            is_scorable = is_usable & (is_missing.sum(axis=1) <= self._max_missing_count)
            is_scorable &= ~(is_out_of_range & ~is_failed).any(axis=1)
        return ValidatedRows(
            values, is_missing, is_failed, is_unreliable, is_usable, is_scorable, is_complete
        )

    def _are_plausible(self, values: np.ndarray) -> bool:
        """Return whether `ranges` shows that no value is NaN, out of range or a spike."""
        if self.ranges is None:
            return False
        return np.count_nonzero(np.abs(values - self._center) <= self._plausible_distance) == values.size

    def _find_out_of_range(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of impossible values and isolated spikes. Recurring spikes are valid."""
        if self.ranges is None:
            return np.isinf(values)
        distances = np.abs(values - self._center)
        is_impossible = distances > self._max_distance
        is_spike = (distances > self._spike_distance) & ~is_impossible
        if not np.count_nonzero(is_spike):
            self.rows_since_spike = self.rows_since_spike + len(values)
            return is_impossible
        rows_since_spike = count_consecutive_true(~is_spike, self.rows_since_spike)
        intervals = np.vstack([self.rows_since_spike, rows_since_spike])
        self.rows_since_spike = intervals[-1]
        return is_impossible | (is_spike & (intervals[:-1] >= self.ranges.spike_interval))

    def _find_flat(self, values: np.ndarray, ranges: SensorRanges) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the masks of frozen values and of those flat for longer than in training, or None."""
        changes = np.abs(values - np.concatenate([self.last_values[None], values[:-1]]))
        is_repeated_row = np.add.reduce(changes, axis=1, keepdims=True) == 0
        is_unchanged = np.concatenate([changes <= ranges.flat_tolerance, is_repeated_row], axis=1)
        row_counts = count_consecutive_true(is_unchanged, self.flat_row_counts)
        self.flat_row_counts = row_counts[-1]
        flat_values = fill_forward(values, row_counts[:, :-1], self.flat_values)
        self.flat_values = flat_values[-1]
        is_long = row_counts >= self._long_flat_rows
        if not np.count_nonzero(is_long):
            return None
        is_too_long = row_counts >= self._frozen_rows
        is_flat = np.abs(values - flat_values) <= ranges.flat_tolerance  # A slow drift is not flat.
        # A tag that is flat outside its normal range, as a saturated valve is, shows a process fault.
        is_normal = (values >= ranges.normal_low) & (values <= ranges.normal_high)
        is_frozen = is_too_long[:, :-1] & is_flat & is_normal
        is_stalled = is_too_long[:, -1]
        if (fraction := ranges.shutdown_fraction) is not None:
            # So does a repeated row with many tags outside their normal range, which is a trip.
            is_stalled = is_stalled & ((~is_normal).sum(axis=1) < fraction * is_normal.sum(axis=1))
            # So do more frozen tags than may fail, if others are flat outside their normal range.
            frozen_counts = is_frozen.sum(axis=1)
            abnormal_counts = (is_too_long[:, :-1] & is_flat & ~is_normal).sum(axis=1)
            has_excess = frozen_counts > self._max_failed_count
            is_frozen[has_excess & (abnormal_counts >= fraction * frozen_counts)] = False
        return is_frozen | is_stalled[:, None], is_long[:, :-1] & is_flat & is_normal
