"""Time training and search from end to end, beside another checkout's, with the accuracy of each result.

    WCNN_DATA=path/to/data python scripts/training_speed.py [te] [cranfield] [search] --against CHECKOUT

Each command runs with its defaults in a new process and an empty directory. Simulations are cached first.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
from benchmarking import create_parser, describe_hardware, get_data_directory, print_table, read_folds
from optuna.storages.journal import JournalFileBackend
from real_diagnosis import compute_rates, count_outcomes

import wcnn
from wcnn.plants.simulation import get_or_simulate_runs


def time_command(checkout, directory, *arguments):
    """Return the wall time of `wcnn ARGUMENTS` from `checkout`, run in `directory`."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    command = [sys.executable, "-m", "wcnn", *map(str, arguments)]
    start_time = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, stdout=sys.stderr, check=True)
    return time.perf_counter() - start_time


def measure_te(checkout, directory):
    get_or_simulate_runs("te")
    seconds = time_command(checkout, directory, "train", "te", "--out", "model")
    summary = wcnn.load(directory / "model").summary
    network_seconds = sum(cost["seconds"] for cost in summary["costs"].values())
    test = summary["test"]
    accuracy = f"window FDR {test['mean_window_fdr']:.2f}, online {test['mean_online_fdr']:.2f}"
    return {
        "`wcnn train te`": (seconds, accuracy),
        "Its part outside the networks": (seconds - network_seconds, ""),
    }


def measure_cranfield(checkout, directory):
    fold = next(read_folds(get_data_directory("plants/diagnosis") / "cranfield"))
    (directory / "data").mkdir()
    for index, frame in enumerate(fold["train"]):
        frame.to_parquet(directory / "data" / f"{index:02}.parquet")
    seconds = time_command(checkout, directory, "train", "--data", "data", "--out", "model")
    rates = compute_rates([count_outcomes(wcnn.load(directory / "model"), fold["test"])])
    accuracy = f"window FDR {rates['window']:.1f}, online {rates['online']:.1f}"
    return {"`wcnn train` on a fold of `cranfield`": (seconds, accuracy)}


def measure_search(checkout, directory):
    get_or_simulate_runs("r22")
    seconds = time_command(checkout, directory, "search", "r22", "--trials", 20)
    (journal,) = directory.rglob("study.journal")
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(journal)))
    winner = optuna.load_study(study_name=None, storage=storage).best_trial
    print(json.dumps(winner.params), file=sys.stderr)
    return {"`wcnn search r22 --trials 20`": (seconds, f"validation FDR {winner.value:.2f}")}


PARTS = {"te": measure_te, "cranfield": measure_cranfield, "search": measure_search}


def main():
    parser = create_parser(__doc__, PARTS)
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT")
    args = parser.parse_args()
    print(describe_hardware(), flush=True)
    rows = []
    for part in args.parts or PARTS:
        results = []
        for checkout in (args.against.resolve(), Path(__file__).resolve().parents[1]):
            with tempfile.TemporaryDirectory() as directory:
                results.append(PARTS[part](checkout, Path(directory)))
            print(checkout, results[-1], file=sys.stderr, flush=True)
        for name, (other_seconds, other_accuracy) in results[0].items():
            seconds, accuracy = results[1][name]
            times = f"{other_seconds:.0f}", f"{seconds:.0f}", f"{other_seconds / seconds:.2f}"
            rows.append([name, *times, other_accuracy, accuracy])
    header = ["What", "Other, s", "This, s", "Times as fast", "Other's accuracy", "This one's accuracy"]
    print_table("Wall time", header, rows)


if __name__ == "__main__":
    main()
