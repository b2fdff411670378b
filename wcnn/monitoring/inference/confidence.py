"""A reading's `confidence`: the calibrated probability that its label is correct."""

from dataclasses import dataclass

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.constants import DECISION
from wcnn.serialization import stored


@dataclass(frozen=True)
class Confidence:
    """A logistic regression of whether the label is correct, with additional terms if it is a fault.

        confidence = sigmoid(w0 * log_odds + is_fault * (w1 * log_odds + w2 * scaled_margin + w3) + w4)
        log_odds = log((p + smoothing) / (1 - p + smoothing))
        scaled_margin = min(margin / max_margin, 1)

    p is the label's probability in the current window. The margin, from `Cusum.update`, is the minimum over
    the other classes of (threshold - CUSUM): the log odds that are still needed to change the label.

    Attributes:
        weights: w0 to w4.
        smoothing: Keeps `log_odds` finite at p = 0 and p = 1.
        max_margin: By default `CusumRule.hysteresis`. While a fault is active, the other CUSUMs fall to minus
            that value at most, so it is about the largest possible margin.
    """

    weights: np.ndarray = stored("logistic-weights")
    smoothing: float = stored("odds-smoothing", DECISION.odds_smoothing)
    max_margin: float = stored("full-margin", DECISION.cusum_hysteresis)

    def compute_features(self, log_p: np.ndarray, labels: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return rows x 5: the terms that w0 to w4 multiply, given each row's log(p), label and margin."""
        p = np.exp(log_p)
        log_odds = np.log((p + self.smoothing) / (1 + self.smoothing - p))
        scaled_margin = np.minimum(margins / self.max_margin, 1)
        features = np.empty((5, len(labels)))  # Another memory order would change the rounding in `predict`.
        features[:2] = log_odds
        features[2] = scaled_margin
        features[3:] = 1
        features[1:4] *= labels != NORMAL_INDEX
        return features.T

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the confidence for each row of `compute_features`."""
        return 1 / (1 + np.exp(-(features @ self.weights)))
