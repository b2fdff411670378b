"""Rebuilds a model's cascade (its two-stage classifier) as a torch module, from its stored tensors."""

from collections.abc import Mapping, Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import nn

from wcnn.config import STAGES, ModelConfig, StageConfig
from wcnn.errors import WcnnError
from wcnn.networks.cascade import Cascade, build_network, get_input_shape, get_stage_targets
from wcnn.networks.dynamic_import import find_network
from wcnn.networks.whitening_layer import Front

NetworkOverride = nn.Module | type[nn.Module]
Networks = Mapping[str, NetworkOverride]


def _build_stage(
    override: NetworkOverride | None, shape: tuple[int, int], output_count: int, settings: StageConfig
) -> nn.Module:
    if isinstance(override, nn.Module):
        return deepcopy(override).cpu()
    if override is not None:
        return override(*shape, output_count, **deepcopy(settings.arguments))
    if settings.network:
        find_network(settings.network, may_import=False)  # Raises where `build_network` would import.
    return build_network(shape, output_count, settings)


def load_cascade(
    tensors: Mapping[str, np.ndarray],
    settings: ModelConfig,
    classes: Sequence[str],
    hard: Sequence[str],
    networks: Networks | None = None,
) -> Cascade:
    """Return a model's cascade in evaluation mode, without importing any module that `settings` names.

    `classes` and `hard` are class names. `networks` maps a stage to a class, or to an instance to copy, that
    overrides `settings`. Raise `WcnnError` if a stage's `network` is not imported, or `tensors` do not fit.
    """
    networks = networks or {}
    if not isinstance(networks, Mapping) or not set(networks) <= set(STAGES):
        raise WcnnError("`networks` must be keyed by stage: {'preliminary': Net}, or 'secondary'.")
    lagged_column_count, tag_count = tensors["front.kernel"].shape
    front = Front(tag_count, lagged_column_count // tag_count - 1)
    shape = get_input_shape(front, settings)
    hard_indices = [classes.index(name) for name in hard]
    with torch.random.fork_rng(devices=[]):  # Weight initialization must not advance the caller's generator.
        stages = {
            stage: _build_stage(networks.get(stage), shape, max(targets) + 1, getattr(settings, stage))
            for stage, targets in zip(STAGES, get_stage_targets(len(classes), hard_indices, settings))
            if max(targets) >= 0
        }
    stage_networks = (stages["preliminary"], stages.get("secondary"))
    cascade = Cascade(front, settings, len(classes), hard_indices, stage_networks)
    try:
        cascade.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
    except RuntimeError as error:
        raise WcnnError(
            "The model's weights do not fit the networks that were built for them. Restore its settings, or "
            "pass `explain` the networks that it was trained with, as networks={'preliminary': ...}."
        ) from error
    return cascade.eval()
