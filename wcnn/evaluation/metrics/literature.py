"""Published metrics: those of the multi-scale monitoring paper (docs/papers.md) and of FDDBenchmark."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wcnn.config import NORMAL
from wcnn.data.array_operations import find_three_consecutive
from wcnn.data.recording import find_constant_spans
from wcnn.evaluation.metrics.classification import compute_mean, to_percent
from wcnn.summary import BenchmarkMetrics


@dataclass
class DetectionAccumulator:
    """Accumulates the multi-scale paper's metrics of an anomaly score.

    Attributes:
        threshold: The score above which a row is flagged.
        flagged_counts: By class, the number of rows above the threshold.
        row_counts: By class, the number of rows that have a score.
        latencies: By class, each onset's alarm latency, or None if it was missed.
    """

    threshold: float = 1.0
    flagged_counts: Counter[str] = field(default_factory=Counter)
    row_counts: Counter[str] = field(default_factory=Counter)
    latencies: dict[str, list[float | None]] = field(default_factory=lambda: defaultdict(list))

    def add_recording(self, scores: np.ndarray, labels: np.ndarray, times: np.ndarray) -> None:
        """Add a recording: each row's score (or NaN), target class name, and time in the latencies' unit."""
        for start, stop in find_constant_spans(labels):
            name = labels[start]
            is_flagged = scores[start:stop] > self.threshold
            self.flagged_counts[name] += int(is_flagged.sum())
            self.row_counts[name] += int(np.isfinite(scores[start:stop]).sum())
            if name != NORMAL and start > 0:
                alarm_offset = find_three_consecutive(is_flagged)
                latency = None if alarm_offset is None else times[start + alarm_offset] - times[start - 1]
                self.latencies[name].append(latency)

    def compute_class_metrics(self, name: str) -> dict[str, Any]:
        """Return a class's percentage of `flagged` rows, mean `latency` and count of `missed` onsets.

        `flagged` is the false alarm rate (FAR) for the normal class, and the detection rate for a fault.
        """
        latencies = self.latencies.get(name, [])
        return {
            "flagged": to_percent(self.flagged_counts[name], self.row_counts[name]),
            "latency": compute_mean(latencies),
            "missed": latencies.count(None),
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return the FAR, the faults' mean detection rate and latency, and the count of missed onsets."""
        faults = [self.compute_class_metrics(name) for name in self.row_counts if name != NORMAL]
        return {
            "far": self.compute_class_metrics(NORMAL)["flagged"],
            "detection_rate": compute_mean([fault["flagged"] for fault in faults]),
            "latency": compute_mean([fault["latency"] for fault in faults]),
            "missed": sum(fault["missed"] for fault in faults),
        }


@dataclass
class FDDBenchmarkAccumulator:
    """Accumulates FDDBenchmark's metrics, which label every window with the class of its last sample.

    Attributes:
        confusion: Window counts by target class, then by prediction: a class, `unknown`, or None if missing.
        delays: For each fault episode, the samples until its first detection, or None if it was missed.
    """

    confusion: dict[str, Counter[str | None]] = field(default_factory=lambda: defaultdict(Counter))
    delays: list[float | None] = field(default_factory=list)

    def add_episode(self, target: str, predictions: np.ndarray, sample_indices: np.ndarray) -> None:
        """Add the windows that end in an episode of `target`, given the index of each one's last sample."""
        self.confusion[target].update(predictions)
        if target != NORMAL and len(predictions):
            delays = sample_indices - sample_indices[0]
            detections = (float(delay) for name, delay in zip(predictions, delays) if _is_fault(name))
            self.delays.append(next(detections, None))

    def _compute_fpr(self, false_positive_count: int) -> float | None:
        """Return the false positive rate (FPR) in percent, excluding windows without a prediction."""
        counts = self.confusion[NORMAL]
        return to_percent(false_positive_count, counts.total() - counts[None])

    def compute_class_metrics(self, name: str) -> dict[str, float | None]:
        """Return a class's `tpr` and, for a fault, the percentage of normal windows given to it (`fpr`)."""
        counts = self.confusion[name]
        fpr = None if name == NORMAL else self._compute_fpr(self.confusion[NORMAL][name])
        return {"tpr": to_percent(counts[name], counts.total()), "fpr": fpr}

    def compute_metrics(self) -> BenchmarkMetrics:
        """Return detection TPR and FPR, correct diagnosis rate (CDR) and average detection delay (ADD).

        The rates are in percent. ADD is in samples, and excludes the `add_missed` undetected episodes.
        """
        faults = {name: counts for name, counts in self.confusion.items() if name != NORMAL}
        window_count = sum(counts.total() for counts in faults.values())
        detected_count = sum(map(_count_faults, faults.values()))
        diagnosed_count = sum(counts[name] for name, counts in faults.items())
        return {
            "detection_tpr": to_percent(detected_count, window_count),
            "detection_fpr": self._compute_fpr(_count_faults(self.confusion[NORMAL])),
            "cdr": to_percent(diagnosed_count, detected_count),
            "add": compute_mean(self.delays),
            "add_missed": self.delays.count(None),
        }


def _is_fault(prediction: str | None) -> bool:
    return prediction is not None and prediction != NORMAL


def _count_faults(prediction_counts: Counter[str | None]) -> int:
    return sum(count for prediction, count in prediction_counts.items() if _is_fault(prediction))
