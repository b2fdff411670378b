"""Reproduce the WCNN paper's Tables 3, 4 and 6, queue delays, ablations and curves on simulated data.

python scripts/paper_tables.py r22-paper --set model.preliminary.cpu_epochs=null --curves curves.png
"""

import argparse

import lightning
import numpy as np
import torch
from benchmarking import QUIET, describe_hardware, format_mean, measure_seconds, print_table
from matplotlib.figure import Figure

import wcnn
from wcnn.config.presets import parse_settings
from wcnn.evaluation.metrics.row_masks import find_single_class_windows
from wcnn.networks import Cascade
from wcnn.networks.devices import wrap_cascade_for_device, wrap_network_for_device
from wcnn.training import Fitter, PlantDataModule
from wcnn.training.trainer.hardware import get_training_device

VARIANTS = {
    "WCNN": {},
    "no wavelet": {"model.secondary.wavelet": None},
    "CNN": {"model.rival": "cnn"},
    # A DBN's epoch costs 1/50 of a CNN's, so it always runs to early stopping.
    "DBN": {"model.rival": "dbn", "model.preliminary.cpu_epochs": None},
    "SVM": {"model.rival": "svm"},
    "one stage": {"model.hard": []},
    "square kernels": {"model.preliminary.kernel": [2, 2], "model.secondary.kernel": [2, 2]},
}
DELAY_FAULT = 4  # the class whose delay the paper gives: IDV4, or case 4
DELAY_ROWS = 250  # rows after the onset in which the delay is measured


class LearningCurve(lightning.Callback):
    """Records a stage's validation FDR after each epoch."""

    def __init__(self):
        self.fdr = []

    def on_validation_end(self, trainer, module):
        self.fdr.append(float(trainer.callback_metrics[f"{module.stage}/val_fdr"]))


@torch.inference_mode()
def measure_inference_rate(network, shape):
    window = torch.randn(1, *shape)
    return 1 / measure_seconds(lambda: network(window), 20)


def fit_stage(data):
    """Train a stage. Return its network, and its costs with its learning curve."""
    curve = LearningCurve()
    fitter = Fitter(callbacks=[curve])
    network = fitter.stage(data)
    rate = measure_inference_rate(
        wrap_network_for_device(network, get_training_device(data.config.trainer)), data.shape
    )
    return network, fitter.costs[data.stage] | {"curve": curve.fdr, "rate": rate}


@torch.inference_mode()
def predict_classes(cascade, values, ends):
    """Return the predicted class of the windows of `values` whose last rows are `ends`."""
    window = cascade.settings.window
    windows = torch.from_numpy(values).unfold(0, window, 1).transpose(1, 2)
    batches = torch.from_numpy(ends - window + 1).split(256)
    return torch.cat([cascade(windows[batch]).argmax(1) for batch in batches]).numpy()


def compute_window_fdr(cascade, dataset, stride):
    targets, predictions = [], []
    for run in dataset.segments["test"]:
        ends = np.flatnonzero(find_single_class_windows(run.classes, cascade.settings.window))
        by_class = [ends[run.classes[ends] == index] for index in np.unique(run.classes)]
        ends = np.concatenate([class_ends[::stride] for class_ends in by_class])
        targets.append(run.classes[ends])
        predictions.append(predict_classes(cascade, run.values, ends))
    target = np.concatenate(targets)
    is_correct = np.concatenate(predictions) == target
    return {name: 100 * float(is_correct[target == i].mean()) for i, name in enumerate(dataset.classes)}


def compute_delays(cascade, dataset):
    """Return each run's minutes to a correct prediction: first, stable, and with non-overlapping windows."""
    window = cascade.settings.window
    delays = []
    for run in dataset.segments["test"]:
        if DELAY_FAULT not in run.classes:
            continue
        onset = (run.classes == DELAY_FAULT).argmax()
        is_correct = predict_classes(cascade, run.values, onset + np.arange(DELAY_ROWS)) == DELAY_FAULT
        stable = np.convolve(is_correct, np.ones(window), "valid") == window
        # A block can end at any of `window` offsets from the onset.
        blocks = [offset + window * is_correct[offset::window].argmax() for offset in range(window)]
        rows = np.array([is_correct.argmax(), stable.argmax(), np.mean(blocks)])
        delays.append((rows * dataset.period / 60).tolist() if stable.any() else None)
    return delays


