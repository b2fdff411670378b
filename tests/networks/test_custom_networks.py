"""Custom `nn.Module`s as stages, selected by import path."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import wcnn
from wcnn.config import StageConfig
from wcnn.networks import TCN, Cascade, build_network
from wcnn.networks.base import as_network
from wcnn.networks.cascade_loading import load_cascade
from wcnn.networks.onnx.conversion import to_classifier
from wcnn.training import Fitter, PlantDataModule
from wcnn.training.stage_fitting import compute_validation_confusion

MODULE_SOURCE = """
from pathlib import Path
from torch import cat, nn

Path("imported").touch()


class Net(nn.Module):
    def __init__(self, rows, columns, classes, hidden=4, slope=0.5):
        super().__init__()
        self.mix = nn.Sequential(nn.LazyLinear(hidden), nn.LeakyReLU(slope))
        self.head = nn.Linear(hidden, classes)

    def forward(self, windows):
        return self.head(self.mix(cat([windows.mean(1), windows.abs().mean(1)], 1)))


class Flat(Net):
    def forward(self, windows):
        return super().forward(windows).flatten()


class Importing(Net):
    def forward(self, windows):
        from mine_scaling import FACTOR

        return FACTOR * super().forward(windows)


class Branching(Net):
    def forward(self, windows):
        return super().forward(windows if windows.sum() > 0 else -windows)
"""
CUSTOM_NETWORK = {
    "model.preliminary.network": "mine.Net",
    "model.preliminary.arguments": {"hidden": 12, "slope": "1e-2"},
}


def unload_user_modules():
    sys.modules.pop("mine", None)
    sys.modules.pop("mine_scaling", None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def _user_module(monkeypatch):
    """Write `mine.py`. As under the `wcnn` command, the working directory is not on `sys.path`."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("mine.py").write_text(MODULE_SOURCE)
    yield
    unload_user_modules()


def test_custom_network_trains_and_model_runs_without_import(
    cli, plant, history, assert_readings_equal, monkeypatch
):
    options = [f"--set={key}={value}" for key, value in CUSTOM_NETWORK.items()]
    result = cli("train", "--data", history, "--out", "m", *plant.options, *options)
    assert result.code == 0, result.err
    assert "model.preliminary.layers has no effect" in result.err
    unload_user_modules()

    model = wcnn.load("m")
    assert model.config.model.preliminary.arguments == {"hidden": 12, "slope": 0.01}
    assert model.classifier.tensors["preliminary.head.weight"].shape == (3, 12)
    frame = plant.make_run("leak", 30, rows=300)
    assert wcnn.evaluate(model, [frame, plant.make_run("noise", 30)]).mean_window_fdr > 90
    monitor = wcnn.Monitor(model)
    assert_readings_equal(
        [monitor.update(sample) for sample in frame.to_dict("records")], model.predict(frame)
    )
    assert cli("export", "m", "m.onnx").code == 0
    cascade_arguments = (model.classifier.tensors, model.config.model, model.classes, model.hard)
    with pytest.raises(wcnn.WcnnError, match="imports nothing by itself"):
        load_cascade(*cascade_arguments)
    with pytest.raises(wcnn.WcnnError, match="imports nothing by itself"):
        wcnn.train(model.with_settings({"monitor.on_delay": 3}).config, history)
    assert not Path("imported").exists()

    monkeypatch.syspath_prepend(Path.cwd())
    __import__("mine")
    windows = frame[plant.tags].to_numpy(np.float32)[None, -50:].copy()
    expected = (
        load_cascade(*cascade_arguments)(torch.from_numpy(windows)).detach().numpy()
        @ model.calibration.adjustment
    )
    (exported,) = onnxruntime.InferenceSession("m.onnx").run(None, {"windows": windows})
    np.testing.assert_allclose(exported, expected / expected.sum(), atol=1e-4)

    Path("mine.py").unlink()
    frame.to_csv("feed.csv", index=False)
    command = [sys.executable, "-m", "wcnn", "monitor", "m", "feed.csv"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert '"leak"' in lines[-1]


def test_custom_network_is_cross_validated(plant):
    settings = {"split.cross_validate": True, "split.folds": 2, "model.hard": [], "model.members": False}
    model = wcnn.train("plant", plant.make_history(2), plant.settings | CUSTOM_NETWORK | settings)
    assert model.summary["out_of_fold"]["mean_window_fdr"] > 90


@pytest.mark.parametrize("location", ["stage", "space"])
def test_arguments_are_searched_and_study_imports_nothing(plant, history, location):
    space = {"model.preliminary.arguments.hidden": [3, 9]}
    search = {"search.stage": "preliminary", "search.sampler": "grid", "model.preliminary.epochs": 1}
    network_settings = {"model.preliminary.network": "mine.Net", "search.space": space}
    if location == "space":
        network_settings = {"search.space": space | {"model.preliminary.network": ["mine.Net"]}}
    result = wcnn.search("plant", history, plant.settings | search | network_settings)
    assert sorted(result.table["weights"]) == [25 * hidden + 3 * hidden + 3 for hidden in (3, 9)]
    assert wcnn.load_config(result.save("best.yaml")).model == result.config.model
    unload_user_modules()
    with pytest.raises(wcnn.WcnnError, match=r"mine\.Net"):
        wcnn.search("plant", history, plant.settings | search, trials=3)
    assert not Path("imported").exists()


@pytest.mark.parametrize("name", ["GRU", "TCN", "Transformer"])
def test_builtin_network_trains_and_exports(plant, name):
    settings = {
        "model.preliminary.network": f"wcnn.networks.{name}",
        "model.preliminary.arguments": {"hidden": 12, "layers": 1},
        "model.preliminary.epochs": 2,
        "model.preliminary.gradient_clip": 1,
        "model.window": 20,
    }
    data = PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)
    network = Fitter().stage(data)
    confusion_matrix = compute_validation_confusion(data, network, data.outputs)
    assert confusion_matrix.trace() / confusion_matrix.sum() > 0.9
    cascade = Cascade(data.front, data.config.model, 3, [], (network, None))
    rows = plant.make_run("leak")[plant.tags].to_numpy()[180:]
    classifier = to_classifier(cascade, rows.reshape(-1, 20, 6))  # It compares the graph with the network.
    assert classifier.parameter_count == sum(parameter.numel() for parameter in network.parameters())
    assert classifier.has_embeddings


