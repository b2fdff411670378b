"""The pipeline's first stage: from samples to windows, detector scores and the guard (a range check)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from wcnn.data.preprocessing.sensor_validation import SensorValidator, ValidatedRows
from wcnn.data.preprocessing.shutdown_rule import StopCounter, StopRule
from wcnn.data.preprocessing.time_grid import GAP, TimeGrid
from wcnn.data.recording import find_constant_spans
from wcnn.detectors.base import Scores, Tracker
from wcnn.detectors.guard import GuardTracker
from wcnn.monitoring.inference.ewma_features import EwmaFeatures
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.whitening import Imputer
from wcnn.monitoring.inference.window_buffer import WindowBuffer
from wcnn.monitoring.reading import Status
from wcnn.serialization import stored

BLOCK_ROWS = 128  # small enough that the arrays stay in the CPU cache


class Batch(NamedTuple):
    """Consecutive rows, and the scored samples among them. Arrays have one entry for each such sample.

    Attributes:
        rows: Rows x tags in plant units, with imputed values for failed sensors.
        features: The whitening's features of those rows. None in a model that needs none.
        starts: The first row of each sample's window.
        samples: Each sample's index.
        failed: Samples x tags: the tags whose newest value is imputed.
        unscored: Samples x tags: `failed`, and the tags whose newest value is forward-filled or stuck.
        imputed: Samples x tags: the tags that have an imputed value anywhere in the window.
        scores: The detector's output.
        guard_ratios: The output of `GuardTracker.update`.
        ensemble_outputs: Samples x classifiers x classes of log probabilities, if the model has an ensemble.
        stop_count: The number of plant stops (`data.stopped`) so far.
        is_complete: If true, `failed`, `unscored` and `imputed` are all false.
        status: `WARMING_UP` or `NO_DATA` if the windows cannot be diagnosed, and otherwise None.
    """

    rows: np.ndarray
    features: np.ndarray | None
    starts: np.ndarray
    samples: np.ndarray
    failed: np.ndarray
    unscored: np.ndarray
    imputed: np.ndarray
    scores: Scores
    guard_ratios: np.ndarray | None
    ensemble_outputs: np.ndarray | None
    stop_count: int
    is_complete: bool = False
    status: Status | None = None

    def select_samples(self, index: np.ndarray | slice) -> "Batch":
        """Return the batch with a subset of its samples."""
        return self._replace(
            starts=self.starts[index],
            samples=self.samples[index],
            failed=self.failed[index],
            unscored=self.unscored[index],
            imputed=self.imputed[index],
            scores=self.scores.select(index),
            guard_ratios=None if self.guard_ratios is None else self.guard_ratios[index],
            ensemble_outputs=None if self.ensemble_outputs is None else self.ensemble_outputs[index],
        )


@dataclass(slots=True)
class FeatureOutput:
    """The output for consecutive samples. A sample that is in neither `batches` nor `statuses` has no data.

    Attributes:
        initial_stop_count: The number of plant stops before these samples.
        batches: The scored samples, in order.
        statuses: By index, the status of samples in a plant stop or in the start-up after it.
        unconfirmed_stops: By index, the samples that have matched `data.stopped` for at most `data.hold`
            rows, each with whether most tags have jumped from their values before the stop.
        missing: By a sample's index, the indices of its missing tags, if any.
    """

    sample_count: int
    initial_stop_count: int
    warnings: list[str]
    batches: list[Batch] = field(default_factory=list)
    statuses: dict[int, Status] = field(default_factory=dict)
    unconfirmed_stops: dict[int, bool] = field(default_factory=dict)
    missing: dict[int, list[int]] = field(default_factory=dict)


@dataclass(init=False)
class FeaturePipeline:
    """Passes samples through the time grid, sensor validation, the buffer, the detector and the guard.

    In a gap, too many tags are missing to diagnose. The detector and the guard still score its rows.

    Attributes:
        stop_count: The number of confirmed stops (`data.stopped`).
        start_up_rows_left: Rows that must still pass after a stop before any is scored.
        warm_up_rows_left: Rows that must still pass, outside gaps, before a window is diagnosed.
        rows_since_gap: Consecutive rows outside a gap.
    """

    grid: TimeGrid = stored("time-grid")
    validator: SensorValidator = stored("tag-screen")
    buffer: WindowBuffer = stored("window-queue")
    tracker: Tracker = stored("detection")
    guard: GuardTracker = stored("guard")
    ewma: EwmaFeatures | None = stored("running-statistics")
    stop_counter: StopCounter = stored("stop-counter")
    stop_count: int = stored("stop-count")
    start_up_rows_left: int = stored("start-up-rows-left")
    warm_up_rows_left: int = stored("warm-up-rows-left")
    rows_since_gap: int = stored("rows-since-gap")

    def __init__(self, model: ModelComponents) -> None:
        self.model = model
        self._max_fill_rows = model.config.data.hold
        self._stop_rule = StopRule(model.config.data.stopped, model.tags, model.input_dtype)
        self.grid = TimeGrid(model.period, model.window, self._max_fill_rows, model.grid_rule)
        self.validator = SensorValidator(model.whitening.mean, self._max_fill_rows, model.ranges)
        imputer = Imputer(model.whitening, model.ranges.low, model.ranges.high)
        needs_features = model.classifier is not None or model.profiles is not None
        self.buffer = WindowBuffer(model.window, imputer, needs_features)
        self.tracker = model.detector.create_tracker()
        self.guard = GuardTracker(model.guard, model.config.monitor.on_delay)
        self.ewma = None if model.ensemble is None else EwmaFeatures(model.ensemble.rule)
        self.stop_counter = StopCounter()
        self.stop_count = 0
        self.start_up_rows_left = 0
        self.warm_up_rows_left = model.warm_up_rows
        self.rows_since_gap = model.warm_up_interval * model.window

    def process_samples(self, values: np.ndarray, seconds: np.ndarray | None) -> FeatureOutput:
        """Process the next samples.

        Args:
            values: Samples x tags. NaN is a missing value and infinity one that is out of range.
            seconds: Each sample's time, or None where the data has no times.
        """
        values = values.astype(self.model.input_dtype, copy=False).astype(float, copy=False)
        rows, samples, off_period_rows = self.grid.align_samples(values, seconds)
        all_accepted = rows is values or np.count_nonzero(samples != GAP) == len(values)
        warnings = [] if all_accepted else [self.grid.rejection_reason]
        output = FeatureOutput(len(values), self.stop_count, warnings)
        if not len(rows):
            return output
        if self._stop_rule:
            validated, stopped_rows = self._validate_with_stops(rows, samples, output)
        else:
            validated, stopped_rows = self.validator.validate_rows(rows), np.zeros(len(rows), dtype=np.int64)
        if off_period_rows:
            warnings.append(f"samples are not {self.grid.period:g} s apart, the model's sample period")
            is_on_period = np.isin(np.arange(len(rows)), off_period_rows, invert=True)
            validated = validated._replace(
                is_scorable=validated.is_scorable & is_on_period, is_complete=False
            )
        is_stopped = stopped_rows > self._max_fill_rows
        for start, stop in _split_blocks(validated, is_stopped):
            if is_stopped[start]:
                self._handle_stop(is_new=stopped_rows[start] == self._max_fill_rows + 1)
                output.statuses.update(dict.fromkeys(samples[start:stop].tolist(), Status.STOPPED))
            else:
                block = validated if stop - start == len(rows) else validated.slice_rows(start, stop)
                self._process_block(block, samples[start:stop], output)
        if not validated.is_complete and np.count_nonzero(validated.is_missing):
            self._report_missing_tags(validated, samples, stopped_rows, output)
            is_running = (samples != GAP) & (stopped_rows == 0)
            warnings += validated.describe_imputation(rows, is_running, self.model.tags)
        return output

    def fill_buffers(self, rows: np.ndarray, failed: np.ndarray) -> None:
        """Fill the buffer and the detector's state with validated rows x tags, and discard their scores."""
        is_usable = is_scorable = np.ones(len(rows), dtype=bool)
        validated = ValidatedRows(rows, failed, failed, failed, is_usable, is_scorable)
        for start, stop in _split_blocks(validated, is_stopped=np.zeros(len(rows), dtype=bool)):
            self._score_block(validated.slice_rows(start, stop), np.arange(start, stop))
        self.warm_up_rows_left = max(self.warm_up_rows_left - len(rows), 0)

    def _validate_with_stops(
        self, rows: np.ndarray, samples: np.ndarray, output: FeatureOutput
    ) -> tuple[ValidatedRows, np.ndarray]:
        """Return the validated rows, with unconfirmed stops as missing, and `StopCounter`'s counts."""
        counts = self.stop_counter.update(self._stop_rule, rows, self._max_fill_rows)
        is_unconfirmed = (counts > 0) & (counts <= self._max_fill_rows)
        validated = self.validator.validate_rows(np.where(is_unconfirmed[:, None], np.nan, rows))
        if np.count_nonzero(is_unconfirmed):
            has_jumped = self.model.guard.find_jumps(rows[is_unconfirmed], validated.values[is_unconfirmed])
            is_plant_wide = 2 * has_jumped.sum(axis=1) > max(2, np.isfinite(self.model.guard.std).sum())
            output.unconfirmed_stops.update(zip(samples[is_unconfirmed].tolist(), is_plant_wide.tolist()))
        return validated, counts

    def _handle_stop(self, is_new: bool) -> None:
        self.stop_count += bool(is_new)
        self.start_up_rows_left = self.model.warm_up_rows
        self.tracker.begin_start_up()
        self.guard.reset()
        self._start_warm_up()

    def _start_warm_up(self) -> None:
        self.warm_up_rows_left = self.model.warm_up_rows
        if self.ewma is not None:
            self.ewma.reset()

    def _score_block(self, block: ValidatedRows, samples: np.ndarray) -> Batch:
        buffered = self.buffer.append(block)
        if buffered.corrections is not None:
            self.tracker.correct_recent_rows(buffered.corrections)
        scores = self.tracker.update(buffered.rows[-len(samples) :], block.is_unreliable)
        ensemble_outputs = None
        if self.ewma is not None and self.model.ensemble is not None and block.is_usable[0]:
            assert buffered.features is not None
            ewma_features = self.ewma.update(buffered.features[-len(samples) :])
            ensemble_outputs = self.model.ensemble.predict_log_probabilities(ewma_features, block.is_failed)
        return Batch(
            rows=buffered.rows,
            features=buffered.features,
            starts=np.arange(len(samples)),
            samples=samples,
            failed=block.is_failed,
            unscored=block.is_missing if block.is_complete else block.is_missing | block.is_unreliable,
            imputed=buffered.imputed,
            scores=scores,
            guard_ratios=None,
            ensemble_outputs=ensemble_outputs,
            stop_count=self.stop_count,
            is_complete=buffered.is_complete,
        )

    def _process_block(self, block: ValidatedRows, samples: np.ndarray, output: FeatureOutput) -> None:
        """Score rows of a running plant that are all inside a gap or all outside one."""
        batch = self._score_block(block, samples)
        start_up_rows = min(self.start_up_rows_left, len(samples))
        self.start_up_rows_left -= start_up_rows
        if batch.scores.starting_up is not None:
            start_up_rows = max(start_up_rows, int(np.count_nonzero(batch.scores.starting_up)))
        warm_up_rows = max(self._advance_warm_up(len(samples), is_gap=not block.is_usable[0]), start_up_rows)
        if start_up_rows:
            early_samples = samples[:start_up_rows][block.is_scorable[:start_up_rows]]
            output.statuses.update(dict.fromkeys(early_samples.tolist(), Status.WARMING_UP))
            batch = batch.select_samples(slice(start_up_rows, None))
            block = block.slice_rows(start_up_rows, len(samples))
        if (guard_ratios := self.guard.update(block.values, block.is_missing)) is not None:
            batch = batch._replace(guard_ratios=guard_ratios)
        if not warm_up_rows and (block.is_complete or (block.is_scorable & (samples != GAP)).all()):
            output.batches.append(batch)
            return
        has_values = (batch.samples != GAP) & ~block.is_missing.all(axis=1)
        batch = batch.select_samples(has_values)
        output.batches += _split_by_status(batch, block.is_scorable[has_values], warm_up_rows)

    def _advance_warm_up(self, row_count: int, is_gap: bool) -> int:
        """Return how many of the next rows are in a warm-up. See `warm_up_interval` for gaps."""
        if is_gap:
            if self.rows_since_gap >= self.model.warm_up_interval * self.model.window:
                self._start_warm_up()
            self.rows_since_gap = 0
            return 0
        self.rows_since_gap += row_count
        warm_up_rows = min(self.warm_up_rows_left, row_count)
        self.warm_up_rows_left -= warm_up_rows
        return warm_up_rows

    def _report_missing_tags(
        self, validated: ValidatedRows, samples: np.ndarray, stopped_rows: np.ndarray, output: FeatureOutput
    ) -> None:
        is_running = (samples != GAP) & (stopped_rows == 0)
        is_stopped = (samples != GAP) & (stopped_rows > self._max_fill_rows)
        for row in np.flatnonzero(validated.is_missing.any(axis=1) & (is_running | is_stopped)):
            output.missing[int(samples[row])] = validated.is_missing[row].nonzero()[0].tolist()
        is_absent = validated.is_failed & (self.validator.missing_row_counts > 0)
        if (is_stopped & is_absent[:, self._stop_rule.columns].all(axis=1)).any():
            output.warnings.append("data.stopped's tags are missing, so the status remains stopped")
        if (is_running & ~validated.is_usable).any():
            output.warnings.append("too many tags are missing or frozen to diagnose")


def _split_blocks(validated: ValidatedRows, is_stopped: np.ndarray) -> list[tuple[int, int]]:
    """Split the rows where a gap or a stop begins or ends, and where a failed sensor recovers."""
    row_count = len(validated.values)
    if row_count == 1:
        return [(0, 1)]
    has_recovery = (validated.is_failed[:-1] > validated.is_failed[1:]).any(axis=1)
    changes = np.flatnonzero(has_recovery | np.diff(validated.is_usable) | np.diff(is_stopped)) + 1
    edges = sorted({*range(0, row_count, BLOCK_ROWS), *changes.tolist(), row_count})
    return list(zip(edges, edges[1:]))


def _split_by_status(batch: Batch, is_scorable: np.ndarray, warm_up_rows: int) -> Iterator[Batch]:
    """Split a batch into runs of samples that have no data, are in the warm-up, or can be diagnosed."""
    statuses = (Status.NO_DATA, Status.WARMING_UP, None)
    indices = np.where(is_scorable, np.where(batch.starts < warm_up_rows, 1, 2), 0)  # into `statuses`
    for start, stop in find_constant_spans(indices):
        yield batch.select_samples(slice(start, stop))._replace(status=statuses[indices[start]])
