"""Batch prediction: the readings, probabilities or embeddings of an entire recording, file or DataFrame."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from wcnn.config import DataConfig
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.data.readers.reader import log_notes, prefix_errors, read
from wcnn.data.readers.table_files import from_frame
from wcnn.data.readers.wide_format import to_recording
from wcnn.data.recording import Recording, find_tags, require_tags, to_seconds
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.feature_pipeline import Batch, FeaturePipeline
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.onnx_classifier import OnnxClassifier
from wcnn.monitoring.inference.pipeline import (
    Pipeline,
    calibrate_probabilities,
    classify_samples,
    get_chunk_size,
    get_network_inputs,
)
from wcnn.monitoring.reading import Result

_COLUMN_TYPES = {"confidence": float, "score": float, "alarm": bool}


def get_data_config(model: ModelComponents, *, with_labels: bool = False) -> DataConfig:
    """Return the training `data` config for the model's tags. `events` and `exclude` need `with_labels`."""
    config = model.config.data.model_copy(update={"tags": model.tags})
    return config if with_labels else config.model_copy(update={"events": None, "exclude": []})


def check_compatibility(model: ModelComponents, recording: Recording) -> None:
    """Raise WcnnError if `recording` lacks one of the model's tags or has a different sample period."""
    require_tags(model.tags, recording.tags, recording.name)
    if not model.period or not recording.period or len(recording) <= model.grid_rule.irregular_step_count:
        return
    if not is_same_period(recording.period, model.period, model.grid_rule.period_tolerance):
        raise WcnnError(
            f"{recording.name} has a sample period of {recording.period:g} s and the model one of "
            f"{model.period:g} s. Export or resample it at that period (data.resample), or train on this one."
        )


def read_single_recording(model: ModelComponents, path: str | Path) -> Recording:
    """Return the recording in a file. Raise WcnnError if it contains several."""
    recordings = read(path, get_data_config(model), model.format)
    if len(recordings) > 1:
        raise WcnnError(f"{path} has {len(recordings)} recordings. Monitor one at a time, or use evaluate.")
    log_notes(recordings)
    return recordings[0]


def iterate_chunks(
    model: ModelComponents, recording: Recording, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield the values of the model's tags and the times in seconds, `size` rows at a time."""
    check_compatibility(model, recording)
    seconds = None if recording.time is None else to_seconds(recording.time)
    columns = find_tags(model.tags, recording.tags)
    for start in range(0, len(recording), size):
        rows = slice(start, start + size)
        yield recording.values[rows].take(columns, axis=1), None if seconds is None else seconds[rows]


def iterate_classified_batches(
    model: ModelComponents, recording: Recording
) -> Iterator[tuple[np.ndarray, Batch, np.ndarray]]:
    """Yield the row indices, batches and calibrated probabilities of the rows that get a `window_label`."""
    features = FeaturePipeline(model)
    offset = 0
    for values, seconds in iterate_chunks(model, recording, get_chunk_size(model)):
        for output, classified in classify_samples(features, values, seconds):
            for batch, probabilities in classified:
                if probabilities is not None and len(probabilities):
                    yield offset + batch.samples, batch, calibrate_probabilities(model, probabilities)
            offset += output.sample_count


def compute_probabilities(model: ModelComponents, recording: Recording) -> pd.DataFrame:
    """Return rows x classes of calibrated probabilities, with NaN where a row has no `window_label`."""
    values = np.full((len(recording), len(model.classes)), np.nan)
    for rows, _, probabilities in iterate_classified_batches(model, recording):
        values[rows] = probabilities
    return pd.DataFrame(values, columns=model.classes)


def compute_embeddings(
    model: ModelComponents, recording: Recording, classifier: OnnxClassifier
) -> pd.DataFrame:
    """Return rows x features of `classifier`'s embeddings, with NaN where a row has no `window_label`."""
    # One window of zeros gives the feature count, even if `recording` has no window.
    zeros = np.zeros((model.window, len(model.tags) * (2 if model.config.model.whiten else 1)), np.float32)
    (probe,) = classifier.compute_embeddings(zeros, np.arange(1))
    values = np.full((len(recording), len(probe)), np.nan, dtype=np.float32)
    for rows, batch, _ in iterate_classified_batches(model, recording):
        values[rows] = classifier.compute_embeddings(get_network_inputs(model, batch), batch.starts)
    return pd.DataFrame(values)


def predict_recording(
    model: ModelComponents,
    recording: Recording,
    probabilities: np.ndarray | None = None,
    warnings: list[str] | None = None,
) -> pd.DataFrame:
    """Return a reading for each row of `recording`, from a `Pipeline` that fills the last arguments."""
    pipeline = Pipeline(model, probabilities, warnings)
    columns: dict[str, list[object]] = {name: [] for name in Result._fields}
    for values, seconds in iterate_chunks(model, recording, get_chunk_size(model)):
        for column, cells in zip(columns.values(), zip(*pipeline.process_samples(values, seconds))):
            column += cells
    typed = {name: pd.Series(cells, dtype=_COLUMN_TYPES.get(name, object)) for name, cells in columns.items()}
    frame = pd.DataFrame(typed)
    frame.insert(0, "time", np.arange(len(frame)) if recording.time is None else recording.time)
    return frame


def apply_to_data(
    function: Callable[[ModelComponents, Recording], pd.DataFrame],
    model: ModelComponents,
    data: pd.DataFrame | str | Path,
) -> pd.DataFrame:
    """Return the result of `function`, which has a row for each row of a recording, for a frame or a file.

    It has the rows and the index of a wide frame. Otherwise it has a row for each sample, after resampling.
    """
    if isinstance(data, str | Path):
        return function(model, read_single_recording(model, data))
    if not isinstance(data, pd.DataFrame):
        raise WcnnError(f"data must be a path or a DataFrame with named tags, not {type(data).__name__}.")
    table = from_frame(data)
    config = get_data_config(model)
    is_wide = any(index >= 0 for index in find_tags(model.tags, list(table.frame.columns)))
    with prefix_errors("the frame"):
        recording = to_recording(table, "the frame", config, keep_all_rows=is_wide, known=model.format)
        tolerance = model.grid_rule.period_tolerance
        has_model_period = is_same_period(recording.period or 0, model.period or 0, tolerance)
        is_resampled = is_wide and config.resample and len(recording) > 1 and not has_model_period
        if is_resampled:
            recording = to_recording(table, "the frame", config, known=model.format)
    if is_resampled or not is_wide:
        return function(model, recording)
    # Rows are processed in the given order, as in a stream, unless the entire frame is in reverse time order.
    time = recording.time
    step = -1 if time is not None and time.is_monotonic_decreasing and not time.is_monotonic_increasing else 1
    return function(model, recording[::step])[::step].set_axis(data.index)
