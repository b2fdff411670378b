"""The columns of a comparison's tables: each metric's heading, its value in a run, and its direction."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

import pandas as pd

from wcnn.errors import WcnnError

Direction = Literal["max", "min"] | None
Metric = str | Callable[[Mapping[str, Any]], float | None]
Columns = Sequence[str] | Mapping[str, Metric | tuple[Metric, Direction]]

SHARED_NOISE_KEY = "shared_noise_percent"


class Column(NamedTuple):
    """A metric's dotted key or function, and whether its best value is the `max` or the `min`."""

    metric: Metric
    direction: Direction


# The heading and the direction of each metric of a run, and then of each metric of a class.
RUN_METRICS: dict[str, tuple[str, Direction]] = {
    "mean_window_fdr": ("Window FDR, %", "max"),
    "mean_online_fdr": ("Online FDR, %", "max"),
    "macro_f1": ("Macro F1, %", "max"),
    "macro_auroc": ("AUROC, %", "max"),
    "normal_recall": ("Normal recall, %", "max"),
    "false_alarms": ("False alarms", "min"),
    "false_alarms_per_week": ("False alarms a week", "min"),
    "normal_hours": ("Normal operation, h", None),
    "normal_in_alarm": ("Normal in alarm, %", "min"),
    "normal_flagged": ("Normal flagged, %", "min"),
    "mean_detection_delay": ("Detection delay, min", "min"),
    "mean_diagnosis_delay": ("Diagnosis delay, min", "min"),
    "missed_episodes": ("Episodes missed", "min"),
    "missed_diagnoses": ("Diagnoses missed", "min"),
    "calibration_error": ("Calibration error, points", "min"),
    "detection_tpr": ("Detection TPR, %", "max"),
    "detection_fpr": ("Detection FPR, %", "min"),
    "cdr": ("CDR, %", "max"),
    "add": ("ADD, samples", "min"),
    "add_missed": ("Episodes missed by ADD", "min"),
    "comparator.far": ("FAR, %", "min"),
    "comparator.detection_rate": ("Detection rate, %", "max"),
    "comparator.latency": ("Alarm latency, min", "min"),
    "comparator.missed": ("Onsets missed", "min"),
    "weights": ("Weights", "min"),
    "training_seconds": ("Training and test, s", "min"),
    SHARED_NOISE_KEY: ("Test rows that share noise with training, %", None),
}
CLASS_METRICS: dict[str, tuple[str, Direction]] = {
    "window_fdr": ("window FDR, %", "max"),
    "online_fdr": ("online FDR, %", "max"),
    "f1": ("F1, %", "max"),
    "auroc": ("AUROC, %", "max"),
    "tpr": ("TPR, %", "max"),
    "fpr": ("FPR, %", "min"),
    "detection_delay": ("detection delay, min", "min"),
    "diagnosis_delay": ("diagnosis delay, min", "min"),
    "missed_detection": ("missed detections", "min"),
    "missed_diagnosis": ("missed diagnoses", "min"),
}
DEFAULT_KEYS = (
    *("mean_window_fdr", "mean_online_fdr", "macro_f1", "macro_auroc", "normal_recall"),
    *("false_alarms_per_week", "normal_in_alarm"),
    # The mean delay covers only the detected faults, so the missed episodes are shown next to it.
    *("mean_detection_delay", "missed_episodes", "weights", "training_seconds"),
)


def _describe_metric(key: str) -> tuple[str, Direction] | None:
    """Return the heading and the direction of the dotted `key`, or None if it is not in the tables above."""
    prefix, _, metric = key.rpartition(".")
    if prefix.startswith("classes.") and metric in CLASS_METRICS:
        heading, direction = CLASS_METRICS[metric]
        return f"{prefix.removeprefix('classes.')}: {heading}", direction
    return RUN_METRICS.get(key)


def flatten_metrics(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's metrics by dotted key, with the mean delays and missed episodes over its classes."""
    (metrics,) = pd.json_normalize(dict(run)).to_dict("records")
    if isinstance(run.get("classes"), dict):
        keys = ["detection_delay", "diagnosis_delay", "missed_detection", "missed_diagnosis"]
        classes = pd.DataFrame(list(run["classes"].values()), columns=keys, dtype=float)
        metrics.setdefault("mean_detection_delay", classes["detection_delay"].mean())
        metrics.setdefault("mean_diagnosis_delay", classes["diagnosis_delay"].mean())
        metrics.setdefault("missed_episodes", classes["missed_detection"].sum())
        metrics.setdefault("missed_diagnoses", classes["missed_diagnosis"].sum())
    return {SHARED_NOISE_KEY: 0.0} | metrics


def check_metric_key(key: str, available_keys: Collection[str] | None = None) -> None:
    """Raise `WcnnError` unless `key` is in `RUN_METRICS` or `available_keys`, the runs' numeric keys.

    Before the runs exist, `available_keys` is None, and a key of `CLASS_METRICS` may name any class.
    """
    if key in RUN_METRICS or (_describe_metric(key) if available_keys is None else key in available_keys):
        return
    matches = get_close_matches(key, [*RUN_METRICS, *(available_keys or ())], n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(RUN_METRICS)}."
    raise WcnnError(
        f"The column {key} is not a numeric metric. {hint} A class's metric is classes.NAME.KEY, with a KEY "
        f"from {', '.join(CLASS_METRICS)}."
    )


def resolve_columns(columns: Columns, available_keys: Collection[str]) -> dict[str, Column]:
    """Return each heading's `Column`. A key has its metric's direction, and a function has none."""
    if not isinstance(columns, Mapping):
        keys = [columns] if isinstance(columns, str) else columns
        columns = {(_describe_metric(key) or (key,))[0]: key for key in keys}
    resolved = {}
    for heading, entry in columns.items():
        if not isinstance(entry, tuple):
            description = _describe_metric(entry) if isinstance(entry, str) else None
            entry = (entry, description[1] if description else None)
        if len(entry) != 2 or entry[1] not in ("max", "min", None):
            raise WcnnError(f'The column {heading} must be a metric, or (metric, "max", "min" or None).')
        if not callable(entry[0]):
            check_metric_key(str(entry[0]), available_keys)
        resolved[heading] = Column(*entry)
    return resolved
