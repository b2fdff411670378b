"""Detection of overdue readings, and extrapolation of a feed's time between arrivals."""

import math

from wcnn.data.streaming.timestamp_parser import DisplayTime, to_display_time

_MAX_OVERDUE_COUNT = 1000  # per call, as after the machine was suspended


class TimeoutTracker:
    """Counts the periods that have passed without a reading. Callers pass `now`, from a monotonic clock."""

    def __init__(self) -> None:
        self._display_time: DisplayTime = None  # of the last timed reading
        self._seconds = math.nan
        self._reading_arrival: float | None = None  # `now` of the first call after the last reading
        self._reported_count = 0
        self._newest_time: float | None = None
        self._newest_arrival = -math.inf
        self._was_disconnected = False

    def record_reading(self, time: DisplayTime, seconds: float) -> None:
        """Restart the timeout after a reading. `seconds` is NaN if it had no time."""
        self._reading_arrival = None
        self._reported_count = 0
        if not math.isnan(seconds):
            self._display_time, self._seconds = time, seconds

    def record_arrival(self) -> None:
        """Record that the feed has delivered data."""
        self._was_disconnected = False

    def is_listening(self, is_connected: bool) -> bool:
        """Return whether the feed is connected, and has delivered data since any disconnection."""
        self._was_disconnected |= not is_connected
        return not self._was_disconnected

    def estimate_feed_time(self, now: float, newest_time: float) -> float:
        """Return the feed's `newest_time` plus the time since it arrived. The two clocks need not agree."""
        if newest_time != self._newest_time:
            self._newest_time, self._newest_arrival = newest_time, now
        return newest_time + now - self._newest_arrival

    def pop_overdue_times(self, now: float, period: float, wait: float) -> list[tuple[DisplayTime, float]]:
        """Return the display time and the seconds of each reading that became overdue since the last call."""
        if self._reading_arrival is None:
            self._reading_arrival = now
        period_count = math.floor((now - self._reading_arrival - wait - period / 2) / period)
        first = max(self._reported_count, period_count - _MAX_OVERDUE_COUNT) + 1
        self._reported_count = max(self._reported_count, period_count)
        times = [self._seconds + count * period for count in range(first, period_count + 1)]
        return [(to_display_time(self._display_time, seconds), seconds) for seconds in times]
