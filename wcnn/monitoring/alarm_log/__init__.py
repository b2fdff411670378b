"""The alarm log: a CSV table of alarms, and the SQLite journal behind it."""

from wcnn.monitoring.alarm_log.log import AlarmLog

__all__ = ["AlarmLog"]
