"""Check explanations on simulated faults whose tags are known, on runs that no model was trained on.

wcnn train te --out models/te && wcnn train r22 --out models/r22
python scripts/explanation_benchmark.py models/te models/r22
"""

import argparse
import time
from collections import Counter

import numpy as np
import pandas as pd
from benchmarking import print_table

import wcnn
from wcnn.networks.explanation import explain
from wcnn.plants.simulation import get_or_simulate_runs

# The tags of the loop that each fault acts in, from the plant's equations.
COOLING = ["xmv_10", "xmeas_9", "xmeas_21"]  # coolant valve, reactor temperature, coolant temperature
FAULTS = {
    "te": {
        "idv4": ("reactor cooling water, step", COOLING),
        "idv6": ("A feed lost", ["xmeas_1", "xmv_3"]),
        "idv7": ("C header pressure lost", ["xmeas_4", "xmv_4"]),
        "idv11": ("reactor cooling water, random", COOLING),
        "idv14": ("reactor cooling valve sticks", COOLING),
    },
    "r22": {
        "case2": ("jacket scales", [f"TRCA-3001{zone}" for zone in "ABCDE"]),
        "case4": ("HF valve sticks", ["FIQ-3002"]),
        "case5": ("condenser loses coolant", ["TICA-3002"]),
    },
}
RUN_SETTINGS = {"te": (9, 2, (0.965, 1.035)), "r22": (5, 2, (0.96, 1.04))}  # count, seed and loads
ROWS_AFTER_ONSET = (100, 300)


def iter_explanations(model, plant, fault, run_count):
    """Yield the explanation of each test window, against the run's earlier normal windows."""
    files = sorted(get_or_simulate_runs(plant, *RUN_SETTINGS[plant]).glob(f"{fault}_*.parquet"))
    for index in np.linspace(0, len(files) - 1, run_count).round().astype(int):
        frame = pd.read_parquet(files[index])
        onset = int((frame["label"] == fault).argmax())
        for offset in ROWS_AFTER_ONSET:
            yield explain(model, frame[: onset + offset], label=fault)


def format_most_common(names):
    return ", ".join(f"{name} ({frequency})" for name, frequency in Counter(names).most_common(2))


def build_row(model, plant, fault, run_count):
    description, expected_tags = FAULTS[plant][fault]
    start_time = time.process_time()
    results = list(iter_explanations(model, plant, fault, run_count))
    seconds = (time.process_time() - start_time) / len(results)
    hit_count = sum(result.tags.index[0] in expected_tags for result in results)
    fractions = [result.tags[expected_tags].sum() / result.tags.sum() for result in results]
    return {
        "Fault": f"{fault}: {description}",
        "First tag": format_most_common(result.tags.index[0] for result in results),
        "First tag is known": f"{hit_count} of {len(results)}",
        "Known tags' share": f"{np.mean(fractions):.2f}",
        "First band": format_most_common(result.bands.idxmax() for result in results),
        "Largest residual": f"{max(abs(result.residual) for result in results):.4f}",
        "CPU seconds": f"{seconds:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="directories from `wcnn train te` or `wcnn train r22`")
    parser.add_argument("--runs", type=int, default=3, help="runs per fault, from low to high load")
    arguments = parser.parse_args()
    rows = []
    for directory in arguments.models:
        model = wcnn.load(directory)
        plant = "te" if "idv4" in model.classes else "r22"
        rows += [build_row(model, plant, fault, arguments.runs) for fault in FAULTS[plant]]
    print_table("Explanations of simulated faults", rows[0], [row.values() for row in rows])


if __name__ == "__main__":
    main()
