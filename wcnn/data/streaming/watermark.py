"""The event-time watermark of a feed whose tags are timestamped by different clocks."""

import math
from collections.abc import Sequence

from wcnn.data.streaming.long_reader import ParsedValue

_TOLERANCE_PERIODS = 3
_FORWARD_JUMP_PERIODS = 2  # of pending values, which confirm that the clock jumped forward
_BACKWARD_JUMP_PERIODS = 10  # More than most redelivered messages cover.
_MAX_PENDING_COUNT = 200_000


class FeedClock:
    """Tracks a feed's newest timestamp, and buffers the values that are far from it as pending.

    Pending values are dropped as soon as another value advances the clock, so a device with a wrong clock
    affects only its own tags. If only they keep arriving, as after a gap or a reset, they are accepted.
    Rows are `period` seconds apart, and values may be out of order by `wait` seconds.
    """

    def __init__(self, period: float, wait: float) -> None:
        self.period = period
        self.tolerance = _TOLERANCE_PERIODS * period + wait
        self.newest_time: float | None = None
        self.now = -math.inf  # the newest timestamp plus the time since it arrived
        self.was_set_back = False  # The caller clears it.
        self.dropped_columns: set[int] = set()
        self._pending: list[ParsedValue] = []
        self._min_pending_time = math.inf

    def admit_value(self, value: ParsedValue) -> Sequence[ParsedValue]:
        """Add a value, and return those that can now be used."""
        if self.newest_time is None:
            self.newest_time = value.seconds
        max_time = max(self.newest_time, self.now) + self.tolerance
        if not self.newest_time - self.tolerance <= value.seconds <= max_time:
            return self._add_pending(value, self.newest_time)
        if value.seconds > self.newest_time:
            self.newest_time = value.seconds
            if self._pending:
                self.dropped_columns.update(dropped.column for dropped in self._pop_pending())
        return (value,)

    def flush_pending(self) -> Sequence[ParsedValue]:
        """Return the pending values that follow a gap, at the end of the feed."""
        self._pending = [value for value in self._pending if value.column not in self.dropped_columns]
        if self.newest_time is None or not self._pending or self._min_pending_time < self.newest_time:
            return ()
        return self._accept_pending()

    def _add_pending(self, value: ParsedValue, newest_time: float) -> Sequence[ParsedValue]:
        is_ahead = value.seconds > newest_time
        if self._pending and is_ahead != (self._min_pending_time > newest_time):
            self._pop_pending()
        self._pending.append(value)
        self._min_pending_time = min(self._min_pending_time, value.seconds)
        min_duration = self.period * (_FORWARD_JUMP_PERIODS if is_ahead else _BACKWARD_JUMP_PERIODS)
        if value.seconds - self._min_pending_time >= min_duration or len(self._pending) >= _MAX_PENDING_COUNT:
            self.was_set_back = not is_ahead
            return self._accept_pending()
        return () if is_ahead else (value,)  # A late value may still be its tag's latest.

    def _accept_pending(self) -> list[ParsedValue]:
        max_time = self._pending[-1].seconds + self.tolerance
        accepted = [value for value in self._pop_pending() if value.seconds <= max_time]
        self.newest_time = max(value.seconds for value in accepted)
        self.now = -math.inf
        return accepted

    def _pop_pending(self) -> list[ParsedValue]:
        pending, self._pending = self._pending, []
        self._min_pending_time = math.inf
        return pending
