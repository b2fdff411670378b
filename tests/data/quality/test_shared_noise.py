"""Held-out runs that share a noise seed with training runs are reported, and no others."""

import numpy as np
import pandas as pd
import pytest

import wcnn
from wcnn.data.quality.shared_noise import find_shared_noise


def check_frames(train, held_out):
    recordings = wcnn.read([*train, *held_out])
    return find_shared_noise([(recordings[: len(train)], recordings[len(train) :])])


def test_simulated_runs_are_reported_only_with_equal_seeds():
    train = [wcnn.simulate_run("r22", 4, 0.96, run=run) for run in range(2)]
    same_seed, other_seed = (wcnn.simulate_run("r22", 4, 1.04, run=run) for run in (1, 2))
    shared = check_frames(train, [other_seed, same_seed])
    assert shared == (pytest.approx(50, abs=3), "frame 3", "frame 1")
    assert check_frames(train, [other_seed]) is None


@pytest.mark.parametrize("tag_count", [1, 3, 30])
@pytest.mark.parametrize("seed", range(3))
def test_noise_is_found_despite_different_level_gain_fault_and_start(tag_count, seed):
    rng = np.random.default_rng(seed)
    runs = rng.normal(size=(6, 600, tag_count))
    changed = 1.3 * runs[2] + 7 + 0.1 * rng.normal(size=runs[2].shape)
    changed[300:, 0] += np.linspace(5, 30, 300)
    train = [pd.DataFrame(run).add_prefix("T") for run in runs[:5]]
    shared = check_frames(train, [pd.DataFrame(changed[rng.integers(100) :]).add_prefix("T")])
    assert shared.percent > 80
    assert shared.train == "frame 2"
    assert check_frames(train, [pd.DataFrame(runs[5]).add_prefix("T")]) is None


@pytest.mark.parametrize("period", [7, 60, 240])
def test_periodic_process_is_not_reported(period):
    rng = np.random.default_rng(period)
    cycles = np.tile(rng.normal(size=(period, 6)), (1000 // period, 1))
    runs = [pd.DataFrame(cycles + 0.1 * rng.normal(size=cycles.shape)).add_prefix("T") for _ in range(4)]
    assert check_frames(runs[:3], runs[3:]) is None


def test_constant_and_tiny_recordings_are_not_reported(plant):
    constant = pd.DataFrame(np.ones((200, 2))).add_prefix("T")
    assert check_frames([constant], [constant]) is None
    assert check_frames([plant.make_run(rows=2)], [plant.make_run(seed=1, rows=1)]) is None
