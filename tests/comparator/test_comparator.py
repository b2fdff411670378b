"""The multi-scale detector and its components, against independent implementations."""

import tracemalloc

import numpy as np
import pytest
import pywt
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.decomposition import PCA

import wcnn
from wcnn.comparator import SVDD, MultiScaleMonitor, PCAMonitor, SFAMonitor
from wcnn.comparator.packets import build_band_filters
from wcnn.config import DataConfig
from wcnn.data import running_moments
from wcnn.data.array_operations import make_sliding_windows
from wcnn.evaluation.metrics.literature import DetectionAccumulator
from wcnn.evaluation.metrics.row_masks import compute_row_minutes


def generate_rows(row_count, seed=0, tag_count=6):
    """Return autocorrelated Gaussian rows, mixed across the tags."""
    mixing = np.random.default_rng(99).normal(size=(tag_count, tag_count))
    noise = np.random.default_rng(seed).normal(size=(row_count, tag_count))
    return lfilter([1], [1, -0.6], noise, axis=0) @ mixing + 100


def test_pca_matches_scikit_learn():
    train, held_out = generate_rows(500), generate_rows(50, 1)
    standardized = (held_out - train.mean(0)) / train.std(0, ddof=1)
    oracle = PCA(0.85).fit((train - train.mean(0)) / train.std(0, ddof=1))
    scores = oracle.transform(standardized)
    expected = [
        (scores**2 / oracle.explained_variance_).sum(1),
        ((standardized - oracle.inverse_transform(scores)) ** 2).sum(1),
    ]
    np.testing.assert_allclose(PCAMonitor().fit(train).transform(held_out).T, expected, rtol=1e-8)


@pytest.mark.parametrize("method", [PCAMonitor, SFAMonitor])
def test_control_limits_flag_one_percent_of_gaussian_data(method):
    monitor = method().fit(generate_rows(20_000))
    statistics = monitor.transform(generate_rows(50_000, 1))
    rates = (statistics > monitor.limits_).mean(0)[statistics.any(axis=0)]
    np.testing.assert_allclose(rates, 0.01, atol=0.005)


@pytest.mark.parametrize(
    ("wavelet", "level", "edge"), [("db4", 2, 1), ("db4", 2, 0), ("sym3", 3, 2), ("haar", 1, 0)]
)
def test_band_filters_match_pywavelets(wavelet, level, edge):
    rows = generate_rows(70)
    filters = build_band_filters(60, wavelet, level, edge)
    actual = filters @ make_sliding_windows(rows, filters.shape[1])
    for lag in range(10):
        packet = pywt.WaveletPacket(rows[10 - lag : 70 - lag, 2], wavelet, "symmetric")
        expected = [node.data[-1 - edge] for node in packet.get_level(level, "freq")]
        np.testing.assert_allclose(actual[-1 - lag, :, 2], expected, atol=1e-9)


def test_sfa_unmixes_signals_of_known_slowness():
    frequencies = np.array([0.01, 0.1, 0.5, 2.0])
    sources = np.sin(np.arange(20_000)[:, None] * frequencies)
    mixed = sources @ np.random.default_rng(0).normal(size=(4, 4))
    sfa = SFAMonitor().fit(mixed)
    features = (mixed - sfa.mean_) @ sfa.projection_
    np.testing.assert_allclose(np.abs(np.corrcoef(features.T, sources.T)[:4, 4:]), np.eye(4), atol=0.01)
    np.testing.assert_allclose(sfa.slowness_, 2 - 2 * np.cos(frequencies), rtol=0.02)
    np.testing.assert_allclose(sfa.transform(mixed).mean(0), [3, 1, 3, 1], rtol=0.01)


def test_svdd_matches_quadratic_program():
    points, held_out = np.random.default_rng(0).normal(size=(2, 40, 3))
    kernel, slack = np.exp(-0.2 * cdist(points, points, "sqeuclidean")), 1 / (0.2 * 40)
    a = minimize(
        lambda a: a @ kernel @ a,
        np.full(40, 1 / 40),
        jac=lambda a: 2 * kernel @ a,
        bounds=[(0, slack)] * 40,
        constraints={"type": "eq", "fun": lambda a: a.sum() - 1},
        tol=1e-14,
        options={"maxiter": 1000},
    ).x

    def compute_distances(x):
        return np.sqrt(1 - 2 * np.exp(-0.2 * cdist(x, points, "sqeuclidean")) @ a + a @ kernel @ a)

    svdd = SVDD(nu=0.2, gamma=0.2).fit(points)
    np.testing.assert_allclose(svdd.score_samples(held_out), compute_distances(held_out), atol=1e-4)
    np.testing.assert_allclose(
        compute_distances(points[(a > 1e-4) & (a < slack - 1e-4)]), svdd.radius_, atol=1e-4
    )


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_calibrated_threshold_gives_requested_false_alarm_rate(rate):
    monitor = (
        MultiScaleMonitor(false_alarm_rate=rate).fit(generate_rows(3000)).calibrate(generate_rows(20_000, 1))
    )
    assert np.mean(monitor.score_samples(generate_rows(20_000, 2)) > 1) == pytest.approx(rate, rel=0.35)


