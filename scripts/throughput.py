"""Check and time training on a GPU, against plain Lightning, on simulated Tennessee Eastman runs.

    python scripts/throughput.py [--cpu]

With a GPU it runs the GPU tests, times captured, compiled and eager training steps, times a
search, times a whole run with its checkpoints and its test, and does that again on all GPUs. Without one it
counts the operations of a step, each of which is about one kernel on a GPU.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import lightning
import torch
from benchmarking import QUIET, describe_hardware, print_table
from plain_lightning import fit_plain
from torch.utils._python_dispatch import TorchDispatchMode

import wcnn
from wcnn.training import Fitter, PlantDataModule

HAS_GPU = torch.cuda.is_available()
# The stage to measure. The paper's second stage has the wavelet.
STAGE_BY_PRESET = {"te": "preliminary", "te-paper": "secondary"}
PHASES = ("Drawing the batch", "Forward and backward", "Optimiser")
KERNEL_FREE_OPERATIONS = (
    "empty",
    "new_empty",
    "lift_fresh",
    "_unsafe_view",
    "_local_scalar_dense",
    "_record_function",
)


class StepRateCallback(lightning.Callback):
    """Measures optimizer steps per second over an epoch, excluding its first fifth as warm-up."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        first = trainer.num_training_batches // 5
        last = trainer.num_training_batches - 1
        if index in (first, last) and HAS_GPU:
            torch.cuda.synchronize()
        if index == first:
            self.start_time = time.perf_counter()
            self.start_step = trainer.global_step
        if index == last:
            self.result = (trainer.global_step - self.start_step) / (time.perf_counter() - self.start_time)


class CountingDispatchMode(TorchDispatchMode):
    """Counts the tensor operations that launch a kernel, by phase of the training step."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.phase = PHASES[0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and not operation.__name__.startswith(KERNEL_FREE_OPERATIONS):
            self.counts[self.phase] += 1
        return operation(*args, **(kwargs or {}))


class OperationCounter(lightning.Callback):
    """Counts the operations of an epoch's second step, and then stops the training."""

    def __init__(self):
        self.operations = CountingDispatchMode()

    def on_train_batch_start(self, *_):
        self.operations.phase = PHASES[1]

    def on_before_optimizer_step(self, *_):
        self.operations.phase = PHASES[2]

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.operations.phase = PHASES[0]
        if index == 0:
            self.operations.__enter__()
        if index == 1:
            self.operations.__exit__(None, None, None)
            self.result = [self.operations.counts[phase] for phase in PHASES]
            trainer.should_stop = True


def fit_wcnn(data, callback, **trainer_settings):
    config = data.config.updated({"trainer": trainer_settings})
    Fitter(callbacks=[callback], validates=False).stage(data.for_stage(data.stage, config=config))


VARIANTS = {"Plain Lightning": fit_plain, "wcnn": fit_wcnn, "Compiled": partial(fit_wcnn, compile=True)}
if HAS_GPU:
    VARIANTS["No CUDA graph"] = partial(fit_wcnn, cuda_graph=False)


def measure_variant(variant, data, callback):
    VARIANTS[variant](data, callback)
    return callback.result


def create_stage_data(dataset, preset, steps):
    stage = STAGE_BY_PRESET[preset]
    one_epoch = {f"model.{stage}.steps": steps, f"model.{stage}.epochs": 1}
    return PlantDataModule(preset, dataset, QUIET | one_epoch).for_stage(stage)


def count_operations(dataset):
    rows = []
    for preset in STAGE_BY_PRESET:
        data = create_stage_data(dataset, preset, 250)
        for variant in ("Plain Lightning", "wcnn"):
            counts = measure_variant(variant, data, OperationCounter())
            if variant == "Plain Lightning":
                counts[0] = 0  # It samples on the host, and then copies the batch.
            rows.append([preset, variant, *counts, sum(counts)])
    print_table("Operations per training step, on the CPU", ["Preset", "Training", *PHASES, "All"], rows)


