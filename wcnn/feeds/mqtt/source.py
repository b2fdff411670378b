"""A live source that subscribes to an MQTT broker."""

import logging
import threading
import time
from functools import lru_cache
from typing import Any

from paho.mqtt.client import MQTTMessage, topic_matches_sub
from paho.mqtt.reasoncodes import ReasonCode

from wcnn.data.recording import format_names
from wcnn.data.streaming.long_reader import Value
from wcnn.feeds.address import Address, check_topic
from wcnn.feeds.config import FeedConfig
from wcnn.feeds.mqtt.client import MqttClient
from wcnn.feeds.mqtt.payloads import MessageParser
from wcnn.feeds.source import TIMEOUT, NetworkSource

log = logging.getLogger(__name__)

_BATCH_DELAY = 0.02  # seconds. Messages arrive singly, and are much cheaper to process in batches.
_TOPIC_CACHE_SIZE = 20_000


class MqttSource(NetworkSource):
    """Subscribes to all topics under the URL's path, and to those that `config` maps to the model's `tags`.

    It drops messages on `own_topics`, to which the monitor publishes. `quality_pattern` is `data.quality`.
    """

    def __init__(
        self,
        address: Address,
        tags: list[str],
        config: FeedConfig,
        own_topics: set[str],
        quality_pattern: str | None,
    ) -> None:
        super().__init__()
        prefix = address.topic
        self._address = address
        self._parser = MessageParser(tags, prefix, config, quality_pattern)
        self._own_topics = own_topics
        mapped = self._parser.topics.values()
        for topic in mapped:
            check_topic(topic, "the feed setting `tags`")
        if prefix:
            unprefixed = [topic for topic in mapped if not topic_matches_sub(f"{prefix}/#", topic)]
            self._filters = [f"{prefix}/#", *unprefixed]
        elif len(mapped) == len(tags):
            self._filters = list(mapped)
        else:  # A wildcard matches no topic that starts with $.
            self._filters = ["#", *(topic for topic in mapped if topic.startswith("$"))]
        self._accepts_topic = lru_cache(_TOPIC_CACHE_SIZE)(self._check_subscription)
        self._first_topics: dict[str, str | None] = dict.fromkeys(tags)
        self._subscribed = threading.Event()
        self._client = MqttClient(address, config, on_connect=self._subscribe_topics)
        self._client.paho.on_message = self._handle_message
        self._client.paho.on_subscribe = self._handle_subscribe

    def open(self) -> None:
        self._client.open()
        if self._client.paho.is_connected():
            self._subscribed.wait(TIMEOUT)

    def close(self) -> None:
        super().close()
        self._client.close()

    def take_items(self, timeout: float) -> list[Any] | None:
        time.sleep(_BATCH_DELAY)
        items = super().take_items(timeout)
        self.is_connected = self._client.paho.is_connected()
        return items

    def _subscribe_topics(self, has_session: bool) -> None:
        if self._subscribed.is_set() and not has_session:
            log.warning(
                "%s kept no session, so the values published during the outage are lost. "
                "To keep them, set `client_id` in the feed config and enable the broker's persistence.",
                self._address,
            )
        self._client.paho.subscribe([(topic, 1) for topic in self._filters])  # QoS 1: at least once

    def _handle_subscribe(self, _client: Any, _data: Any, _id: int, codes: list[ReasonCode], *_: Any) -> None:
        if rejected := [topic for topic, code in zip(self._filters, codes) if code.is_failure]:
            log.warning("%s rejected the subscription to %s.", self._address, format_names(rejected))
        if any(code.value == 0 for code in codes):
            self.log_warning(f"{self._address} granted only QoS 0, so it may drop values without notice.")
        self._subscribed.set()

    def _handle_message(self, _client: Any, _data: Any, message: MQTTMessage) -> None:
        try:
            topic = message.topic
            if self._accepts_topic(topic):
                values = self._parser.parse_values(topic, bytes(message.payload), message.retain, time.time())
                self._check_single_topic(topic, values)
                self.put_items(values)
        except UnicodeDecodeError:  # A topic that is not UTF-8 matches no tag.
            pass
        except Exception as error:  # It would end paho's thread, and the monitor would wait indefinitely.
            self.end_stream(error)

    def _check_subscription(self, topic: str) -> bool:
        """Return whether to read `topic`. If it comes from a previous run's subscription, remove that.

        MQTT cannot list a session's subscriptions, so this removes each one that could have matched.
        """
        if any(topic_matches_sub(topic_filter, topic) for topic_filter in self._filters):
            return topic not in self._own_topics
        levels = topic.split("/")
        candidates = ["/".join([*levels[:count], "#"]) for count in range(len(levels) + 1)]
        self._client.paho.unsubscribe([name for name in [*candidates, topic] if name not in self._filters])
        self.log_warning(
            f"The session of this `client_id` on {self._address} was subscribed to other topics. "
            "Their values are ignored. Give each monitor its own `client_id`."
        )
        return False

    def _check_single_topic(self, topic: str, values: list[Value]) -> None:
        """Warn if a tag arrives on several topics, as when two units with the same tags share a prefix."""
        for value in values:
            first_topic = self._first_topics.get(value.tag, topic)
            if first_topic is None:
                self._first_topics[value.tag] = topic
            elif first_topic != topic:
                del self._first_topics[value.tag]
                self.log_warning(
                    f"The same tags arrive on the topics {first_topic!r} and {topic!r}. "
                    "If these are different units, end the URL at one unit's topic prefix."
                )
