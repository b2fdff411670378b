"""Training statistics of each tag (sensor channel), against which live values are validated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wcnn.data.array_operations import count_consecutive_true, find_true_spans
from wcnn.serialization import stored

SPIKE_FACTOR = 20  # A value this many times its tag's range outside that range may be a spike.
STALL_ROWS = 20  # Over this many identical rows indicate a stalled historian.
STUCK_ROWS = 100  # This many equal values of a noisy tag indicate a stuck sensor.
FLAT_TOLERANCE = 0.6  # of the lower quartile of a tag's changes: two last digits, where the noise has three
_MAX_SAMPLED_VALUES = 2_000_000


@dataclass(frozen=True)
class SensorRanges:
    """Each tag's range and longest flat run in training, and the thresholds of `SensorValidator`.

    Attributes:
        low: The minimum, faults included. `high` is the maximum.
        normal_low: The minimum in normal operation. `normal_high` is the maximum.
        max_flat_rows: The longest run of rows that repeat the previous one. The last entry is for all tags.
        flat_tolerance: A tag that stays within this distance of its last changing value is still flat.
        spike_factor: An isolated value this many ranges outside the range is a spike.
        spike_interval: A spike is rejected only if its tag had none in this many rows before it.
        out_of_range_factor: A value is out of range beyond this many times its tag's largest magnitude, and
            beyond `min_out_of_range`.
        frozen_factor: A tag is frozen when flat for this many times `max_flat_rows`, and `min_frozen_rows`.
        stalled_factor: The same factor for all tags at once.
        tags_per_failed_sensor: One tag in this many may fail, given `min_tags_to_impute` tags or more.
        shutdown_fraction: Many frozen tags are a shutdown if this fraction as many are flat and abnormal.
        max_missing_fraction: A sample with a larger fraction of missing tags is not scored.
    """

    low: np.ndarray = stored("lowest")
    high: np.ndarray = stored("highest")
    normal_low: np.ndarray = stored("lowest-normal")
    normal_high: np.ndarray = stored("highest-normal")
    max_flat_rows: np.ndarray = stored("longest-flat-rows")
    flat_tolerance: np.ndarray = stored("flicker-tolerance")
    spike_factor: float = stored("spike-spans", SPIKE_FACTOR)
    spike_interval: int = stored("spike-interval", 100)
    out_of_range_factor: float = stored("absurd-factor", 1e4)
    min_out_of_range: float = stored("least-absurd-value", 1e9)
    frozen_factor: float = stored("frozen-factor", 5)
    min_frozen_rows: int = stored("least-frozen-rows", 20)
    stalled_factor: float = stored("stalled-factor", 2)
    tags_per_failed_sensor: int = stored("tags-per-dead-tag", 10)
    min_tags_to_impute: int = stored("least-tags-to-spare-one", 5)
    shutdown_fraction: float | None = stored("shutdown-share", 0.5)
    max_missing_fraction: float = stored("most-lacking-share", 0.5)

    @classmethod
    def fit(cls, runs: Sequence[np.ndarray], normal: Sequence[np.ndarray]) -> "SensorRanges":
        """Fit to contiguous `runs` of rows x tags, faults included, and to their `normal` segments."""
        tolerances = _compute_flat_tolerances(normal)
        return cls(
            low=np.min([run.min(axis=0) for run in runs], axis=0),
            high=np.max([run.max(axis=0) for run in runs], axis=0),
            normal_low=np.min([run.min(axis=0) for run in normal], axis=0),
            normal_high=np.max([run.max(axis=0) for run in normal], axis=0),
            max_flat_rows=_compute_max_flat_rows(runs, tolerances),
            flat_tolerance=tolerances,
        )

    def merge(self, other: "SensorRanges", is_working: np.ndarray | bool = True) -> "SensorRanges":
        """Return ranges that also accept `other`'s values, and its flat runs of the tags in `is_working`."""
        # A tag that was flat throughout a short run does not get an infinite threshold.
        is_measured = np.isfinite(other.max_flat_rows)
        is_measured[:-1] &= is_working
        max_flat_rows = np.maximum(self.max_flat_rows, other.max_flat_rows)
        return replace(
            self,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            normal_low=np.minimum(self.normal_low, other.normal_low),
            normal_high=np.maximum(self.normal_high, other.normal_high),
            max_flat_rows=np.where(is_measured, max_flat_rows, self.max_flat_rows),
        )


def _compute_flat_tolerances(normal: Sequence[np.ndarray]) -> np.ndarray:
    """Return `flat_tolerance` of each tag, which is 0 if over a quarter of its changes are 0."""
    stride = 1 + sum(run.size for run in normal) // _MAX_SAMPLED_VALUES
    changes = np.concatenate([np.abs(run[1::stride] - run[:-1:stride]) for run in normal])
    has_changed = changes.any(axis=1)
    if 2 * has_changed.sum() > len(changes):  # Rows seldom repeat, so those that do are a stalled historian.
        changes = changes[has_changed]
    return FLAT_TOLERANCE * np.quantile(changes, 0.25, axis=0) if len(changes) else np.zeros(changes.shape[1])


def _compute_max_flat_rows(runs: Sequence[np.ndarray], tolerances: np.ndarray) -> np.ndarray:
    """Return the length of each tag's longest flat run, followed by that of identical rows."""
    repeat_masks = [np.r_[False, (run[1:] == run[:-1]).all(axis=1)] for run in runs]
    lengths = [stop - start for is_repeat in repeat_masks for start, stop in find_true_spans(is_repeat)]
    short_lengths = [length for length in lengths if length <= STALL_ROWS]
    row_count = sum(map(len, runs))
    if sum(short_lengths) < 0.05 * row_count and sum(lengths) < 0.5 * row_count:
        # Rows seldom repeat here, so a long run of identical rows was a stalled historian.
        runs = [run[count_consecutive_true(is_repeat) <= 1] for run, is_repeat in zip(runs, repeat_masks)]
        lengths = short_lengths
    per_run = [list(map(_count_flat_rows, run.T, tolerances)) for run in runs]
    return np.array([*np.max(per_run, axis=0), max(lengths, default=0)], dtype=float)


def _count_flat_rows(values: np.ndarray, tolerance: float) -> float:
    """Return the length of one tag's longest run of changes within `tolerance`."""
    lengths = np.diff(find_true_spans(np.abs(np.diff(values)) <= tolerance))
    if tolerance:  # This tag is noisy, so a long flat run was a stuck sensor and must not set the threshold.
        return lengths[lengths < STUCK_ROWS].max(initial=0)
    max_length = lengths.max(initial=0)
    # A tag that was flat throughout a run, such as a set point, can be flat for any length of time.
    return np.inf if max_length == len(values) - 1 >= STALL_ROWS else max_length
