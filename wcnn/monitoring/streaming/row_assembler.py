"""Assembly of a feed's single values into a model's rows, as values arrive and as time passes."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from wcnn.data.parsing.timestamps import parse_duration
from wcnn.data.preprocessing.resampling import compute_max_age
from wcnn.data.recording import format_names
from wcnn.data.streaming.long_reader import ParsedValue
from wcnn.data.streaming.resampler import Resampler, ResampleRule, Row
from wcnn.data.streaming.watermark import FeedClock
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.serialization import pack_fields, restore_fields

log = logging.getLogger(__name__)


def get_row_period(model: ModelComponents) -> float | None:
    """Return the seconds between the model's input rows, or None if it was trained without timestamps."""
    resample = model.config.data.resample
    return parse_duration(resample, "data.resample") if resample else model.period


def resolve_wait(wait: float | None, period: float) -> float:
    """Return `wait`, the seconds for which a row waits for late values, or its default for None."""
    return max(2.0, period / 10) if wait is None else wait


def _create_rule(model: ModelComponents, wait: float | None, reports_by_exception: bool) -> ResampleRule:
    settings = model.config.data
    period = get_row_period(model)
    if period is None:
        raise WcnnError(
            "The model was trained on data without timestamps, so its sample period is unknown. "
            "Set it, for example with --set data.resample=1min."
        )
    max_age = compute_max_age(settings, period)
    max_ages = np.full(len(model.tags), math.inf if reports_by_exception else max_age)
    if not settings.resample and not settings.max_age:
        # The history had every tag in every row, so it shows which tags stay constant, and for how long.
        flat_rows = np.where(model.ranges.flat_tolerance > 0, 0, model.ranges.max_flat_rows[:-1])
        max_ages = np.maximum(max_ages, model.ranges.frozen_factor * flat_rows * period)
    return ResampleRule(period, max_age, max_ages.tolist(), resolve_wait(wait, period))


class RowAssembler:
    """Passes values through a `FeedClock` to a `Resampler`. The rows do not depend on the batching.

    With `reports_by_exception` the feed reports every change, so a value is valid until the next one.
    """

    def __init__(self, model: ModelComponents, wait: float | None, reports_by_exception: bool) -> None:
        self.rule = _create_rule(model, wait, reports_by_exception)
        self.clock = FeedClock(self.rule.period, self.rule.wait)
        self._tags = model.tags
        self._resampler = Resampler(self.rule, follows_scans=not model.config.data.resample)
        self._reports_by_exception = reports_by_exception
        self._retained: dict[int, ParsedValue] = {}  # by column: the values that predate the connection
        self._warned_columns: set[int] = set()

    @property
    def unseen_tags(self) -> list[str]:
        """The tags that have had no value yet."""
        pending = {value.column for value in self._resampler.open_values}
        times = enumerate(self._resampler.times)
        return [self._tags[column] for column, time in times if time == -math.inf and column not in pending]

    def get_state(self) -> dict[str, Any]:
        """Return the state that a restart needs, as JSON values."""
        state = pack_fields(self._resampler)
        return state | {"open-values": self._resampler.open_values, "newest": self.clock.newest_time}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `get_state`."""
        restore_fields(self._resampler, state)
        self.clock.newest_time = state["newest"]
        for fields in state["open-values"]:
            self._resampler.add_value(ParsedValue(*fields))

    def add_values(self, values: Iterable[ParsedValue]) -> Iterator[Row]:
        """Add values, and yield each row as soon as it is complete."""
        for value in values:
            if value.is_stored:
                self._retained[value.column] = value
            else:
                yield from self._resample_values(self.clock.admit_value(value))
        if columns := self.clock.dropped_columns - self._warned_columns:
            self._warned_columns |= columns
            log.warning(
                "Timestamps of %s differ from those of the other tags by over %g s. "
                "Unless these values were resent, check that clock.",
                format_names(self._tags[column] for column in sorted(columns)),
                self.clock.tolerance,
            )

    def advance_time(self, now: float, is_listening: bool) -> Iterator[Row]:
        """Yield the rows that are overdue at `now`, by the feed's clock.

        `is_listening` is whether a value could have arrived. If not, no new row is opened.
        """
        newest_time, resampler, period = self.clock.newest_time, self._resampler, self.rule.period
        assert newest_time is not None
        self.clock.now = now
        due_time = now - self.rule.wait
        if not is_listening:
            due_time = min(due_time, newest_time + period - 1e-3)  # just before the next row
        elif self._reports_by_exception:
            if resampler.follows_scans and due_time > newest_time + period:
                resampler.switch_to_grid()
            if self._retained and due_time > newest_time:
                self._apply_retained(now)
            # Nothing has changed since the newest value. A gap before that value stays a gap.
            resampler.last_value_time = max(resampler.last_value_time, due_time)
            resampler.outage_end = max(resampler.outage_end, newest_time - self.rule.wait - period)
        yield from resampler.emit_rows(due_time)

    def skip_rows_until(self, seconds: float) -> None:
        """Prevent forward-filling of the rows up to `seconds`, which were reported as `no_data`."""
        self._resampler.outage_end = max(self._resampler.outage_end, min(seconds, self.clock.now))

    def flush_rows(self) -> Iterator[Row]:
        """Yield the last rows of a feed that has ended."""
        yield from self._resample_values(self.clock.flush_pending())
        if self.clock.newest_time is not None:
            yield from self._resampler.emit_rows(self.clock.newest_time)

    def _resample_values(self, values: Iterable[ParsedValue]) -> Iterator[Row]:
        for value in values:
            if self.clock.was_set_back:
                self.clock.was_set_back = False
                self._resampler.rewind_to(value.seconds)
            if self._retained:
                self._apply_retained(value.seconds)
            self._resampler.add_value(value)
            yield from self._resampler.emit_rows(value.seconds - self.rule.wait)

    def _apply_retained(self, now: float) -> None:
        """Pass the retained values to the resampler, once a live value shows how old they are."""
        resampler = self._resampler
        resampler.outage_end = max(resampler.outage_end, now - self.rule.period)
        for value in self._retained.values():
            is_recent = abs(value.seconds - now) <= 1.25 * self.rule.period  # one period, with jitter
            is_untimed_change = math.isnan(value.seconds) and value.value != resampler.values[value.column]
            if is_recent and value.seconds > resampler.last_row_time:
                resampler.add_value(value._replace(is_stored=False))
            elif self._reports_by_exception or is_untimed_change:
                resampler.values[value.column] = value.value
                resampler.times[value.column] = now - self.rule.wait
            elif value.seconds < now:
                resampler.set_latest_value(value)
        self._retained.clear()
