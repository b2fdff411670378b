"""Score the `detector` preset on real plants and the classic TE files, and count `r22`'s false alarms.

    WCNN_DATA=path/to/data python scripts/detection_benchmark.py [plants] [selection] [ablations] [classic]
        [bibmon] [r22]

The first three run all twelve tasks: the directories in plants/detection/. Each has Parquet
recordings and `folds.csv`, which gives each fold's `train`, `test` and `faulty` rows. A `faulty` recording is
a test recording with injected faults.
"""

import logging
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from benchmarking import (
    CLASSIC_FAULTS,
    QUIET,
    create_parser,
    describe_hardware,
    format_mean,
    get_data_directory,
    print_table,
    read_folds,
)
from detector_replay import RecordingReplay

import wcnn
from wcnn.constants import DETECTOR_FIT
from wcnn.data.array_operations import find_true_spans
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.detectors.adaptive.estimator import AdaptiveMonitor
from wcnn.detectors.adaptive.parameters import Chart
from wcnn.evaluation.metrics.row_masks import find_rising_edges
from wcnn.plants.simulation import get_or_simulate_runs
from wcnn.training.datamodules import PlantDataModule

GRACE_ROWS = 10  # rows after a fault in which an alarm still counts as a detection
RECOVERY_ROWS = 100  # rows after a fault that are not counted as normal

# The candidates of `selection`: each design, as changes to `DETECTOR_FIT`, at each `monitor.score_threshold`.
_OWN_SWING = {"smooths_cross_residual": False}
_NO_TAIL = {"jump_tail_gain": 0.0, "max_jump_ranges": 1.0}
DESIGNS = {"the default": {}, "own swing": _OWN_SWING, "no tail": _NO_TAIL, "both": _OWN_SWING | _NO_TAIL}
SCORE_THRESHOLDS = (0.9, 1.0, 1.1, 1.25, 1.5)
RELATED_TASKS = {"skab_all": "skab", "water_winter": "water"}  # Each pair is left out together.


def list_frames(fold, is_continuation):
    """Return each test frame and then its faulty copy, if any, with the count of leading rows to discard.

    If `is_continuation`, the test frames directly follow the first training frame.
    """
    frames = []
    for index, frame in enumerate(fold["test"]):
        warm_up = fold["train"][0] if is_continuation else frame[:0]
        frames.append((pd.concat([warm_up, frame], ignore_index=True), len(warm_up)))
        frames += [(faulty, 0) for faulty in fold["faulty"][index : index + 1]]
    return frames


def compute_masks(recording, alarm, start):
    """Return the alarm, fault and has-data masks from row `start`."""
    has_data = ~np.isnan(recording.values[start:]).all(axis=1)
    return alarm[start:], recording.labels[start:] != "normal", has_data


@dataclass
class DetectionAccumulator:
    """Accumulates one task's detections and false alarms over its folds."""

    detected: list = field(default_factory=list)
    normal_alarms: list = field(default_factory=list)
    false_alarm_count: int = 0
    alarms: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def add_fold(self, model, fold, is_continuation):
        """Score the monitor of `model` on a fold's test frames."""
        masks = []
        for frame, start in list_frames(fold, is_continuation):
            report = wcnn.evaluate(model, frame)
            masks.append(compute_masks(report.recordings[0], report.readings[0]["alarm"].to_numpy(), start))
        self.add_masks(masks, has_faulty_copies=bool(fold["faulty"]))

    def add_masks(self, masks, has_faulty_copies):
        """Add the output of `compute_masks` for each frame of `list_frames`."""
        masks = iter(masks)
        for alarm, fault, has_data in masks:
            is_raised = find_rising_edges(alarm)
            normal = has_data & ~fault
            for start, stop in find_true_spans(fault):
                self.detected.append(is_raised[start : stop + GRACE_ROWS].any())
                normal[stop : stop + RECOVERY_ROWS] = False
            self.normal_alarms.append(alarm[normal])
            self.false_alarm_count += is_raised[normal].sum()
            self.alarms.append(alarm)
            self.faults.append(fault)
            if has_faulty_copies:
                faulty_alarm, added, _ = next(masks)
                extra = faulty_alarm & ~alarm
                self.detected += [extra[start:stop].any() for start, stop in find_true_spans(added)]

    def compute_metrics(self):
        normal = np.concatenate(self.normal_alarms)
        alarm = np.concatenate(self.alarms)
        fault = np.concatenate(self.faults)
        detected_percent = 100 * np.mean(self.detected)
        in_alarm = 100 * normal.mean()
        per_10k = 1e4 * self.false_alarm_count / len(normal)
        return {
            "events": len(self.detected),
            "caught": detected_percent,
            "in_alarm": in_alarm,
            "per_10k": per_10k,
            "loss": 100 - detected_percent + in_alarm + per_10k,
            "f1": 2 * (alarm & fault).sum() / max(alarm.sum() + fault.sum(), 1),
            "far": 100 * alarm[~fault].mean(),
        }


