"""Grouped steps and their CUDA graph. The tests marked `gpu` need a GPU."""

import random
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils._python_dispatch import TorchDispatchMode

from wcnn.training import Fitter, PlantDataModule, PreliminaryModule
from wcnn.training.cuda_graph import StepRunner, TrainingStep
from wcnn.training.sampling.batch_samplers import StepGroup
from wcnn.training.trainer import factory


@pytest.fixture(scope="module")
def data(plant):
    settings = {"model.preliminary.steps": 32, "model.preliminary.epochs": 2, "model.preliminary.shift": 1.0}
    return PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)


def train_weights(data, settings, logger=None):
    view = PlantDataModule(data.config.updated(settings), data.corpus)
    return Fitter(logger).stage(view).state_dict()


@pytest.mark.parametrize(
    "settings", [{}, {"model.preliminary.gradient_clip": 0.1}, {"trainer.precision": "bf16-mixed"}], ids=str
)
def test_grouped_steps_give_the_weights_of_single_steps(data, settings, monkeypatch):
    expected = train_weights(data, settings)
    monkeypatch.setattr(factory, "uses_cuda_graph", lambda *_: True)
    torch.testing.assert_close(train_weights(data, settings), expected, rtol=1e-3, atol=1e-3)


def test_grouped_steps_are_logged_by_optimizer_step(data, monkeypatch, tmp_path):
    monkeypatch.setattr(factory, "uses_cuda_graph", lambda *_: True)
    logger = TensorBoardLogger(tmp_path)
    train_weights(data, {}, logger)
    events = EventAccumulator(logger.log_dir).Reload()
    assert [event.step for event in events.Scalars("preliminary/val_fdr")] == [31, 63]
    assert [event.step for event in events.Scalars("preliminary/train_loss")][:3] == [2, 5, 8]


def create_step(data, device="cpu", transform=lambda windows: windows):
    """Return a step of a new module, and an epoch's plan."""
    torch.manual_seed(0)
    data = PlantDataModule(data.config, data.corpus)
    module = PreliminaryModule.for_data(data).to(device)
    data.windows("train").move_to_gpu(torch.device(device))
    batches = data.train_dataloader()
    group = StepGroup(batches.plan_epoch(), batches.load_batch)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-2, fused=True)
    step = TrainingStep(module, lambda x, y: module.batch_loss(transform(x), y), optimizer, 1.0, group)
    return step, group.plan


class OperationRecorder(TorchDispatchMode):
    """Records each operation with its non-tensor arguments and its tensors' shapes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        described = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.shape, args)
        if operation.namespace == "aten":
            self.calls.append((operation, described))
        return operation(*args, **(kwargs or {}))


def test_step_has_no_host_synchronization_and_no_data_dependent_shape(data):
    step, plan = create_step(data)
    step.start_group(plan)
    step()
    recorders = [OperationRecorder() for _ in range(3)]
    for recorder, learning_rate in zip(recorders, (1e-2, 1e-3, 1e-4)):
        step.learning_rate.fill_(learning_rate)
        with recorder:
            step()
    assert recorders[0].calls == recorders[1].calls == recorders[2].calls
    operations = {operation for operation, _ in recorders[0].calls}
    assert any("fused_adam" in str(operation) for operation in operations)
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # `index` has the second tag for Boolean masks, and the equal shapes above exclude those.
    synchronizing = {operation for operation in operations if synchronizing_tags & set(operation.tags)}
    assert synchronizing <= {torch.ops.aten.index.Tensor}


class SimulatedGraph:
    """Replays a step on the CPU with its gradients in fixed tensors, as a CUDA graph does."""

    def __init__(self, step):
        self.step = step
        self.gradients = [gradient.clone() for gradient in step.get_gradients()]

    def replay(self):
        self.step()
        torch._foreach_copy_(self.gradients, self.step.get_gradients())


@pytest.mark.parametrize("error", [None, "gradient", "update"])
def test_verification_keeps_the_eager_weights_and_reports_a_mismatch_once(data, error, caplog):
    weights = []
    for has_graph in (False, True):
        step, plan = create_step(data)
        runner = StepRunner(step)
        runner.run_group(plan, None)
        if has_graph:
            graph = SimulatedGraph(step)

            def replay(graph=graph, step=step):
                graph.replay()
                if error:
                    torch._foreach_mul_(graph.gradients if error == "gradient" else step.get_state()[:2], 2)

            runner._graph, runner._graph_gradients = SimpleNamespace(replay=replay), graph.gradients
        runner.run_group(plan, None)
        weights.append(step.module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert caplog.text.count("a replay differed") == (error is not None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainer.precision": "bf16-mixed"},
        {"model.preliminary.layers": "Conv(4)-Pool-FC(8)"},
        *({"model.preliminary.network": f"wcnn.networks.{name}"} for name in ("GRU", "TCN", "Transformer")),
    ],
    ids=str,
)
def test_gpu_graph_gives_the_weights_of_eager_steps(data, settings, caplog, monkeypatch):
    settings = settings | {"trainer.accelerator": "gpu", "model.preliminary.learning_rate": 1e-4}
    expected = train_weights(data, settings | {"trainer.cuda_graph": False})
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    torch.testing.assert_close(train_weights(data, settings), expected, rtol=1e-2, atol=2e-3)
    assert len(replays) == 62
    assert "without a CUDA graph" not in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda inputs: inputs * (inputs.abs().max().item() > 0), "the capture failed"),
        (lambda inputs: inputs * torch.ones(1).cuda(), "the capture failed"),
        (lambda inputs: inputs * random.uniform(0.5, 2), "a replay differed"),
    ],
    ids=["synchronization", "host tensor", "python state"],
)
def test_gpu_step_that_cannot_be_captured_trains_eagerly(data, transform, reason, caplog):
    random.seed(0)
    step, plan = create_step(data, "cuda", transform)
    runner = StepRunner(step)
    first_loss, *_, last_loss = (runner.run_group(plan, None) for _ in range(4))
    assert last_loss < 0.7 * first_loss
    assert caplog.text.count("without a CUDA graph") == 1
    assert reason in caplog.text
