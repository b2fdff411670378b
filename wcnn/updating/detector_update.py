"""The part of an update that needs no training: the calibration, the adaptive detector and the guard."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from wcnn.calibration import compute_false_alarm_budget
from wcnn.data.preprocessing.sensor_ranges import SensorRanges
from wcnn.data.quality import tag_types
from wcnn.data.quality.exclusion_report import review_recordings
from wcnn.data.quality.normal_history import NormalHistory
from wcnn.data.recording import Recording, format_names
from wcnn.data.row_operations import compute_medians
from wcnn.detectors.adaptive import incremental_fit
from wcnn.detectors.adaptive.detector import AdaptiveDetector
from wcnn.detectors.adaptive.estimator import AdaptiveMonitor, drop_short_runs, sample_segments
from wcnn.detectors.adaptive.parameters import Parameters
from wcnn.errors import WcnnError
from wcnn.monitoring.model import Model
from wcnn.updating.constants import UPDATE
from wcnn.updating.row_selection import RowSelection
from wcnn.updating.sensor_recalibration import (
    Recalibration,
    convert_recording,
    estimate_recalibration,
    recalibrate_model,
)
from wcnn.updating.update_data import UpdateData


@dataclass(frozen=True)
class DetectorUpdate:
    """The updated model, with the new data and the training history on the current calibration.

    Attributes:
        change: From the old model's calibration to the current one.
        changes: The same from each earlier calibration, the old model's last.
    """

    model: Model
    data: UpdateData
    history: list[Recording]
    change: Recalibration
    changes: list[Recalibration]
    messages: list[str]


def review_rows(
    model: Model, data: UpdateData, mask: np.ndarray, within: slice = slice(None)
) -> NormalHistory:
    """Clean the rows of `mask` in `within` as training does. A failed sensor gets its training median."""
    is_allowed = np.zeros(len(mask), dtype=bool)
    is_allowed[within] = mask[within]
    masks = data.split_by_recording(is_allowed)
    history = review_recordings(data.recordings, model.tags, model.config.data, model.window, masks).history
    is_frozen = (np.array(history.kinds) == tag_types.CONSTANT) & np.isfinite(model.ranges.max_flat_rows[:-1])
    is_failed = is_frozen | ~history.is_working
    runs = [np.where(is_failed, model.detector.nominal_values.astype(run.dtype), run) for run in history.runs]
    return replace(history, runs=runs, valid_masks=[valid & ~is_failed for valid in history.valid_masks])


def _is_in_control(parameters: Parameters, state: NormalHistory) -> bool:
    """Return whether a detector that starts on each run of `state` flags few of its rows."""
    detector = AdaptiveDetector(parameters)
    segments = sample_segments(state, detector.warm_up_rows, len(parameters.watched))
    scores = [detector.create_tracker().update(rows.astype(float), ~valid).score for rows, valid in segments]
    flags = np.concatenate(scores) > 1
    return bool(flags.sum() <= max(UPDATE.max_flagged_fraction * len(flags), UPDATE.max_flagged_rows))


def _add_states(
    model: Model, old: Parameters, states: Sequence[NormalHistory], history: Sequence[Recording]
) -> tuple[Parameters, list[str]]:
    """Widen the detector to accept `states` or, if that does not suffice, fit it again."""
    rows = drop_short_runs(NormalHistory.join(states), old.constants.warm_up_rows)
    base = old if old.is_stationary else incremental_fit.widen_levels(old, rows)
    widened = base = incremental_fit.widen_drift_ranges(base, rows)
    for state in states:
        widened = incremental_fit.raise_recurrent_thresholds(widened, state, UPDATE.threshold_margin)
    tags = np.array(model.tags)
    is_outside = [((run < old.low) | (run > old.high)).any(axis=0) for run in rows.runs]
    drifted_tags = format_names(tags[np.any(is_outside, axis=0) & rows.is_working], 10)
    messages = [f"Drift or a new load widened the range of {drifted_tags}."] if drifted_tags else []
    is_small = (widened.thresholds <= UPDATE.max_widening * old.thresholds).all()
    # A nonstationary plant's detector adapts to the rest by itself.
    if not old.is_stationary or (is_small and all(_is_in_control(widened, state) for state in states)):
        return widened, messages

    if failed_tags := format_names(tags[old.watched][~rows.is_working[old.watched]]):
        raise WcnnError(
            f"Update rejected: a new operating state cannot be fitted while {failed_tags} is missing or "
            "frozen. Give a period in which every tag works."
        )
    if history:
        old_rows = review_recordings(history, model.tags, model.config.data, model.window).history
        rows = drop_short_runs(NormalHistory.join([old_rows, rows]), old.constants.warm_up_rows)
    else:
        rows = incremental_fit.add_copies_at_old_loads(base, rows, model.ranges)
    budget = compute_false_alarm_budget(model.config.monitor, model.classifier is not None)
    budget_rows = AdaptiveMonitor(budget, model.period).budget_rows
    source = "the history and the new rows" if history else "the new rows"
    messages.append(f"The detector was fitted again, on {source}.")
    return incremental_fit.refit_parameters(base, rows, budget_rows), messages


def _add_transients(
    parameters: Parameters, data: UpdateData, selection: RowSelection, score_threshold: float
) -> Parameters:
    """Raise the thresholds so that the annotated transients score below `score_threshold`."""
    thresholds = parameters.thresholds
    for alarm in selection.transients:
        # The transient is replayed as a shift from the level before it, without any earlier alarm's rows.
        before = np.flatnonzero(~selection.readings["alarm"][: alarm.start])[-UPDATE.min_state_rows :]
        values = data.values[np.r_[before, alarm]].astype(float)
        shifts = pd.DataFrame(values - compute_medians(data.values[before][-UPDATE.level_rows :]))
        rows = parameters.nominal_values + shifts.where(np.isfinite(values)).ffill().fillna(0).to_numpy()
        peaks = incremental_fit.measure_transient(parameters, rows, len(before), UPDATE.max_transient_ratio)
        if peaks is not None:
            thresholds = np.maximum(thresholds, UPDATE.threshold_margin * peaks / score_threshold)
    return replace(parameters, thresholds=thresholds)


def _convert_states(model: Model, data: UpdateData, states: list[slice], change: Recalibration) -> UpdateData:
    """Return `data` with `change` applied to each earlier period that is on the previous calibration."""
    values = data.values.copy()
    edges = sorted({0, *(edge for state in states for edge in (state.start, state.stop))})[:-1]
    for rows in map(slice, edges, edges[1:]):
        segment = Recording(name="", tags=model.tags, values=values[rows], labels=data.labels[rows])
        values[rows] = convert_recording(model, segment, [change]).values
    pairs = zip(data.recordings, data.split_by_recording(values))
    return replace(data, recordings=[replace(recording, values=rows) for recording, rows in pairs])


def update_detector(
    old: Model, data: UpdateData, selection: RowSelection, history: Sequence[Recording]
) -> DetectorUpdate:
    """Recalibrate `old`, and update its detector unless that is multi-scale. `history` may be empty."""
    current = review_rows(old, data, selection.learned, selection.states[-1])
    change = estimate_recalibration(old, data, selection, current)
    messages = [f"Recalibrated: {change.format_changes(old.tags)}."] if change else []
    if failed_tags := format_names(np.array(old.tags)[~current.is_working]):
        messages.append(f"Missing or frozen, and so not updated: {failed_tags}.")
    model = recalibrate_model(old, change)
    previous = [Recalibration.from_json(entry, old.tags) for entry in old.summary.get("recalibrations", [])]
    changes = [earlier.compose(change) for earlier in previous] + ([change] if change else [])
    history = [convert_recording(model, recording, changes) for recording in history]
    data = _convert_states(model, data, selection.states, change)
    if not isinstance(model.detector, AdaptiveDetector):
        return DetectorUpdate(model, data, history, change, changes, messages)

    parameters = model.detector.parameters
    periods = [rows for rows in selection.states if selection.learned[rows].any()]
    states = [review_rows(model, data, selection.learned, rows) for rows in periods]
    states = [incremental_fit.impute_failed_tags(parameters, state) for state in states]
    parameters, state_messages = _add_states(model, parameters, states, history)
    normal = NormalHistory.join(states)
    score_threshold = model.config.monitor.score_threshold
    model = replace(
        model,
        detector=AdaptiveDetector(_add_transients(parameters, data, selection, score_threshold)),
        guard=model.guard.add_accepted_levels(normal, data.values[selection.accepted_alarms]),
        ranges=model.ranges.merge(SensorRanges.fit(normal.runs, normal.runs), normal.is_working),
    )
    return DetectorUpdate(model, data, history, change, changes, messages + state_messages)
