"""Evaluating the cascade on validation windows with one tag (sensor channel) imputed at a time."""

from collections.abc import Sequence

import numpy as np
import torch

from wcnn.constants import CALIBRATION
from wcnn.evaluation.metrics.classification import count_confusion, normalize_confusion
from wcnn.monitoring.inference.missing_sensor_rule import MissingSensorRule
from wcnn.networks import Cascade
from wcnn.training.datamodules import PlantDataModule

MAX_TAG_COUNT = 100  # With more there is no rule: this evaluation would take longer than the training.
WINDOW_COUNT = 40_000  # in total over all tags and folds
BATCH_SIZE = 256


@torch.inference_mode()
def _compute_confusions(cascade: Cascade, data: PlantDataModule, max_count: int) -> np.ndarray:
    """Return a confusion matrix for each imputed tag, and a last one without imputation."""
    windows = data.windows("validation")
    dropout = data.dead_tags("validation")
    assert dropout is not None
    normal = windows.select_balanced(max_count // 3, windows.is_scored & (windows.classes == 0))
    faulty = windows.select_balanced(max_count - max_count // 3, windows.is_scored & (windows.classes > 0))
    indices = np.r_[normal, faulty]
    class_count = len(data.corpus.classes)
    counts = np.zeros((dropout.tag_count + 1, class_count, class_count), dtype=int)
    for start in range(0, len(indices), BATCH_SIZE):
        batch_indices = indices[start : start + BATCH_SIZE]
        starts = torch.from_numpy(windows.starts[batch_indices])
        original_batch = windows.get_batch(batch_indices)
        for tag in range(len(counts)):
            batch = original_batch.clone()
            if tag < dropout.tag_count:
                dropout.drop_tags(batch, starts, torch.full_like(starts, tag))
            predictions = cascade.classify(batch).argmax(1).numpy()
            counts[tag] += count_confusion(windows.classes[batch_indices], predictions, class_count)
    return counts


def fit_missing_sensor_rule(folds: Sequence[tuple[Cascade, PlantDataModule]]) -> MissingSensorRule | None:
    """Return the classes that each failed sensor makes unreliable, or None without sensor dropout.

    Each fold has a cascade in evaluation mode that takes CPU tensors, and its training data.
    """
    _, data = folds[0]
    tag_count = len(data.corpus.tags)
    dropout_rate = data.config.model.preliminary.dead_share
    if tag_count > MAX_TAG_COUNT or not dropout_rate or not data.dead_tags("validation"):
        return None
    max_count = WINDOW_COUNT // (tag_count * len(folds))
    counts = np.sum([_compute_confusions(cascade, view, max_count) for cascade, view in folds], axis=0)
    rates = np.array([normalize_confusion(matrix) for matrix in counts])
    imputed_rates, baseline_rates = rates[:-1], rates[-1]
    # Tags x targets x predictions: the increase of each error rate. Class 0 is normal.
    increases = (imputed_rates - baseline_rates) * (1 - np.eye(len(baseline_rates)))
    imitated = increases[:, 0] >= CALIBRATION.imitated_rate  # normal predicted as the fault
    ambiguous = increases[:, 1:].sum(axis=1) >= CALIBRATION.ambiguous_rate  # other faults predicted as it
    ambiguous[:, 0] = False
    hidden = increases[:, :, 0] >= CALIBRATION.hidden_rate  # the fault predicted as normal
    is_detectable = baseline_rates.diagonal() >= CALIBRATION.min_hidden_recall
    return MissingSensorRule(imitated, ambiguous, hidden & is_detectable)
