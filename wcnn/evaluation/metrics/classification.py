"""Classification metrics. A confusion matrix has a row for each true class and a column for each prediction.

A rate or a mean without any sample is None.
"""

from collections.abc import Sequence

import numpy as np

_CONFIDENCE_BIN_COUNT = 15


def to_percent(part: float, total: float) -> float | None:
    """Return `part` in percent of `total`, or None if that is 0."""
    return 100 * float(part) / float(total) if total else None


def compute_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there is none."""
    present = [value for value in values if value is not None]
    return float(np.mean(present)) if present else None


def count_confusion(targets: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Return the confusion matrix of two arrays of class indices."""
    cells = targets * class_count + predictions
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def normalize_confusion(counts: np.ndarray) -> np.ndarray:
    """Return a confusion matrix whose rows sum to 1, or to 0 for an absent class."""
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def compute_mean_fdr(counts: np.ndarray) -> float:
    """Return the mean fault diagnosis rate (recall) of the classes in a confusion matrix, in percent."""
    recalls = normalize_confusion(counts).diagonal()
    return 100 * float(recalls[counts.any(axis=1)].mean())


def compute_f1(true_positive_count: int, target_count: int, prediction_count: int) -> float | None:
    """Return a class's F1 score in percent, or None if `target_count` is 0: the class is absent."""
    return to_percent(2 * true_positive_count, target_count + prediction_count) if target_count else None


def compute_auroc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Return the area under the ROC curve in percent, or None without both positives and negatives.

    It is the Mann-Whitney statistic, with a tie counted as half. A monitor-only install has no scikit-learn.
    """
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    doubled_wins = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return to_percent(doubled_wins, 2 * len(positives) * len(negatives))


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float | None:
    """Return the expected calibration error in percentage points, given each prediction's probability."""
    bin_indices = np.minimum((confidence * _CONFIDENCE_BIN_COUNT).astype(int), _CONFIDENCE_BIN_COUNT - 1)
    gaps = np.bincount(bin_indices, weights=confidence - is_correct, minlength=_CONFIDENCE_BIN_COUNT)
    return to_percent(np.abs(gaps).sum(), len(is_correct))
