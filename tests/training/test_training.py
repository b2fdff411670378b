"""End-to-end training, resuming, batch sampling and the baseline models."""

from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.svm import SVC
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wcnn
from wcnn.networks import build_network
from wcnn.training import ComparatorCallback, PlantDataModule, PreliminaryModule, SecondaryModule
from wcnn.training.estimators import baselines
from wcnn.training.hard_faults import find_by_confusion
from wcnn.training.sampling.batch_samplers import EvaluationBatches, TrainingBatches
from wcnn.training.trainer.callbacks import RestoringEarlyStopping, SeedEachEpoch

TRAINER_OPTIONS = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def assert_identical(actual, expected):
    np.testing.assert_equal(actual.learned(), expected.learned())


def test_model_is_accurate_on_new_runs_and_reports_unverified_budget(model, plant):
    report = wcnn.evaluate(
        model, [plant.make_run(fault, seed) for fault in model.classes for seed in (20, 21)]
    )
    assert min(report.mean_window_fdr, report.mean_online_fdr) > 95
    assert report.calibration_error < 5
    assert "Too little data to show that the budget" in model.summary["findings"][-1]


def test_test_data_does_not_affect_learned_parameters(plant):
    frames, split = plant.make_history(), {"split.test_files": ["frame 0", "frame 5", "frame 10"]}
    first = wcnn.train("plant", frames, plant.settings | split)
    for i in (0, 5, 10):
        frames[i][plant.tags] *= 3
    assert_identical(first, wcnn.train("plant", frames, plant.settings | split))


@pytest.mark.parametrize("stage", ["preliminary", "secondary"])
def test_interrupted_run_resumes_to_identical_model(model, history, plant, monkeypatch, stage):
    settings = plant.settings | {"trainer.checkpoint_seconds": 0}
    original_hook, epochs = SeedEachEpoch.on_train_epoch_start, []

    def interrupt_epoch(self, trainer, module):
        epochs.append((module.stage, trainer.current_epoch))
        if epochs[-1] == (stage, 1) and epochs.count(epochs[-1]) == 1:
            raise MemoryError
        original_hook(self, trainer, module)

    monkeypatch.setattr(SeedEachEpoch, "on_train_epoch_start", interrupt_epoch)
    with pytest.raises(MemoryError):
        wcnn.train("plant", history, settings)
    assert_identical(wcnn.train("plant", history, settings), model)
    assert len(epochs) == 3 + 2 + 1
    assert [path.name for path in Path("lightning_logs/plant").iterdir()] == ["version_0"]


def test_early_stopping_restores_best_weights(plant, monkeypatch):
    data = PlantDataModule(data=plant.make_history(), settings=plant.settings)
    scores = iter([50, 90, 70, 60, 99])
    biases = []

    class ScriptedScoresModule(PreliminaryModule):
        def on_validation_epoch_end(self):
            biases.append(self.network.head.bias.detach().clone())
            self.log_dict({"preliminary/val_fdr": float(next(scores)), "preliminary/val_loss": 1.0})

    module = ScriptedScoresModule.for_data(data)
    lightning.Trainer(
        **TRAINER_OPTIONS,
        max_epochs=5,
        num_sanity_val_steps=0,
        callbacks=[RestoringEarlyStopping("preliminary", 2)],
    ).fit(module, data)
    assert len(biases) == 4
    assert torch.equal(module.network.head.bias, biases[1])


def test_windows_are_standardized_rows_stored_once(plant):
    data = PlantDataModule(data=plant.make_history(), settings=plant.settings | {"model.whiten": False})
    windows = data.windows("train")
    segments = data.corpus.segments["train"]
    normal = np.vstack(data.corpus.normal("train"))
    assert windows.rows.shape == (9 * 500, 6)
    expected = (segments[1].values[7:57] - normal.mean(0, dtype=float)) / normal.std(0, ddof=1, dtype=float)
    np.testing.assert_allclose(windows.get_batch(np.array([451 + 7]))[0], expected, atol=1e-5)
    batches = list(data.train_dataloader())
    assert batches[0][0].shape == (32, 50, 6)
    np.testing.assert_allclose(
        torch.cat([targets for _, targets in batches]).bincount() / 1600, [0.5, 0.25, 0.25], atol=0.05
    )


