"""The evaluation metrics, computed from labels and the monitor's per-sample outputs (readings) alone.

docs/methods.md defines them. FDR is the fault diagnosis rate: a class's recall, in percent.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from wcnn.config import NORMAL
from wcnn.data.recording import Recording, find_constant_spans, make_natural_sort_key
from wcnn.evaluation.metrics import row_masks
from wcnn.evaluation.metrics.classification import (
    compute_auroc,
    compute_calibration_error,
    compute_f1,
    compute_mean,
    to_percent,
)
from wcnn.evaluation.metrics.literature import DetectionAccumulator, FDDBenchmarkAccumulator
from wcnn.summary import Metrics

UNKNOWN = "unknown"
HOURS_PER_WEEK = 7 * 24
SECONDS_PER_WEEK = HOURS_PER_WEEK * 3600.0

Columns = dict[str, np.ndarray]  # by name, one value per row


@dataclass
class _ClassCounts:
    """The counts and delays of one target class. An episode is a contiguous segment of that class."""

    row_counts: Counter[str] = field(default_factory=Counter)  # by the name of a row mask
    prediction_counts: Counter[str] = field(default_factory=Counter)  # of the single-class windows
    episode_count: int = 0
    alarm_at_onset_count: int = 0
    missed_detection_count: int = 0
    missed_diagnosis_count: int = 0
    detection_delays: list[float] = field(default_factory=list)
    diagnosis_delays: list[float] = field(default_factory=list)
    class_scores: list[np.ndarray] = field(default_factory=list)  # each episode's single-class windows

    def add_episode(self, columns: Columns, has_onset: bool) -> None:
        """Count an episode, given the masks of `compute_row_masks`, `minutes` and `prediction`."""
        self.episode_count += 1
        for name, values in columns.items():
            if values.dtype == bool:
                self.row_counts[name] += int(values.sum())
        self.prediction_counts.update(columns["prediction"][columns["single_class_window"]])
        if "class_scores" in columns:
            self.class_scores.append(columns["class_scores"][columns["single_class_window"]])

        times, is_alarm = columns["minutes"], columns["alarm"]
        if not is_alarm.any():
            self.missed_detection_count += 1
        elif is_alarm[0] and not columns["raised"][0]:
            self.alarm_at_onset_count += 1  # An alarm that was already active is not a detection.
        elif has_onset:
            self.detection_delays.append(times[is_alarm.argmax()] - times[0])

        is_diagnosed = is_alarm & columns["correct"]
        if not is_diagnosed.any():
            self.missed_diagnosis_count += 1
        elif has_onset:
            self.diagnosis_delays.append(times[is_diagnosed.argmax()] - times[0])


def _to_class_scores(probabilities: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    """Return float32 log probabilities, which stay distinct near 1. A row that is not scored ranks last."""
    with np.errstate(divide="ignore"):
        return np.log(np.where(is_scored[:, None], np.nan_to_num(probabilities), 0)).astype(np.float32)


def _slice_columns(columns: Columns, rows: slice) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


class MetricsAccumulator:
    """Accumulates the metrics over recordings: call `add_recording` for each, then `compute_metrics`.

    `classes` are the names that the model was trained on, and `window` is its window length in samples.
    `period`, in seconds, applies to recordings that have none.
    """

    def __init__(
        self, classes: Sequence[str], window: int, period: float | None, score_threshold: float = 1.0
    ) -> None:
        self._trained_classes = list(classes)
        self._has_classifier = len(classes) > 1
        self._window_length = window
        self._period = period
        self._class_counts: dict[str, _ClassCounts] = defaultdict(_ClassCounts)
        self._detection = DetectionAccumulator(score_threshold)
        self._benchmark = FDDBenchmarkAccumulator()
        self._status_counts = Counter[str]()
        self._drifted_counts = Counter[str]()
        self._normal_seconds = 0.0
        self._confidences = [np.empty(0)]
        self._is_correct = [np.empty(0, dtype=bool)]

    def add_recording(
        self, recording: Recording, readings: pd.DataFrame, probabilities: np.ndarray | None = None
    ) -> None:
        """Add a labeled recording, given a reading for each of its rows.

        The AUROC needs `probabilities`: rows x `classes`, with NaN in the rows that have no window label.
        """
        targets = recording.labels
        masks = row_masks.compute_row_masks(recording, readings, self._window_length)
        self._status_counts.update(readings["status"].to_numpy())
        if "tags" in readings:
            self._drifted_counts.update(
                chain.from_iterable(readings["tags"][readings["status"] == "drifted"])
            )

        normal_row_count = (masks["scored"] & (targets == NORMAL)).sum()
        period = recording.period or self._period or row_masks.DEFAULT_PERIOD_SECONDS
        self._normal_seconds += normal_row_count * period

        confidence = readings["confidence"].to_numpy()
        has_confidence = np.isfinite(confidence)
        self._confidences.append(confidence[has_confidence])
        self._is_correct.append(masks["correct"][has_confidence])

        if self._has_classifier:
            predictions = readings["window_label"].to_numpy(dtype=object)
        else:
            predictions = np.array([NORMAL, UNKNOWN], dtype=object)[masks["flagged"].astype(int)]
        columns = masks | {
            "minutes": row_masks.compute_row_minutes(recording),
            "sample_index": np.cumsum(recording.steps()),
            "score": readings["score"].to_numpy(),
            "prediction": np.where(masks["scored"], predictions, np.array(None)),
        }
        if probabilities is not None and self._has_classifier:
            columns["class_scores"] = _to_class_scores(probabilities, masks["scored"])
        for rows in row_masks.split_at_long_gaps(recording):
            self._add_segment(targets[rows], _slice_columns(columns, rows))

    def _add_segment(self, targets: np.ndarray, columns: Columns) -> None:
        """Add consecutive rows that contain no long gap."""
        self._detection.add_recording(columns["score"], targets, columns["minutes"])
        for start, stop in find_constant_spans(targets):
            name = targets[start]
            episode = _slice_columns(columns, slice(start, stop))
            # The onset of an episode that starts at the segment's first row was not observed.
            self._class_counts[name].add_episode(episode, has_onset=start > 0)
            rows = episode["has_window"]
            self._benchmark.add_episode(name, episode["prediction"][rows], episode["sample_index"][rows])

    def _compute_auroc(self, name: str) -> float | None:
        """Return the one-vs-rest AUROC of a class. An untrained class has a constant score, and so 50."""
        episodes = [
            (target, scores)
            for target, counts in self._class_counts.items()
            for scores in counts.class_scores
        ]
        if not episodes:
            return None
        is_positive = np.concatenate([np.full(len(scores), target == name) for target, scores in episodes])
        if name not in self._trained_classes:
            return compute_auroc(np.zeros(len(is_positive)), is_positive)
        index = self._trained_classes.index(name)
        return compute_auroc(np.concatenate([scores[:, index] for _, scores in episodes]), is_positive)

    def _compute_class_metrics(self, name: str) -> dict[str, Any]:
        counts = self._class_counts[name]
        row_counts = counts.row_counts
        window_count = row_counts["single_class_window"]
        window_fdr = online_fdr = f1 = None
        rates: dict[str, float | None] = {"tpr": None, "fpr": None}
        if self._has_classifier:
            window_fdr = to_percent(counts.prediction_counts[name], window_count)
            prediction_count = sum(other.prediction_counts[name] for other in self._class_counts.values())
            f1 = compute_f1(counts.prediction_counts[name], window_count, prediction_count)
            rates = self._benchmark.compute_class_metrics(name)
        if self._has_classifier or name == NORMAL:
            online_fdr = to_percent(row_counts["correct_single_class_window"], window_count)
        fault_counts = _ClassCounts() if name == NORMAL else counts  # Normal operation has no onsets.
        return {
            "trained": name in self._trained_classes,
            "windows": window_count,
            "window_fdr": window_fdr,
            "online_fdr": online_fdr,
            "f1": f1,
            "auroc": self._compute_auroc(name),
            **rates,
            "alarm_share": to_percent(row_counts["scored_alarm"], row_counts["scored"]),
            "alarm_rows": row_counts["scored_alarm"],
            "unknown_share": to_percent(row_counts["unknown_alarm"], row_counts["scored_alarm"]),
            "episodes": fault_counts.episode_count,
            "detection_delay": compute_mean(fault_counts.detection_delays),
            "diagnosis_delay": compute_mean(fault_counts.diagnosis_delays),
            "alarm_at_onset": fault_counts.alarm_at_onset_count,
            "missed_detection": fault_counts.missed_detection_count,
            "missed_diagnosis": fault_counts.missed_diagnosis_count,
            "comparator": self._detection.compute_class_metrics(name),
        }

    def _get_confusion_row(self, target: str) -> dict[str, int]:
        counts = self._class_counts[target].prediction_counts if self._has_classifier else Counter[str]()
        return {prediction: counts[prediction] for prediction in self._trained_classes}

    def compute_metrics(self) -> Metrics:
        """Return the metrics of all added recordings.

        Rates are in percent and delays in minutes, except that `add` (average detection delay) is in samples.
        A metric that the data does not define is None.
        """
        names = sorted(self._class_counts, key=lambda name: (name != NORMAL, make_natural_sort_key(name)))
        class_metrics = {name: self._compute_class_metrics(name) for name in names}
        benchmark_metrics = self._benchmark.compute_metrics()
        mean_online_fdr = compute_mean([row["online_fdr"] for row in class_metrics.values()])
        if not self._has_classifier:
            mean_online_fdr = benchmark_metrics["cdr"] = None
        normal_counts = self._class_counts.get(NORMAL, _ClassCounts()).row_counts
        normal_weeks = float(self._normal_seconds) / SECONDS_PER_WEEK
        confidences, is_correct = np.concatenate(self._confidences), np.concatenate(self._is_correct)
        return {
            "mean_window_fdr": compute_mean([row["window_fdr"] for row in class_metrics.values()]),
            "mean_online_fdr": mean_online_fdr,
            "macro_f1": compute_mean([row["f1"] for row in class_metrics.values()]),
            "macro_auroc": compute_mean([row["auroc"] for row in class_metrics.values()]),
            "normal_recall": class_metrics.get(NORMAL, {}).get("window_fdr"),
            "false_alarms": normal_counts["raised"],
            "normal_hours": normal_weeks * HOURS_PER_WEEK,
            "false_alarms_per_week": normal_counts["raised"] / normal_weeks if normal_weeks else None,
            "normal_in_alarm": to_percent(normal_counts["scored_alarm"], normal_counts["scored"]),
            "normal_flagged": to_percent(normal_counts["flagged"], normal_counts["scored"]),
            "calibration_error": compute_calibration_error(confidences, is_correct),
            **benchmark_metrics,
            "comparator": self._detection.compute_metrics(),
            "statuses": dict(self._status_counts),
            "drifted_tags": dict(self._drifted_counts.most_common()),
            "classes": class_metrics,
            "confusion": {name: self._get_confusion_row(name) for name in names},
        }
