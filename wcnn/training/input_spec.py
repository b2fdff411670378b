"""The preprocessing that a module was trained with, which must also be applied to any other data."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from wcnn.config import Config
from wcnn.data.dataset import UNTRAINED, Corpus, segment_recordings
from wcnn.data.file_format import Format
from wcnn.data.parsing.labels import list_class_names, unify_class_names
from wcnn.data.preprocessing.concatenation import join_contiguous
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.data.readers.reader import Data, log_notes, read
from wcnn.data.recording import find_tags, format_names, normalize_name, require_tags
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.whitening import Whitening

log = logging.getLogger(__name__)

_WHITENING_ARRAYS = ("mean", "scale", "kernel", "bias")
SCALING_TOLERANCE = 1e-3  # in standard deviations; another BLAS rounds the same fit differently


@dataclass(frozen=True)
class InputSpec:
    """Everything needed to convert raw data to a network's windows and targets.

    Attributes:
        tags: The names of the input columns, in order.
        classes: The class names. Class 0 is normal.
        hard: The class indices of the hard faults.
        period: Seconds between rows, or None without timestamps.
        format: How the training files wrote dates and numbers.
        whitening: The scaling and whitening.
        config: The settings for reading data and cutting windows.
    """

    tags: list[str]
    classes: list[str]
    hard: list[int]
    period: float | None
    format: Format
    whitening: Whitening
    config: Config

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, which `torch.load` accepts under `weights_only=True`."""
        return {
            "tags": list(map(str, self.tags)),
            "classes": list(map(str, self.classes)),
            "hard": list(map(int, self.hard)),
            "period": None if self.period is None else float(self.period),
            "format": self.format.to_dict(),
            "whitening": {name: torch.tensor(getattr(self.whitening, name)) for name in _WHITENING_ARRAYS},
            "config": self.config.model_dump(mode="json", include={"data", "model"}),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the spec that `to_dict` stored."""
        return cls(
            tags=stored["tags"],
            classes=stored["classes"],
            hard=stored["hard"],
            period=stored["period"],
            format=Format.from_dict(stored["format"]),
            whitening=Whitening(*(stored["whitening"][name].cpu().numpy() for name in _WHITENING_ARRAYS)),
            config=Config.model_validate(stored["config"]).as_stored(),
        )

    def has_same_tags(self, other: "InputSpec") -> bool:
        """Return whether `other` has these tags in this order."""
        return find_tags(other.tags, self.tags) == list(range(len(self.tags)))

    def has_same_scaling(self, other: "InputSpec") -> bool:
        """Return whether `other`, which has the same tags, scales and whitens rows as this spec does."""
        expected, actual = self.whitening, other.whitening
        errors = [(expected.mean - actual.mean) / expected.scale, actual.scale / expected.scale - 1]
        if self.config.model.whiten:
            if expected.kernel.shape != actual.kernel.shape:
                return False
            kernel_scale = np.maximum(np.abs(expected.kernel).max(axis=0), 1)
            errors.append((expected.kernel - actual.kernel) / kernel_scale)
        return all(np.abs(error).max() <= SCALING_TOLERANCE for error in errors)

    def prepend_classes(self, dataset: Corpus) -> Corpus:
        """Return `dataset` without folds, with this spec's classes followed by those that only it has."""
        known_names = {normalize_name(name) for name in self.classes}
        classes = [
            *self.classes,
            *(name for name in dataset.classes if normalize_name(name) not in known_names),
        ]
        recordings = {split: unify_class_names(runs, classes) for split, runs in dataset.recordings.items()}
        segments = {
            split: segment_recordings(runs, dataset.tags, classes, dataset.config)
            for split, runs in recordings.items()
        }
        return replace(dataset, classes=classes, recordings=recordings, segments=segments, folds=[])

    def load_test_dataset(self, config: Config, data: Data) -> Corpus:
        """Read `data` as a dataset with this spec's tags and classes, in which every row is test data."""
        recordings = read(data, config.data.model_copy(update={"tags": self.tags}), self.format)
        log_notes(recordings)
        for recording in recordings:
            require_tags(self.tags, recording.tags, recording.name)
            if self.period and recording.period and not is_same_period(recording.period, self.period):
                raise WcnnError(
                    f"{recording.name} has a sample period of {recording.period:g} s and the training data "
                    f"one of {self.period:g} s. Export it at that period, or set data.resample."
                )
        recordings = join_contiguous(unify_class_names(recordings, self.classes), config.data)
        unknown_names = [name for name in list_class_names(recordings) if name not in self.classes]
        if unknown_names:
            log.warning("The module has no class %s. Its windows are excluded.", format_names(unknown_names))
        segments = segment_recordings(recordings, self.tags, self.classes, config)
        if all((segment.classes[config.model.window - 1 :] == UNTRAINED).all() for segment in segments):
            raise WcnnError(
                f"The data has no window of {config.model.window} complete rows in a class of the module "
                f"({format_names(self.classes)}). Check its labels and missing values."
            )
        return Corpus(
            tags=self.tags,
            classes=self.classes,
            period=self.period,
            units={},
            recordings={"train": [], "validation": [], "test": recordings},
            segments={"train": [], "validation": [], "test": segments},
            format=self.format,
            whole=recordings,
            learnable=[np.zeros(len(recording), dtype=bool) for recording in recordings],
            config=config,
        )
