"""Fitting the Gaussian class profiles of the open-set test, which reports unseen faults as unknown."""

import numpy as np
from sklearn.utils.extmath import randomized_svd

from wcnn.config import NORMAL_INDEX
from wcnn.constants import DECISION
from wcnn.monitoring.inference.open_set import ClassProfiles, compute_window_features
from wcnn.training.sampling.window_dataset import WindowDataset

CLASS_WINDOW_COUNT = 2500
MAX_COMPONENT_COUNT = 256  # The covariance is isotropic outside this many principal components.
MAX_EXACT_FEATURE_COUNT = 1500  # With more, a randomized SVD is faster than the eigendecomposition.
SHRINKAGE = 0.02
VARIANCE_FLOOR = 1e-4
WIDE_SHRINKAGE = 0.3
WIDE_VARIANCE_FLOOR = 0.01


def _compute_class_features(windows: WindowDataset, class_index: int) -> np.ndarray:
    """Return windows x features for a class. A fault includes its onsets; normal is single-class only."""
    is_eligible = (windows.classes == class_index) & (windows.is_single_class | (class_index != NORMAL_INDEX))
    indices = windows.select_balanced(CLASS_WINDOW_COUNT, is_eligible)
    if not len(indices):  # A fold can lack a class, which it then never predicts.
        return _compute_class_features(windows, NORMAL_INDEX)
    parts = []
    for batch_indices in np.array_split(indices, 1 + len(indices) // 8):
        rows = windows.get_batch(batch_indices).flatten(0, 1).numpy()
        starts = np.arange(len(batch_indices)) * windows.length
        parts.append(compute_window_features(rows, starts, windows.length, DECISION.variance_floor))
    return np.vstack(parts)


def _fit_gaussian(
    features: np.ndarray, shrinkage: float = SHRINKAGE, variance_floor: float = VARIANCE_FLOOR
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return the mean, std, scaled principal axes and residual variance of a low-rank Gaussian."""
    sample_count, feature_count = features.shape
    mean = features.mean(axis=0, dtype=float)
    std = np.sqrt(features.var(axis=0, dtype=float) + variance_floor)
    scaled = (features - mean) / std
    if feature_count > MAX_EXACT_FEATURE_COUNT:
        _, singular_values, vectors = randomized_svd(scaled, MAX_COMPONENT_COUNT, n_iter=2, random_state=0)
        variances = singular_values**2 / sample_count
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(scaled.T @ scaled / sample_count)
        variances = eigenvalues[::-1][:MAX_COMPONENT_COUNT].clip(min=0)
        vectors = eigenvectors.T[::-1][:MAX_COMPONENT_COUNT]
    unexplained = max(np.square(scaled).sum() / sample_count - variances.sum(), 0)
    residual_variance = min(unexplained / max(feature_count - len(variances), 1), variances[-1]) + shrinkage
    axes = np.zeros((feature_count, min(feature_count, MAX_COMPONENT_COUNT)), dtype=np.float32)
    axes[:, : len(variances)] = vectors.T * np.sqrt(1 / residual_variance - 1 / (variances + shrinkage))
    return mean, std, axes, residual_variance


def fit_profiles(windows: WindowDataset, class_count: int, is_wide: bool) -> ClassProfiles:
    """Fit a Gaussian to each class of `windows`, whose columns are the whitening features.

    With `is_wide`, for few episodes, each fault is pooled with as many normal windows. That stretches its
    Gaussian along the fault's size, and along the directions in which normal runs differ, such as the load.
    """
    normal = _compute_class_features(windows, NORMAL_INDEX)
    gaussians = [_fit_gaussian(normal)]
    for fault in range(1, class_count):
        features = _compute_class_features(windows, fault)
        if is_wide:
            pooled = np.vstack([features, normal[np.linspace(0, len(normal) - 1, len(features)).astype(int)]])
            gaussians.append(_fit_gaussian(pooled, WIDE_SHRINKAGE, WIDE_VARIANCE_FLOOR))
        else:
            gaussians.append(_fit_gaussian(features))
    means, stds, axes, residual_variances = map(np.array, zip(*gaussians))
    return ClassProfiles(means, stds, axes, residual_variances, np.array(DECISION.profile_spans))
