"""Migration of models from format 1, which stored no constants and no graph."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from wcnn.config import Config
from wcnn.data.file_format import Format
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.preprocessing.time_grid import GridRule
from wcnn.data.recording import format_names
from wcnn.detectors.multiscale import Bands, MultiScaleDetector, Sphere
from wcnn.detectors.sensitivity import INSENSITIVE_STDS
from wcnn.errors import WcnnError
from wcnn.legacy_formats.components import MeanImputingProfiles, ProfileContributionRule, SaturatingDetector
from wcnn.legacy_formats.format_2 import ADDED_IN_FORMAT_3, add_bias_threshold, build_guard
from wcnn.monitoring.inference.confidence import Confidence
from wcnn.monitoring.inference.cusum import CusumRule
from wcnn.monitoring.inference.model_components import CalibrationParameters
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.monitoring.inference.whitening import Whitening
from wcnn.monitoring.model import Model
from wcnn.monitoring.persistence.model_directory import (
    compute_fingerprint,
    read_verified_file,
    select_by_prefix,
)

log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]


def load_format_1(directory: Path, metadata: Mapping[str, Any]) -> Model:
    """Return a format 1 model, given its parsed `model.json`. Exporting a CNN's graph needs torch."""
    arrays = safetensors.load(read_verified_file(directory, metadata["tensors"], metadata["sha256"]))
    config = Config.model_validate(metadata["config"]).updated({"monitor.detector": "comparator"})
    whitening = Whitening(**select_by_prefix(arrays, "network/front."), max_z_score=1e6, ridge=1.0)
    network = select_by_prefix(arrays, "network/")
    means, stds, axes, variances = (arrays[f"profiles/{key}"] for key in ("means", "spreads", "axes", "rest"))
    spans = np.array([100.0, 600.0])
    has_cnn = len(metadata["classes"]) > 1
    detector = _build_detector(select_by_prefix(arrays, "comparator/"))
    ranges = _build_ranges(select_by_prefix(arrays, "ranges/"))
    insensitivity = _describe_insensitivity(detector, ranges, metadata["tags"])
    model = Model(
        config=config,
        tags=metadata["tags"],
        classes=metadata["classes"],
        hard=metadata["hard"],
        period=metadata["period_seconds"],
        units=metadata["units"],
        format=Format(),
        summary=metadata["summary"] | {"blindness": insensitivity},
        grid_rule=GridRule(
            period_tolerance=0.1, step_tolerance=0.25, irregular_step_count=10, max_clock_change=3600.0
        ),
        ranges=ranges,
        whitening=whitening,
        detector=detector,
        classifier=_export_classifier(directory, metadata, config, network) if has_cnn else None,
        profiles=MeanImputingProfiles(means, stds, axes, variances, spans, variance_floor=0.05),
        calibration=_build_calibration(arrays),
        contribution_rule=ProfileContributionRule(max_count=5, min_fraction=0.1),
        guard=build_guard(detector.bands.mean, detector.bands.scale, ranges.normal_high > ranges.normal_low),
        warm_up_interval=ADDED_IN_FORMAT_3["warm-up-interval"],
        input_dtype=ADDED_IN_FORMAT_3["input-dtype"],
    )
    # Releases that wrote format 2 converted such a model on loading, and stored its new hash in state files.
    fingerprint = _compute_format_1_fingerprint(metadata["tags"], arrays)
    added = (*ADDED_IN_FORMAT_3, "guard/", "former-fingerprints", "calibration/open-set-thresholds")
    format_2 = {name: value for name, value in model.learned().items() if not name.startswith(added)}
    format_2["calibration/misfit-by-class"] = arrays["profiles/limits"]
    format_2["format-1-fingerprint"] = fingerprint
    converted = compute_fingerprint(model.tags, model.classes, format_2)
    return replace(model, former_fingerprints=[fingerprint, converted])


def _build_ranges(arrays: Arrays) -> SensorRanges:
    return SensorRanges(
        low=arrays["low"],
        high=arrays["high"],
        normal_low=arrays["normal_low"],
        normal_high=arrays["normal_high"],
        max_flat_rows=arrays["flat"],
        flat_tolerance=np.zeros(len(arrays["low"])),
        spike_factor=20,
        spike_interval=ADDED_IN_FORMAT_3["screen/spike-interval"],
        out_of_range_factor=1e4,
        min_out_of_range=1e9,
        frozen_factor=5,
        min_frozen_rows=20,
        stalled_factor=2,
        tags_per_failed_sensor=10,
        min_tags_to_impute=5,
        shutdown_fraction=None,
        max_missing_fraction=0.5,
    )


