from collections import Counter

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.config import SplitConfig
from wcnn.data.preprocessing.segments import find_observable_rows
from wcnn.data.splitting import should_cross_validate, split_folds, split_holdout


def collect_row_keys(recordings):
    return {(recording.name, time) for recording in recordings for time in recording.time}


def test_each_episode_is_held_out_uncut_exactly_once(plant):
    recordings = wcnn.read([plant.make_run(fault, seed) for fault in ("leak", "noise") for seed in range(3)])
    folds = split_folds(recordings, SplitConfig(), 50)
    held_out = [recording.name for fold in folds for recording in fold["validation"]]
    assert sorted(held_out) == sorted(recording.name for recording in recordings)
    for fold in folds:
        assert Counter(recording.labels[-1] for recording in fold["train"]) == {"leak": 2, "noise": 2}
        assert {len(recording) for recording in fold["train"] + fold["validation"]} == {500}


def test_single_episode_is_cut_by_time_with_gap_in_every_fold(plant):
    recordings = wcnn.read(plant.make_run("leak", rows=1200, onset=600))
    for fold in split_folds(recordings, SplitConfig(), 50):
        train, validation = (
            np.concatenate([recording.time for recording in fold[name]]) for name in ("train", "validation")
        )
        assert np.abs(train[:, None] - validation).min() > np.timedelta64(50, "m")
        for segments in (fold["train"], fold["validation"]):
            assert {label for segment in segments for label in segment.labels} == {"normal", "leak"}


@pytest.mark.parametrize(
    ("run_count", "settings", "expected"),
    [
        (2, {}, True),
        (10, {}, False),
        (10, {"split.test_files": "frame 0"}, True),
        (10, {"split.cross_validate": True}, True),
        (2, {"split.cross_validate": False}, False),
        (2, {"split.validation_files": "frame 1"}, False),
        (2, {"split.test": 0.3}, False),
        (2, {"split.test": 0}, True),
        (2, {"model.rival": "svm"}, False),
        (2, {"model.cnn": False}, False),
    ],
)
def test_cross_validation_applies_to_few_episodes_unless_overridden(plant, run_count, settings, expected):
    recordings = wcnn.read([plant.make_run("leak", seed) for seed in range(run_count)])
    assert should_cross_validate(recordings, wcnn.load_config(settings=settings)) == expected


def test_dataset_with_folds_trains_on_all_except_test_files(plant):
    config = wcnn.load_config(settings={"split.test_files": "frame 2"})
    dataset = wcnn.load_corpus(config, [plant.make_run("leak", seed) for seed in range(3)], folds=True)
    row_counts = [sum(map(len, dataset.segments[name])) for name in ("train", "validation", "test")]
    assert row_counts == [1000, 0, 500]
    assert [rows.any() for rows in dataset.learnable] == [True, True, False]
    for fold in dataset.folds:
        assert not collect_row_keys(fold.recordings["train"]) & collect_row_keys(
            fold.recordings["validation"]
        )
        assert "frame 2" not in {recording.name for split in fold.recordings.values() for recording in split}


def test_second_half_of_short_fault_is_observable():
    classes = np.repeat([0, 1, 0, 2], [6, 4, 3, 7])
    assert np.flatnonzero(find_observable_rows(classes, 5)).tolist() == [4, 5, 8, 9, 17, 18, 19]


def split_hourly(frame, overlap=0):
    return [frame[start : start + 60 + overlap] for start in range(0, len(frame) - overlap, 60)]


@pytest.mark.parametrize("overlap", [0, 1])
def test_contiguous_files_give_same_dataset_as_single_file(plant, overlap):
    frame = plant.make_run("leak", rows=6000, onset=5000)
    parts = split_hourly(frame, overlap)[::-1]
    parts[3] = parts[3][parts[3].columns[::-1]]
    config = wcnn.load_config()
    assert wcnn.load_corpus(config, parts).digest() == wcnn.load_corpus(config, frame).digest()


def test_files_are_not_joined_across_gaps_named_splits_or_parallel_units(plant):
    def load_lengths(frames, settings=None):
        return [
            len(recording)
            for recording in wcnn.load_corpus(wcnn.load_config(settings=settings), frames).whole
        ]

    frame, parallel_unit = plant.make_run(rows=2000), plant.make_run(seed=1, rows=2000)
    assert load_lengths([frame[:1000], frame[1003:]]) == [1997]
    assert load_lengths([frame[:1000], frame[1000:]], {"data.join": False}) == [1000, 1000]
    assert load_lengths([frame[:1000], frame[1100:]]) == [1000, 900]
    assert load_lengths([frame[:1500], frame[1500:]], {"split.test_files": "frame 1"}) == [1500, 500]
    assert (
        load_lengths([frame[:1000], frame[1000:], parallel_unit[:1000], parallel_unit[1000:]]) == [1000] * 4
    )


def test_contiguous_files_are_evaluated_as_single_recording(model, plant):
    frame = plant.make_run("leak", 30, rows=600)
    (readings,) = wcnn.evaluate(model, split_hourly(frame)).readings
    pd.testing.assert_frame_equal(readings, wcnn.evaluate(model, frame).readings[0])


@pytest.mark.parametrize("episode_count", [1, 3, 4, 5, 9])
@pytest.mark.parametrize("seed", range(3))
def test_holdout_without_validation_does_not_test_on_the_validation_rows(plant, episode_count, seed):
    runs = [plant.make_run("leak", index, rows=1600, onset=800) for index in range(episode_count)]
    recordings, settings = wcnn.read(runs), SplitConfig(seed=seed)
    validation = split_holdout(recordings, settings, 50)["validation"]
    splits = split_holdout(recordings, settings, 50, has_validation=False)
    assert validation and splits["test"] and not splits["validation"]
    assert not collect_row_keys(validation) & collect_row_keys(splits["test"])


@pytest.mark.parametrize(
    ("normal_lengths", "onsets"),
    [([200], [0, 0]), ([100, 100], [0, 0]), ([150, 50], [0, 0]), ([], [100, 0]), ([100], [100])],
)
def test_folds_validate_on_normal_rows_when_there_are_only_200(plant, normal_lengths, onsets):
    frames = [plant.make_run("normal", seed, rows=length) for seed, length in enumerate(normal_lengths)]
    for fault in ["leak", "noise"][: len(onsets)]:
        frames += [plant.make_run(fault, seed, onset=onset) for seed, onset in enumerate(onsets)]
    fold = wcnn.load_corpus("plant", frames, folds=True).folds[0]
    training, validation = (np.vstack(fold.normal(split)) for split in ("train", "validation"))
    assert min(len(training), len(validation)) >= 50
    assert not set(map(tuple, training)) & set(map(tuple, validation))
