"""Data leakage that could inflate test metrics: shared rows, shared noise and mismatched scaling."""

from pathlib import Path

import lightning
import pytest
import torch

import wcnn
from wcnn.training import PlantDataModule, PreliminaryModule, SecondaryModule
from wcnn.training.train import _describe_shared_noise

NOISE_HEADING = "Test rows that share noise with training, %"


def make_trainer():
    options = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **options)


def count_training_rows(config, dataset):
    return {"rows": sum(map(len, dataset.whole)), "folds": len(dataset.folds)}


def shift_levels(plant, frame, fraction):
    return frame.assign(**{tag: frame[tag] * (1 + fraction) for tag in plant.tags})


@pytest.fixture(scope="module")
def one_seed_history(plant):
    """Five runs of each class that differ only in their set points."""
    classes = ["normal", "leak", "noise"]
    return [shift_levels(plant, plant.make_run(name), 3e-4 * load) for name in classes for load in range(5)]


def test_compare_drops_test_rows_from_training(plant, history):
    rounded_part = plant.make_run("leak", 2)[100:].round(dict.fromkeys(plant.tags, 1)).drop(columns="time")
    for test, expected in (
        (history / "run7.csv", 7000),
        (rounded_part, 7100),
        (plant.make_run("leak", 9), 7500),
    ):
        (run,) = wcnn.compare("plant", history, 1, test=test, trial=count_training_rows).runs["plant"]
        assert run["rows"] == expected
        assert "shared_noise_percent" not in run
    with pytest.raises(wcnn.WcnnError, match="also in the test data"):
        wcnn.compare("plant", history, 1, test=history, trial=count_training_rows)


@pytest.mark.parametrize("step", [1, -1])
def test_cross_validation_is_independent_of_config_order(plant, step):
    configs = [("plant", "plant"), ("svm", wcnn.load_config("plant", {"model.rival": "svm"}))]
    runs = wcnn.compare(dict(configs[::step]), plant.make_history(), 1, trial=count_training_rows).runs
    assert (runs["plant"][0]["folds"], runs["svm"][0]["folds"]) == (3, 0)


def test_compare_tables_report_shared_noise(one_seed_history, caplog):
    settings = {"split.cross_validate": False}
    for _ in range(2):  # The second call reads the stored result.
        comparison = wcnn.compare("plant", one_seed_history, 1, settings, trial=count_training_rows)
        assert comparison.to_frame({"Rows": "rows"})[NOISE_HEADING].item() > 95
    for text in (repr(comparison), comparison.to_csv(), comparison.to_markdown(), comparison.to_latex()):
        assert "share noise with training" in text
    assert "the test figures are too optimistic" in caplog.text


def test_training_prints_and_stores_shared_noise(cli, plant, one_seed_history):
    Path("runs").mkdir()
    for index, frame in enumerate(one_seed_history):
        frame.to_parquet(f"runs/{index}.parquet")
    result = cli("train", "--data", "runs", "--out", "model", *plant.options)
    assert result.code == 0, result.err
    for message, split in zip(wcnn.load("model").summary["findings"], ["test", "validation"]):
        assert f"of the {split} rows share their noise" in message
        assert message in result.out


def test_folds_report_shared_noise(one_seed_history):
    dataset = wcnn.load_corpus(wcnn.load_config(), one_seed_history, folds=True)
    messages = _describe_shared_noise(dataset, has_test=False)
    assert "of the out-of-fold rows share their noise" in messages[0]


def test_independent_runs_report_no_shared_noise(model):
    assert not any("share their noise" in message for message in model.summary["findings"])


@pytest.fixture(scope="module")
def data(plant):
    return PlantDataModule("plant", plant.make_history(), plant.settings)


@pytest.fixture(scope="module")
def checkpoint(data, tmp_path_factory):
    torch.manual_seed(0)
    trainer = make_trainer()
    trainer.fit(PreliminaryModule(list(data.shape), data.output_names, data.settings.model_dump()), data)
    path = tmp_path_factory.mktemp("checkpoint") / "first.ckpt"
    trainer.save_checkpoint(path)
    return path


@pytest.fixture
def module(checkpoint):
    return PreliminaryModule.load_from_checkpoint(checkpoint, weights_only=True)


def test_datamodule_with_other_scaling_is_rejected(plant, module, checkpoint):
    frames = [shift_levels(plant, frame, 0.2) for frame in plant.make_history()]
    other = PlantDataModule("plant", frames, plant.settings)
    for run_loop in (make_trainer().test, make_trainer().validate, make_trainer().predict):
        with pytest.raises(wcnn.WcnnError, match=r"scaled by other normal rows.*from_module"):
            run_loop(module, datamodule=other)
    with pytest.raises(wcnn.WcnnError, match="scaled by other normal rows"):
        make_trainer().test(PreliminaryModule.for_data(other), other, ckpt_path=checkpoint)


@pytest.mark.parametrize("names", [{"FI-1": "FI-9"}, {"FI-1": "FI-6", "FI-6": "FI-1"}])
def test_datamodule_with_other_tags_is_rejected(plant, module, names):
    other = PlantDataModule(
        "plant", [frame.rename(columns=names) for frame in plant.make_history()], plant.settings
    )
    for run_loop in (make_trainer().test, make_trainer().fit):
        with pytest.raises(wcnn.WcnnError, match="takes the tags"):
            run_loop(module, other)


def test_from_module_applies_training_scaling(plant, data, module):
    frames = [recording.to_frame() for recording in data.corpus.recordings["test"]]
    reordered = [frame[frame.columns[::-1]].assign(extra=1.5) for frame in frames]
    (expected,) = make_trainer().test(module, data, verbose=False)
    (actual,) = make_trainer().test(module, PlantDataModule.from_module(module, reordered), verbose=False)
    assert actual == pytest.approx(expected)

    # A normal run at the level of a leak would read as normal if it set the scaling.
    normal = plant.make_run(seed=9)
    lowered = PlantDataModule.from_module(module, normal.assign(**{"LI-4": normal["LI-4"] - 10}))
    (scores,) = make_trainer().test(module, lowered, verbose=False)
    assert scores["preliminary/test_fdr"] < 10 < 90 < expected["preliminary/test_fdr"]


def test_from_module_keeps_secondary_classes(plant, data, caplog):
    secondary = SecondaryModule.for_data(data.for_stage("secondary"))
    other = PlantDataModule.from_module(secondary, [plant.make_run("noise", 9), plant.make_run("heat", 9)])
    (scores,) = make_trainer().test(secondary, other, verbose=False)
    assert {key for key in scores if "_fdr/" in key} == {
        f"secondary_test_fdr/{n}" for n in ("normal", "noise")
    }
    assert "no class heat" in caplog.text


def test_from_module_rejects_missing_tag_other_period_and_short_data(plant, module):
    run = plant.make_run()
    for frame, message in ((run.drop(columns="LI-4"), "LI-4"), (run[::2], "120 s"), (run[:20], "no window")):
        with pytest.raises(wcnn.WcnnError, match=message):
            PlantDataModule.from_module(module, frame)


def test_checkpoint_without_input_spec_loads_and_requires_it(data, checkpoint):
    stored = torch.load(checkpoint, weights_only=True)
    del stored["wcnn_input_spec"]
    torch.save(stored, "old.ckpt")
    module = PreliminaryModule.load_from_checkpoint("old.ckpt")
    with pytest.raises(wcnn.WcnnError, match=r"module\.input_spec = "):
        make_trainer().test(module, data)
    module.input_spec = data.get_input_spec()
    assert make_trainer().test(module, data, verbose=False)[0]["preliminary/test_fdr"] > 90
