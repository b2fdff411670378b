"""Parses a feed's timestamps in arrival order, inferring their format from earlier samples only."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.file_format import DateOrder, Format, NumericTime
from wcnn.data.parsing import date_strings
from wcnn.data.parsing.date_strings import DATE_ORDERS, EPOCH, parse_date
from wcnn.data.parsing.numeric_timestamps import SECONDS_PER_DAY, find_numeric_time, parse_numeric_time
from wcnn.data.parsing.timestamps import get_timezone

DisplayTime: TypeAlias = pd.Timestamp | float | None  # a date, elapsed seconds, or None if unparsable

# About the years 70 to 9900. Outside them a date cannot be displayed, or a period is lost in rounding.
_MIN_SECONDS = -6e10
_MAX_SECONDS = 2.5e11
_MAX_UTC_OFFSET = 15 * 3600  # seconds


def to_display_time(example: DisplayTime, seconds: float) -> DisplayTime:
    """Return `seconds` with the type and the time zone of `example`."""
    if isinstance(example, pd.Timestamp):
        return pd.Timestamp(round(seconds * 1e6), unit="us", tz=example.tz)
    return None if example is None else round(seconds, 6)


def _compute_distance(time: datetime | float | None, seconds: float) -> float:
    """Return the seconds between a naive or elapsed `time` and `seconds`, or infinity for None."""
    if time is None:
        return math.inf
    return abs(((time - EPOCH).total_seconds() if isinstance(time, datetime) else time) - seconds)


class TimestampParser:
    """Parses one feed's timestamps. The first samples that imply a date order or a numeric kind fix it.

    `stored_format` resolves what the feed leaves ambiguous. `period` is the expected seconds between samples.
    `last_seconds` is the feed's current time, or None before its first valid timestamp.
    """

    def __init__(self, settings: DataConfig, stored_format: Format, period: float | None = None) -> None:
        self.last_seconds: float | None = None
        self._format = stored_format
        self._period = period or 0.0
        self._date_format = settings.date_format
        self._zone = get_timezone(settings)
        self._date_order = settings.date_order
        self._date_text = ""
        self._date: datetime | None = None
        self._numeric_kind: NumericTime | None = settings.time_unit
        self._previous_number = math.nan
        self._resumed_seconds: float | None = None
        self._was_late = False

    def resume(self, last_seconds: float | None) -> None:
        """Continue from an earlier run's last time, which is None if its samples had no times."""
        self.last_seconds = self._resumed_seconds = last_seconds

    def parse(self, cell: Any, name: str) -> tuple[DisplayTime, float]:
        """Return the next sample's display time and its seconds, or None and NaN if `cell` is unparsable.

        `cell` is a date, text or a number. Its column's `name` may give the unit of elapsed time.

        Raises:
            WcnnError: If the first date may have the day or the month first, and nothing determines which.
        """
        try:
            time = self._parse_cell(cell, name)
            if time is None:
                return None, math.nan
            display_time, seconds = self._apply_zone(time) if isinstance(time, datetime) else (time, time)
        except (ValueError, OverflowError):
            return None, math.nan
        if not _MIN_SECONDS < seconds < _MAX_SECONDS:
            return None, math.nan
        # One late sample does not set the feed's clock back, but a second consecutive one does.
        is_late = self.last_seconds is not None and seconds < self.last_seconds
        if not is_late or self._was_late:
            self.last_seconds = seconds
        self._was_late = is_late and not self._was_late
        return display_time, seconds

    def _parse_cell(self, cell: Any, name: str) -> datetime | float | None:
        if isinstance(cell, str):
            return self._parse_text(cell.strip(), name)
        if isinstance(cell, pd.Timestamp):
            return cell.to_pydatetime(warn=False)
        if isinstance(cell, datetime | np.datetime64):
            return None if pd.isna(cell) else pd.Timestamp(cell).to_pydatetime(warn=False)
        if isinstance(cell, timedelta | np.timedelta64):
            return None if pd.isna(cell) else pd.Timedelta(cell).total_seconds()
        if isinstance(cell, int | float | np.integer | np.floating):
            return self._parse_number(float(cell), name)
        return None

    def _parse_text(self, text: str, name: str) -> datetime | float | None:
        if self._date_format:
            with suppress(ValueError, re.error):
                return datetime.strptime(text, self._date_format)
        if text[4:5] == "-":
            with suppress(ValueError):
                return datetime.fromisoformat(text)
        if ":" not in text:
            with suppress(ValueError):
                return self._parse_number(float(text.replace(",", ".")), name)
        (date_text, hour, offset, _), microseconds = date_strings.split_timestamp(text, self._zone)
        clock = timedelta(seconds=3600 * (hour or 0), microseconds=microseconds)
        if not date_text and hour is not None:  # A bare clock time takes the day nearest to the last sample.
            time = (EPOCH + clock).replace(tzinfo=offset)
            if self.last_seconds is None:
                return time
            return time + timedelta(round((self.last_seconds - clock.total_seconds()) / SECONDS_PER_DAY))
        if date_text != self._date_text:
            date = parse_date(date_text, self._date_order or self._find_date_order(date_text, clock))
            if date is None:
                return None
            self._date_text, self._date = date_text, date
        if self._date is None:
            return None
        return (self._date + clock).replace(tzinfo=offset) if offset else self._date + clock

    def _find_date_order(self, date_text: str, clock: timedelta) -> DateOrder | None:
        self._date_order = date_strings.infer_date_order([self._date_text, date_text])
        if self._date_order is not None:
            return self._date_order
        if self.last_seconds is not None:
            midnight = self.last_seconds - clock.total_seconds()
            dates = {order: parse_date(date_text, order) for order in DATE_ORDERS}
            nearest = min(dates, key=lambda order: _compute_distance(dates[order], midnight))
            # After a long stop the wrong order may be nearer, so only a close fit overrides the stored one.
            is_close = _compute_distance(dates[nearest], midnight) < _MAX_UTC_OFFSET
            if is_close or self._format.date_order is None:
                return nearest
        return date_strings.resolve_date_order([date_text], self._format.date_order)

    def _parse_number(self, number: float, name: str) -> datetime | float | None:
        if not math.isfinite(number):
            return None
        return parse_numeric_time(number, name, self._numeric_kind or self._find_numeric_kind(number, name))

    def _find_numeric_kind(self, number: float, name: str) -> NumericTime:
        previous, self._previous_number = self._previous_number, number
        kind = find_numeric_time(np.array([previous, number]), name, self._format.numeric_time) or "elapsed"
        resumed = self._resumed_seconds
        if resumed is not None:  # Elapsed time may have grown to the magnitude of a date.
            kinds: list[NumericTime] = [kind, "elapsed", "excel_days"]
            times = {option: parse_numeric_time(number, name, option) for option in kinds}
            kind = min(times, key=lambda option: _compute_distance(times[option], resumed))
        # Two increasing times fix the kind. A single one may be a spurious 0.
        if number > previous and parse_numeric_time(previous, name, kind) is not None:
            self._numeric_kind = kind
        return kind

    def _apply_zone(self, time: datetime) -> tuple[pd.Timestamp, float]:
        if time.tzinfo is None:
            if self._zone is None:
                return pd.Timestamp(time), (time - EPOCH).total_seconds()
            time = time.replace(tzinfo=self._zone)
            if self.last_seconds is not None:
                # When daylight saving time ends, an hour repeats. Take the fold nearer to the expected time.
                expected = self.last_seconds + self._period
                time = min(time.replace(fold=1), time, key=lambda fold: abs(fold.timestamp() - expected))
        return pd.Timestamp(time.astimezone(self._zone or UTC)), time.timestamp()
