"""A live source that subscribes to an OPC UA server. It browses and reads, and never writes."""

import asyncio
import logging
import math
import os
import threading
import time
from contextlib import suppress

from asyncua import Client, ua
from asyncua.client.ua_client import UaClientState

from wcnn.data.recording import format_names
from wcnn.errors import WcnnError
from wcnn.feeds.address import Address
from wcnn.feeds.config import FeedConfig
from wcnn.feeds.opcua.nodes import NodeFinder
from wcnn.feeds.opcua.security import ClientSecurity
from wcnn.feeds.opcua.subscription import LIFETIME, Subscription
from wcnn.feeds.source import MAX_RETRY_DELAY, TIMEOUT, ConnectionTracker, NetworkSource
from wcnn.monitoring.streaming.row_assembler import resolve_wait

log = logging.getLogger(__name__)
# asyncua logs a traceback for each lost connection, which Python would print if it had no handler.
logging.getLogger("asyncua").addHandler(logging.NullHandler())

_POLL_INTERVAL = 0.25  # seconds between checks of the connection
_REBROWSE_INTERVAL = 300.0  # seconds between searches for missing nodes
_MISSING_NODE_STATUS = "BadNodeIdUnknown"
_FATAL_STATUS_PREFIXES = ("BadUserAccessDenied", "BadIdentityToken", "BadCertificate", "BadSecurity")


class OpcUaSource(NetworkSource):
    """Subscribes to the node of each of the model's `tags`. `period` is its sample period in seconds.

    After a lost connection it resumes the session, whose subscription has queued the changes (Part 4, 6.7).
    If the server no longer has that, it starts a new session.
    """

    def __init__(self, address: Address, tags: list[str], config: FeedConfig, period: float) -> None:
        super().__init__()
        self._address = address
        self._tags = tags
        self._uses_source_time = config.time == "source"
        self._period = period
        self._wait = resolve_wait(config.wait_seconds, period)
        self._finder = NodeFinder(config.get_tag_mapping(tags), config.root)
        self._security = ClientSecurity(address, config)
        self._connection = ConnectionTracker(str(address))
        self._subscription: Subscription | None = None
        self._retry_delay = 1.0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_event_loop, name="wcnn-opcua", daemon=True)

    @property
    def max_tick_time(self) -> float:
        # A link may fail silently. Rows are forward-filled only as far as the server's last message confirms.
        if self.is_connected and self._subscription:
            return self._subscription.last_message_time + self._wait
        return math.inf

    def open(self) -> None:
        self._task = self._loop.create_task(self._keep_connected())
        self._thread.start()
        self._connection.first_attempt_done.wait()
        if self._connection.fatal_error:
            self.close()
            raise WcnnError(f"Cannot use {self._address}: {self._connection.fatal_error}.")

    def close(self) -> None:
        super().close()
        with suppress(RuntimeError):  # The loop is already closed.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(TIMEOUT)

    def _run_event_loop(self) -> None:
        async def wait_for_task() -> None:
            await self._task

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner, suppress(asyncio.CancelledError):
                runner.run(wait_for_task())
        finally:
            self._connection.first_attempt_done.set()

    async def _keep_connected(self) -> None:
        while not self._has_ended:
            try:
                await self._run_session()
            except Exception as error:  # asyncua has no common base for server and network errors.
                self._connection.record_failure(*_describe_error(error))
            if self._connection.fatal_error:
                return
            await asyncio.sleep(self._retry_delay)
            self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_DELAY)

    async def _run_session(self) -> None:
        client = Client(
            str(self._address),
            timeout=TIMEOUT,
            watchdog_intervall=TIMEOUT,
            auto_reconnect=True,
            reconnect_max_delay=MAX_RETRY_DELAY,
        )
        client.name = client.description = "wcnn"
        client.session_timeout = 1000 * LIFETIME
        client.connection_lost_callback = self._handle_connection_loss
        await self._security.configure_client(client)
        subscription = self._subscription = Subscription(
            client, self, str(self._address), self._uses_source_time, self._period, self._wait
        )
        async with client:
            try:
                await self._maintain_subscription(client, subscription)
            finally:
                self.is_connected = False
                subscription.flush_values()

    async def _maintain_subscription(self, client: Client, subscription: Subscription) -> None:
        await subscription.start()
        missing = await self._subscribe_tags(client, subscription, self._tags)
        self._record_connection()
        rebrowse_time = time.monotonic() + _REBROWSE_INTERVAL
        while not self._has_ended:
            await asyncio.sleep(_POLL_INTERVAL)
            if not self.is_connected:
                await _wait_for_reconnection(client)
                await subscription.resume()
                self._record_connection()
            elif subscription.has_timed_out():
                client.uaclient.notify_transport_lost()
            elif missing and time.monotonic() > rebrowse_time:
                missing = await self._subscribe_tags(client, subscription, missing)
                rebrowse_time = time.monotonic() + _REBROWSE_INTERVAL

    def _record_connection(self) -> None:
        self._retry_delay = 1.0
        self.is_connected = True
        self._connection.record_connection()

    async def _handle_connection_loss(self, error: Exception) -> None:
        if self.is_connected:
            self.is_connected = False
            self._connection.record_failure(*_describe_error(error))

    async def _subscribe_tags(self, client: Client, subscription: Subscription, tags: list[str]) -> list[str]:
        """Monitor `tags`, and return those whose values will be missing. At start-up, raise instead."""
        nodes = await self._finder.find_nodes(client, tags)
        failures = {tag: _MISSING_NODE_STATUS for tag in tags if tag not in nodes}
        failures |= await subscription.add_items(nodes)
        if failures:
            cause = _describe_failures(failures)
            if len(failures) == len(self._tags) or not self._connection.first_attempt_done.is_set():
                raise WcnnError(cause)
            log.warning("Some tags are missing on %s: %s.", self._address, cause)
        return list(failures)


async def _wait_for_reconnection(client: Client) -> None:
    """Wait until asyncua has reconnected. Raise TimeoutError once the session has expired."""
    deadline = time.monotonic() + LIFETIME
    while client.state is not UaClientState.CONNECTED:
        if time.monotonic() > deadline:
            raise TimeoutError("the session expired, so the outage's values are lost")
        await asyncio.sleep(_POLL_INTERVAL)


def _describe_failures(status_by_tag: dict[str, str]) -> str:
    """Return a clause for each status with which tags could not be monitored."""
    clauses = []
    for status in dict.fromkeys(status_by_tag.values()):
        names = format_names(tag for tag, name in status_by_tag.items() if name == status)
        if status == _MISSING_NODE_STATUS:
            clauses.append(f"it has no readable node for {names} (set `tags` or `root` in the feed config)")
        else:
            clauses.append(f"it rejected the monitoring of {names} with {status}")
    return "; ".join(clauses)


def _describe_error(error: Exception) -> tuple[str, bool]:
    """Return a short description of an error, and whether the user must fix it."""
    if isinstance(error, WcnnError):
        return str(error).rstrip("."), True
    if isinstance(error, ua.UaStatusCodeError):
        name = ua.StatusCode(error.code).name
        if name.startswith(_FATAL_STATUS_PREFIXES):
            return f"it returned {name}. Check the login, and that it trusts the feed's certificate", True
        return f"it returned {name}", False
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno), False
    return str(error) or ("no response" if isinstance(error, TimeoutError) else type(error).__name__), False
