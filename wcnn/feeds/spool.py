"""A first-in, first-out queue on disk, for the values that the monitor has not scored yet."""

import pickle
import sqlite3
from typing import Any

_PAGE_BYTES = 4096
_MAX_BYTES = 2**30


class Spool:
    """Stores batches in a private temporary database, which even a killed process does not leave behind.

    SQLite reuses the pages of removed batches. The caller serializes access.
    """

    def __init__(self) -> None:
        self.item_count = 0
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        self._database.execute("PRAGMA journal_mode = MEMORY")  # Removing a batch then needs no disk space.
        self._database.execute(f"PRAGMA max_page_count = {_MAX_BYTES // _PAGE_BYTES}")
        self._database.execute("CREATE TABLE batches (id INTEGER PRIMARY KEY, items BLOB)")

    def __del__(self) -> None:
        self._database.close()

    def push_batch(self, items: list[Any]) -> None:
        """Append a batch. Raise sqlite3.Error if the disk is full, or the spool holds `_MAX_BYTES`."""
        self._database.execute("INSERT INTO batches (items) VALUES (?)", [pickle.dumps(items)])
        self.item_count += len(items)

    def pop_batch(self) -> list[Any]:
        """Remove and return the oldest batch."""
        key, content = self._database.execute("SELECT id, items FROM batches ORDER BY id LIMIT 1").fetchone()
        self._database.execute("DELETE FROM batches WHERE id = ?", [key])
        items = pickle.loads(content)
        self.item_count -= len(items)
        return items
