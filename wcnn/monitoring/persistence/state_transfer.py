"""Transfers a monitor's state to another model with the same tags and period."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from wcnn.config import NORMAL_INDEX
from wcnn.data.preprocessing.resampling import is_same_period
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.model_components import ModelComponents
from wcnn.monitoring.inference.pipeline import Pipeline
from wcnn.serialization import pack_fields, restore_fields, split_arrays

_BUFFER = "observation/window-queue/"
_DETECTION = "observation/detection/"
_WARM_UP = "observation/warm-up-rows-left"
_LABELS = ("diagnosis/labels/class-evidence/settled-class", "diagnosis/labels/alarm-evidence/settled-class")
_FLAG_LABEL = "diagnosis/detector-evidence/settled-class"
# The detector's state does not depend on these.
_STATELESS = ("statistic-limits", "drift-range", "drift-below", "drift-above", "constants/hole-")
# These are in plant units, or are counts and flags, so they are valid for any model.
_TRANSFERRED = (
    "samples-so-far",
    "observation/time-grid/",
    "observation/tag-screen/",
    "observation/guard/exceedance-rows",
    "observation/stop",
    "observation/start-up-rows-left",
    "observation/rows-since-gap",
    _BUFFER + "real-rows",
    "diagnosis/alarm-",
    "diagnosis/cause-tags",
    "diagnosis/stop-count",
)


def compute_checksum(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """Return the SHA-256 of `text` and `arrays`, including their names and dtypes."""
    checksum = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        checksum.update(f"{name}:{arrays[name].dtype.str}".encode())
        checksum.update(arrays[name].data)
    return checksum.hexdigest()


def describe_model(model: ModelComponents) -> dict[str, Any]:
    """Return what `transfer_state` needs of the old model. Thresholds do not affect the `detector` hash."""
    values = pack_fields(model.detector)
    arrays, constants = split_arrays(
        {name: values[name] for name in values if not any(part in name for part in _STATELESS)}
    )
    detector_hash = compute_checksum(json.dumps(constants, sort_keys=True), arrays)[:16]
    return {"detector": detector_hash, "tags": model.tags, "classes": model.classes}


def transfer_state(
    old: Mapping[str, Any], description: Mapping[str, Any], period: float | None, model: ModelComponents
) -> Pipeline:
    """Return a pipeline for `model` that continues from the packed state `old` of another model.

    `description` is that model's `describe_model`, which old state files lack. If the detectors' hashes are
    equal, the detector's state is kept. Otherwise it is rebuilt from the buffered rows.
    """
    if list(description.get("tags", model.tags)) != model.tags:
        raise WcnnError("The new model has other tags, or has them in another order. Start a new monitor.")
    if period and model.period and not is_same_period(period, model.period):
        raise WcnnError(
            f"The new model's sample period is {model.period:g} s, not {period:g} s. Start a new monitor."
        )
    is_same_detector = description.get("detector") == describe_model(model)["detector"]
    classes = description.get("classes", [])
    pipeline = Pipeline(model)
    buffered = max(old[_BUFFER + "recent-rows"], old.get(_DETECTION + "recent-rows", ()), key=len)
    rows = np.array(buffered[old[_WARM_UP] :], dtype=float)
    if len(rows):
        pipeline.features.fill_buffers(rows, np.tile(old[_BUFFER + "dead-rows"] > 0, (len(rows), 1)))
    initial = pack_fields(pipeline)
    prefixes = (*_TRANSFERRED, _DETECTION) if is_same_detector else _TRANSFERRED
    transferred = {name: old[name] for name in initial if name in old and name.startswith(prefixes)}
    for name in _LABELS:
        label = old.get(name, NORMAL_INDEX)
        if name in initial and label < len(classes) and classes[label] in model.classes:
            transferred[name] = model.classes.index(classes[label])
    if is_same_detector:  # Only the additional rows of a longer window need a warm-up.
        transferred[_WARM_UP] = old[_WARM_UP] + max(model.window - 1 - len(old[_BUFFER + "recent-rows"]), 0)
    restore_fields(pipeline, initial | transferred)
    decision = pipeline.decision
    if decision.flag_cusum is not None:
        decision.flag_cusum.label = old.get(_FLAG_LABEL, int(decision.alarm.is_active))
    return pipeline
