"""The learned components of a model, with every constant that a reading depends on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wcnn.config import Config
from wcnn.constants import DECISION
from wcnn.data.file_format import Format
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.preprocessing.time_grid import GridRule
from wcnn.detectors.base import Detector, Explanation, Scores
from wcnn.detectors.guard import Guard
from wcnn.monitoring.inference.confidence import Confidence
from wcnn.monitoring.inference.cusum import CusumRule
from wcnn.monitoring.inference.ensemble import Ensemble, EnsembleCombiner
from wcnn.monitoring.inference.missing_sensor_rule import MissingSensorRule
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.monitoring.inference.open_set import ClassProfiles
from wcnn.monitoring.inference.whitening import Whitening
from wcnn.serialization import pack_fields, stored, stored_if_set
from wcnn.summary import Summary


@dataclass(frozen=True)
class CalibrationParameters:
    """The thresholds and probability adjustments that calibration fits.

    Attributes:
        adjustment: Classes x classes, by which the networks' probabilities are multiplied.
        label_cusum: Selects the active class.
        flag_cusum: Filters the detector's flags. None if its own thresholds meet the false-alarm budget.
        open_set_thresholds: Classes x `OpenSetStatistic`: the values beyond which a fault is unknown.
        confidence: Predicts the probability that a label is correct.
        combiner: Combines the ensemble's probabilities with the cascade's. None without an ensemble.
        alarm_cusum: Delays the alarm of a labeled fault. None if the alarm is immediate.
        typical_distances: With few episodes, each class's median short distance. A larger one lowers the
            confidence by the ratio of the root mean squares.
        min_bias_distances: With few episodes, the short distance up to which each class passes the bias test.
    """

    adjustment: np.ndarray = stored("probability-adjustment")
    label_cusum: CusumRule = stored("class-evidence")
    flag_cusum: CusumRule | None = stored("detector-evidence")
    open_set_thresholds: np.ndarray = stored("open-set-thresholds")
    confidence: Confidence = stored("label-confidence")
    combiner: EnsembleCombiner | None = stored("member-pooling", None)
    alarm_cusum: CusumRule | None = stored("alarm-evidence", None)
    typical_distances: np.ndarray | None = stored_if_set("typical-profile-distances")
    min_bias_distances: np.ndarray | None = stored_if_set("min-bias-test-distances")


@dataclass(frozen=True)
class ContributionRule:
    """Selects an alarm's tags: at most `max_count`, each above `min_fraction` of the top contribution."""

    max_count: int = stored("most-tags", DECISION.max_tag_count)
    min_fraction: float = stored("least-share-of-strongest", DECISION.min_contribution)

    def explain_windows(
        self, model: "ModelComponents", scores: Scores, features: np.ndarray | None, starts: np.ndarray
    ) -> Explanation:
        """Return the contributions that rank the tags of a batch's windows: those of the detector."""
        return scores.explain()


@dataclass(frozen=True, repr=False, eq=False)
class ModelComponents:
    """Everything that the `Pipeline` needs. The subclass `wcnn.Model` adds the public methods.

    Attributes:
        config: The settings of training.
        tags: The names of the sensor channels, in the order of every array.
        classes: The class names. The first is `normal`.
        hard: The names of the faults that the classifier's second stage separates.
        period: Seconds between samples, or None for data without times.
        units: By tag, where the files gave them.
        format: The date and number format of the training files.
        summary: The results of training.
        classifier: The cascade (the two-stage network). None in a model of normal operation alone.
        guard: The check of each tag's distance from its training mean.
        profiles: None if the open-set test is disabled.
        ensemble: Additional classifiers, in a model that was trained on few episodes.
        missing_sensor_rule: None if the detector must confirm every fault while a sensor has failed.
        warm_up_interval: A gap starts a warm-up only after this many windows without a gap.
        input_dtype: The type to which samples are rounded: `float32` if it was trained with format 1 or 2.
        former_fingerprints: Its fingerprints in earlier formats, which state files and updated models store.
    """

    config: Config
    tags: list[str]
    classes: list[str]
    hard: list[str]
    period: float | None
    units: dict[str, str]
    format: Format
    summary: Summary
    grid_rule: GridRule = stored("grid")
    ranges: SensorRanges = stored("screen")
    whitening: Whitening = stored("normal-model")
    detector: Detector = stored("detection")
    guard: Guard = stored("guard")
    classifier: OnnxClassifier | None = stored("cascade")
    profiles: ClassProfiles | None = stored("class-profiles")
    calibration: CalibrationParameters = stored("calibration")
    contribution_rule: ContributionRule = stored("alarm-tags")
    ensemble: Ensemble | None = stored("members", None)
    missing_sensor_rule: MissingSensorRule | None = stored("dead-tag-rule", None)
    warm_up_interval: int = stored("warm-up-interval", DECISION.warm_up_interval)
    input_dtype: str = stored("input-dtype", "float64")
    former_fingerprints: Sequence[str] = stored("former-fingerprints", ())

    def __post_init__(self) -> None:
        for value in self.learned().values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    @property
    def window(self) -> int:
        """The number of rows in a window."""
        return self.config.model.window

    @property
    def warm_up_rows(self) -> int:
        """The number of rows that precede the first diagnosed sample."""
        return max(self.window - 1, self.detector.warm_up_rows)

    def learned(self) -> dict[str, Any]:
        """Return every array and constant, by its stored name."""
        values = pack_fields(self)
        values["detection/kind"] = self.detector.kind
        if self.classifier is not None:
            values.update({f"network/{name}": tensor for name, tensor in self.classifier.tensors.items()})
        return values
