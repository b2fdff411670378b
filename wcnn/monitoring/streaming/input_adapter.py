"""Conversion of a feed's wide samples (all tags at one time) or single values to batches of timed rows."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from wcnn.data.recording import format_names
from wcnn.data.streaming.long_reader import ParsedValue, Value, ValueReader, find_long_keys
from wcnn.data.streaming.resampler import Row
from wcnn.data.streaming.timestamp_parser import DisplayTime, to_display_time
from wcnn.data.streaming.wide_reader import Sample, SampleReader, TimedValues
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.streaming.row_assembler import RowAssembler, get_row_period

log = logging.getLogger(__name__)

_TAG_CHECK_PERIODS = (2, 10, 1000)  # After this many periods, the tags without a value are logged.


class RowBatch(NamedTuple):
    """Rows, and whether they were assembled from single values. If not, each is an unchanged sample."""

    rows: TimedValues
    is_assembled: bool


class InputAdapter:
    """Parses a feed. Single values are assembled into rows, and so are wide samples if the model resamples.

    `batch_size` is the maximum number of rows in a batch. With 1, nothing is read ahead of the yielded row.
    """

    def __init__(self, model: ModelComponents, batch_size: int) -> None:
        self.model = model
        self.period = get_row_period(model)
        self.wait: float | None = None
        self.reports_by_exception = False
        self.assembler: RowAssembler | None = None
        self._batch_size = batch_size
        self._samples = SampleReader(model.tags, model.config.data, model.format, self.period)
        self._values = ValueReader(model.tags, model.config.data, model.format, self._samples.timestamps)
        self._is_long: bool | None = None
        self._saved_state: Mapping[str, Any] | None = None
        self._example_time: DisplayTime = None  # The rows' times take its type and time zone.
        self._last_sample: TimedValues | None = None
        self._period_count = 0

    @property
    def has_times(self) -> bool:
        """Whether a timed value has been passed to the assembler."""
        return self._example_time is not None

    def resume(self, last_seconds: float | None, state: Mapping[str, Any] | None) -> None:
        """Continue from a state file's last time, and from the result of `get_state`."""
        self._samples.resume(last_seconds)
        self._saved_state = state

    def get_state(self) -> Mapping[str, Any] | None:
        """Return the assembler's last and pending values as JSON values."""
        return self.assembler.get_state() if self.assembler else self._saved_state

    def ensure_assembler(self) -> RowAssembler:
        """Return the assembler, which the first call creates. Raise WcnnError if the model has no period."""
        if self.assembler is None:
            self.assembler = RowAssembler(self.model, self.wait, self.reports_by_exception)
            if self._saved_state:
                self.assembler.restore_state(self._saved_state)
        return self.assembler

    def read_items(self, items: Sequence[Sample | Value]) -> Iterator[RowBatch]:
        """Yield the rows that these samples or values complete. No item stops a running feed."""
        if self._is_long_feed(items):
            yield from self._assemble_values(items)
            return
        for start in range(0, len(items), self._batch_size):
            samples: Sequence[Any] = items[start : start + self._batch_size]
            for timed in self._samples.read(samples, strict=False):
                if self.model.config.data.resample and timed.seconds is not None:
                    yield from self._assemble_samples(timed)
                else:
                    yield RowBatch(timed, is_assembled=False)

    def read_item(self, sample: Sample | Value) -> Iterator[RowBatch]:
        """Yield the rows for one sample or value. A wide sample's rows do not wait for later samples."""
        if self._is_long_feed([sample]):
            yield from self._assemble_values([sample])
            return
        if isinstance(sample, Value):
            raise WcnnError("This monitor started with wide samples, and cannot continue with single values.")
        (timed,) = self._samples.read([sample], strict=True)
        if not self._needs_resampling(timed):
            self._last_sample = timed
            yield RowBatch(timed, is_assembled=False)
            return
        if self._last_sample is not None and self._last_sample.seconds is not None:
            yield from self._assemble_samples(self._last_sample)  # Its values may be forward-filled.
        self._last_sample = None
        yield from self._assemble_samples(timed)
        yield from self.flush_rows()

    def advance_time(self, now: float, is_listening: bool) -> Iterator[RowBatch]:
        """Yield the rows of `RowAssembler.advance_time` in batches."""
        return self._create_batches(self.ensure_assembler().advance_time(now, is_listening))

    def flush_rows(self) -> Iterator[RowBatch]:
        """Yield the rows that are still waiting for later values."""
        if self.assembler and self.has_times:
            yield from self._create_batches(self.assembler.flush_rows())

    def count_periods(self, count: int) -> None:
        """Add `count` elapsed periods, and at `_TAG_CHECK_PERIODS` log the tags that have had no value."""
        is_due = any(self._period_count < due <= self._period_count + count for due in _TAG_CHECK_PERIODS)
        self._period_count += count
        if is_due and self.assembler and (message := self._describe_unseen_tags()):
            log.warning("%s", message)

    def check_tags_received(self) -> None:
        """Reject a feed that has ended with unknown names and without one of the tags, as for a file."""
        if self._values.unknown_names and (message := self._describe_unseen_tags()):
            raise WcnnError(f"{message} Correct the names; send an empty value for a failed sensor.")

    def _is_long_feed(self, items: Sequence[Sample | Value]) -> bool:
        """Return whether the feed delivers single values, which its first well-formed item determines."""
        if self._is_long is None and (first := next(filter(None, items), None)):
            tags, settings = self.model.tags, self.model.config.data
            self._is_long = isinstance(first, Value) or bool(find_long_keys(list(first), tags, settings))
        return bool(self._is_long)

    def _needs_resampling(self, timed: TimedValues) -> bool:
        if not self.model.config.data.resample or timed.seconds is None:
            return False
        assert self.period is not None
        is_off_grid = abs(math.remainder(timed.seconds[0], self.period)) > 1e-3  # by over a millisecond
        return bool(self.assembler or self._saved_state) or is_off_grid

    def _assemble_values(self, items: Sequence[Sample | Value]) -> Iterator[RowBatch]:
        values = self._values.read(items)
        self._example_time = self._values.example_time
        return self._create_batches(self.ensure_assembler().add_values(values))

    def _assemble_samples(self, timed: TimedValues) -> Iterator[RowBatch]:
        """Pass wide samples to the assembler. As in a file, an empty cell is a tag that did not report."""
        assert timed.seconds is not None and timed.times is not None
        valid_times = (time for time in reversed(timed.times) if time is not None)
        self._example_time = next(valid_times, self._example_time)
        rows, columns = np.nonzero(~np.isnan(timed.values + timed.seconds[:, None]))
        seconds = timed.seconds[rows].tolist()
        values = map(ParsedValue, seconds, columns.tolist(), timed.values[rows, columns].tolist())
        return self._create_batches(self.ensure_assembler().add_values(values))

    def _create_batches(self, rows: Iterator[Row]) -> Iterator[RowBatch]:
        while batch := list(islice(rows, self._batch_size)):
            values = np.array([row.values for row in batch], dtype=float)
            seconds = np.array([row.seconds for row in batch])
            times = [to_display_time(self._example_time, row.seconds) for row in batch]
            self.count_periods(len(batch))
            yield RowBatch(TimedValues(values, times, seconds), is_assembled=True)

    def _describe_unseen_tags(self) -> str | None:
        tags, names = self.ensure_assembler().unseen_tags, self._values.unknown_names
        hint = f" The feed has other names, such as {format_names(names)}." if names else ""
        return f"No value has arrived for {format_names(tags)}.{hint}" if tags else None
