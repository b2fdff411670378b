"""The rules of a nonstationary plant: the swing chart's residual and the jump chart's Pareto tail."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from scipy.signal import lfilter

from wcnn.constants import DETECTOR_FIT
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.detectors.adaptive.estimator import AdaptiveMonitor
from wcnn.detectors.adaptive.parameters import Chart
from wcnn.serialization import pack_fields, restore_fields, unpack_fields

HISTORY_ROWS = 2500


def fit_detector(history, **constants):
    with patch.dict(vars(DETECTOR_FIT), constants):
        return AdaptiveMonitor().fit([history]).detector_


def compute_scores(detector, rows):
    return detector.create_tracker().update(rows, np.zeros(rows.shape, dtype=bool)).score


@pytest.fixture(scope="module")
def rows():
    """Six tags that follow one random walk, whose steps are five times their own noise."""
    rng = np.random.default_rng(0)
    load = lfilter([1], [1, -0.999], rng.normal(size=(HISTORY_ROWS + 1000, 1)), axis=0)
    return 100 + load + 0.2 * rng.normal(size=(len(load), 6))


@pytest.fixture(scope="module")
def detector(rows):
    detector = fit_detector(rows[:HISTORY_ROWS])
    assert not detector.is_stationary
    return detector


def keep_chart(detector, chart):
    thresholds = np.full(detector.parameters.thresholds.shape, np.inf)
    thresholds[chart] = detector.parameters.thresholds[chart]
    return AdaptiveDetector(replace(detector.parameters, thresholds=thresholds))


def test_swing_chart_detects_oscillation_amid_load_changes(rows, detector):
    live = rows[HISTORY_ROWS:].copy()
    live[500:650, 2] += 4 * np.sin(np.arange(150) / 3)
    scores = compute_scores(keep_chart(detector, Chart.SWING), live)
    assert scores[:500].max() < 1 < scores[500:650].max()
    univariate = fit_detector(rows[:HISTORY_ROWS], smooths_cross_residual=False)
    assert compute_scores(keep_chart(univariate, Chart.SWING), live).max() < 1


def test_heavy_tails_raise_only_jump_thresholds_and_trip_is_flagged(rows):
    history = rows[:HISTORY_ROWS] + 0.3 * np.random.default_rng(1).standard_t(2, (HISTORY_ROWS, 6))
    detector = fit_detector(history)
    thresholds = detector.parameters.thresholds
    untailed = fit_detector(history, jump_tail_gain=0.0).parameters.thresholds
    assert (thresholds[Chart.JUMP] > untailed[Chart.JUMP]).all()
    np.testing.assert_array_equal(thresholds[Chart.RELATION :], untailed[Chart.RELATION :])
    live = rows[HISTORY_ROWS:].copy()
    live[500:] -= 10 * np.ptp(history, axis=0)
    assert (compute_scores(keep_chart(detector, Chart.JUMP), live)[500:502] > 1).all()


@pytest.mark.parametrize("smooths_cross_residual", [True, False])
def test_stored_detector_and_state_continue_exactly(rows, smooths_cross_residual):
    """False gives the four residuals of an older model."""
    detector = fit_detector(rows[:HISTORY_ROWS], smooths_cross_residual=smooths_cross_residual)
    loaded = unpack_fields(AdaptiveDetector, pack_fields(detector))
    assert loaded.parameters.residual_count == 4 + smooths_cross_residual
    live = rows[HISTORY_ROWS:].copy()
    live[500:, 2] += 20
    missing = np.zeros(live.shape, dtype=bool)
    missing[300:330, 1] = True
    state, scores = pack_fields(loaded.create_tracker()), []
    for indices in np.array_split(np.arange(len(live)), 140):
        tracker = loaded.create_tracker()
        restore_fields(tracker, state)
        scores += tracker.update(live[indices], missing[indices]).score.tolist()
        state = pack_fields(tracker)
    np.testing.assert_allclose(scores, detector.create_tracker().update(live, missing).score, atol=1e-9)