def measure_step_rates(dataset):
    rows = []
    for preset in STAGE_BY_PRESET:
        data = create_stage_data(dataset, preset, 1000 if HAS_GPU else 300 if preset == "te" else 10)
        batch_size = data.settings.batch_size
        rates = [measure_variant(name, data, StepRateCallback()) * batch_size for name in VARIANTS]
        rows.append([preset, *(f"{rate:,.0f} ({rate / rates[0]:.1f} times)" for rate in rates)])
    print_table("Training windows a second", ["Preset", *VARIANTS], rows)


def measure_search(dataset):
    """Time unpruned trials of the default first stage, with their validation and logs."""
    trial_count, step_count = (16, 250) if HAS_GPU else (2, 50)
    data = create_stage_data(dataset, "te", 4 * step_count)
    plain_rate = measure_variant("Plain Lightning", data, StepRateCallback()) * data.settings.batch_size
    space = {"model.preliminary.learning_rate": {"low": 1e-3, "high": 1e-2}}
    overrides = {"search.space": space, "search.stage": "preliminary", "search.pruner": "none"}
    overrides |= QUIET | {"model.preliminary.steps": step_count}
    cells = [f"{plain_rate:,.0f}"]
    for parallel_trials in (1, "auto"):
        with tempfile.TemporaryDirectory() as logs:
            settings = overrides | {"search.parallel_trials": parallel_trials, "trainer.logs": logs}
            start_time = time.perf_counter()
            stage = wcnn.search("te", dataset, settings, trials=trial_count).config.model.preliminary
            seconds = time.perf_counter() - start_time
        rate = trial_count * stage.epochs * stage.steps * stage.batch_size / seconds
        cells.append(f"{rate:,.0f} ({rate / plain_rate:.1f} times)")
    header = ["Plain Lightning", "One trial at a time", "Parallel trials"]
    print_table(f"Training windows a second in a search of {trial_count} trials", header, [cells])


def measure_trainings(dataset):
    """Time full trainings, with validation, checkpoints, calibration and the test."""
    rows = []
    for preset in STAGE_BY_PRESET:
        for devices in sorted({1, torch.cuda.device_count()}):
            settings = QUIET | {f"model.{stage}.epochs": 10 for stage in ("preliminary", "secondary")}
            start_time = time.perf_counter()
            with tempfile.TemporaryDirectory() as logs:
                settings |= {"trainer.devices": devices, "trainer.logs": logs}
                model = wcnn.train(preset, dataset, settings)
            seconds = time.perf_counter() - start_time
            costs = model.summary["costs"].values()
            fit_seconds = sum(cost["seconds"] for cost in costs)
            rate = sum(cost["windows"] for cost in costs) / fit_seconds
            fdr = model.summary["test"]["mean_window_fdr"]
            durations = f"{fit_seconds:.0f}", f"{seconds - fit_seconds:.0f}"
            rows.append([preset, devices, f"{rate:,.0f}", *durations, f"{fdr:.1f}"])
    header = ["Preset", "GPUs", "Windows a second", "Fitting, s", "Calibration and test, s", "Window FDR"]
    print_table("Whole runs of ten epochs a stage", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="without a GPU, time the steps on the CPU")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(describe_hardware(), flush=True)
    exit_code = 0
    if HAS_GPU:
        tests = Path(__file__).parents[1] / "tests" / "training"
        exit_code = subprocess.call([sys.executable, "-m", "pytest", "-q", tests, "-m", "gpu"])
    dataset = wcnn.load_corpus(wcnn.load_config("te"))
    if not HAS_GPU:
        count_operations(dataset)
    if HAS_GPU or args.cpu:
        measure_step_rates(dataset)
        measure_search(dataset)
    if HAS_GPU:
        measure_trainings(dataset)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
