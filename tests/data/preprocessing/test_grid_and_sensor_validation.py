"""Alignment to the time grid, and sensor validation."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from wcnn.data.array_operations import compute_ewma
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.preprocessing.sensor_validation import SensorValidator
from wcnn.data.preprocessing.time_grid import GAP, GridRule, TimeGrid


def align_times(seconds):
    seconds = np.array(seconds, dtype=float)
    return TimeGrid(60, 50, 5, GridRule()).align_samples(seconds[:, None], seconds).sample_indices.tolist()


def test_skipped_periods_become_gap_rows_and_late_samples_are_rejected():
    assert align_times([0, 60, 240, 240, 100, np.nan, 300]) == [0, 1, GAP, GAP, 2, 6]
    assert align_times([0, 1e9]) == [0, *[GAP] * 6, 1]


@pytest.mark.parametrize(("step", "on_period_count"), [(55, 99), (65, 99), (52, 10), (72, 10), (120, 10)])
def test_feed_has_same_period_tolerance_as_file(step, on_period_count):
    seconds = step * np.arange(99.0)
    rows = TimeGrid(60, 50, 5, GridRule()).align_samples(seconds[:, None], seconds)
    assert (rows.sample_indices != GAP).sum() - len(rows.off_period_rows) == on_period_count


def test_jitter_is_accepted():
    jitter = np.random.default_rng(0).uniform(-7, 7, 20_000)
    assert align_times(60 * np.arange(20_000) + jitter) == list(range(20_000))


@pytest.mark.parametrize("seed", range(3))
def test_forward_fill_matches_pandas_for_any_chunking(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(300, 3))
    values[rng.random(values.shape) < 0.5] = np.nan
    validator = SensorValidator(np.full(3, np.nan), max_fill_rows=2)
    parts = [validator.validate_rows(part) for part in np.split(values, np.unique(rng.integers(1, 300, 90)))]
    filled = np.vstack([np.where(part.is_failed, np.nan, part.values) for part in parts])
    np.testing.assert_array_equal(filled, pd.DataFrame(values).ffill(limit=2))


def test_stalled_historian_in_training_does_not_raise_frozen_threshold(plant):
    runs = [plant.make_run(seed=seed)[plant.tags].to_numpy(copy=True) for seed in range(3)]
    expected = SensorRanges.fit(runs, runs).max_flat_rows
    runs[0][100:400] = runs[0][100]
    np.testing.assert_allclose(
        SensorRanges.fit([*runs, runs[0][100:160]], runs).max_flat_rows, expected, atol=1
    )


@pytest.mark.parametrize("rate", [0.001, 0.25, 0.8])
def test_exponential_average_matches_scipy(rate):
    rows = np.random.default_rng(0).normal(size=(256, 3))
    expected, _ = lfilter([rate], [1, rate - 1], rows, axis=0, zi=np.full((1, 3), 7 * (1 - rate)))
    np.testing.assert_allclose(compute_ewma(rows, np.array(rate), np.full(3, 7.0)), expected, atol=1e-12)
