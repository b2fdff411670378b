"""Trained networks on another device. `cpu:0` runs the same code path as a GPU."""

from functools import partial

import torch
from torch import nn

from wcnn.networks.devices import wrap_network_for_device

BACKENDS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)


def get_precisions():
    return [backend.fp32_precision for backend in BACKENDS]


def test_inference_disables_tf32_and_restores_user_settings(request):
    expected = ["tf32", "ieee", "tf32"]  # With these, reading `cudnn.allow_tf32` raises.
    for backend, precision in zip(BACKENDS, expected):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = precision
    actual = []
    network = nn.Flatten()
    network.register_forward_hook(lambda *_: actual.extend(get_precisions()))
    wrap_network_for_device(network, torch.device("cpu", 0))(torch.ones(2, 3, 4))
    assert actual == ["ieee"] * 3
    assert get_precisions() == expected
