"""A run's row in TensorBoard's HParams tab, and its `hparams.yaml`."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import nn

from wcnn.config import STAGES, Config
from wcnn.config.dotted_keys import flatten_settings, is_in_section
from wcnn.config.model import LAYER_SETTINGS
from wcnn.errors import WcnnError
from wcnn.networks.dynamic_import import find_class
from wcnn.training.tensorboard.logger import StagesLogger

# The tab opens on the first five scalar tags in alphabetical order, so these are repeated under `hp/`.
LEADING_METRICS = ("validation_fdr", "test_fdr", "test_macro_f1", "false_alarms_per_week", "weights")
POSITIONAL_ARGUMENT_COUNT = 3  # that wcnn passes to a network or a module


def _get_default_arguments(path: str | None) -> dict[str, Any]:
    """Return the defaults of a network's or module's class that are plain values, if `path` is imported."""
    try:
        found_class = find_class(path or "", nn.Module, "", may_import=False)
    except WcnnError:
        return {}
    parameters = list(inspect.signature(found_class).parameters.values())[POSITIONAL_ARGUMENT_COUNT:]
    return {
        parameter.name: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for parameter in parameters
        if isinstance(parameter.default, int | float | str | list | tuple)
    }


def get_hyperparameters(config: Config) -> dict[str, float | str]:
    """Return the seed, and the model and monitor settings that are in use and not None."""
    settings = config.flat()
    for name in STAGES:
        stage = getattr(config.model, name)
        if stage.network:
            unused = [f"model.{name}.{key}" for key in LAYER_SETTINGS]
            settings = {key: value for key, value in settings.items() if not is_in_section(key, *unused)}
        for key, path in {"arguments": stage.network, "module_arguments": stage.module}.items():
            arguments = _get_default_arguments(path) | getattr(stage, key)
            settings.update(flatten_settings(arguments, f"model.{name}.{key}."))
    return {
        key.removeprefix("model."): float(value) if type(value) in (int, float) else str(value)
        for key, value in sorted(settings.items())
        if is_in_section(key, "seed", "model", "monitor") and value is not None
    }


def log_hyperparameters(logger: StagesLogger, config: Config, metrics: Mapping[str, float | None]) -> None:
    """Add the run to the HParams tab, log `metrics` under `summary/`, and write `hparams.yaml`.

    `log_hyperparams` would also declare the tab's columns, and TensorBoard applies one run's declaration to
    all. Without any, it takes the union of the runs' keys, and lists first those whose values differ.
    """
    logger.log_metrics({f"summary/{name}": value for name, value in metrics.items()}, step=0)
    for name in LEADING_METRICS:
        if metrics.get(name) is not None:
            logger.experiment.add_scalar(f"hp/{name}", metrics[name], 0)
    logger.hparams = get_hyperparameters(config)
    # Without a `trial_id`, the tab would average the runs that have equal settings, such as on other data.
    run_name = Path(*Path(logger.log_dir).parts[-2:]).as_posix()
    # `file_writer` is None after an interrupted fit, as of a pruned trial. This method reopens it.
    logger.experiment._get_file_writer().add_summary(hparams_pb(logger.hparams, trial_id=run_name))
    # The Trainer has written the file before there were hyperparameters, and `save` does not replace it.
    Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
    logger.save()
