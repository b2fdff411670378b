import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier

from wcnn.monitoring.inference.ewma_features import EwmaFeatures, EwmaRule
from wcnn.monitoring.inference.missing_sensor_rule import MissingSensorRule
from wcnn.training.estimators.ensemble import to_forest


def test_forest_matches_scikit_learn_probabilities():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(600, 5))
    classes = np.array([0, 1, 3])[(inputs[:, 0] > 0) * 1 + (inputs[:, 1] * inputs[:, 2] > 0)]
    estimator = ExtraTreesClassifier(7, min_samples_leaf=3, random_state=0).fit(inputs[:400], classes[:400])
    expected = np.insert(estimator.predict_proba(inputs[400:]), 2, 0, axis=1)
    actual = np.exp(to_forest(estimator, 4).predict_log_probabilities(inputs[400:]))
    np.testing.assert_allclose(actual, (expected + 0.01) / 1.04, atol=1e-6)


def test_ewma_features_match_pandas_for_any_chunking():
    features = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    rule = EwmaRule(np.eye(2), np.ones(2), np.array([5.0, 20, 100, 400]), 3, np.full(4, 0.05))

    def compute_features(chunk_rows):
        ewma = EwmaFeatures(rule)
        return np.concatenate(
            [ewma.update(features[row : row + chunk_rows]) for row in range(0, 300, chunk_rows)]
        )

    np.testing.assert_allclose(compute_features(1), compute_features(128), atol=1e-6)
    used_rows = pd.DataFrame(features[3:])
    levels = np.arcsinh(used_rows[[0, 1]].ewm(alpha=1 / 20).mean())
    residual_energies = np.log(np.square(used_rows[[2, 3]]).ewm(alpha=1 / 100).mean() + 0.05)
    np.testing.assert_allclose(compute_features(7)[3:, :2], levels, atol=1e-5)
    np.testing.assert_allclose(compute_features(7)[3:, -2:], residual_energies, atol=1e-5)


def test_missing_sensor_rule_applies_only_to_failed_sensors():
    rule = MissingSensorRule(
        imitated=np.array([[0, 1, 0], [0, 0, 0]]) > 0, ambiguous=np.array([[0, 0, 0], [0, 0, 1]]) > 0
    )
    failed = np.array([[1, 0], [0, 1], [1, 1], [0, 0]]) > 0
    assert rule.find_imitated_faults(failed)[:, 1:].tolist() == [
        [True, False],
        [False, False],
        [True, False],
        [False, False],
    ]
    assert rule.is_ambiguous(failed, np.array([2, 2, 1, 2])).tolist() == [False, True, False, False]
