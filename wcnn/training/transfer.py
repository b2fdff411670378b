"""Transfer learning: initializing a stage's network from a source model, and freezing its parameters."""

import logging
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import nn

from wcnn.config import STAGES
from wcnn.data.recording import format_names, normalize_name
from wcnn.errors import WcnnError
from wcnn.networks import build_network
from wcnn.networks.cascade import get_stage_targets
from wcnn.networks.dynamic_import import find_network
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.stage_outputs import get_output_names

log = logging.getLogger(__name__)


def _build_probe_network(data: PlantDataModule, stage: str, output_count: int) -> nn.Module:
    """Return a network of `stage` whose names and shapes are of interest, without using random numbers."""
    settings = getattr(data.config.model, stage)
    if settings.network:
        find_network(settings.network, data.config.may_import(f"model.{stage}.network"))
    with torch.random.fork_rng(devices=[]):
        return build_network(data.shape, output_count, settings)


def _find_class_axes(network: nn.Module, data: PlantDataModule) -> dict[str, int]:
    """Return the axis of each tensor that has an entry per output: the axis that grows with their count."""
    output_count = len(data.output_names)
    larger = _build_probe_network(data, data.stage, output_count + 1).state_dict()
    return {
        name: axis
        for name, tensor in network.state_dict().items()
        for axis, sizes in enumerate(zip(tensor.shape, larger.get(name, tensor).shape))
        if sizes == (output_count, output_count + 1)
    }


def _load_source_weights(network: nn.Module, data: PlantDataModule) -> list[str] | None:
    """Copy the source's weights into `network`, and return the names of the tensors that keep random rows.

    It returns None if there is no source, or the source has no such stage.
    """
    if data.source is None:
        return None
    spec, prefix = data.source.spec, f"{data.stage}."
    source_targets = get_stage_targets(len(spec.classes), spec.hard, spec.config.model)[
        STAGES.index(data.stage)
    ]
    source_keys = [normalize_name(name) for name in get_output_names(spec.classes, source_targets)]
    if not source_keys:
        log.info("The source model has no %s stage, so that stage starts from random weights.", data.stage)
        return None
    keys = [normalize_name(name) for name in data.output_names]
    rows = torch.tensor([row for row, key in enumerate(keys) if key in source_keys], dtype=torch.long)
    source_rows = torch.tensor(
        [source_keys.index(key) for key in keys if key in source_keys], dtype=torch.long
    )
    tensors = data.source.tensors
    state = {
        name.removeprefix(prefix): torch.tensor(tensors[name]) for name in tensors if name.startswith(prefix)
    }
    class_axes, initial_state = _find_class_axes(network, data), network.state_dict()
    try:
        for name, axis in class_axes.items():
            state[name] = initial_state[name].index_copy(
                axis, rows, state[name].index_select(axis, source_rows)
            )
        network.load_state_dict(state)
    except (KeyError, IndexError, RuntimeError) as error:
        raise WcnnError(
            f"The source model's weights do not fit the {data.stage} network. With model.init_from, leave "
            "the window, the whitening and the stage's `layers`, `wavelet` and `arguments` unset."
        ) from error
    return list(class_axes) if len(rows) < len(keys) else []


def _matches_pattern(stage: str, name: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern matches `name` or a layer that contains it, with or without `stage`."""
    patterns = [variant for pattern in patterns for variant in (pattern, f"{pattern}.*")]
    return any(
        fnmatchcase(candidate, pattern) for pattern in patterns for candidate in (name, f"{stage}.{name}")
    )


def _check_patterns(data: PlantDataModule) -> None:
    """Raise `WcnnError` if a pattern of `model.freeze` matches no parameter or buffer of either stage."""
    names = {stage: list(_build_probe_network(data, stage, 2).state_dict()) for stage in STAGES}
    for pattern in data.config.model.freeze:
        if not any(_matches_pattern(stage, name, [pattern]) for stage in STAGES for name in names[stage]):
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names["preliminary"])
            raise WcnnError(
                f"model.freeze has the pattern {pattern!r}, which matches no parameter. The preliminary "
                f"network has {format_names(list(layers), 25)}."
            )


def initialize_network(network: nn.Module, data: PlantDataModule) -> list[str]:
    """Apply `model.init_from` and `model.freeze` to the untrained network of the view `data`.

    Returns:
        The names of the frozen layers with running statistics, which must stay in evaluation mode.
    """
    settings = data.config.model
    incomplete_names = _load_source_weights(network, data)
    if not settings.freeze:
        return []
    if data.source is None and not (settings.preliminary.network or settings.secondary.network):
        raise WcnnError(
            "model.freeze would keep random weights. Set model.init_from, or set model.freeze=[]."
        )
    _check_patterns(data)
    if incomplete_names is None and (data.source or not data.settings.network):
        return []  # This stage has no trained weights to keep.
    frozen_names = {
        name for name in network.state_dict() if _matches_pattern(data.stage, name, settings.freeze)
    }
    if conflicts := sorted(frozen_names.intersection(incomplete_names or [])):
        raise WcnnError(
            f"model.freeze matches {data.stage}.{conflicts[0]}, which must learn the classes that the source "
            "model's stage lacks. Narrow the patterns."
        )
    for name, parameter in network.named_parameters():
        if name in frozen_names:
            parameter.requires_grad_(False)
    return [name.removesuffix(".running_mean") for name in frozen_names if name.endswith(".running_mean")]
