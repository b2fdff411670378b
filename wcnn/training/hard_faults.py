"""Selecting the hard faults: the easily confused ones, which the second stage classifies.

They are selected by K-means, or by the errors of a network or of linear discriminant analysis (LDA).
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.cluster import KMeans

from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.classification import count_confusion, normalize_confusion
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.estimators.linear import fit_discriminant, select_columns

log = logging.getLogger(__name__)

HARD_RATE = 0.08  # A fault is hard if its false negative and false positive rates add up to this.
KMEANS_HARD_RATE = 0.4  # the same for clusters
NETWORK_HARD_RATE = 0.25  # the same for a network's errors, where LDA finds no hard fault
CONFUSION_RATE = 0.02  # A fault that is predicted for this fraction of a hard fault's windows is hard too.
DISCRIMINANT_WINDOW_COUNT = 6000
DISCRIMINANT_FEATURE_COUNT = 800
BATCH_SIZE = 256
VARIANCE_FLOOR = 0.05  # It keeps the log variance of a constant column finite.


def find_by_confusion(counts: np.ndarray, threshold: float = HARD_RATE) -> list[int]:
    """Return the class indices of the hard faults, and of the faults that they are misclassified as.

    `counts` is a confusion matrix in which class 0 is normal. A fault is hard if its error rates as target
    and as prediction add up to at least `threshold`.
    """
    error_rates = normalize_confusion(counts) * (1 - np.eye(len(counts)))
    is_hard = error_rates.sum(axis=0) + error_rates.sum(axis=1) >= threshold
    is_fault = np.arange(len(counts)) > 0
    is_confused_with_hard = (error_rates[is_fault & is_hard] >= CONFUSION_RATE).any(axis=0)
    return np.flatnonzero(is_fault & (is_hard | is_confused_with_hard)).tolist()


def summarize_batch(batch: torch.Tensor) -> torch.Tensor:
    """Return each column's asinh(mean) and log variance, for windows of batch x rows x columns."""
    return torch.cat([batch.mean(1).asinh(), (batch.var(1) + VARIANCE_FLOOR).log()], 1)


def _summarize_windows(data: PlantDataModule, split: str, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `summarize_batch` of evenly spaced windows, and their class indices."""
    windows = data.windows(split)
    indices = windows.select_balanced(max_count, windows.is_scored & (windows.classes >= 0))
    features = [torch.empty(0, 2 * windows.rows.shape[1])]
    for start in range(0, len(indices), BATCH_SIZE):
        batch = windows.get_batch(indices[start : start + BATCH_SIZE])
        features.append(summarize_batch(batch))
    return torch.cat(features).numpy(), windows.classes[indices]


def find_by_discriminant(views: Sequence[PlantDataModule]) -> list[int]:
    """Return the faults that LDA confuses on the validation windows of a holdout or of all folds."""
    class_count = len(views[0].corpus.classes)
    counts = np.zeros((class_count, class_count), dtype=int)
    for view in views:
        features, targets = _summarize_windows(view, "train", DISCRIMINANT_WINDOW_COUNT)
        columns = select_columns(features, targets, DISCRIMINANT_FEATURE_COUNT)
        discriminant = fit_discriminant(features[:, columns], targets, class_count)
        features, targets = _summarize_windows(view, "validation", DISCRIMINANT_WINDOW_COUNT)
        predictions = discriminant.predict_log_probabilities(features[:, columns]).argmax(axis=1)
        counts += count_confusion(targets, predictions, class_count)
    return find_by_confusion(counts)


def find_by_kmeans(data: PlantDataModule) -> list[int]:
    """Return the class indices of the faults that share K-means clusters."""
    class_count = len(data.corpus.classes)
    features, targets = _summarize_windows(data, "train", max_count=200 * class_count)
    kmeans = KMeans(min(4 * class_count, len(features)), n_init=3, random_state=data.config.seed)
    clusters = kmeans.fit_predict(features)

    predictions = np.empty_like(targets, dtype=int)
    for cluster in np.unique(clusters):
        in_cluster = clusters == cluster
        predictions[in_cluster] = np.bincount(targets[in_cluster]).argmax()
    return find_by_confusion(count_confusion(targets, predictions, class_count), KMEANS_HARD_RATE)


def find_after_training(data: PlantDataModule, counts: np.ndarray) -> list[int]:
    """Return the class indices of the hard faults, given a network's validation confusion matrix `counts`.

    A network's errors vary with its seed, and the number of stages should not. So LDA decides whether
    any fault is hard, unless the network's errors reach `NETWORK_HARD_RATE`.
    """
    confused_by_lda = find_by_discriminant([data])
    if confused_by_lda or find_by_confusion(counts, NETWORK_HARD_RATE):
        return find_by_confusion(counts) or confused_by_lda
    return []


def find_before_training(data: PlantDataModule) -> list[int]:
    """Return the class indices of the clustered or listed hard faults. Under `auto` there are none yet."""
    return find_by_kmeans(data) if data.config.model.hard == "kmeans" else data.hard


def resolve_hard_faults(data: PlantDataModule) -> None:
    """Call `data.set_hard` for a stage that is trained alone, if it needs hard faults and `hard_is_open`.

    Under `model.hard=auto` there is no first stage's confusion matrix, so LDA's errors select them. Raise
    `WcnnError` if a second stage has fewer than two classes.
    """
    is_secondary = data.stage == "secondary"
    if data.hard_is_open and data.config.model.hard == "kmeans":
        data.set_hard(find_before_training(data))
    elif data.hard_is_open and is_secondary:
        data.set_hard(find_by_discriminant([data]))
        if max(data.outputs) < 1:
            log.warning("Too few faults are hard for a second stage, so it learns all of them.")
            data.set_hard(range(1, len(data.corpus.classes)))
    if is_secondary and max(data.outputs) < 1:
        raise WcnnError("The second stage has fewer than two classes. List more faults in model.hard.")
