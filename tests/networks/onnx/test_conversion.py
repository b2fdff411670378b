"""The stored ONNX graph reproduces the torch network, for any architecture."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import wcnn
from wcnn.data.array_operations import make_sliding_windows
from wcnn.networks import Cascade
from wcnn.networks.onnx import conversion
from wcnn.training import ComparatorCallback, PlantDataModule, assemble


class Recurrent(nn.Module):
    def __init__(self, columns, classes):
        super().__init__()
        self.recurrent = nn.GRU(columns, 8, batch_first=True)
        self.head = nn.Linear(8, classes)

    def forward(self, windows):
        return self.head(self.recurrent(windows)[0][:, -1])


class BatchDependent(nn.Linear):
    def forward(self, windows):
        return super().forward(20 * (windows - windows.mean(0)).mean(1))


def assemble_model(data, cascade):
    return assemble(data, cascade, [], ComparatorCallback().fit(data.corpus, data.config))


@pytest.fixture
def data(plant):
    torch.manual_seed(0)
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | {"model.hard": []})


@pytest.mark.parametrize("kind", ["other activation", "custom module"])
def test_torch_predict_monitor_and_export_agree(data, plant, assert_readings_equal, monkeypatch, kind):
    monkeypatch.setattr(conversion, "MIN_SHARED_BYTES", 90)
    if kind == "custom module":
        cascade = Cascade(data.front, data.config.model, 3, [], (Recurrent(data.shape[1], 3), None))
    else:
        cascade = Cascade(data.front, data.config.model, 3, [])
        cascade.preliminary.activation = nn.Tanh()
    model = wcnn.load(assemble_model(data, cascade).save("m"))
    assert model.classifier.external_names
    frame = plant.make_run("leak", 5, rows=260)
    windows = make_sliding_windows(frame[plant.tags].to_numpy(np.float32), 50).copy()
    expected = cascade(torch.from_numpy(windows)).detach().numpy() @ model.calibration.adjustment
    expected /= expected.sum(axis=1, keepdims=True)

    readings = model.predict(frame)
    assert readings["window_label"][49:].tolist() == [model.classes[i] for i in expected.argmax(axis=1)]
    monitor = wcnn.Monitor(model)
    assert_readings_equal([monitor.update(sample) for sample in frame.to_dict("records")], readings)
    (exported,) = onnxruntime.InferenceSession(wcnn.export(model, "m.onnx")).run(None, {"windows": windows})
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_graph_that_differs_from_network_is_rejected(data):
    cascade = Cascade(data.front, data.config.model, 3, [], (BatchDependent(data.shape[1], 3), None))
    with pytest.raises(wcnn.WcnnError, match="disagree"):
        assemble_model(data, cascade)


def test_numpy_whitening_matches_torch_layer(data, plant):
    rows = plant.make_run("leak")[plant.tags].to_numpy(copy=True)
    expected = data.front(torch.from_numpy(rows))
    np.testing.assert_allclose(data.front.whitening().compute_features(rows), expected, atol=1e-5)
