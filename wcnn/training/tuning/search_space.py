"""Validation of a search space, before any data is read."""

import logging
import math

from wcnn.config import STAGES, Config, Range
from wcnn.config.dotted_keys import is_in_section
from wcnn.config.model import LAYER_SETTINGS
from wcnn.errors import WcnnError
from wcnn.networks.dynamic_import import find_network
from wcnn.training.custom_classes import find_module_class
from wcnn.training.prechecks import check_trainer
from wcnn.training.source_model import list_fixed_keys

log = logging.getLogger(__name__)


def _build_boundary_configs(config: Config, key: str) -> list[Config]:
    """Return `config` with `key` set to each end of its range, or each choice. An invalid value raises."""
    options = config.search.space[key]
    if options == []:
        raise WcnnError(f"search.space has an empty list for {key}. List at least one value.")
    values = [options.low, options.high] if isinstance(options, Range) else options
    if isinstance(options, Range) and options.step:  # An integer setting rejects a fractional step.
        values.append(min(options.low + options.step, options.high))
    return [config.updated({key: value}) for value in values]


def list_boundary_configs(config: Config) -> list[Config]:
    """Return a config for each choice and each end of a range in the space, with one key changed."""
    return [boundary for key in config.search.space for boundary in _build_boundary_configs(config, key)]


def list_windows(config: Config) -> list[int]:
    """Return the `model.window` of the config, or else its choices or the ends of its range in the space."""
    is_searched = "model.window" in config.search.space
    configs = _build_boundary_configs(config, "model.window") if is_searched else [config]
    return [trial_config.model.window for trial_config in configs]


def _list_trial_networks(config: Config, stage: str) -> set[str | None]:
    """Return each `network` that a trial can have in `stage`. None stands for a network from `layers`."""
    keys = [key for key in (f"model.{stage}", f"model.{stage}.network") if key in config.search.space]
    configs = [trial_config for key in keys for trial_config in _build_boundary_configs(config, key)]
    return {getattr(trial_config.model, stage).network for trial_config in configs or [config]}


def _find_unused_keys(config: Config) -> list[str]:
    """Return the keys of the search space that affect none of the networks that the trials will build."""
    unused_keys = []
    for stage in STAGES:
        networks = _list_trial_networks(config, stage)
        names: tuple[str, ...] = ()
        if None not in networks:
            names = LAYER_SETTINGS
        elif networks == {None}:
            names = ("arguments",)
        sections = [f"model.{stage}.{name}" for name in names]
        unused_keys += [key for key in config.search.space if is_in_section(key, *sections)]
    return unused_keys


def remove_unused_preset_keys(config: Config) -> Config:
    """Return `config` without the keys of a preset's space that no trial reads. A user's space is kept."""
    unused_keys = _find_unused_keys(config) + list_fixed_keys(config)
    if not unused_keys or "search.space" in config.chosen():
        return config
    log.info("Not varying %s, which a custom network or model.init_from determines", ", ".join(unused_keys))
    space = config.search.model_dump(exclude={"space": set(unused_keys)})["space"]
    return config.with_defaults({"search.space": space})


def _check_options(config: Config, key: str) -> None:
    if not key.startswith("model.") or key == "model.cnn":
        raise WcnnError(f"search.space cannot vary {key}. Vary the networks, model.window or model.lags.")
    if key in list_fixed_keys(config):
        raise WcnnError(f"search.space cannot vary {key}: all trials start from one model.init_from.")
    options = config.search.space[key]
    if isinstance(options, Range):
        if config.search.sampler == "grid":
            raise WcnnError(f"search.space has a range for {key}, but search.sampler=grid needs a list.")
        if options.low > options.high:
            raise WcnnError(f"search.space has low={options.low} > high={options.high} for {key}. Swap them.")
        if options.log and options.low <= 0:
            raise WcnnError(f"search.space has low={options.low} for {key}, but log=true needs low > 0.")
        if options.step and options.log:
            raise WcnnError(f"search.space has both step and log=true for {key}. Remove one.")
        step_count = (options.high - options.low) / options.step if options.step else 0
        if not math.isclose(step_count, round(step_count)):
            raise WcnnError(f"search.space has step={options.step} for {key}, which must divide high - low.")
    _build_boundary_configs(config, key)  # It raises WcnnError for a value that the setting rejects.


def _check_imports(config: Config) -> None:
    """Check that each network can be found. Its failed trials would count toward `search.trials`."""
    is_user_space = "search.space" in config.chosen()
    for stage in STAGES:
        configured_path = getattr(config.model, stage).network
        is_user_path = config.may_import(f"model.{stage}.network")
        for path in _list_trial_networks(config, stage):
            if path:
                find_network(path, is_user_path if path == configured_path else is_user_space)
        find_module_class(config, stage)
        for key in {f"model.{stage}", f"model.{stage}.module"} & config.search.space.keys():
            for trial_config in _build_boundary_configs(config, key):
                find_module_class(trial_config if is_user_space else trial_config.as_stored(), stage)
    check_trainer(config)


def check_space(config: Config) -> None:
    """Import the networks of `search.space`, and raise `WcnnError` if a key is invalid or unused."""
    if not config.search.space:
        raise WcnnError("The config has no search.space. Add one, or start the config with `base: plant`.")
    if len(set(config.search.objectives)) < len(config.search.objectives):
        raise WcnnError(f"search.objectives has a duplicate: {config.search.objectives}. Remove it.")
    if config.trainer.processes > 1:
        raise WcnnError("A trial runs on one device. Start one worker per device, with the same --storage.")
    for key in config.search.space:
        _check_options(config, key)
    if unused_keys := _find_unused_keys(config):
        raise WcnnError(
            f"search.space varies {unused_keys[0]}, which no trial would read. A stage with a `network` "
            f"reads only `arguments`, and one without reads {', '.join(LAYER_SETTINGS)}."
        )
    _check_imports(config)
