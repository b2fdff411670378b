"""The components that preserve the readings of a model that was trained with format 1.

Each stores a marker, so that it is restored after the model has been saved in a later format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.detectors.base import Explanation, Scores
from wcnn.detectors.multiscale import MultiScaleDetector
from wcnn.monitoring.inference.model_components import ContributionRule, ModelComponents
from wcnn.monitoring.inference.open_set import ClassProfiles, compute_window_features
from wcnn.monitoring.model import Model
from wcnn.serialization import stored, unpack_fields

FEATURES_PER_TAG = 4  # in the result of `compute_window_features`


@dataclass(frozen=True)
class SaturatingDetector(MultiScaleDetector):
    """Scores by the support vector data description's (SVDD) distance, which is bounded."""

    saturates: bool = stored("score-saturates", True)

    def compute_scores(self, features: np.ndarray) -> np.ndarray:
        return self.compute_relative_distance(features)


@dataclass(frozen=True)
class MeanImputingProfiles(ClassProfiles):
    """Replaces only an imputed tag's own features, by their means."""

    regresses_imputed: bool = stored("regresses-dead-tags", False)

    def marginalize_tags(self, features: np.ndarray, label: int, imputed: np.ndarray) -> np.ndarray:
        return np.where(np.tile(imputed, FEATURES_PER_TAG), self.means[label], features)


@dataclass(frozen=True)
class ProfileContributionRule(ContributionRule):
    """Ranks tags by the squared distance of their features from the profile of normal operation."""

    ranked_by: str = stored("ranked-by", "profiles")

    def explain_windows(
        self, model: ModelComponents, scores: Scores, features: np.ndarray | None, starts: np.ndarray
    ) -> Explanation:
        profiles = model.profiles
        if profiles is None or features is None:
            return scores.explain()
        length = model.window - model.whitening.lags
        features = compute_window_features(features, starts, length, profiles.variance_floor)
        squares = np.square((features - profiles.means[NORMAL_INDEX]) / profiles.stds[NORMAL_INDEX])
        contributions = squares.reshape(len(squares), FEATURES_PER_TAG, -1).sum(axis=1)
        return Explanation(contributions, np.broadcast_to(model.detector.nominal_values, contributions.shape))


def restore_format_1_components(model: Model, values: Mapping[str, Any]) -> Model:
    """Return `model` with each component whose marker is among its stored `values`."""
    if values.get("detection/score-saturates"):
        model = replace(model, detector=unpack_fields(SaturatingDetector, values, "detection/"))
    if values.get("class-profiles/regresses-dead-tags") is False:
        model = replace(model, profiles=unpack_fields(MeanImputingProfiles, values, "class-profiles/"))
    if values.get("alarm-tags/ranked-by") == "profiles":
        rule = unpack_fields(ProfileContributionRule, values, "alarm-tags/")
        model = replace(model, contribution_rule=rule)
    return model
