"""Reads live samples, which map column names to cells, as timed values."""

import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.file_format import Format
from wcnn.data.parsing.csv_dialect import is_time
from wcnn.data.parsing.quality_flags import QualityParser, find_quality_columns
from wcnn.data.parsing.time_columns import find_time_keys, get_time_cell
from wcnn.data.recording import find_tags, format_names, normalize_name
from wcnn.data.streaming.number_parser import NumberParser
from wcnn.data.streaming.timestamp_parser import DisplayTime, TimestampParser
from wcnn.errors import WcnnError

log = logging.getLogger(__name__)

Sample = Mapping[Any, Any]

MAX_CACHED_SCHEMAS = 64  # Bounds the memory of a feed whose keys keep changing.
_MAX_TIME_DETECTIONS = 5  # After this many untimed samples, stop detecting the timestamp column.


class TimedValues(NamedTuple):
    """Consecutive samples that are all timed or all untimed.

    Attributes:
        values: Rows x tags, float64. NaN is a missing value and infinity an out-of-range one.
        times: Each row's display time, or None for untimed samples.
        seconds: Each row's time in seconds, NaN where it is unparsable, or None for untimed samples.
    """

    values: np.ndarray
    times: list[DisplayTime] | None
    seconds: np.ndarray | None


class SampleSchema(NamedTuple):
    """The roles of one set of keys.

    Attributes:
        get_tag_cells: Returns each tag's cell of a sample, with None for an absent tag.
        time_keys: No key, the time's key, or the keys of a date and a clock time.
        quality_keys: The key of the quality flag, by the index of its tag.
        absent_tags: The tags that have no key.
        unknown_keys: The keys that are not a tag, timestamp, quality flag, `data.label` or `data.ignore`.
        misspelled_keys: By absent tag, the unknown key that differs from it only in punctuation.
    """

    get_tag_cells: Callable[[Sample], Sequence[Any]]
    time_keys: list[Any]
    quality_keys: dict[int, Any]
    absent_tags: list[str]
    unknown_keys: list[Any]
    misspelled_keys: dict[str, Any]


def _strip_punctuation(name: object) -> str:
    return re.sub(r"[\W_]+", "", normalize_name(name))


def _is_time_cell(cell: object) -> bool:
    return is_time(cell) if isinstance(cell, str) else isinstance(cell, datetime) and cell is not pd.NaT


def infer_schema(sample: Sample, tags: Sequence[str], settings: DataConfig) -> SampleSchema:
    """Classify each key of `sample` as one of `tags`, a timestamp, a quality flag or an unknown key."""
    keys = list(sample)
    names = [str(key).strip() for key in keys]
    indices = find_tags(tags, names)
    absent_tags = [tag for tag, index in zip(tags, indices) if index < 0]
    other_keys = {names[i]: keys[i] for i in sorted(set(range(len(keys))) - set(indices))}
    time_keys = find_time_keys({key: sample[key] for key in other_keys.values()}, settings)
    flag_names = find_quality_columns([*names, *absent_tags], settings.quality) if other_keys else {}
    quality_keys = {
        i: other_keys[name]
        for i, index in enumerate(indices)
        if index >= 0 and (name := flag_names.get(names[index])) in other_keys
    }
    known_names = (*time_keys, *flag_names.values(), *settings.label, *settings.ignore, "", "Unnamed: 0")
    known_keys = set(map(normalize_name, known_names))
    unknown_keys = [key for key in other_keys.values() if normalize_name(key) not in known_keys]
    by_key = {_strip_punctuation(key): key for key in unknown_keys}
    misspelled = {tag: by_key[key] for tag in absent_tags if (key := _strip_punctuation(tag)) in by_key}

    def get_tag_cells(sample: Sample) -> Sequence[Any]:
        return [sample[keys[index]] if index >= 0 else None for index in indices]

    getter = get_tag_cells if absent_tags or len(tags) == 1 else itemgetter(*(keys[i] for i in indices))
    return SampleSchema(getter, time_keys, quality_keys, absent_tags, unknown_keys, misspelled)


