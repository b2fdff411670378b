import numpy as np
import pytest
import pywt
import torch
from scipy.signal import lfilter
from torch import nn

from wcnn import WcnnError, load_config
from wcnn.config import ModelConfig, StageConfig, WaveletConfig
from wcnn.networks import Cascade, Front, WaveletLayer, build_network
from wcnn.networks.base import Network

WINDOWS = torch.randn(4, 50, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["haar", "db3", "db5", "sym4", "bior2.2"])
@pytest.mark.parametrize("level", [1, 2])
def test_wavelet_layer_matches_pywavelets(name, level):
    bands = pywt.wavedec(WINDOWS.numpy(), name, "symmetric", level, axis=1)
    layer = WaveletLayer(50, WaveletConfig(name=name, level=level))
    np.testing.assert_allclose(layer(WINDOWS), np.concatenate(bands, 1), atol=1e-5)
    reconstruction = WaveletLayer(
        50, WaveletConfig(name=name, level=level, bands="approximation", coefficients=False)
    )
    expected = pywt.waverec([bands[0], *map(np.zeros_like, bands[1:])], name, "symmetric", axis=1)[:, :50]
    np.testing.assert_allclose(reconstruction(WINDOWS), expected, atol=1e-5)


def test_wavelet_layer_passes_gradcheck_for_input_and_filters():
    layer = WaveletLayer(16, WaveletConfig(level=2, learnable=True, coefficients=False)).double()
    inputs = (WINDOWS[:1, :16].double().requires_grad_(), layer.filters.detach().requires_grad_())
    assert torch.autograd.gradcheck(
        lambda x, f: torch.func.functional_call(layer, {"filters": f}, (x,)), inputs
    )


def test_learned_filters_are_used_in_evaluation_and_under_autocast():
    layer = WaveletLayer(50, WaveletConfig(learnable=True))
    layer.filters.data *= 1.1
    training_output = layer(WINDOWS)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(WINDOWS).float(), training_output, atol=0.1, rtol=0.05)
    torch.testing.assert_close(layer.eval()(WINDOWS), training_output)


def test_paper_presets_match_published_shapes():
    with torch.device("meta"):
        r22 = build_network((50, 10), 4, load_config("r22-paper").model.preliminary)
        te = build_network((50, 51), 18, load_config("te-paper").model.preliminary)
        assert te(torch.zeros(2, 50, 51)).shape == (2, 18)
    assert (r22.map_shape, te.map_shape) == ((13, 10, 128), (13, 49, 128))
    assert round(sum(p.numel() for p in te.parameters()) / 1e6) == 84
    assert {m.kernel_size for m in te.modules() if isinstance(m, nn.Conv2d | nn.MaxPool2d)} == {
        (1, 2),
        (2, 1),
    }
    assert [m.p for m in te.modules() if isinstance(m, nn.Dropout)] == [0.5]


def test_default_te_model_has_under_one_million_parameters():
    cascade = Cascade(Front(51, 6), ModelConfig(), 21, [3, 9, 15, 16])
    assert sum(p.numel() for p in cascade.parameters()) < 10**6


def test_invalid_network_settings_raise_with_cause():
    with pytest.raises(WcnnError, match="shrinks the window"):
        build_network(
            (50, 1), 2, StageConfig(layers="Conv(4)", kernel=(1, 2), padding=["valid"], wavelet=None)
        )
    with pytest.raises(WcnnError, match="no discrete wavelet"):
        WaveletLayer(50, WaveletConfig(name="db99"))


def test_front_whitens_held_out_data_under_autocast():
    rng = np.random.default_rng(0)
    rows = lfilter([1], [1, -1.2, 0.3], rng.normal(size=(20_000, 4)), axis=0) @ (np.eye(4) + 0.5) + 2700
    front = Front.fit([rows[:10_000]], lags=3)
    with torch.autocast("cpu", torch.bfloat16):
        residuals = front(torch.from_numpy(rows[10_000:]))[:, 4:].numpy()
    np.testing.assert_allclose(np.cov(np.c_[residuals[1:], residuals[:-1]].T), np.eye(8), atol=0.06)


class LookupNetwork(Network):
    """Outputs the row of `logits` whose index is the window's first value."""

    def __init__(self, logits):
        super().__init__()
        self.logits = torch.tensor(logits)

    def forward(self, windows):
        return self.logits[windows[:, 0, 0].long()]


def predict_classes(settings, hard, preliminary, secondary=None):
    cascade = Cascade(
        Front(1, 0),
        ModelConfig(**settings),
        4,
        hard,
        (LookupNetwork(preliminary), secondary and LookupNetwork(secondary)),
    )
    probabilities = cascade(torch.arange(len(preliminary)).float().view(-1, 1, 1).expand(-1, 50, 1))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(preliminary)))
    return probabilities.argmax(1).tolist()


def test_paper_routing_never_reclassifies_hard_group_as_normal():
    paper = {"routing": "paper", "hard": []}
    preliminary = [[2.0, 0, 1.9], [0, 2, 1], [1.9, 0, 2], [0, 0, 2]]  # normal, class 2, the group of 1 and 3
    assert predict_classes(paper, [1, 3], preliminary, [[9.0, 0], [9, 0], [0.1, 0], [0, 0.1]]) == [0, 2, 1, 3]
    assert predict_classes(paper, [1], [[0.0, 0, 0, 1], [0, 1, 0, 0]]) == [1, 2]
    assert predict_classes(paper, [], [[0.0, 0, 0, 1]]) == [3]


def test_soft_routing_can_reclassify_as_normal_and_keeps_easy_faults():
    assert predict_classes({}, [1, 3], [[1.0, 2, 0, 0], [0, 0, 5, 0]], [[3.0, 0, 0], [0, 9, 0]]) == [0, 2]
