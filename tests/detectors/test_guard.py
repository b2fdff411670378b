"""The guard's thresholds, on noise-free levels."""

import numpy as np
import pytest

from wcnn.constants import GuardConstants
from wcnn.detectors.guard import Guard, GuardTracker


def find_flags(levels, is_stationary):
    """Return whether one tag is flagged at the end of each (level, row count) pair."""
    tracker = GuardTracker(
        Guard(GuardConstants(), np.array([5.0]), np.array([2.0]), is_stationary), on_delay=2
    )
    flags = []
    for level, row_count in levels:
        rows = np.full((row_count, 1), 5 + 2 * np.nan_to_num(level, nan=18))
        ratios = tracker.update(rows, np.full(rows.shape, np.isnan(level)))
        flags.append(int(ratios is not None and ratios[-1, 0] > 1))
    return flags


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([(16, 500), (18, 9), (18, 1)], [0, 0, 1]),
        ([(-18, 5000), (-9, 100), (-8, 1), (-16, 100)], [1, 1, 0, 0]),
        ([(18, 5), (np.nan, 100), (18, 5), (np.nan, 100)], [0, 0, 1, 1]),
    ],
    ids=["threshold", "hysteresis", "holes"],
)
def test_flag_on_stationary_plant(levels, expected):
    assert find_flags(levels, is_stationary=True) == expected


def test_nonstationary_plant_accepts_level_until_it_doubles_or_returns():
    levels = [(20, 30), (20, 10), (39, 100), (41, 15), (41, 100), (0, 30), (20, 15)]
    assert find_flags(levels, is_stationary=False) == [1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("peak", [25, 100])
def test_earlier_excursion_does_not_raise_threshold_of_drifted_tag(peak):
    levels = [(peak, 60), (13, 100), (20, 15)]
    assert find_flags(levels, is_stationary=False) == [0, 0, 1]
