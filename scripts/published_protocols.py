"""Evaluate wcnn under published protocols on Tennessee Eastman, next to the published results.

    WCNN_DATA=path/to/data python scripts/published_protocols.py [wu-zhao] [reinartz] [rieth] [detection]

Only the window and the split differ from the presets' settings. The first two parts simulate their runs once,
and the others read the classic files. `--training-runs 80 --test-runs 20` is Reinartz's set at its full size.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from benchmarking import QUIET, create_parser, describe_hardware, get_data_directory, print_table

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.evaluation.comparison import Comparison
from wcnn.plants import te
from wcnn.plants.simulation import get_or_simulate_runs

PERIOD = 180
NOMINAL_LOADS = (1.0, 1.0)
FAULTS = range(1, 21)
VALVES = {"valves open": te.DEFAULT_VALVES[1], "valves shut": te.Valves(steam=0, recycle=0)}
HARD_FAULTS = (3, 9, 15, 21)  # Studies of detection often leave these out.
NO_TEST_SPLIT = {"split.test": 0, "split.test_files": []}


def create_mean_metric(faults, get_rate):
    """Return a function that averages `get_rate(class metrics)` over `faults`."""
    return lambda metrics: np.mean([get_rate(metrics["classes"][f"idv{fault}"]) for fault in faults])


def create_tpr_metric(faults):
    return create_mean_metric(faults, lambda row: row["tpr"])


def create_detection_metric(faults):
    return create_mean_metric(faults, lambda row: row["comparator"]["flagged"])


def compute_accuracy(metrics):
    classes = metrics["classes"].values()
    return np.average([row["tpr"] for row in classes], weights=[row["windows"] for row in classes])


class Protocol(NamedTuple):
    """A protocol's metrics by column, and the published rows. None marks a value that a paper omits."""

    title: str
    columns: dict
    published: dict


# Wu and Zhao (2021), Tables 14 and 16. The means over faults are those of their rows.
WU_ZHAO = Protocol(
    "Mode 1 (simulated), by the protocol of Wu and Zhao (2021)",
    {
        "Mean FDR, faults 1-20": create_tpr_metric(FAULTS),
        "Normal": "normal_recall",
        "Accuracy (ACR)": compute_accuracy,
        **{f"IDV{fault}": create_tpr_metric([fault]) for fault in (3, 9, 15, 16)},
    },
    {
        "PTCN": [89.1, 99.2, 93.9, 88.0, 66.0, 0.4, 96.9],
        "DCNN, trained again on PTCN's data": [None, None, 93.1, None, None, None, None],
        "DCNN, on its own data": [88.2, 97.8, None, 91.7, 58.4, 28.0, 44.2],
        "BiGRU, on its own data": [92.1, 96.9, None, 93.5, 80.7, 54.1, 78.8],
    },
)
FDDBENCHMARK = {
    "Mean TPR, faults 1-20": create_tpr_metric(FAULTS),
    "Detection TPR": "detection_tpr",
    "Detection FPR": "detection_fpr",
    "CDR": "cdr",
    "ADD, samples": "add",
    "Runs never detected": "add_missed",
}
# Golyadkin, Pozdnyakov, Zhukov and Makarov (2023), Tables 9 and 8. They give rates to two decimals.
REINARTZ = Protocol(
    "Mode 1 (simulated) with 28 faults, by FDDBenchmark's protocol for Reinartz's set",
    FDDBENCHMARK,
    {
        "GRU, 1 run a fault": [80.4, 83, 11, 88, 59.8, None],
        "SensorSCAN, 1 labelled run a fault": [90.4, 92, 9, 95, 35.5, None],
        "GRU, 80 runs a fault": [95.7, 94, 5, 97, 31.0, None],
    },
)
RIETH = Protocol(
    "The classic files (simulated), by FDDBenchmark's protocol for Rieth's set",
    FDDBENCHMARK,
    {
        "GRU, 1 run a fault": [71.5, 85, 21, 84, 30.8, None],
        "SensorSCAN, 1 labelled run a fault": [80.3, 89, 19, 89, 17.5, None],
        "GRU, all runs": [80.3, 87, 16, 92, 16.7, None],
    },
)
# Wang and others (2024), Table I, which gives no false alarm rates. The means of 17 are those of its rows.
DETECTION = Protocol(
    "Detection on the classic files (simulated)",
    {
        "Detection rate, 21 faults": create_detection_metric(range(1, 22)),
        "Without IDV3, 9, 15 and 21": create_detection_metric(
            [fault for fault in range(1, 22) if fault not in HARD_FAULTS]
        ),
        "FAR": lambda metrics: metrics["comparator"]["far"],
    },
    {
        "PCA, Q": [68.7, 80.5, None],
        "DPCA, Q": [63.4, 75.7, None],
        "Kernel PCA, Q": [74.3, 87.7, None],
        "Kernel ICA, T2": [73.1, 85.8, None],
        "ICL-OD": [84.6, 90.2, None],
    },
)


def print_protocol(protocol, runs, deviations):
    measured = Comparison(runs).table(protocol.columns, digits=1)
    rows = [[name, *cells] for name, cells in measured.iterrows()]
    for name, values in protocol.published.items():
        rows.append([f"{name} (published)", *("" if value is None else value for value in values)])
    print_table(protocol.title, ["Method", *protocol.columns], rows)
    print(f"\nDepartures: {deviations}")


