"""Replay of a recording into an MQTT broker, for testing without a plant."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import Config
from wcnn.data.readers.reader import Data, log_notes, read
from wcnn.data.recording import Recording
from wcnn.errors import WcnnError
from wcnn.feeds.address import MQTT_SCHEMES, Address, check_topic, encode_tag
from wcnn.feeds.config import FeedSource, load_feed_config
from wcnn.monitoring.inference.batch_prediction import get_data_config
from wcnn.monitoring.model import Model

_MAX_IN_FLIGHT = 200  # unacknowledged messages
_BROKER_TIMEOUT = 120.0  # seconds
_INFINITY = 1e30  # JSON has no infinity. The monitor reads this value as one.


def replay(
    data: Data,
    url: str,
    *,
    rate: float = 10.0,
    model: Model | None = None,
    config: FeedSource = None,
    settings: Mapping[str, Any] | None = None,
) -> int:
    """Publish a recording's values, each on its tag's topic as `{"time": ..., "value": ...}`.

    Args:
        data: A file or a DataFrame, with times.
        url: The broker and the topic prefix, such as `mqtt://localhost/trial`.
        rate: Samples per second. They keep their timestamps, so a monitor gives the file's readings.
        model: If given, the data is read as this model reads it, and only its tags are sent.
        config: A feed config, for the login and the topics.
        settings: `data.*` settings under dotted keys.

    Returns:
        The number of samples that the broker acknowledged.

    Raises:
        WcnnError: The data cannot be read, or the broker cannot be reached.
    """
    address = Address.parse(url, MQTT_SCHEMES)
    address.check_installed()
    from wcnn.feeds.mqtt.client import MqttClient

    if not rate > 0:
        raise WcnnError(f"rate must be above 0 samples per second, not {rate}.")
    feed = load_feed_config(config)
    recording, is_resampled = _read_data(data, model, settings)
    tag_mapping = feed.get_tag_mapping(recording.tags)
    prefix = f"{address.topic}/" if address.topic else ""
    topics = [tag_mapping.get(tag) or prefix + encode_tag(tag) for tag in recording.tags]
    for topic in topics:
        check_topic(topic, "the data's tags or the feed setting `tags`")
    # Reusing the monitor's client_id would make the broker disconnect the monitor.
    client = MqttClient(address, feed.model_copy(update={"client_id": None}))
    client.open(must_connect=True)

    def wait_for_broker(max_pending: int) -> None:
        if not client.wait_for_acknowledgements(max_pending, _BROKER_TIMEOUT):
            raise WcnnError(f"{address} acknowledged no message for {_BROKER_TIMEOUT:g} s. Check the broker.")

    try:
        send_time = time.monotonic()
        for timestamp, values in _iter_samples(recording, is_resampled):
            time.sleep(max(send_time - time.monotonic(), 0))
            send_time = max(send_time, time.monotonic() - 1) + 1 / rate  # Catch up on at most 1 s of delay.
            for topic, value in zip(topics, values):
                wait_for_broker(_MAX_IN_FLIGHT)
                payload = {feed.time_key or "time": timestamp, feed.value_key or "value": value}
                client.publish(topic, json.dumps(payload))
        wait_for_broker(0)
    finally:
        client.close()
    return len(recording)


def _read_data(data: Data, model: Model | None, settings: Mapping[str, Any] | None) -> tuple[Recording, bool]:
    """Return the data's only recording, and whether it was resampled."""
    if model is None:
        data_settings = Config().updated(settings).data
    else:
        data_settings = get_data_config(model.with_settings(settings))
    recordings = read(data, data_settings, model.format if model else None)
    if len(recordings) > 1:
        raise WcnnError(f"The data contains {len(recordings)} recordings. Replay one at a time.")
    if recordings[0].time is None and not recordings[0].period:
        raise WcnnError("The data has no times, and a feed of single values needs them. Add a time column.")
    log_notes(recordings)
    return recordings[0], bool(data_settings.resample)


def _iter_samples(recording: Recording, is_resampled: bool) -> Iterator[tuple[str | float, list[Any]]]:
    """Yield each row's timestamp and values as JSON types, with None for a missing value."""
    period = recording.period or 0.0
    times = np.arange(len(recording)) * period if recording.time is None else recording.time
    is_before_gap = np.append(recording.steps()[1:] > 1, False)
    for timestamp, values, is_last in zip(times, recording.values, is_before_gap):
        finite = [_INFINITY if math.isinf(value) else value for value in values.tolist()]
        yield _format_time(timestamp), [None if math.isnan(value) else value for value in finite]
        if is_last and is_resampled:  # Stop the monitor from forward-filling these values into the gap.
            yield _format_time(timestamp, period), [None] * len(values)


def _format_time(timestamp: Any, offset: float = 0) -> str | float:
    if isinstance(timestamp, pd.Timestamp):
        return (timestamp + pd.Timedelta(seconds=offset)).isoformat()
    return float(timestamp) + offset
