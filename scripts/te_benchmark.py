"""Benchmark the default model on simulated Tennessee Eastman runs: baselines, ablations and unseen faults.

Everything trains on the `te` preset's split and is tested on new runs at nine other set points.
MiniRocket needs the extra `bench`.

    python scripts/te_benchmark.py [default] [rivals] [ablations] [unknown]
"""

import time
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import rivals
from benchmarking import QUIET, create_parser, describe_hardware, format_mean, print_table

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.evaluation.comparison import Comparison
from wcnn.plants.simulation import get_or_simulate_runs

ABLATIONS = {
    "no whitened errors": {"model.whiten": False},
    "no wavelet layer": {"model.preliminary.wavelet": None, "model.secondary.wavelet": None},
    "no second stage": {"model.hard": []},
    "no convolutions along time": {
        "model.preliminary.layers": "Mix(64)-FC(192)",
        "model.secondary.layers": "Mix(12)-FC(64)",
    },
    "no onset windows": {"model.preliminary.onset_share": 0, "model.secondary.onset_share": 0},
    "no blending": {"model.preliminary.blend": 0, "model.secondary.blend": 0},
    "no evidence over time": {"monitor.evidence": False},
}
ROOT_CAUSE_TAGS = {"idv4": "xmv_10", "idv6": "xmeas_1 xmv_3"}  # the reactor cooling water valve; the A feed
FAULTS = [f"idv{i}" for i in range(1, 21)]


@cache
def read_test_runs():
    return wcnn.read(get_or_simulate_runs("te", runs=9, seed=2, loads=(0.965, 1.035)))


def select_every_third_run():
    return [run for run in read_test_runs() if Path(run.name).stem.endswith(("_01", "_04", "_07"))]


def count_first_tags(report):
    """Count how often each tag ranks first in an alarm's first 50 readings, for each root-cause fault."""
    counts = {fault: Counter() for fault in ROOT_CAUSE_TAGS}
    for run, readings in zip(report.recordings, report.readings):
        if run.labels[-1] in ROOT_CAUSE_TAGS:
            in_alarm = readings["tags"][readings["alarm"] & (run.labels != "normal")]
            counts[run.labels[-1]].update(tags[0] for tags in in_alarm[:50])
    return counts


def run_trial(config, dataset):
    """Train and test a model. Also return the first tags and, for seed 0, the ablations' baseline."""
    start_time = time.perf_counter()
    model = wcnn.train(config, dataset, test=False)
    seconds = time.perf_counter() - start_time
    report = wcnn.evaluate(model, read_test_runs())
    return report.measures | {
        "training_seconds": seconds,
        "weights": model.weights,
        "hard": model.hard,
        "first_tags": count_first_tags(report),
        "third": None if config.seed else wcnn.evaluate(model, select_every_third_run()).measures,
    }


def average_without_idv15(result, key):
    return np.mean([row[key] for name, row in result["classes"].items() if name != "idv15"])


def compute_median_delay(result):
    """Return the median of the faults' diagnosis delays. A fault with a missed run counts as infinite."""
    faults = [row for name, row in result["classes"].items() if name != "normal"]
    return np.median([np.inf if row["missed_diagnosis"] else row["diagnosis_delay"] for row in faults])


WINDOW_METRICS = {
    "Window FDR without IDV15": lambda result: average_without_idv15(result, "window_fdr"),
    "Window FDR, all 21": "mean_window_fdr",
    "Normal recall": "normal_recall",
}
METRICS = WINDOW_METRICS | {
    "Online FDR without IDV15": lambda result: average_without_idv15(result, "online_fdr"),
    "False alarms a week": "false_alarms_per_week",
    "IDV4 diagnosis, min": lambda result: result["classes"]["idv4"]["diagnosis_delay"],
    "Median diagnosis, min": compute_median_delay,
}
EXTRA_METRICS = {
    "Online FDR, all 21": "mean_online_fdr",
    "Hours of normal operation": "normal_hours",
    "Calibration error, points": "calibration_error",
    "Weights": "weights",
    "Training and calibration, s": "training_seconds",
}


def compare_on_test_runs(configs, seeds, settings):
    return wcnn.compare(configs, seeds=seeds, settings=settings, test=read_test_runs(), trial=run_trial)


