"""Starting a training from a saved model, freezing parameters, and the Dataset of a split."""

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import wcnn
from wcnn.training import Fitter, PlantDataModule, PreliminaryModule, SecondaryModule, to_model


@pytest.fixture(scope="module")
def settings(plant, saved_model_path):
    """The training settings without `layers`, which the source model supplies."""
    training = {key: value for key, value in plant.settings.items() if not key.endswith("layers")}
    return training | {"model.init_from": saved_model_path, "model.hard": []}


@pytest.fixture(scope="module")
def runs(plant):
    """Runs without `leak` and with a new fault, an added tag, a constant tag and reversed columns."""
    frames = [plant.make_run(fault, seed) for fault in ("normal", "noise", "heat") for seed in range(10, 15)]
    return [frame.assign(**{"XI-7": frame["FI-1"] ** 2, "FI-6": 400.0}).iloc[:, ::-1] for frame in frames]


@pytest.fixture(scope="module")
def data(settings, runs):
    return PlantDataModule(data=runs, settings=settings | {"data.constant": "drop"})


def create_view(data, settings, stage="preliminary"):
    return data.for_stage(stage, config=data.config.updated(settings))


def create_trainer():
    options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **options)


@pytest.mark.parametrize("stage", ["preliminary", "secondary"])
def test_output_rows_are_copied_by_class_name(data, model, stage):
    view = create_view(data, {"model.hard": ["heat", "noise"]}, stage)
    module = (PreliminaryModule if stage == "preliminary" else SecondaryModule).for_data(view)
    source_classes = model.classes if stage == "preliminary" else ["normal", *model.hard]
    assert (data.corpus.tags, module.classes) == (model.tags, ["normal", "heat", "noise"])
    for name, tensor in module.network.state_dict().items():
        expected = torch.tensor(model.classifier.tensors[f"{stage}.{name}"])
        if name.startswith("head."):
            assert not (tensor[1] == expected).any()
            tensor, expected = tensor[[0, 2]], expected[[0, source_classes.index("noise")]]
        assert torch.equal(tensor, expected), name


def test_train_keeps_scaling_and_frozen_layers_and_learns_new_class(settings, data, model):
    freeze = {"model.freeze": ["mix", "preliminary.norm.*"]}
    tuned = wcnn.train("plant", data.corpus, settings | freeze)
    for name, tensor in tuned.classifier.tensors.items():
        is_frozen = name.startswith(("front.", "preliminary.mix.", "preliminary.norm."))
        if "wavelet" not in name:
            assert np.array_equal(tensor, model.classifier.tensors[name]) == is_frozen, name
    assert tuned.classes == ["normal", "heat", "noise"]
    assert tuned.summary["test"]["mean_window_fdr"] > 90


def test_search_varies_only_settings_that_fit_source(settings, data):
    short = {"model.preliminary.epochs": 1, "search.stage": "preliminary"}
    (trial,) = wcnn.search("plant", data.corpus, settings | short, trials=1).study.trials
    assert {key.rpartition(".")[2] for key in trial.params} == {"dropout", "learning_rate", "weight_decay"}
    other_study = {"name": "windows", "search.space": {"model.window": [40, 50]}}
    with pytest.raises(wcnn.WcnnError, match=r"cannot vary model\.window"):
        wcnn.search("plant", data.corpus, settings | other_study)


def test_rescale_fits_scaling_to_new_data(settings, data):
    rescaled = PlantDataModule(data=data.corpus, settings=settings | {"model.rescale": True})
    expected = np.concatenate(data.corpus.normal("train")).mean(0)
    np.testing.assert_allclose(rescaled.front.mean, expected, rtol=1e-3)
    assert rescaled.front.mean[-1] == 400 != data.front.mean[-1]


