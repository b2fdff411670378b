import numpy as np
import pytest
import torch

from wcnn.config import ModelConfig
from wcnn.networks.cascade import Cascade
from wcnn.networks.onnx import conversion
from wcnn.networks.whitening_layer import Front


@pytest.mark.parametrize(
    ("layers", "stride", "window"),
    [
        ("Mix(5)-Conv(4)-Conv(3)-FC(6)", 3, 31),
        ("Mix(5)-Conv(4)", 1, 20),
        ("Mix(5)-Conv(4)", 4, 18),
        ("Mix(5)", 3, 20),
    ],
)
def test_traced_graph_matches_network_on_overlapping_windows(layers, stride, window, monkeypatch):
    monkeypatch.setattr(conversion, "to_onnx", lambda *_: pytest.fail("The tracer was not used."))
    stage = {"layers": layers, "kernel": (stride, 1)}
    settings = ModelConfig(window=window, whiten=False, preliminary=stage, secondary=stage)
    torch.manual_seed(0)
    cascade = Cascade(Front(3, 0), settings, 4, [1, 2])
    rng = np.random.default_rng(0)
    classifier = conversion.to_classifier(cascade, rng.normal(size=(4, window, 3)))
    rows = 3 * rng.normal(size=(300, 3)).astype(np.float32)
    starts = np.sort(rng.choice(300 - window + 1, 150, replace=False))  # They need three batches.
    windows = torch.tensor(rows[starts[:, None] + np.arange(window)])
    with torch.no_grad():
        probabilities, embeddings = cascade.classify(windows), cascade.preliminary.features(windows)
    np.testing.assert_allclose(classifier.predict_probabilities(rows, starts), probabilities, atol=1e-5)
    np.testing.assert_allclose(classifier.compute_embeddings(rows, starts), embeddings, atol=1e-4)