def print_classes(results):
    rows = []
    for name in results[0]["classes"]:
        seed_rows = [result["classes"][name] for result in results]
        keys = ("window_fdr", "online_fdr", "detection_delay", "diagnosis_delay")
        cells = [format_mean([row[key] for row in seed_rows]) for key in keys]
        missed = sum(row["missed_diagnosis"] for row in seed_rows)
        episodes = sum(row["episodes"] for row in seed_rows)
        rows.append([name, *cells, f"{missed} of {episodes}"])
    header = ["Class", "Window FDR", "Online FDR", "Detection, min", "Diagnosis, min", "Runs missed"]
    print_table("Each class", header, rows)


def run_default(seeds, settings):
    comparison = compare_on_test_runs({"default": "te"}, seeds, settings)
    cells = comparison.table(METRICS | EXTRA_METRICS).loc["default"]
    print_table(f"The default model, {seeds} seeds", ["Measure", "Mean ± standard deviation"], cells.items())

    results = comparison.runs["default"]
    print_classes(results)
    print("\nHard faults:", [result["hard"] for result in results])
    for fault, tags in ROOT_CAUSE_TAGS.items():
        counts = sum((Counter(result["first_tags"][fault]) for result in results), Counter())
        fraction = sum(counts[tag] for tag in tags.split()) / counts.total()
        print(f"{fault}: the first tag is among {tags} in {fraction:.0%} of each alarm's first 50 readings")


def run_baselines(seeds, settings):
    runs = {}
    for name, (fit, changes) in rivals.BASELINES.items():
        configs = {name: wcnn.load_config("te", rivals.PLAIN_INPUT | changes)}
        trial = rivals.create_trial(fit, read_test_runs())
        runs |= wcnn.compare(configs, None, seeds, settings, test=read_test_runs(), trial=trial).runs
    print(f"\nBaseline models, {seeds} seeds\n")
    print(Comparison(runs).to_markdown(WINDOW_METRICS | {"Training, s": "training_seconds"}, digits=1))


def run_ablations(seeds, settings):
    (baseline,) = compare_on_test_runs({"default": "te"}, 1, settings).runs["default"]
    configs = {name: wcnn.load_config("te", changes) for name, changes in ABLATIONS.items()}
    ablated = wcnn.compare(configs, seeds=1, settings=settings, test=select_every_third_run())
    comparison = Comparison({"the default": [baseline["third"] | {"seed": 0}], **ablated.runs})
    print("\nAblations: seed 0, every third fresh run\n")
    print(comparison.to_markdown(METRICS))


def run_winner(seeds, settings, config):
    comparison = compare_on_test_runs({"default": "te", Path(config).stem: config}, seeds, settings)
    print(f"\nA search's winner, {seeds} seed(s)\n")
    print(comparison.to_markdown(METRICS))


def run_unknown(seeds, settings):
    dataset = wcnn.load_corpus(wcnn.load_config("te", settings))
    recordings = [run for runs in dataset.recordings.values() for run in runs]
    results = {}
    for fault in FAULTS:
        # Train as if the fault's runs had never been recorded.
        known = [run for run in recordings if run.labels[-1] != fault]
        unseen = [run for run in read_test_runs() if run.labels[-1] == fault]
        (result,) = wcnn.compare({fault: "te"}, known, 1, settings, test=unseen).runs[fault]
        results[fault] = result["classes"][fault]

    keys = ("alarm_share", "unknown_share")
    rows = [[fault, *(format_mean([row[key]]) for key in keys)] for fault, row in results.items()]
    alarmed = [row for row in results.values() if row["alarm_rows"]]
    weights = [row["alarm_rows"] for row in alarmed]
    pooled = np.average([row["unknown_share"] for row in alarmed], weights=weights)
    header = ["Fault", "Rows in alarm, %", "Of those, unknown, %"]
    print_table("Each fault left out in turn", header, [*rows, ["all", "", f"{pooled:.1f}"]])


PARTS = {"default": run_default, "rivals": run_baselines, "ablations": run_ablations, "unknown": run_unknown}


def main():
    parser = create_parser(__doc__, PARTS, seed_count=3)
    parser.add_argument("--keep", default="lightning_logs/te-benchmark", help="directory for cached results")
    parser.add_argument("--winner", help="a config from a search, to compare with the default instead")
    args = parser.parse_args()
    settings = QUIET | {"trainer.logs": args.keep} | parse_settings(args.set)
    print(f"Simulated data. {describe_hardware()}.")
    if args.winner:
        run_winner(args.seeds, settings, args.winner)
    for part in args.parts or ([] if args.winner else PARTS):
        PARTS[part](args.seeds, settings)


if __name__ == "__main__":
    main()