def test_tcn_is_causal():
    blocks = torch.nn.Sequential(*TCN(30, 2, 2, hidden=8).blocks).eval()
    feature_maps = torch.randn(1, 8, 30, generator=torch.Generator().manual_seed(0))
    perturbed = torch.cat([feature_maps[..., :20], feature_maps[..., 20:] + 5], 2)
    torch.testing.assert_close(blocks(perturbed)[..., :20], blocks(feature_maps)[..., :20])


def test_import_from_working_directory_restores_sys_path():
    Path("mine_scaling.py").write_text("FACTOR = 2")
    expected = list(sys.path)
    network = build_network((5, 2), 3, StageConfig(network="mine.Importing"))
    with pytest.raises(wcnn.WcnnError, match="Cannot import absent"):
        build_network((5, 2), 3, StageConfig(network="absent.Net"))
    assert sys.path == expected
    assert network(torch.zeros(4, 5, 2)).shape == (4, 3)


def test_as_network_exposes_input_of_last_linear_layer():
    network = build_network((5, 2), 3, StageConfig(network="mine:Net", arguments={"hidden": 7}))
    windows = torch.randn(4, 5, 2)
    torch.testing.assert_close(network.head(as_network(network).features(windows)), network(windows))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"network": "Net"}, "import path of a class"),
        ({"network": "absent.Net"}, "Cannot import absent"),
        ({"network": "mine.Path"}, "no nn.Module class Path"),
        ({"network": "mine.Net", "arguments.hiden": 3}, "unexpected keyword argument 'hiden'"),
        ({"network": "mine.Flat"}, r"logits of shape \(2, 3\)"),
        ({"network": "mine.Branching"}, "cannot be stored as an ONNX graph"),
    ],
)
def test_invalid_network_is_rejected_before_training(plant, history, settings, message):
    settings = {f"model.preliminary.{key}": value for key, value in settings.items()}
    with pytest.raises(wcnn.WcnnError, match=message):
        wcnn.train("plant", history, plant.settings | settings)
    assert not Path("lightning_logs").exists()