class SampleReader:
    """Parses one feed's wide samples in arrival order. The result does not depend on how they are batched.

    The returned columns are in the order of `tags`. `stored_format` and `period` are as in `TimestampParser`.
    """

    def __init__(
        self,
        tags: Sequence[str],
        settings: DataConfig,
        stored_format: Format | None = None,
        period: float | None = None,
    ) -> None:
        self.timestamps = TimestampParser(settings, stored_format or Format(), period)
        self._numbers = NumberParser(tags, settings, stored_format or Format())
        self._quality = QualityParser(settings)
        self._tags = list(tags)
        self._settings = settings
        self._schemas: dict[tuple[Any, ...], SampleSchema] = {}
        self._unseen_tags = set(tags)
        self._warned_tags: set[str] = set()
        self._sample_count = 0  # of non-empty samples

    def resume(self, last_seconds: float | None) -> None:
        """Continue from a state file's last time, which may be None. Mark every tag as seen."""
        self.timestamps.resume(last_seconds)
        self._unseen_tags.clear()

    def read(self, samples: Sequence[Sample], strict: bool = True) -> list[TimedValues]:
        """Read the next samples.

        An absent tag is a missing value, unless it seems misnamed: the sample has an unknown key, and either
        that key differs from the tag only in punctuation, or no sample has had the tag yet.

        Args:
            samples: Column names and their cells. An empty sample represents a malformed line.
            strict: Whether a misnamed tag always raises. If not, it raises only in the first non-empty
                sample, and later logs a warning, so that no line can stop a running feed.

        Returns:
            A row for each sample, in at most two blocks: untimed samples, then timed ones. After the first
            timed sample, a sample without a timestamp is a timed row whose seconds are NaN.

        Raises:
            WcnnError: For a misnamed tag, or a first sample that needs `data.date_order` or
                `data.good_quality`.
        """
        blocks = []
        parsed = [self._read_sample(sample, strict) for sample in samples]
        for is_timed, rows in groupby(parsed, itemgetter(0)):
            _, cells, times, seconds = zip(*rows)
            time_fields = (list(times), np.array(seconds)) if is_timed else (None, None)
            blocks.append(TimedValues(self._numbers.parse(cells), *time_fields))
        return blocks

    def _read_sample(self, sample: Sample, strict: bool) -> tuple[bool, Sequence[Any], DisplayTime, float]:
        """Return whether `sample` is timed, its unparsed tag cells, its display time and its seconds."""
        schema = self._get_schema(sample)
        if schema.absent_tags and schema.unknown_keys:
            self._check_tag_names(schema, strict)
        cells = schema.get_tag_cells(sample)
        if schema.quality_keys:
            cells = self._mask_bad_quality(list(cells), sample, schema.quality_keys)
        time, seconds = None, math.nan
        if keys := schema.time_keys:
            time, seconds = self.timestamps.parse(get_time_cell(sample, keys), str(keys[0]).strip())
        if self._unseen_tags:
            self._unseen_tags.intersection_update(schema.absent_tags)
        self._sample_count += bool(sample)
        return bool(keys) or self.timestamps.last_seconds is not None, cells, time, seconds

    def _get_schema(self, sample: Sample) -> SampleSchema:
        keys = tuple(sample)
        schema = self._schemas.get(keys)
        if schema is not None and not schema.time_keys:
            # The time cell may have been unparsable when the schema was inferred.
            is_starting = self._sample_count < _MAX_TIME_DETECTIONS
            may_be_timed = self.timestamps.last_seconds is not None or is_starting
            if may_be_timed and any(_is_time_cell(sample[key]) for key in schema.unknown_keys):
                schema = None
        if schema is None:
            if len(self._schemas) >= MAX_CACHED_SCHEMAS:
                self._schemas.clear()
            schema = self._schemas[keys] = infer_schema(sample, self._tags, self._settings)
        return schema

    def _check_tag_names(self, schema: SampleSchema, strict: bool) -> None:
        misspelled = schema.misspelled_keys
        tags = [tag for tag in schema.absent_tags if tag in misspelled or tag in self._unseen_tags]
        if not tags:
            return
        keys = list(misspelled.values()) or schema.unknown_keys
        message = (
            f"A sample has no value for {format_names(tags)}, and has {format_names(keys)}, "
            "which the model does not know. Correct the name or list it in data.ignore; "
            "a tag with an empty value is treated as a failed sensor."
        )
        if strict or not self._sample_count:
            raise WcnnError(message)
        if not self._warned_tags.issuperset(tags):
            self._warned_tags.update(tags)
            log.warning("%s", message)

    def _mask_bad_quality(self, cells: list[Any], sample: Sample, quality_keys: dict[int, Any]) -> list[Any]:
        for index, key in quality_keys.items():
            if not self._sample_count and not self._quality.is_configured:
                raise WcnnError(
                    f"The samples have the quality column {key}. List its good values in data.good_quality."
                )
            if not self._quality.is_good(sample[key]):
                cells[index] = math.nan
        return cells