def is_continued(task):
    """SKAB's protocol trains on the first rows of each run, and monitors the rest."""
    return task.name.startswith("skab")


def score_task(task):
    """Return the metrics of the `detector` preset."""
    accumulator = DetectionAccumulator()
    for fold in read_folds(task):
        accumulator.add_fold(wcnn.train("detector", fold["train"], QUIET), fold, is_continued(task))
    return accumulator.compute_metrics()


def replay_task(task, build_detectors, score_thresholds=(1.0,)):
    """Return metrics by (name, score threshold). `build_detectors(model, frames)` gives detectors by name."""
    accumulators = defaultdict(DetectionAccumulator)
    for fold in read_folds(task):
        model = wcnn.train("detector", fold["train"], QUIET)
        frames = list_frames(fold, is_continued(task))
        replays = [RecordingReplay(model, frame) for frame, _ in frames]
        for name, detector in build_detectors(model, fold["train"]).items():
            scores = [replay.compute_scores(detector) for replay in replays]
            for threshold in score_thresholds:
                masks = [
                    compute_masks(replay.recording, replay.compute_alarms(values, threshold), start)
                    for replay, values, (_, start) in zip(replays, scores, frames)
                ]
                accumulators[name, threshold].add_masks(masks, has_faulty_copies=bool(fold["faulty"]))
    return {key: accumulator.compute_metrics() for key, accumulator in accumulators.items()}


def fit_designs(model, frames):
    """Return a detector for each of `DESIGNS`."""
    history = PlantDataModule("detector", frames, QUIET).review.history
    detectors = {}
    for name, changes in DESIGNS.items():
        with patch.dict(vars(DETECTOR_FIT), changes):
            detectors[name] = AdaptiveMonitor(period=model.period).fit(history).detector_
    return detectors


def build_ablations(model, _frames):
    """Return the trained detector, and copies with one part disabled."""
    parameters = model.detector.parameters
    no_tags = np.zeros(len(parameters.watched), dtype=bool)
    changes = {"the default": {}, "fixed baselines": {"baseline_adapts": no_tags}}
    changes["fixed scales"] = {"scale_adapts": no_tags}
    for chart in Chart:
        thresholds = parameters.thresholds.copy()
        thresholds[chart] = np.inf
        changes[f"no {chart.name.lower().replace('_', ' ')}"] = {"thresholds": thresholds}
    return {name: AdaptiveDetector(replace(parameters, **change)) for name, change in changes.items()}


def select_leaving_out(losses):
    """Return each task's candidate with the lowest mean loss on the unrelated tasks.

    `losses` is a frame of candidates x tasks. A tie goes to the earlier candidate.
    """
    groups = losses.columns.map(lambda name: RELATED_TASKS.get(name, name))
    return {task: losses.loc[:, groups != group].mean(axis=1).idxmin() for task, group in zip(losses, groups)}


def list_tasks(args):
    return sorted((args.tasks or get_data_directory("plants/detection")).iterdir())


def run_plants(args):
    results = {task.name: score_task(task) for task in list_tasks(args)}
    keys = ("caught", "in_alarm", "per_10k", "loss")
    rows = [[name, row["events"], *(f"{row[key]:.1f}" for key in keys)] for name, row in results.items()]
    rows.append(["mean", "", *(f"{np.mean([row[key] for row in results.values()]):.1f}" for key in keys)])
    print_table("Detection", ["Task", "Faults", "Caught, %", "In alarm, %", "False alarms", "Loss"], rows)
    if "skab" in results:
        print(f"\nSKAB's protocol: F1 {results['skab']['f1']:.3f}, FAR {results['skab']['far']:.1f}%")


