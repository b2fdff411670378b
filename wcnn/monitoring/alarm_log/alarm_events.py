"""Grouping of readings into alarms, for the live log, `evaluate` and the report alike."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from wcnn.data.precision import round_for_display
from wcnn.monitoring.reading import Deviations

ABNORMAL_STATUSES = ("fault", "unknown")
LONG_GAP_SECONDS = 3600.0  # After a longer gap in the data, an alarm is not assumed to be the same one.
ID_PREFIX = "A"  # It keeps a spreadsheet from reformatting the time that follows.
# Only this many abnormal readings determine an alarm's tags and confidence: the first ones are the closest
# to its cause, and its row in the log should soon stop changing.
_INITIAL_READING_COUNT = 50


def convert_to_seconds(time: Any) -> float:
    """Return a reading's time as a number: Unix time, elapsed seconds or the row number."""
    return float(time) if isinstance(time, Real) else pd.Timestamp(time).timestamp()


def _format_time(time: Any) -> str:
    """Return a reading's exact time. Excel keeps a date with a T as text, and drops the seconds of others."""
    if isinstance(time, Real):
        return np.format_float_positional(float(time), trim="-")
    return str(pd.Timestamp(time).isoformat())


def is_dated(formatted_time: str) -> bool:
    """Return whether a formatted time is a date, and not a row number or an elapsed time."""
    return "T" in formatted_time


def format_id(start: str, occurrence: int) -> str:
    """Return the id of an alarm that starts at `start`, as the `occurrence`-th in its log to do so."""
    return ID_PREFIX + start + (f"#{occurrence}" if occurrence > 1 else "")


def _round_deviation(value: float, expected: float) -> dict[str, float]:
    return {"value": round_for_display(value, expected), "expected": round_for_display(expected, value)}


def _compute_residual(deviation: Mapping[str, float]) -> float:
    return abs(deviation["value"] - deviation["expected"])


@dataclass
class Alarm:
    """The running summary of one alarm's readings. The log's journal stores the fields by name.

    Attributes:
        start: The formatted time of the first reading. Each `*_seconds` field is that time as a number.
        last: The formatted time of the last reading.
        seen: The formatted time of the last reading that had data.
        votes: By diagnosis, the number of abnormal readings. An alarm with any is called confirmed.
        confidence_sums: By diagnosis, the sum of its initial readings' confidences, if they have any.
        peak: The highest score among the initial readings.
        deviations: The tags of the reading with that score, each with its rounded entry of `extremes`.
        extremes: For each tag in the initial readings, the value farthest from the expected one.
        occurrence: 1, or more if other alarms in the log have the same start.
    """

    start: str
    start_seconds: float
    last: str
    last_seconds: float
    seen: str
    seen_seconds: float
    ended: bool = False
    votes: dict[str, int] = field(default_factory=dict)
    confidence_sums: dict[str, float] = field(default_factory=dict)
    peak: float = 0.0
    deviations: Deviations = field(default_factory=dict)
    extremes: Deviations = field(default_factory=dict)
    occurrence: int = 1

    @classmethod
    def from_start_time(cls, time: Any) -> "Alarm":
        """Return an alarm that starts at `time`, and has no readings yet."""
        text, seconds = _format_time(time), convert_to_seconds(time)
        return cls(text, seconds, text, seconds, text, seconds)

    @property
    def id(self) -> str:
        """The identifier of the alarm's row in the log."""
        return format_id(self.start, self.occurrence)

    @property
    def diagnosis(self) -> str:
        """The majority class of the abnormal readings, which may be `unknown`."""
        return max(self.votes, key=self.votes.__getitem__)

    @property
    def confidence(self) -> float | None:
        """The mean confidence of the initial readings that gave the diagnosis, if they had one."""
        total = self.confidence_sums.get(self.diagnosis)
        return None if total is None else total / min(self.votes[self.diagnosis], _INITIAL_READING_COUNT)

    def add_reading(self, reading: Mapping[str, Any], seconds: float) -> None:
        """Extend the alarm by its next reading, whose time is `seconds`."""
        self.last, self.last_seconds = _format_time(reading["time"]), seconds
        if reading["status"] == "no_data":
            return
        self.seen, self.seen_seconds = self.last, seconds
        if reading["status"] not in ABNORMAL_STATUSES:
            return
        if not self.deviations or sum(self.votes.values()) < _INITIAL_READING_COUNT:
            self._update_deviations(reading["deviations"], reading["score"] or 0.0)
        name = reading["label"] if reading["status"] == "fault" else "unknown"
        self.votes[name] = self.votes.get(name, 0) + 1
        if self.votes[name] <= _INITIAL_READING_COUNT and pd.notna(reading["confidence"]):
            self.confidence_sums[name] = self.confidence_sums.get(name, 0.0) + reading["confidence"]

    def _update_deviations(self, deviations: Deviations, score: float) -> None:
        """Update `extremes`, `peak` and `deviations` with a reading's deviations and score."""
        self.extremes = self.deviations | self.extremes  # A format 1 journal has no extremes.
        for tag, new in deviations.items():
            self.extremes[tag] = max(self.extremes.get(tag, dict(new)), dict(new), key=_compute_residual)
        # The peak selects only the tags: it may be an abrupt recovery, whose values are almost normal.
        tags = self.deviations
        if not tags or score > self.peak:
            self.peak, tags = score, deviations
        self.deviations = {tag: _round_deviation(**self.extremes[tag]) for tag in tags}


