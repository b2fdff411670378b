"""The adaptive detector's fitted parameters."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from wcnn.constants import DetectorConstants
from wcnn.serialization import stored


class Residual(IntEnum):
    """Each tag's residuals, in the order in which they are stacked."""

    OWN = 0  # given its own past
    CROSS = 1  # given that, and the other tags' own residuals
    SMOOTHED = 2  # an EWMA of the own residual
    RELATION = 3  # of its level, given the other tags' levels
    SMOOTHED_CROSS = 4  # an EWMA of the cross residual; absent on a stationary plant and in older models


class Chart(IntEnum):
    """Each tag's control charts, in the order in which they are stacked.

    On a nonstationary plant, those from `LONE_JUMP` to `CROSS_TREND` are discounted while other tags move.
    """

    JUMP = 0  # the smoothed residual: a sudden event
    RELATION = 1  # a bias among correlated tags
    LONE_JUMP = 2  # a bias amid changes of load
    NOISE = 3  # an EWMA of the own residual's log energy: noise, or a sticking valve
    CROSS_NOISE = 4
    SWING = 5  # the same of `Parameters.swing_residual`: an oscillation or a ramp
    TREND = 6  # an EWMA of the clipped own residual: a slow fault
    CROSS_TREND = 7
    LEVEL = 8  # the distance from the Holt level: a lasting fault on a stationary tag


@dataclass(frozen=True)
class Regression:
    """A linear map within each group of tags. Groups keep the cost linear in the number of tags.

    Attributes:
        edges: The index of each group's first tag, and then the tag count.
        weights: Inputs x tags x group size: the weight of each tag's input on each tag of its group.
    """

    edges: list[int] = stored("group-edges")
    weights: np.ndarray = stored("weights-within-groups")

    def apply(self, inputs: np.ndarray) -> np.ndarray:
        """Map inputs x rows x tags to rows x tags."""
        if len(self.edges) == 2:  # a single group
            return (
                inputs[0].dot(self.weights[0]) if len(inputs) == 1 else np.add.reduce(inputs @ self.weights)
            )
        groups = zip(self.edges, self.edges[1:])
        terms = [inputs[..., start:end] @ self.weights[:, start:end, : end - start] for start, end in groups]
        return np.add.reduce(np.concatenate(terms, axis=-1))


@dataclass(frozen=True)
class Parameters:
    """The fitted parameters. From `mean` on, arrays cover the watched tags, in standard deviations.

    Attributes:
        low: For every tag, in plant units: it has drifted below `low` or above `high`.
        nominal_values: Every tag's median.
        watched: The columns that can raise an alarm, with those of a group together.
        mean: In plant units. With `std` it standardizes the watched tags.
        is_stationary: Whether the plant kept its levels in training.
        baseline_adapts: The tags whose baseline is an EWMA of their values, and not their Holt level.
        tag_is_stationary: The tags that kept their level, even on a nonstationary plant.
        scale_adapts: The tags whose scales follow their residuals.
        compressed: The tags whose history was interpolated or forward-filled.
        predictor: Level spans x 1 x tags: the weights of a tag's own EWMAs in predicting it.
        cross: From own residuals, and on a stationary plant recent levels, to cross residuals.
        relation: From levels to relation residuals.
        cross_leak: How many typical cross residuals the exclusion of each other tag can cause.
        relation_leak: The same for relation residuals.
        typical_residuals: Residuals x 1 x tags: the mean absolute value of each, out of fold.
        level_range: A tag of a stationary plant has drifted once its Holt level exceeds this, and 1.
        relation_range: The relation residual of the baselines beyond which a tag has drifted.
        thresholds: Charts x 1 x tags.
    """

    constants: DetectorConstants = stored("constants")
    low: np.ndarray = stored("drift-below")
    high: np.ndarray = stored("drift-above")
    nominal_values: np.ndarray = stored("tag-medians")
    watched: np.ndarray = stored("watched-columns")
    mean: np.ndarray = stored("tag-means")
    std: np.ndarray = stored("tag-deviations")
    is_stationary: bool = stored("plant-is-steady")
    baseline_adapts: np.ndarray = stored("baseline-follows")
    tag_is_stationary: np.ndarray = stored("tag-holds-level")
    scale_adapts: np.ndarray = stored("scale-follows")
    compressed: np.ndarray = stored("history-was-compressed")
    predictor: np.ndarray = stored("own-predictor")
    cross: Regression = stored("cross-regression")
    relation: Regression = stored("relation-regression")
    cross_leak: Regression = stored("cross-dead-tag-leak")
    relation_leak: Regression = stored("relation-dead-tag-leak")
    typical_residuals: np.ndarray = stored("typical-errors")
    level_range: np.ndarray = stored("creep-drift-range")
    relation_range: np.ndarray = stored("relation-drift-range")
    thresholds: np.ndarray = stored("statistic-limits")

    @cached_property
    def residual_count(self) -> int:
        return len(self.typical_residuals)

    @cached_property
    def swing_residual(self) -> Residual:
        """The residual behind `Chart.SWING`."""
        has_smoothed_cross = self.residual_count > Residual.SMOOTHED_CROSS
        return Residual.SMOOTHED_CROSS if has_smoothed_cross else Residual.SMOOTHED

    @cached_property
    def chart_residuals(self) -> np.ndarray:
        """The residual behind each chart. `Chart.LEVEL` has none, and its entry is a placeholder."""
        own_and_cross = [Residual.OWN, Residual.CROSS]
        fast = [Residual.SMOOTHED, Residual.RELATION, Residual.SMOOTHED]
        return np.array([*fast, *own_and_cross, self.swing_residual, *own_and_cross, Residual.OWN])

    @cached_property
    def watched_index(self) -> np.ndarray | slice:
        """`watched` or, if that is every column in order, a slice, which is faster."""
        return slice(None) if np.array_equal(self.watched, np.arange(len(self.low))) else self.watched

    def standardize_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the watched columns of `rows`, standardized."""
        return (rows[..., self.watched] - self.mean) / self.std

    def impute_changes(self, changes: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        """Return the changes of the tags' levels, predicting those of absent tags from the others."""
        if np.count_nonzero(is_present) == len(changes):
            return changes
        known = changes * is_present
        return np.where(is_present, changes, known - self.relation.apply(known[None, None])[0])
