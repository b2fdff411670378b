"""Publishing of readings and alarm changes to an MQTT broker, for the plant's operator displays."""

import hashlib
import itertools
import json
import logging
import threading
from collections import deque
from collections.abc import Sequence

from wcnn.feeds.address import Address
from wcnn.feeds.config import Login
from wcnn.feeds.mqtt.client import MqttClient
from wcnn.feeds.source import TIMEOUT
from wcnn.monitoring.reading import Reading

log = logging.getLogger(__name__)

_THROTTLE_COUNT = 1000  # queued readings at which publishing blocks while connected, to slow a fast file
_MAX_QUEUED_COUNT = 10_000  # readings, and as many alarm changes. Beyond it the oldest are dropped.
_POLL_INTERVAL = 0.2  # seconds
_ALARM_FIELDS = ("time", "alarm", "status", "label", "confidence", "tags", "deviations")


class Publisher:
    """Publishes retained messages to `reading`, `alarm` and `status` under the URL's path, or `wcnn`.

    After a reconnection paho would send new messages before the queued ones. A thread therefore passes
    it one batch at a time, once the broker has acknowledged the previous batch.
    """

    def __init__(self, address: Address, login: Login, password_variable: str) -> None:
        prefix = address.topic or "wcnn"
        self.topics = {name: f"{prefix}/{name}" for name in ("reading", "alarm", "status")}
        # With a stable client id, the broker ends a previous process's connection before it accepts this
        # one. Otherwise that connection's last will could overwrite `online`.
        self._client = MqttClient(
            address,
            login,
            on_connect=lambda _has_session: self._enqueue_state(),
            password_variable=password_variable,
            default_client_id=f"wcnn-{hashlib.sha256(prefix.encode()).hexdigest()[:16]}",
        )
        self._client.paho.will_set(self.topics["status"], "offline", qos=1, retain=True)
        self._condition = threading.Condition()
        self._queues: dict[str, deque[tuple[int, str, str]]] = {  # of (sequence number, topic, payload)
            name: deque(maxlen=1 if name == "status" else _MAX_QUEUED_COUNT) for name in self.topics
        }
        self._sequence_numbers = itertools.count()
        self._last_payloads = {"status": "online"}
        self._dropped_count = 0
        self._alarm: tuple[bool, str | None] | None = None
        self._is_sending = False
        self._is_broker_stalled = False
        self._is_closed = False
        self._sender = threading.Thread(target=self._send_batches, name="wcnn-publisher", daemon=True)

    def open(self) -> None:
        """Connect. See `MqttClient.open`."""
        self._client.open()
        self._sender.start()

    def publish_readings(self, readings: Sequence[Reading]) -> None:
        """Publish readings, and each change of the alarm or its diagnosis. Queue them while disconnected."""
        queue = self._queues["reading"]
        with self._condition:
            for reading in readings:
                is_ahead = len(queue) >= _THROTTLE_COUNT and self._client.paho.is_connected()
                if is_ahead and not self._is_broker_stalled:
                    self._is_broker_stalled = not self._condition.wait_for(lambda: not queue, TIMEOUT)
                self._enqueue_message("reading", reading.to_json())
                self._enqueue_alarm_change(reading)

    def close(self) -> None:
        """Publish the status `offline` and disconnect. If it is not acknowledged, the last will sends it."""
        client = self._client
        with self._condition:
            self._enqueue_message("status", "offline")
            if client.paho.is_connected():
                self._condition.wait_for(lambda: not self._is_sending and not self._count_queued(), TIMEOUT)
            self._is_closed = True
            self._condition.notify_all()
        self._sender.join()
        if lost_count := self._count_queued() + self._dropped_count + client.unacknowledged_count:
            log.warning("%d messages did not reach %s.", lost_count, client.address)
        client.close(should_send_will=lost_count > 0)

    def _count_queued(self) -> int:
        return sum(map(len, self._queues.values()))

    def _enqueue_message(self, name: str, payload: str) -> None:
        """Queue a message for the topic `name`. The caller holds `_condition`."""
        queue = self._queues[name]
        self._dropped_count += len(queue) == _MAX_QUEUED_COUNT
        queue.append((next(self._sequence_numbers), self.topics[name], payload))
        self._last_payloads[name] = payload
        self._condition.notify_all()

    def _enqueue_alarm_change(self, reading: Reading) -> None:
        """Queue the alarm if it changed. An active alarm keeps its label through undiagnosed readings."""
        has_diagnosis = reading["status"] in ("fault", "unknown")
        alarm = (reading["alarm"], reading["label"] if reading["alarm"] and has_diagnosis else None)
        is_flag_unchanged = self._alarm is not None and self._alarm[0] == reading["alarm"]
        if is_flag_unchanged and (not has_diagnosis or alarm == self._alarm):
            return
        fields = json.loads(reading.to_json())
        if not reading["alarm"]:
            fields |= {"tags": [], "deviations": {}}  # Without an alarm, these describe a drift.
        self._alarm = alarm
        self._enqueue_message("alarm", json.dumps({name: fields[name] for name in _ALARM_FIELDS}))

    def _enqueue_state(self) -> None:
        """Queue the alarm and the status behind the backlog: a restarted broker may have lost them."""
        with self._condition:
            if "alarm" in self._last_payloads and not self._queues["alarm"]:
                self._enqueue_message("alarm", self._last_payloads["alarm"])
            self._enqueue_message("status", self._last_payloads["status"])

    def _send_batches(self) -> None:
        client = self._client
        while batch := self._take_batch():
            for _, topic, payload in batch:
                client.publish(topic, payload, retain=True)
            while not client.wait_for_acknowledgements(0, _POLL_INTERVAL) and not self._is_closed:
                pass

    def _take_batch(self) -> list[tuple[int, str, str]]:
        """Wait for a connection and for messages, and return them in order. Return none after `close`."""
        with self._condition:
            self._is_sending = False
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self._is_closed or (self._client.paho.is_connected() and self._count_queued())
            )
            if self._is_closed:
                return []
            if self._dropped_count:
                address = self._client.address
                log.warning("The %d oldest messages for %s were dropped.", self._dropped_count, address)
            batch = sorted(itertools.chain(*self._queues.values()))
            for queue in self._queues.values():
                queue.clear()
            self._dropped_count = 0
            self._is_sending = True
            self._is_broker_stalled = False
            self._condition.notify_all()
            return batch
