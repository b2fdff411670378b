"""The alarm log: a CSV file with a row for each alarm, which operators annotate in its `verdict` column."""

import logging
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import pandas as pd

from wcnn.data.recording import format_names
from wcnn.errors import WcnnError
from wcnn.monitoring.alarm_log import alarm_events
from wcnn.monitoring.alarm_log.alarm_events import Alarm, AlarmTracker
from wcnn.monitoring.alarm_log.csv_file import AlarmFile, translate_errors
from wcnn.monitoring.alarm_log.csv_table import Row, format_alarm_row
from wcnn.monitoring.alarm_log.sqlite_store import AlarmJournal
from wcnn.monitoring.persistence.locked_file import WriterLock

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0  # between checks of whether another program has saved the file


class AlarmLog:
    """Keeps a CSV file of alarms up to date. docs/alarms.md describes the file.

    Record readings before the monitor's state is saved. A crash between the two then only repeats readings,
    and recording is idempotent. Use a `with` block, or `close`, to get an error if alarms remain unwritten.

    Args:
        path: The CSV file. An existing log is continued. Within one process, the newest `AlarmLog` on a file
            takes over its lock.

    Raises:
        WcnnError: `path` is not an alarm log, cannot be written, or is in use by another process.

    Example:
        >>> with AlarmLog("alarms.csv") as alarms:
        ...     alarms.record([monitor.update(sample)])
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.is_dir():
            raise WcnnError(f"{self.path} is a directory. Name a CSV file for the alarms.")
        self._file = AlarmFile(self.path)
        self._unwritten: dict[str, Row] = {}  # by id
        self._active_row: Row | None = None  # as last queued for the file
        self._replayed: Alarm | None = None  # a logged alarm whose readings are being replayed
        self._previous_reading: tuple[float, bool] | None = None  # `seconds` and `alarm` of the last reading
        self._errors: dict[str, str] = {}  # the current error message by component: "file" or "journal"
        self._next_poll_time = 0.0
        self._is_reconciled = False  # whether `_find_missing_rows` has run since the file was modified
        # A program that has the file open may also lock it against reading.
        with translate_errors(self.path), suppress(PermissionError):
            self._file.read_table()
        self._lock = WriterLock(self.path)
        try:
            with translate_errors(self.path):
                self._open_journal()
        except BaseException:
            self._lock.close()
            raise
        self._lock.take_ownership()
        self._write_file()

    def _open_journal(self) -> None:
        """Open the journal, and resume the alarm that was active when the log was last written."""
        self._journal = AlarmJournal(self.path)
        if not self.path.exists() or not self.path.stat().st_size:
            self._journal.delete_all()
            self._file.write_table(self._file.table)
        newest = next(self._journal.iterate_newest_first(), None)
        self._tracker = AlarmTracker(newest if newest and not newest.ended else None)
        # An active alarm that is in the file, but has no journal entry.
        self._unjournaled = None if newest else self._file.table.find_active_alarm()
        self._last_identified = self._tracker.current or self._unjournaled  # the last alarm that got its id

    def record(self, readings: Iterable[Mapping[str, Any]] | pd.DataFrame) -> None:
        """Update the log with the next readings. If the file cannot be written, warn and retry later.

        Args:
            readings: From `Monitor`, or a DataFrame from `Model.predict`.

        Raises:
            WcnnError: This log was closed or taken over.
        """
        self._lock.check_owner()
        if isinstance(readings, pd.DataFrame):
            readings = alarm_events.iterate_alarm_readings(readings)
        for reading in readings:
            if reading["status"] != "no_data":
                self._add_reading(reading, alarm_events.convert_to_seconds(reading["time"]))
            elif self._tracker.current:
                self._tracker.add_reading(reading)
                self._enqueue_alarm(self._tracker.active)
        active = self._tracker.active
        row = format_alarm_row(active) if active else None
        if row and row != self._active_row:
            self._unwritten[row["id"]] = row
        self._active_row = row
        self._commit_journal()
        if self._unwritten or time.monotonic() >= self._next_poll_time:
            self._write_file()

    def close(self) -> None:
        """Write what is pending, and release the file. Leaving a `with` block does this too.

        Raises:
            WcnnError: Some alarms could not be written to the file. The message lists them.
        """
        is_open = self._lock.is_open
        try:
            if is_open:
                self._commit_journal()
                self._write_file()
        finally:
            self._journal.close()
            self._lock.close()
        if is_open and self._unwritten:
            starts = format_names(row["start"] for row in self._unwritten.values())
            remedy = (
                "List them with `wcnn evaluate --alarms`."
                if "journal" in self._errors
                else "The next monitor on this log writes them."
            )
            raise WcnnError(
                f"The alarms from {starts} are missing or incomplete in {self.path}. {remedy} "
                f"Cause: {self._errors['file']}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_reading(self, reading: Mapping[str, Any], seconds: float) -> None:
        """Add a reading that has data, at time `seconds`, unless it is a replay of a logged one."""
        # Resume the `_unjournaled` alarm, unless the readings start before it and so raise it again.
        if self._unjournaled and seconds > self._unjournaled.start_seconds:
            self._tracker.current = self._unjournaled
        self._unjournaled = None
        previous_seconds, was_active = self._previous_reading or (seconds, True)
        self._previous_reading = (seconds, reading["alarm"])
        if seconds <= previous_seconds:
            self._commit_journal()  # The readings to match may still be queued.
        is_raised = reading["alarm"] and not was_active and seconds > previous_seconds
        active = self._tracker.active
        is_continuation = was_active and active and active.seen_seconds == previous_seconds < seconds
        may_be_replay = reading["alarm"] and not is_continuation
        self._replayed = self._match_replay(reading, seconds, is_raised) if may_be_replay else None
        if self._replayed:
            return
        if is_raised:
            self._enqueue_alarm(self._tracker.end_alarm(at_last_data=True))
        if not reading["alarm"] and not self._tracker.current:
            return
        self._enqueue_alarm(self._tracker.add_reading(reading))
        active = self._tracker.active
        if active and reading["alarm"] and active.seen_seconds == seconds:
            self._assign_id(active)
            self._enqueue_alarm(active)
            self._journal.enqueue_fingerprint(active, reading, seconds)

    def _match_replay(self, reading: Mapping[str, Any], seconds: float, is_raised: bool) -> Alarm | None:
        """Return the logged alarm to which `reading` belongs, if there is one."""
        if self._replayed and self._replayed.start_seconds <= seconds <= self._replayed.seen_seconds:
            return self._replayed
        with self._suppress_errors("journal"):
            for alarm in self._journal.find_matches(reading, seconds):
                # Without dates a replay begins at the first row, so its alarms start at the same rows.
                if alarm_events.is_dated(alarm.start) or not is_raised or alarm.start_seconds == seconds:
                    return alarm
        return None

    def _assign_id(self, alarm: Alarm) -> None:
        """Increment the `occurrence` of a new alarm until no other alarm has its id."""
        if alarm is self._last_identified:
            return
        self._last_identified = alarm
        with self._suppress_errors("journal"):
            while self._journal.has_id(alarm.id) or self._file.table.has_conflict(format_alarm_row(alarm)):
                alarm.occurrence += 1

    def _enqueue_alarm(self, alarm: Alarm | None) -> None:
        if alarm:
            self._journal.enqueue_alarm(alarm)
            if alarm.ended:
                self._unwritten[alarm.id] = format_alarm_row(alarm)

    def _commit_journal(self) -> None:
        with self._suppress_errors("journal"):
            self._journal.commit_queued()
            self._errors.pop("journal", None)

    def _write_file(self) -> None:
        self._next_poll_time = time.monotonic() + _POLL_SECONDS
        with self._suppress_errors("file"):
            if not self._is_reconciled or self._file.was_modified():
                self._is_reconciled = False
                self._unwritten = self._find_missing_rows() | self._unwritten
                self._is_reconciled = True
            if self._unwritten:
                self._file.merge_rows(list(self._unwritten.values()))
                self._unwritten = {}
            self._errors.pop("file", None)

    def _find_missing_rows(self) -> dict[str, Row]:
        """Return by id the journal's alarms since the newest one in the file, including that one.

        The file lacks rows if it was locked, or if it was saved from an old copy.
        """
        table = self._file.read_table()
        active = self._tracker.active
        if not self.path.exists():  # A user moved or deleted the file, so the old rows are not restored.
            return {active.id: format_alarm_row(active)} if active else {}
        keys = set(map(table.get_key, table.rows))
        rows = []
        with self._suppress_errors("journal"):
            for alarm in self._journal.iterate_newest_first():
                rows.append(format_alarm_row(alarm))
                if ("", alarm.id) in keys:
                    break
        return {row["id"]: row for row in reversed(rows)}

    @contextmanager
    def _suppress_errors(self, component: str) -> Iterator[None]:
        """Suppress I/O errors, which must not stop the monitor. Warn once, until `component` recovers."""
        try:
            yield
        except (OSError, sqlite3.Error, WcnnError) as error:
            if component not in self._errors:
                log.warning("Cannot write the alarm log's %s, and will retry: %s", component, error)
            self._errors[component] = str(error)
