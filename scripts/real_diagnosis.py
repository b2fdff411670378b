"""Score the default model with few episodes: three real plants, the classic TE files, and failed sensors.

    WCNN_DATA=path/to/data python scripts/real_diagnosis.py [plants] [ablations] [classic] [unseen] [dead]

A task under plants/diagnosis/ is a directory of Parquet recordings and a folds.csv, whose rows give a fold, a
split, a file and a range of its rows. A test row is scored if its whole window has one class.
"""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
from benchmarking import (
    QUIET,
    create_parser,
    describe_hardware,
    format_mean,
    get_data_directory,
    print_table,
    read_folds,
)

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.evaluation.metrics.row_masks import find_single_class_windows
from wcnn.plants.simulation import get_or_simulate_runs

TASKS = ("cranfield", "skab", "wells")
EXCLUDED_FAULTS = ("idv3", "idv9", "idv15", "idv21")  # not among the customary 17 faults
UNSEEN_FAULTS = [f"idv{number}" for number in range(2, 21, 3)]
FAILURE_ROW = 100  # the first row without the tag, 100 rows before the fault
COLUMNS = {
    "online": "Online FDR",
    "window": "Window FDR (the CNN alone)",
    "normal": "Normal right",
    "unknown": "Fault rows `unknown`",
    "faults_in_alarm": "Fault rows in alarm",
    "normal_in_alarm": "Normal rows in alarm",
}


def score_rows(model, frame):
    """Return each scored row's target, and a boolean column for each outcome."""
    targets = frame["label"].to_numpy(object)
    readings = model.predict(frame.drop(columns="label"))
    rows = pd.DataFrame({"target": targets})
    rows["online"] = readings["label"].to_numpy(object) == targets
    rows["window"] = readings["window_label"].to_numpy(object) == targets
    rows["unknown"] = readings["status"].to_numpy() == "unknown"
    is_listed = np.array([target in faults for target, faults in zip(targets, readings["undetectable"])])
    rows["undetectable"] = is_listed & ~rows["online"]
    rows["misnamed"] = readings["label"].notna().to_numpy() & ~rows["online"] & ~is_listed
    rows["alarm"] = readings["alarm"].to_numpy()
    return rows[find_single_class_windows(targets, model.window)]


def count_outcomes(model, frames):
    """Return each class's number of scored rows, and of rows with each outcome."""
    rows = pd.concat([score_rows(model, frame) for frame in frames])
    return rows.assign(rows=1).groupby("target").sum().to_dict("index")


def compute_rates(fold_counts):
    """Return the outcomes' rates in percent, averaged over the classes, from the counts of each fold."""
    sums = pd.concat([pd.DataFrame.from_dict(fold, "index") for fold in fold_counts]).groupby(level=0).sum()
    by_class = 100 * sums.div(sums["rows"], axis=0)
    faults = by_class.drop("normal")
    return {
        "online": by_class["online"].mean(),
        "window": by_class["window"].mean(),
        "normal": by_class["online"]["normal"],
        "named": faults["online"].mean(),
        "misnamed": faults["misnamed"].mean(),
        "unknown": faults["unknown"].mean(),
        "undetectable": faults["undetectable"].mean(),
        "faults_in_alarm": faults["alarm"].mean(),
        "normal_in_alarm": by_class["alarm"]["normal"],
        "classes": by_class["online"].to_dict(),
    }


def build_ablated_models(model):
    """Return the trained model and its ablations that need no retraining, by name."""
    models = {"the default": model}
    combiner = model.calibration.combiner
    if combiner is not None:
        no_flags = replace(model.calibration, combiner=replace(combiner, flag_bias=None))
        models["no evidence from the detector"] = replace(model, calibration=no_flags)
        models["the cascade without members"] = replace(model, ensemble=None)
    return models


def run_fold(preset, train, test, seeds, settings):
    """Return each seed's training CPU time, and the outcome counts of each ablated model."""

    def run_trial(config, dataset):
        start_time = time.process_time()
        model = wcnn.train(config, dataset, test=False)
        seconds = time.process_time() - start_time
        variants = build_ablated_models(model).items()
        return {"seconds": seconds} | {name: count_outcomes(variant, test) for name, variant in variants}

    return wcnn.compare(preset, train, seeds, settings, test=test, trial=run_trial).runs[preset]


def pool_folds(by_fold, variant="the default"):
    """Return each seed's rates over all folds, and its longest training time."""
    results = []
    for folds in zip(*by_fold):
        seconds = max(fold["seconds"] for fold in folds)
        results.append(compute_rates([fold[variant] for fold in folds]) | {"seconds": seconds})
    return results


def run_task(task, seeds, settings):
    folds = read_folds(get_data_directory("plants/diagnosis") / task)
    return [run_fold("plant", fold["train"], fold["test"], seeds, settings) for fold in folds]


