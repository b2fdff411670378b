"""Alignment of timed samples to evenly spaced rows, shared by training, files and feeds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wcnn.data.preprocessing.resampling import PERIOD_TOLERANCE
from wcnn.serialization import stored

GAP = -1  # in place of a sample's index, for a row that no sample filled
REJECTED = 0  # in place of a count of periods
_LONG_GAP = 2**31  # periods: the cap on a step, and the step of a clock reset


@dataclass(frozen=True)
class GridRule:
    """The tolerances within which a sample's timestamp is accepted.

    Attributes:
        period_tolerance: A step is irregular if its relative error exceeds this, repeatedly with one sign.
        step_tolerance: The same threshold for errors of either sign.
        irregular_step_count: This many consecutive irregular steps mean a wrong period, and not gaps.
        max_clock_change: Seconds. If a stable clock goes back by no more, the grid waits for it to catch up.
    """

    period_tolerance: float = stored("period-tolerance", PERIOD_TOLERANCE)
    step_tolerance: float = stored("step-tolerance", 0.25)
    irregular_step_count: int = stored("odd-steps-in-a-row", 10)
    max_clock_change: float = stored("clock-change-seconds", 3600.0)


class GridRows(NamedTuple):
    """Evenly spaced rows.

    Attributes:
        sample_indices: The index of the sample in each row, or `GAP` for a row of NaN.
        off_period_rows: The indices of the rows whose samples keep arriving at another period than the
            grid's. They can show that a tag is abnormal, but no window of them can be diagnosed.
    """

    values: np.ndarray
    sample_indices: np.ndarray
    off_period_rows: tuple[int, ...] = ()


@dataclass(init=False)
class TimeGrid:
    """Aligns samples to a regular grid, and rejects those whose timestamp is late, repeated or unparsable.

    Args:
        period: Seconds between rows. With None, it is estimated from the samples.
        window_size: In rows. After a longer gap, the new clock is provisional for this many samples.
        max_fill_rows: Rows for which a value is forward-filled. A gap is truncated to one row more.
        rule: The tolerances.
    """

    period: float | None = stored("period-seconds")
    is_period_estimated: bool = stored("period-is-learned")
    last_accepted_time: float | None = stored("last-accepted-time")
    last_seen_time: float | None = stored("last-seen-time")
    time_before_long_gap: float | None = stored("time-before-long-gap")
    samples_since_long_gap: int = stored("samples-since-long-gap")
    late_sample_count: int = stored("late-samples-in-order")
    irregular_count: int = stored("odd-steps-in-a-row")
    last_step_error: float = stored("last-step-error")

    def __init__(self, period: float | None, window_size: int, max_fill_rows: int, rule: GridRule) -> None:
        self.window_size = window_size
        self.max_fill_rows = max_fill_rows
        self.rule = rule
        self.period = period
        self.is_period_estimated = False
        self.last_accepted_time = self.last_seen_time = self.time_before_long_gap = None
        self.samples_since_long_gap = self.late_sample_count = self.irregular_count = 0
        self.last_step_error = 0.0
        self.is_resumed = False  # After a restart, old timestamps are resent samples until a new one arrives.
        self.rejection_reason = ""  # why the last rejection occurred

    def align_samples(self, values: np.ndarray, seconds: np.ndarray | None) -> GridRows:
        """Return a row for each accepted sample and each skipped period. `seconds` is None if untimed."""
        steps = [] if seconds is None or not len(seconds) else self._compute_steps(seconds)
        if steps.count(1) == len(steps):
            return GridRows(values, np.arange(len(values)))
        accepted = np.flatnonzero(steps)
        lengths = np.minimum(np.abs(steps), self.max_fill_rows + 2)[accepted]
        row_indices = np.cumsum(lengths) - 1
        rows = np.full((lengths.sum(), values.shape[1]), np.nan, dtype=values.dtype)
        rows[row_indices] = values[accepted]
        sample_indices = np.full(len(rows), GAP)
        sample_indices[row_indices] = accepted
        return GridRows(rows, sample_indices, tuple(row_indices[np.less(steps, 0)[accepted]]))

    def _compute_steps(self, seconds: np.ndarray) -> list[int]:
        """Return `_compute_step` of each time, with a vectorized path for regular sampling."""
        first_step = self._compute_step(float(seconds[0]))
        if len(seconds) > 1 and first_step and self.period and not self.irregular_count:
            errors = np.abs(np.diff(seconds) / self.period - 1)
            if (errors <= self.rule.period_tolerance).all():
                self.last_accepted_time = self.last_seen_time = float(seconds[-1])
                self.samples_since_long_gap += len(errors)
                return [first_step] + [1] * len(errors)
        return [first_step, *map(self._compute_step, seconds[1:].tolist())]

    def _compute_step(self, time: float) -> int:
        """Return the number of periods from the last accepted sample to `time`, or `REJECTED`.

        The number is negated while the samples arrive at another period than the grid's.
        """
        if math.isnan(time):
            return self._reject_sample("a sample has no readable time")
        interval = 0.0 if self.last_seen_time is None else time - self.last_seen_time
        self.last_seen_time = time
        if self.last_accepted_time is None:
            self.last_accepted_time = time
            self.samples_since_long_gap = 1
            return 1
        if interval > 0:
            self._count_irregular_steps(interval)
        step = round((time - self.last_accepted_time) / self.period) if self.period else 0
        if step < 1:
            if time > self.last_accepted_time or not self._detect_clock_reset(time, interval):
                return self._reject_sample("a sample's time is late, repeated or too close to the one before")
            step = _LONG_GAP
        self.samples_since_long_gap += 1
        if step > self.window_size:
            self.time_before_long_gap = self.last_accepted_time
            self.samples_since_long_gap = 1
        self.last_accepted_time = time
        self.late_sample_count = 0
        self.is_resumed = False
        is_off_period = self.irregular_count >= self.rule.irregular_step_count
        return min(step, _LONG_GAP) * (-1 if is_off_period else 1)

    def _reject_sample(self, reason: str) -> int:
        self.rejection_reason = reason
        return REJECTED

    def _count_irregular_steps(self, interval: float) -> None:
        """Update the count of consecutive intervals that differ from the period, and an estimated period."""
        if self.period is None or (
            self.is_period_estimated and self.irregular_count >= self.rule.irregular_step_count
        ):
            self.period = interval
            self.is_period_estimated = True
        error = interval / self.period - 1
        if abs(error) <= self.rule.period_tolerance:
            self.irregular_count = 0
        elif abs(error) > self.rule.step_tolerance or error * self.last_step_error > 0:
            self.irregular_count += 1
        else:  # Jitter makes one step long and the next short.
            self.irregular_count = 1
        self.last_step_error = error

    def _detect_clock_reset(self, time: float, interval: float) -> bool:
        """Count a late sample, and return whether enough have arrived in order to accept their clock."""
        assert self.last_accepted_time is not None
        self.late_sample_count = self.late_sample_count + 1 if interval > 0 else 1
        is_provisional = self.samples_since_long_gap < self.window_size
        is_in_gap = self.time_before_long_gap is not None and time > self.time_before_long_gap
        if self.is_resumed and not (is_provisional and is_in_gap):
            return False
        if self.late_sample_count <= min(self.samples_since_long_gap, self.window_size):
            return False
        max_wait = self.rule.max_clock_change + self.window_size * (self.period or 0)
        return is_provisional or self.last_accepted_time - time > max_wait
