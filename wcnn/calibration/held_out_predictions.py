"""The classifier's and the detector's outputs on held-out recordings, computed once for all thresholds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from wcnn.config import NORMAL_INDEX
from wcnn.constants import CALIBRATION
from wcnn.data.array_operations import count_consecutive_true
from wcnn.data.preprocessing.segments import find_observable_rows
from wcnn.data.recording import Recording
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.batch_prediction import iterate_chunks
from wcnn.monitoring.inference.diagnosis import Diagnosis
from wcnn.monitoring.inference.feature_pipeline import Batch, FeaturePipeline
from wcnn.monitoring.inference.model_components import CalibrationParameters, ModelComponents
from wcnn.monitoring.inference.pipeline import classify_samples, get_chunk_size


class Fold(NamedTuple):
    """A model, whose calibration is ignored, and labeled recordings that it was not trained on."""

    model: ModelComponents
    recordings: Sequence[Recording]


class LabeledBatch(NamedTuple):
    """A batch of windows with the classifier's probabilities and the targets.

    Attributes:
        targets: The class of each window's newest row, or -1 for a class that the model lacks.
        is_single_class: Whether each window lies entirely in that class, or ends late in a shorter fault.
    """

    batch: Batch
    probabilities: np.ndarray | None
    targets: np.ndarray
    is_single_class: np.ndarray


class HeldOutPredictions:
    """The outputs of each fold's model on its recordings. Arrays have one entry for each scored window.

    Attributes:
        is_normal: The entirely normal windows, except within one window after a score above
            `CALIBRATION.upset_score`. Such a stop, dropout or upset must not raise the thresholds.
        is_used: The windows on which thresholds are fitted: `is_normal`, and single-class fault windows.
    """

    def __init__(self, folds: Sequence[Fold]) -> None:
        self._window = folds[0].model.window
        self._recordings = [
            (fold.model, list(_classify_recording(fold.model, recording, _compute_stride(*fold))))
            for fold in folds
            for recording in fold.recordings
        ]
        self._batches = [labeled for _, batches in self._recordings for labeled in batches]
        if not any((item.is_single_class & (item.targets == NORMAL_INDEX)).any() for item in self._batches):
            raise WcnnError("The validation data has no full window of normal operation. Add normal history.")
        self.targets = np.concatenate([labeled.targets for labeled in self._batches])
        self.scores = np.concatenate([labeled.batch.scores.score for labeled in self._batches])
        is_single_class = np.concatenate([labeled.is_single_class for labeled in self._batches])
        is_normal = is_single_class & (self.targets == NORMAL_INDEX)
        is_upset = is_normal & (self.scores > CALIBRATION.upset_score)
        is_in_control = is_normal & (count_consecutive_true(~is_upset, self._window) >= self._window)
        self.is_normal = is_in_control if is_in_control.any() else is_normal
        self.is_used = self.is_normal | (is_single_class & (self.targets > NORMAL_INDEX))

    @property
    def probabilities(self) -> np.ndarray:
        outputs = [labeled.probabilities for labeled in self._batches]
        return np.concatenate([output for output in outputs if output is not None])

    @property
    def ensemble_outputs(self) -> np.ndarray:
        outputs = [labeled.batch.ensemble_outputs for labeled in self._batches]
        return np.concatenate([output for output in outputs if output is not None])

    @property
    def episode_ids(self) -> np.ndarray:
        """A number for each window, which increases when the recording or the class changes."""
        counts = [sum(len(labeled.targets) for labeled in batches) for _, batches in self._recordings]
        recording_ids = np.repeat(np.arange(len(counts)), counts)
        return np.r_[0, ((np.diff(recording_ids) != 0) | (np.diff(self.targets) != 0)).cumsum()]

    @cached_property
    def energies(self) -> np.ndarray:
        """Each window's mean squared whitening feature: a distance from normal that needs no network."""
        energies = []
        for batch, *_ in self._batches:
            assert batch.features is not None
            length = self._window - (len(batch.rows) - len(batch.features))
            row_energies = np.square(batch.features, dtype=float).mean(axis=1)
            energies.append(np.convolve(row_energies, np.ones(length) / length, "valid")[batch.starts])
        return np.concatenate(energies)

    def iterate_diagnoses(
        self, parameters: CalibrationParameters
    ) -> Iterator[tuple[Diagnosis, LabeledBatch]]:
        """Yield each batch with a `Diagnosis` that uses `parameters`, new for each recording and stop."""
        for model, batches in self._recordings:
            for _, group in groupby(batches, lambda labeled: labeled.batch.stop_count):
                diagnosis = Diagnosis(replace(model, calibration=parameters))
                yield from ((diagnosis, labeled) for labeled in group)


def _compute_stride(model: ModelComponents, recordings: Sequence[Recording]) -> int:
    """Return 1 if consecutive windows are needed, else a stride for up to 3 * `validation_windows`."""
    settings = model.config.monitor
    if settings.evidence or settings.unknown or model.classifier is None:
        return 1
    return 1 + sum(map(len, recordings)) // (3 * model.config.model.preliminary.validation_windows)


def _classify_recording(model: ModelComponents, recording: Recording, stride: int) -> Iterator[LabeledBatch]:
    features = FeaturePipeline(model)
    targets = pd.Index(model.classes).get_indexer(recording.labels)
    is_single_class = find_observable_rows(targets, model.window)
    offset = 0
    for values, seconds in iterate_chunks(model, recording, get_chunk_size(model)):
        for output, classified in classify_samples(features, values, seconds, stride):
            for batch, probabilities in classified:
                rows = offset + batch.samples
                if len(rows) and batch.status is None:
                    yield LabeledBatch(batch, probabilities, targets[rows], is_single_class[rows])
            offset += output.sample_count
