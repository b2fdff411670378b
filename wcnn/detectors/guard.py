"""The guard, a per-tag range check: a fixed threshold on the distance from the training mean.

A detector adapts to drift, and needs consecutive rows. The guard does neither, so it flags a large fault that
grew slowly, began during missing values or was present at the start.
"""

import math
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Self

import numpy as np

from wcnn.constants import GuardConstants
from wcnn.data.quality import tag_types
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.serialization import stored, stored_if_set


@dataclass(frozen=True)
class Guard:
    """The learned part of the guard.

    Attributes:
        mean: Each tag's training mean.
        std: Each tag's training standard deviation, or infinity for a tag that is not watched.
        is_stationary: Whether a flag stays until its tag returns. Otherwise an excursion is accepted as drift
            after `constants.acceptance_rows`, and is flagged again each time that its distance doubles.
        accepted_levels: States x tags: further levels that updates accepted. A tag's distance is measured
            from the nearest of these and `mean`.
    """

    constants: GuardConstants = stored("constants")
    mean: np.ndarray = stored("tag-means")
    std: np.ndarray = stored("tag-standard-deviations")
    is_stationary: bool = stored("plant-is-stationary")
    accepted_levels: np.ndarray | None = stored_if_set("accepted-levels")

    @classmethod
    def fit(cls, history: NormalHistory, is_stationary: bool) -> Self:
        """Return the guard of the measured tags of a normal history."""
        columns = map(history.get_valid_values, range(len(history.kinds)))
        mean, std = np.array([(column.mean(), column.std()) for column in columns]).T.copy()
        is_watched = np.isin(history.kinds, tag_types.MEASURED) & (std > 0)
        return cls(GuardConstants(), mean, np.where(is_watched, std, np.inf), is_stationary)

    def find_jumps(self, rows: np.ndarray, earlier_rows: np.ndarray) -> np.ndarray:
        """Return rows x tags: the watched values that differ from earlier ones by more than noise."""
        return np.abs(rows - earlier_rows) > self.constants.jump_threshold * self.std

    def include_range(self, low: np.ndarray, high: np.ndarray) -> Self:
        """Return a guard that is widened for the tags of which it would flag a value from `low` to `high`."""
        distance = np.maximum(high - self.mean, self.mean - low)
        is_flagged = distance > self.constants.threshold * self.std
        return replace(self, std=np.where(is_flagged, distance / self.release_threshold, self.std))

    @property
    def release_threshold(self) -> float:
        """The distance to which a flagged tag must return."""
        return self.constants.release_fraction * self.constants.threshold

    def add_accepted_levels(self, history: NormalHistory, accepted_rows: np.ndarray) -> Self:
        """Return a guard with a normal level within the release threshold of each level of `history`.

        Only the tags that pass that threshold in `accepted_rows`, the rows x tags of the alarms that the user
        accepted, get new levels. Otherwise successive updates would follow a slow ramp without an alarm.
        """
        is_accepted = (self.compute_distances(accepted_rows) > self.release_threshold).any(axis=0)
        block_rows = self.constants.min_rows
        rows = np.concatenate([run[: len(run) // block_rows * block_rows] for run in history.runs])
        levels = np.median(rows.reshape(-1, block_rows, len(self.mean)), axis=1)
        guard = self
        while (is_far := is_accepted & (guard.compute_distances(levels) > self.release_threshold)).any():
            state = guard.mean.copy()
            for tag in np.flatnonzero(is_far.any(axis=0)):
                state[tag] = median_low(levels[is_far[:, tag], tag])
            states = [state] if guard.accepted_levels is None else [*guard.accepted_levels, state]
            guard = replace(guard, accepted_levels=np.array(states))
        return guard

    def rescale(self, gain: np.ndarray, offset: np.ndarray) -> Self:
        """Return the guard of values that are multiplied by `gain` and then shifted by `offset`."""
        levels = None if self.accepted_levels is None else self.accepted_levels * gain + offset
        return replace(self, mean=self.mean * gain + offset, std=self.std * gain, accepted_levels=levels)

    def compute_distances(self, rows: np.ndarray) -> np.ndarray:
        """Return rows x tags: each value's distance from the nearest normal level, in standard deviations."""
        distances = np.abs(rows - self.mean)
        if self.accepted_levels is not None:
            distances = np.minimum(distances, np.abs(rows - self.accepted_levels[:, None]).min(axis=0))
        return distances / self.std


@dataclass(init=False)
class GuardTracker:
    """The guard's state for one recording or feed. A missing value leaves its tag's state unchanged.

    Attributes:
        exceedance_rows: Each tag's consecutive real values beyond its threshold or, once it is flagged,
            beyond the release threshold.
        peak_distances: The largest distance among those values, in standard deviations.
        accepted_distances: The peak distance of the excursion that was last accepted as drift, or 0.
        return_rows: Consecutive real values back within the threshold, and below that peak by at least
            the hysteresis. Enough of them reset it, so that a large excursion hides no later, smaller one.
    """

    exceedance_rows: np.ndarray = stored("exceedance-rows")
    peak_distances: np.ndarray = stored("peak-distances")
    accepted_distances: np.ndarray = stored("accepted-distances")
    return_rows: np.ndarray = stored("return-rows")

    def __init__(self, guard: Guard, on_delay: int) -> None:
        constants = guard.constants
        self.guard = guard
        self.exceedance_rows = np.zeros(len(guard.mean), dtype=np.int64)
        self.peak_distances = np.zeros(len(guard.mean))
        self.accepted_distances = np.zeros(len(guard.mean))
        self.return_rows = np.zeros(len(guard.mean), dtype=np.int64)
        rows_until_accepted = constants.min_rows + on_delay + constants.acceptance_rows
        self._max_rows = math.inf if guard.is_stationary else rows_until_accepted
        self._is_idle = False  # Whether no tag is tracked. It is unknown until a state may be restored.

    def reset(self) -> None:
        """Clear all flags, as a declared stop clears the alarm."""
        self.exceedance_rows = np.zeros_like(self.exceedance_rows)

    def update(self, rows: np.ndarray, missing: np.ndarray) -> np.ndarray | None:
        """Return rows x tags that are above 1 where a tag is flagged and 0 elsewhere, or None if no tag is.

        `rows` is in plant units, with the last real value wherever the mask `missing` is true.
        """
        distances = self.guard.compute_distances(rows)
        is_far = distances > self.guard.constants.threshold
        if self._is_idle and not np.count_nonzero(is_far):
            return None
        (tags,) = (np.logical_or.reduce(is_far) + self.exceedance_rows + self.accepted_distances).nonzero()
        self._is_idle = not len(tags)
        ratios = np.zeros(rows.shape)
        for tag in tags.tolist():
            ratios[:, tag] = self._update_tag(tag, distances[:, tag].tolist(), missing[:, tag].tolist())
        return ratios if np.count_nonzero(ratios) else None

    def _update_tag(self, tag: int, distances: list[float], missing: list[bool]) -> list[float]:
        constants = self.guard.constants
        release_threshold = self.guard.release_threshold
        hysteresis = constants.threshold - release_threshold
        state = (self.exceedance_rows, self.peak_distances, self.accepted_distances, self.return_rows)
        count, peak, accepted, return_rows = (array.item(tag) for array in state)
        min_rows, far_threshold = constants.min_rows, constants.threshold
        ratios = []
        for distance, is_missing in zip(distances, missing):
            if not is_missing:
                threshold = release_threshold if count >= min_rows else max(far_threshold, 2 * accepted)
                if distance > threshold:
                    count, peak = count + 1, distance if distance > peak else peak
                else:
                    count, peak = 0, 0.0
                has_returned = distance <= accepted - hysteresis and distance <= far_threshold
                return_rows = return_rows + 1 if has_returned else 0
                if count >= self._max_rows:
                    count, peak, accepted = 0, 0.0, peak
                elif return_rows >= constants.acceptance_rows:
                    accepted = 0.0
            ratios.append(distance / release_threshold if count >= min_rows else 0.0)
        for array, value in zip(state, (count, peak, accepted, return_rows)):
            array[tag] = value
        return ratios
