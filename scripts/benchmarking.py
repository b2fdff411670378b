"""Shared helpers of the benchmark scripts: arguments, public data, timing and Markdown tables."""

import argparse
import os
import platform
import sys
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

QUIET = {"trainer.progress": False, "trainer.figures": False}
CLASSIC_FAULTS = [fault for fault in range(1, 21) if fault not in (3, 9, 15)]  # the customary 17 of TE


def create_parser(description, parts, seed_count=None):
    """Return a parser for any of `parts`. With a default `seed_count`, it also takes --seeds and --set."""

    def check_part(name):
        if name not in parts:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", type=check_part, help=f"any of {', '.join(parts)}; default: all")
    if seed_count:
        parser.add_argument("--seeds", type=int, default=seed_count)
        parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def get_data_directory(name):
    """Return `$WCNN_DATA/name`, or exit if it does not exist."""
    root = os.environ.get("WCNN_DATA")
    if not root or not Path(root, name).exists():
        sys.exit(f"Set WCNN_DATA to a directory that holds {name}/. docs/benchmarks.md lists the sources.")
    return Path(root, name)


def read_folds(task):
    """Yield each fold of a task directory's folds.csv, as a list of frames for each split."""
    listing = pd.read_csv(task / "folds.csv")
    frames = {name: pd.read_parquet(task / name) for name in listing["file"].unique()}
    for _, rows in listing.groupby("fold"):
        fold = {"train": [], "test": [], "faulty": []}
        for row in rows.itertuples():
            fold[row.split].append(frames[row.file][row.start : row.stop].reset_index(drop=True))
        yield fold


def describe_hardware():
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{platform.machine()}, {torch.get_num_threads()} thread(s), {gpu}, torch {torch.__version__}"


def format_mean(values, digits=1):
    """Format the mean of the values that are not None, with ± their std if there are several."""
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    text = f"{np.mean(known):,.{digits}f}"
    return f"{text} ± {np.std(known, ddof=1):,.{digits}f}" if len(known) > 1 else text


def print_table(title, header, rows):
    """Print a Markdown table."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def measure_seconds(function, repeats=5):
    """Return the median wall time of `function()` after one warm-up call, with garbage collection on."""
    return float(np.median(timeit.repeat(function, "gc.enable()", number=1, repeat=repeats + 1)[1:]))
