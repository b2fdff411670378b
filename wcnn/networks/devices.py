"""Inference on a GPU, for callers whose inputs and outputs are on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.networks.base import Network, as_network
from wcnn.networks.cascade import Cascade
from wcnn.networks.cascade_loading import load_cascade

CPU = torch.device("cpu")
_BATCH_SIZE = 256  # in windows. It bounds the memory of the feature maps.


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Compute CUDA's matrix products, convolutions and recurrent layers in IEEE float32 within the block."""
    cudnn: Any = torch.backends.cudnn
    backends = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


class _DeviceNetwork(Network):
    """A copy of a network on a device. It computes in full float32, as its ONNX export will."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.network = as_network(deepcopy(network)).to(device)
        self.device = device

    def forward(self, windows: Tensor) -> Tensor:
        with _disable_tf32():
            return self.network(windows.to(self.device)).cpu()

    def features(self, windows: Tensor) -> Tensor:
        with _disable_tf32():
            return self.network.features(windows.to(self.device)).cpu()


def wrap_network_for_device(network: nn.Module, device: torch.device) -> Network:
    """Return an evaluation-mode wrapper that computes on `device`. `network` and its I/O stay on the CPU."""
    return (as_network(network) if device == CPU else _DeviceNetwork(network, device)).eval()


def wrap_cascade_for_device(cascade: Cascade, device: torch.device) -> Cascade:
    """Return `cascade` with `wrap_network_for_device` applied to both stages."""
    secondary = None if cascade.secondary is None else wrap_network_for_device(cascade.secondary, device)
    networks = (wrap_network_for_device(cascade.preliminary, device), secondary)
    return Cascade(cascade.front, cascade.settings, len(cascade.outputs), cascade.hard, networks).eval()


@dataclass(frozen=True)
class _TorchClassifier(OnnxClassifier):
    """An `OnnxClassifier` that runs the torch cascade instead of its ONNX export."""

    cascade: Cascade = field(kw_only=True)

    def predict_probabilities(self, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        if not len(starts):
            return np.empty((0, len(self.cascade.outputs)), dtype=np.float32)
        return self._map_windows(self.cascade.classify, inputs, starts)

    def compute_embeddings(self, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return self._map_windows(as_network(self.cascade.preliminary).features, inputs, starts)

    @torch.inference_mode()
    def _map_windows(
        self, function: Callable[[Tensor], Tensor], inputs: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        rows = torch.tensor(inputs)
        indices = torch.tensor(starts)[:, None] + torch.arange(self.cascade.shape[0])
        return torch.cat([function(rows[batch]) for batch in indices.split(_BATCH_SIZE)]).numpy()


def _get_fields(classifier: OnnxClassifier) -> tuple[Any, ...]:
    return classifier.graph, classifier.tensors, classifier.external_names, classifier.parameter_count


def load_torch_classifier(model: ModelComponents) -> OnnxClassifier:
    """Return a copy of the model's classifier that runs its stored tensors in torch, on the CPU."""
    assert model.classifier is not None
    cascade = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard)
    return _TorchClassifier(*_get_fields(model.classifier), cascade=cascade)


def wrap_classifier_for_device(
    classifier: OnnxClassifier, cascade: Cascade, device: torch.device
) -> OnnxClassifier:
    """Return a copy of `classifier`, the export of `cascade`, that computes on `device`.

    It serves calibration and testing. On the CPU it runs the ONNX graph, which is faster than torch.
    """
    fields = _get_fields(classifier)
    if device == CPU:
        return OnnxClassifier(*fields)
    return _TorchClassifier(*fields, cascade=wrap_cascade_for_device(cascade, device))
