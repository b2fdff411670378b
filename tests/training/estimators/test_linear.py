import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import multivariate_normal

from wcnn.training.estimators.linear import MIN_VARIANCE, SHRINKAGE, fit_discriminant


@pytest.mark.parametrize("counts", [(300, 0, 0), (300, 0, 40), (300, 1, 40)])
def test_discriminant_matches_gaussian_posterior_with_equal_priors(counts):
    targets = np.repeat(range(3), counts)
    inputs = (np.random.default_rng(0).normal(size=(len(targets), 3)) + targets[:, None]) * [1, 1000, 0]
    present = np.unique(targets)
    means = {label: inputs[targets == label].mean(axis=0) for label in present}
    covariance = np.cov((inputs - [means[label] for label in targets]).T, bias=True)
    covariance += np.diag(SHRINKAGE * covariance.diagonal() + MIN_VARIANCE)
    # The constant column is the same for all classes.
    densities = [multivariate_normal(means[label][:2], covariance[:2, :2]) for label in present]
    expected = log_softmax(
        np.column_stack([density.logpdf(inputs[:, :2]) for density in densities]) / 2, axis=1
    )
    actual = fit_discriminant(inputs, targets, 3, temperature=2).predict_log_probabilities(inputs)
    np.testing.assert_allclose(actual[:, present], expected, atol=1e-6)
