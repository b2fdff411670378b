"""`wcnn.train`: from data to a calibrated, tested model."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from wcnn.calibration.diagnostics import describe_false_alarm_budget
from wcnn.config import Config
from wcnn.config.presets import load_config
from wcnn.data.dataset import Corpus, load_corpus
from wcnn.data.dataset_rebuilding import rebuild_dataset_for_config
from wcnn.data.quality.shared_noise import find_shared_noise
from wcnn.data.readers.reader import Data
from wcnn.evaluation.report import evaluate_recordings
from wcnn.monitoring.model import Model
from wcnn.networks import Cascade
from wcnn.networks.devices import CPU
from wcnn.parallel import start_job
from wcnn.summary import FalseAlarmMetrics, Summary
from wcnn.training.comparator_callback import ComparatorCallback
from wcnn.training.cross_validation import TrainedNetworks, apply_cross_validation_defaults, train_networks
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.distributed.environment import get_launch_variables, is_global_zero
from wcnn.training.distributed.launcher import open_process_group
from wcnn.training.estimators.components import ClassComponents, fit_class_components, fit_detector_model
from wcnn.training.model_builder import build_model, move_to_device
from wcnn.training.prechecks import check_export, check_networks
from wcnn.training.run_directory import get_checkpoint_directory, open_run
from wcnn.training.source_model import apply_source_settings
from wcnn.training.stage_fitting import Fitter
from wcnn.training.tensorboard import figures
from wcnn.training.tensorboard.hparams import log_hyperparameters
from wcnn.training.tensorboard.logger import StagesLogger
from wcnn.training.trainer.callbacks import ReserveCore
from wcnn.training.trainer.hardware import get_training_device

log = logging.getLogger(__name__)

Source = str | Path | Config


def _train_distributed(fitter: Fitter, data: PlantDataModule, variables: dict[str, str]) -> TrainedNetworks:
    worker_function = partial(train_networks, replace(fitter, logger=None), data)
    with open_process_group(worker_function, data.config, variables):
        return train_networks(fitter, data)


def _update_summary(model: Model, entries: Summary) -> Model:
    return replace(model, summary=model.summary | entries)


def _add_false_alarm_diagnostic(model: Model) -> Model:
    """Return the model with a message that compares its false alarm rate with the budget.

    The rate comes from rows that calibrated no threshold: the test split, or `summary["trial"]`.
    """
    settings = model.config.monitor
    if model.classifier is not None and not settings.evidence:
        return model
    metrics: FalseAlarmMetrics | None = model.summary.get("test")
    source = "normal test data"
    if model.classifier is None and not (metrics and metrics["normal_hours"]):
        metrics = model.summary.get("trial")
        source = "the newest history, scored by a detector that was fitted on the rest"
    if not model.period:
        source += " (assuming one sample a minute)"
    message = describe_false_alarm_budget(settings.false_alarms_per_week, metrics, source)
    return _update_summary(model, {"findings": [*model.summary["findings"], message]})


def _describe_shared_noise(dataset: Corpus, has_test: bool) -> list[str]:
    """Return a message for each held-out split that shares noise with training."""
    training, validation, test = (dataset.recordings[split] for split in ("train", "validation", "test"))
    pairs_by_split = {
        "test": [(training + validation, test)] if has_test else [],
        "out-of-fold": [(fold.recordings["train"], fold.recordings["validation"]) for fold in dataset.folds],
        "validation": [(training, validation)],
    }
    results = {name: find_shared_noise(pairs) for name, pairs in pairs_by_split.items()}
    return [shared.format_message(name) for name, shared in results.items() if shared]


def _load_data(config: Config, data: Data | Corpus | None) -> PlantDataModule:
    """Check the device and the networks, which is fast, and then load the dataset."""
    if config.model.cnn:
        get_training_device(config.trainer)
        check_networks(config)
    if isinstance(data, Corpus):
        dataset = rebuild_dataset_for_config(data, config, folds=True)
    else:
        dataset = load_corpus(config, data, folds=True)
    if dataset.folds:
        config = apply_cross_validation_defaults(config, dataset)
    rows = ", ".join(f"{sum(map(len, parts)):,} {name}" for name, parts in dataset.segments.items() if parts)
    log.info("Tags: %d. Classes: %d. Rows: %s.", len(dataset.tags), len(dataset.classes), rows)
    return PlantDataModule(config, dataset)


def _fit_components(data: PlantDataModule) -> list[ClassComponents]:
    folds = data.corpus.folds
    views = [data, *(PlantDataModule(data.config, fold) for fold in folds)]
    return [fit_class_components(view, has_few_episodes=bool(folds)) for view in views]


@contextmanager
def _start_model_fit(
    data: PlantDataModule, has_networks: bool, callback: ComparatorCallback
) -> Iterator[Callable[[TrainedNetworks], Model]]:
    """Fit what needs no network beside the block. Yield a function that completes the model."""
    dataset = data.corpus
    uses_comparator = data.config.monitor.detector == "comparator"
    if dataset.folds or uses_comparator:
        callback.fit(dataset.folds[0] if dataset.folds else dataset, data.config)
    if has_networks and not dataset.folds:
        data.windows("train")  # built once, before the jobs fork
    comparator = callback.comparator if uses_comparator else None
    with (
        start_job(partial(fit_detector_model, data, has_networks, comparator)) as get_detector_model,
        start_job(lambda: _fit_components(data) if has_networks else []) as get_components,
    ):
        yield lambda networks: build_model(data, networks, get_detector_model(), get_components())


def _add_test_metrics(model: Model, cascade: Cascade | None, dataset: Corpus) -> Model:
    recordings = dataset.recordings["test"]
    log.info("Testing on the %d recordings of the test split", len(recordings))
    device = get_training_device(model.config.trainer) if cascade else CPU
    report = evaluate_recordings(move_to_device(model, cascade, device), recordings)
    return _update_summary(model, {"test": report.measures})


def _log_results(
    logger: StagesLogger,
    model: Model,
    data: PlantDataModule,
    networks: TrainedNetworks,
    callback: ComparatorCallback,
) -> None:
    settings = data.config.trainer
    # Under cross-validation, the first fold provides the validation split.
    cascade, validation_data = networks.folds[0] if networks.folds else (networks.cascade, data)
    for split in ("out_of_fold", "test"):
        if split in model.summary:
            figures.log_split_metrics(logger, model, split, model.summary[split])
    if callback.comparator is not None:
        scored = (data.corpus, "test") if "test" in model.summary else (validation_data.corpus, "validation")
        callback.score(*scored, logger, settings.figures)
    if cascade and settings.figures:
        figures.log_figures(logger, cascade, validation_data)


def _get_hparam_metrics(model: Model) -> dict[str, float | None]:
    test = model.summary.get("test")
    return {
        "validation_fdr": model.summary["validation_fdr"],
        "weights": model.weights,
        "test_fdr": test["mean_window_fdr"] if test else None,
        "test_macro_f1": test.get("macro_f1") if test else None,
        "test_macro_auroc": test.get("macro_auroc") if test else None,
        "false_alarms_per_week": test["false_alarms_per_week"] if test else None,
    }


@contextmanager
def open_training_run(
    config: Source,
    data: Data | Corpus | None = None,
    settings: Mapping[str, Any] | None = None,
    test: bool = True,
) -> Iterator[Model]:
    """Yield the model of `train`, and keep the checkpoints until the block, which may save it, succeeds."""
    config = apply_source_settings(load_config(config, settings))
    launch_variables = get_launch_variables(config.trainer)
    datamodule = _load_data(config, data)
    dataset = datamodule.corpus
    has_networks = config.model.cnn and len(dataset.classes) > 1
    if config.model.cnn and not has_networks:
        log.warning("The training data has no fault, so the model is the detector alone.")
    effective_config = datamodule.get_effective_config() if has_networks else datamodule.config
    data_digest = dataset.digest()
    callback = ComparatorCallback()
    fitter = Fitter(
        checkpoints=get_checkpoint_directory(effective_config, data_digest),
        callbacks=[callback, ReserveCore()],
    )
    if not is_global_zero(launch_variables):
        if has_networks:
            _train_distributed(fitter, datamodule, launch_variables)
        raise SystemExit(0)  # The rest of the caller's script needs a model, and an exception fails the job.

    check_export(datamodule)
    has_test = test and bool(dataset.segments["test"])
    test_digest = dataset.digest(["test"]) if has_test else None
    with open_run(effective_config, data_digest, test_digest) as logger:
        fitter.logger = logger
        with (
            torch.random.fork_rng(devices=[]),
            _start_model_fit(datamodule, has_networks, callback) as complete_model,
            start_job(partial(_describe_shared_noise, dataset, has_test)) as get_noise_messages,
        ):
            networks = TrainedNetworks(cascade=None, hard=[], folds=[])
            if has_networks:
                networks = _train_distributed(fitter, datamodule, launch_variables)
            log.info("Fitting the detector and calibrating the thresholds")
            model = complete_model(networks)
            log_directory = Path(config.name, str(logger.version))
            model = _update_summary(model, {"logs": str(log_directory), "costs": fitter.costs})
            if has_test:
                model = _add_test_metrics(model, networks.cascade, dataset)
            model = _add_false_alarm_diagnostic(model)
            model = _update_summary(model, {"findings": [*get_noise_messages(), *model.summary["findings"]]})
            _log_results(logger, model, datamodule, networks, callback)
            log_hyperparameters(logger, effective_config, _get_hparam_metrics(model))
        yield model


def train(
    config: str | Path | Config = "plant",
    data: Data | Corpus | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    test: bool = True,
) -> Model:
    """Train a model. After an interruption the same call resumes.

    It starts and stops the worker processes of this host's other devices. Under srun or torchrun, or on
    several nodes, only global rank 0 returns: the other processes exit after the last stage.

    Args:
        config: A preset name, a YAML file or a `Config`.
        data: A file, a directory, a DataFrame, a list of those or a `Corpus`. By default, the config's data.
        settings: Overrides for the config, under dotted keys. A `Corpus` is split and cleaned again if a
            `data` or `split` setting that you set, here or in `config`, differs from its `config`.
        test: Whether to evaluate the model on the test split.

    Returns:
        The model. Its `summary` has the diagnostic messages, the log directory and the test metrics.

    Raises:
        SystemExit: With 128 + the signal number at SIGTERM, and with 0 in the processes that do not return.

    Example:
        >>> model = wcnn.train("plant", data="history/")
        >>> model.save("reactor")
    """
    with open_training_run(config, data, settings, test) as model:
        return model
