"""From the probabilities of the cascade (the two-stage classifier) to a label and its confidence.

The steps are: the probability adjustment, a CUSUM over time, the open-set test, and the confidence. They
are calibrated for a detector threshold of 1, so `monitor.score_threshold` does not apply to them.
"""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.monitoring.inference.cusum import Cusum
from wcnn.monitoring.inference.feature_pipeline import Batch
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.open_set import OpenSetStatistic, ProfileDistance, compute_window_features
from wcnn.serialization import stored

_MIN_PROBABILITY = 1e-30  # It keeps the logarithm finite.


class Labels(NamedTuple):
    """The classes of a batch's samples.

    Attributes:
        labels: Each sample's class, from its window and earlier ones.
        window_labels: Each sample's class, from its window alone.
        raises_alarm: Whether the label is a fault that has reached its alarm threshold.
        confidence_features: The inputs of `Confidence`.
    """

    labels: np.ndarray
    window_labels: np.ndarray
    raises_alarm: np.ndarray
    confidence_features: np.ndarray


def compute_adjusted_log_probabilities(probabilities: np.ndarray, adjustment: np.ndarray) -> np.ndarray:
    """Return log(normalize(probabilities @ adjustment)), as rows x classes."""
    adjusted = probabilities @ adjustment
    return np.log(adjusted / np.add.reduce(adjusted, axis=1, keepdims=True) + _MIN_PROBABILITY)