class CascadeTrial:
    """A `wcnn.compare` trial that trains only a cascade, and scores every `stride`-th test window."""

    def __init__(self, stride):
        self.stride = stride
        self.preliminary_cache = {}  # The wavelet ablation reuses this stage, which has no wavelet.

    def __repr__(self):
        return f"CascadeTrial({self.stride})"

    def __call__(self, config, dataset):
        data = PlantDataModule(config, dataset)
        key = (config.seed, config.model.preliminary.model_dump_json(), *data.hard)
        if key not in self.preliminary_cache:
            self.preliminary_cache[key] = fit_stage(data.for_stage("preliminary"))
        networks, costs = [None, None], {}
        networks[0], costs["preliminary"] = self.preliminary_cache[key]
        if data.hard:
            networks[1], costs["secondary"] = fit_stage(data.for_stage("secondary"))
        cascade = Cascade(data.front, config.model, len(dataset.classes), data.hard, tuple(networks))
        cascade = wrap_cascade_for_device(cascade.eval(), get_training_device(config.trainer))
        fdr, delays = compute_window_fdr(cascade, dataset, self.stride), compute_delays(cascade, dataset)
        return {"fdr": fdr, "costs": costs, "delays": delays, "hard": config.model.hard}


def print_fdr(runs):
    def build_row(heading, names):
        means = ([np.mean([run["fdr"][name] for name in names]) for run in seeds] for seeds in runs.values())
        return [heading, *map(format_mean, means)]

    classes = list(runs["WCNN"][0]["fdr"])
    rows = [build_row(name, [name]) for name in classes]
    rows += [build_row("hard faults", runs["WCNN"][0]["hard"]), build_row("mean", classes)]
    print_table("Window FDR, % (Tables 3 and 6, and the ablations)", ["Class", *runs], rows)


def iter_network_costs(runs):
    """Yield the title, the stage and each seed's costs of every trained network."""
    for name, seed_runs in runs.items():
        stages = list(seed_runs[0]["costs"])
        for stage in stages[1:] if name == "no wavelet" else stages:
            title = f"{name}, {stage}" if len(stages) > 1 else name
            yield title, stage, [run["costs"][stage] for run in seed_runs]


def print_costs(runs):
    columns = {"epochs": "Epochs", "windows": "Windows trained", "seconds": "Seconds"}
    columns["rate"] = "Inferences a second"
    rows = []
    for title, _, costs in iter_network_costs(runs):
        rows.append([title, *(format_mean([cost[key] for cost in costs], 0) for key in columns)])
    print_table("Cost (Table 4)", ["Network", *columns.values()], rows)


def print_delays(runs):
    delays = [delay for run in runs["WCNN"] for delay in run["delays"]]
    cells = [format_mean([delay[column] for delay in delays if delay]) for column in range(3)]
    header = ["Queue, first", "Queue, stable", "Block by block", "Missed"]
    missed = f"{delays.count(None)} of {len(delays)}"
    print_table(f"Delay on fault {DELAY_FAULT}, min", header, [[*cells, missed]])


def plot_curves(runs, title, file):
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = dict(zip(("preliminary", "secondary"), figure.subplots(1, 2)))
    for name, stage, costs in iter_network_costs(runs):
        curve = costs[0]["curve"]
        if curve:
            windows = np.linspace(0, costs[0]["windows"], len(curve) + 1)[1:]
            panels[stage].plot(windows / 1000, curve, label=name)
    for stage, panel in panels.items():
        panel.set(title=f"{title}, {stage} stage (simulated)", xlabel="Windows trained, thousands")
        panel.set_ylabel("Validation FDR, %")
        panel.legend(loc="lower right")
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--stride", type=int, default=1, help="score every n-th test window")
    parser.add_argument("--without", action="append", default=[], choices=list(VARIANTS)[1:])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--curves", metavar="FILE.png", help="draw the first seed's learning curves")
    args = parser.parse_args()
    base = wcnn.load_config(args.preset, QUIET | parse_settings(args.set))
    configs = {name: base.updated(changes) for name, changes in VARIANTS.items() if name not in args.without}
    runs = wcnn.compare(configs, seeds=args.seeds, trial=CascadeTrial(args.stride)).runs

    print(f"{args.preset}, simulated data, {args.seeds} seed(s), settings {args.set}. {describe_hardware()}.")
    print_fdr(runs)
    print_costs(runs)
    print_delays(runs)
    if args.curves:
        plot_curves(runs, args.preset, args.curves)


if __name__ == "__main__":
    main()
