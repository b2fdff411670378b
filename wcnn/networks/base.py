"""The base class of the classifier networks, and their common helpers."""

from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

ALL_ROWS = slice(None)


class ToWindows(Protocol):
    """Gathers windows, from rows x columns to batch x rows x columns. `offsets` selects rows of a window."""

    def __call__(self, rows: Tensor, offsets: slice = ALL_ROWS, /) -> Tensor: ...


def keep_windows(windows: Tensor, offsets: slice = ALL_ROWS) -> Tensor:
    """The `ToWindows` for inputs that are already windows."""
    return windows if offsets == ALL_ROWS else windows[:, offsets]


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context with autocast off. Some devices, such as `meta`, have no autocast to turn off."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


class Dropout(nn.Dropout):
    """`nn.Dropout` with a mask from `torch.rand_like`, which a CPU draws faster than Bernoulli variates."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)
        return input * torch.rand_like(input, dtype=torch.float32).ge_(self.p).div_(1 - self.p).to(
            input.dtype
        )


class Network(nn.Module):
    """A feature extractor, followed by a `head` that outputs one logit per class."""

    head: nn.Module

    def features(self, windows: Tensor) -> Tensor:
        """Return the input of `head`, batch x features."""
        raise NotImplementedError

    def forward(self, windows: Tensor) -> Tensor:
        """Return the logits, batch x classes, of windows of batch x rows x columns."""
        return self.head(self.features(windows))

    def forward_with_features(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the `features` of `windows`, from one forward pass."""
        features = self.features(windows)
        return self.head(features), features

    def forward_rows(self, rows: Tensor, to_windows: ToWindows) -> Tensor:
        """Return the logits of `to_windows(rows)`. Windows overlap, so a subclass may process rows first."""
        return self(to_windows(rows))


class _NetworkAdapter(Network):
    """Adapts any module to `Network`. Its features are its last linear layer's input, or else its logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, windows: Tensor) -> Tensor:
        return self.module(windows)

    def features(self, windows: Tensor) -> Tensor:
        return self.forward_with_features(windows)[1]

    def forward_with_features(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        inputs: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.extend(args)))
            logits = self.module(windows)
        if inputs and inputs[-1].shape[0] == windows.shape[0]:  # `len` would fix an export's batch size.
            return logits, inputs[-1].flatten(1)
        return logits, logits


def as_network(module: nn.Module) -> Network:
    """Return `module` as a `Network`, which has `features`. The parameters are shared."""
    return module if isinstance(module, Network) else _NetworkAdapter(module)


def compute_window_logits(network: nn.Module, rows: Tensor, to_windows: ToWindows) -> Tensor:
    """Return any module's logits for `to_windows(rows)`, through `forward_rows` if it is a `Network`."""
    if isinstance(network, Network):
        return network.forward_rows(rows, to_windows)
    return network(to_windows(rows))


def compute_window_outputs(network: nn.Module, rows: Tensor, to_windows: ToWindows) -> tuple[Tensor, Tensor]:
    """Return `compute_window_logits` and the `features` of the same windows, from one forward pass."""
    if not (isinstance(network, Network) and hasattr(network, "head")):
        return _NetworkAdapter(network).forward_with_features(to_windows(rows))
    head_inputs: list[Tensor] = []
    with network.head.register_forward_pre_hook(lambda _, args: head_inputs.extend(args[:1])):
        logits = network.forward_rows(rows, to_windows)
    return logits, (head_inputs[-1] if head_inputs else network.features(to_windows(rows))).flatten(1)


def build_dense_layers(
    feature_count: int, widths: list[int], activation: type[nn.Module], dropout: float
) -> tuple[nn.Sequential, int]:
    """Return fully connected layers with dropout after each, and their output feature count."""
    layers = nn.Sequential()
    for width in widths:
        layers.extend([nn.Linear(feature_count, width), activation(), Dropout(dropout)])
        feature_count = width
    return layers, feature_count