@dataclass(init=False)
class Diagnosis:
    """The state of the diagnosis. A sample that cannot be diagnosed changes none of it.

    Attributes:
        label_cusum: Selects the reading's `label`.
        alarm_cusum: Decides when a fault raises an alarm, in a model that labels at lower thresholds.
        profile_distance: The statistic of the open-set test.
    """

    label_cusum: Cusum = stored("class-evidence")
    alarm_cusum: Cusum | None = stored("alarm-evidence")
    profile_distance: ProfileDistance | None = stored("profile-misfit")

    def __init__(self, model: ModelComponents) -> None:
        self.model = model
        self.label_cusum = Cusum(model.calibration.label_cusum)
        self.alarm_cusum = Cusum(model.calibration.alarm_cusum) if model.calibration.alarm_cusum else None
        self.profile_distance = ProfileDistance(model.profiles, model.whitening) if model.profiles else None

    def update_labels(self, batch: Batch, probabilities: np.ndarray) -> Labels:
        """Return the labels of a batch, given the cascade's probabilities for its windows."""
        parameters = self.model.calibration
        log_probabilities = compute_adjusted_log_probabilities(probabilities, parameters.adjustment)
        window_labels = log_probabilities.argmax(axis=1)
        combiner = parameters.combiner
        if combiner is not None and batch.ensemble_outputs is not None:
            combined = combiner.combine_predictions(probabilities, batch.ensemble_outputs)
            log_probabilities = compute_adjusted_log_probabilities(combined, combiner.adjustment)
            log_probabilities = combiner.apply_flag_bias(log_probabilities, batch.scores.score)
        if not batch.is_complete and np.count_nonzero(batch.imputed):
            log_probabilities = self._cap_imitated_faults(batch, log_probabilities)

        if self.model.config.monitor.evidence:
            labels, margins = self.label_cusum.update(log_probabilities)
        else:
            labels, margins = window_labels, np.zeros(len(window_labels))
        raises_alarm = labels != NORMAL_INDEX
        if self.alarm_cusum is not None:
            alarm_labels, _ = self.alarm_cusum.update(log_probabilities)
            raises_alarm &= alarm_labels != NORMAL_INDEX
        label_log_probabilities = log_probabilities[np.arange(len(labels)), labels]
        features = parameters.confidence.compute_features(label_log_probabilities, labels, margins)
        return Labels(labels, window_labels, raises_alarm, features)

    def _find_untested_windows(self, batch: Batch) -> np.ndarray:
        """Return whether each window has imputed values whose effect training did not measure."""
        if self.model.missing_sensor_rule is None:
            return np.logical_or.reduce(batch.imputed, axis=1)
        return np.count_nonzero(batch.failed, axis=1) > 1

    def _cap_imitated_faults(self, batch: Batch, log_probabilities: np.ndarray) -> np.ndarray:
        """Cap at normal's the log probability of faults that imputation can imitate, unless `score` > 1."""
        is_capped = self._find_untested_windows(batch)[:, None]
        if self.model.missing_sensor_rule is not None:
            is_capped = is_capped | self.model.missing_sensor_rule.find_imitated_faults(batch.imputed)
        is_capped = is_capped & (batch.scores.score <= 1)[:, None]
        capped = np.minimum(log_probabilities, log_probabilities[:, NORMAL_INDEX, None])
        return np.where(is_capped, capped, log_probabilities)

    def list_undetectable_faults(self, batch: Batch) -> list[list[str]]:
        """Return, for each sample, the faults (all classes but the first) that missing tags may hide."""
        classes = self.model.classes
        is_hidden = np.repeat(self._find_untested_windows(batch)[:, None], len(classes), axis=1)
        if self.model.missing_sensor_rule is not None:
            is_hidden |= self.model.missing_sensor_rule.find_hidden_faults(batch.failed)
        return [list(compress(classes[1:], row)) for row in is_hidden[:, 1:].tolist()]

    def update_open_set(self, batch: Batch, labels: np.ndarray) -> np.ndarray:
        """Return samples x `OpenSetStatistic`, with minus infinity where there is no fault to test."""
        distance = self.profile_distance
        if distance is not None and self.model.config.monitor.unknown and np.count_nonzero(labels):
            assert batch.features is not None
            length = self.model.window - self.model.whitening.lags
            floor = distance.profiles.variance_floor
            features = compute_window_features(batch.features, batch.starts, length, floor)
            return distance.update(features, labels, None if batch.is_complete else batch.imputed)
        self.reset_open_set()
        return np.full((len(labels), len(OpenSetStatistic)), -np.inf)

    def reset_open_set(self) -> None:
        """Clear the open-set statistics, as a normal label does."""
        if self.profile_distance is not None:
            self.profile_distance.reset()

    def find_rejected(self, batch: Batch, labels: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Return whether each label fails the open-set test, or is ambiguous given the failed sensors."""
        model, calibration = self.model, self.model.calibration
        if not model.config.monitor.unknown:
            return np.zeros(len(labels), dtype=bool)
        is_exceeded = statistics > calibration.open_set_thresholds[labels]
        if calibration.min_bias_distances is not None:
            distances = statistics[:, OpenSetStatistic.SHORT_DISTANCE]
            is_exceeded[:, OpenSetStatistic.BIAS_ADVANTAGE] &= (
                distances > calibration.min_bias_distances[labels]
            )
        is_rejected = np.logical_or.reduce(is_exceeded, axis=1)
        if model.missing_sensor_rule is not None and not batch.is_complete:
            is_rejected |= model.missing_sensor_rule.is_ambiguous(batch.failed, labels)
        return is_rejected

    def compute_confidences(self, labels: Labels, statistics: np.ndarray | None) -> np.ndarray:
        """Return the probability that each label is correct, given any result of `update_open_set`."""
        parameters = self.model.calibration
        confidences = parameters.confidence.predict(labels.confidence_features)
        if parameters.combiner is not None:
            confidences = np.minimum(confidences, parameters.combiner.max_confidence[labels.labels])
        if parameters.typical_distances is not None and statistics is not None:
            distances = statistics[:, OpenSetStatistic.SHORT_DISTANCE]
            excess = distances - parameters.typical_distances[labels.labels]
            # Both are logarithms of mean squares, so this factor is the ratio of the root mean squares.
            confidences = confidences * np.exp(-np.maximum(excess, 0) / 2)
        return confidences
