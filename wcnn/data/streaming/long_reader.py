"""Reads live values, which arrive one tag at a time, as the rows of a long table."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.column_roles import find_long_columns
from wcnn.data.parsing.quality_flags import QualityParser, find_long_quality_column
from wcnn.data.parsing.time_columns import find_time_keys, get_time_cell
from wcnn.data.recording import find_tags, format_names, normalize_name
from wcnn.data.streaming.number_parser import NumberParser
from wcnn.data.streaming.timestamp_parser import DisplayTime, TimestampParser
from wcnn.data.streaming.wide_reader import MAX_CACHED_SCHEMAS, Sample
from wcnn.errors import WcnnError

log = logging.getLogger(__name__)

_MAX_CACHED_NAMES = 10_000  # Bounds the memory of a feed whose names keep changing.
_MAX_WARNINGS = 20


class Value(NamedTuple):
    """One tag's value, as a feed delivers it.

    Attributes:
        tag: The tag's name. A name that the model lacks is ignored.
        value: A number or text. Anything else is a missing value.
        time: A date, text or a number, as in a file's time column.
        quality: A flag such as `Good` or `Bad`, or None if the feed has none.
        is_stored: Whether the server had cached it before the connection, as it does a retained MQTT
            message. Such a value needs no time, and does not advance the feed's clock.
    """

    tag: str
    value: Any
    time: Any
    quality: Any = None
    is_stored: bool = False


class ParsedValue(NamedTuple):
    """A `Value` with its tag as a column index. `seconds` is NaN if it `is_stored` and has no time."""

    seconds: float
    column: int
    value: float
    is_stored: bool = False


class _RowSchema(NamedTuple):
    """The keys of a long table's row."""

    tag: Any
    value: Any
    time: list[Any]
    quality: Any


def find_long_keys(names: Sequence[Any], tags: Sequence[str], settings: DataConfig) -> tuple[Any, Any] | None:
    """Return the tag key and the value key if `names` are the columns of a long table, or else None."""
    tag, value = find_long_columns(names, settings.model_copy(update={"tags": tags}))
    if tag is None or value is None or min(find_tags(tags, names)) >= 0:
        return None
    return tag, value


class ValueReader:
    """Parses one feed's values of the model's `tags`. `stored_format` resolves an ambiguous decimal mark."""

    def __init__(
        self, tags: Sequence[str], settings: DataConfig, stored_format: Format, timestamps: TimestampParser
    ) -> None:
        self._tags = list(tags)
        self._settings = settings
        self._numbers = NumberParser(tags, settings, stored_format)
        self._quality = QualityParser(settings)
        self._timestamps = timestamps
        self._time_name = "time"
        self._last_time_cell: Any = None
        self._last_seconds = math.nan
        self._schemas: dict[tuple[Any, ...], _RowSchema] = {}
        self._columns: dict[str, int] = {}
        self._warnings: set[str] = set()
        self._time_type_counts = Counter[tuple[type, Any]]()
        self._time_examples: dict[tuple[type, Any], DisplayTime] = {}

    @property
    def example_time(self) -> DisplayTime:
        """A time of the most frequent type: timezone-aware, naive or elapsed."""
        most_common = self._time_type_counts.most_common(1)
        return self._time_examples[most_common[0][0]] if most_common else None

    @property
    def unknown_names(self) -> list[str]:
        """The received names that are not the model's tags."""
        return [name for name, column in self._columns.items() if column < 0]

    def read(self, items: Sequence[Value | Sample]) -> list[ParsedValue]:
        """Parse the next values or long rows, omitting those without a model's tag or a valid time.

        Raises:
            WcnnError: If a long table's first row has no timestamp, or a date that needs `data.date_order`.
        """
        fields = []
        cells = []
        for item in items:
            value = item if isinstance(item, Value) else self._convert_row(item)
            if value is None or (column := self._find_column(value.tag)) < 0:
                continue
            seconds = self._parse_time(value.time, is_table_row=not isinstance(item, Value))
            if math.isnan(seconds) and not value.is_stored:
                self._warn_once(f"A value of {self._tags[column]} has no valid timestamp, and is dropped.")
                continue
            fields.append((seconds, column, value.is_stored))
            cells.append((value.value if value.quality is None or self._is_good(value.quality) else None,))
        if not cells:
            return []
        numbers = self._numbers.parse(cells, (column for _, column, _ in fields))[:, 0].tolist()
        return [
            ParsedValue(seconds, column, number, is_stored)
            for (seconds, column, is_stored), number in zip(fields, numbers)
        ]

    def _convert_row(self, row: Sample) -> Value | None:
        schema = self._schemas.get(tuple(row)) or self._infer_schema(row)
        if schema is None:
            return None
        self._time_name = str(schema.time[0]).strip()
        flag = row.get(schema.quality)
        if flag is None and schema.quality is not None:  # A null is an empty flag, as in a file.
            flag = ""
        return Value(str(row[schema.tag]), row[schema.value], get_time_cell(row, schema.time), flag)

    def _infer_schema(self, row: Sample) -> _RowSchema | None:
        keys = find_long_keys(list(row), self._tags, self._settings)
        if keys is None:
            return None
        others = {key: cell for key, cell in row.items() if key not in keys}
        time_keys = find_time_keys(others, self._settings)
        if not time_keys and not self._schemas:
            raise WcnnError(
                f"A long-format row needs a timestamp, and this one has only the keys {format_names(row)}. "
                "Add a timestamp column, or name it in data.time."
            )
        if not time_keys:
            return None
        if len(self._schemas) >= MAX_CACHED_SCHEMAS:
            self._schemas.clear()
        quality_key = find_long_quality_column(list(others), self._settings)
        return self._schemas.setdefault(tuple(row), _RowSchema(*keys, time_keys, quality_key))

    def _find_column(self, name: str) -> int:
        if name not in self._columns:
            if len(self._columns) >= _MAX_CACHED_NAMES:
                self._columns.clear()
            (self._columns[name],) = find_tags([name], self._tags)
        return self._columns[name]

    def _parse_time(self, cell: Any, is_table_row: bool) -> float:
        if cell == self._last_time_cell:  # Tags of one scan share a timestamp.
            return self._last_seconds
        try:
            time, seconds = self._timestamps.parse(cell, self._time_name)
        except WcnnError as error:
            if is_table_row:
                raise
            self._warn_once(str(error))  # A published message must not be able to stop the monitor.
            return math.nan
        self._last_time_cell, self._last_seconds = cell, seconds
        if time is not None:
            time_type = (type(time), getattr(time, "tz", None))
            self._time_type_counts[time_type] += 1
            self._time_examples[time_type] = time
        return seconds

    def _is_good(self, flag: Any) -> bool:
        if self._quality.is_good(flag):
            return True
        key = normalize_name(flag)
        if not key.startswith(("bad", "uncertain", "false")):
            self._warn_once(
                f"The quality flag {key[:40]!r} is read as bad. If it is good, list it in data.good_quality."
            )
        return False

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.add(message)
            log.warning("%s", message)
