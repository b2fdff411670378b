"""Reproduce the multi-scale paper's Table 3 on the classic TE files, and time the comparator.

WCNN_DATA=path/to/data python scripts/comparator_tables.py
"""

import time
import tracemalloc

import numpy as np
import pywt
from benchmarking import (
    CLASSIC_FAULTS,
    describe_hardware,
    format_mean,
    get_data_directory,
    measure_seconds,
    print_table,
)

import wcnn
from wcnn.comparator import MultiScaleMonitor, PCAMonitor, SFAMonitor
from wcnn.config import DataConfig
from wcnn.evaluation.metrics.literature import DetectionAccumulator
from wcnn.evaluation.metrics.row_masks import compute_row_minutes

TAGS = [f"xmeas_{i}" for i in range(1, 23)] + [f"xmv_{i}" for i in range(1, 12)]


def print_table_3(runs):
    """Print Table 3, and return the fitted multi-scale monitor."""
    train, held_out = runs["d00.dat"].values, runs["d00_te.dat"].values
    methods = {
        "PCA": PCAMonitor().fit(train),
        "SFA": SFAMonitor().fit(train),
        "Multi-scale": MultiScaleMonitor().fit(train).calibrate(held_out),
    }
    results = {name: DetectionAccumulator() for name in methods}
    for name, method in methods.items():
        for run in (runs[f"d{fault:02d}_te.dat"] for fault in CLASSIC_FAULTS):
            results[name].add_recording(
                method.score_samples(run.values), run.labels, compute_row_minutes(run)
            )
    rows = []
    for fault in CLASSIC_FAULTS:
        metrics = [result.compute_class_metrics(f"idv{fault}") for result in results.values()]
        cells = [f"{format_mean([row['latency']], 0)} / {row['flagged']:.1f}" for row in metrics]
        rows.append([fault, *cells])
    names = {
        "latency": "Mean latency, min",
        "detection_rate": "Detection rate, %",
        "far": "FAR, %",
        "missed": "Missed",
    }
    for key, name in names.items():
        rows.append([name, *(f"{result.compute_metrics()[key]:.3g}" for result in results.values())])
    print_table("Table 3: alarm latency in min / detection rate in %", ["Fault", *methods], rows)
    return methods["Multi-scale"]


def score_with_pywt(monitor, values):
    """Return the monitor's scores from a plain loop, which decomposes each window with PyWavelets."""
    detector = monitor.detector_
    scaled = (values - detector.bands.mean) / detector.bands.scale
    scores = []
    previous_low = None
    for end in range(monitor.window, len(values) + 1):
        packet = pywt.WaveletPacket(scaled[end - monitor.window : end], monitor.wavelet, "symmetric", axis=0)
        low, *high = (node.data[-1 - monitor.edge] for node in packet.get_level(monitor.level, "freq"))
        low_pair = np.array([low if previous_low is None else previous_low, low])
        statistics = [monitor.bands_[0].transform(low_pair)[1]]
        statistics += [model.transform(band[None])[0] for model, band in zip(monitor.bands_[1:], high)]
        standardized = (np.concatenate(statistics) - detector.statistic_means) / detector.statistic_stds
        scores.append(detector.sphere.compute_distances(standardized[None])[0] / detector.threshold)
        previous_low = low
    return np.array(scores[1:])


def print_speed(monitor, values):
    slow = measure_seconds(lambda: score_with_pywt(monitor, values))
    fast = measure_seconds(lambda: monitor.score_samples(values), 50)
    errors = score_with_pywt(monitor, values) - monitor.score_samples(values)[monitor.window :]
    timing = f"plain loop {slow * 1e3:.0f} ms, wcnn {fast * 1e3:.2f} ms"
    print(f"\nOne 960-sample file: {timing}, {slow / fast:.0f} times as fast.")
    print(f"The largest difference between their scores is {np.abs(errors).max():.0e}.")
    rows = np.random.default_rng(0).standard_normal((1_000_000, len(TAGS)), dtype=np.float32)
    tracemalloc.start()
    start_time = time.perf_counter()
    MultiScaleMonitor().fit(rows)
    elapsed, peak_mib = time.perf_counter() - start_time, tracemalloc.get_traced_memory()[1] / 2**20
    print(f"Fitting on a million rows: {elapsed:.1f} s, {peak_mib:.0f} MiB at the peak.")
    tracemalloc.stop()


if __name__ == "__main__":
    print(f"{describe_hardware()}.")
    classic = {run.name: run for run in wcnn.read(get_data_directory("te_braatz"), DataConfig(tags=TAGS))}
    print_speed(print_table_3(classic), classic["d05_te.dat"].values)
