"""A Lightning callback that fits and evaluates the comparator: the multi-scale baseline detector."""

from collections.abc import Iterator
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from wcnn.comparator import MultiScaleMonitor
from wcnn.config import Config
from wcnn.data.dataset import UNTRAINED, Corpus
from wcnn.data.recording import find_constant_spans
from wcnn.detectors.multiscale import MultiScaleDetector
from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.literature import DetectionAccumulator
from wcnn.serialization import pack_fields, split_arrays, unpack_fields
from wcnn.training.datamodules import PlantDataModule

MAX_TUNING_ROW_COUNT = 1000  # rows from a fault's onset on, which bounds the time of `comparator.tune`
CHART_POINT_COUNT = 60


def _find_fault_spans(class_indices: np.ndarray) -> list[tuple[int, int]]:
    """Return the (start, stop) of each fault episode: consecutive rows of one class other than 0 (normal)."""
    return [(start, stop) for start, stop in find_constant_spans(class_indices) if class_indices[start] != 0]


def _iterate_fault_episodes(dataset: Corpus, lookback: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each validation fault's rows, with up to `lookback` rows before them, and the onset's index."""
    for segment in dataset.segments["validation"]:
        for start, stop in _find_fault_spans(segment.classes):
            if start > 0:  # Otherwise the onset precedes the segment.
                onset = min(start, lookback)
                yield segment.values[start - onset : min(stop, start + MAX_TUNING_ROW_COUNT)], onset


def _log_chart(logger: TensorBoardLogger, tag: str, scores: np.ndarray, start: int, stop: int) -> None:
    """Log evenly spaced `scores` of the episode `start:stop`, and of up to half as many rows before it."""
    first = max(0, start - (stop - start) // 2)
    for row in np.unique(np.linspace(first, stop - 1, CHART_POINT_COUNT, dtype=int)).tolist():
        if np.isfinite(scores[row]):
            logger.experiment.add_scalar(tag, scores[row], row - start)


class ComparatorCallback(lightning.Callback):
    """Fits the multi-scale comparator once, and evaluates it on the CNN's validation and test runs.

    It needs a `PlantDataModule`. Under DDP, rank 0 fits the comparator and broadcasts it.

    Attributes:
        comparator: The fitted comparator, or None. Checkpoints store it as tensors.
        measures: The metrics by split: false alarm rate, detection rate, latency and missed onsets.
    """

    def __init__(self) -> None:
        self.comparator: MultiScaleMonitor | None = None
        self.measures: dict[str, dict[str, Any]] = {}

    def fit(self, corpus: Corpus, config: Config) -> MultiScaleMonitor:
        """Fit the comparator on the normal training runs, and calibrate it on the normal validation runs."""
        normal_validation_runs = corpus.normal("validation")
        comparator = MultiScaleMonitor(**config.comparator.model_dump(exclude={"tune"}))
        comparator.fit(corpus.normal("train")).calibrate(normal_validation_runs)
        if config.comparator.tune:
            faults = list(_iterate_fault_episodes(corpus, comparator.detector_.warm_up_rows))
            if not faults:
                raise WcnnError("The validation data has no fault onset. Set comparator.tune=false.")
            comparator.tune(normal_validation_runs, faults)
        self.comparator = comparator
        return comparator

    def score(self, corpus: Corpus, split: str, logger: Logger | None, charts: bool = True) -> None:
        """Evaluate the fitted comparator on the `validation` or `test` split, and log the metrics.

        With `charts`, a `TensorBoardLogger` also gets the scores of each class's first episode, as a scalar
        whose step is the number of samples since the onset.
        """
        assert self.comparator is not None
        accumulator = DetectionAccumulator()
        charted_classes = set()
        for segment in corpus.segments[split]:
            scores = self.comparator.score_samples(segment.values)
            labels = np.array(corpus.classes, dtype=object)[segment.classes]
            labels[segment.classes == UNTRAINED] = "other"
            minutes = np.arange(len(segment)) * (corpus.period or 60) / 60  # without a period, one a row
            accumulator.add_recording(scores, labels, minutes)
            # A segment without a fault is charted as normal.
            for onset, stop in _find_fault_spans(segment.classes) or [(0, len(segment))]:
                name = labels[onset]
                if charts and isinstance(logger, TensorBoardLogger) and name not in charted_classes:
                    charted_classes.add(name)
                    _log_chart(logger, f"views_of_comparator_{split}/{name}", scores, onset, stop)
        is_first_evaluation = split not in self.measures
        self.measures[split] = accumulator.compute_metrics()
        if logger is not None and is_first_evaluation:
            metrics = {name: value for name, value in self.measures[split].items() if value is not None}
            logger.log_metrics({f"{split}_comparator/{name}": value for name, value in metrics.items()}, 0)

    def _fit_and_score(self, trainer: lightning.Trainer, split: str) -> None:
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, PlantDataModule):
            raise WcnnError("ComparatorCallback needs complete runs. Pass a PlantDataModule as datamodule.")
        error_message = None
        if trainer.is_global_zero:
            try:
                if self.comparator is None:
                    self.fit(data.corpus, data.config)
                if split not in self.measures:
                    has_charts = data.config.trainer.figures and split == "test"
                    self.score(data.corpus, split, trainer.logger, has_charts)
            except WcnnError as error:  # It must reach the other ranks, or they would block forever.
                error_message = str(error)
        if trainer.world_size > 1:
            error_message, state = trainer.strategy.broadcast((error_message, self.state_dict()))
            self.load_state_dict(state)
        if error_message:
            raise WcnnError(error_message)

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._fit_and_score(trainer, "validation")

    def on_test_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._fit_and_score(trainer, "test")

    def state_dict(self) -> dict[str, Any]:
        if self.comparator is None:
            return {}
        arrays, constants = split_arrays(pack_fields(self.comparator.detector_))
        return {
            "settings": self.comparator.get_params(),
            "tensors": {name: torch.tensor(array) for name, array in arrays.items()},
            "constants": constants,
            "measures": self.measures,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "tensors" not in state_dict:  # `_fit_and_score` then fits the comparator.
            return
        arrays = {name: tensor.cpu().numpy() for name, tensor in state_dict["tensors"].items()}
        self.comparator = MultiScaleMonitor(**state_dict["settings"])
        self.comparator.detector_ = unpack_fields(MultiScaleDetector, arrays | state_dict["constants"])
        self.measures = state_dict["measures"]
