"""Online resampling of single values to the rows that a file of the same values would give."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wcnn.data.preprocessing.resampling import TIME_EPSILON
from wcnn.data.streaming.long_reader import ParsedValue
from wcnn.serialization import stored

_MIN_SCAN_INTERVAL = 0.75  # periods


class ResampleRule(NamedTuple):
    """The parameters of resampling, in seconds."""

    period: float
    max_age: float  # No rows are emitted when no tag has reported for longer.
    tag_max_ages: Sequence[float]  # for how long each tag's value is forward-filled
    wait: float  # for how long a row waits for the tags that have not reported since its time


class Row(NamedTuple):
    """Each tag's last value at or before a time."""

    seconds: float
    values: list[float]


@dataclass(init=False)
class Resampler:
    """Forward-fills each tag's latest value, and emits a row when no more values are expected for it.

    A scan is one timestamp at which most tags report. With `follows_scans`, rows have the scans' timestamps
    while there is one scan a period. Otherwise, and from then on, rows are at multiples of the period.
    """

    follows_scans: bool = stored("follows-scans")
    values: list[float] = stored("held-values")
    times: list[float] = stored("held-times")
    last_value_time: float = stored("newest-held-time")
    last_row_time: float = stored("last-row-time")

    def __init__(self, rule: ResampleRule, follows_scans: bool) -> None:
        tag_count = len(rule.tag_max_ages)
        self.rule = rule
        self.follows_scans = follows_scans
        self.values = [math.nan] * tag_count
        self.times = [-math.inf] * tag_count
        self.last_value_time = self.last_row_time = -math.inf
        self.outage_end = -math.inf  # Up to this time, forward-filling alone produces no row.
        self._open_rows: dict[float, dict[int, ParsedValue]] = {}  # by row time and column: the newest value
        self._report_times = [-math.inf] * tag_count
        self._reported_count = 0  # This many leading columns have reported since the next row's time.

    @property
    def open_values(self) -> list[ParsedValue]:
        """The values of the rows that are not yet emitted."""
        return [value for time in sorted(self._open_rows) for value in self._open_rows[time].values()]

    def add_value(self, value: ParsedValue) -> None:
        """Add a value to its row. One that arrives after its row was emitted fills the next rows."""
        seconds = value.seconds
        if seconds > self._report_times[value.column]:
            self._report_times[value.column] = seconds
        if seconds <= self.last_row_time + TIME_EPSILON:
            self.set_latest_value(value)
            return
        if self.follows_scans and seconds not in self._open_rows:
            distance = min(abs(seconds - time) for time in (self.last_row_time, *self._open_rows))
            if distance < _MIN_SCAN_INTERVAL * self.rule.period:
                self.switch_to_grid()
        time = seconds if self.follows_scans else self._round_up_to_grid(seconds)
        if time not in self._open_rows:
            self._open_rows[time] = {}
            self._reported_count = 0
        previous = self._open_rows[time].get(value.column)
        if previous is None or _should_replace(value, previous.seconds, previous.value):
            self._open_rows[time][value.column] = value

    def set_latest_value(self, value: ParsedValue) -> None:
        """Make `value` its tag's latest without opening a row, unless that tag has a newer one."""
        if _should_replace(value, self.times[value.column], self.values[value.column]):
            self.values[value.column] = value.value
            self.times[value.column] = value.seconds

    def switch_to_grid(self) -> None:
        """Put the open rows and all further ones at multiples of the period."""
        open_values, self._open_rows = self.open_values, {}
        self.follows_scans = False
        for value in open_values:
            self.add_value(value)

    def rewind_to(self, seconds: float) -> None:
        """Restart at an earlier time. Latest values are kept, since some tags may not change for weeks."""
        self.times = [min(time, seconds - self.rule.period) for time in self.times]
        self.last_value_time = self.last_row_time = self.outage_end = -math.inf
        self._report_times = [-math.inf] * len(self.times)
        self._reported_count = 0

    def emit_rows(self, due_time: float) -> Iterator[Row]:
        """Yield the rows up to `due_time`, and the later ones since whose time every tag has reported."""
        while (time := self._get_next_time()) < math.inf:
            if time > due_time + TIME_EPSILON and not self._is_complete(time):
                return
            if self.follows_scans and 2 * len(self._open_rows[time]) <= len(self.values):
                self.switch_to_grid()
                continue
            row = self._close_row(time)
            if self.follows_scans or not all(map(math.isnan, row.values)):
                yield row

    def _round_up_to_grid(self, seconds: float) -> float:
        min_time = max(seconds - TIME_EPSILON, self.last_row_time + _MIN_SCAN_INTERVAL * self.rule.period)
        return math.ceil(min_time / self.rule.period) * self.rule.period

    def _get_next_time(self) -> float:
        """Return the time of the first open row or of an earlier forward-filled row, or else infinity."""
        open_time = min(self._open_rows, default=math.inf)
        if self.follows_scans or self.last_row_time == -math.inf:
            return open_time
        grid_time = self._round_up_to_grid(self.outage_end + self.rule.period / 2)
        is_stale = grid_time - self.last_value_time > self.rule.max_age + TIME_EPSILON
        return open_time if is_stale else min(grid_time, open_time)

    def _is_complete(self, time: float) -> bool:
        while self._report_times[self._reported_count] >= time - TIME_EPSILON:
            if self._reported_count == len(self._report_times) - 1:
                return True
            self._reported_count += 1
        return False

    def _close_row(self, time: float) -> Row:
        for value in self._open_rows.pop(time, {}).values():
            self.set_latest_value(value)
            self.last_value_time = max(self.last_value_time, value.seconds)
        self.last_row_time = time
        self._reported_count = 0
        now = time - TIME_EPSILON
        latest = zip(self.values, self.times, self.rule.tag_max_ages)
        return Row(time, [value if now - since <= max_age else math.nan for value, since, max_age in latest])


def _should_replace(new: ParsedValue, old_seconds: float, old_value: float) -> bool:
    """Return whether `new` is newer. As in a file, the first value at a time is kept unless it is NaN."""
    return new.seconds > old_seconds or (new.seconds == old_seconds and math.isnan(old_value))
