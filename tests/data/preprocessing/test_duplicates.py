"""No two splits share a row, whatever the precision and the timestamps of its copies."""

import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import wcnn
from wcnn.data.preprocessing.duplicates import find_duplicate_rows
from wcnn.data.recording import Recording

PRECISIONS = {
    "exact": lambda values: values,
    "2 decimals": lambda values: values.round(2),
    "1 decimal": lambda values: values.round(1),
    "integers": lambda values: values.round(),
    "truncated": lambda values: np.trunc(values * 100) / 100,
    "4 digits": lambda values: np.vectorize(lambda value: float(f"{value:.4g}"))(values),
    "float16": lambda values: values.astype(np.float16).astype(float),
}


def generate_values(rng, row_count, tag_count=6, autocorrelation=0.0):
    noise = lfilter(
        [np.sqrt(1 - autocorrelation**2)],
        [1, -autocorrelation],
        rng.normal(size=(row_count, tag_count)),
        axis=0,
    )
    return noise * 2 + 37.3 * np.arange(tag_count)


def make_recording(values, start="2026-01-01", label="normal"):
    time = start and pd.date_range(start, periods=len(values), freq="min")
    tags = [f"T{index}" for index in range(values.shape[1])]
    labels = np.full(len(values), label, dtype=object)
    return Recording("run", tags, values.astype(np.float32), labels, time, 60.0)


def count_duplicates(recordings):
    return [int(mask.sum()) for mask in find_duplicate_rows(recordings)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("seed", range(6))
def test_partial_copy_is_found_at_any_precision_and_time(precision, seed):
    rng = np.random.default_rng(seed)
    tag_count, autocorrelation = rng.integers(3, 20), rng.choice([0, 0.9, 0.99])
    original, other, before, after = (generate_values(rng, 600, tag_count, autocorrelation) for _ in range(4))
    first, length = rng.integers(0, 400), rng.integers(100, 200)
    copy = PRECISIONS[precision](np.vstack([before, original[first : first + length], after]))
    start = [None, "2026-01-01", "2031-05-05 01:00"][seed % 3]
    masks = find_duplicate_rows(
        [make_recording(original), make_recording(other), make_recording(copy, start)]
    )
    assert not masks[0].any() and not masks[1].any()
    np.testing.assert_array_equal(np.flatnonzero(masks[2]), 600 + np.arange(length))


@pytest.mark.parametrize("precision", ["exact", "1 decimal", "integers"])
@pytest.mark.parametrize("tag_count", [1, 2, 8])
@pytest.mark.parametrize("autocorrelation", [0, 0.999])
def test_independent_runs_with_equal_timestamps_are_kept(precision, tag_count, autocorrelation):
    rng = np.random.default_rng(tag_count)
    runs = [PRECISIONS[precision](generate_values(rng, 1000, tag_count, autocorrelation)) for _ in range(20)]
    assert not any(count_duplicates(list(map(make_recording, runs))))


def test_digital_tags_and_shutdowns_are_not_duplicates():
    rng = np.random.default_rng(0)
    digital = [rng.integers(0, 2, (2000, 2)) for _ in range(10)]
    assert not any(count_duplicates(list(map(make_recording, digital))))
    stopped = [generate_values(rng, 600) for _ in range(3)]
    for values in stopped:
        values[200:400] = 0
    assert not any(count_duplicates(list(map(make_recording, stopped))))


def test_copy_with_other_tags_missing_values_and_skipped_rows_is_found():
    rng = np.random.default_rng(0)
    values = generate_values(rng, 800)
    copy = make_recording(np.where(rng.random(values.shape) < 0.02, np.nan, values.round(2)))
    copy = replace(copy, tags=["t4", "t0", "t2", "t1"], values=copy.values[:, [4, 0, 2, 1]])
    gapped = copy[rng.random(800) > 0.1]
    assert count_duplicates([make_recording(values), gapped]) == [0, len(gapped)]
    assert count_duplicates([make_recording(values), replace(copy, time=None)]) == [0, 800]


def test_only_first_copy_is_kept_across_and_within_recordings():
    values = generate_values(np.random.default_rng(0), 300)
    copies = [PRECISIONS[name](values) for name in ("1 decimal", "exact", "2 decimals", "exact", "1 decimal")]
    assert count_duplicates([make_recording(copy, None) for copy in copies]) == [0, 300, 300, 300, 300]
    (mask,) = find_duplicate_rows([make_recording(np.vstack(copies))])
    np.testing.assert_array_equal(mask, np.arange(1500) >= 300)


@pytest.mark.parametrize("overlap", [1, 3, 20])
def test_overlap_shorter_than_window_is_found(overlap):
    recording = make_recording(generate_values(np.random.default_rng(0), 400))
    second = recording[200 - overlap :]
    second = replace(second, values=second.values.round(2))
    assert count_duplicates([recording[:200], second]) == [0, overlap]


def test_rows_that_fill_outage_or_add_fault_are_kept():
    values = generate_values(np.random.default_rng(0), 600)
    with_outage = values.copy()
    with_outage[200:400] = np.nan
    assert count_duplicates([make_recording(with_outage), make_recording(values)]) == [0, 400]
    stuck = make_recording(values)
    stuck.values[300:, 5], stuck.labels[300:] = 190, "stuck"
    assert count_duplicates([make_recording(values), stuck]) == [0, 300]


def test_memory_grows_linearly_with_row_count():
    def measure_peak(run_count):
        rng = np.random.default_rng(0)
        runs = [make_recording(generate_values(rng, 200)) for _ in range(run_count)]
        tracemalloc.start()
        assert sum(count_duplicates(runs + runs)) == 200 * run_count
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    assert measure_peak(200) < 10 * measure_peak(25)


def get_row_keys(recordings):
    return {row.tobytes() for recording in recordings for row in recording.values}


@pytest.mark.parametrize("has_folds", [False, True])
@pytest.mark.parametrize("times", ["equal", "shifted", "absent"])
def test_splits_and_folds_keep_precise_labeled_copy_once(plant, has_folds, times):
    frames = plant.make_history()
    copies = [frame.round(dict.fromkeys(plant.tags, 1)) for frame in frames]
    copies[::2] = [copy.drop(columns="label") for copy in copies[::2]]
    if times == "shifted":
        copies = [copy.assign(time=copy["time"] + pd.Timedelta(days=9)) for copy in copies]
    elif times == "absent":
        copies = [copy.drop(columns="time") for copy in copies]
    config = wcnn.load_config()
    dataset = wcnn.load_corpus(config, copies + frames, folds=has_folds)
    assert dataset.digest() == wcnn.load_corpus(config, frames, folds=has_folds).digest()
    assert bool(dataset.folds) == has_folds
    for part in (dataset, *dataset.folds):
        for first, second in combinations(map(get_row_keys, part.recordings.values()), 2):
            assert not first & second


def test_named_test_file_rows_are_dropped_from_training(plant):
    history = plant.make_run(rows=3000)
    config = wcnn.load_config("detector", {"split.test_files": ["frame 1"]})
    dataset = wcnn.load_corpus(config, [history, history[1000:1500].round(dict.fromkeys(plant.tags, 1))])
    assert sum(map(len, dataset.recordings["test"])) == 500
    assert sum(map(len, dataset.whole)) == 3000
