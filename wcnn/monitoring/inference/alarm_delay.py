"""The alarm's on-delay and off-delay, as a state machine."""

from dataclasses import dataclass
from enum import StrEnum

from wcnn.serialization import stored


class AlarmState(StrEnum):
    """Whether the alarm is active, and whether the latest samples disagree with that."""

    INACTIVE = "inactive"
    ON_DELAY = "on-delay"
    ACTIVE = "active"
    OFF_DELAY = "off-delay"


_ACTIVE_STATES = (AlarmState.ACTIVE, AlarmState.OFF_DELAY)
_STEADY_STATES = {False: AlarmState.INACTIVE, True: AlarmState.ACTIVE}  # by `is_abnormal`


@dataclass
class AlarmDelay:
    """Activates after `on_delay` consecutive abnormal samples, and clears after `off_delay` normal ones.

    Attributes:
        delay_count: The samples spent in `ON_DELAY` or `OFF_DELAY` so far.
    """

    on_delay: int
    off_delay: int
    state: AlarmState = stored("state", AlarmState.INACTIVE)
    delay_count: int = stored("delay-count", 0)

    @property
    def is_active(self) -> bool:
        return self.state in _ACTIVE_STATES

    def update(self, is_abnormal: bool, extra_off_delay: int = 0) -> bool:
        """Return whether the alarm is active after one more sample."""
        if self.state == _STEADY_STATES[is_abnormal]:
            return is_abnormal
        was_active = self.is_active
        self.delay_count += 1
        if is_abnormal and not was_active and self.delay_count < self.on_delay:
            self.state = AlarmState.ON_DELAY
            return False
        if was_active and not is_abnormal and self.delay_count < self.off_delay + extra_off_delay:
            self.state = AlarmState.OFF_DELAY
            return True
        self.state = _STEADY_STATES[is_abnormal]
        self.delay_count = 0
        return is_abnormal
