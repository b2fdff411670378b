"""Fitting the components of a model that do not depend on its networks, and so can be fitted beside them."""

from pathlib import Path
from typing import NamedTuple

from wcnn.calibration import create_uncalibrated_parameters
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.preprocessing.time_grid import GridRule
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.quality.row_digests import sample_row_digests
from wcnn.detectors.base import Detector, DetectorEstimator
from wcnn.detectors.guard import Guard
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.ensemble import Ensemble
from wcnn.monitoring.inference.model_components import ContributionRule
from wcnn.monitoring.inference.open_set import ClassProfiles
from wcnn.monitoring.inference.whitening import Whitening
from wcnn.monitoring.model import Model
from wcnn.summary import Summary
from wcnn.training.comparator_callback import ComparatorCallback
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.estimators.detector import evaluate_sensitivity, fit_default_detector
from wcnn.training.estimators.ensemble import fit_ensemble
from wcnn.training.estimators.open_set import fit_profiles
from wcnn.training.sampling.window_dataset import WindowDataset

MAX_EXCLUDED_PERIOD_COUNT = 1000  # in a summary


class ClassComponents(NamedTuple):
    """The fields of a `Model` that depend on the faults of one training split."""

    whitening: Whitening
    profiles: ClassProfiles | None
    ensemble: Ensemble | None


def _fit_detector(
    data: PlantDataModule, comparator: DetectorEstimator | None, has_cascade: bool
) -> tuple[Detector, Summary]:
    """Return the detector and its summary entries. An insensitive one is rejected if there is no cascade."""
    if comparator is None and data.config.monitor.detector == "default":
        detector, summary = fit_default_detector(data, has_cascade)
    else:
        detector = (comparator or ComparatorCallback().fit(data.corpus, data.config)).detector_
        dataset = data.corpus.folds[0] if data.corpus.folds else data.corpus
        held_out = NormalHistory.from_raw_runs(dataset.normal("validation")).runs
        summary = evaluate_sensitivity(data, detector, held_out)
    if summary["blindness"] and not has_cascade:
        raise WcnnError(
            f"The detector would be insensitive: {summary['blindness']}. Check the history with "
            "`wcnn inspect --report`, and exclude its stops and upsets with data.stopped or data.exclude."
        )
    return detector, summary


def fit_detector_model(
    data: PlantDataModule, has_cascade: bool, comparator: DetectorEstimator | None
) -> Model:
    """Return an uncalibrated model with a fitted detector. It has no classifier yet."""
    dataset = data.corpus
    config = data.config
    if config.data.events is not None:  # `evaluate` reads the event list, and may run in another directory.
        config = config.updated({"data.events": str(Path(config.data.events).expanduser().resolve())})
    classes = dataset.classes if has_cascade else dataset.classes[:1]  # Class 0 is normal.
    normal_runs = data.review.history.runs
    all_runs = [segment.values for segment in dataset.segments["train"] + dataset.segments["validation"]]
    detector, summary = _fit_detector(data, comparator, has_cascade)
    excluded_periods = sorted(data.review.list_periods(), key=lambda period: -period["rows"])
    recordings = dataset.recordings["train"] + dataset.recordings["validation"]
    summary = summary | {
        "findings": [*data.review.format_diagnostics(), *summary["findings"]],
        "set_aside": excluded_periods[:MAX_EXCLUDED_PERIOD_COUNT],
        "row_digests": sample_row_digests(recordings, dataset.tags),
    }
    return Model(
        config=config,
        tags=dataset.tags,
        classes=classes,
        hard=[],
        period=dataset.period,
        units=dataset.units,
        format=dataset.format,
        summary=summary,
        grid_rule=GridRule(),
        ranges=SensorRanges.fit(all_runs if has_cascade else normal_runs, normal_runs),
        # Without networks, the whitening only imputes failed sensors.
        whitening=data.front.whitening() if has_cascade else Whitening.fit(normal_runs, lags=1),
        detector=detector,
        guard=Guard.fit(data.review.history, detector.is_stationary),
        classifier=None,
        profiles=None,
        calibration=create_uncalibrated_parameters(len(classes)),
        contribution_rule=ContributionRule(),
    )


def fit_class_components(data: PlantDataModule, has_few_episodes: bool) -> ClassComponents:
    """Fit the open-set profiles and, with `has_few_episodes`, the ensemble, if the config uses them."""
    config = data.config
    whitening = data.front.whitening()
    profiles = ensemble = None
    if config.monitor.unknown:
        if config.model.whiten:  # The stages' windows already hold the whitened features.
            windows = data.windows("train")
        else:
            windows = WindowDataset(data.corpus.segments["train"], config.model.window, data.front)
        profiles = fit_profiles(windows, len(data.corpus.classes), has_few_episodes)
    if has_few_episodes:
        data.release("train")
        if config.model.members and config.monitor.evidence:
            ensemble = fit_ensemble(data.corpus, whitening, config.model.window, config.seed)
    return ClassComponents(whitening, profiles, ensemble)
