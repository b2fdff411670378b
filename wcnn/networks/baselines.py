"""The WCNN paper's baselines: a deep belief network and a support vector machine (SVM), on flat windows."""

from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from wcnn.config import StageConfig
from wcnn.networks.base import Network


def _flatten_windows(windows: Tensor) -> Tensor:
    """Flatten and apply asinh, without which large faults would saturate every unit and kernel."""
    return windows.flatten(1).asinh()


class DeepBeliefNetwork(Network):
    """Stacked restricted Boltzmann machines (RBMs) and a softmax layer. The first has Gaussian inputs."""

    def __init__(self, rows: int, columns: int, classes: int, settings: StageConfig) -> None:
        super().__init__()
        sizes = [rows * columns, *(width for _, width in settings.parsed())]
        self.machines = nn.ModuleList(nn.Linear(visible, hidden) for visible, hidden in zip(sizes, sizes[1:]))
        self.head = nn.Linear(sizes[-1], classes)

    def features(self, windows: Tensor, depth: int | None = None) -> Tensor:
        """Return the hidden activations of the first `depth` RBMs, by default of all."""
        x = _flatten_windows(windows)
        for machine in self.machines[:depth]:
            x = machine(x).sigmoid()
        return x


class KernelSVM(Network):
    """A fitted one-vs-one SVM with a Gaussian kernel. Its logits are the votes."""

    vectors: Tensor
    weights: Tensor  # support vectors x class pairs: the dual coefficients
    intercepts: Tensor
    gamma: Tensor
    signs: Tensor  # class pairs x classes: +1 for a pair's first class, -1 for its second

    def __init__(self, rows: int, columns: int, classes: int, settings: StageConfig) -> None:
        super().__init__()
        first, second = torch.tensor(list(combinations(range(classes), 2))).T
        one_hot = torch.eye(classes)
        self.register_buffer("signs", one_hot[first] - one_hot[second], persistent=False)
        self.register_buffer("vectors", torch.zeros(0, rows * columns))
        self.register_buffer("weights", torch.zeros(0, len(first)))
        self.register_buffer("intercepts", torch.zeros(len(first)))
        self.register_buffer("gamma", torch.zeros(()))
        self.head = nn.Identity()
        self.register_load_state_dict_pre_hook(KernelSVM._resize_buffers)

    def _resize_buffers(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Resize the buffers to the number of support vectors in `state_dict`."""
        for name in ("vectors", "weights"):
            setattr(self, name, torch.empty_like(state_dict[prefix + name]))

    @staticmethod
    def compute_squared_distances(windows: Tensor, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the flattened windows, and their squared distances to `vectors` or to each other."""
        x = _flatten_windows(windows)
        vectors = x if vectors is None else vectors
        x = x.to(vectors.dtype)
        return x, x.square().sum(1, keepdim=True) - 2 * x @ vectors.T + vectors.square().sum(1)

    def features(self, windows: Tensor) -> Tensor:
        # The weights are large and nearly cancel, so float32 would leave only two or three digits.
        _, distances = self.compute_squared_distances(windows, self.vectors.double())
        kernel = (-self.gamma.double() * distances).exp()
        decisions = (kernel @ self.weights.double()).float() + self.intercepts
        margins = decisions @ self.signs
        # As in scikit-learn, the margins are mapped into (-1/3, 1/3), so they only break ties between votes.
        return decisions.sign() @ self.signs / 2 + margins / (3 * (margins.abs() + 1))