def test_processes_partition_batches_without_overlap(plant):
    data = PlantDataModule(
        data=plant.make_history(), settings=plant.settings | {"model.preliminary.blend": 0}
    )
    windows, arguments = data.windows("validation"), (data.outputs, data.settings)
    parts = [EvaluationBatches(windows, *arguments, rank, 7, 300).batches for rank in range(7)]
    assert len({len(part) for part in parts}) == 1
    assert sorted(np.concatenate([batch for part in parts for batch in part])) == sorted(
        np.concatenate(data.val_dataloader().batches)
    )
    full_batch, *halves = (
        next(iter(TrainingBatches(windows, *arguments, 0, lambda state=state: state)))[0]
        for state in [(0, 0, 1), (0, 0, 2), (0, 1, 2)]
    )
    assert torch.equal(torch.stack(halves, 1).flatten(0, 1), full_batch)


def test_stock_trainer_resumes_without_refitting_comparator(plant, monkeypatch):
    fit, fit_results = ComparatorCallback.fit, []
    monkeypatch.setattr(ComparatorCallback, "fit", lambda *arguments: fit_results.append(fit(*arguments)))
    data = PlantDataModule(
        data=plant.make_history(), settings=plant.settings | {"model.preliminary.schedule": "constant"}
    )
    trainer = lightning.Trainer(
        **TRAINER_OPTIONS, max_epochs=1, callbacks=[ComparatorCallback()], logger=TensorBoardLogger("logs")
    )
    trainer.fit(PreliminaryModule.for_data(data), data)
    path, resumed = trainer.checkpoint_callback.best_model_path, ComparatorCallback()
    module = PreliminaryModule.load_from_checkpoint(path, weights_only=True)
    trainer = lightning.Trainer(
        **TRAINER_OPTIONS, max_epochs=2, callbacks=[resumed], logger=TensorBoardLogger("logs")
    )
    trainer.fit(module, data, ckpt_path=path, weights_only=True)
    assert trainer.test(module, data, verbose=False)[0]["preliminary/test_fdr"] > 90
    assert len(fit_results) == 1
    assert resumed.measures["test"]["detection_rate"] > 80
    secondary_view = data.for_stage("secondary")
    trainer = lightning.Trainer(**TRAINER_OPTIONS, max_epochs=2)
    trainer.fit(SecondaryModule.for_data(secondary_view), secondary_view)
    assert trainer.callback_metrics["secondary/val_fdr"] > 90


