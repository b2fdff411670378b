"""Tables of several runs, and the splits of published datasets."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn import WcnnError
from wcnn.cli import main
from wcnn.config import DataConfig


def make_runs(lengths, run="run_id", sample="sample", numbers=None):
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame(
            {
                run: number,
                sample: range(1, row_count + 1),
                "a": rng.random(row_count),
                "b": rng.random(row_count),
            }
        )
        for number, row_count in zip(numbers or range(1, 9), lengths)
    ]
    return pd.concat(frames, ignore_index=True)


@pytest.mark.parametrize(
    ("frame", "lengths"),
    [
        (make_runs([30, 12, 40]), [30, 12, 40]),
        (make_runs([30, 12, 40]).sort_values("sample", kind="stable"), [30, 12, 40]),
        (make_runs([30, 40], "Run", numbers=[0, 1]), [30, 40]),
        (make_runs([30, 35, 40, 45], numbers=[1, 2, 1, 2]), [30, 35, 40, 45]),
        (make_runs([130, 120], "engine", "cycle"), [130, 120]),
        (make_runs([30, 40], numbers=["x", "y"])[["a", "b", "sample", "run_id"]], [30, 40]),
    ],
)
def test_run_column_splits_table_and_is_not_tag(frame, lengths):
    frame.to_csv("a.csv", index=False)
    recordings = wcnn.read("a.csv")
    assert [(len(recording), recording.tags) for recording in recordings] == [
        (row_count, ["a", "b"]) for row_count in lengths
    ]
    assert len({recording.name for recording in recordings}) == len(lengths)


def test_binary_run_column_is_tag_unless_set_in_data_run():
    frame = make_runs([30, 40], "Run", numbers=[1, 0]).drop(columns="sample")
    assert [recording.tags for recording in wcnn.read(frame)] == [["Run", "a", "b"]]
    assert [len(recording) for recording in wcnn.read(frame, DataConfig(run="run"))] == [30, 40]
    with pytest.raises(WcnnError, match=r"no column batch.*data\.run"):
        wcnn.read(frame, DataConfig(run="batch"))


def test_run_column_in_data_tags_does_not_split_table():
    (recording,) = wcnn.read(make_runs([30, 40]), DataConfig(tags=["run_id", "a"]))
    assert recording.values.shape == (70, 2)


def make_rieth_table(sample_count, seed):
    """Return three runs per class. As in Rieth's tables, runs of one number are equal before the onset."""
    keys = ["faultNumber", "simulationRun", "sample"]
    frame = pd.MultiIndex.from_product(
        [[0, 1, 4], [1, 2, 3], range(1, sample_count + 1)], names=keys
    ).to_frame(False)
    noise = np.tile(np.random.default_rng(seed).normal(size=(3 * sample_count, 2)), (3, 1))
    fault = frame["faultNumber"] * (frame["sample"] > (160 if sample_count > 500 else 20))
    return frame.assign(xmeas_1=noise[:, 0] + fault, xmeas_2=noise[:, 1])


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("preset", ["plant", "te"])
def test_rieth_testing_runs_are_uncut_and_only_in_test_split(preset, folds):
    make_rieth_table(500, 0).to_parquet("TEP_Training.parquet")
    make_rieth_table(960, 1).to_parquet("TEP_Testing.parquet")
    dataset = wcnn.load_corpus(wcnn.load_config(preset), ".", folds=folds)
    assert [(recording.name[:11], len(recording)) for recording in dataset.recordings["test"]] == [
        ("TEP_Testing", 960)
    ] * 9
    non_test = dataset.recordings["train"] + dataset.recordings["validation"]
    assert {recording.name[:12] for recording in non_test} == {"TEP_Training"}
    with pytest.raises(WcnnError, match=r"Add the .*Training files"):
        wcnn.load_corpus(wcnn.load_config(preset), "TEP_Testing.parquet", folds=folds)


def test_rows_duplicated_in_test_files_are_dropped_from_training(plant):
    plant.make_run(rows=900).drop(columns="time").to_csv("a.csv", index=False)
    for name in ("normal", "leak"):
        overlapping = pd.concat([plant.make_run(rows=900)[:200], plant.make_run(name, seed=1)[200:]])
        overlapping.drop(columns="time").to_csv(f"test-{name}.csv", index=False)
    dataset = wcnn.load_corpus(wcnn.load_config(settings={"split.test_files": "test*"}), ".")
    assert [len(recording) for recording in dataset.recordings["test"]] == [500, 500]
    assert [len(recording) for recording in dataset.whole if recording.name == "a.csv"] == [700]


def test_classic_test_files_keep_normal_rows(get_public_data):
    files = [
        get_public_data("te_braatz") / f"d0{fault}{part}.dat" for fault in (0, 4, 5) for part in ("", "_te")
    ]
    dataset = wcnn.load_corpus(wcnn.load_config("te"), files)
    assert [int((recording.labels == "normal").sum()) for recording in dataset.recordings["test"]] == [
        960,
        160,
        160,
    ]


def test_untrainable_class_warning_names_missing_tag(plant, caplog):
    frames = plant.make_history() + [plant.make_run("heat", seed).drop(columns="FI-6") for seed in range(2)]
    assert "heat" not in wcnn.load_corpus(wcnn.load_config(), frames).classes
    assert "lack FI-6: add that, or list it in data.ignore" in caplog.text
    assert "heat" in wcnn.load_corpus(wcnn.load_config(settings={"data.ignore": "FI-6"}), frames).classes


def test_inspect_prints_any_tag_in_any_output_encoding(monkeypatch):
    Path("a.csv").write_text("ΔP-3,b\n1,2\n3,5\n", encoding="utf-8")
    output = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    with pytest.raises(SystemExit) as exit_info:
        main(["inspect", "a.csv"])
    assert exit_info.value.code == 0
    assert rb"\u0394P-3" in output.buffer.getvalue()
