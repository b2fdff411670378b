"""A CUSUM (cumulative sum) of each class's log odds against the active class, which selects the label."""

from dataclasses import dataclass

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.constants import DECISION
from wcnn.serialization import stored, stored_if_set


@dataclass(frozen=True)
class CusumRule:
    """The recursion s_t = max(floor, s_{t-1} + clip(log odds) - drift), and the thresholds on s.

    Attributes:
        thresholds: The sum at which each class becomes the active one.
        onset_costs: While normal is active, each class's additional drift.
        max_increment: The cap on one row's log odds.
        drift: Subtracted from each increment.
        hysteresis: The floor is minus this while a fault is active, and 0 while normal is.
        initial_margin: The margin that `Cusum.update` returns for the row in which a class becomes active.
        onset_rows: For this many rows after a fault becomes active, the floor of other faults is 0. A fault's
            first windows show little of it, so its first label must be easy to correct.
    """

    thresholds: np.ndarray = stored("limits-by-class")
    onset_costs: np.ndarray = stored("onset-costs-by-class")
    max_increment: float = stored("most-per-sample", DECISION.max_cusum_increment)
    drift: float = stored("cost-per-sample", DECISION.cusum_drift)
    hysteresis: float = stored("most-banked", DECISION.cusum_hysteresis)
    initial_margin: float = stored("opening-margin", DECISION.min_cusum_threshold)
    onset_rows: int | None = stored_if_set("samples-before-banking")

    @classmethod
    def create_uncalibrated(cls, class_count: int) -> "CusumRule":
        """Return the rule with the lowest thresholds."""
        return cls(np.full(class_count, DECISION.min_cusum_threshold), np.zeros(class_count))

    def compute_sums(
        self, log_probabilities: np.ndarray, label: int, initial_sums: np.ndarray, active_rows: int = 0
    ) -> np.ndarray:
        """Return each class's CUSUM against `label` after each row, as rows x classes.

        The recursion equals a cumulative sum minus its largest shortfall below the floor so far.

        Args:
            log_probabilities: Rows x classes.
            label: The active class.
            initial_sums: The sums before the first row.
            active_rows: Rows since `label` became active.
        """
        is_fault = label != NORMAL_INDEX
        floor: np.ndarray | float = -self.hysteresis if is_fault else 0.0
        onset_rows_left = (self.onset_rows or 0) - active_rows
        if is_fault and onset_rows_left > 0:
            floor = np.full(log_probabilities.shape, floor)
            floor[:onset_rows_left, 1:] = 0
        log_odds = log_probabilities - log_probabilities[:, label, None]
        increments = np.minimum(np.maximum(log_odds, -self.max_increment), self.max_increment) - self.drift
        if not is_fault:
            increments -= self.onset_costs
        if len(increments) == 1:
            return np.maximum(initial_sums + increments, floor)
        totals = initial_sums + increments.cumsum(axis=0)
        return totals - np.minimum(np.minimum.accumulate(totals - floor, axis=0), 0)

    def convert_flags(self, flags: np.ndarray) -> np.ndarray:
        """Return a detector's flags as the log probabilities of two classes, normal and abnormal."""
        log_probabilities = np.zeros((len(flags), 2))
        log_probabilities[:, 1] = np.where(flags, self.max_increment, -self.max_increment)
        return log_probabilities


@dataclass(init=False)
class Cusum:
    """The active class and the other classes' sums. The first to reach its threshold becomes active."""

    label: int = stored("settled-class")
    active_rows: int = stored("rows-since-activation")
    sums: np.ndarray = stored("sums-by-class")

    def __init__(self, rule: CusumRule) -> None:
        self.rule = rule
        self.label = NORMAL_INDEX
        self.active_rows = 0
        self.sums = np.zeros(len(rule.thresholds))

    def update(self, log_probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add rows x classes of log probabilities.

        Returns:
            The active class after each row, and its margin: the other classes' smallest (threshold - sum).
        """
        labels = np.empty(len(log_probabilities), dtype=int)
        margins = np.empty(len(log_probabilities))
        start = 0
        while start < len(labels):
            sums = self.rule.compute_sums(log_probabilities[start:], self.label, self.sums, self.active_rows)
            remaining = self.rule.thresholds - sums
            remaining[:, self.label] = np.inf
            labels[start:] = self.label
            margins[start:] = np.minimum.reduce(remaining, axis=1)
            (crossings,) = (margins[start:] <= 0).nonzero()
            if not len(crossings):
                self.sums = sums[-1]
                self.active_rows += len(sums)
                break
            self.label = int(remaining[crossings[0]].argmin())
            self.active_rows = 0
            self.sums = np.zeros(len(self.sums))
            start += crossings[0]
            labels[start] = self.label
            margins[start] = self.rule.initial_margin
            start += 1
        return labels, margins

    def update_on_flags(self, flags: np.ndarray) -> np.ndarray:
        """Return whether the class abnormal is active after each of a detector's flags."""
        is_at_floor = self.sums[1 - self.label] == (-self.rule.hysteresis if self.label else 0)
        if is_at_floor and np.count_nonzero(flags) == self.label * len(flags):
            return flags  # All agree with the active class, so no sum changes.
        labels, _ = self.update(self.rule.convert_flags(flags))
        return labels != NORMAL_INDEX
