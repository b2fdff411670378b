"""Evaluation of `data.stopped`, the rule for when the plant is not running, and proposal of a value."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wcnn.config import parse_comparison
from wcnn.data.precision import compute_float32_tolerance
from wcnn.data.recording import find_tags, format_names
from wcnn.errors import WcnnError
from wcnn.serialization import stored

_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}


class StopRule:
    """The plant is stopped while any of the `comparisons`, such as `FI-101 < 5`, is true.

    `tags` names the columns of the rows to test, and `dtype` is the type to which they were rounded.
    """

    def __init__(self, comparisons: Sequence[str], tags: Sequence[str], dtype: str = "float64") -> None:
        self._comparisons = []
        for comparison in comparisons:
            tag, symbol, number = parse_comparison(comparison)
            (column,) = find_tags([tag], tags)
            if column < 0:
                raise WcnnError(
                    f"data.stopped names {tag}, which is not among the tags in use ({format_names(tags)}). "
                    "Name one of them."
                )
            threshold = np.array(number, dtype=dtype).item()
            tolerance = float(compute_float32_tolerance(threshold)) if dtype == "float64" else 0.0
            self._comparisons.append((column, _OPERATORS[symbol], threshold, tolerance))

    def __bool__(self) -> bool:
        return bool(self._comparisons)

    @property
    def columns(self) -> list[int]:
        """The indices of the compared columns."""
        return [column for column, *_ in self._comparisons]

    def find_stopped_rows(self, values: np.ndarray, was_stopped: bool = False) -> np.ndarray:
        """Return whether the plant is stopped in each row of `values`, where NaN and infinity are missing.

        A row with all compared tags missing keeps the previous state, which is `was_stopped` at first.
        """
        is_stopped = np.zeros(len(values), dtype=bool)
        has_value = np.zeros(len(values), dtype=bool)
        for column, compare, threshold, tolerance in self._comparisons:
            is_finite = np.isfinite(values[:, column])
            offsets = values[:, column] - threshold
            # The 0.1 of a float32 source must equal a threshold of 0.1.
            is_stopped |= is_finite & compare(np.where(np.abs(offsets) <= tolerance, 0, offsets), 0)
            has_value |= is_finite
        last_valid_rows = np.maximum.accumulate(np.arange(1, len(values) + 1) * has_value)
        return np.concatenate([[was_stopped], is_stopped])[last_valid_rows]


@dataclass
class StopCounter:
    """Counts the consecutive values that match a `StopRule`. A missing value never confirms a stop.

    Attributes:
        match_count: The matching values so far. Once they confirm the stop, each of its rows counts.
        missing_count: The latest consecutive rows in which all compared tags are missing.
    """

    match_count: int = stored("match-count", 0)
    missing_count: int = stored("missing-count", 0)

    def update(self, rule: StopRule, rows: np.ndarray, max_fill_rows: int) -> np.ndarray:
        """Return each row's count: 0 if the plant runs, and above `max_fill_rows` in a confirmed stop."""
        matches = rule.find_stopped_rows(rows, self.match_count > 0)
        has_values = np.isfinite(rows[:, rule.columns]).any(axis=1)
        counts = []
        for is_match, has_value in zip(matches.tolist(), has_values.tolist()):
            is_confirmed = self.match_count > max_fill_rows
            self.match_count = self.match_count + (has_value or is_confirmed) if is_match else 0
            self.missing_count = 0 if has_value else self.missing_count + 1
            counts.append(self.match_count if is_confirmed or self.missing_count <= max_fill_rows else 0)
        return np.array(counts)


def _round_midpoint(low: float, high: float) -> float:
    """Return the number with the fewest digits in the middle half of an interval."""
    midpoint = (low + high) / 2
    candidates = (float(f"{midpoint:.{digit_count}g}") for digit_count in range(1, 16))
    return next((rounded for rounded in candidates if abs(rounded - midpoint) <= (high - low) / 4), midpoint)


def propose_stop_rule(stopped_rows: np.ndarray, running_rows: np.ndarray, tags: Sequence[str]) -> str | None:
    """Return the comparison that best separates two sets of rows x tags, or None if none separates them.

    `stopped_rows` may include the shutdown and start-up transients.
    """
    stop_level = np.nanmedian(np.vstack([stopped_rows, running_rows[:1]]), axis=0)
    low, median, high = np.quantile(running_rows, [0.001, 0.5, 0.999], axis=0)
    margins = np.maximum(low - stop_level, stop_level - high)
    # A flow or a motor that goes to zero shows a stop at once, and a temperature only as it cools.
    goes_to_zero = np.abs(stop_level) < 0.1 * np.abs(median)
    scores = margins / np.maximum(np.abs(stop_level - median), 1e-30) + goes_to_zero
    scores[margins <= 0] = -np.inf
    best = int(scores.argmax())
    if margins[best] <= 0:
        return None
    if stop_level[best] < low[best]:
        return f"{tags[best]} < {_round_midpoint(stop_level[best], low[best]):.15g}"
    return f"{tags[best]} > {_round_midpoint(high[best], stop_level[best]):.15g}"
