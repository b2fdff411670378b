"""`Model.explain`: attribution of a class probability to tags, times and wavelet bands."""

from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from wcnn.config import WaveletConfig
from wcnn.data.parsing.timestamps import parse_times
from wcnn.data.readers.reader import read
from wcnn.data.recording import Recording, find_tags, format_names
from wcnn.errors import WcnnError
from wcnn.evaluation.explanation import Explanation
from wcnn.monitoring.inference.batch_prediction import get_data_config
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.networks.cascade import Cascade
from wcnn.networks.cascade_loading import Networks, load_cascade
from wcnn.networks.explanation.integrated_gradients import compute_attributions
from wcnn.networks.explanation.reference_windows import (
    MAX_NORMAL_WINDOW_COUNT,
    ScoredWindow,
    sample_evenly,
    scan_windows,
)
from wcnn.networks.onnx.conversion import MIN_AGREEING_FRACTION

PROBABILITY_TOLERANCE = 0.01  # between the rebuilt networks and the stored graph
PAIR_BATCH_SIZE = 64  # Pairs of a window and a baseline that are integrated together. It bounds the memory.

Frame: TypeAlias = pd.DataFrame | str | Path


class _Target(NamedTuple):
    """A window to explain, and the normal windows to compare it with."""

    window: ScoredWindow
    baselines: list[np.ndarray]


def _read_recording(model: ModelComponents, data: Frame) -> Recording:
    recordings = read(data, get_data_config(model), model.format)
    if len(recordings) > 1:
        raise WcnnError(f"The data contains {len(recordings)} recordings. Explain one at a time.")
    return recordings[0]


def _get_times(recording: Recording) -> pd.Index:
    return pd.RangeIndex(len(recording)) if recording.time is None else recording.time


def _find_sample_index(model: ModelComponents, recording: Recording, at: Any) -> int:
    """Return the index of the last row of `recording` whose time is not after `at`."""
    times = _get_times(recording)
    if isinstance(at, str) and isinstance(times, pd.DatetimeIndex):  # Parse it in the data's format.
        (time,), _ = parse_times(pd.Series([at]), model.config.data, recording.format)
        if isinstance(time, pd.Timestamp):
            at = time if time.tz else time.tz_localize(times.tz, ambiguous=True, nonexistent="NaT")
    try:
        row_count = np.count_nonzero(times <= at)
    except (TypeError, ValueError):
        raise WcnnError(f"`at` cannot be {at!r}. Give a reading's `time`, such as {times[-1]}.") from None
    if not row_count:
        raise WcnnError(f"The data begins at {times[0]}, after {at}. Give a later time.")
    if row_count == len(times) and times[-1] != at:
        raise WcnnError(f"The data ends at {times[-1]}, before {at}. Give an earlier time.")
    return int(row_count) - 1


def _sample_normal_windows(model: ModelComponents, data: Frame, count: int) -> list[np.ndarray]:
    scanned = scan_windows(model, _read_recording(model, data))
    windows = deque((window.rows for window, _ in scanned if window.is_normal), MAX_NORMAL_WINDOW_COUNT)
    if not windows:
        raise WcnnError("No window of `normal` is classified as normal. Pass a longer normal recording.")
    return sample_evenly(windows, count)


def _select_targets(
    model: ModelComponents, recording: Recording, times: list[Any] | None, baseline_count: int
) -> list[_Target]:
    """Return the window that ends at each of `times`, or else the newest, with the baselines before it."""
    if times is None:
        for window, normal_windows in deque(scan_windows(model, recording), maxlen=1):
            return [_Target(window, sample_evenly(normal_windows, baseline_count))]
        indices = [len(recording) - 1]  # It has no window, which the error below reports.
    else:
        indices = [_find_sample_index(model, recording, time) for time in times]
    selected = set(indices)
    targets = {
        window.sample_index: _Target(window, sample_evenly(normal_windows, baseline_count))
        for window, normal_windows in scan_windows(model, recording[: max(indices, default=0) + 1])
        if window.sample_index in selected
    }
    if unscored := selected - targets.keys():
        raise WcnnError(
            f"No window was scored at {_get_times(recording)[min(unscored)]}: the plant was stopped, tags "
            f"were missing, or there are fewer than {model.warm_up_rows + 1} consecutive rows. Choose a "
            "reading with a window_label."
        )
    return [targets[index] for index in indices]


