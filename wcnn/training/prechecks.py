"""Checks that run before training, so that an invalid custom class fails fast."""

import logging
from typing import Any

import lightning
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from wcnn.config import Config
from wcnn.config.import_paths import BUILTIN_NETWORKS
from wcnn.errors import WcnnError
from wcnn.networks import Cascade
from wcnn.networks.dynamic_import import format_error
from wcnn.networks.onnx.conversion import to_classifier
from wcnn.training.custom_classes import check_loggers, find_custom_classes, instantiate_classes
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.model_builder import sample_windows
from wcnn.training.trainer.factory import silence_lightning

log = logging.getLogger(__name__)


def _check_trainer_arguments(config: Config) -> None:
    arguments: dict[str, Any] = {"accelerator": "cpu", "logger": False, **config.trainer.arguments}
    try:
        with silence_lightning():
            lightning.Trainer(**arguments, enable_checkpointing=False)
    except (TypeError, ValueError, KeyError, MisconfigurationException) as error:
        raise WcnnError(f"lightning.Trainer rejects trainer.arguments ({format_error(error)}).") from error


def check_trainer(config: Config) -> None:
    """Raise `WcnnError` if `trainer.logger`, `trainer.callbacks` or `trainer.arguments` is invalid."""
    check_loggers(config)
    instantiate_classes(config, "callbacks")
    if config.trainer.arguments:
        _check_trainer_arguments(config)


def check_networks(config: Config) -> None:
    """Check the custom classes and the Trainer's settings, and warn of settings that no network reads."""
    find_custom_classes(config)
    check_trainer(config)
    for key in config.without_effect():
        log.warning("Warning: %s has no effect, since the stage's network does not read it.", key)


def check_export(data: PlantDataModule) -> None:
    """Export the untrained custom networks to ONNX, as a model stores them. Raise `WcnnError` on failure."""
    settings = data.config.model
    class_count = len(data.corpus.classes)
    paths = {settings.preliminary.network, settings.secondary.network}
    if paths <= {None, *BUILTIN_NETWORKS} or not settings.cnn or class_count < 2:
        return
    # If the hard faults have yet to be selected, any fault may be one.
    hard = list(range(1, class_count)) if isinstance(settings.hard, str) else data.hard
    with torch.random.fork_rng(devices=[]):
        cascade = Cascade(data.front, settings, class_count, hard)
        to_classifier(cascade, sample_windows(data.corpus, settings.window))
