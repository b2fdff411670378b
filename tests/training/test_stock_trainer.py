"""Training the modules with a stock Lightning Trainer, and building a model from them."""

import lightning
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import wcnn
from wcnn.training import PlantDataModule, PreliminaryModule, SecondaryModule, to_model


def make_trainer():
    options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **options)


@pytest.fixture(scope="module")
def dataset(plant):
    return wcnn.load_corpus(wcnn.load_config(settings=plant.settings), plant.make_history())


@pytest.fixture
def data(plant, dataset):
    torch.manual_seed(0)
    return PlantDataModule(wcnn.load_config(settings=plant.settings | {"model.hard": "auto"}), dataset)


def test_fitted_and_reloaded_modules_build_calibrated_model(data, plant):
    preliminary = PreliminaryModule.for_data(data)
    trainer = make_trainer()
    trainer.fit(preliminary, data)
    trainer.save_checkpoint("preliminary.ckpt")
    view = data.for_stage("secondary")
    secondary = SecondaryModule.for_data(view)
    make_trainer().fit(secondary, view)
    assert secondary.classes == ["normal", "leak", "noise"]  # No fault is hard, so it learns all.

    reloaded = PreliminaryModule.load_from_checkpoint("preliminary.ckpt")
    torch.testing.assert_close(reloaded.state_dict(), preliminary.state_dict())
    model = wcnn.load(to_model(data, reloaded, secondary).save("m"))
    assert reloaded.training and secondary.training
    assert model.hard == ["leak", "noise"]
    report = wcnn.evaluate(model, [plant.make_run(fault, 20) for fault in model.classes])
    assert min(report.mean_window_fdr, report.mean_online_fdr) > 95


def test_predict_accepts_datamodule_or_dataloader(data):
    module = PreliminaryModule.for_data(data)
    windows, targets = map(torch.cat, zip(*data.test_dataloader()))
    expected = module.eval()(windows).softmax(1)
    loaders = [
        DataLoader(rows, 64) for rows in (windows, TensorDataset(windows), TensorDataset(windows, targets))
    ]
    torch.testing.assert_close(torch.cat(make_trainer().predict(module, datamodule=data)), expected)
    for batches in make_trainer().predict(module, loaders):
        torch.testing.assert_close(torch.cat(batches), expected)


def test_test_and_predict_cover_all_scored_test_windows(data):
    view = data.for_stage(
        "preliminary", config=data.config.updated({"model.preliminary.validation_windows": 9})
    )
    module = PreliminaryModule.for_data(view)
    windows = view.windows("test")
    targets = torch.cat([targets for _, targets in view.test_dataloader()])
    assert targets.tolist() == windows.classes[windows.is_scored].tolist()
    assert len(torch.cat(make_trainer().predict(module, datamodule=view))) == len(targets) > 1000
    assert sum(len(targets) for _, targets in view.val_dataloader()) == 9


def test_hooks_replace_loss_and_optimizer(data):
    class ShiftedTargetsModule(PreliminaryModule):
        def compute_loss(self, logits, targets):
            return functional.cross_entropy(logits, (targets + 1) % 3)

        def make_optimizer(self):
            return torch.optim.Adagrad(self.parameters(), 0.1)

    trainer = make_trainer()
    trainer.fit(ShiftedTargetsModule.for_data(data), data)
    (optimizer,) = trainer.optimizers
    assert (type(optimizer), optimizer.param_groups[0]["max_lr"]) == (torch.optim.Adagrad, 0.1)
    assert trainer.callback_metrics["preliminary/val_fdr"] < 10
    assert trainer.callback_metrics["preliminary/val_loss"] < 0.5


def test_module_rejects_data_of_other_stage(data):
    with pytest.raises(wcnn.WcnnError, match="for_stage"):
        SecondaryModule.for_data(data)
    with pytest.raises(wcnn.WcnnError, match="fewer than two classes"):
        SecondaryModule.for_data(data.for_stage("secondary", []))
    secondary = SecondaryModule.for_data(data.for_stage("secondary", [2]))
    with pytest.raises(wcnn.WcnnError, match="view that the module was made for"):
        make_trainer().fit(secondary, data)
    with pytest.raises(wcnn.WcnnError, match="view that the module was made for"):
        to_model(data, secondary)
    paper = data.for_stage(
        "preliminary", config=data.config.updated({"model.routing": "paper", "model.hard": ["leak", "noise"]})
    )
    with pytest.raises(wcnn.WcnnError, match="need a second stage"):
        to_model(paper, PreliminaryModule.for_data(paper))


def test_settings_with_loaded_dataset_are_applied_or_rejected(plant, dataset):
    settings = {"data.ignore": ["TI-5"], "split.test_files": ["frame 1", "frame 6", "frame 11"]}
    from_data = PlantDataModule(data=plant.make_history(), settings=plant.settings | settings).corpus
    from_dataset = PlantDataModule(data=dataset, settings=plant.settings | settings).corpus
    assert from_dataset.digest() == from_data.digest() != dataset.digest()
    config = wcnn.load_config(settings=plant.settings | settings)
    assert PlantDataModule(config, dataset).corpus.digest() == from_data.digest()
    assert PlantDataModule(data=dataset, settings={"seed": 1}).corpus is dataset

    model = wcnn.train("detector", dataset, settings | {"trainer.figures": False}, test=False)
    assert "TI-5" not in model.tags
    with pytest.raises(wcnn.WcnnError, match=r"data\.label says how data is read"):
        wcnn.train("plant", dataset, {"data.label": "state"})


@pytest.mark.parametrize("layers", ["Mix(8)-Conv(4)-FC(8)", "Conv(2)-Pool-FC(4)"])
def test_float16_overflow_leaves_network_finite(layers):
    module = PreliminaryModule((20, 4), ["a", "b"], {"layers": layers})
    windows = torch.randn(8, 20, 4, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.float16):
        assert module(windows).dtype == torch.float16
        windows[0, :, 1] = 1e6
        loss = module.batch_loss(windows, torch.arange(8) % 2)
    loss.backward()
    tensors = [loss, *module.state_dict().values(), *(parameter.grad for parameter in module.parameters())]
    assert all(np.isfinite(tensor.detach().numpy()).all() for tensor in tensors)
