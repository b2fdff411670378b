"""`wcnn.score`: the metrics of `evaluate`, for the predictions of any method."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from wcnn.config import NORMAL, DataConfig
from wcnn.data import size_limits
from wcnn.data.parsing.labels import list_class_names, to_labels, unify_class_names
from wcnn.data.parsing.timestamps import parse_duration
from wcnn.data.preprocessing.resampling import estimate_sample_period
from wcnn.data.recording import Recording, format_names, to_seconds
from wcnn.errors import WcnnError
from wcnn.evaluation.metrics.accumulator import UNKNOWN, MetricsAccumulator
from wcnn.evaluation.metrics.row_masks import split_at_long_gaps
from wcnn.summary import Metrics

log = logging.getLogger(__name__)


def _to_column(values: Any, name: str, row_count: int | None = None, *, allow_na: bool = False) -> pd.Series:
    """Validate the one-dimensional argument `name`, and return it as a Series with a default index."""
    if np.ndim(values) != 1:
        raise WcnnError(f"{name} needs one value for each row, and has the shape {np.shape(values)}.")
    # `np.asarray` would convert a NaN in a list of strings to "nan".
    is_native = isinstance(values, list | tuple | pd.Series | pd.Index)
    column = pd.Series(values if is_native else np.asarray(values))
    if row_count is not None and len(column) != row_count:
        raise WcnnError(f"truth has {row_count:,} rows and {name} has {len(column):,}. Give equal lengths.")
    if not allow_na and column.isna().any():
        raise WcnnError(f"{name} has missing values. Fill them, or drop those rows.")
    return column.reset_index(drop=True)


def _to_label_recording(labels: np.ndarray) -> Recording:
    """Return a recording that has `labels` and no tags."""
    return Recording("labels", [], np.empty((len(labels), 0)), labels, labelled=True)


def _to_class_names(targets: pd.Series, predictions: pd.Series, normal: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return both columns as class names with consistent spelling. A missing prediction is None."""
    data_config = DataConfig() if normal is None else DataConfig(normal=[str(normal)])
    cells = pd.concat([targets.astype(object), predictions.astype(object)])
    values = cells.dropna().unique()
    if len(values) > size_limits.MAX_CLASSES or any(isinstance(cell, float) and cell % 1 for cell in values):
        raise WcnnError(f"Labels must be names or integers, of at most {size_limits.MAX_CLASSES} classes.")
    labels = to_labels(cells, "", data_config)  # There is no file name to match against `data.classes`.
    (combined,) = unify_class_names([_to_label_recording(labels)])
    target_names, predicted_names = np.split(combined.labels, 2)
    predicted_names[predictions.isna().to_numpy()] = None

    target_faults = set(target_names) - {NORMAL}
    predicted_faults = set(predicted_names) - {NORMAL, UNKNOWN, None}
    if target_faults and predicted_faults and not target_faults & predicted_faults:
        names = format_names(sorted(predicted_faults))
        log.warning("No predicted fault (%s) is among the true labels.", names)
    return target_names, predicted_names


def _to_alarm_mask(alarms: pd.Series) -> pd.Series:
    if not set(alarms) <= {0, 1}:
        raise WcnnError("alarms must be True or False, or 1 or 0.")
    return alarms.astype(bool)


def _to_probabilities(confidence: pd.Series) -> pd.Series:
    probabilities = pd.to_numeric(confidence, errors="coerce").astype(float)
    if not (probabilities.between(0, 1) | confidence.isna()).all():
        raise WcnnError("confidence must be a probability from 0 to 1.")
    return probabilities


def _to_time_index(times: pd.Series) -> pd.Index:
    if pd.api.types.is_timedelta64_dtype(times):
        return pd.Index(times.dt.total_seconds())
    if not (pd.api.types.is_datetime64_any_dtype(times) or pd.api.types.is_numeric_dtype(times)):
        raise WcnnError("times must be dates or seconds. Convert text with pandas.to_datetime.")
    return pd.Index(times)


def _assign_period(run: Recording, period: float | None) -> Recording:
    """Return `run` with `period` or, without one, with the period of its times, which must increase."""
    if run.time is None:
        return replace(run, period=period)
    seconds = to_seconds(run.time)
    if not (np.diff(seconds) > 0).all():
        raise WcnnError("times must increase within a run. Sort the rows, and give each row's run in runs.")
    return replace(run, period=period or estimate_sample_period(seconds))


