"""The alarm log's SQLite journal. It backs the CSV file, which users may lock or save from an old copy."""

import json
import math
import sqlite3
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from wcnn.monitoring.alarm_log.alarm_events import Alarm, is_dated

_FORMAT_VERSION = 2
MAX_FINGERPRINTS = 100_000  # The oldest are deleted beyond this count, which bounds the file's size.
_SCORE_TOLERANCE = 1e-4  # relative; chunking changes a score by rounding only

_SCHEMA = (
    "CREATE TABLE alarms (number INTEGER PRIMARY KEY, id TEXT UNIQUE, start REAL, last REAL, alarm TEXT)",
    "CREATE INDEX alarms_by_last ON alarms (last)",
    # The time, strongest tag, value and score of each reading in an alarm, by which a replay is recognized.
    "CREATE TABLE fingerprints (alarm_id TEXT, seconds REAL, tag TEXT, value REAL, score REAL)",
    "CREATE INDEX fingerprints_by_time ON fingerprints (alarm_id, seconds)",
    # The rows that `evaluate` wrote, and may therefore replace.
    "CREATE TABLE evaluated_rows (signature TEXT)",
)


def get_journal_path(log_path: Path) -> Path:
    """Return the path of the journal of the alarm log at `log_path`."""
    return log_path.with_name(f".{log_path.name}.journal")


def _get_score(reading: Mapping[str, Any]) -> float:
    """Return the reading's score, or 0 for None and NaN."""
    score = reading["score"]
    return 0.0 if score is None or math.isnan(score) else float(score)


class AlarmJournal:
    """Stores the alarms of the log at `log_path`, in the order of their raising. I/O raises sqlite3.Error."""

    def __init__(self, log_path: Path) -> None:
        self._database = sqlite3.connect(get_journal_path(log_path), check_same_thread=False)
        self.close = weakref.finalize(self, self._database.close)
        self._pending_alarms: dict[str, Alarm] = {}
        self._pending_fingerprints: deque[tuple[Any, ...]] = deque(maxlen=MAX_FINGERPRINTS)
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        if version > _FORMAT_VERSION:
            raise sqlite3.DatabaseError(
                f"the journal has format {version}, and this wcnn reads {_FORMAT_VERSION}"
            )
        if version < _FORMAT_VERSION:
            self._migrate_schema()

    def _migrate_schema(self) -> None:
        """Create the tables in one transaction, with the alarms of a format 1 journal if there is one."""
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")
            self._database.execute("CREATE TABLE IF NOT EXISTS alarms (number, alarm)")
            alarms = list(self.iterate_newest_first())
            self._database.execute("DROP TABLE alarms")
            for statement in _SCHEMA:
                self._database.execute(statement)
            self._insert_alarms(reversed(alarms))
            self._database.execute(f"PRAGMA user_version = {_FORMAT_VERSION}")

    def _insert_alarms(self, alarms: Iterable[Alarm]) -> None:
        for alarm in alarms:
            last = alarm.last_seconds if alarm.ended else alarm.seen_seconds
            self._database.execute(
                "INSERT INTO alarms (id, start, last, alarm) VALUES (?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET last = excluded.last, alarm = excluded.alarm",
                (alarm.id, alarm.start_seconds, last, json.dumps(vars(alarm))),
            )

    def enqueue_alarm(self, alarm: Alarm) -> None:
        """Queue a new or changed alarm for `commit_queued`."""
        self._pending_alarms[alarm.id] = alarm

    def enqueue_fingerprint(self, alarm: Alarm, reading: Mapping[str, Any], seconds: float) -> None:
        """Queue the fingerprint of one of `alarm`'s readings, whose time is `seconds`."""
        tag = next(iter(reading["deviations"]), None)
        value = None if tag is None else float(reading["deviations"][tag]["value"])
        self._pending_fingerprints.append((alarm.id, seconds, tag, value, _get_score(reading)))

    def commit_queued(self) -> None:
        """Write the queued alarms and fingerprints in one transaction. After an error they stay queued."""
        if not self._pending_alarms:
            return
        with self._database:
            self._insert_alarms(self._pending_alarms.values())
            self._database.executemany(
                "INSERT INTO fingerprints VALUES (?, ?, ?, ?, ?)", self._pending_fingerprints
            )
            self._database.execute(
                "DELETE FROM fingerprints WHERE rowid <= (SELECT max(rowid) FROM fingerprints) - ?",
                (MAX_FINGERPRINTS,),
            )
        self._pending_alarms.clear()
        self._pending_fingerprints.clear()

    def delete_all(self) -> None:
        """Delete the rows of all tables."""
        with self._database:
            for table in ("alarms", "fingerprints", "evaluated_rows"):
                self._database.execute(f"DELETE FROM {table}")

    def has_id(self, alarm_id: str) -> bool:
        """Return whether a committed or queued alarm has `alarm_id`."""
        query = "SELECT 1 FROM alarms WHERE id = ?"
        return alarm_id in self._pending_alarms or bool(self._database.execute(query, (alarm_id,)).fetchall())

    def iterate_newest_first(self) -> Iterator[Alarm]:
        """Yield the committed alarms lazily, the newest first."""
        for (fields,) in self._database.execute("SELECT alarm FROM alarms ORDER BY number DESC"):
            yield Alarm(**json.loads(fields))

    def find_matches(self, reading: Mapping[str, Any], seconds: float) -> list[Alarm]:
        """Return the committed alarms that already contain `reading`, whose time is `seconds`."""
        query = "SELECT alarm FROM alarms WHERE last >= ?1 AND start <= ?1"
        alarms = [Alarm(**json.loads(fields)) for (fields,) in self._database.execute(query, (seconds,))]
        return [alarm for alarm in alarms if self._has_reading(alarm, reading, seconds)]

    def _has_reading(self, alarm: Alarm, reading: Mapping[str, Any], seconds: float) -> bool:
        """Return whether `reading` matches the fingerprint that `alarm` has at time `seconds`.

        A time alone identifies no sample: row numbers and elapsed times restart, and clocks are set back.
        """
        deviations = reading["deviations"]
        fingerprints = self._database.execute(
            "SELECT seconds, tag, value, score FROM fingerprints WHERE alarm_id = ? AND seconds <= ? "
            "ORDER BY seconds DESC LIMIT 1",
            (alarm.id, seconds),
        ).fetchall()
        if not fingerprints:  # The alarm is of format 1, or its fingerprints have been deleted.
            return is_dated(alarm.start) or not alarm.deviations.keys().isdisjoint(deviations)
        logged_seconds, tag, value, score = fingerprints[0]
        is_same_value = tag is None or (tag in deviations and deviations[tag]["value"] == value)
        # Dated samples may be replayed through another model. Without dates, only the score distinguishes
        # two runs in which a tag saturates.
        is_same_score = math.isclose(score, _get_score(reading), rel_tol=_SCORE_TOLERANCE)
        return logged_seconds == seconds and is_same_value and (is_same_score or is_dated(alarm.start))

    def get_evaluated_rows(self) -> set[str]:
        """Return the signatures of the rows that `evaluate` may replace: none in a monitor's log."""
        query = "SELECT signature FROM evaluated_rows WHERE NOT EXISTS (SELECT 1 FROM alarms)"
        return {signature for (signature,) in self._database.execute(query)}

    def set_evaluated_rows(self, signatures: Iterable[str]) -> None:
        """Store the `signatures` of the rows that `evaluate` wrote, in place of the earlier ones."""
        with self._database:
            self._database.execute("DELETE FROM evaluated_rows")
            self._database.executemany("INSERT INTO evaluated_rows VALUES (?)", zip(signatures))