def _calibrate_probabilities(model: ModelComponents, probabilities: Tensor) -> Tensor:
    adjusted = probabilities.double() @ torch.tensor(model.calibration.adjustment, dtype=torch.float64)
    return adjusted / adjusted.sum(1, keepdim=True)


@torch.no_grad()
def _predict_probabilities(model: ModelComponents, cascade: Cascade, windows: list[np.ndarray]) -> np.ndarray:
    batches = torch.tensor(np.stack(windows)).split(PAIR_BATCH_SIZE)
    return _calibrate_probabilities(model, torch.cat([cascade(batch) for batch in batches])).numpy()


def _compute_mean_attributions(
    model: ModelComponents,
    cascade: Cascade,
    targets: list[_Target],
    classes: list[int],
    wavelet: WaveletConfig,
) -> np.ndarray:
    """Return targets x bands x rows x tags: each target's attributions, averaged over its baselines."""

    def select_probability(class_index: int, probabilities: Tensor) -> Tensor:
        return _calibrate_probabilities(model, probabilities)[:, class_index]

    means = np.zeros((len(targets), wavelet.level + 1, cascade.shape[0], len(model.tags)))
    for class_index in set(classes):
        members = [index for index, other in enumerate(classes) if other == class_index]
        pairs = [(index, baseline) for index in members for baseline in targets[index].baselines]
        for start in range(0, len(pairs), PAIR_BATCH_SIZE):
            indices, baselines = zip(*pairs[start : start + PAIR_BATCH_SIZE])
            windows = torch.tensor(np.stack([targets[index].window.rows for index in indices]))
            function = partial(select_probability, class_index)
            values = compute_attributions(
                cascade, function, windows, torch.tensor(np.stack(baselines)), wavelet
            )
            for index, pair_values in zip(indices, values.numpy()):
                means[index] += pair_values / len(targets[index].baselines)
    return means


def _get_class_index(model: ModelComponents, label: str | None, window: ScoredWindow) -> int:
    if label is None:
        return int(window.probabilities.argmax())
    (index,) = find_tags([label], model.classes)
    if index < 0:
        choices = format_names(model.classes, max_count=25)
        raise WcnnError(f"The model has no class {label}. Choose among {choices}.")
    return index


def _resolve_wavelet(model: ModelComponents, name: str | None, level: int | None) -> WaveletConfig:
    """Return the wavelet of the bands: `name` and `level`, or by default the model's."""
    settings = model.config.model
    stages = [stage for stage in (settings.preliminary, settings.secondary) if not stage.network]
    default = next((stage.wavelet for stage in stages if stage.wavelet), WaveletConfig())
    if level is not None and level not in range(1, 7):
        raise WcnnError(f"The wavelet `level` cannot be {level!r}. Give 1 to 6.")
    return WaveletConfig(name=name or default.name, level=level or default.level)


def _compute_row_times(
    model: ModelComponents, recording: Recording, sample_index: int, row_count: int
) -> pd.Index:
    """Return the times of a window's last `row_count` rows, on the sampling grid: the data may skip some."""
    row_lags = np.arange(row_count)[::-1]
    newest = _get_times(recording)[sample_index]
    if recording.time is None:
        return pd.Index(newest - row_lags, name="time")
    seconds = row_lags * (model.period or recording.period or 1)
    offsets = pd.to_timedelta(seconds, unit="s") if isinstance(newest, pd.Timestamp) else seconds
    return pd.Index(newest - offsets, name="time")


