"""`Watch`, which runs a monitor on a live feed or a file."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from wcnn.errors import WcnnError
from wcnn.feeds.address import MQTT_SCHEMES, Address
from wcnn.feeds.config import FeedSource, Login, load_feed_config
from wcnn.feeds.source import IterableSource, Source
from wcnn.monitoring.model import Model
from wcnn.monitoring.monitor import FeedBatch, Monitor
from wcnn.monitoring.reading import Reading
from wcnn.monitoring.streaming.row_assembler import get_row_period

if TYPE_CHECKING:
    from wcnn.feeds.mqtt.publisher import Publisher

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.2  # seconds
_PUBLISH_PASSWORD_VARIABLE = "WCNN_PUBLISH_PASSWORD"


class Watch:
    """Connects a monitor to a feed, and yields its readings. Use it in a `with` block.

    Args:
        monitor: The monitor, with its state file and alarm log if it has them.
        source: A URL (`mqtt://`, `mqtts://` or `opc.tcp://`), a file, or any iterable of lists of samples
            or values, which is then read in a thread.
        config: A feed config: a YAML file, or a mapping with the same keys. See docs/feeds.md.
        publish: An MQTT URL under which to publish readings, alarm changes and a last will.

    Raises:
        WcnnError: The config is invalid. On entering, also if a server rejects the login, is not trusted
            or lacks a tag. An unreachable server is retried indefinitely, and the readings are `no_data`.

    Example:
        >>> with Watch(wcnn.Monitor(model, "reactor.state"), "mqtt://localhost/plant") as readings:
        ...     for reading in readings:
        ...         print(reading.time, reading.status)
    """

    def __init__(
        self,
        monitor: Monitor,
        source: str | Path | Iterable[FeedBatch],
        config: FeedSource = None,
        *,
        publish: str | None = None,
    ) -> None:
        self.monitor = monitor
        self._config = load_feed_config(config)
        self._address = Address.parse(source) if isinstance(source, str) and "://" in source else None
        self._publisher = None if publish is None else self._create_publisher(publish)
        self._source = self._create_source(source)
        self._is_stopping = False
        self._pending_loader: Callable[[], Model] | None = None
        self._exit_stack: ExitStack | None = None
        self._batches = self._generate_batches()
        self._readings = chain.from_iterable(self._batches)

    def _create_publisher(self, url: str) -> "Publisher":
        address = Address.parse(url, MQTT_SCHEMES)
        address.check_installed()
        from wcnn.feeds.mqtt.client import PASSWORD_VARIABLE
        from wcnn.feeds.mqtt.publisher import Publisher

        config = self._config
        # The source's password must never be sent to another server.
        if self._address is None or self._address.server != address.server:
            return Publisher(address, config.publish or Login(), _PUBLISH_PASSWORD_VARIABLE)
        if config.publish is not None:
            if config.client_id and config.client_id == config.publish.client_id:
                raise WcnnError("The feed settings `client_id` and `publish.client_id` must differ.")
            return Publisher(address, config.publish, _PUBLISH_PASSWORD_VARIABLE)
        overrides = {"client_id": None, "username": self._address.username or config.username}
        return Publisher(address, config.model_copy(update=overrides), PASSWORD_VARIABLE)

    def _create_source(self, source: str | Path | Iterable[FeedBatch]) -> Source | Path:
        address = self._address
        wait = self._config.wait_seconds
        if address is None:
            self.monitor.prepare(wait=wait)
            return Path(source) if isinstance(source, str | Path) else IterableSource(source)
        address.check_installed()
        model = self.monitor.model
        is_mqtt = address.scheme in MQTT_SCHEMES
        self.monitor.prepare(wait=wait, of_values=True, values_stand=not is_mqtt)
        if is_mqtt:
            from wcnn.feeds.mqtt.source import MqttSource

            own_topics = set(self._publisher.topics.values()) if self._publisher else set()
            return MqttSource(address, model.tags, self._config, own_topics, model.config.data.quality)
        from wcnn.feeds.opcua.source import OpcUaSource

        return OpcUaSource(address, model.tags, self._config, get_row_period(model) or 1.0)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for connection in (self._source, self._publisher):
                if connection is not None and not isinstance(connection, Path):
                    connection.open()
                    stack.callback(connection.close)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._exit_stack is not None
        self._is_stopping = True
        with self._exit_stack:
            if error_type is None:  # After an error, the last reading may not have been delivered.
                self.monitor.save()

    def __iter__(self) -> Iterator[Reading]:
        """Return an iterator over the readings. After a `break`, another loop resumes from there."""
        return self._readings

    def batches(self) -> Iterator[list[Reading]]:
        """Return an iterator over the same readings, in lists of those that were computed together."""
        return self._batches

    def stop(self) -> None:
        """End the iteration once all received data is processed. Safe in any thread or signal handler."""
        self._is_stopping = True

    def move_to(self, model: Model | Callable[[], Model]) -> None:
        """Switch the monitor to another model. Safe in any thread or signal handler.

        Args:
            model: The model, or a function that loads it. If loading fails or the model is incompatible, the
                monitor warns and keeps the old one. See `Monitor.move_to`.
        """
        self._pending_loader = model if callable(model) else lambda: model

    def _generate_batches(self) -> Iterator[list[Reading]]:
        if self._exit_stack is None:
            raise WcnnError("A Watch connects when it is entered. Write: with Watch(...) as readings.")
        source = self._source
        for readings in self._replay_file(source) if isinstance(source, Path) else self._poll_source(source):
            if self._publisher:
                self._publisher.publish_readings(readings)
            yield readings
            self._apply_pending_model()

    def _replay_file(self, file: Path) -> Iterator[list[Reading]]:
        for readings in self.monitor.replay(file):
            yield readings
            if self._is_stopping:
                return

    def _poll_source(self, source: Source) -> Iterator[list[Reading]]:
        has_started = self._address is not None  # A pipe cannot time out before its first data.
        while not self._is_stopping:
            self._apply_pending_model()
            max_tick_time = source.max_tick_time
            items = source.take_items(_POLL_INTERVAL)
            if items is None:
                yield from self.monitor.finish()
                return
            now = min(time.monotonic(), max_tick_time)
            yield from self.monitor.receive(items)
            has_started |= bool(items)
            if has_started and not source.has_backlog:  # Queued values are not overdue.
                yield from self.monitor.tick(now, source.is_connected)
        source.close()
        while items := source.take_items(0):  # These were already acknowledged.
            yield from self.monitor.receive(items)

    def _apply_pending_model(self) -> None:
        load_model = self._pending_loader
        if load_model is None:
            return
        self._pending_loader = None
        try:
            self.monitor.move_to(load_model())
            log.info("Monitor: moved to the new model.")
        except WcnnError as error:
            log.warning("Monitor: keeping the old model. %s", error)
