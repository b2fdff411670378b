"""Classical classifiers that supplement the cascade (the two-stage network). They affect `label` only.

A model has them if training had few episodes (contiguous occurrences) of some fault.
"""

from dataclasses import dataclass

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.constants import DECISION
from wcnn.monitoring.inference.ewma_features import EwmaRule
from wcnn.serialization import stored, stored_if_set

CLASSIFIER_NAMES = ("extra trees", "logistic regression", "linear discriminant")
_MIN_PROBABILITY = 1e-3


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log softmax along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


@dataclass(frozen=True)
class LinearClassifier:
    """A linear classifier: logits = inputs @ weights + bias."""

    weights: np.ndarray = stored("weights")
    bias: np.ndarray = stored("bias")

    def predict_log_probabilities(self, inputs: np.ndarray) -> np.ndarray:
        """Return rows x classes of log probabilities, given rows x features."""
        return log_softmax(inputs @ self.weights + self.bias)


@dataclass(frozen=True)
class Forest:
    """Decision trees as flat arrays of nodes. A leaf is its own child, so each traversal takes `depth` steps.

    Attributes:
        roots: The index of each tree's root node.
        columns: The index of the feature that each node tests.
        thresholds: A feature above its node's threshold selects the second child.
        children: Nodes x 2.
        probabilities: Nodes x classes.
        depth: The longest path from a root to a leaf.
        smoothing: Added to each class's fraction of the votes, so that no class gets probability 0.
    """

    roots: np.ndarray = stored("root-nodes")
    columns: np.ndarray = stored("node-inputs")
    thresholds: np.ndarray = stored("node-thresholds")
    children: np.ndarray = stored("node-children")
    probabilities: np.ndarray = stored("node-probabilities")
    depth: int = stored("depth")
    smoothing: float = stored("vote-smoothing", 0.01)

    def predict_log_probabilities(self, inputs: np.ndarray) -> np.ndarray:
        """Return rows x classes of log probabilities, given rows x features."""
        row_offsets = np.arange(len(inputs))[:, None] * inputs.shape[1]
        nodes = np.tile(self.roots, (len(inputs), 1))
        for _ in range(self.depth):
            is_above = inputs.take(row_offsets + self.columns[nodes]) > self.thresholds[nodes]
            nodes = self.children.take(2 * nodes + is_above)
        votes = self.probabilities[nodes].mean(axis=1, dtype=float)
        return log_softmax(np.log(votes + self.smoothing))


@dataclass(frozen=True)
class Ensemble:
    """Three classifiers of the EWMA features, in the order of `CLASSIFIER_NAMES`.

    Attributes:
        rule: The parameters of the features.
        columns: The indices of the features that are used.
        mean: Their means in normal operation, which also replace the features of a failed sensor.
        std: Their standard deviations over all classes.
    """

    rule: EwmaRule = stored("statistics")
    columns: np.ndarray = stored("used-statistics")
    mean: np.ndarray = stored("normal-means")
    std: np.ndarray = stored("spreads")
    forest: Forest = stored("extra-trees")
    regression: LinearClassifier = stored("logistic-regression")
    discriminant: LinearClassifier = stored("linear-discriminant")

    def predict_log_probabilities(self, features: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """Return rows x classifiers x classes, given `EwmaFeatures` and rows x tags of failed sensors."""
        inputs = (features[:, self.columns] - self.mean) / self.std
        if np.count_nonzero(failed):
            inputs[failed[:, self.columns % failed.shape[1]]] = 0  # Feature i belongs to tag i % tag count.
        classifiers = (self.forest, self.regression, self.discriminant)
        return np.stack([classifier.predict_log_probabilities(inputs) for classifier in classifiers], axis=1)


@dataclass(frozen=True)
class FlagBias:
    """Adds `log_odds` to every fault against normal if 1 < the detector's score <= `max_score`.

    A higher score adds nothing: the classifiers would recognize so large a fault if it were a trained one.
    """

    log_odds: float = stored("log-odds", DECISION.flag_log_odds)
    max_score: float = stored("most-score", DECISION.max_marginal_score)


def stack_predictions(
    probabilities: np.ndarray, ensemble_outputs: np.ndarray, min_probability: float = _MIN_PROBABILITY
) -> np.ndarray:
    """Return rows x classifiers x classes of log(p + min_probability): the cascade's, then the ensemble's."""
    stacked = np.concatenate([probabilities[:, None], np.exp(ensemble_outputs)], axis=1)
    return np.log(stacked + min_probability)


@dataclass(frozen=True)
class EnsembleCombiner:
    """Combines the class probabilities p_k of the cascade and of each ensemble classifier.

        combined = softmax(sum over k of weights[k] * log(p_k + min_probability))

    Attributes:
        weights: The cascade's weight, then each ensemble classifier's.
        adjustment: Classes x classes, by which the combined probabilities are multiplied.
        max_confidence: A cap for each class, since few episodes cannot show that the next one is similar.
        min_probability: Added to each probability, so that no single classifier can exclude a class.
        flag_bias: The detector's effect on the log odds, or None.
    """

    weights: np.ndarray = stored("weights")
    adjustment: np.ndarray = stored("probability-adjustment")
    max_confidence: np.ndarray = stored("most-confidence-by-class")
    min_probability: float = stored("least-probability", _MIN_PROBABILITY)
    flag_bias: FlagBias | None = stored_if_set("evidence-of-a-detector-flag")

    def combine_predictions(self, probabilities: np.ndarray, ensemble_outputs: np.ndarray) -> np.ndarray:
        """Return rows x classes of combined probabilities, before `adjustment` is applied."""
        stacked = stack_predictions(probabilities, ensemble_outputs, self.min_probability)
        return np.exp(log_softmax(self.weights @ stacked))

    def apply_flag_bias(self, log_probabilities: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return rows x classes of log probabilities after `flag_bias`, given each row's detector score."""
        if self.flag_bias is None:
            return log_probabilities
        logits = log_probabilities.copy()
        logits[(scores > 1) & (scores <= self.flag_bias.max_score), NORMAL_INDEX] -= self.flag_bias.log_odds
        return log_softmax(logits)
