"""Fitting scikit-learn's linear classifiers, and converting them to NumPy arrays."""

import warnings
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.covariance import EmpiricalCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from wcnn.monitoring.inference.ensemble import LinearClassifier

SHRINKAGE = 0.2  # the fraction of each input's variance that is added to it
MIN_VARIANCE = 1e-4
ABSENT_LOGIT = -1e4


class _LoadedCovariance(EmpiricalCovariance):
    """Diagonal loading in proportion to each variance. LDA's `shrinkage` would depend on the units."""

    def fit(self, X: np.ndarray, y: None = None) -> Self:
        super().fit(X)
        self.covariance_ += np.diag(SHRINKAGE * self.covariance_.diagonal() + MIN_VARIANCE)
        return self


def select_columns(inputs: np.ndarray, targets: np.ndarray, max_count: int) -> np.ndarray:
    """Return the ascending indices of the `max_count` columns whose variance the classes explain best."""
    means = np.array([inputs[targets == label].mean(axis=0) for label in np.unique(targets)])
    explained = means.var(axis=0) / (inputs.var(axis=0) + 1e-6)
    return np.sort(np.argsort(-explained)[:max_count])


def fit_linear(
    estimator: BaseEstimator, inputs: np.ndarray, targets: np.ndarray, class_count: int
) -> LinearClassifier:
    """Fit `estimator`, and return it with `class_count` outputs. It never predicts an absent class."""
    present_classes = np.unique(targets)
    weights = np.zeros((inputs.shape[1], class_count))
    bias = np.full(class_count, ABSENT_LOGIT)
    bias[present_classes] = 0
    if len(present_classes) > 1:
        estimator.fit(inputs.astype(float, copy=False), targets)
        outputs = present_classes[-len(estimator.coef_) :]  # A binary classifier has one row.
        weights[:, outputs] = estimator.coef_.T
        bias[outputs] = estimator.intercept_
    return LinearClassifier(weights, bias)


def fit_discriminant(
    inputs: np.ndarray, targets: np.ndarray, class_count: int, temperature: float = 1.0
) -> LinearClassifier:
    """Return a linear discriminant with equal priors, whose logits are divided by `temperature`."""
    estimator = LinearDiscriminantAnalysis(
        "lsqr", covariance_estimator=_LoadedCovariance(store_precision=False)
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # A class may have one example.
        linear = fit_linear(estimator, inputs, targets, class_count)
    # Equal `priors` would also give a class of a few examples an equal weight in the covariance.
    log_counts = np.log(np.maximum(np.bincount(targets, minlength=class_count), 1))
    return LinearClassifier(linear.weights / temperature, (linear.bias - log_counts) / temperature)
