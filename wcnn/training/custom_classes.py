"""The classes that a config names by import path: networks, LightningModules, loggers and callbacks."""

import inspect
from copy import deepcopy
from typing import Any, Literal

import lightning
from lightning.pytorch.loggers import Logger

from wcnn.config import STAGES, Config
from wcnn.errors import WcnnError
from wcnn.networks.dynamic_import import find_class, find_network, format_error
from wcnn.training.modules import PreliminaryModule, SecondaryModule, StageModule

TrainerList = Literal["logger", "callbacks"]


def find_module_class(config: Config, stage: str) -> type[StageModule]:
    """Return the class that the `module` setting of `stage` names, or else the stage's default."""
    path = getattr(config.model, stage).module
    if path is None:
        return SecondaryModule if stage == "secondary" else PreliminaryModule
    key = f"model.{stage}.module"
    module_class = find_class(path, StageModule, key, config.may_import(key))
    if module_class.stage not in (stage, StageModule.stage):
        raise WcnnError(f"{key} is {path}, a {module_class.stage} module. Derive it from StageModule.")
    return module_class


def _find_trainer_classes(config: Config, name: TrainerList) -> list[type]:
    key = f"trainer.{name}"
    base: type = Logger if name == "logger" else lightning.Callback
    specs = getattr(config.trainer, name)
    return [find_class(spec.class_path, base, key, config.may_import(key)) for spec in specs]


def find_custom_classes(config: Config) -> list[type]:
    """Return the networks, modules and callbacks that `config` names: the code that affects the weights."""
    classes = _find_trainer_classes(config, "callbacks")
    for stage in STAGES:
        settings = getattr(config.model, stage)
        if settings.network:
            classes.append(find_network(settings.network, config.may_import(f"model.{stage}.network")))
        if settings.module:
            classes.append(find_module_class(config, stage))
    return classes


def check_loggers(config: Config) -> None:
    """Check `trainer.logger` without creating the loggers, which may start a run on a server."""
    for logger_class, spec in zip(_find_trainer_classes(config, "logger"), config.trainer.logger):
        try:
            inspect.signature(logger_class).bind(**spec.init_args)
        except TypeError as error:
            raise WcnnError(f"Cannot create {spec.class_path} ({error}). Correct trainer.logger.") from error


def instantiate_classes(config: Config, name: TrainerList) -> list[Any]:
    """Return a new instance for each entry of `trainer.logger` or `trainer.callbacks`."""
    instances = []
    for found_class, spec in zip(_find_trainer_classes(config, name), getattr(config.trainer, name)):
        try:
            instances.append(found_class(**deepcopy(spec.init_args)))
        except Exception as error:  # The user's class can raise anything.
            raise WcnnError(
                f"Cannot create {spec.class_path} ({format_error(error)}). Correct trainer.{name}."
            ) from error
    return instances
