"""Parsing of MQTT topics and payloads into `Value`s."""

import json
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from wcnn.data.parsing import column_roles
from wcnn.data.parsing.quality_flags import find_quality_columns
from wcnn.data.recording import find_tags, normalize_name
from wcnn.data.size_limits import MAX_LINE_BYTES
from wcnn.data.streaming.long_reader import Value
from wcnn.feeds.config import FeedConfig

_NAME_CACHE_SIZE = 20_000
_MAX_CHARS = 1000  # in a topic, a key or a text value
_OVERSIZED = "(oversized)"  # It is neither a number, a time nor a good quality flag.


class _KeyRoles(NamedTuple):
    """The role of each key of a JSON object. `tags` lists (key, tag, its quality key) triples."""

    time: str | None
    quality: str | None
    name: str | None
    value: str | None
    tags: list[tuple[str, str, str | None]]


class MessageParser:
    """Parses messages into values of the model's `tags`. A malformed message raises no error.

    A tag's topic is `prefix/tag`, unless `config` maps it. `config` may also name the JSON keys.
    `quality_pattern` is `data.quality`, which names quality keys as it does a file's columns.
    """

    def __init__(self, tags: list[str], prefix: str, config: FeedConfig, quality_pattern: str | None) -> None:
        self._tags = tags
        self._quality_pattern = quality_pattern
        self._prefix = f"{prefix}/" if prefix else ""
        self._config = config
        self.topics = config.get_tag_mapping(tags)
        self._tag_by_topic = {topic: tag for tag, topic in self.topics.items()}
        self._mapped_tag_keys = set(map(normalize_name, self.topics))
        self._get_tag_name = lru_cache(_NAME_CACHE_SIZE)(self._find_tag_name)
        self._get_key_roles = lru_cache(256)(self._find_key_roles)

    def parse_values(self, topic: str, payload: bytes, is_retained: bool, arrival_time: float) -> list[Value]:
        """Return the values in a payload: a number, or a JSON object with one value or several tags' values.

        `arrival_time`, in seconds since 1970, is the timestamp of a payload that has none.
        """
        # An empty payload only clears a retained message.
        if not payload or len(payload) > MAX_LINE_BYTES or len(topic) > _MAX_CHARS:
            return []
        text = payload.decode("utf-8-sig", errors="replace")
        try:
            content = json.loads(text)
        except (ValueError, RecursionError):
            content = text
        # A retained message may be of any age.
        arrival = None if is_retained else datetime.fromtimestamp(arrival_time, UTC)
        name = self._get_tag_name(topic)
        if not isinstance(content, dict):
            return [Value(name, _drop_oversized(content), arrival, is_stored=is_retained)]

        if len(payload) > _MAX_CHARS:
            content = {key: _drop_oversized(cell) for key, cell in content.items() if len(key) <= _MAX_CHARS}
        roles = self._get_key_roles(tuple(content))
        has_time = roles.time is not None and self._config.time == "source"
        time = content[roles.time] if has_time else arrival
        # A topic outside the prefix may be another unit's, and gives only the tag that is mapped to it.
        if roles.tags and f"{topic}/".startswith(self._prefix):
            return [
                Value(tag, content[key], time, _get_quality(content, quality_key), is_retained)
                for key, tag, quality_key in roles.tags
            ]
        quality = _get_quality(content, roles.quality)
        if roles.name is not None and name not in self._tags:
            name = self._get_tag_name(self._prefix + str(content[roles.name]))
        if roles.value is None and content.get(roles.quality) is None:
            return []
        return [Value(name, content.get(roles.value), time, quality, is_retained)]

    def _find_tag_name(self, topic: str) -> str:
        """Return the topic's tag, or else a name that matches no tag."""
        name = unquote(topic.removeprefix(self._prefix))
        tag = self._tag_by_topic.get(topic) or self._tag_by_topic.get(name)
        if tag:
            return tag
        if normalize_name(name) in self._mapped_tag_keys:
            return f"{topic} (its tag is mapped elsewhere)"
        (index,) = find_tags([name], self._tags)
        return self._tags[index] if index >= 0 else name

    def _find_key_roles(self, keys: tuple[Any, ...]) -> _KeyRoles:
        config = self._config
        pattern = self._quality_pattern
        names = {key: self._get_tag_name(self._prefix + key) for key in keys}
        other_keys = [key for key in keys if names[key] not in self._tags]
        quality_names = (*filter(None, [pattern]), *column_roles.LONG_QUALITY_NAMES)
        quality = _find_key(other_keys, config.quality_key, quality_names)
        quality_keys = find_quality_columns(keys, None) | find_quality_columns(keys, pattern)
        tags = [(key, tag, quality_keys.get(key, quality)) for key, tag in names.items() if tag in self._tags]
        return _KeyRoles(
            time=_find_key(other_keys, config.time_key, (*column_roles.TIME_NAMES, "t")),
            quality=quality,
            name=_find_key(other_keys, None, column_roles.LONG_TAG_NAMES),
            value=_find_key(other_keys, config.value_key, (*column_roles.LONG_VALUE_NAMES, "v")),
            tags=tags,
        )


def _find_key(keys: list[str], configured: str | None, defaults: tuple[str, ...]) -> str | None:
    return column_roles.find_column(keys, [configured] if configured else defaults)


def _get_quality(content: dict[str, Any], key: str | None) -> Any:
    """Return the flag under `key`, or None without a key. A null is an empty flag, as in a file."""
    if key is None:
        return None
    return "" if content[key] is None else content[key]


def _drop_oversized(content: Any) -> Any:
    """Replace content that cannot be a number, a time or a name, since values are queued in memory."""
    is_large = isinstance(content, list | dict) or (isinstance(content, str) and len(content) > _MAX_CHARS)
    return _OVERSIZED if is_large else content
