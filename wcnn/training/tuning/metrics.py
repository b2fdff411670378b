"""The metrics of a trial's networks, and the objective values that a study derives from them."""

import math
import timeit
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from wcnn.config import SearchConfig
from wcnn.evaluation.metrics.classification import compute_f1, compute_mean, compute_mean_fdr
from wcnn.networks import Cascade
from wcnn.networks.devices import wrap_cascade_for_device
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.stage_fitting import compute_validation_confusion
from wcnn.training.trainer.hardware import get_training_device

# By objective: the name of the trial's user attribute, and of the table's column.
METRIC_NAMES = {
    "fdr": "validation_fdr",
    "macro_f1": "macro_f1",
    "parameters": "weights",
    "flops": "mflops",
    "latency": "latency_ms",
}
MAXIMIZED_OBJECTIVES = ("fdr", "macro_f1")
MIN_MFLOPS = 1e-6  # one operation, which keeps the logarithm finite
LATENCY_REPEAT_COUNT = 200


def count_flops(classify: Callable[[torch.Tensor], torch.Tensor], shape: tuple[int, int]) -> int:
    """Return the floating-point operations of one inference on a window of `shape`."""
    # The counter misses the fused kernels of LSTMs and transformers. These three contexts disable them.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with torch.enable_grad(), without_onednn, sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            classify(torch.zeros(1, *shape))
        return counter.get_total_flops()


def compute_macro_f1(counts: np.ndarray) -> float:
    """Return the mean F1 score of the classes that are targets in a confusion matrix, in percent."""
    return (
        compute_mean(list(map(compute_f1, counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)))) or 0.0
    )


def _measure_latency(cascade: Cascade, data: PlantDataModule) -> float:
    """Return the milliseconds of one inference in ONNX Runtime: the minimum, which load affects least."""
    from wcnn.networks.onnx.conversion import to_classifier  # Its imports are slow.

    raw_window = data.corpus.segments["validation"][0].values[: data.config.model.window]
    classifier = to_classifier(cascade, np.stack([raw_window, raw_window]))
    rows, starts = np.zeros(cascade.shape, np.float32), np.zeros(1, np.int64)
    timer = timeit.Timer(lambda: classifier.predict_probabilities(rows, starts))
    return 1000 * min(timer.repeat(LATENCY_REPEAT_COUNT, number=1))


def compute_metrics(cascade: Cascade, data: PlantDataModule, outputs: Sequence[int]) -> dict[str, float]:
    """Return the metrics in `METRIC_NAMES`. The latency needs an export, so only an objective requests it.

    `outputs` has each class's output index in `cascade`, or -1 to omit the class.
    """
    on_device = wrap_cascade_for_device(cascade, get_training_device(data.config.trainer))
    confusion = compute_validation_confusion(data, on_device.classify, outputs)
    metrics = {
        "validation_fdr": compute_mean_fdr(confusion),
        "macro_f1": compute_macro_f1(confusion),
        "weights": sum(parameter.numel() for parameter in cascade.parameters()),
        "mflops": count_flops(cascade.classify, data.shape) / 1e6,
    }
    if "latency" in data.config.search.objectives:
        metrics["latency_ms"] = _measure_latency(cascade, data)
    return metrics


def compute_objective_values(search: SearchConfig, metrics: Mapping[str, float]) -> list[float]:
    """Return the value of each objective. `search.cost_weight` penalizes those that are maximized."""
    penalty = search.cost_weight * math.log2(max(metrics["mflops"], MIN_MFLOPS))
    return [
        metrics[METRIC_NAMES[objective]] - (penalty if objective in MAXIMIZED_OBJECTIVES else 0)
        for objective in search.objectives
    ]


def list_objective_labels(search: SearchConfig) -> list[str]:
    """Return the name of each of `compute_objective_values`, for Optuna's plots and dashboard."""
    prefix = "penalized_" if search.cost_weight else ""
    return [prefix * (name in MAXIMIZED_OBJECTIVES) + METRIC_NAMES[name] for name in search.objectives]
