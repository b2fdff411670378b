"""Time each command and each Python entry point, with peak memory, on inputs that nothing was tuned to.

    python scripts/speed.py TE_MODEL [ratios] [sizes]

TE_MODEL is a model directory from `wcnn train te`. Each figure of `sizes` comes from a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarking import describe_hardware, measure_seconds, print_table
from scipy.signal import lfilter

import wcnn

SIZES = [(10, 20_000), (50, 20_000), (50, 200_000), (500, 20_000)]  # tags, rows
SHORT_TRAINING = {
    f"model.{stage}.{key}": value
    for stage in ("preliminary", "secondary")
    for key, value in (("steps", 50), ("epochs", 2))
}
SHORT_TRAINING |= {"trainer.figures": False, "search.stage": "preliminary"}
# The wrapper is a small process, so that the child's peak memory is its own.
MEASURE_CODE = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
CALLS = {
    "read": "wcnn.read('data.csv')",
    "load": "wcnn.load('model')",
    "predict": "model.predict(frame)",
    "evaluate": "wcnn.evaluate(model, frame)",
    "Monitor.update x 1,000": "[monitor.update(sample) for sample in samples]",
}


def generate_data(tag_count, row_count):
    """Return data driven by five slow factors, with one of three faults in the last third of 1,000 rows."""
    rng = np.random.default_rng(7)
    factors = lfilter([0.3], [1, -0.95], rng.normal(size=(row_count, 5)), axis=0)
    values = factors @ rng.normal(size=(5, tag_count)) + rng.normal(size=(row_count, tag_count))
    fault = (np.arange(row_count) // 1000 % 3 + 1) * (np.arange(row_count) % 1000 >= 667)
    values[fault > 0, fault[fault > 0]] += 5
    frame = pd.DataFrame((100 + values).round(3), columns=[f"T{i}" for i in range(tag_count)])
    frame.insert(0, "time", pd.date_range("2026-01-01", periods=row_count, freq="min"))
    return frame.assign(label=np.where(fault, np.char.add("fault", fault.astype(str)), "normal"))


def measure_command(*arguments, stdin=None):
    """Run a `wcnn` command, and return its seconds and peak MiB."""
    with Path(stdin or os.devnull).open() as file:
        line = [sys.executable, "-c", MEASURE_CODE, sys.executable, "-m", "wcnn", *map(str, arguments)]
        result = subprocess.run(line, stdin=file, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return tuple(map(float, result.stdout.split()))


def measure_calls():
    """Print the seconds and added peak MiB of each of `CALLS` as JSON. This runs in a subprocess."""
    import tracemalloc

    model, frame = wcnn.load("model"), wcnn.read("data.csv")[0].to_frame()
    samples = frame[model.tags][:1000].to_dict("records")
    monitor = wcnn.Monitor(model)
    namespace = {"wcnn": wcnn, "model": model, "frame": frame, "monitor": monitor, "samples": samples}
    wcnn.evaluate(model, frame[:200])
    results = {}
    for name, call in CALLS.items():
        start_time = time.perf_counter()
        eval(call, namespace)
        elapsed = time.perf_counter() - start_time
        tracemalloc.start()
        eval(call, namespace)
        results[name] = elapsed, tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
    print(json.dumps(results))


def print_sizes(te_model):
    training = ["--data", "data.csv", *(f"--set={key}={value}" for key, value in SHORT_TRAINING.items())]
    columns = []
    for tag_count, row_count in SIZES:
        os.chdir(tempfile.mkdtemp(dir=Path.cwd().parent))
        generate_data(tag_count, row_count).to_csv("data.csv", index=False)
        column = {
            "wcnn inspect": measure_command("inspect", "data.csv"),
            "wcnn train (100 steps a stage)": measure_command("train", "--out", "model", *training),
            "wcnn search (2 such trials)": measure_command("search", "plant", "--trials", 2, *training),
            "wcnn evaluate": measure_command("evaluate", "model", "data.csv"),
            "wcnn evaluate --report": measure_command(
                "evaluate", "model", "data.csv", "--report", "report.html"
            ),
            "wcnn monitor FILE": measure_command("monitor", "model", "data.csv"),
            "wcnn monitor -": measure_command("monitor", "model", "-", stdin="data.csv"),
            "wcnn export": measure_command("export", "model", "model.onnx"),
        }
        child = subprocess.run([sys.executable, __file__, "-", "calls"], capture_output=True, check=True)
        columns.append(column | json.loads(child.stdout))
    rows = []
    for name in columns[0]:
        cells = ["{:.2f} s, {:,.0f} MiB".format(*column[name]) for column in columns]
        rows.append([name, *cells, f"{columns[2][name][0] / columns[1][name][0]:.1f}"])
    titles = [f"{tag_count} tags, {row_count:,} rows" for tag_count, row_count in SIZES]
    title = "Time and peak memory: of the whole process for commands, of what Python allocates for calls"
    print_table(title, ["Interface", *titles, "Time for 10 times the rows"], rows)
    for arguments in (["--help"], ["simulate", "r22", "runs"]):
        print("wcnn {}: {:.2f} s, {:.0f} MiB".format(" ".join(arguments), *measure_command(*arguments)))


def measure_simulators():
    """Return the seconds per simulated hour of tep-studio's closed loop and wcnn's. Both step by 0.0005 h."""
    from tep_studio.control import ClosedLoopSimulation

    def run_baseline():
        ClosedLoopSimulation(control_interval=0.0005, horizon=10.0).run(seed=1, record_every=40)

    return measure_seconds(run_baseline, 1) / 10, measure_seconds(lambda: wcnn.simulate_run("te", 0), 2) / 80


def measure_readers(tag_count, row_count, date_format=None):
    """Return the seconds of `pandas.read_csv`, which leaves the times as text, and of `wcnn.read`."""
    generate_data(tag_count, row_count).to_csv("large.csv", index=False, date_format=date_format)
    return measure_seconds(lambda: pd.read_csv("large.csv")), measure_seconds(lambda: wcnn.read("large.csv"))


def print_ratios(te_model):
    import torch

    from wcnn.networks import build_network

    paper = build_network((50, 51), 18, wcnn.load_config("te-paper").model.preliminary).eval()
    with torch.inference_mode():
        single = measure_seconds(lambda: paper(torch.randn(1, 50, 51)), 30)
        batched = measure_seconds(lambda: paper(torch.randn(64, 50, 51))) / 64

    model = wcnn.load(te_model)
    runs = [wcnn.simulate_run("te", fault, 1.02, seed=9) for fault in (0, 8, 11, 19)]
    long = pd.concat(runs * 50, ignore_index=True)
    long["time"] = pd.date_range("2026-01-01", periods=len(long), freq="72s")
    long.to_parquet("long.parquet")
    monitor, samples = wcnn.Monitor(model), cycle(long[:10_000].to_dict("records"))
    update = measure_seconds(lambda: sum(monitor.update(next(samples)).alarm for _ in range(10_000)), 3)
    predict = measure_seconds(lambda: model.predict(long[:50_000]), 2) / 50_000
    file = measure_command("monitor", te_model, "long.parquet")[0] / len(long)
    pairs = {
        "`Monitor.update`, a sample": (single, update / 10_000),
        "`predict`, a sample": (batched, predict),
        "`wcnn monitor FILE`, a sample of 500,000, start-up included": (batched, file),
        "Reading a CSV of 500,000 rows and 50 tags": measure_readers(50, 500_000),
        "The same with dates as 13/03/2026": measure_readers(50, 500_000, "%d/%m/%Y %H:%M"),
        "A CSV of 2 million rows and 6 tags": measure_readers(6, 2_000_000),
        "Simulating an hour of TE on one core": measure_simulators(),
    }
    rows = [[name, f"{1e3 * a:,.3f}", f"{1e3 * b:,.3f}", f"{a / b:.2f}"] for name, (a, b) in pairs.items()]
    print_table("Against the alternative", ["What", "Alternative, ms", "wcnn, ms", "Times as fast"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*")
    args = parser.parse_args()
    if args.parts == ["calls"]:
        sys.exit(measure_calls())
    print(f"{describe_hardware()}.")
    model = Path(args.model).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(tempfile.mkdtemp(dir=directory))
        for part in args.parts or ["ratios", "sizes"]:
            {"ratios": print_ratios, "sizes": print_sizes}[part](model)
