"""Building a calibrated model from trained networks."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch

from wcnn.calibration import Fold, calibrate_model
from wcnn.config import NORMAL, StageConfig
from wcnn.data.dataset import Corpus
from wcnn.data.splitting import count_episodes
from wcnn.detectors.base import DetectorEstimator
from wcnn.errors import WcnnError
from wcnn.evaluation.report import Replay, replay_recordings
from wcnn.monitoring.model import Model
from wcnn.networks import Cascade, PooledCNN
from wcnn.networks.devices import CPU, wrap_cascade_for_device, wrap_classifier_for_device
from wcnn.networks.onnx.conversion import to_classifier
from wcnn.summary import Metrics
from wcnn.training.cross_validation import TrainedNetworks
from wcnn.training.datamodules import PlantDataModule, Stage
from wcnn.training.estimators.components import ClassComponents, fit_class_components, fit_detector_model
from wcnn.training.estimators.missing_sensor_rule import fit_missing_sensor_rule
from wcnn.training.hard_faults import find_before_training
from wcnn.training.modules import StageModule
from wcnn.training.trainer.hardware import get_training_device

EXPORT_CHECK_WINDOW_COUNT = 64


def sample_windows(dataset: Corpus, window: int) -> np.ndarray:
    """Return `EXPORT_CHECK_WINDOW_COUNT` random raw windows of the training data."""
    rng = np.random.default_rng(0)
    segments = dataset.segments["train"]
    windows = []
    for index in rng.integers(len(segments), size=EXPORT_CHECK_WINDOW_COUNT):
        values = segments[index].values
        start = rng.integers(len(values) - window + 1)
        windows.append(values[start : start + window])
    return np.stack(windows)


def move_to_device(model: Model, cascade: Cascade | None, device: torch.device) -> Model:
    """Return `model` with a classifier that runs on `device`. `cascade` is the source of its ONNX graph.

    Pooled CNNs stay on the CPU, where they cost less than the detector and recordings replay in parallel.
    """
    if cascade is None or model.classifier is None:
        return model
    if all(
        stage is None or isinstance(stage, PooledCNN) for stage in (cascade.preliminary, cascade.secondary)
    ):
        device = CPU
    return replace(model, classifier=wrap_classifier_for_device(model.classifier, cascade, device))


def _add_classifiers(
    model: Model, cascade: Cascade, components: ClassComponents, data: PlantDataModule
) -> Model:
    """Return `model` on the training device, with a cascade and the components of its training data."""
    classifier = to_classifier(cascade, sample_windows(data.corpus, model.window))
    model = replace(model, classifier=classifier, **components._asdict())
    return move_to_device(model, cascade, get_training_device(data.config.trainer))


def _evaluate_folds(folds: Sequence[Fold], model: Model) -> Metrics:
    """Return the metrics of each fold's model on its held-out recordings, with `model`'s thresholds."""
    replays: list[Replay] = []
    for fold in folds:
        calibrated = replace(
            fold.model, calibration=model.calibration, missing_sensor_rule=model.missing_sensor_rule
        )
        replays += [(calibrated, recording) for recording in fold.recordings]
    return replay_recordings(replays)[1]


def assemble(
    data: PlantDataModule,
    cascade: Cascade | None,
    hard: Sequence[int],
    comparator: DetectorEstimator | None = None,
    *,
    folds: Sequence[tuple[Cascade, PlantDataModule]] = (),
) -> Model:
    """Return a model of trained components, calibrated on the validation data. No test data is read.

    Args:
        data: The training data of the components.
        cascade: Both stages, or None for a detector-only model.
        hard: The class indices of the cascade's hard faults.
        comparator: A fitted detector, such as a `MultiScaleMonitor`. By default, the config's is fitted.
        folds: After cross-validation, each fold's cascade and data. The model is then calibrated on their
            validation splits, and gets the ensemble classifiers. All folds share the model's detector.
    """
    detector_model = fit_detector_model(data, cascade is not None, comparator)
    views = [] if cascade is None else [data, *(view for _, view in folds)]
    components = [fit_class_components(view, has_few_episodes=bool(folds)) for view in views]
    return build_model(data, TrainedNetworks(cascade, list(hard), list(folds)), detector_model, components)


def build_model(
    data: PlantDataModule,
    networks: TrainedNetworks,
    detector_model: Model,
    components: Sequence[ClassComponents],
) -> Model:
    """Return the model of `assemble` from fitted parts. `components` are of `data`, then of each fold."""
    cascade, hard, folds = networks
    model = detector_model = replace(detector_model, hard=[detector_model.classes[index] for index in hard])
    if cascade is not None:
        model = _add_classifiers(model, cascade, components[0], data)
        device = get_training_device(data.config.trainer)
        on_device = [
            (wrap_cascade_for_device(network, device), view) for network, view in folds or [(cascade, data)]
        ]
        model = replace(model, missing_sensor_rule=fit_missing_sensor_rule(on_device))
    held_out = []
    for (network, view), fold_components in zip(folds, components[1:]):
        fold_model = _add_classifiers(detector_model, network, fold_components, view)
        held_out.append(Fold(fold_model, view.corpus.recordings["validation"]))
    episodes = count_episodes(data.corpus.recordings["train"])
    if folds:
        calibration = calibrate_model(held_out, np.array([episodes[name] for name in model.classes]))
    else:
        calibration = calibrate_model([Fold(model, data.corpus.recordings["validation"])])
    model = replace(model, calibration=calibration.parameters)
    summary = model.summary | {
        "findings": [*calibration.messages, *model.summary["findings"]],
        "class_findings": calibration.messages,
        "validation_fdr": calibration.validation_fdr,
    }
    if folds:
        summary["episodes"] = {name: episodes[name] for name in model.classes[1:]}
        summary["members"] = calibration.ensemble_metrics
        summary["out_of_fold"] = _evaluate_folds(held_out, model)
    return move_to_device(replace(model, summary=summary), cascade, CPU)


def to_model(
    data: PlantDataModule,
    preliminary: StageModule,
    secondary: StageModule | None = None,
    comparator: DetectorEstimator | None = None,
) -> Model:
    """Return a model of modules that your own Trainer fitted, calibrated on validation (not test) data.

    Args:
        data: The training data of the modules, or any stage's view of it.
        preliminary: The first stage. The modules are not modified.
        secondary: The second, if there is one. Its classes are the model's hard faults.
        comparator: A fitted detector, such as `ComparatorCallback.comparator`, instead of the default one.

    Raises:
        WcnnError: If a module was made for other classes or windows, or a second stage is needed.

    Example:
        >>> data = R22DataModule()
        >>> module = PreliminaryModule.for_data(data)
        >>> lightning.Trainer(max_epochs=3).fit(module, data)
        >>> to_model(data, module).save("reactor")
    """
    classes = data.corpus.classes
    modules: dict[Stage, StageModule] = {"preliminary": preliminary}
    if secondary is not None:
        modules["secondary"] = secondary
        hard = [index for index, name in enumerate(classes) if name != NORMAL and name in secondary.classes]
    elif data.config.model.routing == "paper":  # The first stage's outputs depend on the hard faults.
        hard = find_before_training(data) if data.hard_is_open else data.hard
    else:
        hard = []
    # A module from a checkpoint has its own settings, and the model must record those.
    stages: dict[str, StageConfig] = {stage: module.settings for stage, module in modules.items()}
    config = data.config.model_copy(update={"model": data.config.model.model_copy(update=stages)})
    if secondary is None and max(data.for_stage("secondary", hard).outputs) > 0:
        raise WcnnError("Under model.routing=paper the hard faults need a second stage. Pass `secondary`.")
    for stage, module in modules.items():
        module.check_data(data.for_stage(stage, hard))

    networks = (deepcopy(preliminary.network), None if secondary is None else deepcopy(secondary.network))
    cascade = Cascade(data.front, config.model, len(classes), hard, networks)
    return assemble(data.for_stage("preliminary", hard, config), cascade, hard, comparator)
