"""The base classes of live sources, whose receiving thread fills a queue."""

import logging
import math
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from wcnn.feeds.spool import Spool

log = logging.getLogger(__name__)

TIMEOUT = 10.0  # seconds for a server to respond
MAX_RETRY_DELAY = 8  # seconds between connection attempts
_MAX_LOGGED_CAUSES = 10  # in one outage
_WARNING_INTERVAL = 3600.0  # seconds before a source repeats a warning
_MAX_WARNING_COUNT = 50  # in that interval
_MEMORY_CAPACITY = 10_000  # queued values
_MAX_LAG = 10.0  # seconds for which a value may be queued without a warning


class Source(ABC):
    """A queue of samples or values, from the receiving thread to the monitor's thread.

    `is_connected` tells whether a new value would be received.
    """

    def __init__(self) -> None:
        self.is_connected = False
        self._items: list[Any] = []
        self._condition = threading.Condition()
        self._has_ended = False
        self._error: BaseException | None = None

    @property
    def has_backlog(self) -> bool:
        """Whether `take_items` has left queued items for its next call."""
        return False

    @property
    def max_tick_time(self) -> float:
        """The monotonic time beyond which the absence of values does not yet mean that nothing changed."""
        return math.inf

    @abstractmethod
    def open(self) -> None:
        """Start receiving. Raise WcnnError if the configuration is wrong."""

    def close(self) -> None:
        """Stop receiving."""
        self.end_stream()

    def put_items(self, items: Sequence[Any]) -> None:
        """Append items to the queue."""
        with self._condition:
            if not self._items:
                self._condition.notify_all()
            self._items += items

    def end_stream(self, error: BaseException | None = None) -> None:
        """Mark the end of the stream. `take_items` raises `error` once the queue is empty."""
        with self._condition:
            self._has_ended = True
            self._error = self._error or error
            self._condition.notify_all()

    def take_items(self, timeout: float) -> list[Any] | None:
        """Remove and return the oldest items, waiting up to `timeout` seconds. Return None at the end."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self.has_backlog or self._has_ended, timeout)
            items = self._pop_items()
            self._condition.notify_all()
            if items or not self._has_ended:
                return items
        if self._error:
            raise self._error
        return None

    def _pop_items(self) -> list[Any]:
        items, self._items = self._items, []
        return items


class IterableSource(Source):
    """A source that reads an iterable of batches in a thread, since the iterable may block.

    The thread waits for the monitor after each batch, which bounds memory.
    """

    def __init__(self, batches: Iterable[Sequence[Any]]) -> None:
        super().__init__()
        self._batches = batches

    def open(self) -> None:
        self.is_connected = True
        threading.Thread(target=self._read_batches, name="wcnn-feed", daemon=True).start()

    def _read_batches(self) -> None:
        try:
            for batch in self._batches:
                with self._condition:
                    self._condition.wait_for(lambda: not self._items or self._has_ended)
                    self.put_items(batch)
                if self._has_ended:
                    break
        except BaseException as error:
            self.end_stream(error)
        self.end_stream()


class NetworkSource(Source):
    """A source whose receiving thread never waits for the monitor. A backlog is spooled to disk.

    Backpressure would lose values: a server closes an unresponsive session, and its own queues are short.
    """

    def __init__(self) -> None:
        super().__init__()
        self._spool = Spool()  # Its items are older than `_items`.
        self._oldest_arrival = 0.0  # of `_items`, by the monotonic clock
        self._is_behind = False
        self._warnings: set[str] = set()
        self._warning_reset_time = 0.0

    @property
    def has_backlog(self) -> bool:
        return self._spool.item_count > 0

    def put_items(self, items: Sequence[Any]) -> None:
        with self._condition:
            if not self._items:
                self._oldest_arrival = time.monotonic()
            super().put_items(items)
            if len(self._items) >= _MEMORY_CAPACITY:
                self._spool_items()
            if not self._is_behind:
                self._check_lag()

    def log_warning(self, message: str) -> None:
        """Log a warning from the receiving thread, at most once in `_WARNING_INTERVAL`."""
        if (now := time.monotonic()) > self._warning_reset_time:
            self._warnings.clear()
            self._warning_reset_time = now + _WARNING_INTERVAL
        if message not in self._warnings and len(self._warnings) < _MAX_WARNING_COUNT:
            self._warnings.add(message)
            log.warning("%s", message)

    def _spool_items(self) -> None:
        items = super()._pop_items()
        try:
            self._spool.push_batch(items)
        except sqlite3.Error as error:
            log.warning("%d values are lost: the backlog's temporary file failed (%s).", len(items), error)

    def _pop_items(self) -> list[Any]:
        self._check_lag()
        return self._spool.pop_batch() if self.has_backlog else super()._pop_items()

    def _check_lag(self) -> None:
        """Log when the monitor falls behind the feed, and when it has caught up."""
        lag = time.monotonic() - self._oldest_arrival if self._items else 0
        is_behind = self.has_backlog or lag > _MAX_LAG
        if is_behind and not self._is_behind:
            count = self._spool.item_count + len(self._items)
            log.warning("The monitor is behind its feed: %d values are queued, and readings are late.", count)
        elif self._is_behind and not is_behind:
            log.info("The monitor has caught up with its feed.")
        self._is_behind = is_behind


class ConnectionTracker:
    """Logs each connection to `server`, and each distinct cause of failure once per outage.

    A fatal failure of the first attempt is stored in `fatal_error` instead, for the caller to raise.
    """

    def __init__(self, server: str) -> None:
        self.first_attempt_done = threading.Event()
        self.fatal_error: str | None = None
        self._server = server
        self._logged_causes: set[str] = set()

    def record_failure(self, cause: str, is_fatal: bool) -> None:
        """Record that the connection was lost, or could not be established."""
        if self.fatal_error:
            return
        if is_fatal and not self.first_attempt_done.is_set():
            self.fatal_error = cause
        elif cause not in self._logged_causes and len(self._logged_causes) < _MAX_LOGGED_CAUSES:
            self._logged_causes.add(cause)
            log.warning("No connection to %s: %s. Retrying.", self._server, cause.rstrip("."))
        self.first_attempt_done.set()

    def record_connection(self) -> None:
        """Record that the connection is established, which ends the outage."""
        self._logged_causes.clear()
        log.info("Connected to %s.", self._server)
        self.first_attempt_done.set()
