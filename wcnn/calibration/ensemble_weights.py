"""Fitting the weights with which `EnsembleCombiner` combines the cascade and the ensemble classifiers.

An episode is one contiguous occurrence of a fault. FDR is the fault diagnosis rate: a class's recall.
"""

import numpy as np
from scipy.optimize import minimize

from wcnn.constants import CALIBRATION
from wcnn.evaluation.metrics.classification import compute_mean_fdr, count_confusion
from wcnn.monitoring.inference.ensemble import CLASSIFIER_NAMES, EnsembleCombiner, FlagBias, log_softmax
from wcnn.summary import ClassifierMetrics

_MAX_ROWS = 20_000
_MIN_WEIGHT = 1e-3


def fit_combiner(
    predictions: np.ndarray, targets: np.ndarray, episode_counts: np.ndarray
) -> EnsembleCombiner:
    """Return a combiner with fitted weights and confidence caps. Its `adjustment` is the identity matrix.

        weights = total_weight * (fraction * fitted / sum(fitted) + (1 - fraction) * prior_weights)
        fraction = m / (m + prior_episodes), where m is the smallest episode count of a fault, minus 1
        max_confidence = (n + 1/2) / (n + 1) for a fault with n episodes

    m counts the episodes that remain for training when one is held out. A single episode is validated on
    parts of itself, which says nothing about a new one, so m = 0 gives the prior. The cap is the Jeffreys
    estimate of a success rate after n successes in n trials.

    Args:
        predictions: From `stack_predictions`, on held-out rows.
        targets: Each row's class index.
        episode_counts: By class index. A model's faults are those in its training data, so each has n >= 1.
    """
    fault_episode_counts = episode_counts[1:]  # The first class is normal, whose confidence has no cap.
    remaining_count = fault_episode_counts.min() - 1
    fraction = remaining_count / (remaining_count + CALIBRATION.prior_episodes)
    fitted = _fit_weights(predictions, targets)
    shrunk = fraction * fitted / fitted.sum() + (1 - fraction) * np.array(CALIBRATION.prior_weights)
    return EnsembleCombiner(
        weights=CALIBRATION.total_weight * shrunk,
        adjustment=np.eye(len(episode_counts)),
        max_confidence=np.r_[1, 1 - 1 / (2 * fault_episode_counts + 2)],
        flag_bias=FlagBias(),
    )


def _fit_weights(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights that minimize the class-balanced cross-entropy of softmax(weights @ predictions)."""
    stride = 1 + len(targets) // _MAX_ROWS
    predictions = predictions[::stride]
    targets = targets[::stride]
    row_weights = 1 / np.bincount(targets)[targets]
    row_weights /= row_weights.sum()
    rows = np.arange(len(targets))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(weights @ predictions)
        loss = -row_weights @ log_probabilities[rows, targets]
        expected = np.einsum("rkc,rc->rk", predictions, np.exp(log_probabilities))  # row, classifier, class
        return loss, row_weights @ (expected - predictions[rows, :, targets])

    bounds = [(_MIN_WEIGHT, CALIBRATION.total_weight)] * len(CALIBRATION.prior_weights)
    return minimize(compute_loss_and_gradient, CALIBRATION.prior_weights, jac=True, bounds=bounds).x


def evaluate_classifiers(
    weights: np.ndarray, predictions: np.ndarray, targets: np.ndarray
) -> dict[str, ClassifierMetrics]:
    """Return by name each classifier's fraction of `weights`, and its own mean FDR on `predictions`."""
    labels, class_count = predictions.argmax(axis=2), predictions.shape[2]
    return {
        name: {
            "share": float(weight / weights.sum()),
            "fdr": compute_mean_fdr(count_confusion(targets, predicted, class_count)),
        }
        for name, weight, predicted in zip(["cascade", *CLASSIFIER_NAMES], weights, labels.T)
    }
