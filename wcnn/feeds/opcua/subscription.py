"""An OPC UA subscription, which delivers notification messages in sequence and recovers lost ones."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from asyncua import Client, ua

from wcnn.feeds.opcua.notifications import ChangeParser
from wcnn.feeds.opcua.services import call_in_batches, read_batch_size
from wcnn.feeds.source import NetworkSource

LIFETIME = 60.0  # seconds for which the server keeps a disconnected client's session and subscription
_QUEUE_SIZE = 1000  # changes of one tag that the server is asked to keep between two notifications
_MAX_KEEPALIVE = 2.0  # seconds
_KEEPALIVE_MARGIN = 10.0  # seconds beyond the server's keep-alive
_MAX_SEQUENCE_NUMBER = 2**32 - 1  # The next one is 1.
_MAX_REPUBLISH_COUNT = 1000  # messages of one gap
_MAX_COLLECTED_COUNT = 100_000  # values, while the server announces more notifications


class Subscription:
    """Passes each change of value or quality to `source`. `server` names the server in warnings.

    `period` is the model's sample period, and `wait` the feed setting, both in seconds. `last_message_time`
    is the monotonic time of the last complete notification or keep-alive.
    """

    def __init__(
        self,
        client: Client,
        source: NetworkSource,
        server: str,
        uses_source_time: bool,
        period: float,
        wait: float,
    ) -> None:
        self._client = client
        self._source = source
        self._server = server
        self._period = period
        self._wait = wait
        self._interval = min(period / 10, 0.5)  # seconds: ten samples a period, and at least two a second
        self._parser = ChangeParser(uses_source_time, period, self._warn)
        self._id = ua.IntegerId(0)
        self._tag_by_handle: dict[int, str] = {}
        self._monitored_nodes: dict[str, ua.NodeId] = {}
        self._next_sequence_number = 1
        self._timeout = _KEEPALIVE_MARGIN
        self.last_message_time = time.monotonic()
        self._is_confirmed = False  # whether a message has arrived since `start` or `resume`
        self._error: Exception | None = None

    async def start(self) -> None:
        """Create the subscription on the server, with no monitored items."""
        request = ua.CreateSubscriptionParameters()
        request.RequestedPublishingInterval = 1000 * self._interval
        keepalive = min(self._wait / 2, _MAX_KEEPALIVE)  # A row without changes waits for a keep-alive.
        request.RequestedMaxKeepAliveCount = ua.UInt32(max(round(keepalive / self._interval), 1))
        request.RequestedLifetimeCount = ua.UInt32(round(LIFETIME / self._interval))
        request.PublishingEnabled = True
        granted = await self._client.uaclient.create_subscription(request, self._handle_publish_result)
        self._id = granted.SubscriptionId
        self.last_message_time = time.monotonic()
        interval = granted.RevisedPublishingInterval / 1000
        self._timeout += interval * granted.RevisedMaxKeepAliveCount
        if interval > max(self._wait, self._interval):
            self._warn(f"publishes only every {interval:g} s. Raise the feed setting `wait` above that")

    async def add_items(self, nodes: dict[str, ua.NodeId]) -> dict[str, str]:
        """Monitor each tag's node. Return the status name for each tag that the server rejected."""

        async def create_items(
            batch: list[ua.MonitoredItemCreateRequest],
        ) -> list[ua.MonitoredItemCreateResult]:
            parameters = ua.CreateMonitoredItemsParameters(self._id, ua.TimestampsToReturn.Both, batch)
            return await self._client.uaclient.create_monitored_items(parameters)

        tag_by_handle = dict(enumerate(nodes, start=len(self._tag_by_handle) + 1))
        self._tag_by_handle |= tag_by_handle
        items = [_create_item(handle, nodes[tag], self._interval) for handle, tag in tag_by_handle.items()]
        batch_size = await read_batch_size(self._client, "MaxMonitoredItemsPerCall")
        rejected = {}
        for tag, result in zip(nodes, await call_in_batches(create_items, items, batch_size), strict=True):
            if not result.StatusCode.is_good():
                rejected[tag] = result.StatusCode.name
                continue
            self._monitored_nodes[tag] = nodes[tag]
            if (size := result.RevisedQueueSize) < _QUEUE_SIZE:
                self._warn(f"revised the queue size from {_QUEUE_SIZE} to {size}, so a delay may lose values")
            if (interval := result.RevisedSamplingInterval / 1000) > self._period:
                self._warn(f"samples only every {interval:g} s, and the model's period is {self._period:g} s")
        return rejected

    async def resume(self) -> None:
        """Continue after a reconnection. Raise ConnectionError if the server has deleted the subscription."""
        try:
            await self._client.uaclient.session.republish(self._id, self._next_sequence_number)
        except ua.UaStatusCodeError as error:
            if error.code != ua.StatusCodes.BadMessageNotAvailable:
                raise ConnectionError("it kept no subscription, so the outage's values are lost") from None
        self.last_message_time = time.monotonic()
        self._is_confirmed = False

    def has_timed_out(self) -> bool:
        """Return whether keep-alives have stopped, in which case the tags would read as constant.

        Raises:
            Exception: Only a new subscription can give the tags' current values.
        """
        if self._error:
            raise self._error
        has_timed_out = time.monotonic() - self.last_message_time > self._timeout
        if has_timed_out and not self._is_confirmed:
            raise TimeoutError("the subscription timed out")
        return has_timed_out

    def flush_values(self) -> None:
        """Pass the collected values to the source."""
        self._source.put_items(self._parser.pop_values())

    def _warn(self, problem: str) -> None:
        self._source.log_warning(f"{self._server} {problem}.")

    async def _handle_publish_result(self, result: ua.PublishResult) -> None:
        self._is_confirmed = True
        try:
            await self._receive_in_sequence(result.NotificationMessage)
        except Exception as error:  # asyncua would discard it.
            self._error = error
        # The rest of a split notification may hold other tags' changes at the same times.
        if not result.MoreNotifications or len(self._parser.values) > _MAX_COLLECTED_COUNT:
            self.flush_values()
            self.last_message_time = time.monotonic()

    async def _receive_in_sequence(self, message: ua.NotificationMessage) -> None:
        """Read `message`, after any that were skipped. A keep-alive has the next message's number."""
        skipped_count = (message.SequenceNumber - self._next_sequence_number) % _MAX_SEQUENCE_NUMBER
        if skipped_count > _MAX_SEQUENCE_NUMBER // 2:  # The number is lower than expected.
            skipped_count = 0
        recovered_count = 0
        for offset in range(min(skipped_count, _MAX_REPUBLISH_COUNT), 0, -1):
            number = (message.SequenceNumber - offset - 1) % _MAX_SEQUENCE_NUMBER + 1
            with suppress(ua.UaError):
                self._read_message(await self._client.uaclient.session.republish(self._id, number))
                recovered_count += 1
        self._next_sequence_number = message.SequenceNumber or self._next_sequence_number
        self._read_message(message)
        if recovered_count < skipped_count:
            self._warn(f"cannot resend {skipped_count - recovered_count} lost notification messages")
            self.flush_values()
            await self._read_current_values()

    async def _read_current_values(self) -> None:
        """Read each tag, since one whose last change was lost would keep its previous value."""
        read_values = partial(self._client.uaclient.read_attributes, attr=ua.AttributeIds.Value)
        batch_size = await read_batch_size(self._client, "MaxNodesPerRead")
        nodes = dict(self._monitored_nodes)
        for tag, data in zip(nodes, await call_in_batches(read_values, list(nodes.values()), batch_size)):
            self._parser.add_change(tag, data, datetime.now(UTC), is_stored=True)

    def _read_message(self, message: ua.NotificationMessage) -> None:
        arrival = datetime.now(UTC)
        for notification in message.NotificationData or []:
            self._next_sequence_number = message.SequenceNumber % _MAX_SEQUENCE_NUMBER + 1
            if isinstance(notification, ua.DataChangeNotification):
                for item in notification.MonitoredItems or []:
                    self._parser.add_change(self._tag_by_handle[item.ClientHandle], item.Value, arrival)
            elif isinstance(notification, ua.StatusChangeNotification):
                raise ConnectionError(f"it ended the subscription with {notification.Status.name}")


def _create_item(handle: int, node: ua.NodeId, interval: float) -> ua.MonitoredItemCreateRequest:
    item = ua.MonitoredItemCreateRequest()
    item.ItemToMonitor.NodeId = node
    item.ItemToMonitor.AttributeId = ua.AttributeIds.Value
    item.MonitoringMode = ua.MonitoringMode.Reporting
    item.RequestedParameters.ClientHandle = ua.UInt32(handle)
    item.RequestedParameters.SamplingInterval = 1000 * interval
    item.RequestedParameters.QueueSize = ua.UInt32(_QUEUE_SIZE)
    item.RequestedParameters.DiscardOldest = True
    return item
