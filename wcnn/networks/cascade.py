"""The cascade: a two-stage classifier, from raw windows to class probabilities.

The preliminary stage classifies every window, and the secondary stage the hard (easily confused) faults.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wcnn.config import ModelConfig, StageConfig
from wcnn.networks.base import ToWindows, compute_window_logits, keep_windows
from wcnn.networks.baselines import DeepBeliefNetwork, KernelSVM
from wcnn.networks.dynamic_import import build_imported_network
from wcnn.networks.pooled_cnn import PooledCNN
from wcnn.networks.rectangular_cnn import RectangularCNN
from wcnn.networks.whitening_layer import Front

SECONDARY_WEIGHT = 0.8  # The secondary stage's fraction of the blended logits, under soft routing.
MIN_GROUP_PROBABILITY = 1e-4  # At or below it, soft routing ignores the secondary stage.
_NETWORK_CLASSES = {"Conv": RectangularCNN, "Mix": PooledCNN, "RBM": DeepBeliefNetwork, "SVM": KernelSVM}


def build_network(shape: tuple[int, int], classes: int, settings: StageConfig) -> nn.Module:
    """Build the network that `settings.network` names, or else the one that `settings.layers` describes.

    Args:
        shape: Rows and columns of a window.
        classes: The number of output classes.
        settings: The stage's settings.

    Returns:
        An untrained module from batch x rows x columns to logits.
    """
    if settings.network:
        return build_imported_network(settings.network, shape, classes, settings.arguments)
    first_layer, _ = settings.parsed()[0]
    return _NETWORK_CLASSES[first_layer](*shape, classes, settings)


def get_input_shape(front: Front, settings: ModelConfig) -> tuple[int, int]:
    """Return the (rows, columns) of a stage's input. Whitening consumes the oldest rows as lags."""
    if settings.whiten:
        return settings.window - front.lags, 2 * front.tags
    return settings.window, front.tags


def compute_stage_inputs(front: Front, settings: ModelConfig, rows: Tensor) -> Tensor:
    """Return raw `rows` standardized and, if `settings.whiten`, with their whitened residuals."""
    return front(rows) if settings.whiten else front.scaled(rows)


def get_stage_targets(
    classes: int, hard: Sequence[int], settings: ModelConfig
) -> tuple[list[int], list[int]]:
    """Return each class's output index in the preliminary and in the secondary stage, or -1 if it has none.

    Under the paper's routing, the hard faults share the last preliminary output. Under soft routing each has
    its own, and the secondary stage also has an output for the normal class, which has index 0.
    """
    is_paper_routing = settings.routing == "paper"
    secondary_classes = list(hard) if is_paper_routing else [0, *hard]
    secondary = [-1] * classes
    if len(secondary_classes) > 1:
        for output, class_index in enumerate(secondary_classes):
            secondary[class_index] = output
    if not is_paper_routing or settings.hard == "auto":
        return list(range(classes)), secondary
    easy = [index for index in range(classes) if index not in hard]
    return [easy.index(index) if index in easy else len(easy) for index in range(classes)], secondary


class Cascade(nn.Module):
    """Routes between a preliminary and a secondary network.

    Under the paper's routing, a window that the preliminary stage assigns to the hard group gets the
    secondary stage's prediction. Under soft routing the secondary stage redistributes the total preliminary
    probability of the normal class and the hard faults, so it can reclassify a window as normal.

    Args:
        front: The fitted whitening layer.
        settings: The `model` section of a config.
        classes: The number of classes, normal included.
        hard: The indices of the hard faults.
        networks: Any two modules from windows to logits; the second may be None. By default, new ones.
    """

    outputs: Tensor  # each class's output index in the preliminary stage
    members: Tensor  # the class index of each secondary output
    selector: Tensor  # classes x secondary outputs: `members`, one-hot
    easy: Tensor  # 1 for each class that has no secondary output

    def __init__(
        self,
        front: Front,
        settings: ModelConfig,
        classes: int,
        hard: Sequence[int],
        networks: tuple[nn.Module, nn.Module | None] | None = None,
    ) -> None:
        super().__init__()
        self.front = front
        self.settings = settings
        self.hard = list(hard)
        self.shape = get_input_shape(front, settings)
        preliminary_targets, secondary_targets = get_stage_targets(classes, hard, settings)
        indices = [secondary_targets.index(output) for output in range(max(secondary_targets) + 1)]
        if networks is None:
            preliminary = build_network(self.shape, max(preliminary_targets) + 1, settings.preliminary)
            secondary = build_network(self.shape, len(indices), settings.secondary) if indices else None
            networks = (preliminary, secondary)
        self.preliminary, self.secondary = networks
        self.register_buffer("outputs", torch.tensor(preliminary_targets), persistent=False)
        self.register_buffer("members", torch.tensor(indices, dtype=torch.long), persistent=False)
        self.register_buffer("selector", torch.eye(classes)[:, self.members], persistent=False)
        self.register_buffer("easy", 1 - self.selector.sum(1), persistent=False)

    def _apply_paper_routing(self, logits: Tensor, secondary_logits: Tensor) -> Tensor:
        max_group_logit = logits.index_select(1, self.members).amax(1, keepdim=True)
        is_routed = max_group_logit >= logits.amax(1, keepdim=True)
        group_logits = secondary_logits * is_routed
        # The group's best class takes `max_group_logit`, so the overall argmax is the paper's.
        group_logits = max_group_logit + group_logits - group_logits.amax(1, keepdim=True)
        return logits.index_copy(1, self.members, group_logits).softmax(1)

    def _apply_soft_routing(self, logits: Tensor, secondary_logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        group_probability = (probabilities @ self.selector).sum(1, keepdim=True)
        preliminary_logits = logits @ self.selector
        correction = SECONDARY_WEIGHT * (secondary_logits - preliminary_logits)
        correction = correction * (group_probability > MIN_GROUP_PROBABILITY)
        conditional = (preliminary_logits + correction).softmax(1)
        return probabilities * self.easy + (conditional * group_probability) @ self.selector.T

    def classify(self, inputs: Tensor, to_windows: ToWindows = keep_windows) -> Tensor:
        """Return class probabilities for `to_windows(inputs)`. `inputs` are from `compute_stage_inputs`."""
        return self.route_logits(
            compute_window_logits(self.preliminary, inputs, to_windows), inputs, to_windows
        )

    def route_logits(self, logits: Tensor, inputs: Tensor, to_windows: ToWindows) -> Tensor:
        """Return the result of `classify`, given the preliminary stage's `logits` for the same windows."""
        is_paper_routing = self.settings.routing == "paper"
        if is_paper_routing:
            logits = logits.index_select(1, self.outputs)
        if self.secondary is None:
            return logits.softmax(1)
        route = self._apply_paper_routing if is_paper_routing else self._apply_soft_routing
        return route(logits, compute_window_logits(self.secondary, inputs, to_windows))

    def forward(self, windows: Tensor) -> Tensor:
        """Return class probabilities for raw windows, batch x rows x tags in plant units."""
        return self.classify(compute_stage_inputs(self.front, self.settings, windows))