def test_fully_frozen_stage_is_not_trained(plant, settings, model):
    data = PlantDataModule(data=plant.make_history()[:10], settings=settings | {"model.freeze": "*"})
    head = Fitter().stage(data).head.weight
    assert np.array_equal(head, model.classifier.tensors["preliminary.head.weight"][:2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.freeze": ["mix", "stem.*"]}, r"'stem\.\*', which matches no parameter.*mix"),
        ({"model.freeze": "head"}, "must learn the classes"),
        ({"model.preliminary.layers": "Mix(5)"}, "do not fit"),
    ],
)
def test_settings_that_do_not_fit_source_are_rejected(data, changes, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        PreliminaryModule.for_data(create_view(data, changes))


def test_unusable_source_or_data_is_rejected(plant, settings, data, runs, model):
    with pytest.raises(wcnn.WcnnError, match=r"model\.init_from=absent"):
        wcnn.train("plant", runs, {"model.init_from": "absent"})
    with pytest.raises(wcnn.WcnnError, match="no column for LI-4"):
        wcnn.train("plant", [run.drop(columns="LI-4") for run in runs], settings)
    slow_runs = [run.assign(time=pd.date_range("2026", periods=len(run), freq="h")) for run in runs]
    with pytest.raises(wcnn.WcnnError, match="sample period of 3600 s"):
        PlantDataModule.from_model(model, slow_runs)
    with pytest.raises(wcnn.WcnnError, match="would keep random weights"):
        PreliminaryModule.for_data(PlantDataModule(data=data.corpus, settings={"model.freeze": "mix"}))


def test_from_model_gives_predictions_of_model(plant, model):
    data = PlantDataModule.from_model(model, [plant.make_run("noise", seed) for seed in range(20, 25)])
    preliminary = PreliminaryModule.for_data(data).eval()
    assert preliminary.classes == model.classes  # The data has no leak.
    secondary = SecondaryModule.for_data(data.for_stage("secondary")).eval()
    cascade = wcnn.networks.Cascade(
        data.front, model.config.model, 3, data.hard, (preliminary.network, secondary.network)
    )
    state = {name: tensor.numpy() for name, tensor in cascade.state_dict().items()}
    np.testing.assert_equal(state, dict(model.classifier.tensors))
    (metrics,) = create_trainer().test(preliminary, data, verbose=False)
    assert metrics["preliminary_test_fdr/noise"] > 90


def test_from_model_appends_new_classes_and_builds_model(plant, model, runs):
    data = PlantDataModule.from_model(model, runs, {"model.freeze": "norm"})
    module = PreliminaryModule.for_data(data)
    create_trainer().test(module, data, verbose=False)
    create_trainer().fit(module.train(), data)
    tuned = to_model(data, module)
    assert tuned.classes == [*model.classes, "heat"]
    name = "preliminary.norm.running_mean"
    assert np.array_equal(tuned.classifier.tensors[name], model.classifier.tensors[name])
    assert tuned.predict(plant.make_run("heat", 40).assign(**{"FI-6": 400.0}))["label"].iloc[-1] == "heat"


def test_module_rejects_datamodule_with_other_scaling_or_tags(plant, data, runs):
    module = PreliminaryModule.for_data(data)
    for changes, message in ({"data.tags": plant.tags}, "scaled by other"), ({}, "takes the tags"):
        with pytest.raises(wcnn.WcnnError, match=message):
            create_trainer().test(module, PlantDataModule(data=runs, settings=plant.settings | changes))


def test_dataset_has_every_window_with_its_recording_and_time(plant):
    frames = plant.make_history()
    frames[1] = frames[1].drop(range(100, 200))  # A long gap makes two segments.
    settings = {"model.whiten": False, "split.test_files": ["frame 1", "frame 6"], "model.hard": ["noise"]}
    data = PlantDataModule(data=frames, settings=settings)
    dataset = data.get_dataset("test")
    windows, targets = map(torch.cat, zip(*DataLoader(dataset, batch_size=64)))
    assert len(windows) == len(dataset.table) == (100 - 49) + (300 - 49) + (500 - 49)
    assert [data.output_names[target] for target in targets] == dataset.table["label"].tolist()
    scored_windows = torch.cat([batch for batch, _ in data.test_dataloader()])
    assert torch.equal(windows[dataset.table["is_scored"].tolist()], scored_windows)
    for index in np.random.default_rng(0).integers(len(dataset), size=30):
        row = dataset.table.iloc[index]
        frame = frames[int(row["recording"].split()[1])].set_index("time").loc[: row["time"]]
        expected = data.front.scaled(torch.tensor(frame[plant.tags].tail(50).to_numpy()))
        torch.testing.assert_close(windows[index], expected, atol=1e-4, rtol=0)
        assert row["label"] == frame["label"].iloc[-1]
    assert set(data.for_stage("secondary").get_dataset("test").table["label"]) == {"normal"}
