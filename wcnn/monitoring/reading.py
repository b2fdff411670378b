"""A reading: the monitor's output for one sample. A tag is a sensor channel, one column of the input."""

import json
from enum import StrEnum
from typing import Any, NamedTuple, Self

import pandas as pd

Deviations = dict[str, dict[str, float]]  # for each tag, its `value` and the `expected` one


class Status(StrEnum):
    """The values of a reading's `status`. Readings contain them as plain strings."""

    WARMING_UP = "warming_up"
    NORMAL = "normal"
    DRIFTED = "drifted"
    FAULT = "fault"
    UNKNOWN = "unknown"
    NO_DATA = "no_data"
    STOPPED = "stopped"


class Result(NamedTuple):
    """A reading's fields except its time. docs/monitoring.md defines them."""

    status: str
    label: str | None
    window_label: str | None
    confidence: float | None
    score: float | None
    alarm: bool
    tags: list[str]
    deviations: Deviations
    missing: list[str]
    undetectable: list[str]

    @classmethod
    def create_undiagnosed(cls, status: Status, alarm: bool, tags: list[str], deviations: Deviations) -> Self:
        """Return a result without a label or a score, with copies of `tags` and `deviations` if `alarm`."""
        tags = list(tags) if alarm else []
        deviations = {tag: dict(pair) for tag, pair in deviations.items()} if alarm else {}
        label = window_label = confidence = score = None
        return cls(status.value, label, window_label, confidence, score, alarm, tags, deviations, [], [])

    def copy_alarm(self, status: Status) -> "Result":
        """Return an undiagnosed result with `status` and this result's alarm, which `STOPPED` clears."""
        alarm = self.alarm and status != Status.STOPPED
        return self.create_undiagnosed(status, alarm, self.tags, self.deviations)

    def to_reading(self, time: Any) -> "Reading":
        """Return the result as a reading at `time`."""
        return Reading(zip(_READING_FIELDS, (time, *self)))


_READING_FIELDS = ("time", *Result._fields)


class Reading(dict[str, Any]):
    """One sample's reading. Its fields are both keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def to_json(self) -> str:
        """Return the reading as one line of JSON, with its time in ISO 8601."""
        time = self["time"]
        return json.dumps(self | {"time": time.isoformat()} if isinstance(time, pd.Timestamp) else self)