def _build_detector(arrays: Arrays) -> MultiScaleDetector:
    def stack_bands(name: str) -> np.ndarray:
        return np.stack([arrays[f"band{band}.{name}"] for band in range(len(arrays["all.filters_"]))])

    bands = Bands(
        mean=arrays["all.mean_"],
        scale=arrays["all.scale_"],
        filters=arrays["all.filters_"],
        band_means=stack_bands("mean_"),
        projections=stack_bands("projection_"),
        weights=stack_bands("weights_"),
        slowness=arrays["band0.slowness_"],
    )
    sphere = Sphere(
        gamma=arrays["svdd.gamma_"].item(),
        support_vectors=arrays["svdd.support_vectors_"],
        weights=arrays["svdd.weights_"],
        center_squared_norm=arrays["svdd.centre_norm_"].item(),
    )
    threshold = arrays["all.limit_"].item()
    return SaturatingDetector(bands, arrays["all.centre_"], arrays["all.spread_"], sphere, threshold)


def _describe_insensitivity(
    detector: MultiScaleDetector, ranges: SensorRanges, tags: list[str]
) -> str | None:
    """Return why the detector is insensitive, if it is. Format 1 fitted its scales on stops too."""
    bands = detector.bands
    undetected = []
    for tag in range(0, len(tags), 1 + len(tags) // 64):  # Test at most 64 tags.
        rows = np.tile(bands.mean, (2 * bands.filter_length, 1))
        rows[bands.filter_length :, tag] += INSENSITIVE_STDS * bands.scale[tag]
        if detector.compute_scores(bands.compute_features(rows))[-1] <= 1:
            undetected.append(tags[tag])
    if undetected:
        return f"a step of {INSENSITIVE_STDS} standard deviations reads normal on {format_names(undetected)}"
    # A tag that is usually far from 0 (4 standard deviations) was near 0 (2% of its mean) in training.
    fell_to_zero = (np.abs(ranges.normal_low) < 0.02 * bands.mean) & (bands.mean > 4 * bands.scale)
    if fell_to_zero.any():
        names = format_names(np.array(tags)[fell_to_zero])
        return f"its scales were learned from a stop or dropout of {names}"
    return None


def _export_classifier(
    directory: Path, metadata: Mapping[str, Any], config: Config, arrays: Arrays
) -> OnnxClassifier:
    remedy = f"wcnn.load({str(directory)!r}).save('NEW')"
    if not find_spec("torch"):
        raise WcnnError(
            f"{directory} has format 1, which needs torch. Where wcnn is installed in full, run {remedy}"
        )
    log.info("%s has format 1, and takes some seconds to open. To convert it once, run %s", directory, remedy)
    from wcnn.networks.cascade_loading import load_cascade
    from wcnn.networks.onnx.conversion import to_classifier

    tensors = {name: array for name, array in arrays.items() if name != "adjustment"}
    cascade = load_cascade(tensors, config.model, metadata["classes"], metadata["hard"])
    noise = np.random.default_rng(0).normal(size=(32, config.model.window, len(metadata["tags"])))
    return to_classifier(cascade, arrays["front.mean"] + arrays["front.scale"] * noise)


def _build_calibration(arrays: Arrays) -> CalibrationParameters:
    def build_cusum(thresholds: np.ndarray) -> CusumRule:
        costs = np.zeros(len(thresholds))
        return CusumRule(
            thresholds, costs, max_increment=10.0, drift=0.5, hysteresis=200.0, initial_margin=10.0
        )

    return CalibrationParameters(
        adjustment=arrays.get("network/adjustment", np.eye(1)),
        label_cusum=build_cusum(arrays["calibration/class_limits"]),
        flag_cusum=build_cusum(arrays["calibration/score_limits"]),
        open_set_thresholds=add_bias_threshold(arrays["profiles/limits"]),
        confidence=Confidence(arrays["calibration/confidence"], smoothing=1e-4, max_margin=200.0),
    )


def _compute_format_1_fingerprint(tags: list[str], arrays: Arrays) -> str:
    """Return the fingerprint of this model in state files of format 1."""
    digest = hashlib.sha256(repr(tags).encode())
    digest.update(arrays["network/front.kernel"].tobytes())
    for name in ("class_limits", "score_limits", "confidence"):
        digest.update(arrays[f"calibration/{name}"].tobytes())
    digest.update(arrays["comparator/all.limit_"].tobytes())
    return digest.hexdigest()[:16]