def predict_windows(model, test):
    """Return the target and both predictions for each test window. The target is its last sample's label."""
    report = wcnn.evaluate(model, test)
    parts = []
    for run, (recording, readings) in enumerate(zip(report.recordings, report.readings)):
        part = pd.DataFrame({"run": run, "target": recording.labels, "window": readings["window_label"]})
        part["online"] = readings["label"].mask(readings["status"] == "unknown", "unknown")
        parts.append(part[readings["status"] != "warming_up"])
    return pd.concat(parts)


def run_diagnosis(args, training, test, settings, *, include_lead_in=True):
    """Return each seed's metrics for both predictions. The lead-in is a faulty run's normal windows."""

    def score_all_windows(config, dataset):
        rows = predict_windows(wcnn.train(config, dataset, test=False), test)
        if not include_lead_in:
            is_last_class = rows["target"] == rows.groupby("run")["target"].transform("last")
            rows = rows[is_last_class]
        score = partial(wcnn.score, rows["target"], runs=rows["run"], period=PERIOD)
        return {name: score(rows[name]) for name in ("window", "online")}

    settings = NO_TEST_SPLIT | settings | args.settings
    comparison = wcnn.compare("te-mode1", training, args.seeds, settings, test=test, trial=score_all_windows)
    (results,) = comparison.runs.values()
    titles = {"window": "wcnn, `window_label`", "online": "wcnn, `label` (it also uses earlier samples)"}
    return {title: [run[key] | {"seed": run["seed"]} for run in results] for key, title in titles.items()}


def list_simulated_files(normal_hours, fault_hours, runs, faults, valves, seed=0):
    """Return the run files of `faults` in mode 1 at nominal load, or the normal runs if it is empty."""
    plant = te.plant(1, te.Schedule(PERIOD, normal_hours, fault_hours), valves)
    directory = get_or_simulate_runs(plant, runs, seed, NOMINAL_LOADS, faults)
    return sorted(directory.glob("idv*.parquet" if faults else "normal*.parquet"))


def run_wu_zhao(args):
    runs = {}
    for name, valves in VALVES.items():
        files = list_simulated_files(8, 20, 10, FAULTS, valves) + list_simulated_files(375, 0, 10, [], valves)
        test = [file for file in files if file.stem.endswith(("_02", "_07"))]
        training = [file for file in files if file not in test]
        results = run_diagnosis(args, training, test, {"model.window": 20}, include_lead_in=False)
        runs |= {f"{title}, {name}": seeds for title, seeds in results.items()}
    deviations = (
        "the runs are simulated here, and not in Simulink; the published runs' valve positions are unknown; "
        "the 3,750 normal hours are ten runs, and not one; "
        "two of the eight training runs serve for validation; the faulty runs' first 8 h are trained on too; "
        "a normal run's first windows, in the monitor's warm-up, are not scored."
    )
    print_protocol(WU_ZHAO, runs, deviations)


def run_reinartz(args):
    faults = range(1, 29)
    training = list_simulated_files(30, 70, args.training_runs, faults, VALVES["valves shut"])
    test = list_simulated_files(30, 70, args.test_runs, faults, VALVES["valves shut"], seed=1)
    runs = run_diagnosis(args, training, test, {"model.window": 100, "split.validation_files": []})
    deviations = (
        "the runs are simulated here, and are not Reinartz's; "
        f"each fault has {args.training_runs} training run(s), "
        f"and {args.test_runs} test run(s) for the paper's 20."
    )
    print_protocol(REINARTZ, runs, deviations)


def list_classic_files(faults, suffix=""):
    return [get_data_directory("te_braatz") / f"d{fault:02d}{suffix}.dat" for fault in faults]


def run_rieth(args):
    training, test = list_classic_files([0, *FAULTS]), list_classic_files([0, *FAULTS], "_te")
    runs = run_diagnosis(args, training, test, {"model.window": 100})
    deviations = (
        "Rieth's set repeats the classic files' simulation with other seeds; "
        "here each class has one training run, normal too, and one test run for the paper's 500."
    )
    print_protocol(RIETH, runs, deviations)


def run_detection(args):
    normal = list_classic_files([0]) + list_classic_files([0], "_te")
    test = list_classic_files(range(1, 22), "_te")
    runs = {}
    # Each has its own split, and neither draws random numbers.
    for preset in ("detector", "detector-paper"):
        runs |= wcnn.compare({f"wcnn, `{preset}`": preset}, normal, 1, args.settings, test=test).runs
    deviations = (
        "both normal files are learned from; `detector-paper` has 33 tags; "
        "the FAR is that of the test files' first 160 rows."
    )
    print_protocol(DETECTION, runs, deviations)


PARTS = {"wu-zhao": run_wu_zhao, "reinartz": run_reinartz, "rieth": run_rieth, "detection": run_detection}


def main():
    parser = create_parser(__doc__, PARTS, seed_count=1)
    parser.add_argument("--training-runs", type=int, default=1, help="per fault, in the part reinartz")
    parser.add_argument("--test-runs", type=int, default=2, help="per fault, in the part reinartz")
    parser.add_argument("--keep", default="lightning_logs/published", help="the directory for cached results")
    args = parser.parse_args()
    args.settings = QUIET | {"trainer.logs": args.keep} | parse_settings(args.set)
    print(f"{args.seeds} seed(s). {describe_hardware()}.")
    for part in args.parts or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
