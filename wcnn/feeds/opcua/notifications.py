"""Conversion of OPC UA data change notifications to `Value`s."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from asyncua import ua

from wcnn.data.streaming.long_reader import Value

_MIN_VALID_TIME = datetime(1971, 1, 1, tzinfo=UTC)  # Devices without a clock count from 1601 or 1970.
_MAX_TIME = datetime.max.replace(tzinfo=UTC)
_TIME_STEP = timedelta(milliseconds=1)
# The bits of a status code (Part 4, StatusCode).
_CODE_MASK = 0xFFFF0000
_SEVERITY_MASK = 0xC0000000  # set for uncertain and bad
_OVERFLOW_BITS = 0x0480  # the info type DataValue, and Overflow
_SEMANTICS_CHANGED_BIT = 0x4000


class ChangeParser:
    """Converts one subscription's data changes, and collects them until `pop_values`.

    Values keep the server's timestamps if `uses_source_time`, and get their arrival time otherwise.
    `period` is the model's sample period in seconds. `warn` receives each problem that a change reports.
    """

    def __init__(self, uses_source_time: bool, period: float, warn: Callable[[str], None]) -> None:
        self.values: list[Value] = []
        self._uses_source_time = uses_source_time
        self._period = timedelta(seconds=period)
        self._warn = warn
        self._last_times: dict[str, datetime] = {}
        self._last_change: datetime | None = None
        self._last_popped_time: datetime | None = None

    def add_change(self, tag: str, data: ua.DataValue, arrival: datetime, is_stored: bool = False) -> None:
        """Add a tag's next change of value or status, or with `is_stored` its current value of any age."""
        status = 0 if data.StatusCode is None else data.StatusCode.value
        is_good = not status & _SEVERITY_MASK
        number = data.Value.Value if is_good and data.Value is not None else None
        if not isinstance(number, int | float | str | None):
            self._warn(f"sends a {type(number).__name__} for {tag}, which is read as missing")
            number = None
        stamps = (data.SourceTimestamp, data.ServerTimestamp) if self._uses_source_time else ()
        timestamp = next((stamp for stamp in stamps if stamp and stamp > _MIN_VALID_TIME), arrival)
        value = Value(tag, number, timestamp, is_stored=True)
        if not is_stored:
            is_untimed = not is_good and data.SourceTimestamp is None and self._uses_source_time
            value = self._order_change(value, is_untimed)
        if value.is_stored and not is_good:
            self._warn(f"reports {ua.StatusCode(ua.UInt32(status & _CODE_MASK)).name} for {tag}")
        if status & _SEMANTICS_CHANGED_BIT:
            self._warn(f"changed the unit or range of {tag}. Check that the model still fits")
        if status & _OVERFLOW_BITS == _OVERFLOW_BITS:
            self._mark_lost_values(value)
        self.values.append(value)

    def pop_values(self) -> list[Value]:
        """Remove and return the values in time order, initial ones first. A server groups them by tag."""
        values, self.values = self.values, []
        values.sort(key=lambda value: (not value.is_stored, value.time or _MAX_TIME))
        if values and not values[-1].is_stored:
            self._last_popped_time = values[-1].time
        return values

    def _mark_lost_values(self, successor: Value) -> None:
        """Make a tag missing up to the value that follows a queue overflow, instead of forward-filled."""
        self._warn(f"discarded values of {successor.tag}: its queue overflowed")
        if self._last_popped_time is not None and not successor.is_stored:
            start = self._last_popped_time + self._period
            if start < successor.time:
                self.values.append(Value(successor.tag, None, start))

    def _order_change(self, value: Value, is_untimed: bool) -> Value:
        """Return `value` as a live value with a usable time, unless it is its tag's initial value."""
        tag, number, timestamp = value[:3]
        previous = self._last_times.get(tag)
        self._last_times[tag] = timestamp
        if previous is None:  # The first notification has the current value, of any age.
            return value
        if timestamp == previous or is_untimed:
            # The change has no new source timestamp, so order it just after the last change of any tag.
            if self._last_change is None and self._uses_source_time:
                return Value(tag, number, None, is_stored=True)
            timestamp = (self._last_change or timestamp) + _TIME_STEP
        self._last_change = timestamp
        return Value(tag, number, timestamp)
