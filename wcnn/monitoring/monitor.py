"""The live interface: samples or values in, readings out."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from wcnn import filesystem
from wcnn.data.streaming.long_reader import Value
from wcnn.data.streaming.wide_reader import TimedValues
from wcnn.errors import WcnnError
from wcnn.monitoring.alarm_log.log import AlarmLog
from wcnn.monitoring.alarm_log.sqlite_store import get_journal_path
from wcnn.monitoring.inference.batch_prediction import iterate_chunks, read_single_recording
from wcnn.monitoring.inference.pipeline import Pipeline, get_chunk_size
from wcnn.monitoring.model import Model, require_model
from wcnn.monitoring.persistence.state_file import StateFile
from wcnn.monitoring.persistence.state_transfer import describe_model, transfer_state
from wcnn.monitoring.reading import Reading, Result, Status
from wcnn.monitoring.streaming.input_adapter import InputAdapter, RowBatch
from wcnn.monitoring.streaming.row_assembler import resolve_wait
from wcnn.monitoring.streaming.timeout_tracker import TimeoutTracker
from wcnn.serialization import pack_fields

Sample = Mapping[str, Any]
FeedBatch = Sequence[Sample | Value]


class Monitor:
    """Scores a live feed, and returns a reading for each sample.

    Args:
        model: From `wcnn.train` or `wcnn.load`.
        state: A file from which the monitor resumes after a restart or a kill. It may have been written
            with a model from which this one was updated.
        alarms: A CSV file in which to keep a row for each alarm.
        move: Whether to accept the state file of an unrelated model with the same tags and period.

    Raises:
        WcnnError: The state file is damaged, belongs to another model, or is in use by another process.

    Example:
        >>> monitor = wcnn.Monitor(wcnn.load("reactor"))
        >>> monitor.update({"TI-101": 87.2, "PI-102": 1.4}).status
        'warming_up'
    """

    def __init__(
        self,
        model: Model,
        state: str | Path | None = None,
        *,
        alarms: str | Path | None = None,
        move: bool = False,
    ) -> None:
        self.model = require_model(model)
        self._chunk_size = get_chunk_size(model) if state is None else 1  # A state is saved for each row.
        self._adapter = InputAdapter(model, self._chunk_size)
        self._timeouts = TimeoutTracker()
        self._pipeline = Pipeline(model)
        journal_path = get_journal_path(Path(alarms).expanduser().absolute()) if alarms else None
        filesystem.check_outputs([state, alarms, journal_path])
        self._alarm_log: AlarmLog | None = None
        self._state_file = None if state is None else StateFile(Path(state), model)
        try:
            if self._state_file and self._state_file.path.exists():
                self._pipeline, adapter_state = self._state_file.load_state(move)
                self._adapter.resume(self._pipeline.features.grid.last_accepted_time, adapter_state)
            self._alarm_log = None if alarms is None else AlarmLog(alarms)
        except BaseException:
            self.close()
            raise
        if self._state_file:
            self._state_file.take_ownership()
        self._last_reading = self._pipeline.create_unscored_result(Status.WARMING_UP).to_reading(time=None)

    def update(self, sample: Sample | Value | pd.Series) -> Reading:
        """Score one sample. The state file and the alarm log are written before this returns.

        Args:
            sample: Values by tag, and a `time` if there is one. None or NaN is a missing value. It may also
                be a row of a long table, with a `time`, a `tag` and a `value`.

        Returns:
            The reading, whose fields are both keys and attributes. If samples are resampled or arrive one
            tag at a time, it is the reading of the latest complete row.

        Raises:
            WcnnError: The sample seems to have one of the model's tags under another name.
        """
        if isinstance(sample, pd.Series):
            time_field = {"time": sample.name} if isinstance(sample.name, pd.Timestamp) else {}
            sample = time_field | sample.to_dict()
        if not isinstance(sample, (dict, Mapping, Value)):
            raise WcnnError(f"sample must be a dict of values by tag, not {type(sample).__name__}.")
        for readings in self._process_inputs(self._adapter.read_item(sample)):
            self._last_reading = readings[-1]
        return self._last_reading

    def follow(self, feed: Iterable[FeedBatch]) -> Iterator[list[Reading]]:
        """Yield a feed's readings as soon as they are available. Once running, no sample raises an error.

        Args:
            feed: Batches of samples or of single values.
        """
        for arrived in feed:
            yield from self.receive(arrived)
        yield from self.finish()

    def replay(self, file: str | Path) -> Iterator[list[Reading]]:
        """Yield the readings of a file's samples, in batches."""
        recording = read_single_recording(self.model, file)
        size = min(self._chunk_size, 256)  # Bounds the latency of the first readings.
        for index, (values, seconds) in enumerate(iterate_chunks(self.model, recording, size)):
            rows = slice(index * size, (index + 1) * size)
            times = None if recording.time is None else recording.time[rows].tolist()
            batch = RowBatch(TimedValues(values, times, seconds), is_assembled=False)
            yield from self._process_inputs([batch])

    def prepare(
        self, *, wait: float | None = None, of_values: bool = False, values_stand: bool = False
    ) -> None:
        """Configure the kind of feed. Call it before the first sample.

        Args:
            wait: Seconds for which a row waits for late values. By default max(2, period / 10).
            of_values: Whether the feed sends single values, which a model without a period cannot use.
            values_stand: Whether it reports every change, so that a value is valid until the next one.
        """
        self._adapter.wait = wait
        self._adapter.reports_by_exception = values_stand
        if of_values:
            self._adapter.ensure_assembler()

    def receive(self, arrived: FeedBatch) -> Iterator[list[Reading]]:
        """Yield batches of readings for the rows that `arrived` completes. Exhaust the iterator."""
        if len(arrived):
            self._timeouts.record_arrival()
            yield from self._process_inputs(self._adapter.read_items(arrived))

    def tick(self, now: float, is_connected: bool = True) -> Iterator[list[Reading]]:
        """Yield the readings that timeouts produce. Call it after each `receive`, and often in between.

        Rows stop waiting for tags that have not changed, and each period without data gets `no_data`.
        Those readings do not change the state, so a backlog that arrives later is still scored.

        Args:
            now: `time.monotonic()`, from before the last `receive`.
            is_connected: Whether the feed is connected to its source.
        """
        adapter = self._adapter
        is_listening = self._timeouts.is_listening(is_connected)
        if adapter.assembler and adapter.has_times and adapter.assembler.clock.newest_time is not None:
            feed_time = self._timeouts.estimate_feed_time(now, adapter.assembler.clock.newest_time)
            yield from self._process_inputs(adapter.advance_time(feed_time, is_listening))
        if not adapter.period:
            return
        wait = resolve_wait(adapter.wait, adapter.period)
        overdue = self._timeouts.pop_overdue_times(now, adapter.period, wait)
        if overdue:
            adapter.count_periods(len(overdue))
            _, last_seconds = overdue[-1]
            if adapter.assembler and not math.isnan(last_seconds):
                adapter.assembler.skip_rows_until(last_seconds)
            yield [
                self._pipeline.create_unscored_result(Status.NO_DATA).to_reading(time) for time, _ in overdue
            ]

    def finish(self) -> Iterator[list[Reading]]:
        """Yield the readings of the last rows of a feed that has ended."""
        yield from self._process_inputs(self._adapter.flush_rows())
        if self._adapter.assembler:
            self._adapter.check_tags_received()
            self.save()

    def move_to(self, model: Model) -> None:
        """Switch to another model, keeping the buffered rows, the active alarm and the input settings.

        Args:
            model: A model with the same tags and period, such as `wcnn.update` returns.

        Raises:
            WcnnError: Its tags or its period differ. The monitor is then unchanged.
        """
        old = self._pipeline
        self._pipeline = transfer_state(pack_fields(old), describe_model(old.model), old.model.period, model)
        self._pipeline.features.grid.is_resumed = old.features.grid.is_resumed
        self.model = model
        if self._state_file:
            self._state_file.set_model(model)
        self.save()

    def save(self) -> None:
        """Write the state file now, including the values that are not yet part of a row."""
        if self._state_file:
            self._state_file.stage_state(self._pipeline, self._adapter.get_state())
            self._state_file.commit_state()

    def close(self) -> None:
        """Release the state file and the alarm log, as `with` does. An unwritten alarm raises WcnnError."""
        if self._state_file:
            self._state_file.close()
        if self._alarm_log:
            self._alarm_log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _process_inputs(self, batches: Iterable[RowBatch]) -> Iterator[list[Reading]]:
        """Yield each batch's readings, and commit the state only when the caller resumes the generator.

        A killed process therefore never loses a reading. It repeats one only if it is killed between the
        resumption and the renaming of the state file.
        """
        for rows, is_assembled in batches:
            if self._state_file:
                self._state_file.check_owner()
            readings = self._score_assembled_rows(rows) if is_assembled else self._score_rows(rows)
            grid = self._pipeline.features.grid
            are_duplicates = grid.is_resumed and grid.last_accepted_time is not None
            if self._state_file and not are_duplicates:
                self._state_file.stage_state(self._pipeline, self._adapter.get_state())
            if self._alarm_log and not are_duplicates:
                self._alarm_log.record(readings)
            if readings:
                seconds = math.nan if rows.seconds is None else float(rows.seconds[-1])
                self._timeouts.record_reading(readings[-1]["time"], seconds)
                yield readings
            if self._state_file:
                self._state_file.commit_state()

    def _score_assembled_rows(self, rows: TimedValues) -> list[Reading]:
        """Return the readings of rows assembled from single values. As in a file, duplicates get none."""
        assert rows.seconds is not None and rows.times is not None
        grid = self._pipeline.features.grid
        last_time = -math.inf if grid.last_accepted_time is None else grid.last_accepted_time
        if (np.diff(rows.seconds, prepend=last_time) > 0).all():
            return self._score_rows(rows)
        readings = []
        for i, seconds in enumerate(rows.seconds):
            last_time = -math.inf if grid.last_accepted_time is None else grid.last_accepted_time
            row = TimedValues(rows.values[i : i + 1], [rows.times[i]], rows.seconds[i : i + 1])
            row_readings = self._score_rows(row)
            if seconds > last_time or grid.last_accepted_time != last_time:
                readings += row_readings
        return readings

    def _score_rows(self, rows: TimedValues) -> list[Reading]:
        """Return a reading for each row. Rows without times are numbered."""
        start = self._pipeline.sample_count
        times = range(start, start + len(rows.values)) if rows.times is None else rows.times
        if self._state_file and rows.seconds is not None:
            results = self._state_file.duplicates.process_sample(self._pipeline, rows.values, rows.seconds)
        else:
            results = self._pipeline.process_samples(rows.values, rows.seconds)
        return list(map(Result.to_reading, results, times))
