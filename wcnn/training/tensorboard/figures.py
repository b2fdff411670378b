"""Logging a trained model's metrics and figures to TensorBoard.

TensorBoard lists tags alphabetically and opens on the first. So every tag here sorts after the stages'
curves, `preliminary` and `secondary`.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from wcnn.evaluation import figures, tables
from wcnn.evaluation.metrics.classification import count_confusion, normalize_confusion
from wcnn.monitoring.model import Model
from wcnn.networks import Cascade
from wcnn.networks.base import Network
from wcnn.networks.devices import wrap_network_for_device
from wcnn.summary import Metrics
from wcnn.training.datamodules import PlantDataModule
from wcnn.training.hard_faults import summarize_batch
from wcnn.training.tensorboard.graph import log_graph
from wcnn.training.tensorboard.projector import write_embeddings
from wcnn.training.trainer.hardware import get_training_device

EMBEDDED_WINDOW_COUNT = 630
CURVE_WINDOW_COUNT = 3000  # for each stage's precision-recall curves and confusion matrix
RAW_COMPONENT_COUNT = 50  # principal components of the raw windows
BATCH_SIZE = 128


def _escape_markdown(text: str) -> str:
    return re.sub(r"[^\w\s.,:%()/-]|_", lambda match: f"&#{ord(match[0])};", text)


def _format_markdown_table(rows: list[list[str]]) -> str:
    lines = ["|" + "|".join(map(_escape_markdown, row)) + "|" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines)


def log_split_metrics(logger: TensorBoardLogger, model: Model, split: str, metrics: Metrics) -> None:
    """Log the model's metrics on `split` as scalars, as text and as a confusion matrix."""
    group = "validation_out_of_fold" if split == "out_of_fold" else split
    scalars = {f"{group}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
    for name, class_metrics in metrics["classes"].items():
        for key in ("window_fdr", "diagnosis_delay"):
            if class_metrics[key] is not None:
                scalars[f"{group}_{key}/{name}"] = class_metrics[key]
    logger.log_metrics(scalars, step=0)

    table = _format_markdown_table(tables.build_class_table(metrics))
    paragraphs = map(_escape_markdown, [*tables.format_metric_lines(metrics), *model.summary["findings"]])
    logger.experiment.add_text(split, "\n\n".join([table, *paragraphs]))

    if model.classifier and model.config.trainer.figures:
        figure = figures.confusion_matrix(metrics["confusion"])
        logger.experiment.add_figure(f"summary_confusion/cascade_{split}", figure)


def _select_windows(view: PlantDataModule, max_count: int) -> np.ndarray:
    """Return the indices of class-balanced validation windows of the classes in the stage of `view`."""
    windows = view.windows("validation")
    return windows.select_balanced(max_count, windows.is_scored & (windows.get_targets(view.outputs) >= 0))


def _log_stage_predictions(logger: TensorBoardLogger, network: Network, view: PlantDataModule) -> None:
    """Log a stage's confusion matrix, and each output's precision-recall curve, on validation windows."""
    windows, names = view.windows("validation"), view.output_names
    indices = _select_windows(view, CURVE_WINDOW_COUNT)
    batches = np.array_split(indices, 1 + len(indices) // BATCH_SIZE)
    probabilities = torch.cat([network(windows.get_batch(batch)) for batch in batches]).softmax(1).numpy()
    targets = windows.get_targets(view.outputs)[indices]
    for output in np.unique(targets):
        tag = f"{view.stage}_val_pr/{names[output]}"
        logger.experiment.add_pr_curve(tag, targets == output, probabilities[:, output], global_step=0)
    percents = 100 * normalize_confusion(count_confusion(targets, probabilities.argmax(1), len(names)))
    rows = [
        [name, *(f"{cell:.0f}" if cell >= 0.5 else "" for cell in row)] for name, row in zip(names, percents)
    ]
    table = _format_markdown_table([["% of true class", *names], *rows])
    logger.experiment.add_text(f"validation_confusion/{view.stage}", table)


def _embed_stage(network: Network, view: PlantDataModule) -> dict[str, tuple[np.ndarray, pd.DataFrame]]:
    """Return a stage's embeddings by name, with their metadata. The first stage adds those of its input."""
    windows = view.windows("validation")
    indices = _select_windows(view, EMBEDDED_WINDOW_COUNT)
    batch = windows.get_batch(indices)
    vectors: dict[str, Tensor] = {view.stage: torch.cat(list(map(network.features, batch.split(BATCH_SIZE))))}
    if view.stage == "preliminary":
        vectors["raw_windows"] = _compute_principal_components(batch[..., : len(view.corpus.tags)].flatten(1))
        vectors["window_statistics"] = summarize_batch(batch)
    segment_indices = windows.boundaries.searchsorted(windows.starts[indices], side="right")
    segments, classes = view.corpus.segments["validation"], view.corpus.classes
    metadata = pd.DataFrame(
        {
            "class": [classes[index] for index in windows.classes[indices]],
            "run": [segments[index].recording_name for index in segment_indices],
            "samples since onset": windows.rows_since_onset[indices],
        }
    )
    return {name: (values.flatten(1).numpy(), metadata) for name, values in vectors.items()}


def _compute_principal_components(points: Tensor) -> Tensor:
    left_vectors, singular_values, _ = torch.pca_lowrank(points, min(RAW_COMPONENT_COUNT, *points.shape))
    return left_vectors * singular_values


def log_figures(logger: TensorBoardLogger, cascade: Cascade, data: PlantDataModule) -> None:
    """Log the graph of a cascade on the CPU, and each stage's curves, confusion matrix and embeddings."""
    log_graph(logger.experiment, cascade)
    device = get_training_device(data.config.trainer)
    embeddings: dict[str, tuple[np.ndarray, pd.DataFrame]] = {}
    for view in (data.for_stage("preliminary", cascade.hard), data.for_stage("secondary", cascade.hard)):
        if getattr(cascade, view.stage) is not None and len(_select_windows(view, 1)):
            network = wrap_network_for_device(getattr(cascade, view.stage), device)
            with torch.inference_mode():
                _log_stage_predictions(logger, network, view)
                embeddings |= _embed_stage(network, view)
    write_embeddings(Path(logger.log_dir), embeddings)
