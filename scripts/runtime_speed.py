"""Measure the monitor's start-up time and memory, and its speed against another checkout's, on TE runs.

    python scripts/runtime_speed.py TE_MODEL [--against CHECKOUT ITS_TE_MODEL]

Each model is from `wcnn train te` in its own checkout. The two alternate, each in a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarking import describe_hardware, print_table

import wcnn

ROUND_COUNT = 5
THROUGHPUT_CODE = """
import json, sys, time, pandas, wcnn
model = wcnn.load(sys.argv[1])
frame = pandas.read_parquet(sys.argv[2])
samples = frame.to_dict("records")
model.predict(frame[:500])
monitor = wcnn.Monitor(model)
start_time = time.perf_counter()
for sample in samples:
    monitor.update(sample)
split_time = time.perf_counter()
model.predict(frame)
durations = split_time - start_time, time.perf_counter() - split_time
print(json.dumps([1e6 * seconds / len(frame) for seconds in durations]))
"""
# The wrapper is a small process, so that the child's peak memory is its own.
START_UP_CODE = """
import json, os, subprocess, sys, time
start_time = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
child.stdout.readline()
seconds = time.perf_counter() - start_time
child.stdout.read()
print(json.dumps([seconds, os.wait4(child.pid, 0)[2].ru_maxrss / 1024]))
"""


def run_child(code, *arguments, checkout=None, stdin=os.devnull):
    """Run Python `code` in a new process, and return its JSON output. It imports `checkout`'s wcnn."""
    with Path(stdin).open() as file:
        command = [sys.executable, "-c", code, *map(str, arguments)]
        result = subprocess.run(command, cwd=checkout, stdin=file, capture_output=True, check=True)
    return json.loads(result.stdout)


def print_speed(model, against, directory):
    runs = [wcnn.simulate_run("te", fault, 1.02, seed=9) for fault in (0, 8, 11, 19)]
    frame = pd.concat(runs, ignore_index=True)
    frame["time"] = pd.date_range("2026-01-01", periods=len(frame), freq="72s")
    file = directory / "runs.parquet"
    frame.to_parquet(file)
    checkout, other_model = against
    own_times, other_times = [], []
    for _ in range(ROUND_COUNT):
        own_times.append(run_child(THROUGHPUT_CODE, model, file))
        other_times.append(run_child(THROUGHPUT_CODE, other_model.resolve(), file, checkout=checkout))
    names = ("`Monitor.update`", "`predict`")
    pairs = zip(names, np.median(other_times, axis=0), np.median(own_times, axis=0))
    rows = [[name, f"{other:.0f}", f"{own:.0f}", f"{other / own:.2f}"] for name, other, own in pairs]
    print_table("Microseconds a sample", ["What", "The other checkout", "This one", "Times as fast"], rows)


def print_start_up(model, directory):
    run = wcnn.simulate_run("te", 8, 1.02, seed=9)
    run.to_csv(directory / "run.csv", index=False)
    run.to_parquet(directory / "run.parquet")
    monitor = [sys.executable, "-m", "wcnn", "monitor", model]
    commands = {
        "`import torch`": [sys.executable, "-c", "import torch; print(flush=True)"],
        "`wcnn monitor MODEL -`": [*monitor, "-"],
        "`wcnn monitor MODEL run.csv`": [*monitor, directory / "run.csv"],
        "`wcnn monitor MODEL run.parquet`": [*monitor, directory / "run.parquet"],
    }
    results = {name: [] for name in commands}
    for _ in range(ROUND_COUNT):
        for name, command in commands.items():
            results[name].append(run_child(START_UP_CODE, *command, stdin=directory / "run.csv"))
    medians = {name: np.median(values, axis=0) for name, values in results.items()}
    torch_seconds, _ = medians["`import torch`"]
    rows = [
        [name, f"{seconds:.2f}", f"{seconds / torch_seconds:.2f}", f"{memory:.0f}"]
        for name, (seconds, memory) in medians.items()
    ]
    print_table("Start-up", ["Command", "First line, s", "Over torch's", "Peak MiB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--against", nargs=2, type=Path, metavar=("CHECKOUT", "ITS_TE_MODEL"))
    args = parser.parse_args()
    print(f"{describe_hardware()}.")
    with tempfile.TemporaryDirectory() as directory:
        if args.against:
            print_speed(args.model.resolve(), args.against, Path(directory))
        print_start_up(args.model.resolve(), Path(directory))
