"""`wcnn.update`: from a model and new data to a new model, checked against the old one."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wcnn.config import NORMAL
from wcnn.data.parsing.labels import list_class_names
from wcnn.data.quality.row_digests import find_sampled_rows, sample_row_digests
from wcnn.data.readers.event_labeling import UNANNOTATED
from wcnn.data.readers.reader import Data
from wcnn.data.recording import format_names, normalize_name
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.errors import WcnnError
from wcnn.monitoring.model import Model, require_model
from wcnn.monitoring.persistence.model_directory import compute_model_fingerprint
from wcnn.summary import AnnotationOutcome, UpdateMetrics
from wcnn.updating import regression_checks
from wcnn.updating.constants import UPDATE
from wcnn.updating.detector_update import DetectorUpdate, update_detector
from wcnn.updating.retraining import Retraining, find_fault_episodes, require_classes, retrain_model
from wcnn.updating.row_selection import RowSelection, select_rows
from wcnn.updating.update_data import Annotation, UpdateData, read_history, read_update_data, replay_data

log = logging.getLogger(__name__)

_TRAINING_PREFIXES = ("model.", "trainer.", "split.", "comparator.", "seed")


def _find_event_lists(model: Model, settings: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the paths of the event lists that label the new data, and of those that label the history."""
    known = [model.config.data.events, *model.summary.get("event_lists", [])]
    present = [path for path in dict.fromkeys(known) if path and Path(path).expanduser().exists()]
    if "data.events" not in settings:
        return [path for path in present if path == model.config.data.events], present
    given = [str(Path(settings["data.events"]).expanduser().resolve())] if settings["data.events"] else []
    return given, list(dict.fromkeys(present + given))


def _describe_annotation(
    annotation: Annotation, selection: RowSelection, result: Retraining, is_alarm: np.ndarray
) -> AnnotationOutcome:
    """Return whether an annotation was used, and how or why not. `is_alarm` is the new model's."""
    start, label, rows = annotation
    is_fault, is_class = label != NORMAL, normalize_name(label) in map(normalize_name, result.model.classes)
    periods = result.episodes if is_fault else selection.transients
    is_learned = any(((rows >= period.start) & (rows < period.stop)).any() for period in periods)
    outcomes = [  # (condition, is_used, reason). The first true condition applies.
        (not len(rows), False, "it covers no row of the data"),
        (not is_class, False, f"no networks: a name needs model.cnn and {result.model.window} rows"),
        (is_fault, True, "trained on" if is_learned else "not trained on: it checks the new model"),
        (is_learned and is_alarm[rows].any(), False, "it is too large to learn, or the networks raise it"),
        (is_learned, True, "the thresholds now accept it"),
        (2 * selection.stopped[rows].sum() > len(rows), False, "stops are not learned"),
        (selection.learned[rows].any(), True, "learned as normal"),
        (selection.held_out[rows].any(), True, "held out: it checks the new model"),
        (selection.excluded[rows].any(), False, "its rows have another label, or an alarm without a verdict"),
        (True, False, f"it is not within {UPDATE.min_state_rows} normal rows of one operating state"),
    ]
    _, is_used, reason = next(outcome for outcome in outcomes if outcome[0])
    return {"start": start, "verdict": label, "used": is_used, "reason": reason}


def _check_model(
    old: Model, result: Retraining, update: DetectorUpdate, selection: RowSelection
) -> tuple[UpdateMetrics, list[str]]:
    """Return `summary["update"]` and messages on it, or raise if a regression check fails."""
    data, new = update.data, result.model
    readings = replay_data(new, data.recordings)
    messages = []
    if old.classifier is not None:
        threshold = new.config.monitor.score_threshold
        regression_checks.check_normal_rows(
            readings, selection, threshold, is_retrained=new is not update.model
        )
        messages += regression_checks.check_trained_faults(old, new, update, selection)
    (old_steps, new_steps), step_messages = regression_checks.check_sensitivity(old, new, update, selection)
    old_metrics, new_metrics = (
        regression_checks.compute_alarm_metrics(frame, data.labels, selection, result.episodes)
        for frame in (selection.readings, readings)
    )
    messages += step_messages + regression_checks.check_alarms(old_metrics, new_metrics)
    is_alarm = readings["alarm"].to_numpy()
    annotations = [_describe_annotation(entry, selection, result, is_alarm) for entry in data.annotations]
    unused = ["{verdict} at {start} ({reason})".format(**item) for item in annotations if not item["used"]]
    messages += [f"Annotations that were not used: {format_names(unused, 3)}."] if unused else []
    return {
        "learned_rows": int(selection.learned.sum()),
        "held_out_rows": int(selection.held_out.sum()),
        "held_out_from": data.format_row(int(selection.held_out.argmax())),
        "faults": len(find_fault_episodes(data.labels)) - len(result.episodes),
        "learned_faults": len(result.episodes),
        "harmless": len(selection.transients),
        "unjudged": len(selection.unannotated),
        "annotations": annotations,
        "old": old_metrics | {"smallest_steps": old_steps},
        "new": new_metrics | {"smallest_steps": new_steps},
    }, messages


