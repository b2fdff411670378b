from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.config import SplitConfig
from wcnn.data.preprocessing.segments import split_into_segments
from wcnn.data.recording import Recording
from wcnn.data.splitting import split_holdout


@pytest.mark.parametrize("seed", range(30))
def test_splits_are_separated_by_one_window(seed):
    rng, recordings = np.random.default_rng(seed), []
    for i in range(rng.integers(1, 8)):
        span_count = rng.integers(1, 9)
        labels = np.repeat(
            rng.choice(["normal", "normal", "a", "b"], span_count), rng.integers(20, 900, span_count)
        ).astype(object)
        recordings.append(
            Recording(str(i), ["row"], np.arange(len(labels), dtype=np.float32)[:, None], labels)
        )
    splits = split_holdout(recordings, SplitConfig(seed=seed), 50)
    segments = [segment for split in splits.values() for segment in split]
    for first, second in combinations(segments, 2):
        gap = max(first.values[0, 0] - second.values[-1, 0], second.values[0, 0] - first.values[-1, 0])
        assert first.name != second.name or gap > 50
    faults = {label for recording in recordings for label in recording.labels} - {"normal"}
    assert {label for segment in splits["train"] for label in segment.labels} >= faults


def test_holdout_is_stratified_without_cutting_recordings(plant):
    dataset = wcnn.load_corpus(wcnn.load_config(), plant.make_history())
    for name, expected_count in {"train": 3, "validation": 1, "test": 1}.items():
        assert Counter((recording.labels[-1], len(recording)) for recording in dataset.recordings[name]) == {
            (label, 500): expected_count for label in dataset.classes
        }


def test_single_episode_onset_is_in_training_split(plant):
    dataset = wcnn.load_corpus(wcnn.load_config(), plant.make_run("leak", rows=2000, onset=1000))
    assert [list(dict.fromkeys(segment.classes)) for segment in dataset.segments["train"]] == [[0, 1]]
    assert all(
        {int(segment.classes[0]) for segment in dataset.segments[name]} == {0, 1}
        for name in ("validation", "test")
    )


def test_short_gaps_are_forward_filled_and_long_gaps_split_segments():
    frame = pd.DataFrame(
        {"time": pd.date_range("2026-01-01", periods=60, freq="min"), "a": np.arange(60) * 2.5}
    )
    frame.loc[[10, *range(45, 52)], "a"] = np.nan
    (recording,) = wcnn.read(frame.drop([5, 6, *range(20, 30)]))
    segments, notes = split_into_segments(recording, ["a"], ["normal"], window_size=50, max_fill_rows=5)
    assert [(segment.values[:, 0] / 2.5).tolist() for segment in segments] == [
        [0, 1, 2, 3, 4, 4, 4, 7, 8, 9, 9, *range(11, 20)],
        [*range(30, 45), *[44] * 5],
        list(range(52, 60)),
    ]
    assert sorted((+notes).values()) == [1, 2, 8]


def test_tags_match_by_name_and_unusable_tags_are_dropped(plant, caplog):
    frames = [
        frame.assign(failed=np.nan, trip=(frame["label"] != "normal") * 1) for frame in plant.make_history()
    ]
    reference = wcnn.load_corpus(wcnn.load_config(), plant.make_history())
    frames[3:] = [frame[frame.columns[::-1]].rename(columns=str.lower) for frame in frames[3:]]
    assert wcnn.load_corpus(wcnn.load_config(), frames).digest() == reference.digest()
    assert "leak the label" in caplog.text


def test_invalid_data_error_names_cause(plant):
    with pytest.raises(wcnn.WcnnError, match="Too little normal data"):
        wcnn.train("plant", plant.make_run(rows=100))
    with pytest.raises(wcnn.WcnnError, match="Too little normal data"):
        wcnn.load_corpus(wcnn.load_config(), plant.make_run("leak", onset=60))
    with pytest.raises(wcnn.WcnnError, match=r"every 60 s .* every 120 s"):
        wcnn.load_corpus(wcnn.load_config(), [plant.make_run(), plant.make_run()[::2]])
    with pytest.raises(wcnn.WcnnError, match="No recording has a column fault"):
        wcnn.load_corpus(wcnn.load_config(settings={"data.label": "fault"}), plant.make_run())


def test_overlapping_exports_give_disjoint_splits(plant):
    frame = plant.make_run(rows=6000)
    dataset = wcnn.load_corpus(wcnn.load_config(), [frame[i : i + 1500] for i in range(0, 4501, 750)])
    times = [
        time
        for recordings in dataset.recordings.values()
        for recording in recordings
        for time in recording.time
    ]
    # The exports are joined into one recording, and each of its two cuts drops one window.
    assert len(times) == len(set(times)) == 6000 - 2 * 50


@pytest.mark.parametrize(("value", "row_count"), [(999, 1), (32767, 20)])
def test_spike_in_normal_data_does_not_inflate_std(plant, value, row_count):
    frame = plant.make_run(rows=6000)
    frame.loc[3000 : 2999 + row_count, "LI-4"] = value
    assert np.vstack(wcnn.load_corpus(wcnn.load_config(), frame).normal("train"))[:, 3].std() < 3
    assert frame["LI-4"].max() == value


def test_load_corpus_accepts_preset_name_or_path(plant, tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text("base: plant\ndata:\n  ignore: FI-6\n")
    assert wcnn.load_corpus("plant", plant.make_history()).tags == plant.tags
    assert wcnn.load_corpus(path, plant.make_history()).tags == [tag for tag in plant.tags if tag != "FI-6"]
    with pytest.raises(wcnn.WcnnError, match="neither a YAML config nor a preset"):
        wcnn.load_corpus("plnat", plant.make_history())


@pytest.mark.parametrize("key", ["split.test_files", "split.validation_files"])
def test_unmatched_split_pattern_warns_unless_set_by_preset(plant, caplog, key):
    wcnn.load_corpus(wcnn.load_config("te", {key: ["frame 0", "run9.csv"]}), plant.make_history())
    (warning,) = [message for message in caplog.messages if "matches none" in message]
    assert warning.startswith(f"{key}: run9.csv matches none of frame 0, frame 1")
