"""Migration of models from format 2, which stored no guard (the per-tag range check)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wcnn.constants import GuardConstants
from wcnn.detectors.guard import Guard
from wcnn.detectors.multiscale import MultiScaleDetector
from wcnn.monitoring.persistence.model_directory import compute_fingerprint, select_by_prefix
from wcnn.serialization import pack_fields

ADDED_IN_FORMAT_3: dict[str, Any] = {
    "screen/spike-interval": 100,
    "warm-up-interval": 5,
    "input-dtype": "float32",
}


def convert_format_2(values: Mapping[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a format 2 model's constants and arrays in format 3, given them and its parsed `model.json`."""
    fingerprint = compute_fingerprint(metadata["tags"], metadata["classes"], values)
    fingerprints = list(filter(None, [values["format-1-fingerprint"], fingerprint]))
    converted = {**values, **ADDED_IN_FORMAT_3, "former-fingerprints": fingerprints}
    converted["calibration/open-set-thresholds"] = add_bias_threshold(values["calibration/misfit-by-class"])
    low, high = values["screen/lowest-normal"], values["screen/highest-normal"]
    if values["detection/kind"] == MultiScaleDetector.kind:
        mean, std = values["detection/bands/tag-means"], values["detection/bands/tag-scales"]
        return converted | pack_fields(build_guard(mean, std, high > low), "guard/")

    learned = select_by_prefix(values, "detection/learned/")
    mean = learned["tag-medians"].copy()
    std = np.zeros(len(mean))
    mean[learned["watched-columns"]] = learned["tag-means"]
    std[learned["watched-columns"]] = learned["tag-deviations"]
    guard = build_guard(mean, std, std > 0, bool(learned["plant-is-steady"]))
    if "updated_from" in metadata["summary"]:  # An update widened the ranges, but not `std`.
        guard = guard.include_range(low, high)
    added = {
        "usual-relation-errors": 0.0,
        "hole-noise-factor": 3.0,
        "hole-max-shift": 5.0,
        "hole-recovery-rows-per-row": 3,
        "hole-max-recovery-rows": 24,
    }
    constants = {f"detection/learned/constants/{name}": value for name, value in added.items()}
    return constants | converted | pack_fields(guard, "guard/")


def add_bias_threshold(thresholds: np.ndarray) -> np.ndarray:
    """Return the open-set thresholds with an infinite one for the sensor bias, which was never calibrated."""
    return np.column_stack([thresholds, np.full(len(thresholds), np.inf)])


def build_guard(
    mean: np.ndarray, std: np.ndarray, is_monitored: np.ndarray, is_stationary: bool = True
) -> Guard:
    """Return the guard, which formats 1 and 2 did not store."""
    constants = GuardConstants(
        threshold=17.0, release_fraction=0.5, min_rows=10, jump_threshold=2.5, acceptance_rows=20
    )
    return Guard(constants, mean, np.where(is_monitored, std, np.inf), is_stationary)