def test_scores_do_not_depend_on_blocks(monkeypatch):
    monitor = MultiScaleMonitor().fit(generate_rows(1500))
    expected = monitor.score_samples(generate_rows(900, 1))
    monkeypatch.setattr(running_moments, "BLOCK_VALUES", 1)
    np.testing.assert_allclose(
        clone(monitor).fit(generate_rows(1500)).score_samples(generate_rows(900, 1)), expected, atol=1e-5
    )


def test_statistics_match_per_band_monitors():
    monitor = MultiScaleMonitor().fit(generate_rows(1500))
    bands = monitor.detector_.bands
    coefficients = bands.filters @ make_sliding_windows(
        (generate_rows(99, 1) - bands.mean) / bands.scale, monitor.memory
    )
    expected = np.hstack([band.transform(coefficients[:, i]) for i, band in enumerate(monitor.bands_)])
    np.testing.assert_allclose(
        monitor.transform(generate_rows(99, 1))[monitor.memory :], expected[1:], atol=1e-9
    )


def test_unbounded_score_flags_same_rows_and_ranks_faulty_tag_first():
    monitor = MultiScaleMonitor().fit(generate_rows(1500)).calibrate(generate_rows(1500, 1))
    rows = generate_rows(900, 2)
    rows[600:, 4] += np.repeat([10, 100, 1000], 100)
    scores = monitor.detector_.create_tracker().update(rows, np.zeros(rows.shape, dtype=bool))
    np.testing.assert_array_equal(scores.score[40:] > 1, monitor.score_samples(rows)[40:] > 1)
    assert 1 < scores.score[699] < scores.score[799] / 5 < scores.score[899] / 25
    assert set(scores.explain().contributions[840:].argmax(axis=1)) == {4}


def test_constant_and_duplicated_tags_are_flagged_only_after_change():
    def generate_degenerate_rows(seed):
        rows = generate_rows(2000, seed)
        return np.c_[rows, np.full(2000, 72.3), rows[:, 0]]

    monitor = MultiScaleMonitor().fit(generate_degenerate_rows(0)).calibrate(generate_degenerate_rows(1))
    assert np.mean(monitor.score_samples(generate_degenerate_rows(2)) > 1) < 0.04
    for tag in (6, 7):
        moved = generate_degenerate_rows(2)
        moved[1000:, tag] += 1
        assert (monitor.score_samples(moved)[1020:] > 1).all()


@pytest.mark.parametrize("stopped_rows", [30, 1000])
def test_stop_in_calibration_rows_keeps_sensitivity(stopped_rows):
    held_out = generate_rows(1000, 1)
    held_out[-stopped_rows:] = 0
    monitor = MultiScaleMonitor().fit(generate_rows(1000)).calibrate(held_out)
    assert (monitor.score_samples(generate_rows(100, 2) + 20)[40:] > 1).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (generate_rows(80, tag_count=100), "Too little"),
        (generate_rows(10), "Too little"),
        (np.ones((300, 3)), "No tag varies"),
        (generate_rows(99) * np.nan, "missing"),
    ],
)
def test_unusable_data_raises(rows, message):
    with pytest.raises(wcnn.WcnnError, match=message):
        MultiScaleMonitor().fit(rows)


def test_fit_does_not_copy_data():
    rows = generate_rows(600_000, tag_count=20).astype(np.float32)
    MultiScaleMonitor().fit(rows[:500])
    tracemalloc.start()
    MultiScaleMonitor().fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * 2**20  # The four bands of all rows would take 366 MiB.


def test_te_benchmark_matches_paper(get_public_data):
    tags = [f"xmeas_{i}" for i in range(1, 23)] + [f"xmv_{i}" for i in range(1, 12)]
    runs = {run.name: run for run in wcnn.read(get_public_data("te_braatz"), DataConfig(tags=tags))}
    monitor = MultiScaleMonitor().fit(runs["d00.dat"].values).calibrate(runs["d00_te.dat"].values)
    detection = DetectionAccumulator()
    for run in (runs[f"d{i:02d}_te.dat"] for i in range(1, 21) if i not in (3, 9, 15)):
        detection.add_recording(monitor.score_samples(run.values), run.labels, compute_row_minutes(run))
    result = detection.compute_metrics()
    assert result["latency"] <= 37
    assert result["far"] <= 2
    assert result["detection_rate"] >= 97
    assert result["missed"] == 0
