import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import wcnn
from wcnn.networks.cascade import Cascade, compute_stage_inputs
from wcnn.networks.cascade_loading import load_cascade
from wcnn.networks.onnx.conversion import to_classifier

FIXTURES = Path(__file__).parents[2] / "fixtures"


def make_damaged_frame(plant):
    """Return a leak with a failed sensor, a gap, a repeated time, a spike and an index of strings."""
    frame = plant.make_run("leak", 31, rows=1200, onset=700)
    frame.loc[100:160, "TI-2"] = np.nan
    frame.loc[400, "time"] = frame["time"][399]
    frame.loc[450, "FI-1"] = 1e12
    frame.loc[800:820, plant.tags] = np.nan
    return frame.drop(range(250, 270)).rename(index=str)


def assert_outputs_match_readings(model, data):
    labels = model.predict(data)["window_label"]
    probabilities, embeddings = model.predict_proba(data), model.compute_embeddings(data)
    assert probabilities.columns.tolist() == model.classes
    assert labels.nunique() > 1
    for frame in (probabilities, embeddings):
        assert frame.index.equals(labels.index)
        assert frame.isna().eq(labels.isna(), axis=0).all(axis=None)
    assert probabilities.dropna().idxmax(axis=1).tolist() == labels.dropna().tolist()
    np.testing.assert_allclose(probabilities.dropna().sum(axis=1), 1)


@pytest.mark.parametrize("layout", ["wide", "reversed", "stopped", "long", "resampled", "file"])
def test_probabilities_and_embeddings_align_with_window_labels(model, plant, layout):
    data = make_damaged_frame(plant)
    if layout == "reversed":
        data = data[::-1]
    elif layout == "stopped":
        data.loc[["500", "501", *map(str, range(560, 580))], "FI-6"] = 0
        model = model.with_settings({"data.stopped": ["FI-6 < 5"]})
    elif layout == "long":
        data = data.drop(index="400").melt("time", plant.tags, var_name="tag")
    elif layout == "resampled":
        data = pd.concat([data, data.assign(time=data["time"] + pd.Timedelta("30s"))]).sort_values("time")
        model = model.with_settings({"data.resample": "1min"})
    elif layout == "file":
        data.to_csv("today.csv", index=False)
        data = "today.csv"
    assert_outputs_match_readings(model, data)


@pytest.mark.parametrize("name", ["cnn", "few-episodes"])
def test_format_2_model_gives_probabilities_and_embeddings(name, monkeypatch):
    model = wcnn.load(FIXTURES / "format-2" / name)
    frame = pd.read_csv(FIXTURES / "format-2" / "clean-feed.csv")
    assert_outputs_match_readings(model, frame)
    monkeypatch.setitem(sys.modules, "wcnn.networks.devices", None)  # as on an install without torch
    with pytest.raises(wcnn.WcnnError, match="need torch"):
        model.compute_embeddings(frame)


def test_outputs_match_torch_cascade(saved_model_path, plant, monkeypatch):
    model = wcnn.load(saved_model_path)
    cascade = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard)
    frame = plant.make_run("noise", 32, rows=260)
    windows = torch.tensor(frame[model.tags].to_numpy()).unfold(0, model.window, 1).transpose(1, 2)
    with torch.no_grad():
        features = cascade.preliminary.features(
            compute_stage_inputs(cascade.front, cascade.settings, windows)
        )
        adjusted = cascade(windows).numpy() @ model.calibration.adjustment
    monkeypatch.setitem(sys.modules, "wcnn.networks.devices", None)
    np.testing.assert_allclose(model.compute_embeddings(frame).dropna(), features, atol=1e-4)
    expected = adjusted / adjusted.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict_proba(frame).dropna(), expected, atol=1e-4)
    assert model.compute_embeddings(frame[:3]).isna().sum().tolist() == [3] * features.shape[1]


def test_plain_module_exports_input_of_last_linear_layer(model, plant):
    trained = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard)
    length, columns = trained.shape
    network = nn.Sequential(nn.Flatten(), nn.Linear(length * columns, 7), nn.Tanh(), nn.Linear(7, 3))
    cascade = Cascade(trained.front, trained.settings, 3, [], (network, None))
    classifier = to_classifier(cascade, plant.make_run()[model.tags].to_numpy().reshape(10, 50, -1))
    rows = torch.randn(5 * length, columns, generator=torch.Generator().manual_seed(0))
    expected = network[:-1](rows.view(5, length, columns)).detach()
    actual = classifier.compute_embeddings(rows.numpy(), np.arange(5) * length)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("method", ["predict_proba", "compute_embeddings"])
def test_detector_only_model_is_rejected(plant, method):
    with pytest.raises(wcnn.WcnnError, match="only a detector"):
        getattr(wcnn.load(FIXTURES / "format-2" / "detector"), method)(plant.make_run())
