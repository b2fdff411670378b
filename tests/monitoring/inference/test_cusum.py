import numpy as np
import pytest
from scipy.signal import lfilter

from wcnn.monitoring.inference.alarm_delay import AlarmDelay
from wcnn.monitoring.inference.cusum import Cusum, CusumRule


def compute_labels(thresholds, rows, boundaries=(), onset_rows=None):
    cusum = Cusum(CusumRule(thresholds, np.zeros(len(thresholds)), onset_rows=onset_rows))
    return np.concatenate([cusum.update(chunk)[0] for chunk in np.split(rows, boundaries)])


@pytest.mark.parametrize("onset_rows", [None, 30])
@pytest.mark.parametrize("seed", range(5))
def test_cusum_matches_reference_recursion_for_any_chunking(seed, onset_rows):
    rng = np.random.default_rng(seed)
    log_probabilities = lfilter([2], [1, -0.95], rng.normal(size=(2000, 4)), axis=0)
    thresholds = np.array([10, 10, 25, 60.0])
    label, age, sums, expected = 0, 0, np.zeros(4), []
    for row in log_probabilities:
        floors = np.full(4, -200 * (label > 0))
        if age < (onset_rows or 0):
            floors[1:] = 0
        sums = np.maximum(sums + np.clip(row - row[label], -10, 10) - 0.5, floors)
        age += 1
        if (sums >= thresholds).any():
            label, age, sums = (sums - thresholds).argmax(), 0, np.zeros(4)
        expected.append(label)
    assert len(set(expected)) == 4
    assert (
        compute_labels(
            thresholds, log_probabilities, np.unique(rng.integers(1, 2000, 100 * seed)), onset_rows
        ).tolist()
        == expected
    )


def test_labels_are_independent_of_chunking_with_long_onset():
    log_probabilities = np.array([[-9.0, 0, -5]] * 700 + [[-9.0, -5, 0]] * 100)
    expected = compute_labels(np.full(3, 10.0), log_probabilities, onset_rows=600)
    assert (expected == 2).argmax() > 730
    assert (
        compute_labels(np.full(3, 10.0), log_probabilities, range(1, 800), onset_rows=600).tolist()
        == expected.tolist()
    )


def test_wrong_initial_label_is_corrected_quickly_during_onset():
    log_probabilities = np.array([[-9.0, 0, -5]] * 20 + [[-9.0, -5, 0]] * 40)
    assert (compute_labels(np.full(3, 10.0), log_probabilities, onset_rows=50) == 2).argmax() == 22
    assert (compute_labels(np.full(3, 10.0), log_probabilities) == 2).argmax() > 40


@pytest.mark.parametrize(
    ("log_odds", "expected_index"),
    [([50] * 9, 1), ([1.0] * 99, 19), ([50] + [-5] * 9, None), ([0.4] * 999, None)],
)
def test_detection_delay_depends_on_log_odds(log_odds, expected_index):
    labels = compute_labels(np.full(2, 10.0), np.c_[np.zeros(len(log_odds)), log_odds])
    assert (labels.argmax() if labels.any() else None) == expected_index


def test_alarm_applies_on_delay_and_off_delay():
    alarm = AlarmDelay(on_delay=2, off_delay=3)
    assert "".join(str(int(alarm.update(code == "x"))) for code in "x.xx..x...x") == "00011111100"
