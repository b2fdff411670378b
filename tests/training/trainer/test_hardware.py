"""The GPU code paths, as far as a CPU can test them. The tests marked `gpu` need a GPU."""

import os

import numpy as np
import pytest
import torch

import wcnn
from wcnn.networks import devices
from wcnn.networks.cascade_loading import load_cascade
from wcnn.training import Fitter, PlantDataModule, PreliminaryModule, model_builder, stage_fitting
from wcnn.training import train as train_module
from wcnn.training.trainer.hardware import scale_batch_to_devices


@pytest.fixture(scope="module")
def data(plant):
    settings = {"model.preliminary.steps": 6, "model.preliminary.epochs": 2, "model.preliminary.dropout": 0}
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)


def make_view(data, settings):
    return data.for_stage("preliminary", config=data.config.updated(settings))


def test_compiled_training_uses_one_graph_and_matches_eager(data, monkeypatch):
    graphs = []
    calls = []

    def count_graph_calls(graph, example_inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    original_compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda step, dynamic: original_compile(step, dynamic=dynamic, backend=count_graph_calls),
    )
    compiled = Fitter().stage(make_view(data, {"trainer.compile": True}))
    assert (len(graphs), len(calls)) == (1, 12)
    assert "cross_entropy" in graphs[0].code
    torch.testing.assert_close(compiled.state_dict(), Fitter().stage(make_view(data, {})).state_dict())


def test_compiler_failure_raises_error_with_remedy(data, monkeypatch):
    def raise_compiler_error(graph, example_inputs):
        raise OSError("no C++ compiler")

    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda step, **_: original_compile(step, backend=raise_compiler_error)
    )
    with pytest.raises(wcnn.WcnnError, match=r"no C\+\+ compiler.*trainer\.compile=false"):
        Fitter().stage(make_view(data, {"trainer.compile": True}))


@pytest.mark.parametrize(
    "settings",
    [
        {"shift": 1.0},
        {"wavelet.learnable": True},
        {"layers": "Conv(2)-Pool-FC(4)"},
        {"layers": "RBM(4)"},
        *({"network": f"wcnn.networks.{name}"} for name in ("GRU", "TCN", "Transformer")),
    ],
    ids=str,
)
def test_training_step_never_synchronizes_device(plant, data, settings):
    """The meta device has no values to read back, and raises if its tensors are mixed with CPU tensors."""
    config = data.config.updated({f"model.preliminary.{key}": value for key, value in settings.items()})
    data = PlantDataModule(config, data.corpus)
    data.dead_tags("train")
    data.windows("train").rows = data.windows("train").rows.to("meta")
    module = PreliminaryModule.for_data(data).to("meta")
    windows, targets = next(iter(data.train_dataloader()))
    module.batch_loss(windows, targets).backward()
    assert {tensor.device.type for tensor in (windows, targets, *module.buffers())} == {"meta"}
    assert all(parameter.grad is not None for parameter in module.parameters())


def test_calibration_and_testing_run_on_training_device(plant, history, model, monkeypatch):
    """`cpu:0` mocks a GPU: it compares unequal to wcnn's `CPU` device, but it can compute."""
    windows_on_device = []
    forward = devices._DeviceNetwork.forward
    monkeypatch.setattr(
        devices._DeviceNetwork,
        "forward",
        lambda self, x: windows_on_device.append(len(x)) or forward(self, x),
    )
    for module in (model_builder, train_module, stage_fitting):
        monkeypatch.setattr(module, "get_training_device", lambda _: torch.device("cpu", 0))
    windows_in_graph = []
    probabilities = devices.OnnxClassifier.predict_probabilities

    def count_graph_windows(self, inputs, starts):
        windows_in_graph.append(len(starts))
        return probabilities(self, inputs, starts)

    monkeypatch.setattr(devices.OnnxClassifier, "predict_probabilities", count_graph_windows)
    monkeypatch.setattr(model_builder, "PooledCNN", torch.nn.GRU)  # A pooled CNN would stay on the CPU.
    device_model = wcnn.train("plant", history, plant.settings)
    assert sum(windows_in_graph) == model_builder.EXPORT_CHECK_WINDOW_COUNT < sum(windows_on_device)
    assert type(device_model.classifier) is devices.OnnxClassifier
    assert device_model.summary["test"]["confusion"] == model.summary["test"]["confusion"]
    np.testing.assert_allclose(device_model.calibration.adjustment, model.calibration.adjustment, atol=1e-3)


def test_batch_size_scales_with_devices_and_epoch_size_is_constant():
    config = wcnn.load_config("te-paper", {"trainer.devices": 2, "trainer.nodes": 2})
    stage = scale_batch_to_devices(config, "secondary").model.secondary
    assert (stage.batch_size, stage.steps, stage.learning_rate) == (4 * 64, 100 // 4, 2 * 0.0003)
    fixed = config.updated({"trainer.scale_batch": False})
    assert scale_batch_to_devices(fixed, "secondary") == fixed


def test_cpu_training_keeps_random_state_and_does_not_seed_cuda(data, monkeypatch):
    cuda_seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", cuda_seeds.append)
    expected = torch.get_rng_state()
    Fitter().stage(make_view(data, {}))
    assert torch.equal(torch.get_rng_state(), expected)
    assert cuda_seeds == []


@pytest.mark.gpu
@pytest.mark.parametrize("accelerator", ["cpu", "gpu"])
def test_training_keeps_cuda_random_state(plant, accelerator):
    expected = torch.cuda.get_rng_state_all()
    wcnn.train("plant", plant.make_history(), plant.settings | {"trainer.accelerator": accelerator})
    torch.testing.assert_close(torch.cuda.get_rng_state_all(), expected)


def test_cli_sets_environment_defaults_and_keeps_user_values(cli, monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    cli("--version")
    assert (os.environ["GOMP_SPINCOUNT"], os.environ["THP_MEM_ALLOC_ENABLE"]) == ("7", "1")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("compiled", [False, True])
def test_gpu_trained_model_gives_same_labels_on_cpu(plant, precision, compiled):
    settings = {"trainer.accelerator": "gpu", "trainer.precision": precision, "trainer.compile": compiled}
    model = wcnn.train("plant", plant.make_history(), plant.settings | settings)
    assert model.summary["test"]["mean_window_fdr"] > 95
    frame = plant.make_run("leak", 40)
    windows = torch.tensor(frame[plant.tags].to_numpy()).unfold(0, 50, 1).transpose(1, 2)
    cascade = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard).cuda()
    on_gpu = (cascade(windows.cuda()).detach().cpu().numpy() @ model.calibration.adjustment).argmax(1)
    on_cpu = wcnn.load(model.save("m")).predict(frame)["window_label"][49:]
    assert [model.classes[index] for index in on_gpu] == on_cpu.tolist()
