"""Support vector data description with a Gaussian kernel."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import OneClassSVM

from wcnn.detectors.multiscale import Sphere


class SVDD(BaseEstimator):
    """The smallest sphere in kernel space around the data, with slack C = 1 / (nu n).

    With K(x, x) = 1 this is the one-class SVM's problem. `fit` sets `sphere_` and its `radius_`.

    Args:
        nu: The maximum fraction of the training rows that may lie outside.
        gamma: The kernel is exp(-gamma |x - y|^2).
    """

    def __init__(self, nu: float = 0.05, gamma: float = 0.005) -> None:
        self.nu = nu
        self.gamma = gamma

    def fit(self, X: np.ndarray, y: None = None) -> Self:
        """Fit the sphere to rows x features."""
        svm = OneClassSVM(nu=self.nu, gamma=self.gamma, tol=1e-7).fit(X)
        total = svm.dual_coef_.sum()
        weights = svm.dual_coef_[0] / total
        squared_norm = float(weights @ rbf_kernel(svm.support_vectors_, gamma=self.gamma) @ weights)
        self.sphere_ = Sphere(self.gamma, svm.support_vectors_, weights, squared_norm)
        self.radius_ = float(np.sqrt(max(1 + squared_norm - 2 * svm.offset_[0] / total, 0)))
        return self

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        """Return each row's distance from the center."""
        return self.sphere_.compute_distances(X)