@dataclass
class AlarmTracker:
    """Groups a stream of readings into alarms.

    A reading's `alarm` stays true during a gap in the data. After `LONG_GAP_SECONDS`, the tracker ends the
    alarm at its last data, and starts a new one only if an abnormal reading follows.

    Attributes:
        current: The alarm in progress, confirmed or not. It may be resumed from an earlier run.
    """

    current: Alarm | None = None

    @property
    def active(self) -> Alarm | None:
        """The current alarm, if an abnormal reading has confirmed it."""
        return self.current if self.current and self.current.votes else None

    def add_reading(self, reading: Mapping[str, Any]) -> Alarm | None:
        """Process the next reading, and return the alarm that ended before it, if one did.

        A reading with a late or repeated time is ignored unless it is abnormal.
        """
        if reading["time"] is None or reading["time"] is pd.NaT:
            return None
        seconds = convert_to_seconds(reading["time"])
        alarm = self.current
        if reading["status"] == "no_data":
            if alarm and reading["alarm"] and seconds > alarm.seen_seconds:
                alarm.add_reading(reading, seconds)
            return None

        ended = None
        if alarm and seconds <= alarm.seen_seconds:
            if not (reading["alarm"] and reading["status"] in ABNORMAL_STATUSES):
                return None
            ended = self.end_alarm(at_last_data=True)  # The clock was set back.
        elif alarm and (not reading["alarm"] or reading["status"] == "warming_up"):
            is_row_number = isinstance(reading["time"], Integral)
            is_long_gap = not is_row_number and seconds - alarm.seen_seconds > LONG_GAP_SECONDS
            if is_long_gap or not reading["alarm"]:
                ended = self.end_alarm(at_last_data=is_long_gap or alarm.last_seconds >= seconds)
        if reading["alarm"]:
            self.current = self.current or Alarm.from_start_time(reading["time"])
            self.current.add_reading(reading, seconds)
        return ended

    def end_alarm(self, at_last_data: bool) -> Alarm | None:
        """End the current alarm, and return it if confirmed. `at_last_data` trims readings without data."""
        alarm, self.current = self.active, None
        if alarm:
            alarm.ended = True
            if at_last_data:
                alarm.last, alarm.last_seconds = alarm.seen, alarm.seen_seconds
        return alarm


def iterate_alarm_readings(readings: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield the rows of `readings` that can start, change or end an alarm."""
    is_alarm = readings["alarm"].to_numpy(dtype=bool)
    # Of a segment without an alarm, only the first and the last row that have data matter.
    rows = np.flatnonzero(is_alarm | (readings["status"] != "no_data").to_numpy())
    padded = np.r_[True, is_alarm[rows], True]
    selected = readings.iloc[rows[padded[:-2] | padded[1:-1] | padded[2:]]]
    for cells in selected.itertuples(index=False, name=None):
        yield dict(zip(readings.columns, cells))


def find_alarms(readings: pd.DataFrame) -> list[Alarm]:
    """Return the alarms in a DataFrame from `Model.predict`, in order. The last one may still be active."""
    tracker = AlarmTracker()
    alarms = [alarm for alarm in map(tracker.add_reading, iterate_alarm_readings(readings)) if alarm]
    return [*alarms, tracker.active] if tracker.active else alarms
