"""The part of an update that needs training: the networks, and the multi-scale detector."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wcnn.config import NORMAL, Config
from wcnn.data.parsing.labels import list_class_names
from wcnn.data.readers.event_labeling import UNANNOTATED
from wcnn.data.recording import Recording, find_constant_spans, format_names
from wcnn.data.row_operations import dilate_mask, find_slices
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.errors import WcnnError
from wcnn.monitoring.inference.cusum import CusumRule
from wcnn.monitoring.model import Model
from wcnn.updating.constants import UPDATE
from wcnn.updating.detector_update import DetectorUpdate
from wcnn.updating.row_selection import RowSelection
from wcnn.updating.update_data import UpdateData


class Retraining(NamedTuple):
    """The new model, the episodes of the new data that it was trained on, and messages for the user."""

    model: Model
    episodes: list[slice]
    messages: list[str]


def find_fault_episodes(labels: np.ndarray) -> list[slice]:
    """Return each episode: a span of consecutive rows with one fault's label."""
    spans = find_constant_spans(labels)
    return [slice(start, stop) for start, stop in spans if labels[start] not in (NORMAL, UNANNOTATED)]


def require_classes(model: Model, classes: Sequence[str]) -> None:
    """Raise unless `classes`, which are the history's, include all of the model's."""
    if missing := [name for name in model.classes if name not in classes]:
        raise WcnnError(
            f"The history has no episode of {format_names(missing)} to train on, so the new model would "
            "forget it. Give all training data, with its labels or with its event list at its original path."
        )


def _select_episodes(data: UpdateData, history: Sequence[Recording], classes: Sequence[str]) -> list[slice]:
    """Return the episodes of `classes`, except the newest of each fault that has enough of them."""
    episodes = [rows for rows in find_fault_episodes(data.labels) if data.labels[rows.start] in classes]
    all_labels = [data.labels, *(recording.labels for recording in history)]
    counts = Counter(labels[rows.start] for labels in all_labels for rows in find_fault_episodes(labels))
    newest = {data.labels[rows.start]: rows for rows in episodes}
    held_out = [rows for name, rows in newest.items() if counts[name] >= UPDATE.min_episode_count]
    return [rows for rows in episodes if rows not in held_out]


def _extract_segments(
    data: UpdateData, selection: RowSelection, episodes: Sequence[slice]
) -> list[Recording]:
    """Return the normal rows and the episodes as recordings. An episode keeps the normal rows before it."""
    is_normal = selection.learned
    is_fault = np.zeros(len(is_normal), dtype=bool)
    for rows in episodes:
        is_fault[rows] = True
    is_lead_in = dilate_mask(is_fault, before=UPDATE.margin_rows, after=0) & ~selection.excluded
    is_selected = is_normal | is_fault | is_lead_in
    # A long normal run is cut in four, or a split could keep all of a new load out of training.
    max_rows = max(UPDATE.min_state_rows, int(is_normal.sum()) // 4)
    segments = []
    for recording, mask in zip(data.recordings, data.split_by_recording(is_selected)):
        for rows in find_slices(mask):
            onset = rows.start + np.append(recording.labels[rows] == NORMAL, False).argmin()
            edges = [rows.start, *range(rows.start + max_rows, onset - max_rows // 2, max_rows), rows.stop]
            segments += [recording[start:stop] for start, stop in zip(edges, edges[1:])]
    return [replace(segment, labelled=True, notes=Counter()) for segment in segments]


def _build_config(model: Model, has_faults: bool, settings: Mapping[str, Any]) -> Config:
    """Return the model's config for recordings that are already read, without a test split."""
    defaults = Config().flat()
    overrides = {
        key: value
        for key, value in model.config.flat().items()
        if not key.startswith(("data.", "search.")) and (key not in defaults or value != defaults[key])
    }
    data = model.config.data
    fixed: dict[str, Any] = {"model.cnn": has_faults, "model.window": model.window}
    fixed |= {"data.tags": model.tags, "data.hold": data.hold, "data.stopped": data.stopped}
    fixed |= {"data.join": False, "split.test": 0, "split.test_files": []}
    return Config().updated(overrides).as_stored().updated(settings).updated(fixed)


def retrain_model(
    update: DetectorUpdate, selection: RowSelection, new_classes: Sequence[str], settings: Mapping[str, Any]
) -> Retraining:
    """Train on the history and the new data. An adaptive detector is kept: it was fitted to more rows."""
    from wcnn.training.train import train  # It imports torch, which the update of a detector does not need.

    model, history = update.model, update.history
    episodes = _select_episodes(update.data, history, [*model.classes, *new_classes])
    if model.classifier is None and not new_classes:
        history = [run[rows] for run in history for rows in find_slices(run.labels == NORMAL)]
    if new_classes:  # A new fault has few episodes, however many the others had.
        settings = {"split.cross_validate": "auto", **settings}
    recordings = [*history, *_extract_segments(update.data, selection, episodes)]
    new = train(_build_config(model, len(list_class_names(recordings)) > 1, settings), recordings, test=False)
    if dropped := format_names([tag for tag in model.tags if tag not in new.tags]):
        raise WcnnError(f"Too many values of {dropped} are missing to train on. Give more data with them.")
    require_classes(model, new.classes)
    config = new.config.model_copy(update={"data": model.config.data})
    new = replace(new, config=config, period=model.period, units=model.units, format=model.format)

    messages = [f"New faults: {format_names(new_classes, 20)}."] if new_classes else []
    if isinstance(model.detector, AdaptiveDetector):
        messages += new.summary["class_findings"]
        ranges = model.ranges.merge(new.ranges)
        summary = new.summary | {"blindness": model.summary.get("blindness")}
        new = replace(new, detector=model.detector, guard=model.guard, ranges=ranges, summary=summary)
    else:
        messages += new.summary["findings"]
        if not history:
            messages.append("The multi-scale detector was fitted without the old rows. Give --history.")
    if new_classes and not history:  # Networks trained on only a few days would raise false alarms.
        disabled = CusumRule(np.full(len(new.classes), np.inf), np.zeros(len(new.classes)))
        config = new.config.updated({"monitor.unknown": True})
        new = replace(new, config=config, calibration=replace(new.calibration, alarm_cusum=disabled))
        messages.append("Without --history, the networks only name the detector's alarms and raise none.")
    return Retraining(new, episodes, messages)
