"""The alarm log's CSV file, which a spreadsheet may open, lock or save at any time."""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from wcnn import filesystem
from wcnn.data.readers.reader import prefix_errors
from wcnn.data.recording import make_natural_sort_key
from wcnn.errors import WcnnError
from wcnn.monitoring.alarm_log.csv_table import AlarmTable, Row
from wcnn.monitoring.alarm_log.sqlite_store import AlarmJournal, get_journal_path


def _read_version(path: Path) -> tuple[int, int, int] | None:
    """Return the inode, size and modification time of `path`, or None if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class AlarmFile:
    """Reads and atomically replaces the CSV file, and detects changes by other programs.

    The methods raise OSError or WcnnError if the file is locked, or is not an alarm log.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = AlarmTable()  # as last read or written
        self._version: tuple[int, int, int] | None = None

    def was_modified(self) -> bool:
        """Return whether the file has changed since it was last read or written."""
        return _read_version(self.path) != self._version

    def read_table(self) -> AlarmTable:
        """Read the file. The table is empty if the file does not exist."""
        version = _read_version(self.path)
        with prefix_errors(str(self.path)):
            self.table = AlarmTable.from_bytes(self.path.read_bytes()) if version else AlarmTable()
        self._version = version
        return self.table

    def write_table(self, table: AlarmTable) -> None:
        """Replace the file with a table that came from `read_table`."""
        _check_unlocked(self.path)  # Replacing a file would bypass its lock.
        with filesystem.stage_output(self.path) as staging_path:
            staging_path.write_bytes(table.to_bytes())
            filesystem.sync_path(staging_path)  # Sync before the check, to keep the race with a save short.
            version = _read_version(staging_path)
            if self.was_modified():
                raise WcnnError(f"{self.path} was saved by another program meanwhile. Try again.")
            if self._version:
                shutil.copymode(self.path, staging_path)  # Operators keep their write permission.
        self.table = table
        self._version = version

    def merge_rows(self, rows: Sequence[Row]) -> None:
        """Add new alarms to the table as last read or written, and update the active ones."""
        _check_unlocked(self.path)
        table = self.table.copy()
        if table.merge_rows(rows):
            self.write_table(table)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raise WcnnError in place of the errors of the alarm log at `path` and of its journal."""
    try:
        yield
    except OSError as error:
        raise WcnnError(f"Cannot write {path}: {error.strerror}. Close it, or name another file.") from error
    except sqlite3.Error as error:
        journal_path = get_journal_path(path)
        raise WcnnError(f"Cannot use {journal_path}: {error}. Delete it, or choose another path.") from error


def check_alarm_file(path: Path) -> None:
    """Raise WcnnError if `path` is locked or is not an alarm log. Call this before a long replay."""
    path = path.expanduser()
    with translate_errors(path):
        AlarmFile(path).read_table()
        _check_unlocked(path)


def _check_unlocked(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.open("r+b").close()


def write_alarms(path: str | Path, rows: Sequence[Row]) -> Path:
    """Write all alarms of an evaluation to the CSV file at `path`, and return the path.

    Existing rows are removed only if the journal lists them as written by an earlier call, and no user has
    annotated them. Raises WcnnError if `path` is not an alarm log, or cannot be written.
    """
    file = AlarmFile(Path(path).expanduser())
    with translate_errors(file.path):
        table = file.read_table()
        filesystem.create_directory(file.path.parent)
        with closing(AlarmJournal(file.path)) as journal:
            if not file.path.exists():
                journal.delete_all()
            evaluated = journal.get_evaluated_rows()
            table.rows = [
                cells
                for cells in table.rows
                if table.has_user_input(cells) or table.get_signature(cells) not in evaluated
            ]
            kept_count = len(table.rows)
            table.merge_rows(table.resolve_ids(rows))
            added = [table.get_signature(cells) for cells in table.rows[kept_count:]]
            table.rows.sort(key=lambda cells: list(map(make_natural_sort_key, table.get_key(cells))))
            file.write_table(table)
            journal.set_evaluated_rows(added)
    return file.path