def test_tensorboard_gets_curves_figures_and_hyperparameters(plant):
    wcnn.train(
        "plant", plant.make_history(), plant.settings | {"trainer.figures": True, "comparator.tune": True}
    )
    events = EventAccumulator("lightning_logs/plant/version_0").Reload()
    assert {
        "preliminary/train_loss",
        "secondary/val_fdr",
        "test_window_fdr/leak",
        "test_comparator/latency",
        "summary/test_fdr",
        "summary/test_macro_auroc",
        "views_of_comparator_test/leak",
    } <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["summary_confusion/cascade_test"]
    assert events.PluginTagToContent("hparams")
    losses = events.Scalars("preliminary/train_loss")
    rates = [event.value for event in events.Scalars("preliminary/learning_rate")]
    assert [event.step for event in losses] == list(range(4, 150, 5))
    assert losses[-1].value < losses[0].value
    assert rates[-1] < rates[0] < max(rates) == pytest.approx(8e-3, rel=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {"model.rival": "svm", "model.preliminary.layers": "SVM"},
        {"model.rival": "dbn", "model.preliminary.layers": "RBM(128)-RBM(64)"},
        {"model.rival": "cnn", "model.preliminary.layers": "Conv(8)-Pool-FC(32)"},
        {"model.hard": "kmeans"},
        {"model.hard": ["leak"], "model.routing": "paper"},
        {"model.hard": [], "model.preliminary.wavelet.learnable": True, "trainer.precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_each_model_type_learns_and_reloads(plant, assert_readings_equal, settings):
    model = wcnn.train("plant", plant.make_history(), plant.settings | settings)
    assert model.summary["test"]["classes"]["leak"]["window_fdr"] > 90
    assert_readings_equal(
        wcnn.load(model.save("m")).predict(plant.make_run("leak", rows=260)),
        model.predict(plant.make_run("leak", rows=260)),
    )


@pytest.mark.parametrize("fault_count", [1, 2])
def test_svm_module_matches_scikit_learn(plant, monkeypatch, fault_count):
    fit, fitted_svcs = SVC.fit, []
    monkeypatch.setattr(baselines, "SVM_WINDOW_COUNT", 300)
    monkeypatch.setattr(SVC, "fit", lambda *arguments: fitted_svcs.append(fit(*arguments)) or fitted_svcs[-1])
    data = PlantDataModule(data=plant.make_history()[: 5 + 5 * fault_count], settings={"model.rival": "svm"})
    network = build_network(data.shape, 1 + fault_count, data.settings)
    baselines.fit_svm(network, data)
    windows = data.windows("test").get_batch(np.arange(0, 900, 3))
    kernel = np.zeros((len(windows), fitted_svcs[-1].shape_fit_[0]))
    kernel[:, fitted_svcs[-1].support_] = (
        -network.gamma * torch.cdist(windows.flatten(1).asinh(), network.vectors) ** 2
    ).exp()
    assert np.mean(network(windows).argmax(1).numpy() == fitted_svcs[-1].predict(kernel)) > 0.99


def test_pretraining_lowers_rbm_reconstruction_errors(plant):
    settings = {"model.rival": "dbn", "model.preliminary.layers": "RBM(128)-RBM(64)"}
    data = PlantDataModule(data=plant.make_history(), settings=plant.settings | settings)
    errors = baselines.pretrain_rbms(build_network(data.shape, 3, data.settings), data)
    assert [rbm_errors[-1] < rbm_errors[0] for rbm_errors in errors] == [True, True]


def test_confusion_matrix_selects_hard_faults():
    counts = np.array([[99, 0, 1, 0], [0, 100, 0, 0], [15, 0, 80, 5], [0, 0, 0, 100]])
    assert find_by_confusion(counts) == [2, 3]


def test_fault_identical_to_normal_is_hard_and_reported(plant):
    frames = plant.make_history() + [plant.make_run("ghost", seed) for seed in range(5)]
    model = wcnn.train("plant", frames, plant.settings | {"model.hard": "auto"})
    assert model.hard == ["ghost"]
    assert "Indistinguishable from normal, so never predicted: ghost" in model.summary["findings"][0]
    assert model.summary["test"]["normal_recall"] > 97


@pytest.mark.parametrize("case", ["one recording", "short fault", "one tag", "no fault"])
def test_edge_case_datasets_train(plant, case):
    frames = {
        "one recording": [plant.make_run("leak", rows=2500, onset=2000)],
        "short fault": [plant.make_run("leak", seed, rows=600, onset=560) for seed in range(3)],
        "one tag": [frame[["LI-4", "label"]] for frame in plant.make_history()[:10]],
        "no fault": [plant.make_run(rows=2000)],
    }[case]
    readings = wcnn.train("plant", frames, plant.settings | {"model.hard": "auto"}).predict(
        plant.make_run("leak", 90)
    )
    assert readings["alarm"][:200].mean() < 0.2
    assert readings["alarm"][230:].mean() > 0.9


def test_divergence_raises_error_with_remedy(plant):
    with pytest.raises(wcnn.WcnnError, match=r"diverged.*learning_rate"):
        wcnn.train("plant", plant.make_history(), plant.settings | {"model.preliminary.learning_rate": 1e30})