def explain(
    model: ModelComponents,
    frame: Frame,
    at: Any = None,
    label: str | None = None,
    *,
    normal: Frame | None = None,
    baselines: int = 8,
    wavelet: str | None = None,
    level: int | None = None,
    networks: Networks | None = None,
) -> Explanation | list[Explanation]:
    """Attribute a class's probability on one window, or on each of many, to tags, times and wavelet bands.

    The probability is the calibrated one that determines `window_label`. Its increase from normal
    windows to this one is attributed by integrated gradients. It imports no module that the model names.

    Args:
        model: A model that was trained on faults.
        frame: A frame or a file, with a column for each of the model's tags. Start it before the fault.
        at: The `time` of a reading: where the window ends. By default, the newest that has a window.
            A list, array, Series or Index of times explains each of them, in shared batches.
        label: The class to explain. By default, the window's `window_label`.
        normal: A frame or a file of normal operation at the same load, to compare the window with. By
            default, the windows of `frame` before it that are classified as normal.
        baselines: How many normal windows to average over. The run time is proportional to it.
        wavelet: The name of the wavelet that splits the bands. By default, the model's.
        level: Its depth. By default, the model's.
        networks: Under `preliminary` or `secondary`, the class or an instance of a stage's network. It is
            needed for your own network, unless the program has imported that already.

    Returns:
        The attributions, with sums by tag, time and band, and a plot. For a list of times, a list.

    Raises:
        WcnnError: If the model has no networks or their code is not imported, there is no such window, or
            there is no normal window to compare it with.

    Example:
        >>> explanation = model.explain(frame, at="2026-03-13 06:00")
        >>> explanation.tags.head(3)
        >>> explanation.plot().savefig("why.png")
        >>> explanations = model.explain(frame, at=frame["time"][300::10])
    """
    if model.classifier is None:
        raise WcnnError("This model has no network to explain. See the `tags` field of its readings.")
    if baselines < 1:
        raise WcnnError(f"`baselines` cannot be {baselines}. Give 1 or more normal windows to average over.")
    wavelet_config = _resolve_wavelet(model, wavelet, level)
    cascade = load_cascade(model.classifier.tensors, model.config.model, model.classes, model.hard, networks)
    cascade.requires_grad_(False)

    recording = _read_recording(model, frame)
    is_batch = pd.api.types.is_list_like(at)
    targets = _select_targets(
        model, recording, list(at) if is_batch else None if at is None else [at], baselines
    )
    if not targets:
        return []
    classes = [_get_class_index(model, label, window) for window, _ in targets]
    rebuilt_probabilities = _predict_probabilities(model, cascade, [window.rows for window, _ in targets])
    errors = np.abs(rebuilt_probabilities - [window.probabilities for window, _ in targets]).max(axis=1)
    if np.mean(errors <= PROBABILITY_TOLERANCE) < MIN_AGREEING_FRACTION:
        raise WcnnError(
            "The networks rebuilt from the model's settings do not reproduce its probabilities. Pass those "
            "that it was trained with, as networks={'preliminary': ...}."
        )
    if normal is not None:
        normal_windows = _sample_normal_windows(model, normal, baselines)
        targets = [_Target(window, normal_windows) for window, _ in targets]
    for window, normal_windows in targets:
        if not normal_windows:
            raise WcnnError(
                f"No window before {_get_times(recording)[window.sample_index]} is classified as normal, so "
                f"there is no baseline. Start `frame` at least {model.window} rows before the fault, or pass "
                "normal rows at the same load as `normal`."
            )

    attributions = _compute_mean_attributions(model, cascade, targets, classes, wavelet_config)
    row_count = cascade.shape[0]
    explanations = []
    for (window, normal_windows), class_index, values in zip(targets, classes, attributions):
        times = _compute_row_times(model, recording, window.sample_index, row_count)
        baseline_probabilities = _predict_probabilities(model, cascade, normal_windows)[:, class_index]
        normal_rows = np.concatenate(normal_windows)
        normal_moments = [normal_rows.mean(axis=0), normal_rows.std(axis=0, ddof=1)]
        explanation = Explanation(
            label=model.classes[class_index],
            probability=float(window.probabilities[class_index]),
            baseline_probability=float(baseline_probabilities.mean()),
            values=values,
            window=pd.DataFrame(window.rows[-row_count:], times, model.tags),
            normal=pd.DataFrame(np.array(normal_moments), ["mean", "std"], model.tags),
        )
        explanations.append(explanation)
    return explanations if is_batch else explanations[0]