def print_losses(title, results):
    """Print the output of `replay_task` by task, and return the losses as candidates x tasks."""
    metrics = pd.DataFrame(results)
    losses = metrics.map(itemgetter("loss"))
    false_alarms = metrics.map(itemgetter("per_10k")).median(axis=1)
    rows = [
        [*key, *(f"{loss:.0f}" for loss in row), f"{row.mean():.1f}", f"{false_alarms[key]:.1f}"]
        for key, row in losses.iterrows()
    ]
    print_table(title, ["Detector", "Threshold", *results, "Mean", "Median false alarms"], rows)
    return losses


def run_selection(args):
    results = {task.name: replay_task(task, fit_designs, SCORE_THRESHOLDS) for task in list_tasks(args)}
    choices = select_leaving_out(print_losses("Loss of each candidate", results))
    chosen = pd.DataFrame({task: results[task][key] for task, key in choices.items()}).T[["per_10k", "loss"]]
    rows = [[task, *key, *chosen.loc[task].round(1)] for task, key in choices.items()]
    rows += [[name, "", "", *chosen.agg(name).round(1)] for name in ("mean", "median")]
    print_table("Chosen without the task", ["Task", "Detector", "Threshold", "False alarms", "Loss"], rows)


def run_ablations(args):
    results = {task.name: replay_task(task, build_ablations) for task in list_tasks(args)}
    print_losses("Loss without each part of the detector", results)


def run_classic(args):
    directory = get_data_directory("te_braatz")
    tests = [directory / f"d{fault:02d}_te.dat" for fault in CLASSIC_FAULTS]
    rows = []
    for preset in ("detector", "detector-paper"):
        model = wcnn.train(preset, [directory / "d00.dat", directory / "d00_te.dat"], QUIET)
        metrics = wcnn.evaluate(model, tests).measures
        flags = metrics["comparator"]
        cells = [format_mean([flags[key]]) for key in ("latency", "detection_rate", "far")]
        idv18 = metrics["classes"]["idv18"]["comparator"]["latency"]
        rows.append([f"`{preset}`", len(model.tags), *cells, flags["missed"], f"{idv18:.0f}"])
    header = ["Preset", "Tags", "Latency, min", "Detection, %", "FAR, %", "Missed", "IDV18's latency, min"]
    print_table("The classic TE files (simulated), 17 faults", header, rows)


def run_bibmon(args):
    """Print the alarms around the real fault in BibMon's plant, after its authors' training period."""
    (recording,) = wcnn.read(get_data_directory("bibmon_plant"))
    frame = recording.to_frame().set_index("time")
    model = wcnn.train("detector", frame["2017-12-24 12:00":"2018-01-01 00:00"], QUIET)
    readings = model.predict(frame["2017-12-31 18:00":])["2018-01-01 00:05":]
    rows = [
        [readings.index[start], readings.index[stop - 1], ", ".join(readings["tags"].iloc[start])]
        for start, stop in find_true_spans(readings["alarm"].to_numpy())
    ]
    print_table("BibMon's alarms (labeled fault: 2018-01-02, 06:00 to 09:00)", ["From", "To", "Tags"], rows)


def run_r22(args):
    """Print the metrics on new normal runs over the training loads, and on new runs of each fault."""
    model = wcnn.train("r22", settings=QUIET)
    with tempfile.TemporaryDirectory() as directory:
        runs = wcnn.simulate("r22", Path(directory, "normal"), runs=360, seed=3, faults=[])
        normal = wcnn.evaluate(model, runs).measures
    faults = wcnn.evaluate(model, get_or_simulate_runs("r22", runs=5, seed=2)).measures
    values = {
        "Weeks of normal operation": normal["normal_hours"] / 168,
        "False alarms a week": normal["false_alarms_per_week"],
        "Normal time in alarm, %": normal["normal_in_alarm"],
        "Window FDR": faults["mean_window_fdr"],
        "Online FDR": faults["mean_online_fdr"],
    }
    rows = [[name, f"{value:.2f}"] for name, value in values.items()]
    print_table("Simulated R-22-style data", ["Measure", "wcnn"], rows)


PARTS = {
    "plants": run_plants,
    "selection": run_selection,
    "ablations": run_ablations,
    "classic": run_classic,
    "bibmon": run_bibmon,
    "r22": run_r22,
}

if __name__ == "__main__":
    parser = create_parser(__doc__, PARTS)
    parser.add_argument("--tasks", type=Path, help="another directory of tasks")
    args = parser.parse_args()
    logging.getLogger("wcnn").setLevel(logging.ERROR)
    print(f"{describe_hardware()}.")
    for part in args.parts or PARTS:
        PARTS[part](args)
