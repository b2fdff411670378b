"""The pipeline from samples to results, which batch prediction, streams and evaluation all use."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

from wcnn.data.preprocessing.time_grid import GAP
from wcnn.monitoring.inference.decision import Decision
from wcnn.monitoring.inference.diagnosis import compute_adjusted_log_probabilities
from wcnn.monitoring.inference.feature_pipeline import BLOCK_ROWS, Batch, FeatureOutput, FeaturePipeline
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.reading import Result, Status
from wcnn.serialization import stored

log = logging.getLogger(__name__)

_VALUES_PER_CHUNK = 2**17
_SAMPLES_PER_TASK = 4 * BLOCK_ROWS
_WARNING_INTERVAL = 1000  # samples before a warning is repeated

ClassifiedBatch = tuple[Batch, np.ndarray | None]
_get_threadpool_controller = cache(ThreadpoolController)


def get_chunk_size(model: ModelComponents) -> int:
    """Return how many samples to pass to `Pipeline.process_samples` at a time, to bound the memory use."""
    return min(max(_VALUES_PER_CHUNK // len(model.tags), BLOCK_ROWS), 32 * BLOCK_ROWS)


def get_network_inputs(model: ModelComponents, batch: Batch) -> np.ndarray:
    """Return the float32 rows from which the classifier gathers the windows of `batch`."""
    inputs = batch.features if model.config.model.whiten else model.whitening.standardize_rows(batch.rows)
    assert inputs is not None
    return inputs.astype(np.float32, copy=False)


def classify_batch(model: ModelComponents, batch: Batch) -> ClassifiedBatch:
    """Return the windows of `batch` that have finite outputs, and their probabilities if they are classified.

    A NaN from the classifier or the detector would read as normal: its argmax is 0, and it is not above 1.
    """
    outputs = batch.scores.score
    probabilities = None
    if model.classifier is not None and batch.status is None:
        probabilities = model.classifier.predict_probabilities(get_network_inputs(model, batch), batch.starts)
        outputs = outputs + probabilities[:, 0]  # They are normalized, so one NaN makes all NaN.
    is_finite = np.isfinite(outputs)
    if np.count_nonzero(is_finite) == len(is_finite):
        return batch, probabilities
    return batch.select_samples(is_finite), None if probabilities is None else probabilities[is_finite]


def calibrate_probabilities(model: ModelComponents, probabilities: np.ndarray) -> np.ndarray:
    """Return the probabilities whose argmax is `window_label`, given those of `classify_batch`."""
    return np.exp(compute_adjusted_log_probabilities(probabilities, model.calibration.adjustment))


def classify_samples(
    features: FeaturePipeline, values: np.ndarray, seconds: np.ndarray | None, stride: int = 1
) -> Iterator[tuple[FeatureOutput, Iterator[ClassifiedBatch]]]:
    """Yield the features and the classified batches of each slice of samples, classifying in a second thread.

    `features` processes all samples before the first yield. Only every `stride`-th window is classified.
    """
    # The matrices are small, and idle BLAS threads would spin on the core that the classifier needs.
    with _get_threadpool_controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(1) as worker:
        tasks = []
        for start in range(0, len(values), _SAMPLES_PER_TASK):
            rows = slice(start, start + _SAMPLES_PER_TASK)
            output = features.process_samples(values[rows], None if seconds is None else seconds[rows])
            batches = [batch.select_samples(slice(None, None, stride)) for batch in output.batches]
            tasks.append((output, worker.map(partial(classify_batch, features.model), batches)))
        yield from tasks


@dataclass(init=False)
class Pipeline:
    """Chains the `FeaturePipeline`, the classifier and the `Decision`. Results do not depend on chunking.

    `probabilities`, samples x classes, receives the calibrated probabilities of each classified sample.
    `warnings` receives the warnings, which are otherwise logged.
    """

    features: FeaturePipeline = stored("observation")
    decision: Decision = stored("diagnosis")
    sample_count: int = stored("samples-so-far")

    def __init__(
        self,
        model: ModelComponents,
        probabilities: np.ndarray | None = None,
        warnings: list[str] | None = None,
    ) -> None:
        self.model = model
        self._probabilities = probabilities
        self.features = FeaturePipeline(model)
        self.decision = Decision(model)
        self.sample_count = 0
        self._warned_at: dict[str, int] = {}
        self._warnings = warnings

    def create_unscored_result(self, status: Status) -> Result:
        """Return a result with `status` and the current alarm, for a time that has no sample."""
        self.decision.reset_after_stop(self.features.stop_count)
        result = self.decision.get_alarm_result(status)
        return result._replace(missing=list(self.model.tags)) if status == Status.NO_DATA else result

    def process_samples(self, values: np.ndarray, seconds: np.ndarray | None) -> list[Result]:
        """Return a result for each of the next samples. See `FeaturePipeline.process_samples`."""
        if len(values) <= BLOCK_ROWS:
            output = self.features.process_samples(values, seconds)
            classified = [classify_batch(self.model, batch) for batch in output.batches]
            return self._compute_results(output, classified)
        tasks = classify_samples(self.features, values, seconds)
        return [result for task in tasks for result in self._compute_results(*task)]

    def _compute_results(self, output: FeatureOutput, classified: Iterable[ClassifiedBatch]) -> list[Result]:
        """Return a result for every sample, scored or not, with its missing tags."""
        decision = self.decision
        decision.reset_after_stop(output.initial_stop_count)
        initial_alarm = (decision.alarm.is_active, decision.alarm_tags, decision.deviations)
        if self._warnings is not None:
            self._warnings += output.warnings
        else:
            for message in output.warnings:
                self._log_warning(message)
        results: list[Result] = []

        def add_unscored_results(stop: int) -> None:
            for sample in range(len(results), stop):
                previous = (
                    results[-1] if results else Result.create_undiagnosed(Status.NO_DATA, *initial_alarm)
                )
                results.append(previous.copy_alarm(output.statuses.get(sample, Status.NO_DATA)))

        for batch, probabilities in classified:
            if samples := batch.samples.tolist():
                for sample, result in zip(samples, decision.decide_batch(batch, probabilities)):
                    if sample > len(results):
                        add_unscored_results(sample)
                    results.append(result)
            if self._probabilities is not None and probabilities is not None:
                calibrated = calibrate_probabilities(self.model, probabilities)
                self._probabilities[self.sample_count + batch.samples] = calibrated
        add_unscored_results(output.sample_count)
        self.sample_count += output.sample_count

        for sample, is_plant_wide in output.unconfirmed_stops.items():
            if sample != GAP and (is_plant_wide or not results[sample].alarm):
                results[sample] = results[sample].copy_alarm(Status.STOPPED)
        for sample, tags in output.missing.items():
            results[sample] = results[sample]._replace(missing=[self.model.tags[tag] for tag in tags])
        return results

    def _log_warning(self, message: str) -> None:
        """Log `message` unless it was logged within the last `_WARNING_INTERVAL` samples."""
        cutoff = self.sample_count - _WARNING_INTERVAL
        self._warned_at = {text: sample for text, sample in self._warned_at.items() if sample > cutoff}
        if message not in self._warned_at:
            log.warning("Monitor: %s.", message)
            self._warned_at[message] = self.sample_count