def _check_overlap(old: Model, data: UpdateData, selection: RowSelection) -> list[str]:
    """Return a message if the held-out rows are, or may be, rows that the old model learned from."""
    if not (digests := old.summary.get("row_digests")):
        return ["The old model does not record its training rows, so the held-out rows may be among them."]
    (seen,) = find_sampled_rows(data.recordings, digests).nonzero()
    if not len(seen):
        return []
    message = f"The old model learned from this data, at least up to {data.format_row(seen[-1])}."
    if seen[-1] >= selection.held_out.argmax():
        message += " That includes held-out rows, so the figures are optimistic. Give newer data."
    return [message]


def update(
    model: Model,
    data: Data,
    history: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    assume_normal: bool = False,
) -> Model:
    """Learn from new data: a new load, a recalibrated transmitter, a false alarm, or a fault's name.

    A row is learned as normal only if `model` finds it normal, or a label, an annotation or `assume_normal`
    declares it normal.

    Args:
        model: From `wcnn.train`, `wcnn.load` or an earlier update. It is not changed.
        data: The new data: a file, a directory, a DataFrame or a list of those.
        history: What the model learned from so far. It is required only to keep trained faults.
        settings: Under dotted keys. `data.events` is the alarm log with its verdicts, or an event list.
            `model.*`, `split.*` and `trainer.*` apply if networks are trained.
        assume_normal: States that `data` is normal wherever it has no other label, although `model` alarms
            on it. It does not apply to an alarm that `model` diagnoses as a trained fault.

    Returns:
        The new model. `summary["update"]` compares it with the old one on the same held-out rows and lists
        the annotations, and `summary["findings"]` lists what was learned.

    Raises:
        WcnnError: If too few rows are normal, `history` is required, or the new model fails a check.

    Example:
        >>> new = wcnn.update(model, "march/", settings={"data.events": "alarms.csv"})
        >>> new.save("reactor-2")
    """
    model = require_model(model)
    settings = dict(settings or {})
    training = {key: value for key, value in settings.items() if key.startswith(_TRAINING_PREFIXES)}
    data_lists, history_lists = _find_event_lists(model, settings)
    overrides = {key: value for key, value in settings.items() if key not in (*training, "data.events")}
    old = model.with_settings(overrides)
    has_networks = old.classifier is not None
    is_adaptive = isinstance(old.detector, AdaptiveDetector)

    new_data = read_update_data(old, data, data_lists, assume_normal)
    if "data.events" not in settings:  # Training's event list mostly covers the training data.
        new_data = replace(new_data, annotations=[item for item in new_data.annotations if len(item.rows)])
    may_train = has_networks or model.config.updated({"model.cnn": True} | training).model.cnn
    row_counts = Counter(new_data.labels[~np.isin(new_data.labels, [*old.classes, UNANNOTATED])])
    new_classes = [name for name, count in row_counts.items() if may_train and count >= old.window]
    recordings = [] if history is None else read_history(old, history, history_lists, new_data)
    if history is not None:
        require_classes(old, list_class_names(recordings))
    elif has_networks and (new_classes or not is_adaptive):
        reason = f"a new fault ({format_names(new_classes)})" if new_classes else "the multi-scale detector"
        raise WcnnError(
            f"With {reason}, the networks must be trained again. To keep {format_names(old.classes[1:])}, "
            "give the training data with --history."
        )

    selection = select_rows(old, new_data)
    log.info("Learning from %d normal rows.", selection.learned.sum())
    detector_update = update_detector(old, new_data, selection, recordings)
    if new_classes or not is_adaptive or (recordings and has_networks):
        result = retrain_model(detector_update, selection, new_classes, training)
    else:
        message = "The networks are kept. To train them on this data too, give --history."
        result = Retraining(detector_update.model, episodes=[], messages=[message] if has_networks else [])
    metrics, check_messages = _check_model(old, result, detector_update, selection)

    messages = [*_check_overlap(old, new_data, selection), *selection.messages, *detector_update.messages]
    if may_train and (rare_classes := format_names(name for name in row_counts if name not in new_classes)):
        messages.append(f"Under {old.window} rows, which is too few to train on: {rare_classes}.")
    masks = new_data.split_by_recording(selection.learned)
    learned = [recording[mask] for recording, mask in zip(new_data.recordings, masks)]
    fingerprints = [*model.former_fingerprints, compute_model_fingerprint(model)]
    ancestors = [*model.summary.get("updated_from", []), *fingerprints]
    digests = old.summary.get("row_digests")
    summary = result.model.summary.copy()
    # These describe the old detector.
    summary.pop("test", None)
    summary.pop("trial", None)
    summary.pop("set_aside", None)
    summary |= {
        "findings": [*messages, *result.messages, *check_messages],
        "smallest_steps": metrics["new"]["smallest_steps"],
        "update": metrics,
        "updated_from": [ancestor for ancestor in ancestors if ancestor],
        "recalibrations": [change.to_json(model.tags) for change in detector_update.changes],
        "event_lists": history_lists,
        "row_digests": digests and digests + sample_row_digests(learned, old.tags),
    }
    return replace(result.model, summary=summary)