def _to_readings(run: Recording, inputs: pd.DataFrame, window: int, unknown_is_class: bool) -> pd.DataFrame:
    """Convert one run's `prediction`, `confidence` and optional `alarm` columns to a monitor's readings."""
    predictions = inputs["prediction"]
    is_missing = predictions.isna().to_numpy()
    is_fault = ~is_missing & (predictions != NORMAL).to_numpy()
    is_unknown = (predictions == UNKNOWN).to_numpy() & (not unknown_is_class)
    is_warm_up = np.zeros(len(run), dtype=bool)
    for rows in split_at_long_gaps(run):
        is_warm_up[rows][: window - 1] = True
    conditions = [is_missing & is_warm_up, is_missing, is_unknown, is_fault]
    fault_flags = pd.Series(is_fault, index=inputs.index, dtype=float).mask(is_missing)
    columns = {
        "status": np.select(conditions, ["warming_up", "no_data", "unknown", "fault"], "normal"),
        "label": predictions.mask(is_unknown),
        "window_label": predictions,
        "confidence": inputs["confidence"].mask(is_missing | is_unknown),
        "score": 2 * fault_flags,  # The detection threshold is 1.
        # As in the monitor, an alarm stays active through rows without a prediction.
        "alarm": inputs["alarm"] if "alarm" in inputs else fault_flags.ffill() == 1,
    }
    return pd.DataFrame(columns)


def score(
    truth: ArrayLike,
    predicted: ArrayLike,
    *,
    alarms: ArrayLike | None = None,
    confidence: ArrayLike | None = None,
    times: ArrayLike | None = None,
    period: float | str | None = None,
    runs: ArrayLike | None = None,
    window: int = 1,
    normal: str | int | None = None,
) -> Metrics:
    """Compute the metrics of any method's predictions, with the code and definitions of `wcnn.evaluate`.

    Every array has one value for each sample, matched by position and in time order within a run.

    Args:
        truth: The target class: a name or an integer.
        predicted: The predicted class, used as both `label` and `window_label`, or `unknown` for an
            unidentified fault. None or NaN is scored as wrong, except in a run's first `window` - 1 rows.
        alarms: Whether an alarm is active. By default, one is wherever a fault is predicted.
        confidence: The probability of the predicted class, for the calibration error.
        times: Dates or seconds, from which the gaps and the period are derived.
        period: The sample period, in seconds or as text such as `3min`. Without it or `times`, one minute.
        runs: Each row's run identifier. By default, all rows are one run.
        window: The method's window length. The fault diagnosis rate covers only single-class windows.
        normal: The label that means no fault, in addition to `normal`. By default, 0 and False.

    Returns:
        The keys of `wcnn evaluate --json`. Under `comparator`, a row is flagged if a fault is predicted.

    Raises:
        WcnnError: The arrays differ in length or contain invalid values.

    Example:
        >>> metrics = wcnn.score([0, 0, 4, 4, 4, 4], [0, 0, 0, 7, 4, 4], period="3min")
        >>> metrics["detection_tpr"], metrics["add"]
        (75.0, 1.0)
    """
    target_column = _to_column(truth, "truth")
    row_count = len(target_column)
    if not row_count or window < 1:
        raise WcnnError(f"truth has {row_count:,} rows and window is {window}. Both must be at least 1.")
    prediction_column = _to_column(predicted, "predicted", row_count, allow_na=True)
    targets, predictions = _to_class_names(target_column, prediction_column, normal)
    inputs = pd.DataFrame({"prediction": pd.Series(predictions, dtype=object), "confidence": np.nan})
    if alarms is not None:
        inputs["alarm"] = _to_alarm_mask(_to_column(alarms, "alarms", row_count))
    if confidence is not None:
        confidence_column = _to_column(confidence, "confidence", row_count, allow_na=True)
        inputs["confidence"] = _to_probabilities(confidence_column)
    recording = _to_label_recording(targets)
    if times is not None:
        recording.time = _to_time_index(_to_column(times, "times", row_count))
    if period is not None:
        period = parse_duration(period if isinstance(period, str) else f"{period}s", "period")
    run_ids = np.zeros(row_count) if runs is None else _to_column(runs, "runs", row_count)

    predicted_classes = predictions[pd.notna(predictions) & (predictions != UNKNOWN)]
    classes = list_class_names([recording, _to_label_recording(predicted_classes)])
    accumulator = MetricsAccumulator(classes, window, period)
    for _, run_inputs in inputs.groupby(run_ids, sort=False, observed=True):
        run = _assign_period(recording[run_inputs.index.to_numpy()], period)
        readings = _to_readings(run, run_inputs, window, unknown_is_class=UNKNOWN in classes)
        accumulator.add_recording(run, readings)
    return accumulator.compute_metrics()
