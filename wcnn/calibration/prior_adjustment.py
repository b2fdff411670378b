"""Fitting the classes x classes matrix that moves probability from faults to the normal class."""

import numpy as np
from sklearn.metrics import roc_auc_score

from wcnn.config import NORMAL_INDEX
from wcnn.constants import CALIBRATION
from wcnn.monitoring.inference.diagnosis import compute_adjusted_log_probabilities


def merge_into_normal(
    probabilities: np.ndarray, targets: np.ndarray, episode_ids: np.ndarray, energies: np.ndarray
) -> np.ndarray:
    """Return an adjustment that merges faults into normal, given held-out windows.

    A fault is merged if normal windows are misclassified as it and none of its episodes is separable from
    normal. A fault whose `energies` are far from normal is kept: its episodes may just be diverse.
    """
    class_count = probabilities.shape[1]
    adjustment = np.eye(class_count)
    is_normal = targets == NORMAL_INDEX
    log_probabilities = compute_adjusted_log_probabilities(probabilities, adjustment)
    false_positive_counts = np.bincount(probabilities[is_normal].argmax(axis=1), minlength=class_count)
    max_energy = CALIBRATION.max_merge_energy * np.quantile(energies[is_normal], 0.9)
    for fault in np.unique(targets[targets > NORMAL_INDEX]):
        is_fault = targets == fault
        is_rare = false_positive_counts[fault] / is_normal.sum() <= CALIBRATION.min_merge_fraction
        if is_rare or np.quantile(energies[is_fault], 0.9) > max_energy:
            continue
        log_odds = log_probabilities[:, fault] - log_probabilities[:, NORMAL_INDEX]
        masks = (is_normal | (episode_ids == episode) for episode in np.unique(episode_ids[is_fault]))
        if all(roc_auc_score(is_fault[mask], log_odds[mask]) < CALIBRATION.max_merge_auc for mask in masks):
            adjustment[fault] = adjustment[NORMAL_INDEX]
    return adjustment


def add_normal_bias(
    adjustment: np.ndarray, normal_probabilities: np.ndarray, recall: float, bounds: tuple[float, float]
) -> np.ndarray:
    """Return `adjustment` with a log-odds bias, clipped to `bounds`, that gives normal its `recall`."""
    log_probabilities = compute_adjusted_log_probabilities(normal_probabilities, adjustment)
    top_fault = np.delete(log_probabilities, NORMAL_INDEX, axis=1).max(axis=1)
    bias = np.quantile(top_fault - log_probabilities[:, NORMAL_INDEX], recall)
    biased = adjustment.copy()
    biased[:, NORMAL_INDEX] *= np.exp(np.clip(bias, *bounds))
    return biased