def score_sensor_failures(config, dataset):
    """Train a model, and return its rates on new runs with each tag missing in turn."""
    model = wcnn.train(config, dataset, test=False)
    frames = [run.to_frame() for run in wcnn.read(get_or_simulate_runs("r22", runs=3, seed=1))]
    results = {"none": compute_rates([count_outcomes(model, frames)])}
    for tag in model.tags:
        masked = [frame.assign(**{tag: frame[tag].where(frame.index < FAILURE_ROW)}) for frame in frames]
        results[tag] = compute_rates([count_outcomes(model, masked)])
    return {"tags": results}


def print_tasks(title, by_task):
    rows = []
    for task, results in by_task.items():
        cells = [format_mean([result[key] for result in results]) for key in COLUMNS]
        rows.append([task, *cells, f"{max(result['seconds'] for result in results):.0f}"])
    print_table(title, ["Task", *COLUMNS.values(), "Longest training, CPU s"], rows)
    for task, results in by_task.items():
        names = results[0]["classes"]
        cells = [f"{name} {np.mean([result['classes'][name] for result in results]):.0f}" for name in names]
        print(f"\n{task}: {', '.join(cells)}")


def run_plants(seeds, settings):
    by_task = {task: pool_folds(run_task(task, seeds, settings)) for task in TASKS}
    print_tasks("Three real plants", by_task)
    means = np.mean([[result["online"] for result in results] for results in by_task.values()], axis=0)
    print(f"\nMean online FDR: {format_mean(means)}")


def run_ablations(seeds, settings):
    def build_row(name, by_task, variant="the default"):
        online = [[result["online"] for result in pool_folds(by_fold, variant)] for by_fold in by_task]
        return [name, *map(format_mean, online), format_mean(np.mean(online, axis=0))]

    default = [run_task(task, seeds, settings) for task in TASKS]
    variants = [name for name in default[0][0][0] if name not in ("seconds", "seed")]
    rows = [build_row(name, default, name) for name in variants]
    fixed_split = [run_task(task, seeds, settings | {"split.cross_validate": False}) for task in TASKS]
    rows.append(build_row("a fixed split, with no part for few episodes", fixed_split))
    print_table("Online FDR without each part", ["Model", *TASKS, "Mean"], rows)


def run_classic(seeds, settings):
    directory = get_data_directory("te_braatz")
    runs = [run for run in wcnn.read(directory) if run.name.endswith("_te.dat")]
    test = [run.to_frame() for run in runs if run.labels[-1] not in EXCLUDED_FAULTS]
    results = pool_folds([run_fold("te", directory, test, seeds, settings)])
    print_tasks("The classic TE files, 17 faults and normal", {"te_braatz": results})


def run_unseen(seeds, settings):
    runs = wcnn.read(get_data_directory("te_braatz"))
    known = [run for run in runs if run.labels[-1] not in UNSEEN_FAULTS]
    test = [run for run in runs if run.name.endswith("_te.dat") and run.labels[-1] in UNSEEN_FAULTS]
    results = wcnn.compare("te", known, seeds, settings, test=test).runs["te"]
    rates = np.array([[run["classes"][fault]["unknown_share"] for fault in UNSEEN_FAULTS] for run in results])
    cells = [format_mean(values, 0) for values in (*rates.T, rates.mean(axis=1))]
    title = "The classic TE files with every third fault left out of training"
    print_table(title, ["Fault", *UNSEEN_FAULTS, "Mean"], [["Rows in alarm that are `unknown`, %", *cells]])


def run_failed_sensors(seeds, settings):
    runs = wcnn.compare("r22", None, seeds, settings, trial=score_sensor_failures).runs["r22"]
    results = [run["tags"] for run in runs]
    columns = {
        "named": "Fault named",
        "unknown": "`unknown`",
        "undetectable": "Listed as `undetectable`",
        "misnamed": "Another name or `normal`",
        "normal": "Normal right",
        "normal_in_alarm": "Normal rows in alarm",
    }
    # tags x columns x seeds
    rates = np.array([[[run[tag][key] for run in results] for key in columns] for tag in results[0]])
    rows = [[tag, *map(format_mean, values)] for tag, values in zip(results[0], rates)]
    rows.append(["mean of the tags", *map(format_mean, rates[1:].mean(axis=0))])
    print_table("Simulated R-22 with one failed sensor", ["Dead tag", *columns.values()], rows)


PARTS = {
    "plants": run_plants,
    "ablations": run_ablations,
    "classic": run_classic,
    "unseen": run_unseen,
    "dead": run_failed_sensors,
}


def main():
    args = create_parser(__doc__, PARTS, seed_count=1).parse_args()
    print(f"{args.seeds} seed(s). {describe_hardware()}.")
    for part in args.parts or PARTS:
        PARTS[part](args.seeds, QUIET | parse_settings(args.set))


if __name__ == "__main__":
    main()
